"""Well-formed files whose depth, sharing or count is out of all proportion."""

import bz2
import io
import json
import os
import pickle
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import T, saved
from support.mutants import KINDS, opcodes, with_header, wrapped

import ragbag
from ragbag import CheckpointError
from ragbag.formats import limits
from ragbag.formats.checkpoint import read_checkpoint
from ragbag.formats.checkpoint.tensors import covers

ARRAY = pickle.dumps(T, 3)[2:-1]
DEEP_JSON = b"[" * 100_000 + b"]" * 100_000


def capped(*arguments):
    here = Path(__file__)
    paths = os.pathsep.join(filter(None, [str(here.parents[2]), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, here.with_name("capped.py"), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": paths})
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def beside_a_table(value, key=b"X\x01\0\0\0x"):
    return b"\x80\x04}" + opcodes("item") + ARRAY + b"s" + key + value + b"s."


def zipped(records, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        for name, content in records.items():
            archive.writestr(name, content)
    return stream.getvalue()


def container(header):
    return struct.pack("<Q", len(header)) + header


def views_of_one_value():
    torch.save({f"t{at}": torch.zeros(1, 1).expand(4096, 4096) for at in range(100)}, stream := io.BytesIO())
    return stream.getvalue()


def hostile_files():
    """By name, each with a part of its refusal, or None if its table loads."""
    deep_key = beside_a_table(b"N", key=b"N" + b"\x85" * 500_000)
    colliding = b"".join(opcodes(at * (2**61 - 1)) + b"N" for at in range(1, 60_000))
    endless = b"\x80\x04" + b"N0" * 5_000_000
    yield "deep key", deep_key, "nests its values over 5,000 deep"
    yield "deep key in a zip", zipped({"a/data.pkl": deep_key}), "over 5,000 deep"
    yield "deep script", zipped({"a/data.pkl": deep_key, "a/constants.pkl": b""}), "over 5,000 deep"
    yield "deep dcp/.metadata", deep_key, "over 5,000 deep"
    yield "deep marks", b"\x80\x04" + b"(" * 1_000_000, "over 5,000 deep"
    yield "shared key", beside_a_table(b"N", key=b"N" + wrapped("tuple", 60, width=2)), None
    yield "shared member", beside_a_table(b"N" + wrapped("tuple", 60, width=2) + wrapped("set", 1)), None
    yield "shared config", beside_a_table(b"N" + wrapped("dict", 40, width=2)), None
    yield "shared table", beside_a_table(ARRAY + wrapped("dict", 40, width=2)), "repeats its shared values"
    yield "colliding keys", beside_a_table(b"(" + colliding + b"d"), None
    yield "long key", beside_a_table(ARRAY, key=opcodes("k" * 10**6)), "over 4,096 characters"
    for kind in KINDS:
        yield f"deep {kind}", beside_a_table(ARRAY + wrapped(kind, 6_000)), "past a limit"
    yield "endless joblib", zlib.compress(endless), "steps to parse"
    yield "bomb", bz2.compress(b"\x80\x04") + bz2.compress(bytes(1 << 22)) * 200, "unpacks to over"
    yield "views", views_of_one_value(), "bytes of weights"
    yield "deep safetensors", container(b'{"a":' + DEEP_JSON + b"}"), "over 200 deep"
    yield "wide safetensors", container(b'{"a":[' + b"[]," * 6_000_000 + b"0]}"), "over 10,000,000 values"
    axes = json.dumps({"a": {"dtype": "U8", "shape": [1] * 100_000, "data_offsets": [0, 1]}}).encode()
    yield "axes", container(axes) + b"0", "over 64 axes"
    yield "deep.index.json", b'{"weight_map":' + DEEP_JSON + b"}", "over 200 deep"
    weights = {"a/archive_format": "pt2", "a/data/weights/model_weights_config.json": '{"config": {}}'}
    yield "deep archive", zipped(weights | {"a/models/model.json": DEEP_JSON}), "over 200 deep"
    header = b"{'descr': " + b"(" * 9000
    yield (
        "deep npz",
        zipped({"a.npy": b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header}),
        "header",
    )
    one = zipped({"a.npy": b""})
    start, end = one.index(b"PK\x01\x02"), one.index(b"PK\x05\x06")
    directory = one[start:end] * 300_000
    last = one[end : end + 12] + struct.pack("<IIH", len(directory), start, 0)
    yield "records", one[:start] + directory + last, "over 250,000 tensors or records"


def test_hostile_files_get_a_refusal_or_an_answer_within_the_caps(tmp_path):
    expected = {}
    for name, content, refusal in hostile_files():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
        expected[name] = refusal
    found = capped("load", *(tmp_path / name for name in expected))
    for (name, refusal), outcome in zip(expected.items(), found, strict=True):
        assert outcome == ["item"] if refusal is None else refusal in outcome, (name, outcome)


def test_mutants_of_every_form_give_a_model_or_a_refusal_within_the_caps(samples):
    counts = capped("fuzz", samples, os.environ.get("FUZZ_SEED", 0), os.environ.get("FUZZ_CASES", 96))
    assert counts.keys() == {"loaded", "limit", "refused"}


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("limits.MAX_OBJECTS", [[] for _ in range(20_000)], "over 1,000 containers"),
        ("checkpoint.walk.MAX_SEARCHED", [[[at]] for at in range(1001)], "over 1,000 arrays"),
        ("limits.MAX_TENSORS", [T[:] for _ in range(1001)], "over 1,000 tensors"),
    ],
)
def test_sheer_count_meets_its_limit(tmp_path, monkeypatch, limit, value, message):
    (tmp_path / "model.pkl").write_bytes(pickle.dumps({"item": T, "many": value}))
    assert "item" in read_checkpoint(tmp_path / "model.pkl").tables
    module, _, name = limit.rpartition(".")
    monkeypatch.setattr(sys.modules[f"ragbag.formats.{module}"], name, 1000)
    with pytest.raises(CheckpointError, match=message):
        read_checkpoint(tmp_path / "model.pkl")


@pytest.mark.parametrize(
    ("old", "new"),
    [(b'id\\":null', b'id\\":[[]]'), (b'id\\":null', b'id\\":9999'), (b'ing\\":null', b'ing\\":true')],
)
def test_a_bundle_with_a_valid_checksum_over_invalid_features_is_refused(tmp_path, old, new):
    ragbag.load({"item": T}).save(path := tmp_path / "model.ragbag")
    path.write_bytes(with_header(path.read_bytes(), lambda header: header.replace(old, new)))
    with pytest.raises(CheckpointError, match="its features do not match"):
        ragbag.load(path)


def test_a_live_mapping_that_repeats_a_table_without_end_is_refused():
    shared = T
    for _ in range(40):
        shared = {"a": shared, "b": shared}
    with pytest.raises(CheckpointError, match="repeats its shared values"):
        ragbag.load(shared)


def test_ordinary_data_beside_a_table_meets_no_limit(tmp_path):
    chain = None
    for _ in range(160):
        chain = [chain]
    data = {
        "pairs": {(at, (at, "x")): at for at in range(2000)},
        "uuids": {2**100 + at: at for at in range(2000)},
        "sentences": {"word " * 5000: 1},
        "tags": frozenset({("a", 1)}),
        "chain": chain,
        "mask": torch.ones(1, 1).expand(10**5, 10**5),
    }
    path = saved({"item": torch.tensor(T), "data": data}, tmp_path / "model.pt", pickle_protocol=4)
    assert list(ragbag.load(path).tables) == ["item"]


def test_punctuation_inside_strings_is_no_structure():
    value = {'\\"' + "[" * 300: ["\\", "{" * 300]}
    assert limits.load_json(json.dumps(value)) == value


BOXES = st.tuples(*[st.tuples(st.integers(0, 2), st.integers(0, 2))] * 2)


@given(extra=st.lists(BOXES, max_size=2), kept=st.sets(st.sampled_from([(0, 0), (0, 1), (1, 0), (1, 1)])))
def test_pieces_cover_a_tensor_only_if_each_value_is_in_exactly_one(extra, kept):
    boxes, counts = [*extra, *((corner, (1, 1)) for corner in kept)], np.zeros((4, 4), int)
    for (top, left), (height, width) in boxes:
        counts[top : top + height, left : left + width] += 1
    assert covers((2, 2), boxes) == bool((counts[:2, :2] == 1).all() and counts.sum() == 4)
