"""A loaded model."""

import os

from ragbag.core.description import Description
from ragbag.core.protocol import Recommender
from ragbag.core.requests import Request
from ragbag.core.results import Result
from ragbag.runtime.engine import LocalEngine
from ragbag.runtime.parts import ModelParts, RunOptions


class Model(Recommender):
    """Tables and LSTMs in this process, from `ragbag.load`. It never changes, and threads may share it."""

    def __init__(self, parts: ModelParts, options: RunOptions | None = None) -> None:
        self._parts = parts
        self._engine = LocalEngine(parts, options or RunOptions())

    def describe(self) -> Description:
        return self._engine.description

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a bundle. A file already at `path` stays whole until the new one is complete."""
        from ragbag.runtime.bundle import write_bundle

        write_bundle(self._parts, path)

    def _execute(self, request: Request) -> Result:
        return self._engine.execute(request)

    def __repr__(self) -> str:
        return f"Model(tables={list(self.tables)}, lstms={list(self.lstms)}, revision={self.revision!r})"
