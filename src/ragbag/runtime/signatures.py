"""Tells a kind of file from its first bytes."""

import codecs

from ragbag.runtime.container import looks_like_container

HEAD_BYTES = 512
COMPRESSED = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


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
