"""version2.ragbag must load for ever: never write it again. torch computed the outputs in version2.json."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from xxhash import xxh3_64_hexdigest

import ragbag
from ragbag.graph.layers import recurrent_layers
from ragbag.graph.operators import FUNCTIONS, OPERATORS
from ragbag.graph.stored import graph_in

BUNDLE = Path(__file__).with_name("version2.ragbag")
EXPECTED = json.loads(BUNDLE.with_suffix(".json").read_text())


@pytest.mark.parametrize("mmap", [False, True])
def test_a_version_2_bundle_gives_its_recorded_answers(mmap):
    model = ragbag.load(BUNDLE, mmap=mmap)
    assert model.revision == EXPECTED["revision"]
    assert {name: layer.dtype for name, layer in model.describe().graph.dense.items()} == EXPECTED["dense"]
    assert set(EXPECTED["dense"].values()) == {"fp32", "int8"}
    assert recurrent_layers(graph_in(model._parts.components)) == {"rnn": "int8", "gru": "fp32"}
    assert model.inputs["tags"].ragged
    scores = model.score(EXPECTED["request"])
    assert list(scores) == list(EXPECTED["outputs"])
    for name, expected in EXPECTED["outputs"].items():
        np.testing.assert_allclose(scores[name], expected, atol=3e-3)


def test_saving_it_again_gives_the_same_bytes(tmp_path):
    ragbag.load(BUNDLE).save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == BUNDLE.read_bytes()


def test_its_revision_is_what_the_specification_says():
    with safe_open(BUNDLE, "numpy") as file:
        assert file.metadata()["ragbag.version"] == "2"
        manifest = json.loads(file.metadata()["ragbag.manifest"])

        def arrays(prefix, entry):
            named = {name: file.get_tensor(f"ragbag/{prefix}/0/{name}") for name in entry["checksums"]}
            return {n: [a.dtype.name, a.shape, xxh3_64_hexdigest(a.tobytes())] for n, a in named.items()}

        (lstm,), (graph,) = manifest["lstms"], manifest["graphs"]
        lstms, graphs = {"rnn": arrays("lstm", lstm)}, {"graph": [arrays("graph", graph), graph["settings"]]}
    storages = [[s["dtype"], s["rows"], s["dim"], [s["checksums"]]] for s in manifest["storages"]]
    tables = {table["name"]: storages[table["storage"]] for table in manifest["tables"]}
    features = {f["name"]: [f["table"], f["pooling"], f["padding_id"]] for f in manifest["features"]}
    text = json.dumps([tables, features, lstms, ["graphs", graphs]], sort_keys=True)
    assert xxh3_64_hexdigest(text.encode()) == EXPECTED["revision"]


def test_the_specification_lists_every_operator():
    text = (Path(__file__).parents[3] / "docs/bundle.md").read_text().partition("### The graph")[2]
    assert [name for name in (*OPERATORS, *FUNCTIONS) if f"`{name}`" not in text] == []
