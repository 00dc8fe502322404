"""The examples in Node and Go, each with gRPC's standard retry policy."""

import logging
import re
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from support.pages import DOCS
from support.replicas import model_of
from support.server import wait_until

from fleet.ranker import bits, scores_of
from fleet.tools import REPO, output_of, run
from ragbag.server.server import Server
from ragbag.server.settings import Settings

# Debian's packages of gRPC and protobuf stand in for Go modules. That gRPC retries only if asked.
GO = {"GO111MODULE": "off", "CGO_ENABLED": "0", "GRPC_GO_RETRY": "on"}


@pytest.fixture(scope="session")
def go_program(tmp_path_factory):
    root = tmp_path_factory.mktemp("go")
    folder = shutil.copytree(REPO / "examples/go", root / "src/example")
    shutil.copytree(REPO / "protos", root / "protos")
    (generate,) = re.findall(r"^protoc .*", (DOCS / "deploying.md").read_text(), re.MULTILINE)
    output_of(*shlex.split(generate), cwd=folder)
    output_of("go", "build", cwd=folder, env=GO | {"GOPATH": f"{root}:/usr/share/gocode"}, timeout=600)
    return folder / "example"


@pytest.fixture(params=["node", "go"])
def example(request):
    if request.param == "node":
        return partial(run, "node", REPO / "examples/node/score.js")
    return partial(run, request.getfixturevalue("go_program"), env=GO)


def assert_printed_the_scores(done, model):
    assert done.returncode == 0, done.stderr
    revision, *scores = re.findall(r"[^\s\[\]]+", done.stdout)
    assert (revision, bits(scores)) == (model.revision, scores_of(model))


def test_it_prints_the_local_scores(example, server, model):
    assert_printed_the_scores(example(server.address), model)


def test_it_prints_the_reason_of_an_error(example, transport):
    with Server(Settings(port=0, transport=transport), model_of(1)._engine) as server:
        done = example(server.address)
    assert done.returncode == 1
    assert re.search("INVALID_REQUEST.* graph", done.stderr), done.stderr


def test_it_retries_until_the_server_has_loaded(example, transport, model, caplog):
    caplog.set_level(logging.DEBUG, "ragbag")
    with Server(Settings(port=0, transport=transport)) as server, ThreadPoolExecutor() as threads:
        done = threads.submit(example, server.address)
        wait_until(lambda: "still loading" in caplog.text or done.done(), "a refusal")
        server.swap(model._engine)
        assert_printed_the_scores(done.result(), model)
    assert "still loading" in caplog.text
