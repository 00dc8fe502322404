"""Files that appear whole or not at all."""

import contextlib
import errno
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ragbag.core.errors import CheckpointError, quoted
from ragbag.core.sizes import format_size
from ragbag.formats.bundle.targets import require_no_checkpoint

_OPEN_FILES = Path("/proc/self/fd")


@contextlib.contextmanager
def replacing(path: Path, nbytes: int) -> Iterator[int]:
    """A descriptor whose contents take the place of `path`, once synced, if the block ends normally."""
    with _writing(path), contextlib.ExitStack() as cleanup:
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():
            raise CheckpointError(
                f"cannot write {quoted(path)}: it is not a regular file. Give a file's name."
            )
        require_no_checkpoint(path)
        _require_room(target.parent, nbytes)
        folder = os.open(target.parent, os.O_RDONLY)
        cleanup.callback(os.close, folder)
        name = f".ragbag-{secrets.token_hex(8)}.tmp"
        cleanup.callback((target.parent / name).unlink, missing_ok=True)
        nameless = _open_nameless(target.parent)
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        descriptor = os.open(name, flags, 0o666, dir_fd=folder) if nameless is None else nameless
        cleanup.callback(os.close, descriptor)
        with contextlib.suppress(OSError):  # no old file, or a file system without modes
            os.fchmod(descriptor, stat.S_IMODE(target.stat().st_mode))
        yield descriptor
        os.fsync(descriptor)
        if nameless is not None:
            os.link(_OPEN_FILES / str(descriptor), name, dst_dir_fd=folder, follow_symlinks=True)
        os.replace(target.parent / name, target)
        with contextlib.suppress(OSError):  # some file systems cannot sync a folder
            os.fsync(folder)


@contextlib.contextmanager
def private_file(beside: Path | None, nbytes: int) -> Iterator[int]:
    """A descriptor of a file without a name, which nobody else can change. Its space is freed when unused."""
    folder = None if beside is None else Path(os.path.realpath(beside)).parent
    if folder is None or not os.access(folder, os.W_OK) or shutil.disk_usage(folder).free < nbytes:
        folder = temporary_folder()
    with _writing(folder, "Set TMPDIR to a folder on a disk with room for a private copy of the model."):
        _require_room(folder, nbytes)
        with tempfile.TemporaryFile(dir=folder) as file:
            yield file.fileno()


def temporary_folder() -> Path:
    """Where temporary files go. If no such folder is writable, the one that an error should name."""
    try:
        return Path(tempfile.gettempdir())
    except FileNotFoundError:
        return Path(os.environ.get("TMPDIR") or "/tmp")


def _open_nameless(folder: Path) -> int | None:
    """A file that a kill leaves no trace of, where the system has such files."""
    if hasattr(os, "O_TMPFILE") and _OPEN_FILES.is_dir():
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_RDWR | os.O_TMPFILE, 0o666)
    return None


def _require_room(folder: Path, nbytes: int) -> None:
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < nbytes:
        raise OSError(errno.ENOSPC, f"it needs {format_size(nbytes)}, and {format_size(usage.free)} is free")


@contextlib.contextmanager
def _writing(path: Path, remedy: str | None = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = remedy or "Make room, or write to another disk."
        remedy = remedy or "Write to a folder that exists and is writable."
        raise CheckpointError(
            f"cannot write {quoted(path)}: {error.strerror}. Nothing was changed. {remedy}"
        ) from error
