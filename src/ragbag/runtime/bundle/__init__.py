"""The bundle: a model's packed tables, features and LSTMs in one file. docs/bundle.md specifies it."""

from ragbag.runtime.bundle.reader import Bundle, open_bundle
from ragbag.runtime.bundle.writer import write_bundle

__all__ = ["Bundle", "open_bundle", "write_bundle"]
