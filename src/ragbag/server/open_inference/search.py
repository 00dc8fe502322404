"""ModelInfer's tensors as a top_k, and its result as tensors."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.description import Description
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.keys import flat_ids
from ragbag.core.masks import RowMask
from ragbag.core.ragged import Ragged
from ragbag.core.requests import ScoreRequest, TopKRequest, top_k_request
from ragbag.core.requests.top_k import Allowed
from ragbag.core.results import TopK
from ragbag.server.open_inference.parameters import Parameters
from ragbag.server.open_inference.scoring import decode_score
from ragbag.server.open_inference.tensors import Described, id_datatype

_Tensors = Mapping[str, NDArray[Any]]

# Those that end in .ids and .lengths are decoded and counted as a lookup's are.
_FILTERS = ("exclude.ids", "exclude.lengths", "allow.ids", "allow.mask", "allow.bits")
_OUTPUTS = ("ids", "scores", "lengths")
_DEFAULT_K = 10


def searched_feature(tensors: _Tensors, model: Description, parameters: Parameters) -> str | None:
    """The feature that a request searches, if it is a search."""
    if (feature := parameters.text("top_k")) is not None:
        return feature
    for name in tensors:
        if name.endswith(".queries") and not (model.graph and name in model.graph.inputs):
            return name.removesuffix(".queries")
    return None


def decode_search(feature: str, tensors: _Tensors, model: Description, parameters: Parameters) -> TopKRequest:
    """Without `<feature>.queries`, the tensors that are no filter are the graph's inputs."""
    rows = model.tables[model.feature(feature).table].rows
    others = dict(tensors)
    filters = {part: others.pop(f"{feature}.{part}") for part in _FILTERS if f"{feature}.{part}" in others}
    queries: NDArray[Any] | ScoreRequest | None = others.pop(f"{feature}.queries", None)
    if queries is None:
        if not others or model.graph is None:
            raise InvalidRequest(f"the search lacks the input {quoted(f'{feature}.queries')}.")
        queries = decode_score(others, model.runnable_graph(), parameters)
    elif others:
        raise InvalidRequest(
            f"input {quoted(min(others))} has no meaning in a search of {quoted(feature)}, which takes "
            f"{', '.join(f'<feature>.{part}' for part in ('queries', *_FILTERS))}. Send it apart."
        )
    k, metric, out_of_range = (
        parameters.integer("k"),
        parameters.text("metric"),
        parameters.text("out_of_range"),
    )
    return top_k_request(
        feature,
        queries,
        _DEFAULT_K if k is None else k,
        "dot" if metric is None else metric,
        _excluded(feature, filters),
        _allowed(feature, filters, rows),
        parameters.text("bias"),
        "error" if out_of_range is None else out_of_range,
    )


def output_names(feature: str) -> list[str]:
    return [f"{feature}.{part}" for part in _OUTPUTS]


def search_outputs(request: TopKRequest, result: TopK, parameters: Any) -> _Tensors:
    return dict(zip(output_names(request.table), (result.ids, result.scores, result.lengths), strict=True))


def search_inputs(feature: str, model: Description) -> Iterator[Described]:
    table = model.tables[model.features[feature].table]
    yield f"{feature}.queries", "FP32", [-1, table.dim]
    ids = id_datatype(model, feature)
    for part, datatype in zip(_FILTERS[:3], (ids, "INT64", ids), strict=True):
        yield f"{feature}.{part}", datatype, [-1]
    yield f"{feature}.allow.mask", "BOOL", [table.rows]
    yield f"{feature}.allow.bits", "UINT8", [(table.rows + 7) // 8]


def search_output_tensors(feature: str, model: Description) -> Iterator[Described]:
    datatypes = id_datatype(model, feature), "FP32", "INT64"
    for name, datatype in zip(output_names(feature), datatypes, strict=True):
        yield name, datatype, [-1]


def _excluded(feature: str, filters: _Tensors) -> Ragged | None:
    ids, lengths = filters.get("exclude.ids"), filters.get("exclude.lengths")
    if ids is None and lengths is None:
        return None
    if ids is None or lengths is None:
        missing = f"{feature}.exclude.{'ids' if ids is None else 'lengths'}"
        raise InvalidRequest(f"the request lacks the input {quoted(missing)}.")
    try:
        return Ragged(ids.reshape(-1), lengths=lengths.reshape(-1))
    except InvalidRequest as error:
        raise InvalidRequest(f"exclude: {error}") from None


def _allowed(feature: str, filters: _Tensors, rows: int) -> Allowed | None:
    given = [part for part in filters if part.startswith("allow.")]
    if not given:
        return None
    name, values = quoted(f"{feature}.{given[0]}"), filters[given[0]].reshape(-1)
    if len(given) > 1:
        raise InvalidRequest(f"the request has both {name} and {quoted(f'{feature}.{given[1]}')}. Send one.")
    if given == ["allow.ids"]:
        return flat_ids(values, f"the ids in {name}")
    if given == ["allow.mask"]:
        if getattr(values, "dtype", None) != np.bool_:
            raise InvalidRequest(f"input {name} must be BOOL, with one value a row.")
        return RowMask.from_bools(values)
    # Typed contents of a narrow datatype are read as wide integers.
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "iu" or (values >> 7 >> 1).any():
        raise InvalidRequest(f"input {name} must be UINT8, with one bit a row.")
    return RowMask(values.astype(np.uint8, copy=False), rows)
