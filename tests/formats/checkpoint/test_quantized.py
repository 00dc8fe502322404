from pathlib import Path

import numpy as np
import pytest
import torch
from support.checkpoints import T, rows_of, saved
from torch import nn
from torch.ao import quantization as ao

import ragbag
from ragbag import CheckpointError
from ragbag.formats.checkpoint import read_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")
each_cell = pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU])

TORCHREC = Path(__file__).with_name("torchrec")
BARE_LAYOUT = {"t_user": "int8:16", "t_item": "int8:8"}


def scripted(module, path):
    torch.jit.script(module).save(path)
    return path


SOURCES = {
    "state dict": lambda module, path: saved(module.state_dict(), path),
    "legacy": lambda module, path: saved(module.state_dict(), path, _use_new_zipfile_serialization=False),
    "module": saved,
    "script": scripted,
    "live": lambda module, path: module,
}


def quantized_rnn(rnn, dtype=torch.qint8):
    layers = nn.ModuleDict({"rnn": rnn, "item": nn.Embedding(3, 2), "head": nn.Linear(4, 4)})
    return ao.quantize_dynamic(layers, {nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell, nn.Linear}, dtype)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("config", "dtype"),
    [(ao.float_qparams_weight_only_qconfig, "int8"), (ao.float_qparams_weight_only_qconfig_4bit, "int4")],
    ids=["int8", "int4"],
)
def test_torch_ao_tables_answer_as_torchs_own_kernel(tmp_path, source, config, dtype):
    torch.manual_seed(0)
    module = ao.quantize_dynamic(
        nn.ModuleDict({"item": nn.EmbeddingBag(9, 16, mode="sum")}), {"item": config}
    )
    model = ragbag.load(SOURCES[source](module, tmp_path / "model.pt"))
    assert model.tables["item"].dtype == dtype
    expected = module["item"](torch.arange(9), torch.arange(10))
    np.testing.assert_allclose(rows_of(model, "item"), expected[:9], atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8])
@pytest.mark.parametrize("is_live", [False, True])
def test_a_quantized_tensor_keeps_its_codes(tmp_path, dtype, is_live):
    table = torch.quantize_per_tensor(torch.tensor(T), 0.7, 3, dtype)
    source = {"item": table} if is_live else saved({"item": table}, tmp_path / "model.pt")
    np.testing.assert_array_equal(read_checkpoint(source).tables["item"].read(), table.dequantize())
    np.testing.assert_allclose(rows_of(ragbag.load(source), "item"), table.dequantize(), atol=2e-5)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize(("layers", "bidirectional"), [(1, True), (2, False), (2, True), (3, False)])
@each_cell
def test_torch_ao_rnns_give_torchs_weights(tmp_path, cell, source, dtype, layers, bidirectional):
    torch.manual_seed(0)
    module = quantized_rnn(cell(3, 4, layers, bidirectional=bidirectional), dtype)
    checkpoint = read_checkpoint(SOURCES[source](module, tmp_path / "model.pt"))
    assert list(checkpoint.tables) == ["item"]
    rnn = checkpoint.rnns["rnn"]
    original = cell(3, 4, layers, bidirectional=bidirectional).state_dict()
    assert rnn.quantized
    assert {key: array.shape for key, array in rnn.arrays.items()} == {
        k: v.shape for k, v in original.items()
    }
    if dtype == torch.qint8:
        stored = ragbag.load(checkpoint)._parts.rnns["rnn"].arrays
        for key, weight in module["rnn"].get_weight().items():
            np.testing.assert_array_equal(rnn.arrays[key], weight.dequantize())
            np.testing.assert_allclose(
                stored[key] * stored[f"{key}_scale"][:, None], weight.dequantize(), atol=1e-6
            )


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
def test_torch_ao_cells_give_torchs_weights(tmp_path, source, dtype, cell):
    torch.manual_seed(0)
    original = cell(3, 4)
    rnn = read_checkpoint(SOURCES[source](quantized_rnn(original, dtype), tmp_path / "model.pt")).rnns["rnn"]
    assert rnn.quantized
    assert rnn.arrays.keys() == {f"{key}_l0" for key in original.state_dict()}
    for key, weight in original.state_dict().items():
        np.testing.assert_allclose(rnn.arrays[f"{key}_l0"], weight, atol=0.5 / 255 + 1e-6)


def test_a_packed_gru_that_could_be_either_is_left_out_until_it_has_a_direction():
    state = quantized_rnn(nn.GRU(4, 4, 2)).state_dict()
    with pytest.warns(UserWarning, match='GRU "rnn" is left out: it is either two layers or one.*--layout'):
        assert not ragbag.load(state).rnns
    assert ragbag.load(state, layout={"rnn": "unidirectional"}).rnns["rnn"].num_layers == 2


@pytest.mark.parametrize("direction", ["unidirectional", "bidirectional"])
def test_a_packed_lstm_that_could_be_either_needs_its_direction(tmp_path, direction):
    is_two_way = direction == "bidirectional"
    module = quantized_rnn(nn.LSTM(4, 4, 1 if is_two_way else 2, bidirectional=is_two_way))
    path = saved(module.state_dict(), tmp_path / "model.pt")
    with pytest.raises(
        CheckpointError, match=r'LSTM "rnn" is either two layers or one bidirectional.*--layout'
    ):
        ragbag.load(path)
    for model in (
        ragbag.load(path, layout={"rnn": direction}),
        ragbag.load(module),
        ragbag.load(saved(module, path)),
    ):
        assert (model.lstms["rnn"].bidirectional, model.lstms["rnn"].num_layers) == (
            is_two_way,
            2 - is_two_way,
        )


@pytest.mark.parametrize("name", ["int8_fused", "int4_fused", "fp16_fused", "int8_split", "int8_bare"])
def test_torchrec_tables_keep_their_codes(name):
    options = {"layout": BARE_LAYOUT} if name == "int8_bare" else {}
    model = ragbag.load(TORCHREC / f"{name}.pt", **options)
    checkpoint = read_checkpoint(TORCHREC / f"{name}.pt", **options)
    for table in ("t_user", "t_item"):
        full, expected = f"ebc.embedding_bags.{table}", np.load(TORCHREC / "expected.npz")[f"{name}/{table}"]
        assert model.tables[full].dtype == name[:4]
        np.testing.assert_array_equal(rows_of(model, full), expected)
        np.testing.assert_array_equal(checkpoint.tables[full].read(), expected)


def test_int4_widened_to_int8_is_not_rounded_again():
    model = ragbag.load(TORCHREC / "int4_fused.pt", dtype="int8")
    assert model.tables["ebc.embedding_bags.t_user"].dtype == "int8"
    expected = np.load(TORCHREC / "expected.npz")["int4_fused/t_user"]
    np.testing.assert_array_equal(rows_of(model, "ebc.embedding_bags.t_user"), expected)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (None, "does not record.*--layout NAME=int8:16"),
        ("int8:16", 't_item" has 16 bytes a row, which is not int8:16'),
    ],
)
def test_a_fused_table_needs_a_layout_that_fits(layout, message):
    with pytest.raises(CheckpointError, match=message):
        ragbag.load(TORCHREC / "int8_bare.pt", layout=layout)


def test_fused_tables_that_the_kernels_cannot_tell_apart_are_refused():
    state = {f"embedding_bags.{name}.weight": np.zeros((5, 16), np.uint8) for name in "ab"}
    kernel = {"D_offsets": [0, 4, 12], "rows_per_table": [5, 5], "weights_tys": [2, 2]}
    with pytest.raises(CheckpointError, match="does not record"):
        ragbag.load(state | {f"tbes.0.{key}": np.array(value) for key, value in kernel.items()})


def test_a_pruned_collection_is_refused():
    state = torch.load(TORCHREC / "int8_fused.pt") | {
        "ebc.tbes.0.index_remappings_array": torch.tensor([1, -1, 0])
    }
    with pytest.raises(CheckpointError, match="pruned"):
        ragbag.load(state)


@pytest.mark.parametrize(("operator", "dtype"), [("byte", "int8"), ("4bit", "int4")])
def test_prepacked_rows_load_once_described(operator, dtype):
    prepack, unpack = (
        getattr(torch.ops.quantized, f"embedding_bag_{operator}_{step}") for step in ("prepack", "unpack")
    )
    rows = prepack(torch.randn(5, 8, generator=torch.Generator().manual_seed(0)))
    with pytest.raises(CheckpointError, match="--layout"):
        ragbag.load({"item": rows})
    model = ragbag.load({"item": rows}, layout=f"{dtype}_prepack:8")
    np.testing.assert_allclose(rows_of(model, "item"), unpack(rows), atol=1e-6)


def test_an_infinite_scale_is_refused_with_its_row():
    state = torch.load(TORCHREC / "int8_split.pt")
    state["ebc.embedding_bags.t_item.weight_qscale"][7] = float("inf")
    with pytest.raises(CheckpointError, match=r't_item": quantized row 7 decodes to NaN or infinity'):
        ragbag.load(state)


def test_float8_with_a_separate_scale_is_refused():
    with pytest.raises(CheckpointError, match="separate scale"):
        ragbag.load(
            {"item.weight": torch.tensor(T).to(torch.float8_e4m3fn), "item.weight_scale": torch.tensor(2.0)}
        )
