"""LSTMs and GRUs as `inspect` and `convert` show them."""

from dataclasses import asdict
from typing import Any

from ragbag.cli.output import print_table
from ragbag.core.description import COMPONENT_DTYPES
from ragbag.core.sizes import format_size
from ragbag.formats.checkpoint import SourceRnn
from ragbag.kernels.rnn_weights import RnnWeights


def describe_source(rnn: SourceRnn, dtype: str) -> dict[str, Any]:
    return {
        **{key: value for key, value in asdict(rnn.info(dtype)).items() if key != "nbytes"},
        "stored_dtype": rnn.stored_dtype,
        "stored_bytes": rnn.nbytes,
        "bytes": {each: rnn.info(each).nbytes for each in COMPONENT_DTYPES},
    }


def describe_stored(rnn: RnnWeights) -> dict[str, Any]:
    return asdict(rnn.info)


def format_shape(rnn: dict[str, Any]) -> str:
    return f"{rnn['cell'].upper()} {rnn['input_size']} to {rnn['hidden_size']}"


def print_sources(rnns: dict[str, Any]) -> None:
    rows = [
        [
            *(name, rnn["input_size"], rnn["hidden_size"], rnn["num_layers"], 1 + rnn["bidirectional"]),
            *(rnn["proj_size"] or "none", rnn["stored_dtype"]),
            *map(format_size, (rnn["stored_bytes"], *rnn["bytes"].values())),
            rnn["dtype"],
        ]
        for name, rnn in rnns.items()
    ]
    if rows:
        print()
        shape = ["input", "hidden", "layers", "directions", "projection"]
        header = [
            next(iter(rnns.values()))["cell"].upper(),
            *shape,
            "stored",
            "size",
            *COMPONENT_DTYPES,
            "loads as",
        ]
        print_table(header, rows, right=[*shape, "size", *COMPONENT_DTYPES])
