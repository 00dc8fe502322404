"""Two models in one worker, over real gRPC. Each kernel can be held, so each queue is known."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support.held import HeldEngine
from support.raw_caller import RawCaller
from support.server import PATIENCE, wait_until
from tritonclient.utils import InferenceServerException

import ragbag
from ragbag import InvalidRequest, NotFound, Overloaded, Unavailable
from ragbag.core.requests import lookup_request
from ragbag.kernels import _native
from ragbag.server import counters, traffic, uploads
from ragbag.server.server import Server
from ragbag.server.settings import Settings
from ragbag.wire.generated import open_inference_pb2
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.methods import SERVICE
from ragbag.wire.outbox import frame_item
from ragbag.wire.requests import serialize_request

unary_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["unary", "stream"])
SERVING, NOT_SERVING = health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING
ROW_BYTES, MIB = 1024, 1 << 20
# A reply of 4 MiB, of which a model has room for two.
LARGE, ROOM = 4 * MIB // ROW_BYTES, 30 * MIB


def model_of(value):
    return ragbag.load({"t": np.full((4, ROW_BYTES // 4), value, np.float32)}, dtype="fp32")


def payload_for(model, bags=1):
    return serialize_request(lookup_request({"t": [0] * bags}, None, "error"), model).payload


def call_for(call_id, model, bags=1):
    payload = payload_for(model, bags)
    return frame_item(call_id, 4, len(payload)) + payload


def inputs_of(rows):
    arrays = {"t.ids": np.array(rows), "t.lengths": np.ones(len(rows), np.int64)}
    return [
        triton.InferInput(name, each.shape, "INT64").set_data_from_numpy(each)
        for name, each in arrays.items()
    ]


class Pair(ExitStack):
    """Model "a" answers ones, and "b" twos."""

    def start(self, held="", loaded="ab", **settings):
        self.engines = {"a": HeldEngine(model_of(1)), "b": HeldEngine(model_of(2))}
        first = {name: self.engines[name] for name in loaded}
        self.server = self.enter_context(Server(Settings(names=("a", "b"), port=0, **settings), first))
        self.threads = self.enter_context(ThreadPoolExecutor(16))
        self.channel = self.enter_context(grpc.insecure_channel(self.server.address))
        for name, engine in self.engines.items():
            self.callback(engine.release) if name in held else engine.release()
        self.counts = dict(zip(("a", "b", ""), counters.blocks_of(self.server.counts), strict=True))

    def client(self, model, **options):
        return self.enter_context(ragbag.Client(self.server.address, model=model, retries=0, **options))

    def value(self, model, bags=1, **options):
        return self.client(model, **options).lookup({"t": [0] * bags})["t"][0, 0]

    def queue(self, model, count, bags=1, **options):
        asked = [self.threads.submit(self.value, model, bags, **options) for _ in range(count)]
        wait_until(lambda: self.counts[model][counters.QUEUED] == count, "a full queue")
        return asked

    def ended_as(self, status, method="lookup"):
        return {name: int(block[counters.REQUESTS[method][status]]) for name, block in self.counts.items()}

    def stream(self, *messages):
        call = self.channel.stream_stream(f"/{SERVICE}/Stream", None, pb.StreamResponse.FromString)
        return call(iter(messages), timeout=PATIENCE)

    def listed(self):
        call = self.channel.unary_unary(f"/{SERVICE}/ListModels", None, pb.ListModelsResponse.FromString)
        return {model.name: model.revision for model in call(b"").models}


@pytest.fixture
def pair(monkeypatch):
    # The heap is also the clients' here, so it cannot tell how much is arriving.
    monkeypatch.setattr(uploads, "_heap_meter", lambda: None)
    with Pair() as stack:
        yield stack


@unary_and_streamed
def test_each_request_goes_to_the_model_that_it_names_and_counts_there(pair, stream):
    pair.start()
    assert [pair.value(model, stream=stream) for model in "abb"] == [1, 2, 2]
    with pytest.raises(InvalidRequest, match='names no model, and this server has several: "a", "b"'):
        pair.value("", stream=stream)
    with pytest.raises(NotFound, match=r'no model "c"\. This server has "a", "b"'):
        pair.value("c", stream=stream)
    with pytest.raises(NotFound, match='no feature "other"'):
        pair.client("b", stream=stream).lookup({"other": [0]})
    assert pair.ended_as("OK") == {"a": 1, "b": 2, "": 0}
    assert pair.ended_as("INVALID_ARGUMENT") == {"a": 0, "b": 0, "": 1}
    assert pair.ended_as("NOT_FOUND") == {"a": 0, "b": 1, "": 1}


def test_each_model_has_a_revision_of_its_own(pair):
    pair.start()
    before = pair.listed()
    assert before == {name: pair.client(name).describe().revision for name in "ab"}
    pair.server.swap(model_of(3)._engine, "b")
    assert pair.listed() == {"a": before["a"], "b": model_of(3).describe().revision}
    assert (pair.value("a", revision=before["a"]), pair.value("b")) == (1, 3)
    with pytest.raises(Unavailable, match="pinned to revision"):
        pair.value("b", revision=before["a"])
    with pytest.raises(InvalidRequest, match='several: "a", "b"'):
        pair.client("").describe()


def test_on_one_stream_a_held_model_delays_no_answer_of_another(pair):
    pair.start(held="a")
    responses = pair.stream(call_for(1, "a") + call_for(2, "b"), call_for(3, "b"))
    answers = (answer for response in responses for answer in response.answers)
    assert {next(answers).id, next(answers).id} == {2, 3}
    pair.engines["a"].release()
    (last,) = answers
    assert (last.id, last.lookup.revision) == (1, pair.engines["a"].description.revision)


def test_a_model_serves_and_is_healthy_while_another_is_loading(pair):
    pair.start(loaded="a")
    health = health_pb2_grpc.HealthStub(pair.channel)
    client = pair.enter_context(triton.InferenceServerClient(pair.server.address))

    def states():
        checked = [
            health.Check(health_pb2.HealthCheckRequest(service=name)).status for name in ("", "a", "b")
        ]
        ready = [client.is_server_ready(), client.is_model_ready("a"), client.is_model_ready("b")]
        assert ready == [status == SERVING for status in checked]
        return ready

    watched = health.Watch(health_pb2.HealthCheckRequest(service="b"), timeout=PATIENCE)
    assert (states(), next(watched).status) == ([False, True, False], NOT_SERVING)
    assert (pair.value("a"), pair.listed()["b"]) == (1, "")
    with pytest.raises(Unavailable, match="still loading"):
        pair.value("b")
    pair.server.swap(pair.engines["b"], "b")
    assert (states(), next(watched).status) == ([True, True, True], SERVING)
    pair.server.stop()
    assert next(watched).status == NOT_SERVING


def test_open_inference_reaches_each_model(pair):
    pair.start()
    client = pair.enter_context(triton.InferenceServerClient(pair.server.address))

    def infer(model, row=0):
        result = client.infer(model, inputs_of([row]))
        return result.get_response().model_name, result.as_numpy("t")[0, 0]

    assert [infer("a"), infer("b")] == [("a", 1), ("b", 2)]
    assert client.get_model_metadata("b").name == "b"
    assert not client.is_model_ready("c")
    with pytest.raises(InferenceServerException, match="out of range"):
        infer("b", row=9)
    assert pair.ended_as("INVALID_ARGUMENT", "unknown") == {"a": 0, "b": 1, "": 0}


@unary_and_streamed
def test_a_full_queue_takes_no_place_from_another_model(pair, stream):
    pair.start(held="ab", max_queue=4)
    first = pair.queue("a", 2, stream=stream)
    with pytest.raises(Overloaded, match="queue is full"):
        pair.value("a", stream=stream)
    second = pair.queue("b", 2, stream=stream)
    pair.engines["b"].release()
    assert [reply.result() for reply in second] == [2, 2]
    pair.engines["a"].release()
    assert [reply.result() for reply in first] == [1, 1]
    assert pair.ended_as("RESOURCE_EXHAUSTED") == {"a": 1, "b": 0, "": 0}


def test_an_overloaded_model_refuses_before_it_spends_time_on_a_check(pair):
    pair.start(held="a", max_queue=2)
    pair.queue("a", 1)
    with pytest.raises(Overloaded):
        pair.client("a").lookup({"other": [0]})


def test_queued_bytes_take_no_room_from_another_model(pair):
    pair.start(held="a", max_queue_size=ROOM)
    pair.queue("a", 2, LARGE)
    with pytest.raises(Overloaded, match='model "a": the queue is full'):
        pair.value("a", LARGE)
    assert pair.value("b", LARGE) == 2


def inference_for(model, bags):
    message = open_inference_pb2.ModelInferRequest(model_name=model)
    for name, value in (("t.ids", 0), ("t.lengths", 1)):
        message.inputs.add(name=name, datatype="INT32", shape=[bags])
        message.raw_input_contents.append(np.full(bags, value, np.int32).tobytes())
    return message.SerializeToString()


PATHS = {
    "unary": (f"/{SERVICE}/Lookup", payload_for),
    "stream": (f"/{SERVICE}/Stream", lambda model, bags: call_for(bags, model, bags)),
    "inference": ("/inference.GRPCInferenceService/ModelStreamInfer", inference_for),
}


@pytest.mark.parametrize("way", PATHS)
def test_unread_replies_take_no_room_from_another_model(pair, monkeypatch, way):
    monkeypatch.setattr(traffic, "_STALL_WHEN_FULL", PATIENCE)
    pair.start(max_queue_size=ROOM)
    path, message_for = PATHS[way]
    callers = [RawCaller(pair, path).send(message_for("a", LARGE), is_last=True) for _ in range(8)]
    wait_until(lambda: (pair.ended_as("OK")["a"], pair.ended_as("RESOURCE_EXHAUSTED")["a"]) == (2, 6))
    assert pair.value("b", 2 * LARGE) == pair.value("b", 2 * LARGE, stream=True) == 2
    for caller in callers:
        caller.close()
    wait_until(lambda: not pair.server._endpoint.traffic.total_bytes)
    assert pair.value("a", 2 * LARGE) == 1


@pytest.mark.parametrize("way", ["stream", "inference"])
def test_unread_replies_on_streams_of_both_models_are_bounded_and_count_for_neither(pair, monkeypatch, way):
    monkeypatch.setattr(traffic, "_STALL_WHEN_FULL", PATIENCE)
    pair.start(max_queue_size=ROOM)
    (path, message_for), common = PATHS[way], pair.server._endpoint.traffic

    def refusals():
        return sum(pair.ended_as("RESOURCE_EXHAUSTED", method)["a"] for method in ("lookup", "unknown"))

    for asked in range(1, 6):
        RawCaller(pair, path).send(message_for("b", 1)).send(message_for("a", LARGE))
        wait_until(lambda asked=asked: pair.ended_as("OK")["a"] + refusals() == asked)
    assert refusals() >= 2
    assert 8 * MIB <= common.nbytes == common.total_bytes < 13 * MIB
    assert [pair.value(model, 2 * LARGE) for model in "ab"] == [1, 2]


def test_large_messages_that_are_slow_to_check_hold_up_none_of_another_model(pair):
    pair.start(max_queue_size=ROOM)
    checking, may_end, prepare = [], threading.Event(), pair.engines["a"].prepare
    pair.callback(may_end.set)
    pair.engines["a"].prepare = lambda request: (checking.append(1), may_end.wait(), prepare(request))[-1]
    one_long_bag = {"t": np.zeros((1, 600_000), np.int32)}
    asked = [pair.threads.submit(pair.client("a").lookup, one_long_bag) for _ in range(traffic._DECODERS)]
    wait_until(lambda: len(checking) == len(asked))
    with pytest.raises(Overloaded):
        pair.client("a").lookup(one_long_bag)
    assert pair.client("b").lookup(one_long_bag)["t"][0, 0] == 1_200_000
    assert pair.ended_as("RESOURCE_EXHAUSTED") == {"a": 1, "b": 0, "": 0}


@pytest.mark.parametrize("cost", [1e-6, 1.0], ids=["batched", "in a lane"])
def test_each_model_runs_on_a_pool_of_its_own(pair, monkeypatch, cost):
    pools, used = threading.local(), {}
    monkeypatch.setattr(_native, "use_pool", lambda number: setattr(pools, "number", number))
    pair.start()
    for name, engine in pair.engines.items():
        engine._cost_of = lambda request: cost
        engine.run = lambda jobs, name=name, run=engine.run: (used.update({name: pools.number}), run(jobs))[1]
        pair.value(name)
    assert used == {"a": 0, "b": 1}
