"""What the passes save, and that they save it without changing an answer."""

import numpy as np
import pytest
from support.graphs import DIM, TABLE, executor, run

from ragbag import InvalidRequest
from ragbag.core.description import BATCH, DenseInfo, TensorInfo
from ragbag.core.requests import score_request
from ragbag.graph.builder import Builder
from ragbag.graph.layers import dense_layers, with_formats
from ragbag.graph.simplify import simplify
from ragbag.graph.sizes import product, symbol
from ragbag.graph.views import Stage

RNG = np.random.default_rng(0)
ROWS, LENGTH = symbol(BATCH), symbol("length")


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def linear(builder, x, matrix, name="layer"):
    return builder.make("matmul", x, builder.with_rank(builder.constant(matrix.T, f"{name}.weight"), x.rank))


def steps(graph, inputs, shared=None):
    return executor(graph).prepare(score_request(inputs, shared)).plan.steps


def multiplies_a_row(graph, inputs, shared=None):
    layers = [s.nodes[0] for s in steps(graph, inputs, shared) if s.kind == "linear" and s.stage == Stage.ROW]
    return sum(product(node.shape) * node.inputs[1].shape[1] for node in layers)


def test_a_layer_its_batch_norm_and_its_relu_are_one_step():
    b, matrix, (bias, mean, variance) = (
        Builder({"x": TensorInfo("float32", (BATCH, 6))}),
        normal(4, 6),
        normal(3, 4),
    )
    scale = b.apply("div", 1.0, b.apply("sqrt", b.apply("exp", b.constant(variance))))
    y = b.apply("mul", b.apply("add", linear(b, b.input("x"), matrix), b.constant(bias)), scale)
    graph, x = simplify(b.finish({"y": b.apply("relu", b.apply("add", y, b.constant(mean)))})), normal(5, 6)
    assert [step.kind for step in steps(graph, {"x": x})] == ["input", "linear", "output"]
    wanted = np.maximum((x @ matrix.T + bias) / np.exp(variance / 2) + mean, 0)
    np.testing.assert_allclose(run(graph, {"x": x})["y"], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "mean", "functions"),
    [
        ("sigmoid", 3, ["mul_add", "sigmoid"]),
        ("sigmoid", 7e6, ["sub", "div", "sigmoid"]),
        ("floor", 3, ["sub", "div", "floor"]),
    ],
)
def test_a_division_by_a_constant_is_a_product_only_where_the_last_bit_cannot_matter(
    function, mean, functions
):
    b = Builder({"x": TensorInfo("float32", (BATCH,))})
    graph = simplify(
        b.finish({"y": b.apply(function, b.apply("div", b.apply("sub", b.input("x"), mean), 41))})
    )
    inputs = {"x": mean + np.arange(0, 410, 41)}
    assert [name.split(":")[0] for name in steps(graph, inputs)[1].objects] == functions
    wanted = np.arange(10) if function == "floor" else 1 / (1 + np.exp(-np.arange(10)))
    np.testing.assert_allclose(run(graph, inputs)["y"], wanted, rtol=3e-7)


@pytest.mark.parametrize("inner", ["add", "sub", "mul"])
@pytest.mark.parametrize("side", [0, 1])
def test_a_function_that_shares_a_pass_with_a_product_keeps_its_bits(inner, side):
    b = Builder({name: TensorInfo("float32", (BATCH, 37)) for name in "xyz"})
    factors = [b.apply(inner, b.input("x"), b.input("y")), b.input("z")][:: 1 - 2 * side]
    graph, inputs = (
        b.finish({"out": b.apply("mul", *factors)}),
        dict(zip("xyz", normal(3, 5, 37), strict=True)),
    )
    assert steps(graph, inputs)[-2].objects == (f"{inner}_mul:float32",)
    function = {"add": np.add, "sub": np.subtract, "mul": np.multiply}[inner]
    np.testing.assert_array_equal(run(graph, inputs)["out"], function(inputs["x"], inputs["y"]) * inputs["z"])


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("int8", 0.02)])
@pytest.mark.parametrize(("depth", "outputs"), [(20, 7), (128, 130), (600, 70)])
def test_a_product_adds_two_broadcast_terms_itself(dtype, tolerance, depth, outputs):
    shapes = {"x": (130, depth), "row": (1, outputs), "step": (130, outputs)}
    b, matrix = (
        Builder({name: TensorInfo("float32", (BATCH, *shape)) for name, shape in shapes.items()}),
        normal(outputs, depth),
    )
    y = b.apply("add", b.apply("add", b.input("row"), b.input("step")), linear(b, b.input("x"), matrix))
    graph = with_formats(simplify(b.finish({"y": y})), {"layer": dtype})
    inputs, shared = (
        {name: normal(2, *shapes[name]) for name in ("x", "row")},
        {"step": normal(*shapes["step"])},
    )
    assert "map" not in [step.kind for step in steps(graph, inputs, shared)]
    wanted = inputs["row"] + shared["step"] + inputs["x"] @ matrix.T
    assert np.linalg.norm(run(graph, inputs, shared)["y"] - wanted) < tolerance * np.linalg.norm(wanted)


def test_all_lookups_are_one_step_that_writes_straight_into_their_concatenation():
    b = Builder({name: TensorInfo("int64", (BATCH,)) for name in "abc"})
    rows = [b.reshape(b.make("lookup", b.input(name), table="t", dim=DIM), (ROWS, 1, DIM)) for name in "abc"]
    graph = b.finish({"y": b.apply("tanh", b.apply("mul", b.concat(rows, 1), 0.5))})
    inputs = {"a": [1, 2], "b": [3, 4], "c": [5, 6]}
    assert [step.kind for step in steps(graph, inputs)] == ["input"] * 3 + ["lookups", "map", "output"]
    np.testing.assert_allclose(run(graph, inputs)["y"], np.tanh(TABLE[[[1, 3, 5], [2, 4, 6]]] / 2), atol=1e-6)


WIDE = {"t": normal(11, 32)}


def attention(dtype):
    """DIN's first layer."""
    b = Builder({"item": TensorInfo("int64", (BATCH,)), "history": TensorInfo("int64", (BATCH, "length"))})
    item, keys = (b.make("lookup", b.input(name), table="t", dim=32) for name in ("item", "history"))
    queries = b.expand(b.reshape(item, (ROWS, 1, 32)), keys.shape)
    joined = b.concat([queries, keys, b.apply("sub", queries, keys), b.apply("mul", queries, keys)], 2)
    y = linear(
        b,
        b.reshape(joined, (ROWS * LENGTH, 128)),
        np.random.default_rng(1).normal(size=(10, 128)).astype(np.float32),
    )
    return with_formats(simplify(b.finish({"y": b.reshape(y, (ROWS, LENGTH, 10))})), {"layer": dtype})


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-6), ("int8", 0.02)])
def test_a_product_does_what_is_shared_or_repeated_once(dtype, tolerance):
    model = executor(attention(dtype), tables=WIDE)
    requests = [
        score_request({"item": [1, 2]}, {"history": [3, 4, 5]}),
        score_request({"item": [1, 2], "history": [[3, 4, 5]] * 2}, None),
    ]
    shared, repeated = (model.execute(request, 1)["y"] for request in requests)
    assert np.linalg.norm(shared - repeated) < tolerance * np.linalg.norm(repeated)
    counts = []
    for request in requests:
        layers = [
            s.nodes[0]
            for s in model.prepare(request).plan.steps
            if s.kind == "linear" and s.stage == Stage.ROW
        ]
        counts.append(sum(product(node.shape) * node.inputs[1].shape[1] for node in layers))
    assert counts == [320 * LENGTH + 640, 960 * LENGTH + 320]


@pytest.mark.parametrize("selection", ["slice", "gather"])
def test_only_the_step_that_is_read_is_computed(selection):
    b = Builder(
        {"x": TensorInfo("float32", (BATCH, "length", 6)), "last": TensorInfo("int64", (BATCH, 1, 1))}
    )
    x, first, second = b.input("x"), normal(6, 6), normal(6, 6)
    weights = b.make("softmax", b.make("matmul", linear(b, x, first), b.swap_axes(x, 1, 2)))
    every = b.make(
        "layer_norm", b.apply("add", x, linear(b, b.make("matmul", weights, x), second, "out")), eps=0.1
    )
    index = b.expand(b.input("last"), (ROWS, 1, 6))
    one = (
        b.slice(every, 1, LENGTH - 1, 1)
        if selection == "slice"
        else b.make("gather", every, index, axis=1, wrap=True)
    )
    graph, inputs = simplify(b.finish({"y": one})), {"x": normal(2, 4, 6), "last": [[[3]], [[-1]]]}
    assert multiplies_a_row(graph, inputs) == 72
    np.testing.assert_allclose(
        run(graph, inputs)["y"], run(b.finish({"y": every}), inputs)["y"][:, 3:], atol=1e-5
    )
    if selection == "gather":
        with pytest.raises(InvalidRequest, match='index 4, which comes from input "last", is out of range'):
            run(graph, inputs | {"last": [[[0]], [[4]]]})


def test_an_unnormalised_count_does_not_set_the_scale_of_the_embeddings_beside_it():
    b = Builder({"item": TensorInfo("int64", (BATCH,)), "dense": TensorInfo("float32", (BATCH, 2))})
    matrix = normal(12, 34) * np.float32([*[1] * 33, 1e-4])
    joined = b.concat([b.make("lookup", b.input("item"), table="t", dim=32), b.input("dense")], 1)
    exact = simplify(b.finish({"y": linear(b, joined, matrix)}))
    quantized, inputs = (
        with_formats(exact, {"layer": "int8"}),
        {"item": [1, 2], "dense": [[0.5, 30_000], [1, 2]]},
    )
    assert dense_layers(quantized) == {"layer": DenseInfo(34, 12, "int8", 12 * (32 + 4 + 2 * 4))}
    wanted, got, back = (
        run(g, inputs, tables=WIDE)["y"]
        for g in (exact, quantized, with_formats(quantized, {"layer": "fp32"}))
    )
    assert (
        1e-4
        < np.linalg.norm(back - wanted) / np.linalg.norm(wanted)
        < np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
        < 0.015
    )


def test_layers_that_int8_would_not_help_stay_fp32_and_parts_of_one_weight_get_names_of_their_own():
    b = Builder({"x": TensorInfo("float32", (BATCH, 20))})
    both = b.constant(normal(20, 40), "both.weight")
    hidden = b.apply("tanh", b.make("matmul", b.input("x"), b.slice(both, 1, 0, 20)))
    hidden = b.apply("tanh", b.make("matmul", hidden, b.slice(both, 1, 20, 20)))
    graph = simplify(b.finish({"y": linear(b, hidden, normal(1, 20), "last")}))
    layers = dense_layers(with_formats(graph, dict.fromkeys(dense_layers(graph), "int8")))
    assert {name: info.dtype for name, info in layers.items()} == {
        "both": "fp32",
        "both#2": "int8",
        "last": "fp32",
    }
