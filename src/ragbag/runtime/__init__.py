"""Checkpoint readers, the bundle, the model and its batcher."""
