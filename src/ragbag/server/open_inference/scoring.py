"""ModelInfer's tensors as the inputs of the graph."""

from collections.abc import Iterator, Mapping
from typing import Any

from numpy.typing import NDArray

from ragbag.core.description import BATCH, GraphInfo, KeysInfo, TensorInfo
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.requests import ScoreInput, ScoreRequest
from ragbag.core.requests.arguments import skips_out_of_range
from ragbag.server.open_inference.parameters import Parameters
from ragbag.server.open_inference.tensors import DATATYPE_OF, KEY_DATATYPES, Described
from ragbag.wire.packed_inputs import make_bags

_BAG_PARTS = ("lengths", "weights")


def decode_score(
    tensors: Mapping[str, NDArray[Any]], graph: GraphInfo, parameters: Parameters
) -> ScoreRequest:
    """`<name>.lengths` and `<name>.weights` belong to `<name>`, unless the graph has an input so named."""
    values: dict[str, NDArray[Any]] = {}
    parts: dict[str, dict[str, NDArray[Any]]] = {}
    for name, array in tensors.items():
        owner, _, part = name.rpartition(".")
        if name not in graph.inputs and owner in graph.inputs and part in (*_BAG_PARTS, "ids"):
            if part == "ids" or owner not in tensors:
                raise InvalidRequest(
                    f"a score takes the ids of {quoted(owner)} under that name, but the request has "
                    f"{quoted(name)}{'' if part == 'ids' else ' without them'}."
                )
            parts.setdefault(owner, {})[part] = array.reshape(-1)
        else:
            values[name] = array
    out_of_range = parameters.text("out_of_range")
    request = ScoreRequest({}, {}, out_of_range is not None and skips_out_of_range(out_of_range))
    for name, array in values.items():
        value: ScoreInput = _bags(name, array, parts[name]) if name in parts else array
        if not parameters.flag(f"{name}.shared"):
            request.inputs[name] = value
        elif value is array and _is_batch_of_one(array, graph.inputs.get(name)):
            request.shared[name] = array.reshape(array.shape[1:])
        else:
            request.shared[name] = value
    return request


def _bags(name: str, ids: NDArray[Any], parts: Mapping[str, NDArray[Any]]) -> ScoreInput:
    if "lengths" not in parts:
        raise InvalidRequest(
            f"the request has weights for {quoted(name)}, but lacks {quoted(f'{name}.lengths')}."
        )
    return make_bags(name, (), ids.reshape(-1), parts["lengths"], parts.get("weights"))


def _is_batch_of_one(array: NDArray[Any], info: TensorInfo | None) -> bool:
    """Many clients cannot send a tensor without axes, so a shared input may keep its batch axis."""
    if info is None or info.shape[:1] != (BATCH,):
        return False
    return array.ndim == len(info.shape) + info.ragged and array.shape[0] == 1


def described_tensors(tensors: Mapping[str, TensorInfo], keys: Mapping[str, KeysInfo]) -> Iterator[Described]:
    for name, info in tensors.items():
        # Only text holds keys of several kinds.
        datatypes = {KEY_DATATYPES[keys[table].kind] for table in info.keys} or {DATATYPE_OF[info.dtype]}
        datatype = datatypes.pop() if len(datatypes) == 1 else KEY_DATATYPES["string"]
        yield name, datatype, [-1 if isinstance(size, str) else size for size in info.shape]
        if info.ragged:
            yield f"{name}.lengths", "INT64", [-1]
        if info.weighted:
            yield f"{name}.weights", "FP32", [-1]
