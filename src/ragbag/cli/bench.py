"""`ragbag bench`"""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ragbag.cli.connection import Address, ModelName, Revision, Timeout, Tls, TlsCa, TlsCert, TlsKey
from ragbag.cli.output import JsonFlag, print_json, print_table, printable
from ragbag.client import AsyncClient
from ragbag.client.load import Load, LoadReport, run_load
from ragbag.client.workloads import Workload
from ragbag.core.errors import InvalidRequest

_request = partial(typer.Option, rich_help_panel="Requests")
_load = partial(typer.Option, rich_help_panel="Load")


def bench(
    address: Address,
    rate: Annotated[
        float | None, _load(metavar="N", help="Send N requests a second at Poisson times, answered or not.")
    ] = None,
    concurrency: Annotated[
        int | None,
        _load(metavar="N", min=1, max=65_536, help="Without --rate: keep N requests in flight. Default: 8."),
    ] = None,
    duration: Annotated[float, _load(metavar="SECONDS", help="How long to measure.")] = 10.0,
    warmup: Annotated[float, _load(metavar="SECONDS", help="How long to send before measuring.")] = 1.0,
    stream: Annotated[bool, _load("--stream/--unary", help="How requests travel.")] = True,
    connections: Annotated[
        int | None, _load(metavar="N", help="Default: enough to reach every worker.")
    ] = None,
    feature: Annotated[
        list[str] | None,
        _request(
            metavar="NAME",
            help="Look up a feature or a glob; may be repeated. Default: score, else all.",
        ),
    ] = None,
    shared: Annotated[
        list[str] | None,
        _request(metavar="NAME", help="Score with this input or glob shared; may be repeated."),
    ] = None,
    requests: Annotated[
        Path | None,
        _request(metavar="FILE", help="Score these JSON requests in turn, instead of random ones."),
    ] = None,
    lstm: Annotated[
        str | None,
        _request(metavar="NAME", help="Encode with this LSTM or GRU: ids of --feature, else vectors."),
    ] = None,
    top_k: Annotated[int | None, _request(metavar="K", min=1, help="Search --feature for K rows.")] = None,
    batch: Annotated[
        int, _request(metavar="N", min=1, help="Rows, bags, sequences or queries a request.")
    ] = 1,
    length: Annotated[
        int | None, _request(metavar="N", min=0, help="Ids a bag, or steps a sequence. Default: 8.")
    ] = None,
    seed: Annotated[int, _request(metavar="N", min=0, help="Seeds the ids and the send times.")] = 0,
    model: ModelName = "",
    revision: Revision = None,
    timeout: Timeout = 10.0,
    tls: Tls = False,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    json: JsonFlag = False,
) -> None:
    """Put a server under load, and report throughput, latency, errors and batch size."""
    if rate is not None and concurrency is not None:
        raise InvalidRequest("--rate sends whatever is in flight, so it takes no --concurrency. Give one.")
    if top_k is not None and length is not None:
        raise InvalidRequest("--top-k sends queries, which have no --length. Leave it out.")
    if requests is not None and (shared or batch != Workload.batch or length is not None):
        raise InvalidRequest("--requests are sent as they are, so leave out --batch, --length and --shared.")
    length = Workload.length if length is None else length
    load = Load(rate=rate, concurrency=concurrency or 8, duration=duration, warmup=warmup, seed=seed)
    workload = Workload(
        features=feature or (),
        lstm=lstm,
        top_k=top_k,
        batch=batch,
        length=length,
        shared=shared or (),
        requests=requests,
    )
    client = AsyncClient(
        address,
        model=model,
        revision=revision,
        timeout=timeout,
        stream=stream,
        connections=connections,
        retries=0,  # a retry would hide the failure
        tls=tls,
        tls_ca=tls_ca,
        tls_cert=tls_cert,
        tls_key=tls_key,
    )
    report = run_load(client, workload, load)
    if json:
        print_json({"address": address, "stream": stream, **asdict(report)})
    else:
        _print(report, "stream" if stream else "unary")


def _print(report: LoadReport, transport: str) -> None:
    pace = f"{report.concurrency} in flight" if report.rate is None else f"Poisson at {report.rate:g}/s"
    errors = ", ".join(f"{count:,} {reason}" for reason, count in report.errors.items())
    print(printable(f"request     {report.request}"))
    print(f"load        {pace}, {transport}, {report.duration:g} s")
    print(f"requests    {report.sent:,} sent, {report.answered:,} answered")
    print(f"errors      {errors or 'none'}")
    print(f"throughput  {report.throughput:,.0f} answers/s")
    if report.latency_ms is not None:
        print(f"batch size  {report.mean_batch_size:.2f} requests, on average\n")
        header = ["latency", *report.latency_ms]
        print_table(header, [["ms", *(f"{ms:.2f}" for ms in report.latency_ms.values())]], right=header[1:])
    for note in report.notes:
        print(printable(f"note: {note}"))
