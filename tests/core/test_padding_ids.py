import numpy as np
import pytest

import ragbag
from ragbag import kernels

T = np.array([[1, 10], [2, 20], [3, 30], [4, 40]], np.float32)
BAGS = [[0, 3]]


def looked_up(feature, **options):
    return ragbag.load({"t.weight": T}, dtype="fp32", **options).lookup({feature: BAGS})[feature]


PATHS = {
    "embedding_bag": lambda padding: kernels.embedding_bag(T, BAGS, padding_id=padding),
    "option": lambda padding: looked_up("t", padding_id=padding),
    "feature": lambda padding: looked_up("f", features={"f": ragbag.Feature("t", padding_id=padding)}),
    "reference": lambda padding: looked_up("t", padding_id=padding, backend="reference"),
}


@pytest.mark.parametrize("path", PATHS)
def test_a_negative_padding_id_counts_from_the_end_with_a_warning(path):
    with pytest.warns(UserWarning, match='counts from the end.*out_of_range="skip"'):
        assert PATHS[path](-1).tolist() == [[1, 10]]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("padding", [4, -5])
def test_a_padding_id_that_is_no_row_is_refused(path, padding):
    with pytest.raises(ragbag.InvalidRequest, match=rf"padding_id {padding} is out of range \(rows: 4\)"):
        PATHS[path](padding)
