"""deploy/nginx.conf, in front of real replicas."""

import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pytest
from support.server import ServerProcess, wait_until

import ragbag
from fleet.load import Scoring
from fleet.tools import REPO, output_of, tool

TEMPORARY = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
MAIN = f"""daemon off; master_process off; pid pid; events {{}}
http {{ access_log off; {TEMPORARY} include site; }}"""


@contextmanager
def nginx(folder, first, second):
    """Yields its address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    site = (REPO / "deploy/nginx.conf").read_text()
    for old, new in {
        "ranker-1:8001": first.address,
        "ranker-2:8001": second.address,
        "listen 8001": f"listen 127.0.0.1:{port}",
    }.items():
        assert old in site
        site = site.replace(old, new)
    (folder / "site").write_text(site)
    (folder / "main").write_text(f"error_log stderr; {MAIN}")

    def listens():
        assert process.poll() is None, "nginx ended"
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen([tool("nginx"), "-e", "stderr", "-p", folder, "-c", folder / "main"]) as process:
        try:
            wait_until(listens, "nginx")
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture
def front(server, tmp_path):
    with nginx(tmp_path, server, server) as address:
        yield address


@pytest.mark.parametrize("stream", [False, True])
def test_large_messages_and_reasons_pass_through(front, model, stream):
    bags = np.arange(600_000).reshape(-1, 20) % 1000
    with ragbag.Client(front, stream=stream, retries=0) as client:
        assert (
            client.lookup({"item": bags})["item"].tobytes() == model.lookup({"item": bags})["item"].tobytes()
        )
        with pytest.raises(ragbag.NotFound, match='"größe"'):
            client.lookup({"größe": [1]})
    pinned = ragbag.Client(front, stream=stream, retries=0, revision="old")
    with pinned, pytest.raises(ragbag.Unavailable, match='pinned to revision "old"'):
        pinned.lookup({"item": [1]})


def test_the_longest_error_passes_through(front):
    with ragbag.Client(front, retries=0) as client, pytest.raises(ragbag.NotFound):
        client.lookup({"ß" * 10_000: [1]})


def test_reflection_passes_through(front, model):
    assert model.revision in output_of("grpcurl", "-plaintext", front, "ragbag.v1.Recommender/Describe")


def test_no_call_fails_when_one_of_two_replicas_stops(bundle, model, transport, tmp_path):
    flags = "--transport", transport, "--metrics-port", 0
    with ExitStack() as stack:
        replicas = [stack.enter_context(ServerProcess(bundle, *flags, wait=False)) for _ in range(2)]
        for replica in replicas:
            replica.wait_until_ready()
        address = stack.enter_context(nginx(tmp_path, *replicas))
        with Scoring(address, model, connections=4) as load:
            load.wait_for_answers()
            assert all(replica.metric("ragbag_requests_total", status="OK") for replica in replicas)
            assert replicas[0].stop() == 0
            load.wait_for_answers()
