"""Where output may go: to a file, and never over a checkpoint."""

import os
from pathlib import Path

from ragbag.core.errors import CheckpointError, quoted
from ragbag.formats.bundle.header import is_bundle
from ragbag.formats.container import LENGTH_BYTES, MAX_HEADER_BYTES, read_container
from ragbag.formats.extents import Extent, File, reading
from ragbag.formats.file_types import HEAD_BYTES, compressor_of, is_headless_pickle, is_tar, sniff

# HDF5 and GGUF hold weights too, though ragbag reads neither.
_OTHER_WEIGHTS = (b"\x89HDF", b"GGUF")


def file_path(path: str | os.PathLike[str]) -> Path:
    """Path drops a final slash, and would turn a folder's name into a file's."""
    if os.path.basename(path) in ("", ".", ".."):
        raise CheckpointError(
            f"cannot write {quoted(os.fspath(path))}: it names a folder. Give a file's name."
        )
    return Path(os.path.expanduser(path))


def require_no_checkpoint(path: Path) -> None:
    if not os.path.isfile(path):
        return
    with reading(path):
        is_checkpoint = _is_checkpoint(File(path).whole(), path)
    if is_checkpoint:
        raise CheckpointError(
            f"{quoted(path)} is a checkpoint or an archive, not a bundle, and would be lost. "
            "Write to another file, or delete that one first."
        )


def _is_checkpoint(data: Extent, path: Path) -> bool:
    head = data.head(HEAD_BYTES)
    match sniff(head):
        case "safetensors":
            return not _is_bundle(data, path)
        case "json":
            return path.name.endswith(".index.json")
        case None:
            return any(
                (head.startswith(_OTHER_WEIGHTS), compressor_of(head), is_tar(head), is_headless_pickle(head))
            )
    return True


def _is_bundle(data: Extent, path: Path) -> bool:
    try:
        with reading(path):
            return is_bundle(read_container(data))
    except CheckpointError:
        length = min(int.from_bytes(data.head(LENGTH_BYTES), "little"), MAX_HEADER_BYTES)
        header = data.head(max(LENGTH_BYTES + length, HEAD_BYTES))
        return b'"ragbag.' in header or b'"ragbag/' in header
