"""A ModelInfer message's parameters, and the outputs that it asks for."""

from collections.abc import Mapping
from typing import Any

from ragbag.core.errors import InvalidRequest, quoted
from ragbag.wire.generated import open_inference_pb2 as pb

# Other clients send these, and no value of them changes an answer here: outputs are always raw, a request has
# one response, and there is one level of priority.
_IDLE = frozenset({"binary_data_output", "triton_enable_empty_final_response", "priority"})
_RAW_OUTPUT = "binary_data"
_HINTS = {"top_k": ' It names the feature to search. Give the number of results in "k".'}


class Parameters:
    """Notes which parameters were read, so that none is ignored."""

    def __init__(self, given: Mapping[str, pb.InferParameter]) -> None:
        self._given = given
        self._unread = set(given) - _IDLE

    def text(self, name: str, owner: str | None = None) -> str | None:
        """`<owner>.<name>` if it is set, else `<name>`."""
        if not self._given:
            return None
        keys = [name] if owner is None else [name, f"{owner}.{name}"]
        values: list[str] = [self._read(key, "string_param") for key in keys if key in self._given]
        return values[-1] if values else None

    def integer(self, name: str) -> int | None:
        return self._read(name, "int64_param", "uint64_param") if name in self._given else None

    def flag(self, name: str) -> bool:
        return name in self._given and self._read(name, "bool_param")

    def timeout(self) -> float | None:
        """Triton's limit on a request's time in the queue, which it gives in microseconds."""
        return (self.integer("timeout") or 0) / 1e6 or None

    def refuse_unread(self) -> None:
        if self._unread:
            raise InvalidRequest(
                f"the parameter {quoted(min(self._unread))} has no meaning in this request. Lookups take "
                "pooling, <feature>.pooling and out_of_range; encodes of ids take table or <rnn>.table; "
                "a score takes <input>.shared and out_of_range; a search takes top_k, k, metric, bias and "
                "out_of_range."
            )

    def _read(self, key: str, *kinds: str) -> Any:
        self._unread.discard(key)
        kind = self._given[key].WhichOneof("parameter_choice")
        if kind is None or kind not in kinds:
            raise InvalidRequest(
                f"the parameter {quoted(key)} must be set as {kinds[0]}.{_HINTS.get(key, '')}"
            )
        return getattr(self._given[key], kind)


def asked_outputs(message: pb.ModelInferRequest, most: int) -> dict[str, None]:
    asked: dict[str, None] = {}
    for output in message.outputs:
        name = output.name
        if name in asked:
            raise InvalidRequest(f"output {quoted(name)} is asked for twice.")
        if len(asked) > most:
            raise InvalidRequest(f"{len(message.inputs)} inputs cannot give {len(message.outputs)} outputs.")
        if output.parameters and (stray := set(output.parameters) - {_RAW_OUTPUT}):
            raise InvalidRequest(
                f"output {quoted(name)}: the parameter {quoted(min(stray))} is not supported. Leave it out."
            )
        asked[name] = None
    return asked
