"""Reads a table's keys from the files and the Python values that people keep them in."""

import os
from typing import Any

from ragbag.formats.keys.files import read_key_file
from ragbag.formats.keys.listing import KeyListing
from ragbag.formats.keys.values import read_key_values

__all__ = ["KeyListing", "read_keys"]


def read_keys(source: Any, table_rows: int) -> KeyListing:
    """The table's size helps to tell a column of rows from one of keys."""
    if isinstance(source, str | os.PathLike):
        return read_key_file(source, table_rows)
    return read_key_values(source)
