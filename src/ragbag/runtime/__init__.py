"""A loaded model: its engine, operators and backends, and the batcher."""
