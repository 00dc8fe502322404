"""Clients in front of several replicas."""

import socket
import socketserver
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
from support.certificates import make_certificate
from support.in_process import assert_refused, run_command
from support.relays import Relay
from support.replicas import Replicas, answer, answers, model_of, needs_loopback_range
from support.server import PATIENCE, wait_until
from support.shards import Watched

import ragbag
from ragbag import Unavailable
from ragbag.client import base, pool, replica, target
from ragbag.server.server import Server
from ragbag.server.settings import Settings

pytestmark = needs_loopback_range


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(pool, "_AVOID_SECONDS", 0.05)


def wait_for_answers(client, *values):
    wait_until(lambda: answers(client, 12).keys() == {*values}, f"answers from {values}")


def test_calls_go_to_every_address_in_turn_and_the_loss_of_one_fails_none(connect, names):
    with Replicas(3) as replicas, connect(f"ranker.test:{replicas.port}") as client:
        names["ranker.test"] = replicas.hosts(1, 2, 3)
        wait_for_answers(client, 1, 2, 3)
        assert answers(client, 39) == {1: 13, 2: 13, 3: 13}
        replicas.servers[2].stop()
        assert answers(client).keys() == {1, 3}
        assert answers(client) == {1: 20, 3: 20}
        replicas.start(2)
        wait_for_answers(client, 1, 2, 3)


def test_addresses_that_refuse_never_answer_or_are_loading_use_no_retry(connect):
    with Replicas(1) as replicas, socket.create_server((*replicas.hosts(2), replicas.port)):
        for number in 3, 4, 5:
            replicas.start(number, loaded=False)
        with connect(replicas.target(6, 5, 4, 3, 2, 1), retries=0) as client:
            assert answers(client) == {1: 40}
            replicas.serve(4, 4)
            wait_for_answers(client, 1, 4)


def test_a_replica_that_has_just_come_back_takes_over_without_waiting_for_the_backoff(connect, monkeypatch):
    options = base.BaseClient._channel_options
    slow = {f"grpc.{which}_reconnect_backoff_ms": 600_000 for which in ("initial", "max")}
    monkeypatch.setattr(base.BaseClient, "_channel_options", lambda c: [*(dict(options(c)) | slow).items()])
    with Replicas(1) as replicas, connect(replicas.target(1, 2)) as client:
        assert answers(client) == {1: 40}
        replicas.start(2)
        replicas.servers[1].stop()
        assert answers(client) == {2: 40}


def test_a_client_follows_its_name_and_outlives_a_failed_lookup(connect, names, monkeypatch):
    monkeypatch.setattr(target, "LOOKUP_INTERVAL", 0.01)
    with Replicas(2) as replicas, connect(f"dns:///ranker.test:{replicas.port}", retries=0) as client:
        with pytest.raises(Unavailable, match=r"cannot find the host of dns:///ranker\.test.*not known"):
            answer(client)
        for numbers in (1,), (1, 2), (2,):
            names["ranker.test"] = replicas.hosts(*numbers)
            time.sleep(0.02)
            wait_for_answers(client, *numbers)
        del names["ranker.test"]
        time.sleep(0.02)
        assert answers(client) == {2: 40}


def test_when_every_known_address_is_gone_the_name_is_looked_up_at_once(connect, names):
    with Replicas(2) as replicas, connect(f"ranker.test:{replicas.port}") as client:
        names["ranker.test"] = replicas.hosts(1)
        assert answer(client) == 1
        names["ranker.test"] = replicas.hosts(2)
        replicas.servers[1].stop()
        assert answer(client) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_in_flight_outlives_its_address_and_the_connection_then_closes(names, monkeypatch, stream):
    monkeypatch.setattr(target, "LOOKUP_INTERVAL", 0.01)
    with Replicas(2) as replicas, ThreadPoolExecutor(1) as thread:
        names["ranker.test"] = replicas.hosts(1)
        replicas.servers[1].swap(held := Watched(model_of(1)._engine))
        with ragbag.Client(f"ranker.test:{replicas.port}", stream=stream, retries=0) as client:
            held.gate.clear()
            try:
                slow = thread.submit(answer, client)
                wait_until(lambda: held.batches)
                (old,) = client._pool._opened
                names["ranker.test"] = replicas.hosts(2)
                client._pool._target.look_up()
                assert answers(client) == {2: 40}
            finally:
                held.gate.set()
            assert slow.result(PATIENCE) == 1
            with pytest.raises(ValueError, match="closed"):
                old.state()


def test_a_pinned_client_finds_the_replicas_that_hold_its_revision(connect):
    revision = model_of(4).revision
    with (
        Replicas(4) as replicas,
        connect(replicas.target(1, 2, 3, 4), revision=revision, retries=0) as client,
    ):
        assert answers(client) == {4: 40}
        assert {client.describe().revision for _ in range(8)} == {revision}
        replicas.serve(2, 4)
        replicas.serve(4, 1)
        assert answers(client) == {4: 40}
        replicas.serve(2, 2)
        with pytest.raises(Unavailable, match=f'pinned to revision "{revision}", but the server has'):
            answer(client)


@pytest.mark.parametrize(
    "command", [("lookup", "T=0"), ("score", "-"), ("bench", "--duration", "0.05", "--warmup", "0")]
)
def test_commands_pick_a_model_and_pin_a_revision(command):
    with Replicas(2) as replicas:
        call = command[0], replicas.target(1, 2), *command[1:]
        assert_refused(run_command(*call, "--model", "other"), 'there is no model "other"')
        assert 'pinned to revision "other"' in run_command(*call, "--revision", "other").stderr
        if command[0] != "score":
            pinned = run_command(*call, "--model", "model", "--revision", model_of(2).revision, "--json")
            assert pinned.status == 0
            assert (model_of(2).revision if command[0] == "lookup" else '"errors": {}') in pinned.stdout


def test_a_certificate_must_be_for_the_name_and_not_for_its_address(names, tmp_path):
    ca = make_certificate(tmp_path, "ca")
    cert, key = make_certificate(tmp_path, "server", ca)  # for localhost and 127.0.0.1
    for name, host, is_trusted in ("localhost", "127.0.0.2", True), ("ranker.test", "127.0.0.1", False):
        names[name] = [host]
        with (
            Server(Settings(host=host, port=0, tls_cert=cert, tls_key=key), model_of(1)._engine) as server,
            ragbag.Client(f"{name}:{server.port}", tls_ca=ca[0], retries=0) as client,
            nullcontext() if is_trusted else pytest.raises(Unavailable, match=r"(?i)hostname|certificate"),
        ):
            assert answer(client) == 1


def test_unary_calls_are_spread_over_what_a_chosen_dns_server_answers():
    class Dns(socketserver.BaseRequestHandler):
        def handle(self):
            query, channel = self.request
            question = query[12 : query.index(0, 12) + 5]
            hosts = Replicas.hosts(1, 2) if question.endswith(b"\0\1\0\1") else []  # only type A
            head = query[:2] + struct.pack("!5H", 0x8180, 1, len(hosts), 0, 0)
            records = (struct.pack("!3HIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(host) for host in hosts)
            channel.sendto(b"".join([head, question, *records]), self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), Dns) as dns, Replicas(2) as replicas:
        threading.Thread(target=dns.serve_forever, args=(0.01,)).start()
        replicas.callback(dns.shutdown)
        address = f"dns://127.0.0.1:{dns.server_address[1]}/ranker.test:{replicas.port}"
        with ragbag.Client(address) as client:
            wait_for_answers(client, 1, 2)


def test_several_connections_to_an_address_are_renewed_without_failing_a_call(connect, monkeypatch):
    monkeypatch.setattr(replica, "SHORTEST_LIFETIME", 0.01)
    with (
        Server(Settings(port=0), model_of(1)._engine) as server,
        Relay(server.port) as relay,
        connect(relay.address, connections=3, retries=0) as client,
    ):
        wait_until(lambda: answer(client) and relay.accepted >= 9 and relay.accepted - relay.ended == 3)
