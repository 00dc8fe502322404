"""Notices that a model's files have changed."""

import contextlib
from pathlib import Path
from typing import TypeAlias

Fingerprint: TypeAlias = frozenset[tuple[Path, int, int, int]]


def fingerprint(source: Path) -> Fingerprint:
    """Differs after any write, rename or switch of a symbolic link."""
    paths, marks = [source], []
    with contextlib.suppress(OSError):
        if source.is_dir():
            paths = list(source.rglob("*"))
        elif source.name.endswith(".index.json"):  # its shards lie beside it
            paths += source.parent.glob(f"*{Path(source.name.removesuffix('.index.json')).suffix}")
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.stat()
            if path.is_file():
                marks.append((path, status.st_ino, status.st_size, status.st_ctime_ns))
    return frozenset(marks)


class Watch:
    def __init__(self, source: Path) -> None:
        self._source = source
        self._tried = self._last_seen = fingerprint(source)

    def note_attempt(self) -> None:
        self._tried = fingerprint(self._source)

    def has_news(self) -> bool:
        """Whether the files differ from those last tried, and have been still since the last call."""
        before, self._last_seen = self._last_seen, fingerprint(self._source)
        return bool(before) and before == self._last_seen != self._tried
