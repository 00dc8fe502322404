"""Every pass and step together, against numpy. Nothing in this folder needs torch."""

import numpy as np
import pytest
from support.graphs import INPUTS, executor, interpret, random_graph, random_inputs

from ragbag import Ragged
from ragbag.core.requests import score_request
from ragbag.graph.rows import why_rows_depend
from ragbag.graph.simplify import simplify

SEEDS = range(40)


def assert_answers(graph, got, inputs):
    values = interpret(graph.outputs.values(), INPUTS, inputs)
    for name, node in graph.outputs.items():
        np.testing.assert_array_equal(got[name], values[node], strict=True, err_msg=name)


def first_row_everywhere(value):
    if not isinstance(value, Ragged):
        return value[0, ...], value[:1].repeat(len(value), axis=0)
    bag = value.values[: value.lengths[0]]
    return bag, Ragged(np.tile(bag, len(value)), lengths=[len(bag)] * len(value))


@pytest.mark.parametrize("spares_batch", [True, False])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_gives_numpys_answers_merged_and_shared(seed, spares_batch):
    graph, rng = random_graph(seed, spares_batch=spares_batch), np.random.default_rng(seed)
    runner = executor(simplify(graph))
    requests = [random_inputs(rng, batch, length) for batch, length in ((3, 5), (4, 3), (7, 5))]
    calls = [runner.prepare(score_request(inputs, None)) for inputs in requests]
    for inputs, got in zip(requests, runner.run(calls, 2), strict=True):
        assert_answers(graph, got, inputs)

    inputs, shared = requests[2], {}
    for name in rng.choice(list(INPUTS), 3, replace=False).tolist():
        shared[name], inputs[name] = first_row_everywhere(inputs[name])
    own = {name: value for name, value in inputs.items() if name not in shared}
    assert_answers(graph, runner.execute(score_request(own, shared), 1), inputs)


def test_the_random_graphs_cover_both_ways_of_running():
    reasons = [why_rows_depend(random_graph(seed, spares_batch=seed % 2)) for seed in range(20)]
    assert reasons.count(None) >= 8
    assert len(set(reasons)) >= 4
