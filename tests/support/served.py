"""A model with one of everything, random requests for it, and a comparison of results."""

from collections.abc import Mapping
from functools import cache

import numpy as np
from hypothesis import strategies as st

import ragbag
from ragbag.core.requests import encode_request, lookup_request, top_k_request
from support.bags import T
from support.lstms import gru_arrays, lstm_arrays, random_state, uniform

ROWS = 40


@cache
def served_model():
    arrays = {"T.weight": T, "item.weight": uniform(1, (ROWS, 8)), "wide.weight": uniform(2, (ROWS, 128))}
    rnns = {"rnn": lstm_arrays(8, 6, layers=2, projection=3), "both": lstm_arrays(8, 5, bidirectional=True)}
    rnns["stacked_gru"] = gru_arrays(8, 3, layers=2)
    arrays |= {f"{name}.{key}": array for name, rnn in rnns.items() for key, array in rnn.items()}
    clicked = ragbag.Feature("item", pooling="mean", padding_id=0)
    return ragbag.load(arrays, dtype={"T": "fp32", "wide": "int4"}, features={"clicked": clicked})


def lookup_of(*ids):
    return lookup_request({"T": list(ids)}, None, "error")


def _ids(count, low=0, high=ROWS - 1):
    return st.lists(st.lists(st.integers(low, high), max_size=9), min_size=count, max_size=count)


@st.composite
def lookups(draw):
    batch, skip = draw(st.integers(0, 5)), draw(st.booleans())
    features, pooling = {}, {}
    for name in draw(st.lists(st.sampled_from(["item", "wide", "clicked"]), min_size=1, unique=True)):
        bags = draw(_ids(batch, -3, 2**40) if skip and draw(st.booleans()) else _ids(batch))
        if mode := draw(st.sampled_from([None, "sum", "mean", "max", "none"])):
            pooling[name] = mode
        flat = [item for bag in bags for item in bag]
        weights = uniform(len(flat), len(flat)) if mode != "max" and draw(st.booleans()) else None
        features[name] = ragbag.Ragged(flat, lengths=list(map(len, bags)), weights=weights)
    return lookup_request(features, pooling or None, "skip" if skip else "error")


@st.composite
def encodes(draw):
    name, batch = draw(st.sampled_from(["rnn", "both", "stacked_gru"])), draw(st.integers(0, 4))
    table, skip = draw(st.sampled_from([None, "item", "clicked"])), draw(st.booleans())
    sequences = draw(_ids(batch, -9 * skip, ROWS - 1 + 9 * skip))
    if table is None:
        sequences = [uniform(position, (len(ids), 8)) for position, ids in enumerate(sequences)]
    continues = name != "both" and draw(st.booleans())
    initial = random_state(served_model().rnns[name], batch) if continues else None
    return encode_request(name, sequences, table, initial, draw(st.booleans()), "skip" if skip else "error")


@st.composite
def searches(draw):
    count, metric = draw(st.integers(0, 6)), draw(st.sampled_from(["dot", "cosine"]))
    exclude = draw(st.none() | _ids(count))
    allow = draw(st.none() | st.lists(st.integers(-2, ROWS + 2), max_size=9) | st.just(uniform(6, ROWS) > 0))
    k = draw(st.integers(1, ROWS + 2))
    return top_k_request("clicked", uniform(5, (count, 8)), k, metric, exclude, allow, None, "skip")


requests = lookups() | encodes() | searches()


@st.composite
def damaged(draw, payload):
    data = bytearray(payload)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.sampled_from([0, 1, 1, 1, 4, 10_000]))] = draw(st.binary(max_size=3))
    return bytes(data)


def _contents(result):
    fields = dict(result) if isinstance(result, Mapping) else vars(result)
    return [
        (name, value.dtype, value.shape, value.tobytes(), value.flags.writeable)
        if isinstance(value, np.ndarray)
        else (name, value)
        for name, value in [*fields.items(), ("revision", result.revision)]
    ]


def assert_same_result(got, wanted):
    assert type(got) is type(wanted), got
    assert _contents(got) == _contents(wanted)
