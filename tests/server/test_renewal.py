"""Renewed TLS files are taken up on both ports, without a restart."""

import os
import signal
import ssl
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.certificates import make_certificate
from support.served import served_model
from support.server import ServerProcess, wait_until
from support.shards import Shards
from support.web import call, connect, http_port_of, receive, send

import ragbag
from ragbag.cluster.serving import shard_settings
from ragbag.cluster.tls import LinkRenewal, renew_shard
from ragbag.server.renewal import Renewal
from ragbag.server.server import Server
from ragbag.server.settings import Settings


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A model, and two generations of files that have nothing in common."""
    generations = []
    for name in "old", "new":
        folder = tmp_path_factory.mktemp(name)
        ca = make_certificate(folder, "ca")
        cert, key = make_certificate(folder, "server", ca)
        generations.append(SimpleNamespace(folder=folder, ca=ca[0], cert=cert, key=key))
    served_model().save(folder / "model.ragbag")
    return *generations, folder / "model.ragbag"


class Secret:
    """A folder as Kubernetes mounts one: each file is a link through `..data`, which is swapped."""

    def __init__(self, folder, generation):
        self._folder = folder
        self.swap(generation)
        names = {"tls_cert": "server.pem", "tls_key": "server.key", "tls_client_ca": "ca.pem"}
        self.files = {option: folder / name for option, name in names.items()}
        for file in self.files.values():
            file.symlink_to(Path("..data", file.name))

    def swap(self, generation):
        (self._folder / "..next").symlink_to(generation.folder)
        (self._folder / "..next").replace(self._folder / "..data")

    def write(self, option, content):
        self.files[option].unlink(missing_ok=True)
        if content is not None:
            self.files[option].write_bytes(content)


def context_of(trusted, presented):
    context = ssl.create_default_context(cafile=trusted.ca)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if presented:
        context.load_cert_chain(presented.cert, presented.key)
    return context


def client_of(address, trusted, presented):
    identity = {"tls_cert": presented.cert, "tls_key": presented.key} if presented else {}
    return ragbag.Client(address, retries=0, connections=1, tls_ca=trusted.ca, **identity)


def admitted(address, http_port, trusted, presented):
    """On the gRPC port, and on the HTTP port."""
    with client_of(address, trusted, presented) as client:
        try:
            by_grpc = client.lookup({"T": [1]})["T"].tolist() == [[2, 20]]
        except ragbag.Unavailable:
            by_grpc = False
    try:
        return by_grpc, call(http_port, "/readyz", context=context_of(trusted, presented)).status == 200
    except OSError:
        return by_grpc, False


BOTH, NEITHER = (True, True), (False, False)


@pytest.mark.parametrize("transport", ["queue", "aio"])
def test_new_connections_get_the_new_files_and_open_ones_go_on(made, tmp_path, transport):
    old, new, _ = made
    secret = Secret(tmp_path, old)
    settings = Settings(port=0, http_port=0, transport=transport, **secret.files)
    renewal = Renewal(settings)
    with Server(settings, served_model()._engine) as server, client_of(server.address, old, old) as client:
        admits = partial(admitted, server.address, server.http_port)
        assert [admits(old, old), admits(old, new), admits(old, None)] == [BOTH, NEITHER, NEITHER]
        connection = connect(server.http_port, context_of(old, old))
        assert client.describe().revision == receive(send(connection, "/v1/models/model")).json["revision"]
        secret.swap(new)
        renewal.poll(server.renew)
        assert admits(old, old) == BOTH, "the files have not been still yet"
        renewal.poll(server.renew)
        assert [admits(new, new), admits(new, old), admits(old, new)] == [BOTH, NEITHER, NEITHER]
        assert admits(new, None) == NEITHER
        assert client.describe().revision == receive(send(connection, "/v1/models/model")).json["revision"]
        connection.close()


def test_files_that_are_bad_are_logged_once_and_change_nothing(made, tmp_path, caplog):
    old, new, _ = made
    secret, renewed = Secret(tmp_path, old), []
    renewal = Renewal(Settings(**secret.files))
    cert, key, ca = (file.read_bytes() for file in (old.cert, old.key, old.ca))
    for option, bad, good, words in (
        ("tls_cert", new.cert.read_bytes(), cert, "KEY_VALUES_MISMATCH"),
        ("tls_cert", cert + ca[:300], cert, "not a PEM certificate"),
        ("tls_key", b"", key, "not a PEM certificate"),
        ("tls_key", None, key, "cannot read the TLS key"),
        ("tls_client_ca", ca + new.ca.read_bytes()[:300], ca, "cut short"),
    ):
        caplog.clear()
        secret.write(option, bad)
        for _ in range(5):
            renewal.poll(renewed.append)
        secret.write(option, good)
        (record,) = caplog.records
        assert (record.levelname, words in record.getMessage(), renewed) == ("ERROR", True, [])
    secret.write("tls_cert", new.cert.read_bytes())
    secret.write("tls_key", new.key.read_bytes())
    for _ in range(5):
        renewal.poll(renewed.append)
    assert [identity.chain for identity in renewed] == [new.cert.read_bytes()]


def test_every_worker_is_renewed_and_a_replacement_gets_the_last_good_files(made, tmp_path):
    old, new, model = made
    secret = Secret(tmp_path, old)
    flags = [f"--{option.replace('_', '-')}={file}" for option, file in secret.files.items()]
    with ServerProcess(model, "--workers", 2, "--http-port", 0, *flags) as server:
        admits = partial(admitted, server.address, http_port_of(server))
        assert admits(old, old) == BOTH
        secret.swap(new)
        server.wait_for("new connections use them")
        assert {admits(new, new) for _ in range(8)} == {BOTH}
        secret.write("tls_key", b"half")
        server.wait_for("the old ones stay in use")
        for worker in Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split():
            os.kill(int(worker), signal.SIGKILL)
        server.wait_for(r"worker \d+ is serving", 2)
        assert admits(new, new) == BOTH
        assert server.output.count("the TLS files have changed") == 2


def test_a_link_moves_to_the_new_certificate_once_the_shard_has_it_too(made, tmp_path, caplog):
    old, new, model = made
    (tmp_path / "node").mkdir()
    here, there = Secret(tmp_path, old), Secret(tmp_path / "node", old)
    settings = Settings(**here.files)
    with Shards(model, 1, settings=settings) as shards:
        shard, link = shards.servers[0, 0], shards.router.links[0]
        ask_shard = partial(renew_shard, shard, shard_settings(Settings(**there.files)))
        renewal = LinkRenewal(shard_settings(settings), link, 0, ask_shard)

        def presents(generation):
            with client_of(shard.address, generation, generation) as client:
                try:
                    return bool(client.describe())
                except ragbag.Unavailable:
                    return False

        here.swap(new)
        renewal.poll(shard.address)
        renewal.poll(shard.address)
        assert ["differs on its node" in record.getMessage() for record in caplog.records] == [True]
        assert presents(old)
        there.swap(new)
        first = link.choose([])
        renewal.poll(shard.address)
        wait_until(lambda: presents(new))
        assert link.choose([]) is not first
        assert shards.router.lookup({"T": [1]})["T"].tolist() == [[2, 20]]
