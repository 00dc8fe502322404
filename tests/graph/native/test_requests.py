"""What a graph takes, and how it refuses the rest."""

import re

import numpy as np
import pytest
from support.graphs import DIM, TABLE, executor, run

from ragbag import InvalidRequest, KeyedRagged, Ragged
from ragbag.core.description import BATCH, TensorInfo
from ragbag.core.requests import score_request
from ragbag.graph.builder import Builder
from ragbag.graph.rows import why_rows_depend
from ragbag.graph.sizes import symbol


def graph():
    b = Builder(
        {
            "price": TensorInfo("float32", (BATCH,)),
            "seen": TensorInfo("bool", (BATCH,)),
            "history": TensorInfo("int64", (BATCH, "length")),
            "last": TensorInfo("int64", (BATCH, 1)),
            "a": TensorInfo("int64", (BATCH,), ragged=True, group="sparse"),
            "b": TensorInfo("int64", (BATCH,), ragged=True, group="sparse"),
        }
    )
    bags = {
        name: b.make(
            "ragged_bag",
            b.input(name, "ids"),
            b.input(name, "lengths"),
            table="t",
            dim=DIM,
            pooling="sum",
            padding_id=None,
        )
        for name in "ab"
    }
    b.module = "tower"
    item = b.make("gather", b.input("history"), b.input("last"), axis=1, wrap=False)
    positions = b.slice(b.constant(np.arange(4)), 0, 0, symbol("length"))
    return b.finish(
        {
            **bags,
            "next": b.make("lookup", b.apply("add", item, 1), table="t", dim=DIM),
            "price": b.apply("where", b.input("seen"), b.input("price"), 0.0),
            "positions": b.apply("add", b.input("history"), positions),
        }
    )


MODEL = executor(graph())
GOOD = {
    "price": [0.5, 2],
    "seen": [True, False],
    "history": [[1, 2, 3], [4, 5, 6]],
    "last": [[2], [0]],
    "a": [[1, 2], []],
    "b": [[3], [4]],
}
GONE = object()


def request(shared=None, **changes):
    inputs = {
        name: value
        for name, value in (GOOD | changes).items()
        if value is not GONE and name not in (shared or ())
    }
    return score_request(inputs, shared)


def score(shared=None, **changes):
    return {name: value.tolist() for name, value in MODEL.execute(request(shared, **changes), 1).items()}


def test_the_answers():
    assert score() == {
        "a": [(TABLE[1] + TABLE[2]).tolist(), [0] * DIM],
        "b": TABLE[[3, 4]].tolist(),
        "next": TABLE[[[4], [5]]].tolist(),
        "price": [0.5, 0],
        "positions": [[1, 3, 5], [4, 6, 8]],
    }


@pytest.mark.parametrize(
    "changes",
    [
        {"price": np.float64([0.5, 2]), "seen": [1, 0]},
        {
            "price": np.float16([0.5, 9, 2])[::2],
            "history": np.asfortranarray(GOOD["history"]).astype(np.uint8),
        },
        {"history": np.array(GOOD["history"], ">i4"), "last": Ragged([2, 0], lengths=[1, 1])},
        {"b": [3, 4]},
        {"b": np.int32([[3], [4]]), "a": Ragged([1, 2], offsets=[0, 2, 2])},
        {"a": GONE, "b": GONE, "sparse": KeyedRagged(["b", "a"], [3, 4, 1, 2], lengths=[1, 1, 2, 0])},
        {"a": GONE, "sparse": KeyedRagged(["a"], [1, 2], lengths=[2, 0]), "price": np.float64([0.5, 2])},
    ],
)
def test_every_form_of_a_value_gives_the_same_answers(changes):
    assert score(**changes) == score()


@pytest.mark.parametrize(
    ("shared", "repeated"),
    [
        ({"price": 3}, {"price": [3, 3]}),
        ({"history": [1, 2, 3], "seen": True}, {"history": [[1, 2, 3]] * 2, "seen": [True] * 2}),
        ({"a": [], "b": 7}, {"a": [[], []], "b": [[7], [7]]}),
        (
            {"a": Ragged([5, 6], lengths=[2]), "b": np.array([1, 2, 3])},
            {"a": [[5, 6]] * 2, "b": [[1, 2, 3]] * 2},
        ),
    ],
)
def test_a_shared_input_stands_for_every_row(shared, repeated):
    assert score(shared) == score(**repeated)


def test_no_rows_give_no_rows():
    assert score(**{name: [] for name in GOOD}) == {name: [] for name in score()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"price": GONE}, 'the request lacks "price"'),
        ({"prize": [1, 2]}, 'the graph has no input "prize"'),
        ({"price": [1, 2, 3]}, 'input "seen" has 2 rows, but input "price" has 3'),
        ({"price": [[1], [2]]}, 'input "price" has shape (2, 1), but must be (batch,)'),
        ({"last": [[1, 1], [2, 2]]}, "must be (batch, 1). If that size should vary, export the model again"),
        ({"price": np.float32([1, np.nan])}, 'input "price": nan at position 1 is not a finite'),
        ({"price": [1, 1e39]}, 'input "price": inf at position 1'),
        ({"price": ["1", "2"]}, 'input "price" must hold real numbers'),
        ({"price": [1.5, None]}, 'input "price": position 1 holds None. Fill in'),
        ({"price": np.array([1.5, None])}, "position 1 holds None"),
        ({"price": [1.5, "20"]}, "position 1 holds text"),
        ({"price": ["1", "20"]}, "position 0 holds text"),
        ({"history": [[1, 2], [3, None]]}, "position [1, 1] holds None"),
        ({"price": None}, 'input "price" must be a list, an array or a number, not NoneType'),
        ({"price": {1, 2}}, "must be a list, an array or a number, not set"),
        ({"a": {"ids": [[1], [2]]}}, 'input "a" is a mapping, but must be a list or an array'),
        ({"price": 1.5}, "is a single value, but must be (batch,). To give an input once for all rows, put"),
        ({"price": [1.5]}, "has 1. They must agree. To give an input once for all rows, put it in shared"),
        ({"seen": [2, 0]}, 'input "seen" must hold only true and false'),
        ({"last": [[1.5], [0]]}, 'input "last" must be integers'),
        ({"last": [[True], [0]]}, 'input "last" must be integers'),
        ({"last": [[2**63], [-1]]}, "out of range for a signed 64-bit integer"),
        ({"history": [[1, 2, 3], [4]]}, 'input "history" has rows of 1 to 3 values'),
        (
            {"history": [[1] * 5] * 2},
            'needs a slice of length from 0 to lie within 4. In this request length is 5 (input "history")',
        ),
        ({"a": [[1], [2, 11]]}, 'input "a": id 11 at position 2 is out of range for table "t" (rows: 11)'),
        ({"b": np.array([0, -1])}, 'input "b": id -1 at position 1'),
        ({"a": Ragged([1], lengths=[1, 0], weights=[2])}, 'input "a" takes no weights'),
        (
            {"last": [[0], [3]]},
            'in module "tower", index 3, which comes from input "last", is out of range (size: 3)',
        ),
        (
            {"history": [[1, 2, 10], [4, 5, 6]]},
            'id 11, which comes from input "history", "last", is out of range for table "t"',
        ),
        ({"sparse": KeyedRagged(["a"], [1], lengths=[1, 0])}, 'input "a" is given twice'),
        (
            {"a": GONE, "sparse": KeyedRagged(["a"], [1], lengths=[1, 1])},
            'input "sparse": the lengths add up to 2',
        ),
        (
            {"sparse": KeyedRagged(["c"], [1], lengths=[1, 0])},
            'argument "sparse" has the keys "a", "b", not "c"',
        ),
        ({"sparse": [1, 2]}, 'input "sparse" must be a KeyedRagged'),
        ({"shared": {"history": [[1, 2, 3]]}}, "must be (length,), without the batch axis"),
        ({"shared": {"price": float("nan")}}, 'shared input "price": nan'),
        ({"shared": {"a": [[1], [2, 3]]}}, 'shared input "a" has 2 bags'),
        ({"shared": {name: value[0] for name, value in GOOD.items()}}, "Give at least one input with a row"),
    ],
)
def test_a_bad_request_is_refused_by_name(changes, message):
    with pytest.raises(InvalidRequest, match=re.escape(message)):
        score(**changes)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_fault_in_the_middle_of_a_tile_fails_its_own_request_alone(threads):
    requests = [request(), request(last=[[0], [-1]]), request(price=[7, 8]), request(history=[[10] * 3] * 2)]
    first, bad_index, third, bad_id = MODEL.run([MODEL.prepare(each) for each in requests], threads)
    assert first["next"].tolist() == third["next"].tolist() == score()["next"]
    assert third["price"].tolist() == [7, 0]
    assert "index -1" in str(bad_index)
    assert "id 11" in str(bad_id)


@pytest.mark.parametrize(
    ("reduces", "fault"), [(False, "working memory, and the limit is"), (True, "would work on over")]
)
def test_a_small_request_cannot_ask_for_unbounded_memory_or_work(reduces, fault):
    b = Builder({"x": TensorInfo("float32", (BATCH, "length"))})
    x, batch, length = b.input("x"), symbol(BATCH), symbol("length")
    column = b.reshape(x, (batch, length, 1))
    y = (
        b.reduce("max", b.expand(column, (batch, length, length)), 1)
        if reduces
        else b.apply("mul", column, b.swap_axes(column, 1, 2))
    )
    assert run(b.finish({"y": y}), {"x": [[1, 2]]})["y"].max() in (2, 4)
    with pytest.raises(InvalidRequest, match=fault):
        executor(b.finish({"y": y})).prepare(score_request({"x": np.ones((1, 100_000))}, None))


def test_a_bound_on_the_batch_holds_for_each_request_and_not_for_their_sum():
    b = Builder({"x": TensorInfo("float32", (BATCH,))})
    b.require(3 - symbol(BATCH), "batch to be at most 3")
    graph = b.finish({"y": b.apply("neg", b.input("x"))})
    model = executor(graph)
    assert why_rows_depend(graph) is None
    calls = [model.prepare(score_request({"x": [1, 2, 3]}, None))] * 2
    assert [each["y"].tolist() for each in model.run(calls, 1)] == [[-1, -2, -3]] * 2
    with pytest.raises(InvalidRequest, match="needs batch to be at most 3, but this request has 4 rows"):
        model.prepare(score_request({"x": [1, 2, 3, 4]}, None))


def test_an_empty_history_pools_to_zeros():
    b = Builder({"item": TensorInfo("int64", (BATCH,)), "history": TensorInfo("int64", (BATCH, "length"))})
    pooled = b.reduce("sum", b.make("lookup", b.input("history"), table="t", dim=DIM), 1)
    assert run(b.finish({"y": pooled}), {"item": [1, 2]}, {"history": []})["y"].tolist() == [[[0] * DIM]] * 2
