"""Calls a server's HTTP port, on loopback."""

import http.client
import json
import socket
from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

import numpy as np

import ragbag
from ragbag.server.server import Server
from ragbag.server.settings import Settings
from support.server import PATIENCE


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes

    @property
    def json(self):
        return json.loads(self.body, parse_constant=_refuse)


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def plain(value):
    """For `json.dumps`."""
    if not isinstance(value, ragbag.Ragged):
        return value.tolist()
    cuts = np.cumsum(value.lengths)
    ids = np.split(np.asarray(value.values), cuts)[:-1]
    return ids if value.weights is None else {"ids": ids, "weights": np.split(value.weights, cuts)[:-1]}


def http_server(engine, **settings):
    return Server(Settings(port=0, http_port=0, **settings), engine)


def http_port_of(process):
    """For a `ServerProcess` with `--http-port 0`."""
    return int(process.wait_for(r"^HTTP on \S+:(\d+)")[1])


def connect(port, context=None):
    if context:
        return http.client.HTTPSConnection("127.0.0.1", port, timeout=PATIENCE, context=context)
    return http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)


def send(connection, path, body=None, headers=None, method=None):
    """A GET, or with a body, a POST. Anything but bytes is sent as JSON."""
    if isinstance(body, dict | list):
        body = json.dumps(body, default=plain).encode()
    connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
    return connection


def receive(connection):
    response = connection.getresponse()
    return Answer(response.status, response.headers, response.read())


def call(port, path, body=None, headers=None, method=None, context=None):
    with closing(connect(port, context)) as connection:
        return receive(send(connection, path, body, headers, method))


def begin_upload(port, path, size, start=b"", *headers):
    """A socket on which a request has been sent only in part."""
    raw = socket.create_connection(("127.0.0.1", port), PATIENCE)
    lines = f"POST {path} HTTP/1.1", "Host: test", f"Content-Length: {size}", *headers, "", ""
    raw.sendall("\r\n".join(lines).encode() + start)
    return raw


def answer_on(raw):
    with closing(http.client.HTTPResponse(raw)) as response:
        response.begin()
        return Answer(response.status, response.headers, response.read())


def assert_error(answer, status, reason, words=""):
    assert (answer.status, answer.headers["Content-Type"]) == (status, "application/json"), answer.body
    assert answer.json["reason"] == reason
    assert words in answer.json["error"]


def assert_same_bits(values, wanted):
    got = np.array(values, wanted.dtype)
    assert got.shape == wanted.shape or not wanted.size
    assert got.tobytes() == wanted.tobytes()
