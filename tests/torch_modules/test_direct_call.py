"""The one native call that a usual lookup takes, and what it must leave to the checked path."""

import numpy as np
import pytest
import torch
from torch import nn

import ragbag
from ragbag import InvalidRequest
from ragbag.torch import quantize

IDS = torch.randint(50, (6, 5, 4), generator=torch.Generator().manual_seed(0))
DTYPES = ["fp32", "fp16", "int8", "int4"]
needs_exchange = pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="this torch has no C exchange interface"
)


class Subclass(torch.Tensor):
    pass


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def direct(original, **options):
    """A drop-in that cannot take the checked path."""
    module = quantize(original, **options)
    module._checked = None
    return module


def same_bits(tensor, array):
    return tensor.is_contiguous() and tensor.numpy().tobytes() == np.asarray(array).tobytes()


def layouts(ids):
    return [ids, ids.int(), ids.permute(2, 0, 1), ids[:, 1, 2], ids.int()[::2, 0], ids[:1].expand(3, 5, 4)]


@needs_exchange
@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_have_the_bits_of_lookup_in_any_layout(dtype, isa):
    table = nn.Embedding(50, 19)
    ours, model = direct(table, dtype=dtype), ragbag.load({"t": table.weight}, dtype=dtype, pooling="none")
    for ids in (*layouts(IDS), IDS[0, 0, 0], IDS[:, :0]):
        assert ours(ids).shape == (*ids.shape, 19)
        assert same_bits(ours(ids), model.lookup({"t": ids.reshape(1, -1)})["t"])


@needs_exchange
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("last", [False, True])
def test_bags_have_the_bits_of_the_checked_path(dtype, mode, last):
    bag = nn.EmbeddingBag(50, 19, mode=mode, padding_idx=int(IDS[0, 0, 0]), include_last_offset=last)
    ours, checked = direct(bag, dtype=dtype), quantize(bag, dtype=dtype)._checked
    offsets = torch.tensor([[0, 9], [2, 9], [2, 9], [6, 9]])[:, 0]
    for ids, starts in [(IDS[0], None), (IDS[0].T.int(), None), (IDS[:, 0, 0], offsets)]:
        for weights in [None, torch.randn(*ids.shape, 2)[..., 0]] if mode == "sum" else [None]:
            assert same_bits(ours(ids, starts, weights), checked(ids, starts, weights))


@needs_exchange
def test_threads_change_no_bit():
    table, ids = nn.Embedding(50, 64), torch.randint(50, (40_000,))
    assert same_bits(direct(table, threads=3)(ids), direct(table, threads=1)(ids))


@pytest.mark.parametrize(
    "disguise",
    [
        lambda ids: ids.to(torch.uint8),
        lambda ids: ids.to(torch.int16),
        lambda ids: ids.to(torch.uint64),
        lambda ids: ids.as_subclass(Subclass),
    ],
)
def test_unusual_ids_are_converted(disguise):
    ours = quantize(nn.Embedding(50, 4))
    assert same_bits(ours(disguise(IDS)), ours(IDS))


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (torch.tensor([[1, 50], [2, 3]]).T, "id 50 at position 2 is out of range"),
        (torch.tensor([-1], dtype=torch.int32), "id -1 at position 0 is out of range"),
        (torch.tensor([2**32]), "out of range"),
        (IDS.double(), "must be integers, not float64"),
        (IDS > 0, "must be integers, not bool"),
        (IDS.to("meta"), "cannot be read as an array"),
        (IDS.to_sparse(), "cannot be read as an array"),
        (torch._neg_view(-IDS), "cannot be read as an array"),
        (torch._efficientzerotensor(3, dtype=torch.int64), "cannot be read as an array"),
    ],
)
def test_ids_that_cannot_be_used_are_refused(ids, message):
    with pytest.raises(InvalidRequest, match=message):
        quantize(nn.Embedding(50, 4))(ids)


@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize(
    ("make", "argument"),
    [(lambda: nn.Embedding(50, 4), IDS), (lambda: nn.GRU(4, 4, batch_first=True), IDS.float())],
    ids=["table", "gru"],
)
def test_a_tensor_without_memory_is_refused(make, argument, start):
    ours, freed = quantize(make()), argument.clone()[start:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(InvalidRequest, match="holds no values"):
        ours(freed)
    with pytest.raises(InvalidRequest, match="holds no values"):
        torch.func.functionalize(lambda tensor: ours(tensor[start:]))(argument)


def test_weights_that_are_not_finite_or_not_float32_take_the_checked_path():
    ours, weights = quantize(nn.EmbeddingBag(50, 4, mode="sum")), torch.randn(5, 4)
    assert same_bits(ours(IDS[0], None, weights.double()), ours(IDS[0], None, weights))
    assert same_bits(ours(IDS[0], None, IDS[1].int()), ours(IDS[0], None, IDS[1].float()))
    with pytest.raises(InvalidRequest, match="finite"):
        ours(IDS[0], None, weights / 0)
    with pytest.raises(InvalidRequest, match="no gradient passes"):
        ours(IDS[0], None, weights.requires_grad_()).sum().backward()


@needs_exchange
def test_ids_expanded_past_any_memory_are_refused():
    with pytest.raises(MemoryError):
        quantize(nn.Embedding(50, 4))(torch.tensor(0).expand(2**31, 2**31))


@pytest.mark.parametrize("ids", [IDS, IDS.short()], ids=["direct", "checked"])
def test_each_call_reads_the_buffer_that_the_module_has_now(ids):
    ours, other = quantize(nn.Embedding(50, 8)), quantize(nn.Embedding(50, 8))
    first = ours(ids)
    assert same_bits(torch.func.functional_call(ours, other.state_dict(), ids), other(ids))
    assert same_bits(ours(ids), first)
    ours.rows_int8.share_memory_().copy_(other.rows_int8)
    assert same_bits(ours(ids), other(ids))
    ours.rows_int8 = other.rows_int8.T.contiguous().T
    assert same_bits(ours(ids), other(ids))


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows[:10].clone(),
        lambda rows: rows[:, :9],
        torch.Tensor.float,
        lambda rows: rows.to("meta"),
    ],
)
def test_a_buffer_that_is_not_the_table_is_never_read(change):
    ours = quantize(nn.Embedding(50, 8))
    ours(IDS)
    ours.rows_int8 = change(ours.rows_int8)
    with pytest.raises((InvalidRequest, ValueError), match=r"out of range|not the storage|moved to meta"):
        ours(IDS)


def test_a_result_is_its_callers_own():
    ours, ids = quantize(nn.Embedding(50, 64)), torch.randint(50, (1000,))
    kept = ours(ids)
    wanted = kept.clone()
    ours(ids).zero_()
    del ours
    assert same_bits(kept, wanted)


def test_a_change_of_mode_takes_effect():
    bag = nn.EmbeddingBag(50, 4, mode="sum")
    ours = quantize(bag, dtype="fp32")
    ours(IDS[0])
    ours.mode = bag.mode = "max"
    torch.testing.assert_close(ours(IDS[0]), bag(IDS[0]))
