import numpy as np
import pytest
from support.bags import model_of

from ragbag import InvalidRequest
from ragbag.core.requests import lookup_request
from ragbag.kernels.cost import estimate_cost, machine_rates, parse_cost_overrides, threads_for

BAGS = {"rows": 1000, "dim": 64, "ids": 100, "bags": 10}


@pytest.mark.parametrize(
    ("operator", "shape", "flops", "nbytes"),
    [
        ("ragged_gather", {"rows": 9, "dim": 64, "ids": 100, "dtype": "fp16"}, 0, 100 * (128 + 8 + 256)),
        ("ragged_gather_reduce", BAGS | {"dtype": "fp32"}, 6400, 100 * (256 + 8) + 10 * (256 + 8)),
        ("ragged_gather_reduce", BAGS, 3 * 6400, 100 * (72 + 8) + 10 * (256 + 8)),
        ("ragged_gather_reduce", BAGS | {"weighted": True}, 4 * 6400, 100 * (72 + 12) + 10 * (256 + 8)),
        ("lstm", {"input_size": 8, "hidden_size": 4, "steps": 5}, 5 * (2 * 192 + 400), 192 + 4 * 5 * 12 + 32),
        ("gru", {"input_size": 8, "hidden_size": 4, "steps": 5}, 5 * (2 * 144 + 240), 144 + 4 * 5 * 12 + 16),
        ("top_k", {"rows": 10, "dim": 8, "queries": 3, "dtype": "fp32"}, 480, 320 + 96),
    ],
)
def test_flops_and_bytes_are_counted(operator, shape, flops, nbytes):
    cost = estimate_cost(operator, **shape)
    assert (cost.flops, cost.bytes_accessed) == (flops, nbytes)
    assert cost.seconds > 0


def test_each_quantity_is_overridden_alone_and_sets_the_time():
    automatic = estimate_cost("ragged_gather_reduce", **BAGS)
    assert estimate_cost("ragged_gather_reduce", flops=-1, bytes_accessed=-1, **BAGS) == automatic
    heavy = estimate_cost("ragged_gather_reduce", flops=1e15, **BAGS)
    assert (heavy.flops, heavy.bytes_accessed) == (10**15, automatic.bytes_accessed)
    assert heavy.seconds == pytest.approx(1e15 / machine_rates().flops_per_second, rel=1e-3)
    wide = estimate_cost("ragged_gather_reduce", bytes_accessed=1e15, **BAGS)
    assert (wide.flops, wide.bytes_accessed) == (automatic.flops, 10**15)
    assert wide.seconds == pytest.approx(1e15 / machine_rates().memory_bytes_per_second, rel=1e-3)


@pytest.mark.parametrize("flops", [-1, 1e12])
def test_a_job_costs_what_the_estimate_says(flops):
    model = model_of({"t": np.ones((1000, 64))}, "int8", costs={"ragged_gather_reduce": {"flops": flops}})
    job = model._engine.prepare(lookup_request({"t": np.zeros((10, 10), int)}, None, "error"))
    assert job.cost == pytest.approx(estimate_cost("ragged_gather_reduce", flops=flops, **BAGS).seconds)
    assert job.reply_bytes == 10 * 64 * 4


def test_threads_grow_with_the_work_up_to_the_limit():
    assert [threads_for(seconds, 8) for seconds in (0, 10e-6, 110e-6, 1.0)] == [1, 1, 4, 8]


def test_overrides_are_read_from_text():
    overrides = parse_cost_overrides(["lstm.flops=1e6", "lstm.bytes_accessed=-1"])
    assert overrides == {"lstm": {"flops": 1e6, "bytes_accessed": -1}}


@pytest.mark.parametrize("text", ["lstm.flops", "lstm=3", "rnn.flops=1", "lstm.flops=-2", "lstm.flops=nan"])
def test_bad_overrides_are_refused(text):
    with pytest.raises(InvalidRequest):
        parse_cost_overrides([text])


@pytest.mark.parametrize(
    ("shape", "message"),
    [({"rows": 1}, "needs dim="), (BAGS | {"steps": 1}, '"steps"'), (BAGS | {"ids": -1}, "ids must be")],
)
def test_a_shape_must_fit_its_operator(shape, message):
    with pytest.raises(InvalidRequest, match=message):
        estimate_cost("ragged_gather_reduce", **shape)
