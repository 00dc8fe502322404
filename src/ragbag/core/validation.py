"""Checks a request against a model, and words the refusals.

Native code makes the same checks faster and says only whether they passed; these then find the fault.
"""

import numpy as np

from ragbag.core.arrays import Ints, require_finite
from ragbag.core.description import Description, Feature, LstmInfo
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.ragged import check_lengths, split_features
from ragbag.core.requests import EncodeRequest, LookupRequest, TopKRequest
from ragbag.core.results import LookupLayout


def resolve_features(request: LookupRequest, model: Description) -> tuple[list[Feature], LookupLayout]:
    """Each key's feature with the request's pooling applied, and the layout of the result."""
    keys = request.bags.keys
    modes = request.pooling if isinstance(request.pooling, tuple) else (request.pooling,) * len(keys)
    if len(modes) != len(keys):
        raise InvalidRequest(f"there are {len(modes)} pooling modes for {len(keys)} features.")
    unweighted = set(request.unweighted)
    features: dict[str, Feature] = {}
    for key, mode in zip(keys, modes, strict=True):
        if key in features:
            raise InvalidRequest(f"feature {quoted(key)} appears twice in the request.")
        own = model.feature(key)
        features[key] = Feature(own.table, pooling=mode or own.pooling, padding_id=own.padding_id)
        if features[key].pooling == "max" and request.bags.weights is not None and key not in unweighted:
            raise InvalidRequest(
                f'feature {quoted(key)}: pooling "max" takes no weights. Use "sum" or "mean".'
            )
    if stray := unweighted - features.keys():
        raise InvalidRequest(f"{quoted(min(stray))} is marked as unweighted, but is not in the request.")
    resolved = list(features.values())
    dims = [model.tables[feature.table].dim for feature in resolved]
    return resolved, LookupLayout(keys, dims, [feature.pooling != "none" for feature in resolved])


def check_lookup_values(request: LookupRequest, model: Description) -> None:
    """Checks the lengths, ids and weights."""
    for key, bags in split_features(request.bags):
        if bags.weights is not None:
            require_finite(bags.weights, f"the weights of {quoted(key)}")
        if not request.skip_out_of_range:
            check_ids(bags.values, key, model, remedy=' Pass out_of_range="skip" to ignore such ids.')


def check_ids(ids: Ints, feature: str, model: Description, remedy: str = "") -> None:
    table = model.feature(feature).table
    rows = model.tables[table].rows
    if len(ids) and (ids.min() < 0 or ids.max() >= rows):
        position = int(np.argmax((ids < 0) | (ids >= rows)))
        through = "" if feature == table else f" (feature {quoted(feature)})"
        raise InvalidRequest(
            f"table {quoted(table)}{through}: id {ids[position]} at position {position} is out of range "
            f"(rows: {rows}).{remedy}"
        )


def check_encode_shapes(request: EncodeRequest, model: Description) -> LstmInfo:
    lstm = model.lstm(request.lstm)
    if fault := _input_fault(request, lstm, model) or _initial_fault(request, lstm):
        raise InvalidRequest(f"LSTM {quoted(request.lstm)}{fault}")
    return lstm


def _input_fault(request: EncodeRequest, lstm: LstmInfo, model: Description) -> str | None:
    size, vectors = lstm.input_size, request.vectors
    if request.table is not None and request.ids is not None and vectors is None:
        dim = model.tables[model.feature(request.table).table].dim
        if dim != size:
            return f" takes inputs of size {size}, but {quoted(request.table)} has dim {dim}."
    elif request.table is None and request.ids is None and vectors is not None:
        if len(vectors) and vectors.shape[1:] != (size,):
            return f" takes inputs of size {size}, but these are {vectors.shape[-1]} wide."
    else:
        return ": send either ids with a table, or vectors."
    return None


def _initial_fault(request: EncodeRequest, lstm: LstmInfo) -> str | None:
    if request.initial is None:
        return None
    if lstm.bidirectional:
        return " is bidirectional, so it cannot continue from initial=. Send the whole history."
    for part, array, size in zip("hc", request.initial, (lstm.output_size, lstm.hidden_size), strict=True):
        expected = (lstm.num_layers, len(request.lengths), size)
        if array.shape != expected:
            return f": initial {part} has shape {array.shape}, but must be {expected}."
    return None


def check_encode_values(request: EncodeRequest, model: Description) -> None:
    if request.table is not None and request.ids is not None:
        check_lengths(request.lengths, len(request.ids))
        check_ids(request.ids, request.table, model)
    if request.vectors is not None:
        check_lengths(request.lengths, len(request.vectors))
        require_finite(request.vectors, f"the input of LSTM {quoted(request.lstm)}")
    for part, array in zip("hc", request.initial or (), strict=False):
        require_finite(array, f"initial {part}")


def check_top_k(request: TopKRequest, model: Description) -> Feature:
    feature = model.feature(request.table)
    dim = model.tables[feature.table].dim
    count, width = request.queries.shape
    if count and width != dim:
        raise InvalidRequest(
            f"table {quoted(feature.table)} has dim {dim}, but the queries are {width} wide."
        )
    if not 1 <= request.k < 2**63:
        raise InvalidRequest("k must be at least 1, and fit a 64-bit integer.")
    require_finite(request.queries, "queries")
    if request.exclude is not None:
        if len(request.exclude) != count:
            raise InvalidRequest(
                f"exclude has {len(request.exclude)} lists for {count} queries. Give one each."
            )
        check_ids(request.exclude.values, request.table, model, remedy=" Remove it from exclude.")
    return feature
