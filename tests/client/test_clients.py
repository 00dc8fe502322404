"""Both clients, on both transports, against a real server process."""

import asyncio
import dataclasses
import gc
import socket
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from support.bags import T
from support.clients import Blocking
from support.served import assert_same_result, lookup_of, requests, served_model
from support.server import PATIENCE, ServerProcess, wait_until

import ragbag
from ragbag import InvalidRequest, NotFound, Unavailable
from ragbag.wire.errors import RevisionMismatch


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tmp_path_factory.mktemp("clients") / "shop.ragbag"
    served_model().save(path)
    with ServerProcess(path, "--max-message-size", "1MiB") as process:
        yield process
    assert "Traceback" not in process.output


@pytest.fixture(scope="module")
def client(connect, server):
    with connect(server.address) as opened:
        yield opened


@settings(max_examples=25)
@given(request=requests)
def test_a_reply_has_the_same_bits_as_a_local_result(client, request):
    assert_same_result(client._execute(request), served_model()._execute(request))


def test_the_public_methods_take_a_local_models_arguments(client):
    def use(model):
        state = model.encode("rnn", [[3, 1], []], table="item")
        return (
            model.lookup({"item": [[3, 99], []], "T": [1, 2]}, pooling={"item": "max"}, out_of_range="skip"),
            model.encode("rnn", [[4], [5]], table="item", initial=state, return_sequences=True),
            model.top_k("item", np.ones(8), k=3, metric="cosine", exclude=[[1, 2]]),
        )

    assert client.describe() == served_model().describe()
    for got, wanted in zip(use(client), use(served_model()), strict=True):
        assert_same_result(got, wanted)


MISTAKES = [
    lambda model: model.lookup({"T": [4]}),
    lambda model: model.lookup({"T": [2**40]}),
    lambda model: model.lookup({"itme": [1]}),
    lambda model: model.lookup({"名前%20\n": [1]}),
    lambda model: model.lookup({"T": [1.5]}),
    lambda model: model.lookup(ragbag.KeyedRagged(["T"], [1, 2], lengths=[1])),
    lambda model: model.lookup(ragbag.KeyedRagged(["T", "T"], [1, 2], lengths=[1, 1])),
    lambda model: model.lookup({"T": ragbag.Ragged([1], lengths=[1], weights=[2])}, pooling="max"),
    lambda model: model.encode("gru", [[1]], table="item"),
    lambda model: model.encode("rnn", [[1]], table=""),
    lambda model: model.encode("rnn", [np.full((1, 8), np.nan)]),
    lambda model: model.encode("rnn", [[1]], table="item", initial=(np.ones(3), np.ones(6))),
    lambda model: model.top_k("item", np.ones(3)),
    lambda model: model.top_k("item", np.ones(8), k=2**70),
]


def test_a_mistake_raises_what_a_local_model_raises_and_the_server_goes_on(client):
    for mistake in MISTAKES:
        with pytest.raises(ragbag.RagbagError) as local:
            mistake(served_model())
        with pytest.raises(ragbag.RagbagError) as remote:
            mistake(client)
        assert (remote.type, str(remote.value)) == (local.type, str(local.value))
    assert client.lookup({"T": [1]})["T"].tolist() == [[2, 20]]


def test_a_reply_over_four_mebibytes_arrives(client):
    request = {"wide": [[row % 40] for row in range(8193)]}
    assert_same_result(client.lookup(request), served_model().lookup(request))


def test_a_message_past_either_ends_limit_is_invalid_and_not_an_overload(connect, server, client):
    large = {"T": np.zeros((1, 300_000), np.int32)}
    with pytest.raises(InvalidRequest, match="--max-message-size"):
        client.lookup(large)
    assert client.lookup({"T": [1]})["T"].tolist() == [[2, 20]]
    with connect(server.address, max_message_size=10_000) as modest:
        with pytest.raises(InvalidRequest, match="max_message_size"):
            modest.lookup(large)
        with pytest.raises(InvalidRequest, match="max_message_size"):
            modest.lookup({"wide": [[1] * 2400]}, pooling="none")
        assert modest.lookup({"T": [1]})["T"].tolist() == [[2, 20]]


def test_a_model_is_named_by_its_files_stem(connect, server):
    with connect(server.address, model="shop") as right, connect(server.address, model="other") as wrong:
        assert right.lookup({"T": [1]})["T"].tolist() == [[2, 20]]
        with pytest.raises(NotFound, match='This server has "shop"'):
            wrong.lookup({"T": [1]})


def test_no_server_is_unavailable(connect):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with connect(address, retries=1) as client, pytest.raises(Unavailable, match=address):
            client.lookup({"T": [1]})


def test_a_server_that_never_answers_meets_the_timeout(connect):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"127.0.0.1:{mute.getsockname()[1]}"
        with connect(address, timeout=0.1) as client, pytest.raises(ragbag.DeadlineExceeded):
            client.lookup({"T": [1]})


def test_a_closed_client_says_so(connect, server):
    with connect(server.address) as client:
        client.lookup({"T": [1]})
        client.close()
        with pytest.raises(InvalidRequest, match="is closed"):
            client.lookup({"T": [1]})


@pytest.mark.parametrize("stream", [False, True])
def test_threads_share_a_client_and_a_bad_request_fails_alone(server, stream):
    def ask(row):
        try:
            return client.lookup({"T": [row]})["T"].tolist()
        except InvalidRequest:
            return None

    rows = [0, 9, 2, 1] * 50
    with server.client(stream=stream, connections=2) as client, ThreadPoolExecutor(16) as threads:
        assert list(threads.map(ask, rows)) == [None if row == 9 else [T[row].tolist()] for row in rows]


@pytest.mark.parametrize("stream", [False, True])
def test_tasks_share_a_client_and_a_bad_request_fails_alone(server, stream):
    rows = [0, 9, 2, 1] * 50

    async def ask_all():
        async with ragbag.AsyncClient(server.address, stream=stream) as client:
            return await asyncio.gather(
                *(client.lookup({"T": [row]}) for row in rows), return_exceptions=True
            )

    for row, outcome in zip(rows, asyncio.run(ask_all()), strict=True):
        assert isinstance(outcome, InvalidRequest) if row == 9 else outcome["T"].tolist() == [T[row].tolist()]


def test_requests_submitted_together_run_together_unless_pinned_to_another_revision(server):
    with server.client() as client:
        pending = client._submit([lookup_of(row) for row in range(4)], revision=served_model().revision)
        assert [reply.result(PATIENCE).batched_requests for reply in pending] == [4] * 4
        with pytest.raises(RevisionMismatch, match='pinned to revision "other"'):
            client._submit([lookup_of(1)], revision="other")[0].result(PATIENCE)


def test_a_dropped_client_leaves_no_thread(server):
    before = set(threading.enumerate())
    client = server.client(stream=True)
    client.lookup({"T": [1]})
    assert set(threading.enumerate()) - before
    del client
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before, "the stream's threads to end")


def test_an_async_client_refuses_a_second_event_loop(server):
    with Blocking(server.address) as client:
        client.describe()
        with pytest.raises(InvalidRequest, match="another event loop"):
            asyncio.run(client._client.describe())


LOOP_AFTER_LOOP = """
import asyncio, sys, ragbag

async def ask():
    async with ragbag.AsyncClient(sys.argv[1], stream=True) as client:
        await client.lookup({"T": [1]})

for _ in range(20):
    asyncio.run(ask())
"""


def test_a_closed_async_client_leaves_nothing_for_the_next_event_loop(server):
    command = [sys.executable, "-c", LOOP_AFTER_LOOP, server.address]
    run = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert run.returncode == 0
    assert "Traceback" not in run.stderr


FORKING = """
import os, sys, ragbag

def ask(client):
    try:
        print(client.lookup({"T": [1]})["T"].tolist(), flush=True)
    except ragbag.Unavailable as error:
        print(str(error)[:23], flush=True)

def ask_in_a_child(make_client):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
    else:
        client = make_client()
        ask(client)
        client.close()
        sys.exit()

client = ragbag.Client(sys.argv[1], stream=sys.argv[2] == "True")
ask_in_a_child(lambda: client)
ask(client)
ask_in_a_child(lambda: client)
ask_in_a_child(lambda: ragbag.Client(sys.argv[1]))
ask(client)
"""


@pytest.mark.parametrize("stream", [False, True])
def test_across_a_fork_a_client_answers_or_refuses_and_never_hangs(server, stream):
    command = [sys.executable, "-c", FORKING, server.address, str(stream)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    answered, refused = "[[2.0, 20.0]]", "this process was forked"
    assert (run.returncode, run.stdout.splitlines()) == (
        0,
        [answered, answered, refused, refused, answered],
    ), run.stderr


@pytest.mark.parametrize(
    "options",
    [
        {"address": ""},
        {"address": "http://localhost:8001"},
        {"timeout": 0},
        {"timeout": float("nan")},
        {"timeout": "1"},
        {"connections": 0},
        {"retries": -1},
        {"revision": 7},
        {"max_message_size": 2**31},
        {"tls_ca": "no-such-file.pem"},
        {"tls_cert": "without-a-key.pem"},
    ],
)
def test_a_bad_option_is_refused_at_once(options):
    with pytest.raises(InvalidRequest):
        ragbag.Client(**{"address": "127.0.0.1:1", **options})


def test_a_state_of_another_revision_brings_a_warning_at_the_callers_line(client):
    state = served_model().encode("rnn", [[3, 1]], table="item")
    stale = dataclasses.replace(state, revision="older")
    for model in served_model(), client:
        with pytest.warns(
            UserWarning, match=f'of revision "older", but revision "{state.revision}"'
        ) as caught:
            warned = model.encode("rnn", [[4]], table="item", initial=stale)
        assert isinstance(model, Blocking) or caught[0].filename == __file__
        with warnings.catch_warnings(action="error"):
            for initial in state, (state.h, state.c), dataclasses.replace(state, revision=""):
                assert_same_result(model.encode("rnn", [[4]], table="item", initial=initial), warned)
