"""gather and the grouped operators on tensors, against torch."""

import numpy as np
import pytest

from ragbag import InvalidRequest
from ragbag.kernels import gather, group_index_add, group_index_select

torch = pytest.importorskip("torch")

ADDABLE = ["uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64", "complex64"]


class Subclass(torch.Tensor):
    """Takes the route through numpy, as every tensor does on a torch without the DLPack exchange."""


@pytest.fixture(params=[torch.Tensor, Subclass])
def wrap(request):
    torch.manual_seed(0)
    return lambda tensor: tensor.as_subclass(request.param)


def values(dtype, *shape):
    return (torch.rand(shape) * 100).to(getattr(torch, dtype))


def assert_same(result, wanted):
    assert type(result) is torch.Tensor
    torch.testing.assert_close(result, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("algorithm", ["auto", "sparse", "dense", "rows"])
@pytest.mark.parametrize("dtype", [*ADDABLE, "bool", "complex128"])
def test_gather_matches_torch(wrap, algorithm, dtype):
    x = values(dtype, 4, 9, 30)[1:, :, 3:]
    expanded = torch.randint(9, (2, 12, 1)).expand(-1, -1, 20)
    cases = [(1, expanded), (-2, expanded.contiguous()), (2, torch.randint(27, (3, 8, 40)))]
    if algorithm != "rows":
        cases.append((0, torch.randint(3, (27, 9, 5)).permute(2, 1, 0)))
    for dim, index in cases:
        assert_same(gather(wrap(x), dim, index, algorithm=algorithm), torch.gather(x, dim, index))


@pytest.mark.parametrize(
    ("shape", "index_shape"),
    [((), ()), ((), (3,)), ((3,), ()), ((2, 3), (0, 3)), ((0, 3), (0, 3)), ((2, 3), (0,))],
)
def test_gather_on_scalars_and_empty_tensors(wrap, shape, index_shape):
    x, index = torch.rand(shape), torch.zeros(index_shape, dtype=torch.int64)
    assert_same(gather(wrap(x), 0, index), torch.gather(x, 0, index))


@pytest.mark.parametrize("dtype", ADDABLE)
def test_grouped_operators_match_torch(isa, wrap, dtype):
    arrays = [values(dtype, 7, *row) for row in [(1,), (3,), (8,), (2, 10), (70,)]]
    indices = [torch.randint(7, (20,)) for _ in arrays]
    wrapped = [wrap(array) for array in arrays]
    updates = group_index_select(wrapped, indices)
    sums = group_index_add(wrapped, indices, updates)
    for array, index, update, total in zip(arrays, indices, updates, sums, strict=True):
        assert_same(update, torch.index_select(array, 0, index))
        # torch sums 16-bit floats in float32 for some shapes only.
        wide = torch.float32 if dtype.endswith("float16") else array.dtype
        assert_same(total, torch.index_add(array.to(wide), 0, index, update.to(wide)).to(array.dtype))


@pytest.mark.parametrize("shape", [(0, 3), (4, 3), (4, 0)])
def test_grouped_operators_on_empty_tensors(wrap, shape):
    array, nothing = torch.rand(shape), torch.zeros(0, dtype=torch.int64)
    assert_same(group_index_select([wrap(array)], [nothing])[0], array[:0])
    assert_same(group_index_add([wrap(array)], [nothing], [array[:0]])[0], array)
    with pytest.raises(InvalidRequest, match="out of range"):
        group_index_select([wrap(array)], [torch.tensor([len(array)])])


def test_each_result_follows_its_own_array(wrap):
    array, tensor = np.arange(3.0), torch.arange(3.0)
    results = group_index_select([array, wrap(tensor)], [torch.tensor([2]), np.array([1])])
    assert [type(result) for result in results] == [np.ndarray, torch.Tensor]
    assert [result.tolist() for result in results] == [[2], [1]]
    assert type(gather(array, 0, torch.tensor([1]))) is np.ndarray


def test_float8_is_moved_but_not_added(wrap):
    x = wrap(torch.tensor([1.0, 2, 3]).to(torch.float8_e4m3fn))
    assert gather(x, 0, torch.tensor([2, 0])).float().tolist() == [3, 1]
    with pytest.raises(InvalidRequest, match="float8_e4m3fn, which cannot be added to"):
        group_index_add([x], [torch.tensor([0])], [x[:1]])


def test_lazy_views_give_their_values():
    x, index = torch.tensor([1 + 2j, 3 + 4j]).conj(), torch.tensor([1])
    assert gather(x, 0, index).tolist() == [3 - 4j]
    assert gather(x.imag, 0, index).tolist() == [-4]


def test_a_parameter_gives_a_plain_tensor_that_outlives_it():
    weight = torch.nn.Parameter(torch.arange(6.0).reshape(3, 2))
    (rows,) = group_index_select([weight], [torch.tensor([2])])
    del weight
    assert not rows.requires_grad
    assert rows.add_(1).tolist() == [[5, 6]]


@pytest.mark.parametrize(
    "make", [lambda: torch.zeros(3, device="meta"), lambda: torch.ones(3).to_sparse()], ids=["meta", "sparse"]
)
def test_a_tensor_without_plain_memory_is_refused(make):
    with pytest.raises(InvalidRequest, match="x: cannot be read as an array"):
        gather(make(), 0, torch.tensor([0]))
