"""Checkpoints, bundles, and the byte-level readers that they share."""
