"""`ragbag serve --shards` on real Ray: a two-node cluster that these tests share, and one that it starts."""

import os
import re
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec

import numpy as np
import pytest

pytest.importorskip("grpc")

from support.certificates import make_certificate
from support.in_process import assert_refused, run_command
from support.ray_cluster import RayCluster, descendants, parents, replicas_of
from support.server import ServerProcess, wait_until
from support.shards import T, save
from support.web import call, http_port_of

import ragbag
from ragbag.cluster import session
from ragbag.server.ports import reserve_port

needs_ray = pytest.mark.skipif(not find_spec("ray") or sys.platform != "linux", reason="needs Ray, on Linux")

BOTH = {"T": [[0, 3]]}


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "T.ragbag", {"T": T}, dtype="fp32")


@pytest.fixture
def scratch():
    """Short enough a path for Ray's sockets."""
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp") as folder:
        yield folder


@pytest.fixture(scope="module")
def cluster():
    with RayCluster() as cluster:
        yield cluster


def serve(cluster, path, *flags):
    return ServerProcess(
        path, "--shards", 2, "--ray-address", cluster.address, *flags, env=cluster.environment
    )


def wait_until_gone(pids):
    wait_until(lambda: not parents().keys() & pids, f"processes {pids} to end")


def pids_of(server):
    return {pid for pid, _ in replicas_of(server).values()}


@contextmanager
def under_load(server):
    """Yields the growing list of outcomes: a revision with its sum over both shards, or an error."""
    outcomes, done = [], threading.Event()

    def call(client):
        while not done.wait(0.002):
            try:
                result = client.lookup(BOTH)
                outcomes.append((result.revision, *result["T"][0].tolist()))
            except ragbag.RagbagError as error:
                outcomes.append(error)

    with server.client(retries=0, stream=True, timeout=60) as client, ThreadPoolExecutor() as pool:
        callers = [pool.submit(call, client) for _ in range(3)]
        try:
            wait_for_more(outcomes)
            yield outcomes
            wait_for_more(outcomes)
        finally:
            done.set()
        for caller in callers:
            caller.result()


def wait_for_more(outcomes):
    count = len(outcomes)
    wait_until(lambda: len(outcomes) > count + 20, "more answers")


@needs_ray
def test_keys_stay_with_the_router_and_are_reloaded_with_their_tables(cluster, path):
    save(path, {"T": T}, dtype="fp32", keys={"T": list("abcd")})
    with serve(cluster, path) as server, server.client() as client:
        assert client.lookup({"T": [["a", "d"]]})["T"].tolist() == [[5, 50]]
        assert client.top_k("T", [1, 1], k=2, exclude=["c"]).ids.tolist() == ["d", "b"]
        save(path, {"T": T}, dtype="fp32", keys={"T": list("dcba")})
        server.reload()
        assert client.top_k("T", [1, 1], k=2, exclude=["c"]).ids.tolist() == ["a", "b"]


@needs_ray
def test_without_a_replica_a_killed_shard_is_unavailable_until_it_is_back(cluster, path):
    right = (ragbag.load(path).revision, 5, 50)
    with serve(cluster, path) as server, server.client(retries=0) as client:
        assert len({node for _, node in replicas_of(server).values()}) == 2
        mean = client.lookup({"T": [[0, 1, 3]]}, pooling="mean")["T"]
        np.testing.assert_array_equal(mean, np.float32([[7, 70]]) / 3)
        away = path.rename(path.with_suffix(".away"))  # keeps the shard down for as long as the test needs
        with under_load(server) as outcomes:
            os.kill(replicas_of(server)[1, 0][0], signal.SIGKILL)
            server.wait_for(r"shard 1 cannot start on .*T\.ragbag")
            with pytest.raises(ragbag.Unavailable, match="shard 1"):
                client.lookup(BOTH)
            assert client.lookup({"T": [[0, 1]]})["T"].tolist() == [[3, 30]]
            away.rename(path)
            wait_until(lambda: outcomes[-1] == right, "service to resume")
        assert {type(o) if isinstance(o, Exception) else o for o in outcomes} == {right, ragbag.Unavailable}
        shards = pids_of(server)
        assert server.stop() == 0
    wait_until_gone(shards)


@needs_ray
def test_a_renewed_certificate_reaches_the_shards_and_fails_no_request(cluster, path, tmp_path):
    ca = make_certificate(tmp_path, "ca")
    old, new, own = (make_certificate(tmp_path, name, ca) for name in ("old", "new", "client"))
    context = ssl.create_default_context(cafile=ca[0])
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.load_cert_chain(*own)
    flags = "--http-port", 0, "--tls-cert", old[0], "--tls-key", old[1], "--tls-client-ca", ca[0]
    with serve(cluster, path, *flags) as server:
        port = http_port_of(server)

        def links_renewed():
            answer = call(port, "/v1/models/T/lookup", {"features": BOTH}, context=context)
            assert answer.json.get("outputs") == {"T": [[5, 50]]}, answer.body
            return server.output.count("uses the new certificate")

        assert links_renewed() == 0
        for file, successor in zip(old, new, strict=True):
            successor.replace(file)
        wait_until(lambda: links_renewed() == 2)
        assert links_renewed() == 2


@needs_ray
def test_a_reload_mixes_no_revisions_and_a_bad_file_changes_nothing(cluster, path):
    first = ragbag.load(path).revision
    with serve(cluster, path) as server, under_load(server) as outcomes:
        old = pids_of(server)
        second = ragbag.load(save(path, {"T": 2 * T}, dtype="fp32")).revision
        assert "reloaded" in server.reload()
        wait_until_gone(old)
        # Only the shard that holds this row can find the damage.
        path.write_bytes(path.read_bytes().replace((2 * T[3]).tobytes(), bytes(8)))
        assert re.search("reload failed.*cannot start.*checksum", server.reload())
    assert set(outcomes) == {(first, 5, 50), (second, 10, 100)}


@needs_ray
def test_with_a_replica_killing_a_shard_or_its_node_fails_no_request(cluster, path):
    """It takes a node from the cluster, so it comes after the other tests that use that."""
    with serve(cluster, path, "--replicas", 2) as server:
        placed = replicas_of(server)
        assert all(placed[shard, 0][1] != placed[shard, 1][1] for shard in (0, 1))
        with under_load(server) as outcomes:
            os.kill(placed[0, 0][0], signal.SIGKILL)
            server.wait_for("serves on", times=5)
            cluster.kill_second_node()
            server.wait_for("serves on", times=7)
        assert set(outcomes) == {(ragbag.load(path).revision, 5, 50)}
        assert not any(cluster.second_node.startswith(node) for _, node in replicas_of(server).values())
        server.process.kill()
        wait_until_gone(pids_of(server))


@needs_ray
def test_a_local_ray_serves_a_checkpoint_and_leaves_nothing_behind(tmp_path, scratch):
    np.save(checkpoint := tmp_path / "T.npy", T)
    with ServerProcess(
        checkpoint, "--shards", 2, "--dtype", "fp16", "--pooling", "max", env={"TMPDIR": scratch}
    ) as server:
        with server.client() as client:
            assert client.describe() == ragbag.load(checkpoint, dtype="fp16", pooling="max").describe()
            assert client.lookup(BOTH)["T"].tolist() == [[4, 40]]
        family = descendants(server.pid)
        assert pids_of(server) < family
        assert len(os.listdir(scratch)) == 2  # Ray's folder, and the converted bundle's
        assert server.stop() == 0
    wait_until_gone(family)
    assert not os.listdir(scratch)


@needs_ray
def test_stopping_while_ray_starts_leaves_nothing_behind(path, scratch):
    with ServerProcess(path, "--shards", 2, env={"TMPDIR": scratch}, wait=False) as server:
        wait_until(lambda: len(descendants(server.pid)) >= 3, "Ray's first processes")
        server.process.terminate()
        family = set()
        wait_until(lambda: family.update(descendants(server.pid)) or server.process.poll() is not None)
        assert server.stop() == 0
    wait_until_gone(family)
    assert not os.listdir(scratch)


@needs_ray
def test_a_local_ray_stays_on_loopback_and_leaves_nothing_of_a_killed_command(tmp_path, scratch):
    """Runs in a network namespace of its own, where a stray connection is seen but goes nowhere."""
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    traced = ["strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-o", trace := tmp_path / "trace"]
    traced += ["-e", "trace=connect,bind,sendto,sendmsg,sendmmsg"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*isolated, *traced, "true"], capture_output=True).returncode
    ):
        pytest.skip("needs unshare, ip and strace, and the right to use them")
    command = [*isolated, *traced, sys.executable, "-m", "ragbag", "serve"]
    np.save(checkpoint := tmp_path / "T.npy", T)
    with ServerProcess(checkpoint, "--shards", 1, command=command, env={"TMPDIR": scratch}) as server:
        assert any("model.ragbag" in files for _, _, files in os.walk(scratch))
        family = descendants(server.pid)
        os.kill(int(server.wait_for(r"INFO \[(\d+)\]")[1]), signal.SIGKILL)
        wait_until_gone(family)
    assert not os.listdir(scratch)
    addresses = re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text())
    assert len(addresses) > 10
    assert set(addresses) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@needs_ray
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shards", 5], "at most the model's 4 rows"),
        (["--shards", 2, "--workers", 2], "no --workers"),
        (["--shards", 2, "--mmap"], "no --mmap"),
        (["--shards", 2, "--replicas", 1000], "--replicas is 1000"),
        (["--shards", 2, "--ray-address", "ray://head"], "head node's host:port"),
        (["--shards", 2, "--ray-address", "auto", "--dtype", "int4"], "ragbag convert"),
    ],
)
def test_bad_flags_are_refused_before_ray_starts(path, flags, message):
    assert_refused(run_command("serve", path, "--port", 0, *flags), message)
    assert "ray" not in sys.modules


@needs_ray
def test_an_address_with_no_ray_is_refused_at_once(path):
    with reserve_port("127.0.0.1", 0) as closed:
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert_refused(
            run_command("serve", path, "--port", 0, "--shards", 2, "--ray-address", address), "no Ray answers"
        )


def test_a_missing_ray_names_the_extra(path, monkeypatch):
    monkeypatch.setattr(session, "find_spec", lambda _: None)
    assert_refused(run_command("serve", path, "--shards", 2), ".[ray]")
