"""`ragbag serve` and `ragbag lookup`, as a user runs them."""

import inspect
import json
import socket
import subprocess
import sys

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from support.bags import T
from support.in_process import Outcome, assert_refused, run_command
from support.server import PATIENCE, ServerProcess

import ragbag
from ragbag.cli.serve import serve
from ragbag.wire.methods import SERVICE

ODD_NAME = 'a "name" \\ {with} [bold]marks'


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    import torch

    path = tmp_path_factory.mktemp("serve") / "shop.pt"
    torch.save({"model": {"towers.item.weight": torch.tensor(T), "user.weight": torch.tensor(-T)}}, path)
    return path


@pytest.fixture(scope="module")
def server(checkpoint):
    variables = {"RAGBAG_NAME": ODD_NAME, "RAGBAG_MAX_IDS": "100", "RAGBAG_METRICS_PORT": "0"}
    flags = "--dtype", "fp32", "--pooling", "user=max", "--no-reduce-range", "--workers", 2
    with ServerProcess(checkpoint, *flags, "--costs", "lstm.flops=1e6", env=variables) as process:
        yield process
    assert process.process.returncode == 0


def test_the_start_up_line_gives_the_address_isa_reduce_range_and_assumed_pooling(server):
    with server.client() as client:
        model = client.describe()
    assert server.wait_for("^serving.*")[0] == (
        f"serving {json.dumps(ODD_NAME)} on {server.address} (revision {model.revision}, ISA {model.isa}, "
        "reduce_range off, 2 workers, no TLS); "
        'pooling "sum" is assumed for "towers.item": set it with --pooling'
    )
    assert server.address.startswith("127.0.0.1:")


def test_every_flag_reads_a_variable(server):
    with server.client(model=ODD_NAME) as client, pytest.raises(ragbag.InvalidRequest, match="limit is 100"):
        client.lookup({"user": [[1] * 101]})
    for name, parameter in inspect.signature(serve).parameters.items():
        assert name == "sources" or parameter.annotation.__metadata__[0].envvar == f"RAGBAG_{name.upper()}"


def test_metrics_are_summed_over_workers(server):
    def counts():
        return [
            server.metric("ragbag_requests_total", method="lookup", status="OK"),
            server.metric("ragbag_requests_total", method="lookup", status="INVALID_ARGUMENT"),
            server.metric("ragbag_request_seconds_count", method="lookup"),
            server.metric("ragbag_queue_seconds_count"),
            server.metric("ragbag_batch_size_bucket", le="1.0"),
            server.metric("ragbag_skipped_ids_total"),
        ]

    before = counts()
    with server.client(connections=20) as client:
        for _ in range(20):
            client.lookup({"user": [[1, 4], [-1]], "towers.item": [[], [3, 2**40]]}, out_of_range="skip")
        with pytest.raises(ragbag.InvalidRequest):
            client.lookup({"user": [4]})
        isa = client.describe().isa
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [20, 1, 20, 20, 20, 60]
    assert server.metric("ragbag_model_info", model=ODD_NAME, isa=isa, reduce_range="false") == 1
    assert 0 < server.metric("ragbag_queue_seconds_sum") < server.metric("ragbag_request_seconds_sum")


def test_reflection_describes_every_service_that_it_lists(server):
    with grpc.insecure_channel(server.address) as channel:

        def ask(**question):
            request = reflection_pb2.ServerReflectionRequest(**question)
            (reply,) = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter([request]))
            return reply

        names = {service.name for service in ask(list_services="").list_services_response.service}
        assert {SERVICE, "grpc.health.v1.Health"} <= names
        for name in names:
            files = ask(file_containing_symbol=name).file_descriptor_response.file_descriptor_proto
            assert name.endswith(FileDescriptorProto.FromString(files[0]).service[0].name)


def test_lookup_prints_a_batch_and_says_what_it_assumed(server):
    assert run_command(
        "lookup", server.address, "item=0,3", "item=", "user=0, 3", "user=1"
    ).stdout.splitlines() == [
        "towers.item (sum, 2 × 2)",
        "  5.0 50.0",
        "  0.0 0.0",
        "user (max, 2 × 2)",
        "  -1.0 -10.0",
        "  -2.0 -20.0",
        'Pooling "sum" was assumed for "towers.item". Set it with --pooling.',
    ]


def test_lookup_prints_json(server):
    flags = "--pooling", "mean", "--out-of-range", "skip", "--json"
    report = json.loads(run_command("lookup", server.address, "item=0,3,9", *flags).stdout)
    assert report["features"] == {"towers.item": {"pooling": "mean", "values": [[2.5, 25]]}}
    assert report["assumed_pooling"] == []


def test_lookup_takes_a_pooling_for_one_feature(server):
    flags = "--pooling", "item=mean", "--pooling", "sum", "--json"
    features = json.loads(run_command("lookup", server.address, "item=0,3", "user=1", *flags).stdout)[
        "features"
    ]
    assert features["towers.item"] == {"pooling": "mean", "values": [[2.5, 25]]}
    assert features["user"]["pooling"] == "sum"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["item"], "is not a bag"),
        (["item=1,,2"], "is not a bag"),
        (["item=1.5"], "is not a bag"),
        (["item=4"], "id 4 at position 0 is out of range (rows: 4). Pass --out-of-range skip"),
        (["item=" + "9" * 25], "out of range for a signed 64-bit integer"),
        (["usre=1"], 'Did you mean "user"?'),
        (["item=1", "item=2", "user=1"], "one bag for each item"),
        (["item=1", "--pooling", "median"], "must be one of"),
    ],
)
def test_lookup_refuses_bad_input(server, arguments, message):
    assert_refused(run_command("lookup", server.address, *arguments), message)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-delay", "nan"], "--max-delay is nan"),
        (["--max-batch-cost", "-1"], "--max-batch-cost is -1"),
        (["--max-message-size", "lots"], "such as 500MB"),
        (["--max-reply-size", "2GiB"], "--max-reply-size"),
        (["--log-level", "loud"], "must be one of"),
        (["--name", ""], "--name"),
        (["--replicas", "2"], "need --shards"),
    ],
)
def test_serve_refuses_bad_flags(checkpoint, flags, message):
    assert_refused(run_command("serve", checkpoint, *flags), message)


def serve_and_fail(*arguments):
    command = [
        sys.executable,
        "-m",
        "ragbag",
        "serve",
        "--port=0",
        "--log-level=warning",
        *map(str, arguments),
    ]
    run = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    return Outcome(run.returncode, run.stdout, run.stderr)


@pytest.mark.parametrize("workers", [1, 2])
def test_serve_refuses_a_bad_path(tmp_path, workers):
    assert_refused(serve_and_fail(tmp_path / "missing.pt", "--workers", workers), "missing.pt")


def test_serve_refuses_a_taken_metrics_port(checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as owner:
        assert_refused(serve_and_fail(checkpoint, "--metrics-port", owner.getsockname()[1]), "--metrics-port")
