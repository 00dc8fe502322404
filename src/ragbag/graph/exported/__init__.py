"""Lowers the program of a torch.export archive to the IR. docs/graphs.md says what is supported."""

from ragbag.graph.exported.lowering import lower

__all__ = ["lower"]
