import pytest

from ragbag.core.description import BATCH, TensorInfo
from ragbag.graph.builder import Builder
from ragbag.graph.rows import why_rows_depend
from ragbag.graph.sizes import symbol

ROWS, LENGTH = symbol(BATCH), symbol("length")


def reason(make, shape=(BATCH, "length", 4)):
    builder = Builder({"x": TensorInfo("float32", shape)})
    x = builder.input("x")
    builder.module = "block"
    return why_rows_depend(builder.finish({"y": make(builder, x)}))


def steps_first(b, x, back=(LENGTH, ROWS, 4)):
    return b.reshape(b.make("softmax", b.reshape(b.swap_axes(x, 0, 1), (LENGTH * ROWS, 4))), back)


@pytest.mark.parametrize(
    "make",
    [
        lambda b, x: b.reshape(b.make("softmax", b.reshape(x, (ROWS * LENGTH, 4))), (ROWS, LENGTH * 4)),
        lambda b, x: b.swap_axes(steps_first(b, x), 0, 1),
        lambda b, x: b.apply("div", b.reduce("sum", x, 1), LENGTH),
        lambda b, x: b.concat([x, b.full((ROWS, 1, 4), 0.0, "float32")], 1),
        lambda b, x: b.make("matmul", x, b.swap_axes(x, 1, 2)),
    ],
)
def test_rows_stay_independent_through_merged_and_moved_axes(make):
    assert reason(make) is None


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda b, x: b.apply("sub", x, b.reduce("max", x, 0)), 'module "block" reduces the batch axis'),
        (lambda b, x: b.apply("div", x, ROWS), "uses the size of the batch as a value"),
        (lambda b, x: b.make("iota", length=ROWS), "uses the size of the batch as a value"),
        (lambda b, x: b.slice(x, 0, ROWS - 1, ROWS, -1), "batch"),
        (lambda b, x: b.concat([x, x], 0), "concatenates along the batch axis"),
        (lambda b, x: b.make("scan", x, function="sum", axis=0), "accumulates along the batch axis"),
        (
            lambda b, x: b.make("matmul", b.swap_axes(x, 0, 1), b.permute(x, [1, 2, 0])),
            "combines each row with other rows",
        ),
        (
            lambda b, x: b.make("matmul", b.permute(x, [1, 2, 0]), b.swap_axes(x, 0, 1)),
            "contracts the batch axis",
        ),
        (lambda b, x: b.make("gather", x, b.cast(x, "int64"), axis=0, wrap=False), "picks among the rows"),
        # The shapes fit, but the rows are shuffled.
        (lambda b, x: steps_first(b, x, back=(ROWS, LENGTH, 4)), "regroups the rows"),
        (lambda b, x: b.swap_axes(x, 0, 1), 'output "y" does not have one row for each row'),
    ],
)
def test_a_graph_that_mixes_rows_says_where(make, why):
    assert why in reason(make)


def test_a_frozen_batch_is_named():
    assert reason(lambda b, x: x, shape=(8, 4)) == 'input "x" has a first axis that is frozen at 8'
