import os
import shutil
import threading
import tracemalloc

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.numpy import save_file
from support.checkpoints import Net, T, rows_of, saved

import ragbag
from ragbag import CheckpointError
from ragbag.loading.memory import available_memory
from ragbag.loading.options import LoadOptions
from ragbag.quant.tables import quantize_table

LARGE = np.random.default_rng(0).normal(size=(150_001, 33)).astype(np.float32)


def is_mapped(model, name="item"):
    return not model._parts.tables[name].data.flags.writeable


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "int8", "int4"])
def test_converting_in_blocks_equals_quantizing_at_once(tmp_path, dtype):
    reports = []
    options = LoadOptions(dtype=dtype, threads=3)
    bundle = options.convert(
        {"item": LARGE}, tmp_path / "converted", progress=lambda *step: reports.append(step)
    )
    expected = quantize_table(LARGE, dtype, name="item").data
    np.testing.assert_array_equal(bundle.read_table("item").data, expected)
    assert len(reports) > 2
    assert reports == sorted(reports)
    assert reports[-1] == (expected.nbytes, expected.nbytes)
    options.load({"item": LARGE}).save(tmp_path / "saved")
    assert (tmp_path / "saved").read_bytes() == (tmp_path / "converted").read_bytes()


@pytest.mark.parametrize("stored", ["<f2", ">f2"])
@pytest.mark.parametrize("order", "CF")
def test_every_half_converts_exactly(tmp_path, stored, order):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    table = halves[np.isfinite(halves)].reshape(-1, 2)
    np.save(tmp_path / "item.npy", table.astype(stored, order=order))
    np.testing.assert_array_equal(rows_of(ragbag.load(tmp_path / "item.npy", dtype="fp32"), "item"), table)
    with pytest.raises(CheckpointError, match="row 15872 holds NaN"):
        ragbag.load({"item": halves.astype(stored).reshape(-1, 2)})


def save_npy(table, path):
    with path.open("wb") as file:
        np.save(file, table)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "save",
    [
        lambda table, path: torch.save({"item": torch.from_numpy(table)}, path),
        lambda table, path: torch.save(
            {"item": torch.from_numpy(table)}, path, _use_new_zipfile_serialization=False
        ),
        lambda table, path: save_file({"item": table}, path),
        lambda table, path: dcp.save({"item": torch.from_numpy(table)}, checkpoint_id=path),
        save_npy,
        lambda table, path: save_npy(table.reshape(table.shape[::-1]).T, path),
    ],
    ids=["zip", "legacy", "safetensors", "distributed", "npy", "fortran"],
)
def test_conversion_never_holds_a_whole_table(tmp_path, save):
    table = np.ones((250_000, 64), np.float32)
    save(table, tmp_path / "item")
    tracemalloc.start()
    try:
        LoadOptions(threads=2).convert(tmp_path / "item", tmp_path / "bundle")
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 4
    finally:
        tracemalloc.stop()


def test_a_checkpoint_is_never_converted_onto_itself(tmp_path):
    path = saved(Net().state_dict(), tmp_path / "model.pt")
    (tmp_path / "link").symlink_to(path)
    before = path.read_bytes()
    for source, target in ((path, path), (tmp_path / "link", path), (path, tmp_path / "link")):
        with pytest.raises(CheckpointError, match="the checkpoint itself"):
            LoadOptions().convert(source, target)
    assert path.read_bytes() == before


def test_an_interrupt_stops_every_thread_and_leaves_no_file(tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        LoadOptions(threads=3).convert({"item": LARGE}, tmp_path / "bundle", progress=interrupt)
    assert not list(tmp_path.iterdir())
    assert "ragbag-load" not in [thread.name for thread in threading.enumerate()]


def test_a_model_is_mapped_when_asked_or_too_large_for_memory(tmp_path, monkeypatch):
    path = tmp_path / "bundle"
    held = ragbag.load({"item": LARGE})
    held.save(path)
    assert not is_mapped(ragbag.load(path))
    assert is_mapped(ragbag.load(path, mmap=True))
    monkeypatch.setattr("ragbag.loading.memory.available_memory", lambda: 1_000_000)
    assert not is_mapped(ragbag.load(path, mmap=False))
    for source in (path, {"item": LARGE}):
        model = ragbag.load(source)
        assert is_mapped(model)
        assert model.revision == held.revision
        np.testing.assert_array_equal(rows_of(model, "item"), rows_of(held, "item"))


def test_a_servers_mapping_survives_an_overwrite_in_place(tmp_path):
    ragbag.load({"item": LARGE}).save(tmp_path / "served")
    ragbag.load({"item": T}).save(tmp_path / "new")
    model = LoadOptions(mmap=True).load(tmp_path / "served", may_be_overwritten=True)
    expected = rows_of(model, "item")
    shutil.copyfile(tmp_path / "new", tmp_path / "served")
    assert is_mapped(model)
    np.testing.assert_array_equal(rows_of(model, "item"), expected)
    assert sorted(os.listdir(tmp_path)) == ["new", "served"]


def test_a_mapped_model_can_be_saved_over_its_own_file(tmp_path):
    ragbag.load({"item": T}, dtype="fp32").save(tmp_path / "bundle")
    model = ragbag.load(tmp_path / "bundle", mmap=True, pooling="max")
    model.save(tmp_path / "bundle")
    np.testing.assert_array_equal(rows_of(model, "item"), T)
    assert ragbag.load(tmp_path / "bundle").features["item"].pooling == "max"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8192),
        ({"a/b/memory.max": "max", "a/b/memory.current": "1", "a/b/memory.stat": ""}, 8192),
        (
            {
                "a/memory.max": "5000",
                "a/memory.current": "4000",
                "a/memory.stat": "anon 3700\ninactive_file 300",
            },
            1300,
        ),
        *(
            (
                {
                    "a/memory.max": most,
                    "a/memory.high": high,
                    "a/memory.current": "900",
                    "a/memory.stat": "anon 900",
                },
                left,
            )
            for most, high, left in (("max", "2000", 1100), ("5000", "max", 4100), ("5000", "800", 0))
        ),
        (
            {
                "memory/memory.limit_in_bytes": "3000",
                "memory/memory.usage_in_bytes": "1000",
                "memory/memory.stat": "total_active_file 5",
            },
            2005,
        ),
    ],
)
def test_available_memory_is_the_tightest_limit(tmp_path, files, expected):
    system = {
        "proc/meminfo": "MemTotal: 16 kB\nMemAvailable: 8 kB",
        "proc/self/cgroup": "4:memory:/x\n0::/a/b",
    }
    for name, text in (system | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_memory(tmp_path) == expected
