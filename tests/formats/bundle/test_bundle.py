import dataclasses
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support.checkpoints import Net, T, rows_of

import ragbag
from ragbag import CheckpointError, Feature, InvalidRequest
from ragbag.formats.bundle import open_bundle, write_bundle
from ragbag.kernels.rnn_weights import RnnWeights

LARGE = np.random.default_rng(0).normal(size=(100_000, 8)).astype(np.float32)
BLOCK_ROWS = (1 << 20) // LARGE[0].nbytes


@pytest.fixture
def model():
    net = Net()
    net.alias = net.user
    dtype = {"item": "int4", "history": "fp16"}
    return ragbag.load(net, dtype=dtype, features={"vu é/*": Feature("item", pooling="max", padding_id=1)})


@pytest.fixture
def path(tmp_path, model):
    model.save(tmp_path / "model.ragbag")
    return tmp_path / "model.ragbag"


def flip(path, position):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, position)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1 << position % 8]), position)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_bundle_loads_as_it_was_saved(model, path, mmap):
    loaded = ragbag.load(path, mmap=mmap)
    assert loaded.describe() == model.describe()
    assert list(loaded.features) == list(model.features)
    assert loaded._parts.tables["alias"] is loaded._parts.tables["user"]
    for feature in model.features:
        np.testing.assert_array_equal(rows_of(loaded, feature), rows_of(model, feature))
    for key, array in model._parts.rnns["rnn"].arrays.items():
        np.testing.assert_array_equal(loaded._parts.rnns["rnn"].arrays[key], array)


def test_options_change_a_bundle_as_they_do_a_checkpoint(tmp_path):
    ragbag.load(Net(), dtype="fp32", features={"seen": Feature("user")}).save(tmp_path / "bundle")
    assert ragbag.load(tmp_path / "bundle").lstms["rnn"].dtype == "fp32"
    options = {"dtype": "int4", "tables": ["item", "history"], "pooling": {"item": "max"}}
    assert ragbag.load(tmp_path / "bundle", **options).describe() == ragbag.load(Net(), **options).describe()
    with pytest.raises(InvalidRequest, match="mean nothing for a bundle"):
        ragbag.load(tmp_path / "bundle", root="model")


def test_a_bundle_of_an_lstm_alone_loads(tmp_path):
    model = ragbag.load(Net(), tables=[])
    model.save(tmp_path / "bundle")
    assert ragbag.load(tmp_path / "bundle", mmap=True).describe() == model.describe()


def test_the_safetensors_library_reads_a_bundle(model, path):
    np.testing.assert_array_equal(load_file(path)["ragbag/table/1"], model._parts.tables["item"].data)


def test_every_flipped_byte_is_refused(tmp_path):
    path = tmp_path / "bundle"
    lstm = {"weight_ih_l0": T, "weight_hh_l0": T[:, :1]}
    ragbag.load({"a": T, "b": T + 1} | lstm, dtype={"a": "int4"}).save(path)
    for position in range(path.stat().st_size):
        flip(path, position)
        with pytest.raises(CheckpointError):
            ragbag.load(path, mmap=bool(position % 2), threads=1)
        flip(path, position)
    assert list(ragbag.load(path).tables) == ["a", "b"]


@pytest.mark.parametrize("change", [-700, -1, 1])
def test_a_bundle_of_another_length_is_refused(path, change):
    os.truncate(path, path.stat().st_size + change)
    with pytest.raises(CheckpointError, match="truncated or damaged"):
        ragbag.load(path)


@pytest.mark.parametrize(
    ("version", "message"), [({}, "version is missing"), ({"ragbag.version": "99"}, 'version "99".*Upgrade')]
)
def test_an_unknown_version_is_refused(path, version, message):
    with safe_open(path, "numpy") as file:
        metadata = {key: value for key, value in file.metadata().items() if key != "ragbag.version"}
    save_file(load_file(path), path.with_name("other"), metadata | version)
    with pytest.raises(CheckpointError, match=message):
        ragbag.load(path.with_name("other"))


@pytest.mark.parametrize(
    "change",
    [
        {"components": {"lstms": {"rnn": RnnWeights({"weight_ih_l0": T, "weight_hh_l0": T})}}},
        {"features": {"item": Feature("other")}},
        {"features": {}},
    ],
)
def test_a_bundle_whose_parts_do_not_fit_is_refused_though_its_checksums_hold(tmp_path, change):
    write_bundle(dataclasses.replace(ragbag.load({"item": T})._parts, **change), tmp_path / "bundle")
    with pytest.raises(CheckpointError, match="do not"):
        ragbag.load(tmp_path / "bundle")


def test_a_range_of_rows_is_read_and_verified_alone(tmp_path):
    path = tmp_path / "bundle"
    ragbag.load({"item": LARGE, "tied": LARGE}, dtype="fp32").save(path)
    flip(path, path.stat().st_size - 1)
    bundle = open_bundle(path)
    assert (bundle.tables["tied"].rows, bundle.ties) == (len(LARGE), {"tied": "item"})
    for start, stop in ((0, 1), (5, 5), (7, 2 * BLOCK_ROWS + 9), (BLOCK_ROWS, 3 * BLOCK_ROWS)):
        np.testing.assert_array_equal(
            bundle.read_table("tied", start, stop).data.view("<f4"), LARGE[start:stop]
        )
    with pytest.raises(
        CheckpointError, match=f'rows {3 * BLOCK_ROWS} to 99999 of table "item" fail their checksum'
    ):
        bundle.read_table("item", 3 * BLOCK_ROWS, 3 * BLOCK_ROWS + 1)
    with pytest.raises(InvalidRequest, match="has 100000 rows"):
        bundle.read_table("item", 0, 100_001)


def test_an_open_bundle_outlives_its_replacement(model, path):
    bundle = open_bundle(path)
    ragbag.load({"item": T}).save(path)
    np.testing.assert_array_equal(bundle.read_table("item").data, model._parts.tables["item"].data)


CONVERT = """
import os, resource, signal, sys, numpy, ragbag
from ragbag.loading.options import LoadOptions
path, fault, has_nameless_files = sys.argv[1:]
if has_nameless_files == "False":
    vars(os).pop("O_TMPFILE", None)
if fault == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))
kill = lambda done, total: fault == "kill" and os.kill(os.getpid(), signal.SIGKILL)
try:
    LoadOptions().convert({"new": numpy.ones((500_000, 8))}, path, progress=kill)
except ragbag.CheckpointError as error:
    sys.exit(str(error))
"""


@pytest.mark.parametrize("has_nameless_files", [True, False])
@pytest.mark.parametrize("fault", ["kill", "full", "none"])
def test_a_kill_or_a_full_disk_leaves_the_old_file_whole(path, fault, has_nameless_files):
    before = path.read_bytes()
    command = [sys.executable, "-c", CONVERT, path, fault, str(has_nameless_files)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == {"kill": -signal.SIGKILL, "full": 1, "none": 0}[fault]
    assert (path.read_bytes() == before) == (fault != "none")
    assert ("Nothing was changed. Make room" in result.stderr) == (fault == "full")
    if fault != "kill":
        assert os.listdir(path.parent) == [path.name]


def test_saving_keeps_a_files_mode_and_writes_through_a_link(path):
    path.chmod(0o640)
    link = path.with_name("link")
    link.symlink_to(path)
    ragbag.load({"new": T}).save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, list(ragbag.load(path).tables)) == (
        True,
        0o640,
        ["new"],
    )


@pytest.mark.parametrize(
    ("name", "message"), [("none/bundle", "folder that exists"), (".", "not a regular file")]
)
def test_a_path_that_cannot_be_written_is_refused(model, tmp_path, name, message):
    with pytest.raises(CheckpointError, match=message):
        model.save(tmp_path / name)


@pytest.mark.parametrize(("mmap", "placement"), [(False, "memory"), (True, "disk")])
def test_a_description_says_where_the_tables_are(mmap, placement):
    assert ragbag.load({"t.weight": np.ones((4, 8), np.float32)}, mmap=mmap).describe().placement == placement
