"""Runs the embeddings, LSTMs and GRUs of a PyTorch model on ragbag's kernels."""

from ragbag.core import extras as _extras

if not _extras.has_torch():
    raise ModuleNotFoundError(f"ragbag.torch needs PyTorch. {_extras.INSTALL_TORCH}", name="torch")

from ragbag.torch._quantize import quantize

__all__ = ["quantize"]
