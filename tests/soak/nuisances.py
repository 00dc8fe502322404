"""Callers that misbehave: they send damaged messages, or leave replies unread."""

import asyncio
from contextlib import suppress

import grpc
import numpy as np
from support.fields import UNKNOWN_FIELD, call_of, sized

from ragbag.core import requests
from ragbag.wire.generated import open_inference_pb2
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.methods import SERVICE
from ragbag.wire.requests import serialize_request
from ragbag.wire.responses import decode_reply
from soak.callers import OWN_SOCKET, PATIENCE
from soak.cases import NAME, any_case, large_reply

STREAM = f"/{SERVICE}/Stream"
OTHER_PATHS = (
    f"/{SERVICE}/Describe",
    f"/{SERVICE}/Absent",
    "/grpc.health.v1.Health/Check",
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
)
# Damage may leave a valid request, or one that names another model or revision.
FAIR_OUTCOMES = {"OK", "INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "UNIMPLEMENTED"}
STATUS_OF_CODE = {code.value[0]: code.name for code in grpc.StatusCode}
# Keeps gRPC from taking a reply in on the caller's behalf.
SMALL_WINDOW = [*OWN_SOCKET, ("grpc.http2.bdp_probe", 0), ("grpc.max_receive_message_length", -1)]
UNREAD_REPLIES, UNREAD_BYTES = 64, 4 << 20


def serialized(case):
    options, arguments = case.options, case.arguments
    skip = options.get("out_of_range", "error")
    if case.operator == "lookup":
        request = requests.lookup_request(*arguments, options.get("pooling"), skip)
    elif case.operator == "encode":
        request = requests.encode_request(*arguments, options["table"], None, False, skip)
    elif case.operator == "top_k":
        search = options["k"], options["metric"], options["exclude"]
        request = requests.top_k_request(*arguments, *search, None, None, skip)
    else:
        request = requests.score_request(*arguments, options["shared"], skip)
    return serialize_request(request)


def _inference(case):
    message = open_inference_pb2.ModelInferRequest(model_name=NAME)
    for name, array in case.tensors.items():
        if array.dtype != object:
            message.inputs.add(name=name, datatype="INT64" if array.dtype == np.int64 else "FP32")
            message.inputs[-1].shape[:] = array.shape
            message.raw_input_contents.append(array.tobytes())
    return message.SerializeToString()


def _damaged(rng, payload):
    """The bytes, and whether they are sure to be refused."""
    kind, start = rng.random(), rng.integers(len(payload))
    if kind < 0.1:
        return payload + UNKNOWN_FIELD, True
    if kind < 0.11:
        return payload + sized(4) * 300_000 + b"\xff", True
    end = start + rng.choice([0, 1, 1, 1, 4, 10_000])
    return payload[:start] + rng.bytes(rng.integers(4)) + payload[end:], False


async def send_damaged(rng, channel, judge):
    case, kind = any_case(rng), rng.random()
    request = serialized(case)
    path, payload = f"/{SERVICE}/{request.method.rpc}", request.payload
    if kind < 0.2:
        path, payload = "/inference.GRPCInferenceService/ModelInfer", _inference(case)
    data, is_hopeless = _damaged(rng, payload)
    is_hopeless &= kind >= 0.2  # that protocol ignores unknown fields
    if kind > 0.9:
        path, is_hopeless = OTHER_PATHS[rng.integers(len(OTHER_PATHS))], False
    elif kind > 0.8:
        path, (data, is_hopeless) = STREAM, _damaged(rng, call_of(1, request.method.number, payload))
    elif kind > 0.6:
        path, data = STREAM, call_of(1, request.method.number, data)
    try:
        replies = [reply async for reply in channel.unary_stream(path)(data, timeout=PATIENCE)]
        statuses = _statuses(replies) if path == STREAM else {"OK"}
    except grpc.aio.AioRpcError as error:
        statuses = {error.code().name}
    fair = FAIR_OUTCOMES - ({"OK"} if is_hopeless else set())
    assert statuses <= fair | judge.excused, f"{path} gave {statuses} for {data[:200]!r}"
    judge.tally["damaged", "answered" if statuses <= {"OK"} else "refused"] += 1


def _statuses(replies):
    answers = (answer for reply in replies for answer in pb.StreamResponse.FromString(reply).answers)
    return {STATUS_OF_CODE[answer.error.code] for answer in answers}


async def stall(rng, address, judge, meanwhile):
    """Asks one worker for more than it may hold, and reads none of it until `meanwhile` has returned."""
    case = large_reply(rng, UNREAD_BYTES)
    request, since = serialized(case), judge.settled
    async with grpc.aio.insecure_channel(address, SMALL_WINDOW) as channel:
        stream = channel.stream_stream(STREAM)()
        calls = []
        for number in range(UNREAD_REPLIES):
            calls.append(channel.unary_stream(f"/{SERVICE}/Lookup")(request.payload))
            if number < 2:
                with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # it has been dropped
                    await stream.write(call_of(number, request.method.number, request.payload))
            await asyncio.sleep(0.01)
        await meanwhile()
        # Half of the callers wake up. The others leave with the channel.
        for call in calls[::2]:
            try:
                reply = await asyncio.wait_for(call.read(), PATIENCE)
            except grpc.aio.AioRpcError as error:
                if (status := error.code().name) not in ("RESOURCE_EXHAUSTED", "UNAVAILABLE"):
                    raise
                judge.tally["stalled", status] += 1
            else:
                result = decode_reply(pb.LookupResponse.FromString(reply), request).result
                judge.answer(case, since, result.revision, case.bits(result))
                judge.tally["stalled", "answered"] += 1
