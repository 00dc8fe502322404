"""Notices that the files which a load read have changed."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ragbag.core.errors import CheckpointError, quoted
from ragbag.formats.checkpoint.forms import checkpoint_in
from ragbag.formats.checkpoint.observing import observing_paths


class Watch:
    """Do not ask for news during a load."""

    def __init__(self, source: Path, key_files: Sequence[Path] = ()) -> None:
        self._source, self._key_files = source, key_files
        self._tried: dict[Path, Hashable] = {}
        self._last_seen: dict[Path, Hashable] = {}
        self._loaded: list[Path] = []

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Learns which files the block reads, and raises if one of them changes before it ends."""
        read = {path: _mark(path) for path in (self._source, *self._key_files)}
        # A load that fails may not get as far as the file whose change will mend it.
        earlier = {path: _mark(path) for path in self._loaded}
        try:
            with observing_paths(lambda path: path in read or read.setdefault(path, _mark(path))):
                yield
        finally:
            self._tried = earlier | read
        for path, mark in read.items():
            if not path.is_dir() and _mark(path) != mark:
                raise CheckpointError(
                    f"{quoted(path)} changed while it was read. Write it under another name, and "
                    "rename it when it is complete."
                )
        self._tried, self._loaded = read, list(read)

    def has_news(self) -> bool:
        """Whether the files differ from those last tried, and have been still since the last call."""
        before, self._last_seen = self._last_seen, {path: _mark(path) for path in self._tried}
        return before.get(self._source) is not None and before == self._last_seen != self._tried


def _mark(path: Path) -> Hashable:
    """None if the path is missing. A folder's names the checkpoint in it, so no other file counts."""
    with suppress(OSError):
        if not path.is_dir():
            return _file_mark(path)
        with suppress(OSError, CheckpointError):
            return checkpoint_in(path)
        # It holds none or several, perhaps because one is being written. Then any file may be the one.
        return frozenset((file, _file_mark(file)) for file in path.iterdir()) or None
    return None


def _file_mark(path: Path) -> Hashable:
    """Differs after any write, rename or switch of a symbolic link."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_ctime_ns
    return None
