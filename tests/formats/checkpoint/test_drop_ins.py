"""What `ragbag.torch.quantize` made loads again with the same codes."""

import numpy as np
import pytest
import torch
from support.checkpoints import Net, T, rows_of, saved
from torch import nn

import ragbag
from ragbag import CheckpointError
from ragbag.torch import quantize

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "int8", "int4"])
def test_a_quantized_model_loads_as_its_original_would(tmp_path, dtype):
    net = Net()
    net.odd, net.one, net.clipped = nn.Embedding(40, 7), nn.Embedding(9, 1), nn.Embedding(9, 4, max_norm=1.0)
    net.gru, net.cell = nn.GRU(4, 4, num_layers=2, bidirectional=True), nn.GRUCell(4, 3)
    quantized, expected = quantize(net, dtype=dtype), ragbag.load(net, dtype=dtype)
    options = {"pooling": {"history": "mean"}, "padding_id": {"item": 0, "history": 2}}
    for source in (
        quantized,
        saved(quantized, tmp_path / "whole.pt"),
        saved(quantized.state_dict(), tmp_path / "state.pt"),
    ):
        model = ragbag.load(source, **options)
        assert (model.tables, model.rnns) == (expected.tables, expected.rnns)
        for name, table in model.tables.items():
            stored = quantized.state_dict()[f"{name}.rows_{dtype}"]
            np.testing.assert_array_equal(model._parts.tables[name].data, stored)
            assert table.dtype == dtype
        for name, rnn in expected._parts.rnns.items():
            np.testing.assert_equal(model._parts.rnns[name].arrays, rnn.arrays)


@pytest.mark.parametrize(
    "table", [T, T[:, ::-1].copy(), np.c_[T, T[:, :1] * 5]], ids=["even", "falling", "odd"]
)
def test_the_width_of_int4_rows_is_found_from_their_codes(table):
    state = quantize(
        nn.Sequential(nn.Embedding.from_pretrained(torch.tensor(table))), dtype="int4"
    ).state_dict()
    np.testing.assert_allclose(rows_of(ragbag.load(state), "0"), table, atol=1.5)


def test_int4_rows_that_do_not_show_their_width_need_a_layout():
    state = quantize(nn.Sequential(nn.Embedding.from_pretrained(torch.ones(4, 6))), dtype="int4").state_dict()
    with pytest.raises(CheckpointError, match="layout="):
        ragbag.load(state)
    np.testing.assert_array_equal(rows_of(ragbag.load(state, layout="int4:6"), "0"), np.ones((4, 6)))
    with pytest.raises(CheckpointError, match="holds int4 rows, not int8"):
        ragbag.load(state, layout="int8:3")


@pytest.mark.parametrize("layout", ["int8:2", "int8_prepack:2"])
def test_a_layout_may_still_name_the_buffer(layout):
    state = quantize(nn.Sequential(nn.Embedding.from_pretrained(torch.tensor(T)))).state_dict()
    model = ragbag.load(state, layout={"0.rows_int8": layout})
    np.testing.assert_allclose(rows_of(model, "0.rows_int8"), T, rtol=1e-5)
