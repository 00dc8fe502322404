"""A stored graph is rebuilt and checked on reading, so right checksums do not make a wrong one load."""

import contextlib
import copy
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ragbag
from ragbag import CheckpointError, InvalidRequest
from ragbag.formats.bundle import write_bundle
from ragbag.formats.components import PlainComponent
from ragbag.graph.operators import FUNCTIONS, OPERATORS
from ragbag.graph.stored import graph_components, graph_in

SAMPLE = Path(__file__).parents[1] / "formats/bundle/version2.ragbag"
REQUEST = json.loads(SAMPLE.with_suffix(".json").read_text())["request"]


@pytest.fixture(scope="module")
def parts():
    return ragbag.load(SAMPLE)._parts


@pytest.fixture(scope="module")
def load_changed(parts, tmp_path_factory):
    """Takes a function that changes the graph's description and arrays in place."""
    path, stored = tmp_path_factory.mktemp("stored") / "bundle", parts.components["graphs"]["graph"]

    def load(change):
        graph, arrays = copy.deepcopy(stored.settings), dict(stored.arrays)
        change(graph, arrays)
        components = {**parts.components, "graphs": {"graph": PlainComponent(arrays, graph)}}
        write_bundle(dataclasses.replace(parts, components=components), path)
        return ragbag.load(path)

    return load


def first(graph, op):
    return next(node for node in graph["nodes"] if node["op"] == op)


def weight_of(graph, op):
    return str(first(graph, op)["inputs"][-1])


def test_storing_a_restored_graph_changes_nothing(parts):
    once = graph_components(graph_in(parts.components))
    twice = graph_components(graph_in(once))
    assert twice["graphs"]["graph"].settings == once["graphs"]["graph"].settings
    np.testing.assert_equal(twice["graphs"]["graph"].arrays, once["graphs"]["graph"].arrays)


def with_deep_size(graph, depth):
    size, long_name = 1, {"sum": [[1, *["batch"] * 20]]}
    for _ in range(depth):
        size = {"sum": [[1, ["floordiv", size, long_name], "batch"], [1]]}
    graph["conditions"].append({"margin": size, "text": ""})


DAMAGE = {
    "unknown operator": (lambda g, a: first(g, "linear").update(op="eval"), '"eval" has operands'),
    "cycle": (lambda g, a: first(g, "linear").update(inputs=[len(g["nodes"]) - 1]), "has not made"),
    "negative node": (lambda g, a: g["outputs"][0].update(node=-1), "has not made"),
    "no output": (lambda g, a: g["outputs"].clear(), "outputs are not valid"),
    "same name": (lambda g, a: g["inputs"].append(g["inputs"][0]), "two inputs have one name"),
    "bad text": (lambda g, a: g["outputs"][0].update(name="\ud800"), "malformed"),
    "missing table": (
        lambda g, a: first(g, "ragged_bag")["attrs"].update(table="x"),
        '"x", which is missing',
    ),
    "other table": (lambda g, a: first(g, "ragged_bag")["attrs"].update(table="item"), "wide, not"),
    "padding": (lambda g, a: first(g, "ragged_bag")["attrs"].update(padding_id=10**6), "no row"),
    "missing array": (lambda g, a: a.pop(weight_of(g, "linear")), "malformed"),
    "short array": (lambda g, a: a.update({weight_of(g, "recurrent"): np.ones(1, "f4")}), "do not fit"),
    "bytes": (lambda g, a: a.update({weight_of(g, "linear"): np.ones(1, "u1")}), "uint8"),
    "free symbol": (lambda g, a: g["conditions"].append({"margin": {"sum": [[-1, "n"]]}, "text": ""}), '"n"'),
    "no batch": (
        lambda g, a: g["conditions"].append({"margin": {"sum": [[-8, "batch"]]}, "text": "x"}),
        "needs x",
    ),
    "deep size": (lambda g, a: with_deep_size(g, 45), "too long"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_refused_by_name(load_changed, name):
    change, message = DAMAGE[name]
    with pytest.raises(CheckpointError, match=f"graph is damaged: .*{message}"):
        load_changed(change)


def test_a_manifest_nested_past_the_limit_is_damage(load_changed):
    with pytest.raises(CheckpointError, match="damaged: its manifest nests its values over 200 deep"):
        load_changed(lambda graph, _: with_deep_size(graph, 150))


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places(value[key])]]


numbers = st.integers(-2, 70) | st.sampled_from([2**31, 2**39, 2**63, -(2**63), 10**30])
words = st.sampled_from([*OPERATORS, *FUNCTIONS, "constant", "batch", "item", "tag", "max", "gru", "", "\n"])
sizes = st.builds(lambda a, b: {"sum": [[a, "batch"], [b]]}, numbers, numbers)
anything = st.one_of(
    numbers, words, sizes, st.none(), st.booleans(), st.floats(), st.lists(numbers | sizes, max_size=4)
)


def assert_refused_or_sound(load_changed, change):
    try:
        model = load_changed(change)
    except CheckpointError:
        return
    with contextlib.suppress(InvalidRequest):
        scores = model.score(REQUEST)
        assert {name: value.ndim for name, value in scores.items()} == {
            name: len(info.shape) for name, info in model.outputs.items()
        }


@settings(max_examples=300)
@given(st.data())
def test_any_change_to_the_description_is_refused_or_sound(load_changed, data):
    def change(graph, _):
        every = places(graph)
        holder, key = every[data.draw(st.integers(0, len(every) - 1))]
        alike = {int: numbers, str: words}.get(type(holder[key]), anything)
        if data.draw(st.integers(0, 9)):
            holder[key] = data.draw(st.one_of(alike, anything))
        else:
            del holder[key]

    assert_refused_or_sound(load_changed, change)


@settings(max_examples=80)
@given(st.data())
def test_any_change_to_an_array_is_refused_or_sound(load_changed, data):
    def change(_, arrays):
        name = data.draw(st.sampled_from(sorted(arrays)))
        old = arrays[name]
        noise = np.random.default_rng(data.draw(st.integers(0, 99))).bytes(old.nbytes)
        scrambled = np.frombuffer(noise, old.dtype).reshape(old.shape)
        others = [scrambled, old.T, old.ravel(), old.ravel()[:0], old[None], np.ones(old.shape, "i8")]
        arrays[name] = others[data.draw(st.integers(0, len(others) - 1))]

    assert_refused_or_sound(load_changed, change)


def test_a_bundle_of_two_graphs_is_refused(parts, tmp_path):
    stored = parts.components["graphs"]["graph"]
    write_bundle(
        dataclasses.replace(parts, components={"graphs": {"graph": stored, "b": stored}}), tmp_path / "b"
    )
    with pytest.raises(CheckpointError, match="more than one"):
        ragbag.load(tmp_path / "b")
