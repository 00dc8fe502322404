"""Every form of bags that a caller may send, and every form that is refused."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support.bags import T, model_of

from ragbag import Feature, InvalidRequest, KeyedRagged, NotFound, Ragged
from ragbag.core.description import POOLINGS

BAGS = [[3, 1], [], [2]]
SUMS = [[6, 60], [0, 0], [3, 30]]


@pytest.fixture(scope="module")
def model():
    features = {"clicked": Feature("item", pooling="mean", padding_id=0)}
    return model_of({"item": T, "user": np.hstack([T, -T])}, features=features)


class KeyedJagged:
    """The methods of TorchRec's KeyedJaggedTensor that ragbag calls."""

    def __init__(self, variable_stride=False):
        self.variable_stride_per_key = lambda: variable_stride
        self.keys = lambda: ["user", "item"]
        self.values = lambda: torch.tensor([0, 1, 2, 3, 1, 2])
        self.lengths = lambda: torch.tensor([1, 1, 1, 2, 0, 1], dtype=torch.int32)
        self.weights_or_none = lambda: None


@pytest.mark.parametrize(
    "bags",
    [
        BAGS,
        ((3, 1), (), range(2, 3)),
        [[np.int16(3), torch.tensor(1)], [], [np.uint64(2)]],
        [np.array([3, 1], np.uint8), np.array([]), torch.tensor([2])],
        np.array([[3, 1], [], [2]], dtype=object),
        Ragged([3, 1, 2], lengths=[2, 0, 1]),
        Ragged(torch.tensor([3, 1, 2]), offsets=torch.tensor([0, 2, 2, 3])),
        Ragged(np.array([2, 9, 1, 9, 3])[::-2], lengths=np.array([2, 0, 1], np.uint8)),
        Ragged(np.array([3, 1, 2], ">i4"), offsets=np.array([0, 2, 2, 3], np.uint64)),
        Ragged(np.frombuffer(b"x" + np.array([3, 1, 2]).tobytes(), np.int64, offset=1), lengths=[2, 0, 1]),
        Ragged(np.array([3, 1, 2], np.longlong), lengths=[2, 0, 1]),
        Ragged([3, 1, 2], lengths=[2, 0, 1], weights=torch.ones(3, dtype=torch.bfloat16, requires_grad=True)),
    ],
)
def test_forms_of_bags_agree(model, bags):
    assert model.lookup({"item": bags})["item"].tolist() == SUMS


@pytest.mark.parametrize(
    "ids", [[3, 0], np.array([3, 0], np.int8), torch.tensor([[3], [0]]), range(3, -1, -3)]
)
def test_flat_ids_are_one_id_a_bag(model, ids):
    assert model.lookup({"item": ids})["item"].tolist() == [[4, 40], [1, 10]]


def test_keyed_forms_are_feature_major(model):
    expected = model.lookup({"user": [0, 1, 2], "item": BAGS}).matrix
    assert expected[:, 4:].tolist() == SUMS
    keyed = KeyedRagged(["user", "item"], [0, 1, 2, 3, 1, 2], offsets=[0, 1, 2, 3, 5, 5, 6])
    np.testing.assert_array_equal(model.lookup(keyed).matrix, expected)
    np.testing.assert_array_equal(model.lookup(KeyedJagged()).matrix, expected)
    with pytest.raises(InvalidRequest, match="batch size for each key"):
        model.lookup(KeyedJagged(variable_stride=True))


@pytest.mark.parametrize(
    "bags",
    [[[1.0]], [[1, True]], [["1"]], [1, None], "12", b"1", 3, {1, 2}, [[1], 2], [[[1]]], [[2**63]],
     np.array([1.0]), np.array([True]), torch.tensor([1.0]), np.array([2**64 - 1], np.uint64), np.array(1),
     [[10**5000]],
     np.zeros((1, 1, 1), int), np.ma.array([1, 2], mask=[0, 1]), [np.array([True])], [[torch.tensor(True)]]],
    ids=lambda bags: type(bags).__name__,
)  # fmt: skip
def test_what_is_not_an_id_is_refused(model, bags):
    with pytest.raises(InvalidRequest, match='feature "item"'):
        model.lookup({"item": bags})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"offsets": [0, 2]}, "left over"),
        ({"offsets": [0, 2, 1, 3]}, "offset 1 at position 2"),
        ({"offsets": [1, 3]}, "start with 0"),
        ({"offsets": []}, "start with 0"),
        ({"offsets": [0, 4]}, "past the end"),
        ({"lengths": [3], "offsets": [0, 3]}, "either"),
        ({}, "either"),
        ({"lengths": [3], "weights": [1, 2]}, "one each"),
        ({"lengths": [3], "weights": ["1", "2", "3"]}, "real numbers"),
    ],
)
def test_bad_boundaries_are_refused(arguments, message):
    with pytest.raises(InvalidRequest, match=message):
        Ragged([0, 1, 3], **arguments)
    with pytest.raises(InvalidRequest, match=message):
        KeyedRagged(["item"], [0, 1, 3], **arguments)


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        ({}, {}, "no feature"),
        ([[1]], {}, "mapping"),
        ({1: [1]}, {}, "strings"),
        ({"item": [1], "user": [1, 2]}, {}, '"user" has 2 bags'),
        (KeyedRagged(["item", "item"], [0, 1], lengths=[1, 1]), {}, "twice"),
        ({"item": [1]}, {"pooling": "avg"}, "sum, mean, max, none"),
        ({"item": [1]}, {"pooling": {"user": "sum"}}, "not a feature of this request"),
        ({"item": [1]}, {"out_of_range": "clip"}, "error, skip"),
        ({"item": Ragged([1], lengths=[1], weights=[2])}, {"pooling": "max"}, "no weights"),
        ({"clicked": [7]}, {}, r'table "item" \(feature "clicked"\): id 7'),
    ],
)
def test_bad_requests_name_their_fault(model, features, options, message):
    with pytest.raises(InvalidRequest, match=message):
        model.lookup(features, **options)


def test_an_unknown_feature_suggests_a_near_one_and_stays_text(model):
    with pytest.raises(NotFound, match='Did you mean "item"'):
        model.lookup({"items": [0]})
    with pytest.raises(NotFound) as caught:
        model.lookup({"a\n\x1b[31m" + "x" * 10**6: [0]})
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 400


@pytest.mark.parametrize("pooling", POOLINGS)
def test_an_empty_batch_is_valid(model, pooling):
    out = model.lookup({"item": [], "user": np.array([])}, pooling=pooling)
    assert (out["item"].shape, out["user"].shape) == ((0, 2), (0, 4))


def test_pooling_comes_from_the_request_then_the_feature(model):
    bags = {"item": [[0, 1, 3]], "clicked": [[0, 1, 3]]}
    assert model.lookup(bags).matrix.tolist() == [[7, 70, 3, 30]]
    assert model.lookup(bags, pooling={"item": "max"}).matrix.tolist() == [[4, 40, 3, 30]]
    assert model.lookup(bags, pooling="sum").matrix.tolist() == [[7, 70, 6, 60]]


def test_weights_on_one_feature_leave_max_open_to_another(model):
    bags = {"clicked": Ragged([1, 3], lengths=[2], weights=[2, 1]), "item": [[1, 3]]}
    assert model.lookup(bags, pooling={"item": "max"}).matrix.tolist() == [[4, 40, 4, 40]]


def test_none_gives_a_row_an_id_and_no_matrix(model):
    out = model.lookup({"clicked": [[1, 0], [2]], "item": [0, 1]}, pooling={"clicked": "none"})
    assert out["clicked"].tolist() == [[2, 20], [0, 0], [3, 30]]
    assert out["item"].tolist() == [[1, 10], [2, 20]]
    with pytest.raises(InvalidRequest, match="no matrix"):
        _ = out.matrix


def test_results_own_their_memory_and_inputs_are_untouched(model):
    ids = np.array([0, 9])
    first = model.lookup({"item": ids}, out_of_range="skip")
    assert np.shares_memory(first["item"], first.matrix)
    first.matrix[:] = -1
    assert model.lookup({"item": ids}, out_of_range="skip")["item"].tolist() == [[1, 10], [0, 0]]
    assert (first.matrix == -1).all()
    assert ids.tolist() == [0, 9]


def test_importing_and_loading_need_neither_torch_nor_grpc():
    code = (
        "import sys, numpy, ragbag, ragbag.kernels;"
        "ragbag.load({'t': numpy.ones((2, 2))}).lookup({'t': [1]});"
        "print({'torch', 'grpc'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
