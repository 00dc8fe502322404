"""Files of joblib.dump, and other intact files that are easy to take for damaged ones."""

import io
import os
import pickle
import sys
import zipfile

import joblib
import numpy as np
import pytest
import torch
from sklearn.decomposition import NMF
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from support.checkpoints import T, rows_of

import ragbag
from ragbag import CheckpointError
from ragbag.formats.checkpoint import read_checkpoint

COMPRESSORS = [0, *joblib.compressor._COMPRESSORS]
OTHER_ARRAYS = {
    "names": np.array(["a", "bc"]),
    "objects": np.array([{"a": 1}, None], object),
    "strings": np.array(["a", "bc"], np.dtypes.StringDType()),
    "dates": np.array(["2020-01-01"], "datetime64[D]"),
    "records": np.zeros(3, [("id", "i8"), ("tag", "S3")]),
    "mixed": np.zeros(3, [("id", "i8"), ("tag", "O")]),
    "masked": np.ma.masked_array([1.0, 2.0], [True, False]),
    "nothing": np.zeros((0, 3)),
    "scalar": np.array(1.5),
}


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_a_lone_array_loads_under_its_files_name(tmp_path, compress):
    joblib.dump(T, tmp_path / "item.joblib", compress=compress)
    for source in (tmp_path / "item.joblib", tmp_path):
        np.testing.assert_array_equal(rows_of(ragbag.load(source, dtype="fp32"), "item"), T)
    with pytest.raises(CheckpointError, match="would be lost"):
        ragbag.load({"item": T}).save(tmp_path / "item.joblib")


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("dump", [joblib.dump, pickle.dump])
def test_tables_are_found_among_arrays_of_every_other_kind(tmp_path, dump, protocol):
    tables = {"c": T, "fortran": np.asfortranarray(T), "strided": T[::2], "big": T.astype(">f8")}
    with (tmp_path / "model").open("wb") as file:
        dump({**OTHER_ARRAYS, **tables, "torch": torch.tensor(T)}, file, protocol=protocol)
    found = read_checkpoint(tmp_path / "model").tables
    assert found.keys() == {*tables, "torch"}
    for name, table in found.items():
        np.testing.assert_array_equal(table.read(), tables.get(name, T))


@pytest.mark.filterwarnings("ignore")
def test_a_scikit_learn_pipeline_gives_the_matrix_that_is_named(tmp_path):
    pipeline = make_pipeline(OneHotEncoder(), NMF(2, max_iter=5)).fit([["a"], ["b"], ["c"]])
    joblib.dump(pipeline, tmp_path / "model.joblib", compress=3)
    with pytest.raises(CheckpointError, match=r'"steps.1.1.components_": part of an object.*tables='):
        ragbag.load(tmp_path / "model.joblib")
    table = read_checkpoint(tmp_path / "model.joblib", tables="components_").tables["components_"]
    np.testing.assert_array_equal(table.read(), pipeline[1].components_.astype(np.float32))


def test_no_code_runs_even_inside_an_array_of_objects(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    joblib.dump({"a": MakesFolder(), "b": np.array([MakesFolder()]), "item": T}, tmp_path / "model.gz")
    assert list(ragbag.load(tmp_path / "model.gz").tables) == ["item"]
    assert not (tmp_path / "ran").exists()


def test_a_missing_compressor_is_named(tmp_path, monkeypatch):
    joblib.dump(T, tmp_path / "item.lz4")
    monkeypatch.setitem(sys.modules, "lz4.frame", None)
    with pytest.raises(CheckpointError, match="pip install lz4"):
        ragbag.load(tmp_path / "item.lz4")


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_a_file_cut_short_is_refused_as_such(tmp_path, compress):
    joblib.dump(T, tmp_path / "item", compress=compress)
    os.truncate(tmp_path / "item", (tmp_path / "item").stat().st_size - 9)
    with pytest.raises(CheckpointError, match="is truncated"):
        ragbag.load(tmp_path / "item")


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_an_npz_loads_however_well_it_was_zipped(tmp_path, method):
    wide = np.zeros(1, [(f"field{at}", "f4") for at in range(1000)])
    with zipfile.ZipFile(tmp_path / "model.npz", "w", method) as archive:
        for name, array in {"wide": wide, "item": np.ones((100_000, 4), np.float32)}.items():
            np.save(stream := io.BytesIO(), array)
            archive.writestr(f"{name}.npy", stream.getvalue())
    assert read_checkpoint(tmp_path / "model.npz").tables["item"].read().sum() == 400_000


@pytest.mark.parametrize(
    "content",
    [b"hello\n", b"a longer line of text\n", b"PK\x05\x06" + bytes(18), b"ZF0x1a", pickle.dumps([], 0)],
)
def test_an_intact_file_that_holds_no_model_is_not_called_damaged(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(CheckpointError) as refusal:
        ragbag.load(tmp_path / "file")
    assert "damaged" not in str(refusal.value).replace(str(tmp_path), "")
