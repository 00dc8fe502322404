"""The plan as `ragbag inspect --shards` shows it."""

from collections.abc import Iterator
from typing import Any

from ragbag.cluster.planner import plan_shards
from ragbag.core.sizes import format_size
from ragbag.formats.blocks import table_info
from ragbag.formats.checkpoint import Checkpoint
from ragbag.loading.planning import Choices, choose_dtypes, choose_features

PLAN_HEADER = ("shard", "size", "cost", "table", "rows")
PLAN_NUMBERS = ("shard", "size", "cost")


def plan_report(checkpoint: Checkpoint, choices: Choices, shards: int) -> list[dict[str, Any]]:
    """One entry a shard, for the bundle that these choices would make. Reads no rows."""
    dtypes, _ = choose_dtypes(checkpoint, choices.dtype)
    tables, ties = {}, {}
    owners: dict[object, str] = {}
    for name, table in checkpoint.tables.items():
        tables[name] = table_info(dtypes[name], table.rows, table.dim)
        if (owner := owners.setdefault((table.tensor.identity, dtypes[name]), name)) != name:
            ties[name] = owner
    plan = plan_shards(tables, choose_features(checkpoint, choices), ties, shards)
    total_cost = sum(plan.cost.values())
    return [
        {
            "shard": shard,
            "bytes": plan.nbytes_of(shard),
            "cost_share": sum(plan.cost[piece] for piece in plan.pieces_of(shard)) / total_cost,
            "pieces": [
                {
                    "table": piece.table,
                    "start": piece.start,
                    "stop": piece.stop,
                    "whole": len(plan.pieces[piece.table]) == 1,
                    "bytes": plan.nbytes[piece],
                }
                for piece in plan.pieces_of(shard)
            ],
        }
        for shard in range(shards)
    ]


def plan_rows(report: list[dict[str, Any]]) -> Iterator[list[object]]:
    """The lines under PLAN_HEADER: one a piece, with its shard's totals on the first."""
    for shard in report:
        totals = [shard["shard"], format_size(shard["bytes"]), f"{shard['cost_share']:.0%}"]
        for piece in shard["pieces"]:
            start, stop = piece["start"], piece["stop"]
            yield [
                *totals,
                piece["table"],
                f"all {stop:,}" if piece["whole"] else f"{start:,} to {stop - 1:,}",
            ]
            totals = ["", "", ""]
