"""Zip archives whose members are read in place."""

import os
import struct
import tempfile
import threading
import zipfile
import zlib
from pathlib import Path
from typing import IO, cast

from ragbag.core.arrays import Bytes
from ragbag.core.errors import CheckpointError, quoted
from ragbag.runtime.extents import Damaged, Extent, File, reading

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MAX_DEFLATE_RATIO = 1032
_PIECE = 1 << 20


class Archive:
    def __init__(self, data: Extent, path: Path) -> None:
        self._data = data
        self.path = path
        try:
            self._zip = zipfile.ZipFile(cast(IO[bytes], data.stream()))
        except (zipfile.BadZipFile, OSError, Damaged):
            raise Damaged("the zip directory at its end is missing or unreadable") from None
        # Cut short, an archive may end in the directory of another one that it holds.
        if min((info.header_offset for info in self._zip.infolist()), default=0) != 0:
            raise Damaged("the zip directory at its end is not its own")
        self.names = {info.filename: info for info in self._zip.infolist() if not info.is_dir()}

    def member(self, name: str) -> Extent:
        if name not in self.names:
            raise Damaged(f"it lacks the record {quoted(name)}")
        info = self.names[name]
        what = f"record {quoted(name)}"
        header = self._data.part(info.header_offset, _LOCAL_HEADER.size, what).read()
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        start = info.header_offset + len(header) + name_length + extra_length
        stored = self._data.part(start, info.compress_size, what)
        is_plain = info.compress_type == zipfile.ZIP_STORED
        if magic != b"PK\x03\x04" or info.file_size > stored.size * (1 if is_plain else _MAX_DEFLATE_RATIO):
            raise Damaged(f"{what} is not what the zip directory says")
        if info.flag_bits & 1:
            raise CheckpointError(f"{quoted(self.path)} is encrypted. Unzip it first.")
        return stored if is_plain else Extent(_Inflated(self._zip, info, self.path), 0, info.file_size)

    def read(self, name: str) -> bytes:
        """A member that gives structure, whose damage could pass for other shapes or names."""
        data = self.member(name).read()
        if self.names[name].CRC not in (0, zlib.crc32(data)):  # torch can be told to write no CRC
            raise Damaged(f"record {quoted(name)} fails its checksum")
        return data


class _Inflated:
    """A compressed member, inflated into a temporary file when its data is first read."""

    def __init__(self, archive: zipfile.ZipFile, info: zipfile.ZipInfo, path: Path) -> None:
        self._archive, self._info, self._path = archive, info, path
        self._lock = threading.Lock()
        self._copy: File | None = None

    def fill(self, out: Bytes, offset: int) -> None:
        with reading(self._path):
            # Headers and small records are inflated again on each read, and need no file.
            if offset + len(out) <= _PIECE and self._copy is None:
                with self._archive.open(self._info) as source:
                    out.data[:] = source.read(offset + len(out))[offset:]
                return
            with self._lock:
                self._copy = self._copy or self._inflate()
        self._copy.fill(out, offset)

    def _inflate(self) -> File:
        try:
            with tempfile.TemporaryFile() as copy, self._archive.open(self._info) as source:
                while piece := source.read(_PIECE):
                    copy.write(piece)
                copy.flush()
                return File(self._path, descriptor=os.dup(copy.fileno()))
        except OSError as error:
            raise CheckpointError(
                f"cannot unpack {quoted(self._path)} into {quoted(tempfile.gettempdir())}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from error
