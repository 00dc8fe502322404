"""Tells a kind of file from its first bytes."""

import codecs
import pickletools

from ragbag.formats.container import looks_like_container

HEAD_BYTES = 512
_COMPRESSORS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x5d\x00\x00": "lzma",
    b"\x04\x22\x4d\x18": "lz4",
    b"\x28\xb5\x2f\xfd": "zstd",
    **dict.fromkeys((b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"), "zlib"),
}


def compressor_of(head: bytes) -> str | None:
    return next((name for magic, name in _COMPRESSORS.items() if head.startswith(magic)), None)


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def is_headless_pickle(head: bytes) -> bool:
    """Protocols 0 and 1 have no mark, so this goes by whether the first opcodes are valid."""
    if not head.startswith((b"(", b"}", b"]", b"c", b"L")):
        return False
    count = 0
    try:
        for _ in pickletools.genops(head):
            count += 1
    except ValueError as error:  # where `head` ends, or where an array of joblib begins
        return count >= 4 and ("unknown" not in str(error) or b"joblib" in head)
    return count >= 2


def sniff(head: bytes) -> str | None:
    if looks_like_container(head):
        return "safetensors"
    if head.startswith(b"PK\x03\x04"):
        return "zip"
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return "pickle"
    for mark in (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        head = head.removeprefix(mark)
    if head.lstrip(b" \t\r\n\0").startswith(b"{"):
        return "json"
    return "lfs" if head.startswith(b"version https://git-lfs") else None
