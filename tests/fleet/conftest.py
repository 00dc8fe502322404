from types import SimpleNamespace

import pytest
from support.certificates import make_certificate
from support.server import ServerProcess

import ragbag
from fleet.ranker import save_ranker


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    return save_ranker(tmp_path_factory.mktemp("ranker"))


@pytest.fixture(scope="session")
def model(bundle):
    return ragbag.load(bundle)


@pytest.fixture(scope="session", params=["queue", "aio"])
def transport(request):
    return request.param


@pytest.fixture(scope="session")
def server(bundle, transport):
    with ServerProcess(bundle, "--transport", transport) as running:
        yield running


@pytest.fixture(scope="session")
def mutual_tls(bundle, transport, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    ca = make_certificate(folder, "ca")
    ours, theirs = (make_certificate(folder, name, ca) for name in ("server", "client"))
    flags = "--tls-cert", ours[0], "--tls-key", ours[1], "--tls-client-ca", ca[0]
    with ServerProcess(bundle, "--transport", transport, *flags) as running:
        yield SimpleNamespace(address=running.address, ca=ca[0], cert=theirs[0], key=theirs[1])
