"""A loaded model."""

import os
from typing import NoReturn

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
        """Writes a bundle, never over a checkpoint. An old one stays whole until the new is complete."""
        from ragbag.runtime.bundle import write_bundle

        write_bundle(self._parts, path)

    def _execute(self, request: Request) -> Result:
        return self._engine.execute(request)

    def __copy__(self) -> "Model":
        return self

    def __deepcopy__(self, memo: object) -> "Model":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Model cannot be pickled. Save a bundle with model.save(path), and call ragbag.load(path) "
            "where the model is needed."
        )

    def __repr__(self) -> str:
        return f"Model(tables={list(self.tables)}, lstms={list(self.lstms)}, revision={self.revision!r})"
