"""An encode and its result on the wire."""

from ragbag.core.errors import InvalidRequest
from ragbag.core.requests import EncodeRequest, step_matrix
from ragbag.core.results import State
from ragbag.wire.arrays import decode_floats, decode_ints, decode_lengths, encode_floats, encode_ints
from ragbag.wire.framing import Parts, enum_value
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import Limits
from ragbag.wire.methods import Decoded, Method
from ragbag.wire.parsing import parse_known

# In the order of the numbers of OutOfRange.
_SKIPS = (False, False, True)


def _serialize_request(request: EncodeRequest, model: str, revision: str) -> Parts:
    head = pb.EncodeRequest(
        model=model,
        revision=revision,
        lstm=request.lstm,
        table=request.table,
        return_sequences=request.return_sequences,
        out_of_range=pb.OUT_OF_RANGE_SKIP if request.skip_out_of_range else pb.OUT_OF_RANGE_DEFAULT,
    )
    parts = [head.SerializeToString(), *encode_ints(4, request.lengths)]
    if request.ids is not None:
        parts += encode_ints(6, request.ids)
    if request.vectors is not None:
        parts += encode_floats(7, request.vectors)
    for number, array in enumerate(request.initial or (), 8):
        if array is not None:
            parts += encode_floats(number, array)
    return parts


def _decode_request(data: bytes, limits: Limits) -> Decoded:
    message = parse_known(pb.EncodeRequest, data, limits)
    request = EncodeRequest(message.lstm, decode_lengths(message.lengths, "lengths", limits.check_steps))
    request.return_sequences = message.return_sequences
    request.skip_out_of_range = enum_value(_SKIPS, message.out_of_range, "out_of_range")
    if message.HasField("table"):
        request.table = message.table
    if message.HasField("table") or message.HasField("ids"):
        request.ids = decode_ints(message.ids, "steps", limits.check_steps)
    if message.HasField("vectors"):
        request.vectors = step_matrix(decode_floats(message.vectors, "vectors"))
    has_c = message.HasField("initial_c")
    if has_c and not message.HasField("initial_h"):
        raise InvalidRequest("initial_c goes together with initial_h. Set both, or neither.")
    if message.HasField("initial_h"):
        request.initial = (
            decode_floats(message.initial_h, "values of initial_h"),
            decode_floats(message.initial_c, "values of initial_c") if has_c else None,
        )
    return request, message.model, message.revision


def _check_limits(request: EncodeRequest, limits: Limits) -> int:
    arrays = [array for array in (request.ids, request.vectors) if array is not None]
    limits.check_steps(sum(map(len, arrays)), "steps")
    limits.check_steps(len(request.lengths), "sequences")
    initial = [array for array in request.initial or () if array is not None]
    return sum(array.nbytes for array in (*arrays, request.lengths, *initial))


def _serialize_result(result: State, head: bytes) -> Parts:
    output = () if result.output is None else encode_floats(5, result.output)
    c = () if result.c is None else encode_floats(4, result.c)
    return [head, *encode_floats(3, result.h), *c, *output]


def _decode_result(message: pb.EncodeResponse, _: tuple[str, ...]) -> State:
    h = decode_floats(message.h, "h").copy()
    c = decode_floats(message.c, "c").copy() if message.HasField("c") else None
    output = decode_floats(message.output, "output").copy() if message.HasField("output") else None
    return State(h, c, output, message.revision, message.execution.reduce_range)


ENCODE = Method(
    rpc="Encode",
    field="encode",
    number=5,
    request_type=EncodeRequest,
    result_type=State,
    response_type=pb.EncodeResponse,
    serialize_request=_serialize_request,
    decode_request=_decode_request,
    check_limits=_check_limits,
    serialize_result=_serialize_result,
    decode_result=_decode_result,
)
