import json
import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragbag.core.description import TensorInfo
from ragbag.graph import sizes
from ragbag.graph.builder import Builder
from ragbag.graph.errors import InvalidGraph

A, B = sizes.symbol("a"), sizes.symbol("b")
# Each on sizes, and on plain numbers.
FUNCTIONS = [
    (operator.add,) * 2,
    (operator.sub,) * 2,
    (operator.mul,) * 2,
    (sizes.minimum, min),
    (sizes.maximum, max),
]
FUNCTIONS += [(lambda x, _: x // 3,) * 2, (lambda x, _: x % 2,) * 2]
formulas = st.recursive(
    st.sampled_from(["a", "b"]) | st.integers(-6, 6),
    lambda inner: st.tuples(st.sampled_from(FUNCTIONS), inner, inner),
    max_leaves=7,
)


def worked_out(formula, leaves, side):
    if not isinstance(formula, tuple):
        return leaves.get(formula, formula)
    return formula[0][side](*(worked_out(part, leaves, side) for part in formula[1:]))


@given(formulas, st.integers(0, 9), st.integers(0, 9))
def test_a_size_has_the_value_of_the_arithmetic_that_made_it(formula, a, b):
    values = {"a": a, "b": b}
    size, wanted = worked_out(formula, {"a": A, "b": B}, 0), worked_out(formula, values, 1)
    assert sizes.evaluate(size, values) == sizes.substitute(size, values) == wanted
    assert sizes.from_json(json.loads(json.dumps(sizes.to_json(size)))) == size
    assert wanted >= 0 or not sizes.never_negative(size)


def test_equal_polynomials_are_equal_and_divide_exactly():
    assert (A + 1) * (B + 2) - 2 == B + A * B + 2 * A
    assert sizes.exact_quotient(2 * A * B + 2 * A, B + 1) == 2 * A
    assert sizes.exact_quotient(A * B + 1, B) is None
    assert (4 * A + 6) // 4 == A + 1


def test_a_formula_cannot_grow_without_bound():
    def square_often(size):
        for _ in range(40):
            size = size * size

    with pytest.raises(InvalidGraph, match="too long"):
        square_often(A + B)


def test_the_ids_of_hundreds_of_features_are_joined_and_split_again():
    names = [f"sparse_feature_{number}" for number in range(600)]
    builder = Builder(dict.fromkeys(names, TensorInfo("int64", ("batch",), ragged=True)))
    parts = [builder.input(name, "ids") for name in names]
    joined = builder.concat(parts, 0)
    for index in (0, 17, 599):
        start = sizes.total(part.shape[0] for part in parts[:index])
        assert builder.slice(joined, 0, start, parts[index].shape[0]) is parts[index]
    assert sizes.from_json(sizes.to_json(joined.shape[0])) == joined.shape[0]
    with pytest.raises(InvalidGraph, match="too long"):
        sizes.product(joined.shape * 2)
