import pytest
import torch
from torch import nn

from ragbag import InvalidRequest
from ragbag.torch import quantize

IDS = torch.tensor([0, 1, 3, 3, 0, 2, 9, 0])
STARTS = torch.tensor([0, 3, 3, 4, 7])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same(original, *args, **kwargs):
    actual = quantize(original, dtype="fp32")(*args, **kwargs)
    torch.testing.assert_close(actual, original(*args, **kwargs))


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 0), (2, 3), (2, 3, 4)])
@pytest.mark.parametrize("id_type", [torch.int32, torch.int64])
def test_embedding_keeps_the_shape_of_its_input(shape, id_type):
    assert_same(nn.Embedding(10, 5), torch.randint(10, shape, dtype=id_type))


def test_embedding_returns_its_padding_row_as_stored():
    assert_same(nn.Embedding.from_pretrained(torch.randn(10, 5), padding_idx=0), IDS.reshape(2, 4).T)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding_idx", [None, 0, -1])
@pytest.mark.parametrize("include_last_offset", [False, True])
def test_bags_keep_mode_padding_and_offsets(mode, padding_idx, include_last_offset):
    bag = nn.EmbeddingBag.from_pretrained(
        torch.randn(10, 5), mode=mode, padding_idx=padding_idx, include_last_offset=include_last_offset
    )
    assert_same(bag, IDS, torch.cat([STARTS, torch.tensor([8])]) if include_last_offset else STARTS)
    assert_same(bag, IDS.reshape(2, 4).T)
    assert_same(bag, IDS.int(), torch.tensor([0, 2, 8], dtype=torch.int32))
    assert_same(bag, IDS[:0], torch.tensor([0, 0]))


def test_weights_apply_to_flat_2d_and_nested_input():
    bag, weights = nn.EmbeddingBag(10, 5, mode="sum", padding_idx=3), torch.randn(8)
    assert_same(bag, input=IDS, offsets=STARTS, per_sample_weights=weights)
    assert_same(bag, IDS.reshape(2, 4).T, per_sample_weights=weights.reshape(2, 4).T)
    bounds = torch.tensor([0, 3, 8])
    nested = [torch.nested.nested_tensor_from_jagged(values, bounds) for values in (IDS, weights)]
    assert_same(bag, nested[0], None, nested[1])


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("norm_type", [1.0, 2.0])
def test_max_norm_is_kept(kind, norm_type):
    assert_same(kind(10, 5, max_norm=2.0, norm_type=norm_type), IDS.reshape(2, 4))


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("fp16", 1e-5, 1e-3), ("int8", 1e-3, 0.01), ("int4", 0.02, 0.12)]
)
def test_each_format_has_its_own_error(dtype, low, high):
    bag, ids = nn.EmbeddingBag(100, 32), torch.randint(100, (50, 4))
    assert low < (quantize(bag, dtype=dtype)(ids) - bag(ids)).norm() / bag(ids).norm() < high


@pytest.mark.parametrize("float_type", [torch.float16, torch.bfloat16, torch.float64])
def test_results_have_the_float_type_of_the_module(float_type):
    assert_same(nn.Embedding(10, 5, dtype=float_type), IDS)
    assert quantize(nn.Embedding(10, 5)).to(float_type)(IDS).dtype == float_type


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((IDS,), "1-D input with offsets"),
        ((IDS.reshape(2, 4), STARTS), "2-D input without"),
        ((IDS, torch.tensor([0, 4, 2])), "must not decrease"),
        ((IDS, torch.tensor([1, 4])), "start with 0"),
        ((IDS + 1, STARTS), "id 10 at position 6 is out of range"),
        ((IDS.float(), STARTS), "must be integers"),
        ((IDS, STARTS, torch.ones(7)), "per_sample_weights has shape"),
        ((IDS, STARTS, torch.ones(8)), 'needs mode="sum"'),
    ],
)
def test_a_bad_call_is_refused(args, message):
    with pytest.raises(InvalidRequest, match=message):
        quantize(nn.EmbeddingBag(10, 5))(*args)


def test_ids_after_the_last_offset_are_refused():
    with pytest.raises(InvalidRequest, match="left over"):
        quantize(nn.EmbeddingBag(10, 5, include_last_offset=True))(IDS, STARTS)


def test_weight_reads_as_the_decoded_table_and_cannot_be_written():
    table = quantize(nn.Embedding(10, 5))
    rows = table(torch.arange(10))
    assert (table.weight.shape, table.weight.dtype, table.weight.device) == (
        rows.shape,
        rows.dtype,
        rows.device,
    )
    assert table.weight.tolist() == rows.tolist()
    torch.testing.assert_close(rows @ table.weight.T, rows @ rows.T)
    torch.testing.assert_close(nn.functional.linear(rows, table.weight), rows @ rows.T)
    with pytest.raises(InvalidRequest, match="cannot be changed"):
        table.weight.zero_()
