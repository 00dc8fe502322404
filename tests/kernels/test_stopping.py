"""Long native calls stop for Ctrl-C, and when their thread's check raises."""

import signal
import threading
from functools import partial

import numpy as np
import pytest
from support.bags import ALWAYS_THREADED, assert_same_bits, model_of, pool_exactly
from support.long_calls import LONG_CALLS, checking_always, history, long_model
from support.lstms import uniform
from support.served import assert_same_result

import ragbag
from ragbag import Feature, InvalidRequest, Ragged, kernels
from ragbag.core.requests import lookup_request
from ragbag.kernels.stopping import stop_check
from ragbag.quant.tables import quantize_table


class Enough(Exception):
    pass


def assert_stops(call):
    checks = []

    def check():
        checks.append(threading.get_ident())
        raise Enough

    with checking_always(), stop_check(check), pytest.raises(Enough):
        call()
    assert checks == [threading.get_ident()]


@pytest.mark.parametrize("name", LONG_CALLS)
def test_a_call_that_cannot_be_cut_stops_and_leaves_the_model_sound(name):
    graph, request = LONG_CALLS[name]
    model = long_model(graph)
    before = model._execute(request)
    assert_stops(lambda: model._execute(request))
    assert_same_result(model._execute(request), before)


def test_the_other_long_calls_stop():
    rows, ids = uniform(1, (40_000, 64)), np.arange(40_000)
    names = [f"key{i}" for i in range(140_000)]
    load = partial(ragbag.load, {"T": np.ones((len(names), 1), np.float32)}, keys={"T": names}, threads=1)
    keyed, plain = load(), model_of({"T": uniform(2, (3, 512))}, threads=1)
    request = lookup_request({"T": [names]}, None, "error")
    assert_stops(lambda: keyed._engine.prepare(request))
    assert_stops(load)
    assert_stops(lambda: plain.lookup({"T": np.zeros((1000, 100), np.int64)}))
    assert_stops(lambda: quantize_table(rows, "int4", name="T", threads=1))
    assert_stops(lambda: kernels.gather(rows, 0, np.zeros(rows.shape, np.int64), threads=1))
    assert_stops(lambda: kernels.group_index_select([rows], [ids], threads=1))


@pytest.mark.parametrize("name", LONG_CALLS)
def test_a_signal_handler_may_use_the_model_in_the_middle_of_a_call(name):
    """Handlers run where the check does."""
    graph, request = LONG_CALLS[name]
    model, nested = long_model(graph), []
    wanted = model._execute(request)

    def use_the_model():
        if len(nested) < 3:
            nested.append(model)
            with stop_check(lambda: None):
                model.score({"history": history(50 + len(nested)) + 1})
                model.encode("lstm", history(40).reshape(8, 5), table="item")

    with checking_always(), stop_check(use_the_model):
        assert_same_result(model._execute(request), wanted)
    assert nested


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_a_long_search(threads):
    """Signals that wait for a call's end are handled as one, so a second in the same line came during it."""
    model, lines = model_of({"T": uniform(1, (500_000, 8))}, threads=threads), []

    def interrupt_the_second_time(_, frame):
        lines.append((frame.f_code.co_name, frame.f_lasti))
        if lines[-2:] == [("search_table", frame.f_lasti)] * 2:
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGPROF, interrupt_the_second_time)
    signal.setitimer(signal.ITIMER_PROF, 0.01, 0.01)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.top_k("T", np.tile(uniform(2, (100, 8)), (500, 1)), k=1)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


@pytest.mark.parametrize(
    ("dtype", "pooling", "dim"),
    [("fp32", "sum", 2051), ("fp16", "max", 2048), ("int8", "mean", 2050), ("int4", "weighted", 2049)],
)
def test_bags_that_run_in_several_goes_keep_their_bits(isa, dtype, pooling, dim):
    """Columns are summed apart, so a few of them stand for all."""
    table = quantize_table(uniform(1, (7, dim)), dtype, name="T")
    lengths = [3, 0, 17_000, *[90] * 100, 2]
    ids = np.arange(sum(lengths)) ** 2 % 11 - 1
    weights = uniform(2, len(ids)) if pooling == "weighted" else None
    bags, pooling = Ragged(ids, lengths=lengths, weights=weights), pooling.replace("weighted", "sum")
    features = {"T": Feature("T", pooling=pooling, padding_id=3)}
    model = model_of({"T": table}, features=features, threads=2, costs=ALWAYS_THREADED)
    columns = [0, 17, dim - 2, dim - 1]
    wanted = pool_exactly(table.dequantize(0, 7)[:, columns], bags, pooling, 3)
    assert_same_bits(model.lookup({"T": bags}, out_of_range="skip")["T"][:, columns], wanted)
    with pytest.raises(InvalidRequest, match="id 7 at position 16999"):
        model.lookup({"T": [[0] * 16_999 + [7]]})


@pytest.mark.parametrize("dim", [1, 16, 20])
def test_a_long_bag_of_narrow_rows_keeps_its_bits(isa, dim):
    rows, ids = uniform(1, (7, dim)), np.arange(2_200_000) % 7
    got = model_of({"T": rows}).lookup({"T": ids[None]})["T"]
    assert_same_bits(got[0, -1], np.cumsum(rows[ids, -1], dtype=np.float32)[-1])


def test_products_of_a_large_row_cover_every_position():
    ids = history(1600)
    x = long_model().lookup({"item": ids}, pooling="none")["item"].astype(np.float64)
    weights = np.exp(x @ x.T)
    wanted = {
        "attention": weights / weights.sum(1, keepdims=True) @ x,
        "dense": np.tile(np.tanh(x @ uniform(4, (8, 200))), (2, 1)),
    }
    for graph, steps in ("attention", ids), ("dense", np.tile(ids, 2)):
        np.testing.assert_allclose(
            long_model(graph).score({"history": steps})["out"][0], wanted[graph], atol=1e-5
        )
