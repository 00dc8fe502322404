"""Targets, proxies and connections that die in silence."""

import threading

import numpy as np
import pytest
from support.relays import Proxy, Relay
from support.replicas import answer, model_of
from support.server import wait_until

import ragbag
from ragbag import Unavailable
from ragbag.client import base
from ragbag.client.proxy import proxy_variable
from ragbag.client.target import Target
from ragbag.cluster.links import ShardLink
from ragbag.server.server import Server
from ragbag.server.settings import Settings


@pytest.fixture(scope="module")
def server():
    with Server(Settings(port=0), model_of(1)._engine) as running:
        yield running


@pytest.fixture(autouse=True)
def no_proxy_variables(monkeypatch):
    for name in "grpc_proxy", "https_proxy", "http_proxy", "no_grpc_proxy", "no_proxy":
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("variable", ["http_proxy", "https_proxy", "grpc_proxy"])
def test_every_form_of_loopback_is_reached_directly(server, monkeypatch, variable):
    with Proxy() as proxy:
        monkeypatch.setenv(variable, proxy.url)
        for host in (
            "127.0.0.1",
            "localhost",
            "dns:localhost",
            "dns:///127.0.0.1",
            "ipv4:127.0.0.1",
            "a.localhost",
        ):
            with ragbag.Client(f"{host}:{server.port}", retries=0) as client:
                assert answer(client) == 1
        assert proxy.accepted == 0


def test_another_host_is_reached_through_the_proxy_unless_it_is_exempt(connect, server, names, monkeypatch):
    address = f"ranker.test:{server.port}"
    with Proxy(server.port) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        with connect(address) as client:
            assert answer(client) == 1
        monkeypatch.setenv("no_proxy", "example.org, .test")
        names["ranker.test"] = ["127.0.0.1"]
        with connect(address) as client:
            assert answer(client) == 1
        assert proxy.asked == [address]


def test_a_failure_behind_a_proxy_names_the_variable_but_not_its_password(connect, monkeypatch):
    with Proxy() as proxy:
        monkeypatch.setenv("https_proxy", f"http://user:secret@{proxy.address}")
        with connect("ranker.test:8001", retries=0) as client, pytest.raises(Unavailable) as caught:
            answer(client)
    assert "variable https_proxy names. To connect directly, add the host to no_proxy." in str(caught.value)
    assert "secret" not in str(caught.value)
    assert caught.type is Unavailable


def test_a_router_never_reaches_a_shard_through_a_proxy(server, names, monkeypatch):
    names["shard.test"] = ["127.0.0.1"]
    with Proxy() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        link = ShardLink("shard 0", model_of(1).revision)
        link.connect(0, f"shard.test:{server.port}")
        link.close()
        assert proxy.accepted == 0


@pytest.mark.parametrize(
    ("host", "variables", "wanted"),
    [
        ("192.0.2.1", {}, "http_proxy"),
        ("192.0.2.1", {"no_proxy": "192.0.2.0/24"}, None),
        ("192.0.2.1", {"no_proxy": "192.0.2.0/24", "no_grpc_proxy": "other.test,"}, "http_proxy"),
        ("Ranker.test", {"no_proxy": "ranker.TEST"}, None),
        ("ranker.test", {"no_proxy": "*"}, None),
        ("ranker.test", {"grpc_proxy": ""}, None),
        ("notlocalhost", {}, "http_proxy"),
        *((host, {}, None) for host in ("127.0.0.9", "::1", "::ffff:127.0.0.1", "0.0.0.0", "LOCALHOST.")),
    ],
)
def test_which_hosts_the_variables_send_to_a_proxy(monkeypatch, host, variables, wanted):
    for name, value in {"http_proxy": "http://127.0.0.1:1", **variables}.items():
        monkeypatch.setenv(name, value)
    assert proxy_variable(host) == wanted


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("ipv4:127.0.0.1:1,127.0.0.2:2,127.0.0.1:1", ["ipv4:127.0.0.1:1", "ipv4:127.0.0.2:2"]),
        ("ipv6:[::1]:1,[::1]:2", ["ipv6:[::1]:1", "ipv6:[::1]:2"]),
        *((text, [text]) for text in ("[::1]:1", "unix:a.sock", "unix:///a.sock", "xds:///ranker")),
        ("dns://127.0.0.1:53/ranker.test:1", ["dns://127.0.0.1:53/ranker.test:1"]),
    ],
)
def test_a_list_is_split_and_other_targets_are_left_to_grpc(text, wanted):
    assert [address.target for address in Target(text, may_use_proxy=True).addresses] == wanted


@pytest.mark.parametrize("address", ["ipv4:", "ipv4:nonsense", "unix:/no/such.sock"])
def test_a_target_that_grpc_cannot_use_fails_and_does_not_wait(connect, address):
    with (
        connect(address, retries=0, timeout=None) as client,
        pytest.raises(ragbag.RagbagError, match=address),
    ):
        answer(client)


@pytest.mark.parametrize("is_idle", [True, False])
def test_a_connection_that_a_relay_stops_forwarding_is_replaced(connect, server, monkeypatch, is_idle):
    monkeypatch.setattr(base, "KEEPALIVE_MS", 250)
    with Relay(server.port) as relay, connect(relay.address, timeout=15) as client:
        assert answer(client) == 1
        relay.fall_silent()
        if is_idle:
            wait_until(lambda: relay.ended, "the client to hang up", timeout=15)
        assert answer(client) == 1
        assert relay.accepted >= 2


def test_a_connection_that_is_lost_during_a_write_is_unavailable(connect, server):
    with Relay(server.port) as relay, connect(relay.address, retries=0) as client:
        assert answer(client) == 1
        relay.fall_silent()  # so flow control holds the write up
        threading.Timer(0.3, relay.__exit__).start()
        with pytest.raises(Unavailable):
            client.lookup({"T": np.zeros(2_000_000, np.int64)})
