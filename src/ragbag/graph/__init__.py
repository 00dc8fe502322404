"""A model's graph: reading an exported program, the IR, its passes, and running it."""
