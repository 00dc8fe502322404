import socket
from functools import partial

import pytest
from support.clients import KINDS, make_client


@pytest.fixture(scope="module", params=KINDS)
def connect(request):
    return partial(make_client, request.param)


@pytest.fixture
def names(monkeypatch):
    """Stands in for DNS: maps names to lists of loopback addresses. No other name under .test exists."""
    records, look_up = {}, socket.getaddrinfo

    def getaddrinfo(host, *args, **kwargs):
        if host not in records and not host.endswith(".test"):
            return look_up(host, *args, **kwargs)
        if host not in records:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [entry for address in records[host] for entry in look_up(address, *args, **kwargs)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return records
