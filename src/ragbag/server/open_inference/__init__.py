"""The Open Inference Protocol of KServe and Triton, as an adapter over the server's own service."""

from ragbag.server.open_inference.handlers import SERVICE, open_inference_methods, stream_handler

__all__ = ["SERVICE", "open_inference_methods", "stream_handler"]
