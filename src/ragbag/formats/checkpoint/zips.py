"""Zip archives whose members are read in place."""

import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from ragbag.core.arrays import Bytes
from ragbag.core.errors import CheckpointError, quoted
from ragbag.formats.compression import PIECE, spill, unpacked_pieces
from ragbag.formats.extents import Damaged, Extent, File, Stream, reading
from ragbag.formats.limits import allowance, require_few_tensors

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MAX_RATIOS = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_SMALLEST_READ = 4096
# What parsing costs, in the steps of a pickle.
_STEPS_A_RECORD, _BYTES_A_STEP = 20, 20


class _CountedStream(Stream):
    """zipfile reads the whole directory at once, and then makes an object of each record in it."""

    is_counting = True

    def read(self, size: int = -1) -> bytes:
        data = super().read(size)
        if self.is_counting:
            require_few_tensors(records := data.count(b"PK\x01\x02"))
            allowance().parse(records * _STEPS_A_RECORD + len(data) // _BYTES_A_STEP)
        return data


class Archive:
    def __init__(self, data: Extent, path: Path) -> None:
        self._data = data
        self.path = path
        stream = _CountedStream(data)
        try:
            self._zip = zipfile.ZipFile(cast(IO[bytes], stream))
        except (zipfile.BadZipFile, OSError, Damaged):
            raise Damaged("the zip directory at its end is missing or unreadable") from None
        stream.is_counting = False
        # Cut short, an archive may end in the directory of another one that it holds.
        if min((info.header_offset for info in self._zip.infolist()), default=0) != 0:
            raise Damaged("the zip directory at its end is not its own")
        self.names = {info.filename: info for info in self._zip.infolist() if not info.is_dir()}
        if sum(info.compress_size for info in self.names.values()) > data.size:
            raise Damaged("its records claim more bytes than it has")
        self._members: dict[str, Extent] = {}

    def member(self, name: str) -> Extent:
        if name not in self._members:
            self._members[name] = self._locate(name)
        return self._members[name]

    def _locate(self, name: str) -> Extent:
        if name not in self.names:
            raise Damaged(f"it lacks the record {quoted(name)}")
        info = self.names[name]
        what = f"record {quoted(name)}"
        header = self._data.part(info.header_offset, _LOCAL_HEADER.size, what).read()
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        start = info.header_offset + len(header) + name_length + extra_length
        stored = self._data.part(start, info.compress_size, what)
        ratio = _MAX_RATIOS.get(info.compress_type)
        if magic != b"PK\x03\x04" or (ratio and info.file_size > stored.size * ratio):
            raise Damaged(f"{what} is not what the zip directory says")
        if info.flag_bits & 1:
            raise CheckpointError(f"{quoted(self.path)} is encrypted. Unzip it first.")
        if info.compress_type == zipfile.ZIP_STORED:
            return stored
        if info.compress_type not in (zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
            raise CheckpointError(
                f"{quoted(self.path)} is compressed with zip method {info.compress_type}, which ragbag "
                "cannot unpack. Unzip it, and zip it again with deflate."
            )
        allowance().unpack(info.file_size)
        return Extent(_Inflated(self._zip, info, stored, self.path), 0, info.file_size)

    def read(self, name: str) -> bytes:
        """A member that gives structure, whose damage could pass for other shapes or names."""
        member = self.member(name)
        allowance().parse(member.size // _BYTES_A_STEP)
        data = member.read()
        if self.names[name].CRC not in (0, zlib.crc32(data)):  # torch can be told to write no CRC
            raise Damaged(f"record {quoted(name)} fails its checksum")
        return data


class _Inflated:
    """A compressed member, inflated into a temporary file when its data is first read."""

    def __init__(self, archive: zipfile.ZipFile, info: zipfile.ZipInfo, stored: Extent, path: Path) -> None:
        self._archive, self._info, self._stored, self._path = archive, info, stored, path
        self._lock = threading.Lock()
        self._copy: File | None = None

    def fill(self, out: Bytes, offset: int) -> None:
        with reading(self._path):
            # Headers and small records are inflated again on each read, and need no file.
            if offset + len(out) <= PIECE and self._copy is None:
                head = bytearray()
                for piece in self._pieces(offset + len(out)):
                    head += piece
                out.data[:] = head[offset : offset + len(out)]
                return
            with self._lock:
                self._copy = self._copy or spill(self._pieces(self._info.file_size), self._path)
        self._copy.fill(out, offset)

    def _pieces(self, size: int) -> Iterator[bytes]:
        """At least the first `size` bytes. zipfile bounds what one read unpacks only for deflate."""
        method = self._info.compress_type
        step = min(size, PIECE) if method == zipfile.ZIP_DEFLATED else _SMALLEST_READ
        with self._archive.open(self._info) as source:
            pieces = iter(lambda: source.read(step), b"")
            if method == zipfile.ZIP_BZIP2:
                pieces = unpacked_pieces(self._stored, "bzip2", self._path)
            while size > 0:
                if not (piece := next(pieces, b"")):
                    raise Damaged(f"record {quoted(self._info.filename)} ends too soon")
                size -= len(piece)
                yield piece
