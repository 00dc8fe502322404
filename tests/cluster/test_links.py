"""What the router does when shards fail, and how its links are secured."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("grpc")

from support.server import ServerProcess, wait_until
from support.shards import Shards, T, save

import ragbag
from ragbag import InvalidRequest, Unavailable
from ragbag.cluster import links
from ragbag.cluster.exchange import Exchange
from ragbag.cluster.links import ShardLink
from ragbag.cluster.serving import front_settings
from ragbag.cluster.tls import link_options
from ragbag.core.requests import lookup_request
from ragbag.runtime.callers import Company
from ragbag.server.server import Server
from ragbag.server.settings import Settings

BOTH, FIRST = {"T": [[0, 3]]}, {"T": [[0, 1]]}


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "T.ragbag", {"T": T}, dtype="fp32")


def ask(link):
    for ended in Exchange([link], {0: {0: lookup_request(BOTH, None, "error")}}, {0: Company()}):
        return ended[0] if isinstance(ended[0], Exception) else ended[0][0]


def test_only_requests_that_need_a_dead_shard_fail_and_they_fail_whole(path):
    with Shards(path, 2) as shards:
        router = shards.router
        shards.servers[1, 0].stop()
        needy, spared = router.run(
            [router.prepare(lookup_request(bags, None, "error")) for bags in (BOTH, FIRST)]
        )
        assert isinstance(needy, Unavailable)
        assert "needs shard 1, which is down" in str(needy)
        assert spared["T"].tolist() == [[3, 30]]
        with pytest.raises(Unavailable):
            router.top_k("T", [1, 1])
        shards.start(1)
        assert router.lookup(BOTH)["T"].tolist() == [[5, 50]]


def test_replicas_share_the_load_and_cover_for_each_other(path):
    with Shards(path, 2, replicas=2) as shards:
        for _ in range(4):
            shards.router.lookup(BOTH)
        assert [len(engine.batches) for engine in shards.engines.values()] == [2] * 4
        shards.servers[0, 1].stop()
        shards.servers[1, 0].stop()
        assert [shards.router.lookup(BOTH)["T"].tolist() for _ in range(4)] == [[[5, 50]]] * 4


def test_a_request_in_flight_moves_when_its_replica_is_taken_away(path):
    with Shards(path, 1, replicas=2) as shards, ThreadPoolExecutor() as pool:
        held = shards.engines[0, 0]
        held.gate.clear()
        answer = pool.submit(shards.router.lookup, BOTH)
        wait_until(lambda: held.batches)
        shards.router.links[0].disconnect(0)
        try:
            assert answer.result(60)["T"].tolist() == [[5, 50]]
        finally:
            held.gate.set()


def test_a_busy_shard_is_not_taken_for_dead(path, monkeypatch):
    monkeypatch.setattr(links, "PATIENCE", 0.01)
    with Shards(path, 1) as shards, ThreadPoolExecutor() as pool:
        probes, probe = [], links.Replica.probe
        monkeypatch.setattr(links.Replica, "probe", lambda self, _: probes.append(self) or probe(self, 60))
        shards.engines[0, 0].gate.clear()
        answer = pool.submit(shards.router.lookup, BOTH)
        try:
            wait_until(lambda: len(probes) >= 3)
        finally:
            shards.engines[0, 0].gate.set()
        assert answer.result(60)["T"].tolist() == [[5, 50]]


def test_a_shard_that_keeps_one_request_waiting_holds_up_no_other(path):
    settings = front_settings(Settings(port=0, max_inline_cost=1.0))
    with (
        Shards(path, 2) as shards,
        Server(settings, shards.router) as front,
        ragbag.Client(front.address) as client,
        ThreadPoolExecutor() as pool,
    ):
        held = shards.engines[1, 0]
        held.gate.clear()
        answer = pool.submit(client.lookup, BOTH)
        try:
            wait_until(lambda: held.batches)
            assert client.lookup(FIRST)["T"].tolist() == [[3, 30]]
        finally:
            held.gate.set()
        assert answer.result(60)["T"].tolist() == [[5, 50]]


def test_a_shard_that_falls_silent_is_given_up_and_taken_back(path, monkeypatch):
    monkeypatch.setattr(links, "PATIENCE", 0.05)
    link = ShardLink("shard 0", ragbag.load(path).revision)
    with ServerProcess(path) as server:
        link.connect(0, server.address)
        assert ask(link)["T"].tolist() == [[5, 50]]
        server.process.send_signal(signal.SIGSTOP)
        try:
            wait_until(lambda: isinstance(ask(link), Unavailable))
            assert link.choose(()) is None  # so later requests do not wait
        finally:
            server.process.send_signal(signal.SIGCONT)
        wait_until(lambda: not isinstance(ask(link), Unavailable))
        link.close()


def test_another_revision_or_another_shard_on_the_port_never_answers(path, tmp_path):
    with Shards(path, 2) as old, Shards(save(tmp_path / "new.ragbag", {"T": 2 * T}, dtype="fp32"), 2) as new:
        for impostor in (new.engines[1, 0], old.engines[0, 0]):
            old.start(1)
            old.servers[1, 0].swap(impostor)
            with pytest.raises(Unavailable):
                old.router.lookup(BOTH)


def test_a_shard_does_not_restart_from_a_file_of_another_revision(path):
    with Shards(path, 2) as shards:
        save(path, {"T": 2 * T}, dtype="fp32")
        with pytest.raises(ragbag.CheckpointError, match=f"not {shards.router.revision}.*SIGHUP"):
            shards.start(0)


def certificate(folder, name, *extensions, signer=None):
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-subj", f"/CN={name}", "-out", cert, "-keyout", key]
    if signer:
        command += ["-CA", signer[0], "-CAkey", signer[1], "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run(
        [*command, *(f for e in extensions for f in ("-addext", e))], check=True, capture_output=True
    )
    return cert, key


@pytest.mark.parametrize("names", ["DNS:films.test", "DNS:*.films.test", "IP:127.0.0.9", None])
def test_links_use_tls_whatever_host_the_certificate_names(path, tmp_path, names):
    extensions = [f"subjectAltName={names}"] if names else []
    cert, key = certificate(tmp_path, "front", *extensions, signer=certificate(tmp_path, "ca"))
    with Shards(path, 1, settings=Settings(tls_cert=cert, tls_key=key)) as shards:
        assert shards.router.lookup(BOTH)["T"].tolist() == [[5, 50]]
        with ragbag.Client(shards.servers[0, 0].address, retries=0) as plain, pytest.raises(Unavailable):
            plain.describe()


def test_under_mutual_tls_shards_admit_only_the_router(path, tmp_path):
    authority = certificate(tmp_path, "ca")
    cert, key = certificate(tmp_path, "front", "subjectAltName=IP:127.0.0.1", signer=authority)
    cert.write_bytes(cert.read_bytes() + authority[0].read_bytes())
    other = certificate(tmp_path, "other", signer=authority)
    with Shards(path, 1, settings=Settings(tls_cert=cert, tls_key=key, tls_client_ca=authority[0])) as shards:
        assert shards.router.lookup(BOTH)["T"].tolist() == [[5, 50]]
        for identity in ({}, {"tls_cert": other[0], "tls_key": other[1]}):
            client = ragbag.Client(shards.servers[0, 0].address, retries=0, tls_ca=authority[0], **identity)
            with client, pytest.raises(Unavailable):
                client.describe()


def test_a_certificate_that_cannot_identify_the_router_is_refused_at_once(tmp_path):
    cert, key = certificate(tmp_path, "front", "extendedKeyUsage=serverAuth")
    assert link_options(Settings(tls_cert=cert, tls_key=key))["tls_name"] == "front"
    with pytest.raises(InvalidRequest, match="must allow client authentication"):
        link_options(Settings(tls_cert=cert, tls_key=key, tls_client_ca=cert))
