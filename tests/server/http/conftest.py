import pytest
from support.keyed_ranker import ranker
from support.served import served_model
from support.web import http_server


@pytest.fixture(scope="package")
def port():
    """That of a server with the models "tables" and "keyed"."""
    engines = {"tables": served_model()._engine, "keyed": ranker(keyed=True)._engine}
    with http_server(engines, names=tuple(engines), max_inline_cost=1e-3) as server:
        yield server.http_port
