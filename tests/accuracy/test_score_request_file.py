import json
import subprocess
import sys

import numpy as np
import pytest

from ragbag import InvalidRequest, KeyedRagged, NotFound, Ragged
from ragbag.accuracy.request_file import read_placed_score_requests, read_score_requests
from ragbag.core.description import BATCH, GraphInfo, TensorInfo

GRAPH = GraphInfo(
    inputs={
        "user": TensorInfo("int64", (BATCH,)),
        "price": TensorInfo("float32", (BATCH, 1)),
        "tags": TensorInfo("int64", (BATCH,), ragged=True, group="sparse"),
    },
    outputs={},
    dense={},
)
INPUTS, SHARED = {"price": [[0.5], [2]], "tags": [[3, 1], []]}, {"user": 7}
LINE = json.dumps({"inputs": INPUTS, "shared": SHARED})


def as_lists(values):
    def plain(value):
        if isinstance(value, Ragged):
            return [bag.tolist() for bag in np.split(value.values, np.cumsum(value.lengths)[:-1])]
        return value.tolist()

    return {name: plain(value) for name, value in values.items()}


def read(tmp_path, text):
    path = tmp_path / "requests.jsonl"
    path.write_text(text)
    return read_score_requests(path, GRAPH)


@pytest.mark.parametrize("request_", [{"inputs": INPUTS, "shared": SHARED}, {**INPUTS, "shared": SHARED}])
def test_a_request_may_choose_out_of_range_except_in_a_check(request_):
    records = [request_, request_ | {"out_of_range": "skip"}, request_ | {"out_of_range": "error"}]

    def skips(**default):
        requests = read_placed_score_requests(records, GRAPH, **default)
        return [request.skip_out_of_range for request in requests.values()]

    assert skips(out_of_range="error") == [False, True, False]
    assert skips(out_of_range="skip") == [True, True, False]
    assert skips() == [False, False, False]
    with pytest.raises(InvalidRequest, match="out_of_range"):
        read_placed_score_requests([request_ | {"out_of_range": "wrap"}], GRAPH, out_of_range="error")


@pytest.mark.parametrize(
    "line",
    [
        LINE,
        json.dumps([{"inputs": INPUTS, "shared": SHARED, "output": [0.1, 0.2]}], indent=1),
        json.dumps({**INPUTS, "shared": SHARED}),
        json.dumps({"price": INPUTS["price"], "sparse": {"tags": INPUTS["tags"]}, "shared": SHARED}),
        LINE.replace("7", '"7"').replace("3", "3.0").replace("0.5", '"5e-1"'),
    ],
)
def test_a_request_reads_the_same_in_every_form(tmp_path, line):
    [request] = read(tmp_path, line)
    assert (as_lists(request.inputs), as_lists(request.shared)) == (INPUTS, SHARED)
    assert request.shared["user"].dtype.kind == "i"


def test_bags_may_carry_weights():
    [own, shared] = read_score_requests(
        [
            {**INPUTS, "tags": {"ids": [[3, 1], []], "weights": [[0.5, 2], []]}, "shared": SHARED},
            {"price": [[1]], "shared": {**SHARED, "tags": {"ids": [3, 1], "weights": [0.5, 2]}}},
        ],
        GRAPH,
    )
    assert (own.inputs["tags"].lengths.tolist(), own.inputs["tags"].weights.tolist()) == ([2, 0], [0.5, 2])
    assert (shared.shared["tags"].lengths.tolist(), shared.shared["tags"].weights.tolist()) == ([2], [0.5, 2])


def test_requests_in_memory_may_hold_arrays_and_keyed_bags():
    sparse = KeyedRagged(["tags"], [3], lengths=[1])
    [request] = read_score_requests(
        {"user": np.array([7]), "price": np.ones((1, 1)), "sparse": sparse}, GRAPH
    )
    assert request.inputs["sparse"] is sparse


def test_a_graph_may_name_its_own_input_inputs():
    graph = GraphInfo({"inputs": TensorInfo("float32", (BATCH,))}, {}, {})
    requests = read_score_requests([{"inputs": [1.5]}, {"inputs": {"inputs": [1.5]}}], graph)
    assert [as_lists(request.inputs) for request in requests] == [{"inputs": [1.5]}] * 2


def test_requests_on_one_line_are_all_kept(tmp_path):
    path = tmp_path / "requests.jsonl"
    path.write_text(LINE * 3)
    assert len(read_placed_score_requests(path, GRAPH)) == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (LINE[:-1], "not valid JSON"),
        ("7", "must be an object"),
        ('{"inputs": [1]}', '"inputs" must be an object'),
        (LINE.replace("price", "prise"), 'Did you mean "price"'),
        (json.dumps(INPUTS), 'lacks "user"'),
        (json.dumps({"inputs": INPUTS, **SHARED}), '"user" must be inside'),
        (LINE.replace("7", "7.5"), "7.5 is not a whole number"),
        (LINE.replace("7", '"tt7"'), "If it is a key, load its table with keys="),
        (LINE.replace("0.5", "null"), "null is not a number"),
        (LINE.replace("0.5", '"0,5"'), '"0,5" is not a number'),
        (LINE.replace("[[3, 1], []]", '{"ids": [[3, 1]], "weights": [[1]]}'), "shaped as the ids"),
        (LINE.replace("[[3, 1], []]", '{"values": [3]}'), '"ids" and "weights"'),
        (LINE.replace("0.5", "[" * 200 + "]" * 200), "nested too deeply"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises((InvalidRequest, NotFound), match=f'requests.jsonl", line 2: .*{message}'):
        read(tmp_path, f"{LINE}\n{line}\n")


def test_an_empty_file_is_refused(tmp_path):
    with pytest.raises(InvalidRequest, match="holds no requests"):
        read(tmp_path, "\n")


def test_reading_requests_imports_no_torch():
    code = "import sys, ragbag.accuracy.request_file; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
