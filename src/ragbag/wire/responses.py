"""Results to bytes, and messages to results."""

from functools import lru_cache
from typing import Any, NamedTuple

from ragbag.core.errors import RagbagError
from ragbag.core.results import Result
from ragbag.wire.framing import Parts
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.operators import METHOD_OF_RESULT
from ragbag.wire.requests import SerializedRequest


class Reply(NamedTuple):
    result: Result
    # The requests that ran together, this one included.
    batched_requests: int
    workers: int


@lru_cache(maxsize=1024)
def response_head(revision: str, isa: str, reduce_range: bool, batched_requests: int, workers: int) -> bytes:
    """The two fields with which every response starts."""
    execution = pb.Execution(
        isa=isa, reduce_range=reduce_range, batched_requests=batched_requests, workers=workers
    )
    return pb.LookupResponse(revision=revision, execution=execution).SerializeToString()


def serialize_result(result: Result, head: bytes) -> Parts:
    return METHOD_OF_RESULT[type(result)].serialize_result(result, head)


def decode_reply(message: Any, request: SerializedRequest) -> Reply:
    """Results are copied out of the message, so that they are writable like a local model's."""
    execution = message.execution
    try:
        result = request.method.decode_result(message, request.keys)
    except ValueError as error:
        raise RagbagError(f"the server's reply is malformed: {error}") from None
    return Reply(result, execution.batched_requests, execution.workers)
