"""Runs the embeddings and LSTMs of a PyTorch model on ragbag's kernels."""

from ragbag.torch._quantize import quantize

__all__ = ["quantize"]
