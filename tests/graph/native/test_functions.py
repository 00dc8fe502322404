"""Our own exp, erf and the like: their accuracy, their special values, and their bits on every ISA."""

import math

import numpy as np
import pytest
from support.graphs import one_node

from ragbag import InvalidRequest
from ragbag.core.description import BATCH, TensorInfo
from ragbag.core.requests import ScoreRequest
from ragbag.graph.builder import Builder
from ragbag.graph.executor import Executor
from ragbag.kernels import cpu

SPECIAL = [
    0.0,
    -0.0,
    1,
    -1,
    0.5,
    2,
    -2,
    3,
    1e-42,
    1e-30,
    88.5,
    88.8,
    -87.5,
    -103,
    3e38,
    -3e38,
    np.inf,
    -np.inf,
    np.nan,
]
_rng = np.random.default_rng(0)
VALUES = np.float32(
    [*SPECIAL, *np.linspace(-12, 12, 1501), *_rng.choice([-1, 1], 1500) * 10 ** _rng.uniform(-9, 9, 1500)]
)

UNARY = {
    **{name: getattr(np, name) for name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos")},
    **{name: getattr(np, name) for name in ("floor", "round", "trunc", "abs")},
    "atan": np.arctan,
    "neg": np.negative,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
}
BINARY = {"pow": np.power, "fmod": np.fmod, "maximum": np.maximum, "minimum": np.minimum, "div": np.divide}
BINARY |= {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}


def on_constants(make, *arrays):
    """Constants may be infinite or NaN, unlike inputs."""
    builder = Builder({"unused": TensorInfo("int64", (BATCH,))})
    graph = builder.finish({"out": make(builder, *map(builder.constant, arrays))})
    results = []
    for isa in cpu.supported_isas():
        with cpu.use_isa(isa):
            results.append(
                Executor(graph, {}, reduce_range=False).execute(
                    ScoreRequest({"unused": np.zeros(1, int)}, {}), 1
                )["out"]
            )
        assert results[-1].tobytes() == results[0].tobytes(), isa
    return results[0]


@pytest.mark.parametrize("name", UNARY)
def test_a_function_of_one_float_is_right_to_a_few_units_in_the_last_place(name):
    values = VALUES[~(np.abs(VALUES) == np.float32(3e38))] if name in ("sin", "cos") else VALUES
    with np.errstate(all="ignore"):
        wanted = UNARY[name](values.astype(np.float64)).astype(np.float32)
    got = on_constants(lambda builder, x: builder.apply(name, x), values)
    np.testing.assert_allclose(
        got, wanted, rtol=1.5e-6 if name in ("exp", "expm1", "sigmoid") else 5e-7, atol=1e-38
    )


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sine_and_cosine_stay_accurate_near_their_zeros(name):
    angles = np.float32(np.arange(1, 50_000, 3) * np.pi / 2)
    got = on_constants(lambda builder, x: builder.apply(name, x), angles)
    np.testing.assert_allclose(got, UNARY[name](angles.astype(np.float64)), rtol=5e-7)


def test_erf_and_tanh_reach_one_so_that_gelu_reaches_zero():
    for name in ("erf", "tanh"):
        assert on_constants(lambda b, x, name=name: b.apply(name, x), np.float32([-1e6, 50])).tolist() == [
            -1,
            1,
        ]


@pytest.mark.parametrize("name", BINARY)
def test_a_function_of_two_floats_agrees_with_numpy_on_every_pair(name):
    values = np.float32([*SPECIAL, 0.3, -2.5, 7.25])
    with np.errstate(all="ignore"):
        wanted = BINARY[name](*np.float64(np.meshgrid(values, values, indexing="ij"))).astype(np.float32)
    got = on_constants(lambda builder, a, b: builder.apply(name, a, b), values[:, None], values[None])
    np.testing.assert_allclose(got, wanted, rtol=2e-7, atol=2e-45)


def test_integers_wrap_truncate_and_never_pass_through_a_float():
    lowest, odd = -(2**63), 2**53 + 1
    a, b = np.array([7, -7, lowest, odd]), np.array([2, 2, -1, 1])
    results = {
        name: one_node(lambda g, x, y, name=name: g.apply(name, x, y), a=a, b=b).tolist()
        for name in ("div", "fmod", "mul", "shift_left", "shift_right")
    }
    assert results["div"] == [3, -3, lowest, odd]
    assert results["fmod"] == [1, -1, 0, 0]
    assert results["mul"] == [14, -14, lowest, odd]
    assert results["shift_left"] == [28, -28, 0, 2 * odd]
    assert results["shift_right"] == [1, -2, -1, odd // 2]
    floats = np.float32([2.9, -2.9, 1e30, np.nan])
    assert on_constants(lambda builder, x: builder.cast(x, "int64"), floats).tolist() == [
        2,
        -2,
        lowest,
        lowest,
    ]
    with pytest.raises(InvalidRequest, match='comes from input "a", "b", is divided by zero'):
        one_node(lambda builder, x, y: builder.apply("div", x, y), a=a, b=b - 2)


@pytest.mark.parametrize("width", [1, 3, 7, 8, 15, 16, 17, 33, 50, 200])
def test_sums_and_norms_have_one_order_at_every_vector_width(width):
    x = np.random.default_rng(width).normal(1, 3, (19, width)).astype(np.float32)
    exact = x.astype(np.float64)
    powers = np.exp(exact - exact.max(1, keepdims=True))
    for make, wanted in (
        (lambda b, x: b.reduce("sum", x, 1), exact.sum(1, keepdims=True)),
        (lambda b, x: b.reduce("sum", x, 0), exact.sum(0, keepdims=True)),
        (lambda b, x: b.make("softmax", x), powers / powers.sum(1, keepdims=True)),
        (
            lambda b, x: b.make("layer_norm", x, eps=0.1),
            (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 0.1),
        ),
        (lambda b, x: b.make("matmul", b.swap_axes(x, 0, 1), x), exact.T @ exact),
    ):
        np.testing.assert_allclose(on_constants(make, x), wanted, rtol=1e-5, atol=1e-5 * np.abs(wanted).max())


def test_masked_and_broken_rows_give_what_torch_gives():
    rows = np.float32([[0, -np.inf, 0], [-np.inf] * 3, [1, np.nan, 2]])
    got = on_constants(lambda builder, x: builder.make("softmax", x), rows)
    np.testing.assert_array_equal(got, [[0.5, 0, 0.5], [np.nan] * 3, [np.nan] * 3])
    assert on_constants(lambda b, x: b.reduce("argmax", x, 1), rows).tolist() == [[0], [0], [1]]
    assert on_constants(lambda b, x: b.make("argsort", x, axis=1, descending=True), rows)[2].tolist() == [
        1,
        2,
        0,
    ]
