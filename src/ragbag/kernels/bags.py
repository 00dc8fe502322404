"""`embedding_bag` on a plain array."""

from typing import Any

import numpy as np

from ragbag.core.arrays import Floats, as_floats, plain, to_numpy
from ragbag.core.description import Description, Feature, with_valid_padding
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.requests import lookup_request
from ragbag.core.validation import require_rows
from ragbag.kernels.bag_operator import BagOperator
from ragbag.kernels.cost import CostModel
from ragbag.kernels.cpu import active_isa, resolve_threads
from ragbag.kernels.table import PackedTable

_NAME = "table"


def embedding_bag(
    table: Any,
    bags: Any,
    *,
    pooling: str = "sum",
    padding_id: int | None = None,
    out_of_range: str = "error",
    threads: int | None = None,
) -> Floats:
    """Pools rows of a (rows, dim) float array, as `Model.lookup` does for one feature.

    A contiguous float32 or float16 array is read in place; any other is converted to float32 first.
    """
    array = to_numpy(table, "the table")
    if array.ndim != 2 or array.dtype.kind != "f" or not array.shape[1]:
        raise InvalidRequest(f"the table must be a (rows, dim) float array, not {array.dtype} {array.shape}.")
    dtype, values = (
        ("fp16", plain(array)) if array.dtype == np.float16 else ("fp32", as_floats(array, "the table"))
    )
    packed = PackedTable(values.view(np.uint8), dtype, array.shape[1])
    feature = with_valid_padding(_NAME, Feature(_NAME, pooling="sum", padding_id=padding_id), packed.rows)
    model = Description({_NAME: packed.info}, {_NAME: feature}, {}, frozenset(), "", active_isa(), False)
    operator = BagOperator({_NAME: packed}, model, CostModel(), resolve_threads(threads))
    request = lookup_request({_NAME: bags}, pooling, out_of_range)
    request.bags.values = require_rows(request.bags.values, f"feature {quoted(_NAME)}")
    return operator.execute(request)[_NAME]
