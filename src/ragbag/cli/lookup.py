"""`ragbag lookup`"""

import re
from collections.abc import Collection
from typing import Annotated

import typer

from ragbag.cli.connection import Address, Timeout, Tls, TlsCa, TlsCert, TlsKey
from ragbag.cli.output import JsonFlag, print_json, printable
from ragbag.client import Client
from ragbag.core.arrays import Floats
from ragbag.core.errors import InvalidRequest, listed, quoted
from ragbag.runtime.names import find_one


def lookup(
    address: Address,
    bags: Annotated[
        list[str],
        typer.Argument(
            metavar="FEATURE=IDS...",
            help="A bag, as in item=3,1,4. Repeat a feature for a batch; item= is an empty bag.",
            show_default=False,
        ),
    ],
    pooling: Annotated[
        list[str] | None,
        typer.Option(metavar="MODE", help="sum, mean, max or none; or item=mean. Default: the model's."),
    ] = None,
    out_of_range: Annotated[str, typer.Option(metavar="ACTION", help="error or skip.")] = "error",
    timeout: Timeout = 10.0,
    tls: Tls = False,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    json: JsonFlag = False,
) -> None:
    """Send one lookup to a server, and print the vectors."""
    parsed = [_parse_bag(text) for text in bags]
    with Client(
        address, timeout=timeout, tls=tls, tls_ca=tls_ca, tls_cert=tls_cert, tls_key=tls_key
    ) as client:
        model = client.describe()
        features: dict[str, list[list[int]]] = {}
        for name, ids in parsed:
            features.setdefault(find_one(name, model.features, "feature") or name, []).append(ids)
        asked = _pooling_by_feature(pooling or [], features, model.features)
        try:
            result = client.lookup(features, pooling=asked, out_of_range=out_of_range)
        except InvalidRequest as error:
            raise InvalidRequest(str(error).replace('out_of_range="skip"', "--out-of-range skip")) from None
    modes = {name: asked.get(name, model.features[name].pooling) for name in result}
    assumed = [name for name in result if name in model.assumed_pooling and name not in asked]
    if json:
        outputs = {name: {"pooling": modes[name], "values": _numbers(rows)} for name, rows in result.items()}
        print_json({"revision": result.revision, "assumed_pooling": assumed, "features": outputs})
        return
    for name, rows in result.items():
        print(f"{printable(name)} ({modes[name]}, {rows.shape[0]} × {rows.shape[1]})")
        for row in rows:
            print("  " + " ".join(map(str, row)))
    if assumed:
        print(f'Pooling "sum" was assumed for {listed(assumed)}. Set it with --pooling.')


def _pooling_by_feature(settings: list[str], sent: Collection[str], known: Collection[str]) -> dict[str, str]:
    """A feature's own setting wins over one for all."""
    modes: dict[str, str] = {}
    items = [item.strip().rpartition("=") for setting in settings for item in setting.split(",")]
    for name, _, mode in sorted(items, key=lambda item: bool(item[0])):
        modes |= dict.fromkeys([find_one(name, known, "feature") or name] if name else sent, mode)
    return modes


def _parse_bag(text: str) -> tuple[str, list[int]]:
    name, equals, ids = text.rpartition("=")
    items = [item.strip() for item in ids.split(",")] if ids.strip() else []
    if not equals or not name or not all(re.fullmatch(r"-?[0-9]{1,30}", item) for item in items):
        raise InvalidRequest(f"{quoted(text)} is not a bag. Write a feature and its ids, as in item=3,1,4.")
    return name, list(map(int, items))


def _numbers(rows: Floats) -> list[list[float | str]]:
    """The shortest decimals of each float32. JSON has no infinity, so a sum that overflows is text."""
    return [[float(str(value)) if abs(value) < float("inf") else str(value) for value in row] for row in rows]
