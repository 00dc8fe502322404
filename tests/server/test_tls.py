from types import SimpleNamespace

import pytest
from support.certificates import make_certificate
from support.in_process import assert_refused, run_command
from support.served import served_model
from support.server import ServerProcess

import ragbag
from ragbag.server.server import Server
from ragbag.server.settings import Settings


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    ca, other_ca = make_certificate(folder, "ca"), make_certificate(folder, "other-ca")
    served_model().save(folder / "model.ragbag")
    return SimpleNamespace(
        model=folder / "model.ragbag",
        ca=ca[0],
        other_ca=other_ca[0],
        server=make_certificate(folder, "server", ca),
        client=make_certificate(folder, "client", ca),
        stranger=make_certificate(folder, "stranger", other_ca),
    )


def is_admitted(address, **options):
    with ragbag.Client(address, retries=0, **options) as client:
        try:
            return client.lookup({"T": [1]})["T"].tolist() == [[2, 20]]
        except ragbag.Unavailable:
            return False


def test_tls_needs_a_client_that_trusts_the_server(files):
    settings = Settings(port=0, tls_cert=files.server[0], tls_key=files.server[1])
    with Server(settings, served_model()._engine) as server:
        assert is_admitted(server.address, tls_ca=files.ca)
        assert is_admitted(f"localhost:{server.port}", tls_ca=files.ca, stream=True)
        for options in ({}, {"tls": True}, {"tls_ca": files.other_ca}):
            assert not is_admitted(server.address, **options)


def test_mutual_tls_admits_only_clients_that_the_authority_signed(files):
    flags = "--tls-cert", files.server[0], "--tls-key", files.server[1], "--tls-client-ca", files.ca
    with ServerProcess(files.model, "--workers", 2, *flags) as server:
        assert "mutual TLS" in server.output
        for (cert, key), admitted in ((files.client, True), (files.stranger, False), ((None, None), False)):
            assert is_admitted(server.address, tls_ca=files.ca, tls_cert=cert, tls_key=key) == admitted
        identity = "--tls-cert", files.client[0], "--tls-key", files.client[1]
        assert (
            "2.0 20.0" in run_command("lookup", server.address, "T=1", "--tls-ca", files.ca, *identity).stdout
        )


def test_bad_tls_files_are_refused_and_never_fall_back_to_plain_text(files):
    cert, key = files.server
    for flags, message in (
        (["--tls-cert", cert], "go together"),
        (["--tls-client-ca", files.ca], "Add --tls-cert and --tls-key"),
        (["--tls-cert", cert, "--tls-key", "missing.key"], 'cannot read the TLS key "missing.key"'),
        (["--tls-cert", cert, "--tls-key", files.client[1]], "not a PEM certificate and its unencrypted key"),
        (["--tls-cert", cert, "--tls-key", key, "--tls-client-ca", key], "holds no PEM certificate"),
    ):
        assert_refused(run_command("serve", files.model, "--port", 0, *flags), message)
