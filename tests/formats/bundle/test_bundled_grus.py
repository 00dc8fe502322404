"""grus.ragbag must load for ever: never write it again. torch computed the states in grus.json."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from xxhash import xxh3_64_hexdigest

import ragbag

BUNDLE = Path(__file__).with_name("grus.ragbag")
EXPECTED = json.loads(BUNDLE.with_suffix(".json").read_text())


@pytest.mark.parametrize("mmap", [False, True])
def test_a_bundle_of_grus_gives_its_recorded_answers(mmap):
    model = ragbag.load(BUNDLE, mmap=mmap)
    assert model.revision == EXPECTED["revision"]
    for name, dtype, tolerance in (("exact", "fp32", 1e-6), ("rounded", "int8", 1e-2)):
        assert (model.rnns[name].cell, model.rnns[name].dtype) == ("gru", dtype)
        state = model.encode(name, EXPECTED["sequences"], table="item")
        np.testing.assert_allclose(state.h, EXPECTED["h"][name], atol=tolerance)


def test_saving_it_again_gives_the_same_bytes(tmp_path):
    ragbag.load(BUNDLE).save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == BUNDLE.read_bytes()


def test_its_revision_is_what_the_specification_says():
    with safe_open(BUNDLE, "numpy") as file:
        assert file.metadata()["ragbag.version"] == "2"
        manifest, grus = json.loads(file.metadata()["ragbag.manifest"]), {}
        for index, gru in enumerate(manifest["grus"]):
            named = {name: file.get_tensor(f"ragbag/gru/{index}/{name}") for name in gru["checksums"]}
            grus[gru["name"]] = {
                name: [a.dtype.name, a.shape, xxh3_64_hexdigest(a.tobytes())] for name, a in named.items()
            }
    tables = {"item": ["fp32", 10, 4, [manifest["storages"][0]["checksums"]]]}
    text = json.dumps([tables, {"item": ["item", None, None]}, {}, ["grus", grus]], sort_keys=True)
    assert xxh3_64_hexdigest(text.encode()) == EXPECTED["revision"]
