"""Bounded runs of bytes, in a file or in memory.

Files are read with pread and never mapped, so one that is overwritten meanwhile gives an error, not SIGBUS.
"""

import os
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from ragbag.core.arrays import Bytes
from ragbag.core.errors import CheckpointError, RagbagError, quoted
from ragbag.formats.limits import PastLimit


class Damaged(Exception):
    """A reader's finding about its file. `reading` adds the file's name and the remedy."""


@contextmanager
def within_limits(path: object) -> Iterator[None]:
    try:
        yield
    except (PastLimit, RecursionError) as error:
        fault = error if isinstance(error, PastLimit) else "nests its objects too deeply"
        raise CheckpointError(
            f"{quoted(path)} is past a limit on checkpoints: it {fault}. Save the state dict alone, as "
            "plain tensors."
        ) from None


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Turns whatever a malformed file provokes in a parser into a CheckpointError."""
    try:
        with within_limits(path):
            yield
    except OSError as error:
        raise CheckpointError(f"cannot read {quoted(path)}: {error.strerror or error}.") from error
    except Damaged as error:
        raise CheckpointError(
            f"{quoted(path)} is truncated or damaged: {error}. Copy it again, or save it again."
        ) from None
    except MemoryError:
        raise CheckpointError(
            f"there is not enough memory to read {quoted(path)}. Save the state dict alone, with torch.save "
            "or as safetensors."
        ) from None
    except RagbagError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"{quoted(path)} has a structure that ragbag cannot read ({type(error).__name__}: "
            f"{_first_text(error)}). If it loads elsewhere, save its state dict alone. Otherwise it may be "
            "damaged: copy it again."
        ) from error


def _first_text(error: Exception) -> str:
    """An error may hold a value from the file, which could take without end to print."""
    return quoted(error if all(isinstance(part, str | bytes | int) for part in error.args) else "...")


class Store(Protocol):
    def fill(self, out: Bytes, offset: int) -> None: ...


class File:
    """A regular file as it was when opened. `keep_open=False` spares descriptors where files are many."""

    def __init__(self, path: Path, *, keep_open: bool = True, descriptor: int | None = None) -> None:
        self.path = path
        self._absolute = path.absolute()
        opened = self._open() if descriptor is None else descriptor
        close = weakref.finalize(self, os.close, opened)
        status = os.fstat(opened)
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{quoted(path)} is not a regular file. Save its contents to a file first.")
        self.size = status.st_size
        self.identity = status.st_dev, status.st_ino
        self._version = _version(status)
        self.descriptor = opened if keep_open else -1
        if not keep_open:
            close()

    def whole(self) -> "Extent":
        return Extent(self, 0, self.size)

    def fill(self, out: Bytes, offset: int) -> None:
        with reading(self.path):
            descriptor = self.descriptor if self.descriptor >= 0 else self._open()
            try:
                done = 0
                while done < len(out) and (count := os.preadv(descriptor, [out[done:].data], offset + done)):
                    done += count
                unchanged = done == len(out) and _version(os.fstat(descriptor)) == self._version
            finally:
                if descriptor != self.descriptor:
                    os.close(descriptor)
        if not unchanged:
            raise CheckpointError(
                f"{quoted(self.path)} changed while it was being read. Try again once it is written."
            )

    def _open(self) -> int:
        return os.open(self._absolute, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe must not block


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class _Memory:
    def __init__(self, data: bytes | bytearray) -> None:
        self._data = np.frombuffer(data, np.uint8)

    def fill(self, out: Bytes, offset: int) -> None:
        out[:] = self._data[offset : offset + len(out)]


class _Latin1:
    """Bytes as the oldest pickles hold them, one in each character."""

    def __init__(self, text: str) -> None:
        self._text = text

    def fill(self, out: Bytes, offset: int) -> None:
        try:
            out[:] = np.frombuffer(self._text[offset : offset + len(out)].encode("latin1"), np.uint8)
        except UnicodeEncodeError:
            raise CheckpointError("the checkpoint has text in place of an array. Copy it again.") from None


@dataclass(frozen=True)
class Extent:
    store: Store
    start: int
    size: int

    @classmethod
    def of(cls, data: bytes | bytearray | str) -> "Extent":
        return cls(_Latin1(data) if isinstance(data, str) else _Memory(data), 0, len(data))

    def part(self, offset: int, size: int, what: str = "a record") -> "Extent":
        if offset < 0 or size < 0 or offset + size > self.size:
            raise Damaged(f"{what} claims bytes {offset} to {offset + size}, but there are only {self.size}")
        return Extent(self.store, self.start + offset, size)

    def array(self, offset: int, size: int) -> Bytes:
        part = self.part(offset, size)
        out = np.empty(size, np.uint8)
        self.store.fill(out, part.start)
        return out

    def head(self, size: int) -> bytes:
        return self.array(0, min(size, self.size)).tobytes()

    def read(self) -> bytes:
        return self.head(self.size)

    def stream(self) -> "Stream":
        return Stream(self)


class Stream:
    """A file object over an extent. A read past its end is refused before anything is allocated."""

    _AHEAD = 1 << 16

    def __init__(self, extent: Extent) -> None:
        self._extent = extent
        self._buffer = b""
        self._buffer_start = 0
        self._position = 0

    def read(self, size: int = -1) -> bytes:
        start = self._position - self._buffer_start
        if start < 0 or size < 0 or start + size > len(self._buffer):
            left = self._extent.size - self._position
            size = left if size < 0 else size
            self._buffer = self._extent.array(self._position, max(size, min(self._AHEAD, left))).tobytes()
            self._buffer_start, start = self._position, 0
        self._position += size
        return self._buffer[start : start + size]

    def readline(self) -> bytes:
        pieces = []
        while piece := self.read(min(256, self._extent.size - self._position)):
            line, end, rest = piece.partition(b"\n")
            pieces += [line, end]
            if end:
                self._position -= len(rest)
                return b"".join(pieces)
        raise Damaged("a name in it has no end")

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._extent.size)[whence]
        if not 0 <= position <= self._extent.size:
            raise OSError("a record points outside the file")
        self._position = position
        return position

    def seekable(self) -> bool:
        return True
