"""The flags of a command that calls a server."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from ragbag.core.errors import InvalidRequest, quoted


@contextmanager
def remedies_as_flags() -> Iterator[None]:
    """The server's refusals name Python's argument, which a command spells as a flag."""
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(str(error).replace('out_of_range="skip"', "--out-of-range skip")) from None


def _refuse_file(address: str) -> str:
    """A model's file would otherwise be looked up as the name of a host."""
    if ":" not in address and "." in address and os.path.isfile(address):
        raise InvalidRequest(
            f"{quoted(address)} is a file, but ADDRESS is a server's host:port. Start one with `ragbag "
            "serve`, and give its address, such as localhost:8001."
        )
    return address


Address = Annotated[
    str,
    typer.Argument(
        metavar="ADDRESS", help="The server, as host:port.", show_default=False, callback=_refuse_file
    ),
]
ModelName = Annotated[
    str,
    typer.Option("--model", metavar="NAME", show_default=False, help="Which of the server's models to call."),
]
Revision = Annotated[
    str | None,
    typer.Option("--revision", metavar="REVISION", help="Take answers only from this revision."),
]
Timeout = Annotated[
    float,
    typer.Option(
        "--timeout", metavar="SECONDS", envvar="RAGBAG_TIMEOUT", help="How long to wait for an answer."
    ),
]
Tls = Annotated[
    bool, typer.Option("--tls", envvar="RAGBAG_TLS", help="Use TLS, trusting the public authorities.")
]
TlsCa = Annotated[
    Path | None,
    typer.Option(
        "--tls-ca", metavar="FILE", envvar="RAGBAG_TLS_CA", help="Use TLS, trusting this authority."
    ),
]
# Their variables differ from the server's, so that one environment can hold both identities.
TlsCert = Annotated[
    Path | None,
    typer.Option(
        "--tls-cert", metavar="FILE", envvar="RAGBAG_CLIENT_TLS_CERT", help="The client's certificate."
    ),
]
TlsKey = Annotated[
    Path | None,
    typer.Option("--tls-key", metavar="FILE", envvar="RAGBAG_CLIENT_TLS_KEY", help="Its private key."),
]
