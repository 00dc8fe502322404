"""A loaded model."""

import os
import warnings
from typing import Any, NoReturn

from ragbag.core.description import COMPONENT_INFOS, Description
from ragbag.core.protocol import Recommender
from ragbag.core.requests import Request, ScoreRequest
from ragbag.core.requests.arguments import skips_out_of_range
from ragbag.core.results import Result, Scores
from ragbag.formats.parts import ModelParts
from ragbag.graph.stored import fault_in, left_out
from ragbag.runtime.engine import LocalEngine
from ragbag.runtime.options import RunOptions


class Model(Recommender):
    """What `ragbag.load` gives: tables, LSTMs, GRUs and a graph. It is immutable and thread-safe."""

    def __init__(self, parts: ModelParts, options: RunOptions | None = None) -> None:
        self._parts = parts
        self._engine = LocalEngine(parts, options or RunOptions())

    def describe(self) -> Description:
        return self._engine.description

    def score(self, inputs: Any, *, shared: Any = None, out_of_range: str = "error") -> Scores:
        if type(inputs) is not dict or (shared is not None and type(shared) is not dict):
            return super().score(inputs, shared=shared, out_of_range=out_of_range)
        # The executor converts values only if native code declines them, which spares a pass over the inputs.
        request = ScoreRequest(
            inputs, shared or {}, out_of_range != "error" and skips_out_of_range(out_of_range)
        )
        return self._engine.execute(request)  # type: ignore[return-value]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a bundle, never over a checkpoint. An old one stays whole until the new is complete."""
        from ragbag.formats.bundle import write_bundle

        write_bundle(self._parts, path)
        if fault := fault_in(self._parts.components):
            warnings.warn(left_out(fault), stacklevel=2)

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
        kinds = [f"{kind}={list(getattr(self.describe(), kind))}" for kind in ("tables", *COMPONENT_INFOS)]
        if graph := self.describe().graph:
            signature = f"{list(graph.inputs)} -> {list(graph.outputs)}"
            kinds.append(f"graph={'<cannot run>' if graph.fault else signature}")
        return f"Model({', '.join(kinds)}, revision={self.revision!r})"
