"""`ragbag score`"""

import json
from typing import Annotated

import typer

from ragbag.accuracy.records import naming, read_standard_input
from ragbag.accuracy.request_file import SCORE_EXAMPLE, read_placed_score_requests
from ragbag.cli.connection import (
    Address,
    ModelName,
    Revision,
    Timeout,
    Tls,
    TlsCa,
    TlsCert,
    TlsKey,
    remedies_as_flags,
)
from ragbag.cli.output import json_numbers
from ragbag.client import Client
from ragbag.core.errors import one_of


def score(
    address: Address,
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="JSON requests, or - for standard input: one object, a list, or one a line. Each has "
            '"inputs", and may have "shared" and "out_of_range".',
            show_default=False,
        ),
    ],
    out_of_range: Annotated[str, typer.Option(metavar="ACTION", help="error or skip.")] = "error",
    model: ModelName = "",
    revision: Revision = None,
    timeout: Timeout = 10.0,
    tls: Tls = False,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Send requests to a served graph, and print a line of JSON for each."""
    one_of("--out-of-range", out_of_range, ("error", "skip"))
    with Client(
        address,
        model=model,
        revision=revision,
        timeout=timeout,
        tls=tls,
        tls_ca=tls_ca,
        tls_cert=tls_cert,
        tls_key=tls_key,
    ) as client:
        graph = client.describe().runnable_graph()
        source = read_standard_input(SCORE_EXAMPLE) if file == "-" else file
        for place, request in read_placed_score_requests(source, graph, out_of_range=out_of_range).items():
            action = "skip" if request.skip_out_of_range else "error"
            with naming(place), remedies_as_flags():
                scores = client.score(request.inputs, shared=request.shared, out_of_range=action)
            outputs = {name: json_numbers(values) for name, values in scores.items()}
            print(json.dumps({"revision": scores.revision, "outputs": outputs}, allow_nan=False))
