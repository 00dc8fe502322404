"""A damaged or hostile graph is refused, or else works. It never provokes another exception."""

import copy
import json
import random
import zipfile
from collections import Counter

import pytest
import torch
from support.exported import Function, Lowered, save_function
from support.rankers import RANKERS

from ragbag import CheckpointError, InvalidRequest
from ragbag.formats.checkpoint import read_checkpoint
from ragbag.graph.errors import UnsupportedGraph
from ragbag.graph.exported import context, lower
from ragbag.graph.exported.formulas import parse
from ragbag.graph.exported.registry import RULES
from ragbag.graph.sizes import evaluate

MUTATIONS = 60
S = "Symbol('s1', positive=True, integer=True)"
ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    -7,
    2**31,
    2**39,
    2**63,
    -(2**70),
    0.5,
    float("nan"),
    "",
    "x",
    [],
    {},
    [[]],
    [-1] * 9,
]


class Editable:
    def __init__(self, path):
        with zipfile.ZipFile(path) as archive:
            self._records = {name: archive.read(name) for name in archive.namelist()}
        self._name = next(name for name in self._records if name.endswith("models/model.json"))

    def document(self):
        return json.loads(self._records[self._name])

    def write(self, document, path):
        text = document if isinstance(document, str) else json.dumps(document)
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in (self._records | {self._name: text}).items():
                archive.writestr(name, data)
        return path


def places(tree):
    """Each container with each of its keys, but for the parts that are never read."""
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if key not in ("metadata", "device", "strides"):
            yield tree, key
            if isinstance(item, dict | list):
                yield from places(item)


def mutate(document, rng):
    nodes = document["graph_module"]["graph"]["nodes"]
    node, other = rng.choice(nodes), rng.choice(nodes)
    every = list(places(rng.choice([document, node, node])))
    container, key = rng.choice(every)
    numbers = [(c, k) for c, k in places(nodes) if type(c[k]) is int and k != "kind"]
    match rng.randrange(8):
        case 0:
            container[key] = copy.deepcopy(rng.choice(ODD))
        case 1:
            del container[key]
        case 2:
            source, at = rng.choice(every)
            container[key] = copy.deepcopy(source[at])
        case 3:
            node["target"] = f"torch.ops.aten.{rng.choice(sorted(RULES))}.default"
        case 4:
            rng.choice(node["inputs"])["arg"] = rng.choice(other["outputs"] or [{"as_none": True}])
        case 5:
            nodes.insert(rng.randrange(len(nodes)), nodes.pop(nodes.index(node)))
        case _:
            container, key = rng.choice(numbers)
            container[key] = rng.choice([each for each in ODD if type(each) is int])


@pytest.mark.parametrize("name", ["dlrm", "din", "lstm"])
def test_mutated_graph_is_refused_or_works(name, tmp_path):
    ranker, outcomes = RANKERS[name], Counter()
    archive = Editable(ranker.archive)
    for seed in range(MUTATIONS):
        document = archive.document()
        mutate(document, random.Random(seed))
        path = archive.write(document, tmp_path / "m.pt2")
        try:
            Lowered(path)(ranker.request())
            outcomes["works"] += 1
        except (CheckpointError, UnsupportedGraph, InvalidRequest) as error:
            outcomes[type(error).__name__] += 1
    assert min(outcomes[kind] for kind in ("works", "CheckpointError", "UnsupportedGraph")) > 2


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    net = Function(lambda m, x: x.relu())
    return Editable(save_function(tmp_path_factory.mktemp("small") / "m.pt2", net, {"x": torch.randn(3, 4)}))


def call(target, output="relu", **arguments):
    kinds = {int: "as_int", list: "as_ints"}
    inputs = [
        {
            "name": name,
            "arg": {"as_tensor": {"name": value}} if isinstance(value, str) else {kinds[type(value)]: value},
        }
        for name, value in arguments.items()
    ]
    outputs = [{"as_tensor": {"name": output}}]
    return {
        "target": f"torch.ops.aten.{target}.default",
        "inputs": inputs,
        "outputs": outputs,
        "metadata": {},
    }


X = "inputs_x"
HOSTILE = {
    "many calls": [call("relu", self=X)] * 6000,
    "long chain of views": [
        call("neg", self=X),
        *[call("flatten", self="relu", start_dim=1), call("neg_", self="relu")] * 200,
    ],
    "huge triangle": [call("triu_indices", row=10**6, col=10**6)],
    "huge window": [call("unfold", self=X, dimension=0, size=2**38, step=1)],
    "huge pool": [call("adaptive_avg_pool1d", self=X, output_size=[2**38])],
    "huge count": [call("max_pool1d", self=X, kernel_size=[2**30], padding=[2**31])],
    "negative size": [call("zeros", size=[3, -4])],
}


@pytest.mark.parametrize("case", HOSTILE)
def test_graph_that_asks_for_endless_work_is_refused(small, tmp_path, monkeypatch, case):
    monkeypatch.setattr(context, "MAX_STEPS", 5000)
    document = small.document()
    document["graph_module"]["graph"]["nodes"] = HOSTILE[case]
    with pytest.raises(UnsupportedGraph, match=r"5,000 steps|far larger than|at least 0"):
        lower(read_checkpoint(small.write(document, tmp_path / "m.pt2")))


def test_a_cycle_and_deep_nesting_are_refused(small, tmp_path):
    cyclic, nested = small.document(), small.document()
    cyclic["graph_module"]["graph"]["nodes"] = [call("relu", self="relu")]
    with pytest.raises(CheckpointError, match='uses "relu" before anything computes it'):
        read_checkpoint(small.write(cyclic, tmp_path / "m.pt2"))
    nested["graph_module"]["module_call_graph"][0]["signature"]["in_spec"] = "[" * 100_000
    for document in (nested, "[" * 100_000):
        with pytest.raises(CheckpointError, match="past a limit on checkpoints: it nests its"):
            lower(read_checkpoint(small.write(document, tmp_path / "m.pt2")))


@pytest.mark.parametrize(
    ("formula", "at_ten"),
    [
        (f"Add(Mul(Integer(2), {S}), Integer(-1), {S})", 29),
        (f"FloorDiv(Add({S}, Integer(1)), Integer(3))", 3),
        (f"Max(Integer(1), Min(Integer(5), PythonMod({S}, Integer(7))))", 3),
        (f"Pow({S}, Integer(2))", 100),
    ],
)
def test_size_formulas_are_parsed(formula, at_ten):
    assert evaluate(parse(formula), {"s1": 10}) == at_ten


@pytest.mark.parametrize(
    "formula",
    [
        *("", "print(1)", "Add()", f"Add({S}", f"{S})", f"{S} + 1", f"FloorDiv({S}, Integer(0))"),
        *(
            f"Pow({S}, Integer(99))",
            "Add(" * 50 + S + ")" * 50,
            "Pow(" * 19 + "Integer(99)" + ", Integer(8))" * 19,
        ),
    ],
)
def test_formulas_outside_the_grammar_have_no_value(formula):
    assert parse(formula) is None
