"""Compressed files and records, which are unpacked a piece at a time into a nameless file."""

import bz2
import gzip
import importlib
import io
import lzma
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ragbag.core.errors import CheckpointError, quoted
from ragbag.formats.bundle.files import temporary_folder
from ragbag.formats.extents import Damaged, Extent, File

PIECE = 1 << 20


class _Source(io.RawIOBase):
    """Unlike a Stream, it gives a short read at the end, as the decompressors expect."""

    def __init__(self, data: Extent) -> None:
        self._data, self._position = data, 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        left = self._data.size - self._position
        piece = self._data.array(self._position, left if size < 0 else min(size, left)).tobytes()
        self._position += len(piece)
        return piece


def unpacked_pieces(data: Extent, compressor: str, path: Path) -> Iterator[bytes]:
    source = _Source(data)
    try:
        if compressor == "zlib":
            yield from _inflate(source)
        else:
            with _open(source, compressor, path) as file:
                while piece := file.read(PIECE):
                    yield piece
    except EOFError:
        raise Damaged(f"its {compressor} data ends too soon") from None
    except (OSError, RuntimeError, lzma.LZMAError, zlib.error):  # each library has its own
        raise Damaged(f"its {compressor} data is not valid") from None


def _inflate(source: _Source) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    while not inflater.eof:
        packed = inflater.unconsumed_tail or source.read(PIECE)
        if piece := inflater.decompress(packed, PIECE):
            yield piece
        elif not packed:
            raise EOFError


def _open(source: Any, compressor: str, path: Path) -> Any:
    if compressor != "lz4":
        return {"gzip": gzip, "bzip2": bz2, "xz": lzma, "lzma": lzma}[compressor].open(source, "rb")
    try:
        frames = importlib.import_module("lz4.frame")
    except ImportError:
        raise CheckpointError(
            f"{quoted(path)} is compressed with lz4, which needs the package lz4. Run `pip install lz4`."
        ) from None
    return frames.open(source, "rb")


def spill(pieces: Iterable[bytes], path: Path) -> File:
    """A nameless file of `pieces`. Its errors name `path`."""
    folder = temporary_folder()
    try:
        with tempfile.TemporaryFile(dir=folder) as copy:
            copy.writelines(pieces)
            copy.flush()
            return File(path, descriptor=os.dup(copy.fileno()))
    except OSError as error:
        raise CheckpointError(
            f"cannot unpack {quoted(path)} into {quoted(folder)}: {error.strerror}. "
            "Set TMPDIR to a folder with more room."
        ) from error
