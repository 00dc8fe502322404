"""Keys as `inspect` and `convert` show them."""

from dataclasses import asdict
from typing import Any

import numpy as np

from ragbag.cli.output import print_table
from ragbag.core.errors import listed
from ragbag.core.keys import shown_key
from ragbag.core.sizes import format_size
from ragbag.formats.checkpoint import Checkpoint
from ragbag.kernels.keys import KeyMap

_EXAMPLES = 2


def describe_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        name: asdict(keys.info) | _coverage(keys) | {"managed_collision": name in checkpoint.managed}
        for name, keys in checkpoint.keys.items()
    }


def _coverage(keys: KeyMap) -> dict[str, Any]:
    """The first keys, with their rows, let a reader see that a file was understood."""
    rows = np.arange(keys.table_rows)
    if keys.keyed_mask is not None:
        rows = np.flatnonzero(keys.keyed_mask.to_bools())
    first = zip(keys.keys_of(rows[:_EXAMPLES]).tolist(), rows[:_EXAMPLES].tolist(), strict=True)
    return {
        "rows_without_key": keys.table_rows - len(rows),
        "first": [{"key": k, "row": r} for k, r in first],
    }


def print_keys(described: dict[str, Any]) -> None:
    rows = [
        [
            *(name, keys["kind"], f"{keys['count']:,}", f"{keys['rows_without_key']:,}"),
            "refused" if keys["unknown_id"] is None else f"row {keys['unknown_id']}",
            format_size(keys["nbytes"]),
            ", ".join(f"{shown_key(each['key'])} at row {each['row']}" for each in keys["first"]),
        ]
        for name, keys in described.items()
    ]
    if rows:
        print()
        header = ["keys of", "kind", "keys", "rows without", "unknown key", "size", "first keys"]
        print_table(header, rows, right=["keys", "rows without", "size"])
    if managed := [name for name, keys in described.items() if keys["managed_collision"]]:
        print(
            f"The keys of {listed(managed, 4)} are from TorchRec's managed-collision maps. A state dict does "
            "not record an input_hash_func: if training had one, send the hashed ids."
        )
