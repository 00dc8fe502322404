"""Checks a lookup against a model, and words the refusals. It lies below the kernels, which need it.

Native code makes the same checks faster and says only whether they passed; these then find the fault.
"""

import numpy as np

from ragbag.core.arrays import Ints, require_finite
from ragbag.core.description import Description, Feature
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.keys import Ids, Key, RawKeys
from ragbag.core.ragged import split_features
from ragbag.core.requests import LookupRequest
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


def require_rows(ids: Ids, what: str) -> Ints:
    """Refuses what only a table with keys can take."""
    if type(ids) is not RawKeys:
        return ids
    position = ids.first_non_row()
    if position is not None:
        raise not_a_row(ids[position], position, what)
    return ids.numbers


def not_a_row(key: Key, position: int | list[int], what: str) -> InvalidRequest:
    fault = (
        f"ids must be integers, but position {position} holds a str"
        if isinstance(key, str)
        else f"ids: {key} is out of range for a signed 64-bit integer"
    )
    return InvalidRequest(f"{what}: {fault}. Send row numbers, or load the table with keys= (--keys).")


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
