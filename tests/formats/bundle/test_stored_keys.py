"""version2_keys.ragbag must load for ever: never write it again. numpy gave the vectors beside it."""

import contextlib
import dataclasses
import json
import struct
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from xxhash import xxh3_64_hexdigest

import ragbag
from ragbag.formats.bundle import write_bundle
from ragbag.formats.components import PlainComponent

BUNDLE = Path(__file__).with_name("version2_keys.ragbag")
EXPECTED = json.loads(BUNDLE.with_suffix(".json").read_text())
REVISION = EXPECTED.pop("revision")

in_memory_and_mapped = pytest.mark.parametrize("mmap", [False, True])


@in_memory_and_mapped
def test_a_bundle_with_keys_gives_its_recorded_answers(mmap):
    model = ragbag.load(BUNDLE, mmap=mmap)
    assert model.revision == REVISION
    for name, answers in EXPECTED.items():
        keys, _, vectors = map(list, zip(*answers, strict=True))
        assert model.lookup({name: keys})[name].tolist() == vectors
    assert model.lookup({"item": ["new"], "user": [0]}).matrix.tolist() == [[0, 0, -31, -310]]
    assert model.top_k("tied", [-1, 0], k=3).ids.tolist() == ["", "007", "größe"]


def test_saving_it_again_gives_the_same_bytes(tmp_path):
    ragbag.load(BUNDLE).save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == BUNDLE.read_bytes()


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def specified_hash(key, seed):
    if isinstance(key, int):
        return mix(key % 2**64 ^ seed)
    state = mix(seed + len(key))
    if len(key) < 8:
        return mix(state ^ int.from_bytes(key, "big"))
    for start in (*range(0, len(key) - 8, 8), len(key) - 8):
        state = mix(state ^ int.from_bytes(key[start : start + 8], "little"))
    return state


def specified_search(key, arrays, seed):
    """The row, and how many buckets were passed on the way."""
    key = key.encode() if isinstance(key, str) else key
    hashed, buckets = specified_hash(key, seed), list(struct.iter_unpack("<5Q6I", arrays["buckets"]))
    for passed in range(128):
        bucket = buckets[((hashed * len(buckets) >> 64) + passed) % len(buckets)]
        for word, row in zip(bucket[:5], bucket[5:10], strict=True):
            if isinstance(key, int):
                is_key = word == key % 2**64
            else:
                stored = arrays["text"][word % 2**40 :].startswith(struct.pack("<H", len(key)) + key)
                is_key = stored and word >> 40 == (hashed >> 5) % 2**24
            if row and is_key:
                return row - 1, passed
        if not bucket[10] >> hashed % 32 & 1:
            break
    return None, passed


def test_its_keys_and_revision_are_what_the_specification_says():
    identities, detours = {}, 0
    with safe_open(BUNDLE, "numpy") as file:
        assert file.metadata()["ragbag.version"] == "2"
        manifest = json.loads(file.metadata()["ragbag.manifest"])
        for index, entry in enumerate(manifest["keys"]):
            prefix, settings = f"ragbag/keys/{entry.get('arrays_of', index)}", entry["settings"]
            arrays = {name: file.get_tensor(f"{prefix}/{name}").tobytes() for name in entry["checksums"]}
            for key, row, _ in EXPECTED[entry["name"]]:
                found, passed = specified_search(key, arrays, settings["seed"])
                assert found == row
                detours += passed
            outlines = {
                name: ["uint8", [len(data)], xxh3_64_hexdigest(data)] for name, data in arrays.items()
            }
            identities[entry["name"]] = [outlines, settings]
    assert detours
    assert [entry.get("arrays_of") for entry in manifest["keys"]] == [None, 0, None, None]
    storages = [[s["dtype"], s["rows"], s["dim"], [s["checksums"]]] for s in manifest["storages"]]
    tables = {table["name"]: storages[table["storage"]] for table in manifest["tables"]}
    features = {f["name"]: [f["table"], f["pooling"], f["padding_id"]] for f in manifest["features"]}
    text = json.dumps([tables, features, {}, ["keys", identities]], sort_keys=True)
    assert xxh3_64_hexdigest(text.encode()) == REVISION


@in_memory_and_mapped
@pytest.mark.parametrize("array", ["buckets", "names", "text"])
def test_a_changed_bit_in_the_keys_is_refused_by_name(tmp_path, mmap, array):
    content = bytearray(BUNDLE.read_bytes())
    content[content.index(ragbag.load(BUNDLE)._parts.keys["item"].arrays[array].tobytes()) + 3] ^= 1
    (tmp_path / "damaged").write_bytes(content)
    with pytest.raises(
        ragbag.CheckpointError, match=f'{array} of the keys of table "item" fails its checksum'
    ):
        ragbag.load(tmp_path / "damaged", mmap=mmap)


def rewritten(path, name="item", settings=None, **arrays):
    """A bundle whose checksums are right, and whose keys are not."""
    parts = ragbag.load(BUNDLE)._parts
    keys = parts.keys["item"]
    changed = {key: change(keys.arrays[key]) for key, change in arrays.items()}
    component = PlainComponent({**keys.arrays, **changed}, keys.settings | (settings or {}))
    write_bundle(dataclasses.replace(parts, components={"keys": {name: component}}), path)
    return path


@pytest.mark.parametrize(
    "change",
    [
        {"name": "absent"},
        *({"settings": each} for each in ({"kind": "float"}, {"kind": []}, {"kind": "int64"}, {"more": 1})),
        *(
            {"settings": each}
            for each in ({"table_rows": 64}, {"unknown_id": 32}, {"seed": -1}, {"count": 99})
        ),
        {"buckets": lambda array: array[:-1]},
        {"buckets": lambda array: array[:0]},
        {"names": lambda array: np.tile(array, 2)},
        {"text": lambda array: array.astype(np.float32)},
    ],
)
def test_keys_that_do_not_fit_are_refused(tmp_path, change):
    with pytest.raises(ragbag.CheckpointError, match="the keys of table"):
        ragbag.load(rewritten(tmp_path / "damaged", **change))


@pytest.mark.parametrize("array", ["buckets", "names", "text"])
def test_arbitrary_bytes_in_the_keys_read_nothing_outside_the_table(tmp_path, array):
    random, keys = np.random.default_rng(0), [key for key, *_ in EXPECTED["item"]]
    for share in (0.02, 0.2, 1):
        noise = {
            array: lambda old, p=share: (
                old ^ random.integers(256, size=len(old), dtype=np.uint8) * (random.random(len(old)) < p)
            )
        }
        model = ragbag.load(rewritten(tmp_path / "noisy", **noise))
        assert set(model.lookup({"item": keys})["item"][:, 0]) <= set(range(32))
        with contextlib.suppress(ragbag.RagbagError):
            assert all(isinstance(key, str) for key in model.top_k("item", [1, 0], k=32).ids)
