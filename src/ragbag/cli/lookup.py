"""`ragbag lookup`"""

import csv
import re
from collections.abc import Collection, Sequence
from typing import Annotated

import typer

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
from ragbag.cli.output import JsonFlag, json_numbers, print_json, printable
from ragbag.client import Client
from ragbag.core.description import Description
from ragbag.core.errors import InvalidRequest, listed, not_found, quoted
from ragbag.formats.names import find_one


def lookup(
    address: Address,
    bags: Annotated[
        list[str],
        typer.Argument(
            metavar="FEATURE=IDS...",
            help="A bag of ids or keys, as in item=3,1,4. Repeat a feature for a batch; item= is an empty "
            "bag. Quote a key that holds a comma, as CSV does.",
            show_default=False,
        ),
    ],
    pooling: Annotated[
        list[str] | None,
        typer.Option(metavar="MODE", help="sum, mean, max or none; or item=mean. Default: the model's."),
    ] = None,
    out_of_range: Annotated[str, typer.Option(metavar="ACTION", help="error or skip.")] = "error",
    model: ModelName = "",
    revision: Revision = None,
    timeout: Timeout = 10.0,
    tls: Tls = False,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    json: JsonFlag = False,
) -> None:
    """Send one lookup to a server, and print the vectors."""
    for text in bags:
        if "=" not in text[1:]:
            raise _not_a_bag(text)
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
        served = client.describe()
        features: dict[str, list[Sequence[int | str]]] = {}
        for text in bags:
            name, ids = _parse_bag(text, served)
            features.setdefault(name, []).append(ids)
        asked = _pooling_by_feature(pooling or [], features, served.features)
        with remedies_as_flags():
            result = client.lookup(features, pooling=asked, out_of_range=out_of_range)
    modes = {name: asked.get(name, served.features[name].pooling) for name in result}
    assumed = [name for name in result if name in served.assumed_pooling and name not in asked]
    if json:
        outputs = {
            name: {"pooling": modes[name], "values": json_numbers(rows)} for name, rows in result.items()
        }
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


def _parse_bag(text: str, model: Description) -> tuple[str, Sequence[int | str]]:
    """A name and a key may both hold "=", so the text is cut after the longest name that the model has."""
    cuts = [match.start() for match in re.finditer("=", text)]
    for cut in reversed(cuts):
        if (name := find_one(text[:cut], model.features, "feature")) is not None:
            break
    else:
        raise not_found("feature", text[:cut], model.features)
    ids = text[cut + 1 :].strip()
    try:
        items = [item.strip() for item in next(csv.reader([ids], skipinitialspace=True))]
    except csv.Error:
        raise _not_a_bag(text) from None
    # Keys stay text, so 007 is not 7. The server reads a plain decimal as that integer.
    if model.features[name].table in model.keys and all(items):
        return name, items
    if not all(re.fullmatch(r"-?[0-9]{1,30}", item) for item in items):
        raise _not_a_bag(text, " The table has no keys, so its ids are row numbers." if all(items) else "")
    return name, list(map(int, items))


def _not_a_bag(text: str, hint: str = "") -> InvalidRequest:
    return InvalidRequest(
        f"{quoted(text)} is not a bag. Write a feature and its ids, as in item=3,1,4.{hint}"
    )
