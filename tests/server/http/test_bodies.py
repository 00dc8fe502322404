"""Large, compressed, hostile and slow bodies."""

import gzip
import json
import os
import signal
import zlib
from contextlib import closing

import numpy as np
import pytest
from support.served import served_model
from support.server import wait_until
from support.web import (
    answer_on,
    assert_error,
    assert_same_bits,
    begin_upload,
    call,
    connect,
    http_server,
    receive,
    send,
)

from ragbag.server import traffic
from ragbag.server.http import reading
from ragbag.wire.limits import Limits

LOOKUP = "/v1/models/model/lookup"
SMALL = b'{"features": {"T": [1]}}'
MIB = 1 << 20


@pytest.fixture(scope="module")
def server():
    limits = Limits(max_message_size=4 * MIB, max_ids=200_000, max_steps=1)
    with http_server(served_model()._engine, limits=limits, max_queue_size=6 * MIB) as server:
        yield server
        wait_until(lambda: not held(server) and not server._endpoint.traffic.open, "every call to close")


def held(server):
    return server._endpoint.traffic.nbytes


@pytest.mark.parametrize(
    ("encoding", "pack"),
    [("gzip", gzip.compress), ("deflate", zlib.compress), ("identity", lambda data: iter([data]))],
)
def test_a_body_may_be_compressed_or_chunked(server, encoding, pack):
    answer = call(server.http_port, LOOKUP, pack(SMALL + b" " * MIB), {"Content-Encoding": encoding})
    assert answer.json["outputs"] == {"T": [[2, 20]]}


@pytest.mark.parametrize(
    ("body", "encoding", "status", "words"),
    [
        (gzip.compress(b" " * 5 * MIB), "gzip", 413, "--max-message-size"),
        ((b" " * MIB,) * 5, "", 413, "--max-message-size"),
        (gzip.compress(SMALL)[:-4], "gzip", 400, "cut short"),
        (gzip.compress(SMALL) * 2, "gzip", 400, "in one piece"),
        (SMALL, "gzip", 400, "not compressed"),
        (SMALL, "br", 415, "Use gzip"),
        (b"[" + b"[]," * MIB + b"[]]", "", 413, "more than 462144 values"),
        (b"[" * 3 * MIB, "", 400, "nested"),
        (b"7" * 3 * MIB, "", 400, "400 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_hostile_body_is_refused_before_it_is_parsed(server, monkeypatch, body, encoding, status, words):
    monkeypatch.delattr(reading.Body, "parse")
    answer = call(server.http_port, LOOKUP, body, {"Content-Encoding": encoding})
    assert_error(answer, status, "INVALID_REQUEST", words)


def test_a_body_that_is_announced_too_large_is_refused_unsent(server):
    with begin_upload(server.http_port, LOOKUP, 1 << 40, b"", "Expect: 100-continue") as raw:
        assert raw.recv(12) == b"HTTP/1.1 413"


def test_large_json_is_read_by_another_process_which_is_replaced_if_it_dies(server, monkeypatch):
    ids = np.arange(100_000) % 40
    wanted, port = served_model().lookup({"item": [ids]})["item"], server.http_port
    translator = server._http._calls._translator
    with monkeypatch.context() as here:
        here.delattr(reading.Body, "parse")
        assert_same_bits(call(port, LOOKUP, {"features": {"item": [ids]}}).json["outputs"]["item"], wanted)
        assert_error(call(port, LOOKUP, {"features": {"iten": [ids]}}), 404, "NOT_FOUND", "Did you mean")
        assert_error(
            call(port, LOOKUP, {"features": {"item": [ids] * 3}}), 400, "INVALID_REQUEST", "--max-ids"
        )
    os.kill(translator._process.pid, signal.SIGSTOP)
    with closing(send(connect(port), LOOKUP, {"features": {"item": [ids]}})) as waiting:
        assert call(port, LOOKUP, SMALL).status == 200
        late = call(port, f"{LOOKUP}?timeout=0.2", {"features": {"item": [ids]}})
        assert_error(late, 504, "DEADLINE_EXCEEDED")
        translator.interrupt()
        assert_error(receive(waiting), 500, "INTERNAL", "lack of memory")
    assert call(port, LOOKUP, {"features": {"item": [ids]}}).status == 200


def test_uploads_count_against_the_queue_and_a_stalled_one_gives_way(server, monkeypatch):
    port, padded = server.http_port, SMALL + b" " * 3 * MIB
    monkeypatch.setattr(traffic, "_STALL_WHEN_FULL", 600)
    with begin_upload(port, LOOKUP, 4 * MIB, b" " * (4 * MIB - 1)) as stalled:
        wait_until(lambda: held(server) > 3.5 * MIB)
        assert call(port, LOOKUP, SMALL).status == 200
        assert_error(call(port, LOOKUP, padded), 429, "OVERLOADED", "--max-queue-size")
        monkeypatch.setattr(traffic, "_STALL_WHEN_FULL", 0)
        assert call(port, LOOKUP, padded).status == 200
        assert_error(answer_on(stalled), 408, "UNAVAILABLE", "did not arrive")
    wait_until(lambda: not held(server))


def test_an_upload_that_is_abandoned_frees_its_bytes(server):
    with begin_upload(server.http_port, LOOKUP, 4 * MIB, b" " * MIB):
        wait_until(lambda: held(server))
    wait_until(lambda: not held(server))


def test_a_reply_that_is_not_read_counts_until_its_caller_is_dropped(server, monkeypatch):
    body = json.dumps({"features": {"wide": [1] * 20_000}}).encode()
    with begin_upload(server.http_port, LOOKUP, len(body), body) as raw:
        assert raw.recv(12) == b"HTTP/1.1 200"
        assert held(server) > 20_000 * 128 * 4
        monkeypatch.setattr(traffic, "_STALL", 0.1)
        wait_until(lambda: not held(server))


def test_malformed_http_is_refused_and_not_logged(server, caplog):
    with begin_upload(server.http_port, LOOKUP, "many") as raw:
        assert answer_on(raw).status == 400
    assert not caplog.records
