import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ragbag import Feature, InvalidRequest
from ragbag.cluster.planner import Piece, plan_shards
from ragbag.formats.blocks import table_info


def plan(shapes, shards, *, ties=None, features=None):
    tables = {name: table_info("fp32", *shape) for name, shape in shapes.items()}
    return plan_shards(
        tables, {name: Feature(name) for name in tables} | (features or {}), ties or {}, shards
    )


def test_a_lone_table_is_split_evenly():
    assert plan({"T": (4, 2)}, 2).pieces["T"] == (Piece("T", 0, 2, 0), Piece("T", 2, 4, 1))


def test_tables_that_fit_stay_whole():
    planned = plan({"a": (110, 8), "b": (60, 8), "c": (30, 8)}, 2)
    assert {name: [piece.shard for piece in pieces] for name, pieces in planned.pieces.items()} == {
        "a": [0],
        "b": [1],
        "c": [1],
    }


def test_only_the_table_that_does_not_fit_is_split():
    planned = plan({"small": (50, 8), "huge": (1000, 8), "tiny": (5, 8)}, 4)
    assert [len(planned.pieces[name]) for name in ("small", "huge", "tiny")] == [1, 4, 1]


def test_small_tables_even_out_the_cost():
    busy = {f"use{i}": Feature("busy") for i in range(5)}
    planned = plan(
        {"busy": (1000, 8), "idle": (1000, 8)} | {f"t{i}": (2, 8) for i in range(7)}, 2, features=busy
    )
    costs = [sum(planned.cost[piece] for piece in planned.pieces_of(shard)) for shard in range(2)]
    assert costs[0] == costs[1]
    assert len(planned.pieces_of(planned.pieces["busy"][0].shard)) == 2


def test_tied_tables_are_placed_and_counted_once():
    planned = plan({"a": (10, 2), "b": (10, 2)}, 2, ties={"b": "a"})
    assert planned.pieces["a"] == planned.pieces["b"]
    assert [planned.nbytes_of(shard) for shard in range(2)] == [40, 40]


@settings(max_examples=300)
@given(
    shapes=st.lists(
        st.tuples(st.integers(1, 9) | st.integers(1, 10**9), st.integers(1, 300)), min_size=1, max_size=9
    ),
    shards=st.integers(1, 12),
)
def test_every_row_is_on_one_shard_and_no_shard_is_empty_or_overfull(shapes, shards):
    shards = min(shards, sum(rows for rows, _ in shapes))
    planned = plan({f"t{i}": shape for i, shape in enumerate(shapes)}, shards)
    for (rows, _), pieces in zip(shapes, planned.pieces.values(), strict=True):
        assert [0, *(piece.stop for piece in pieces)] == [*(piece.start for piece in pieces), rows]
        assert len({piece.shard for piece in pieces}) == len(pieces)
        assert all(piece.rows > 0 for piece in pieces)
    sizes = [planned.nbytes_of(shard) for shard in range(shards)]
    assert sum(sizes) == sum(4 * rows * dim for rows, dim in shapes)
    assert 0 < min(sizes) <= max(sizes) <= 1.2 * (sum(sizes) / shards + 1) + 4 * max(dim for _, dim in shapes)


@pytest.mark.parametrize(
    ("shapes", "shards", "message"),
    [({"T": (4, 2)}, 5, "model's 4 rows"), ({"T": (10**9, 2)}, 10**6, "1 to 4096"), ({}, 1, "no table")],
)
def test_an_impossible_plan_is_refused(shapes, shards, message):
    with pytest.raises(InvalidRequest, match=message):
        plan(shapes, shards)


def test_planning_needs_neither_ray_nor_grpc():
    code = "import sys, ragbag.cluster.report; assert not {'ray', 'grpc'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
