"""The flags of a command that calls a server."""

from pathlib import Path
from typing import Annotated

import typer

Address = Annotated[
    str, typer.Argument(metavar="ADDRESS", help="The server, as host:port.", show_default=False)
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
