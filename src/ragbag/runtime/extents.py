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


class Damaged(Exception):
    """A reader's finding about its file. `reading` adds the file's name and the remedy."""


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Turns whatever a malformed file provokes in a parser into a CheckpointError."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot read {quoted(path)}: {error.strerror or error}.") from error
    except Damaged as error:
        raise CheckpointError(
            f"{quoted(path)} is truncated or damaged: {error}. Copy it again, or save it again."
        ) from None
    except RagbagError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"{quoted(path)} is damaged: its structure makes no sense "
            f"({type(error).__name__}: {quoted(error)}). Copy it again, or save it again."
        ) from error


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


@dataclass(frozen=True)
class Extent:
    store: Store
    start: int
    size: int

    @classmethod
    def of(cls, data: bytes | bytearray) -> "Extent":
        return cls(_Memory(data), 0, len(data))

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
        start = self._position
        line = self.read(min(4096, self._extent.size - self._position))
        if b"\n" not in line:
            raise Damaged("a name in it has no end")
        line = line[: line.index(b"\n") + 1]
        self._position = start + len(line)
        return line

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
