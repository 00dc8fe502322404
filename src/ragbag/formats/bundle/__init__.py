"""The bundle: a model's packed tables, features and components in one file. docs/bundle.md specifies it."""

from ragbag.formats.bundle.reader import Bundle, open_bundle
from ragbag.formats.bundle.writer import write_bundle

__all__ = ["Bundle", "open_bundle", "write_bundle"]
