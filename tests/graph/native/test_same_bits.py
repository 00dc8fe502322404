"""A score depends only on the model, the row and reduce_range."""

import itertools

import numpy as np
import pytest
from support.graphs import executor, run

from ragbag import Ragged
from ragbag.core.description import BATCH, TensorInfo
from ragbag.core.requests import score_request
from ragbag.graph.builder import Builder
from ragbag.graph.executor import Executor
from ragbag.graph.layers import dense_layers, recurrent_layers, with_formats
from ragbag.graph.operators import GATES
from ragbag.graph.simplify import simplify
from ragbag.graph.sizes import symbol
from ragbag.kernels import cpu
from ragbag.quant.tables import quantize_table

MODES = {"fp32": ("fp32", True), "reduced": ("int8", True), "full": ("int8", False)}
DIM, STEPS = 20, 3
TABLE = np.random.default_rng(0).normal(size=(50, DIM)).astype(np.float32)
each_mode = pytest.mark.parametrize("mode", MODES)


def weight(builder, rng, name, *shape):
    return builder.constant((rng.normal(size=shape) / np.sqrt(shape[-1])).astype(np.float32), name)


def linear(builder, rng, name, x, outputs):
    matrix = builder.swap_axes(weight(builder, rng, f"{name}.weight", outputs, x.shape[-1]), 0, 1)
    return builder.apply(
        "add", builder.make("matmul", x, builder.with_rank(matrix, x.rank)), weight(builder, rng, "", outputs)
    )


def ranker(dtype):
    """Bags, attention, both recurrent cells, and layers over unlike sources."""
    rng, batch = np.random.default_rng(1), symbol(BATCH)
    b = Builder(
        {
            "dense": TensorInfo("float32", (BATCH, 5)),
            "history": TensorInfo("int64", (BATCH, STEPS)),
            "tags": TensorInfo("int64", (BATCH,), ragged=True, weighted=True),
        }
    )
    parts = (b.input("tags", part) for part in ("ids", "lengths", "weights"))
    tags = b.make("ragged_bag", *parts, table="t", dim=DIM, pooling="sum", padding_id=0)
    x = b.make("layer_norm", b.make("lookup", b.input("history"), table="t", dim=DIM), eps=1e-5)
    attention = b.make("softmax", b.make("matmul", linear(b, rng, "query", x, DIM), b.swap_axes(x, 1, 2)))
    x = b.make("matmul", attention, x)
    for cell, gates in GATES.items():
        shapes = {
            "weight_ih": (gates * 9, x.shape[2]),
            "weight_hh": (gates * 9, 9),
            "bias_ih": (gates * 9,),
            "bias_hh": (gates * 9,),
        }
        states = [b.apply("tanh", b.slice(tags, 1, 0, 9))] * (2 if cell == "lstm" else 1)
        arrays = (weight(b, rng, name, *shape) for name, shape in shapes.items())
        x = b.make(
            "recurrent", x, *states, *arrays, cell=cell, layer=cell, weights=tuple(shapes), result="output"
        )
    joined = b.concat([b.input("dense"), tags, b.reshape(x, (batch, STEPS * 9))], 1)
    hidden = b.apply(
        "erf", linear(b, rng, "second", b.apply("relu", linear(b, rng, "first", joined, 70)), 41)
    )
    graph = simplify(
        b.finish({"score": b.apply("sigmoid", linear(b, rng, "last", hidden, 1)), "hidden": hidden})
    )
    return with_formats(
        graph, dict.fromkeys(dense_layers(graph), dtype), dict.fromkeys(recurrent_layers(graph), dtype)
    )


def runner(mode):
    dtype, reduce_range = MODES[mode]
    return Executor(ranker(dtype), {"t": quantize_table(TABLE, "int8", name="t")}, reduce_range=reduce_range)


def rows(start, stop):
    rngs = [np.random.default_rng(row) for row in range(start, stop)]
    bags = [rng.integers(0, 50, rng.integers(4)) for rng in rngs]
    ids = np.concatenate(bags)
    inputs = {
        "dense": [rng.normal(size=5) for rng in rngs],
        "history": [rng.integers(0, 50, STEPS) for rng in rngs],
        "tags": Ragged(ids, lengths=list(map(len, bags)), weights=1 + ids / 7),
    }
    return score_request(inputs, None)


@each_mode
def test_every_isa_gives_the_same_bits(mode):
    results = []
    for isa in cpu.supported_isas():
        with cpu.use_isa(isa):
            results.append(runner(mode).execute(rows(0, 23), 1))
        assert all(results[-1][name].tobytes() == results[0][name].tobytes() for name in results[0]), isa


@each_mode
@pytest.mark.parametrize("threads", [1, 3])
def test_threads_tiles_and_neighbours_change_no_bit(mode, threads):
    model, borders = runner(mode), [0, 1, 8, 290, 291, 330]
    whole = model.execute(rows(0, 330), threads)["hidden"]
    calls = [model.prepare(rows(*span)) for span in itertools.pairwise(borders)]
    assert calls[0].plan.tile_rows < 330
    assert np.concatenate([each["hidden"] for each in model.run(calls, threads)]).tobytes() == whole.tobytes()
    for row in (0, 5, 329):
        assert model.execute(rows(row, row + 1), 1)["hidden"].tobytes() == whole[row].tobytes()


def test_each_mode_has_its_own_small_error():
    exact, reduced, full = (runner(mode).execute(rows(0, 64), 1)["hidden"] for mode in MODES)
    assert (
        1e-4
        < np.linalg.norm(full - exact) / np.linalg.norm(exact)
        < np.linalg.norm(reduced - exact) / np.linalg.norm(exact)
        < 0.03
    )


def layer(inputs, outputs, dtype, before="tanh"):
    b = Builder({"x": TensorInfo("float32", (BATCH, inputs))})
    graph = simplify(
        b.finish({"y": linear(b, np.random.default_rng(0), "only", b.apply(before, b.input("x")), outputs)})
    )
    return with_formats(graph, {"only": dtype})


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
@pytest.mark.parametrize("outputs", [8, 9, 16, 23, 32, 33, 57, 64, 81, 130])
def test_a_layer_is_right_below_at_and_above_each_tile(isa, dtype, outputs):
    graph = layer(131, outputs, dtype)
    (product,) = (node for node in graph.nodes if node.op == "linear")
    matrix = product.inputs[1].value * (product.inputs[2].value[:, None] if dtype == "int8" else 1)
    model, x = executor(graph), np.random.default_rng(1).normal(size=(15, 131)).astype(np.float32)
    wanted = np.tanh(x) @ matrix.T + graph.outputs["y"].inputs[1].value
    for count in (1, 2, 3, 5, 7, 15):
        got = model.execute(score_request({"x": x[:count]}, None), 1)["y"]
        np.testing.assert_allclose(got, wanted[:count], atol=0.03 if dtype == "int8" else 1e-5)


@pytest.mark.parametrize(("inputs", "outputs"), [(128, 128), (141, 150)])
def test_rows_on_either_side_of_overflowing_a_short_sum_give_the_scalar_kernels_bits(inputs, outputs):
    rng = np.random.default_rng(0)
    matrix = np.float32(rng.choice([-1, -0.993, 0.993, 1], (outputs, inputs)))
    matrix[:, np.arange(inputs) % -(-inputs // 4) < 4] = 0  # the first group
    b = Builder({"x": TensorInfo("float32", (BATCH, inputs))})
    graph = with_formats(
        simplify(b.finish({"y": b.make("matmul", b.input("x"), b.constant(matrix.T, "w"))})), {"w": "int8"}
    )
    # Each row lies along one output's weights, so its sums are as large as its norms allow. Two values set
    # its scale, and its other codes cross 32, at which eight products with 127 overflow.
    x = matrix[np.arange(500) % outputs] * rng.uniform(20, 42, (500, 1)).astype(np.float32)
    x[:, :2] = 126, -126
    results = []
    for isa in cpu.supported_isas():
        with cpu.use_isa(isa):
            results.append(run(graph, {"x": x})["y"])
        assert results[-1].tobytes() == results[0].tobytes(), isa
    assert np.linalg.norm(results[0] - x @ matrix.T) < 0.02 * np.linalg.norm(results[0])


def test_threads_that_share_a_large_layers_columns_change_no_bit():
    graph, x = layer(1100, 700, "fp32"), {"x": np.random.default_rng(1).normal(size=(3, 1100))}
    assert run(graph, x, threads=2)["y"].tobytes() == run(graph, x)["y"].tobytes()


@pytest.mark.parametrize("position", [0, 64, 130])
def test_a_value_that_is_not_finite_spoils_its_own_row_of_an_int8_layer_visibly(isa, position):
    x = np.ones((3, 131), np.float32)
    x[0, position], x[2, position] = 0, -1
    y = run(layer(131, 20, "int8", before="log"), {"x": x})["y"]
    assert np.isnan(y[[0, 2]]).all()
    assert np.isfinite(y[1]).all()
