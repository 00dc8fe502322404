"""Which reloads count as breaking."""

from dataclasses import replace

import numpy as np
import pytest
from support.lstms import gru_arrays, lstm_arrays, named

import ragbag
from ragbag.core.description import GraphInfo, TensorInfo
from ragbag.server.breaking import breaking_changes, summary

KEYS = {"keys": {"item": ["w", "x", "y", "z"]}}


def described(shape=(4, 2), layer=None, **options):
    arrays = {"item.weight": np.ones(shape), **named("rnn", lstm_arrays(2, 3) if layer is None else layer)}
    return ragbag.load(arrays, **options).describe()


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ({}, {"shape": (9, 2), "dtype": "fp32", "pooling": "mean"}, []),
        ({}, {"features": {"seen": ragbag.Feature("item")}}, []),
        (KEYS, {"shape": (2, 2), "keys": {"item": ["p", "q"]}, "unknown_id": 0}, []),
        ({"features": {"seen": ragbag.Feature("item")}}, {}, ['feature "seen" is gone']),
        ({}, {"shape": (3, 5)}, ['feature "item" has width 5, not 2', 'feature "item" has 3 rows, not 4']),
        ({}, {"pooling": "none"}, ['feature "item" has pooling none, not sum']),
        ({}, KEYS, ['feature "item" takes string keys, not rows']),
        (KEYS | {"unknown_id": 0}, KEYS, ['feature "item" has no row for unknown keys']),
        ({}, {"layer": {}}, ['recurrent layer "rnn" is gone']),
        ({}, {"layer": gru_arrays(2, 3)}, ['recurrent layer "rnn" has cell gru, not lstm']),
        ({}, {"layer": lstm_arrays(2, 4)}, ['recurrent layer "rnn" has hidden_size 4, not 3']),
    ],
)
def test_tables_and_layers(old, new, changes):
    assert breaking_changes(described(**old), described(**new)) == changes


def ids(*sizes, **traits):
    return TensorInfo("int64", ("batch", *sizes), **traits)


@pytest.mark.parametrize(
    ("change", "changes"),
    [
        ({"inputs": {"x": ids("s77", "s2")}, "outputs": {"y": ids(2), "z": ids()}}, []),
        (
            {"inputs": {"x": ids(8, 3)}},
            ['input "x" of score is int64 [batch, 8, 3], not int64 [batch, ?, 3]'],
        ),
        ({"inputs": {"w": ids()}}, ['input "x" of score is gone', 'score needs the new input "w"']),
        (
            {"inputs": {"x": ids(ragged=True, keys=("item",))}},
            ['input "x" of score is bags of keys [batch], not int64 [batch, ?, 3]'],
        ),
        ({"outputs": {"y": ids("s0")}}, ['output "y" of score is int64 [batch, ?], not int64 [batch, 2]']),
        ({"fault": "an operator is not supported."}, ["it cannot score"]),
    ],
)
def test_graphs(change, changes):
    plain, graph = described(), GraphInfo({"x": ids("s0", 3)}, {"y": ids(2)}, {})
    old, new = replace(plain, graph=graph), replace(plain, graph=replace(graph, **change))
    assert breaking_changes(old, new) == changes
    assert breaking_changes(plain, new) == []


def test_a_summary_of_many_changes_stays_short():
    assert summary(list("abcdefg")) == "a; b; c; d; e; and 2 more"
