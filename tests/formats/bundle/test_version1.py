"""version1.ragbag must load for ever: never write it again. torch computed version1.json from its weights."""

import json
from pathlib import Path

import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest

import ragbag

BUNDLE = Path(__file__).with_name("version1.ragbag")
EXPECTED = json.loads(BUNDLE.with_suffix(".json").read_text())


@pytest.mark.parametrize("mmap", [False, True])
def test_a_version_1_bundle_gives_its_recorded_answers(mmap):
    model = ragbag.load(BUNDLE, mmap=mmap)
    assert model.revision == EXPECTED["revision"]
    assert {name: info.dtype for name, info in {**model.tables, **model.lstms}.items()} == EXPECTED["dtypes"]
    assert model.describe().assumed_pooling == {"user", "item", "hour", "tied"}
    assert list(model.features) == list(EXPECTED["lookup"])
    for feature, expected in EXPECTED["lookup"].items():
        np.testing.assert_allclose(model.lookup({feature: EXPECTED["bags"]})[feature], expected, atol=1e-6)
    for name, tolerance in (("exact", 1e-6), ("rnn", 5e-3)):
        state = model.encode(name, EXPECTED["sequences"], table="item")
        np.testing.assert_allclose(state.h, EXPECTED["h"][name], atol=tolerance)


def test_saving_it_again_gives_the_same_bytes(tmp_path):
    ragbag.load(BUNDLE).save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == BUNDLE.read_bytes()


def test_a_new_bundle_is_what_the_specification_says(tmp_path):
    table = np.random.default_rng(0).normal(size=(100_000, 15)).astype(np.float32)
    ragbag.load({"small": table[:3], "item": table}).save(tmp_path / "bundle")
    content = (tmp_path / "bundle").read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    stated = header["__metadata__"]["ragbag.checksum"]
    assert xxh3_64_hexdigest(content[8:start].replace(stated.encode(), b"0" * 16)) == stated

    manifest = json.loads(header["__metadata__"]["ragbag.manifest"])
    index = manifest["tables"][1]["storage"]
    first, last = (start + offset for offset in header[f"ragbag/table/{index}"]["data_offsets"])
    assert first % 64 == 0
    rows = np.frombuffer(content[first:last], [("codes", "u1", 15), ("scale", "<f4"), ("bias", "<f4")])
    np.testing.assert_allclose(
        rows["codes"] * rows["scale"][:, None] + rows["bias"][:, None], table, atol=0.02
    )
    step = 2**20 // rows.itemsize
    checksums = [xxh3_64_hexdigest(rows[at : at + step].tobytes()) for at in range(0, len(rows), step)]
    assert len(checksums) == 3
    assert manifest["storages"][index] == {
        "dtype": "int8",
        "rows": 100_000,
        "dim": 15,
        "checksums": "".join(checksums),
    }
