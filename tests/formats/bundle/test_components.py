"""A kind of component that the bundle knows only by its line in KINDS."""

import dataclasses
import os

import numpy as np
import pytest
from safetensors import safe_open

import ragbag
from ragbag import CheckpointError
from ragbag.formats.bundle import open_bundle, write_bundle
from ragbag.formats.components import KINDS, Kind, PlainComponent
from ragbag.loading.options import LoadOptions
from ragbag.loading.placement import map_copy
from ragbag.server.shared_model import share_model

ARRAYS = {
    "floats": np.full((3, 5), 1.5, np.float32),
    "codes": np.arange(-3, 4, dtype=np.int8),
    "scalar": np.array(2**40),
    "mask": np.array([True, False]),
    "empty": np.empty((0, 4), np.float32),
}
SETTINGS = {"nodes": [{"op": "add"}]}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, "extras", Kind("extra", "extra", version=3))
    monkeypatch.setitem(KINDS, "maps", Kind("map", "map", version=3))
    component = {"item": PlainComponent(ARRAYS, SETTINGS)}
    return save(tmp_path / "bundle", {"extras": component, "maps": component})


def save(path, components):
    parts = ragbag.load({"item": np.ones((8, 4), np.float32)})._parts
    write_bundle(dataclasses.replace(parts, components=components), path)
    return path


def version(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()["ragbag.version"]


@pytest.mark.parametrize("mmap", [False, True])
def test_a_component_survives_loading_and_saving(path, mmap):
    model = ragbag.load(path, mmap=mmap)
    loaded = model._parts.components["extras"]["item"]
    assert loaded.settings == SETTINGS
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(loaded.arrays[name], array, strict=True)
    model.save(path.with_name("again"))
    assert path.with_name("again").read_bytes() == path.read_bytes()


def test_a_later_kind_changes_only_the_bundles_that_hold_it(path, monkeypatch):
    without = save(path.with_name("without"), {"extras": {}})
    assert (version(without), version(path)) == ("1", "3")
    monkeypatch.undo()
    assert save(path.with_name("before"), {}).read_bytes() == without.read_bytes()
    with pytest.raises(CheckpointError, match=r'version "3".*Upgrade'):
        ragbag.load(path)


def test_the_revision_depends_on_kind_arrays_and_settings(path):
    variants = [
        {},
        {"maps": {"item": PlainComponent(ARRAYS, SETTINGS)}},
        {"extras": {"item": PlainComponent(ARRAYS, SETTINGS)}},
        {"extras": {"item": PlainComponent(ARRAYS, {"nodes": []})}},
        {"extras": {"item": PlainComponent(ARRAYS | {"mask": ~ARRAYS["mask"]}, SETTINGS)}},
    ]
    assert len({open_bundle(save(path, each)).revision for each in variants}) == len(variants)


def test_a_damaged_component_is_refused_by_name(path):
    path.write_bytes(path.read_bytes().replace(ARRAYS["floats"].tobytes(), bytes(60), 1))
    with pytest.raises(CheckpointError, match='floats of extra "item" fails its checksum'):
        ragbag.load(path)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_worker_gets_the_components(path, mmap):
    shared = share_model(path, LoadOptions(mmap=mmap))
    components = map_copy(os.dup(shared.descriptor), shared.recipe.placement).components
    np.testing.assert_array_equal(components["extras"]["item"].arrays["floats"], ARRAYS["floats"])
