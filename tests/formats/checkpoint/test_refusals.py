import gzip
import json
import os
import struct
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checkpoints import T, saved
from torch import nn

import ragbag
from ragbag import CheckpointError
from ragbag.formats.checkpoint import read_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
FORMS = [
    "zip",
    "legacy",
    "module",
    "ao",
    "torchrec",
    "script",
    "export",
    "safetensors",
    "npy",
    "npz",
    "deflated",
    "joblib",
    "joblib_zlib",
]


def alter(data, original):
    content = bytearray(original)
    # Structure lies at the start and at the end.
    ends = st.integers(-min(len(content), 1500), min(len(content), 1500) - 1)
    positions = ends | st.integers(0, len(content) - 1)
    for position, value in data.draw(
        st.lists(st.tuples(positions, st.integers(0, 255)), min_size=1, max_size=3)
    ):
        content[position] = value
    return content


def assert_model_or_refusal(path):
    try:
        model = ragbag.load(path)
    except CheckpointError:
        return
    assert model.tables or model.lstms
    for name, table in model.tables.items():
        assert np.isfinite(model.lookup({name: [0, table.rows - 1]})[name]).all()


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=60)
@given(data=st.data())
def test_an_altered_file_gives_a_model_or_a_refusal(samples, tmp_path, form, data):
    (tmp_path / "altered").write_bytes(alter(data, (samples / form).read_bytes()))
    assert_model_or_refusal(tmp_path / "altered")


@settings(max_examples=60)
@given(data=st.data())
def test_an_altered_folder_gives_a_model_or_a_refusal(samples, tmp_path, data):
    victim = data.draw(st.sampled_from([".metadata", "__0_0.distcp"]))
    for path in (samples / "dcp").iterdir():
        content = path.read_bytes()
        (tmp_path / path.name).write_bytes(alter(data, content) if path.name == victim else content)
    assert_model_or_refusal(tmp_path)


@pytest.mark.parametrize("form", FORMS)
@given(share=st.floats(0, 1, exclude_max=True))
def test_a_truncated_file_is_refused_as_such(samples, tmp_path, form, share):
    content = (samples / form).read_bytes()
    (tmp_path / "cut").write_bytes(content[: max(1, int(len(content) * share))])
    with pytest.raises(CheckpointError, match=r"is truncated.*Copy it again"):
        ragbag.load(tmp_path / "cut")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer.*git lfs pull"),
        (gzip.compress(b"weights" * 9), "gzip"),
        (b"<!DOCTYPE html><html>Sign in</html>", "web page"),
        (b"user,item,rating\n1,2,5\n", "no checkpoint.*ragbag reads torch.save"),
    ],
)
def test_a_file_that_is_no_checkpoint_is_named_for_what_it_is(tmp_path, content, message):
    (tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        ragbag.load(tmp_path / "model.pt")


def test_a_missing_path_a_pipe_and_an_ordinary_zip_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with zipfile.ZipFile(tmp_path / "files.zip", "w") as archive:
        archive.writestr("model.pt", "")
    for name, message in (
        ("none", "does not exist"),
        ("pipe", "not a regular file"),
        ("files.zip", "unzip it"),
    ):
        with pytest.raises(CheckpointError, match=message):
            ragbag.load(tmp_path / name)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "int8", "int4"])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e300, "infinity")])
def test_the_first_value_that_is_not_finite_is_refused_with_its_table_and_row(dtype, value, word):
    table = np.ones((300_000, 4))
    table[[170_017, 299_999], 1] = value
    with pytest.raises(CheckpointError, match=f'table "item": row 170017 holds {word}'):
        ragbag.load({"item": table}, dtype=dtype)


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize(
    ("tensor", "message"),
    [(torch.empty(4, 2, device="meta"), "has no data"), (torch.eye(3).to_sparse(), "sparse")],
)
def test_a_table_without_plain_data_is_refused_unless_left_out(tmp_path, is_live, tensor, message):
    state = {"user.weight": torch.tensor(T), "item.weight": tensor}
    source = state if is_live else saved(state, tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match=f'table "item" .*{message}'):
        ragbag.load(source)
    assert list(ragbag.load(source, tables="user").tables) == ["user"]


@pytest.mark.parametrize("first_row", [0, 1])
def test_a_tensor_whose_storage_was_freed_is_never_read(first_row):
    freed = torch.ones(4, 2)[first_row:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(CheckpointError, match=r'table "item" .*has been freed'):
        ragbag.load({"item.weight": freed})
    with pytest.raises(ragbag.InvalidRequest, match="has been freed"):
        ragbag.load({"item.weight": torch.ones(4, 2)}).top_k("item", freed, k=1)


def test_a_recorded_padding_id_outside_the_table_is_refused():
    embedding = nn.Embedding(9, 2, padding_idx=8)
    embedding.weight = nn.Parameter(torch.tensor(T))
    with pytest.raises(CheckpointError, match="has 4 rows, but its module pads with id"):
        ragbag.load(embedding)


def test_scales_without_data_are_refused():
    state = torch.load(Path(__file__).with_name("torchrec") / "int8_split.pt")
    with pytest.raises(CheckpointError, match="has no data"):
        ragbag.load({key: value.to("meta") if "qscale" in key else value for key, value in state.items()})


def test_a_checkpoint_without_tables_lists_what_it_has(tmp_path):
    mlp = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(
        CheckpointError, match=r'no embedding table, LSTM or GRU. Found: "0.weight": weight of a Linear'
    ):
        ragbag.load(saved(mlp.state_dict(), tmp_path / "model.pt"))
    with pytest.raises(CheckpointError, match="only optimizer state"):
        ragbag.load(saved(torch.optim.Adagrad(mlp.parameters()).state_dict(), tmp_path / "optimizer.pt"))


def safetensors_claiming(shape, nbytes):
    header = json.dumps({"item": {"dtype": "F32", "shape": shape, "data_offsets": [0, nbytes]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(32)


def npy_claiming(shape):
    header = repr({"descr": "<f4", "fortran_order": False, "shape": shape}).encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + bytes(32)


@pytest.mark.parametrize(
    "content",
    [
        safetensors_claiming([2**27, 2], 2**30),
        safetensors_claiming([2**27, 2], 32),
        struct.pack("<Q", 90_000_000) + b"{}" + bytes(32),
        npy_claiming((2**27, 2)),
        b"\x80\x05\x96" + struct.pack("<Q", 2**30) + bytes(32),
        b"\x80\x02}r" + struct.pack("<I", 2**27),
    ],
    ids=["data", "shape", "header", "npy", "pickled bytes", "pickle memo"],
)
def test_a_header_that_claims_too_much_is_refused_before_any_allocation(tmp_path, content):
    (tmp_path / "model").write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match="truncated or damaged"):
            read_checkpoint(tmp_path / "model")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_view_that_repeats_a_few_values_without_end_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="only 8 stored values"):
        ragbag.load(saved({"item": torch.zeros(1, 8).expand(10**12, 8)}, tmp_path / "model.pt"))


def test_a_changed_shape_in_the_pickle_fails_the_zip_checksum(tmp_path):
    path = saved({"item": torch.zeros(77, 2)}, tmp_path / "model.pt")
    assert b"K\x4dK\x02\x86" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"K\x4dK\x02\x86", b"K\x4cK\x02\x86"))
    with pytest.raises(CheckpointError, match="fails its checksum"):
        ragbag.load(path)


def test_a_file_overwritten_while_it_is_read_is_refused(tmp_path):
    checkpoint = read_checkpoint(saved({"item": torch.tensor(T)}, tmp_path / "model.pt"))
    saved({"item": torch.ones(400, 2)}, tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match="changed while it was being read"):
        checkpoint.tables["item"].read()


def test_heavily_shared_containers_do_not_hang_the_reader(tmp_path):
    nested = [{"lr": 0.1}]
    for _ in range(60):
        nested = [nested, nested]
    assert list(
        ragbag.load(saved({"item": torch.tensor(T), "config": nested}, tmp_path / "model.pt")).tables
    ) == ["item"]
