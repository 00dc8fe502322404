"""Requests that no slice can cut, each just long enough for native code to check whether to stop."""

from contextlib import contextmanager
from functools import cache

import numpy as np

import ragbag
from ragbag import Ragged
from ragbag.core.description import BATCH, TensorInfo
from ragbag.core.requests import encode_request, lookup_request, score_request, top_k_request
from ragbag.formats.parts import ModelParts
from ragbag.graph.builder import Builder
from ragbag.graph.stored import graph_components
from ragbag.kernels import _native
from ragbag.kernels.stopping import SECONDS_BETWEEN_CHECKS
from ragbag.runtime.model import Model
from ragbag.runtime.options import RunOptions
from support.lstms import gru_arrays, lstm_arrays, uniform

DIM, WIDE, ROWS = 8, 2048, 40_000
RNNS = {
    "lstm": lstm_arrays(DIM, 4, layers=2, projection=3),
    "gru": gru_arrays(DIM, 4),
    "both": lstm_arrays(DIM, 4, bidirectional=True),
    "both_stacked": gru_arrays(DIM, 4, layers=2, bidirectional=True),
}


@contextmanager
def checking_always():
    _native.set_milliseconds_between_checks(0)
    try:
        yield
    finally:
        _native.set_milliseconds_between_checks(round(1000 * SECONDS_BETWEEN_CHECKS))


def _attention(b, x):
    return b.make("matmul", b.make("softmax", b.make("matmul", x, b.swap_axes(x, 1, 2))), x)


def _recurrence(b, x):
    names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    weights = {name: b.constant(RNNS["gru"][f"{name}_l0"], name) for name in names}
    initial = b.reshape(b.slice(b.slice(x, 1, 0, 1), 2, 0, 4), (x.shape[0], 4))
    options = {"cell": "gru", "layer": "inner", "weights": tuple(weights), "result": "output"}
    return b.make("recurrent", x, initial, *weights.values(), **options)


def _dense(b, x):
    return b.apply("tanh", b.make("matmul", x, b.with_rank(b.constant(uniform(4, (DIM, 200)), "w"), 3)))


# Each has one input, a history of any length.
GRAPHS = {"attention": _attention, "recurrence": _recurrence, "dense": _dense}


@cache
def _parts():
    arrays = {"item.weight": uniform(1, (ROWS, DIM)), "wide.weight": uniform(2, (5, WIDE))}
    arrays |= {f"{name}.{key}": array for name, rnn in RNNS.items() for key, array in rnn.items()}
    return ragbag.load(arrays)._parts


@cache
def long_model(graph="recurrence", threads=1):
    builder, parts = Builder({"history": TensorInfo("int64", (BATCH, "steps"))}), _parts()
    rows = builder.make("lookup", builder.input("history"), table="item", dim=DIM)
    components = {
        **parts.components,
        **graph_components(builder.finish({"out": GRAPHS[graph](builder, rows)})),
    }
    return Model(ModelParts(parts.tables, parts.features, components, "test"), RunOptions(threads=threads))


def history(steps):
    return np.arange(steps).reshape(1, steps) * 7 % ROWS


def long_bag(ids=20_000):
    return lookup_request({"wide": Ragged(np.arange(ids) % 5, lengths=[ids])}, None, "error")


# By name: the model's graph, and the request.
LONG_CALLS = {
    "bag": ("recurrence", long_bag()),
    **{name: ("recurrence", encode_request(name, history(300), "item", None, True)) for name in RNNS},
    "query": ("recurrence", top_k_request("item", uniform(3, DIM), 5, "dot", None)),
    "filtered query": ("recurrence", top_k_request("item", uniform(3, DIM), 5, "dot", None, range(9000))),
    **{
        f"row with {graph}": (graph, score_request({"history": history(steps)}, None))
        for graph, steps in (("attention", 1000), ("recurrence", 300), ("dense", 4000))
    },
}
