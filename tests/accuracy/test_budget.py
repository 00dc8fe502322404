import re

import numpy as np
import pytest
from support.recommender import small_state

import ragbag
from ragbag import CheckpointError, InvalidRequest
from ragbag.accuracy.budget import plan_within
from ragbag.loading.options import LoadOptions


def plan(state, *, max_error=None, max_size=None, **options):
    options = LoadOptions(**options)
    return plan_within(options.read(state), options, max_error=max_error, max_size=max_size)


def saved_size(state, dtype, folder):
    ragbag.load(state, dtype=dtype).save(folder / "model.ragbag")
    return (folder / "model.ragbag").stat().st_size


def normal(rows, dim):
    return np.random.default_rng(rows).standard_normal((rows, dim), np.float32)


@pytest.mark.parametrize(
    ("limit", "tables", "lstm"),
    [(0.2, "int4", "int8"), (0.03, "int8", "int8"), (0.001, "fp16", "fp32"), (0, "fp32", "fp32")],
)
def test_an_error_budget_picks_the_smallest_formats(limit, tables, lstm):
    assert plan(small_state(), max_error=limit).dtypes == {"item": tables, "user": tables, "rnn": lstm}


@pytest.mark.parametrize("pooling", ["sum", "max"])
def test_what_fits_an_error_budget_passes_a_check_even_at_the_edge(pooling):
    state = small_state()
    edges = {
        error
        for errors in plan(state, max_error=1, pooling=pooling).errors.values()
        for error in errors.values()
    }
    for limit in sorted(edges - {0}):
        chosen = plan(state, max_error=limit, pooling=pooling).dtypes
        assert (
            ragbag.check(state, ragbag.load(state, dtype=chosen, pooling=pooling)).max_error <= limit + 1e-6
        )


def test_a_size_budget_bounds_the_file_and_more_room_never_hurts(tmp_path):
    state = small_state()
    smallest, largest = (saved_size(state, dtype, tmp_path) for dtype in ("int4", "fp32"))
    errors = []
    for limit in np.linspace(smallest, largest, 8).astype(int).tolist():
        chosen = plan(state, max_size=limit)
        assert saved_size(state, chosen.dtypes, tmp_path) == chosen.file_size <= limit
        errors.append(chosen.max_error)
    assert errors == sorted(errors, reverse=True)
    assert (errors[0] > 0.03, errors[-1]) == (True, 0)


def test_an_impossible_size_names_the_nearest_which_then_works():
    with pytest.raises(InvalidRequest, match="The nearest takes") as refusal:
        plan(small_state(), max_size=100)
    nearest = int(re.search(r"--max-size (\d+)", str(refusal.value))[1])
    assert plan(small_state(), max_size=nearest).file_size == nearest
    with pytest.raises(InvalidRequest):
        plan(small_state(), max_size=nearest - 1)


def test_both_budgets_must_hold():
    size = plan(small_state(), max_error=0.03).file_size
    assert plan(small_state(), max_error=0.03, max_size=size).file_size == size
    with pytest.raises(InvalidRequest, match=r"with an error within 0\.001 fits"):
        plan(small_state(), max_error=0.001, max_size=size)


def test_dtype_fixes_the_tables_that_it_names():
    assert plan(small_state(), max_error=0.2, dtype={"user": "fp32"}).dtypes["user"] == "fp32"
    with pytest.raises(InvalidRequest, match=r'nearest has 0\.0\d+, in "user" at int4'):
        plan(small_state(), max_error=0.01, dtype={"user": "int4"})
    with pytest.raises(InvalidRequest, match="nothing to choose"):
        plan(small_state(), max_error=0.01, dtype="int8")


def test_a_narrow_table_takes_fp16_which_is_smaller_than_int8():
    assert plan({"narrow": normal(100, 4)}, max_error=0.01).dtypes == {"narrow": "fp16"}


def test_formats_that_cannot_hold_a_table_are_passed_over():
    chosen = plan({"large": normal(100, 32) * 1e7}, max_error=0.5)
    assert (chosen.dtypes, set(chosen.errors["large"])) == ({"large": "int8"}, {"int8", "fp32"})


def test_tied_tables_are_counted_once(tmp_path):
    rows = normal(500, 32)
    state = {"first": rows, "second": rows}
    assert set(plan(state, max_size=saved_size(state, "int8", tmp_path)).dtypes.values()) == {"int8"}


def test_the_plan_covers_all_blocks_on_any_number_of_threads():
    rows = normal(20_000, 32)
    rows[-1] *= 300
    one, three = (plan({"item": rows}, max_error=0.01, threads=threads) for threads in (1, 3))
    assert one == three
    assert one.errors["item"]["int8"] >= ragbag.check({"item": rows}).tables["item"].error * (1 - 1e-6)


def test_nan_is_refused_by_row():
    rows = normal(100, 8)
    rows[42, 0] = np.nan
    with pytest.raises(CheckpointError, match="row 42"):
        plan({"item": rows}, max_error=0.1)
