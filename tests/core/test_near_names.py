import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.lstms import lstm_arrays

import ragbag
from ragbag.core import near_names
from ragbag.core.near_names import NearNames

TABLES = [f"table_{number}" for number in range(1000)]
NAMES = NearNames([*TABLES, "item", "user", "tower.head.bias", "other.bias", "Genre", ""])


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("itme", "item"),
        ("tem", "item"),
        ("users", "user"),
        ("GENRE", "Genre"),
        ("tabel_599", "table_599"),
        ("table599", "table_599"),
        ("table_599.weight", "table_599"),
        ("bias", "tower.head.bias"),
        ("head.bias", "tower.head.bias"),
        ("price", None),
        ("", None),
        ("x" * 10**6, None),
    ],
    ids=lambda text: repr(text)[:20],
)
def test_the_name_that_was_meant_is_found(given, meant):
    assert NAMES.nearest(given) == meant


def test_one_slip_anywhere_in_a_name_is_found_among_thousands():
    rng = random.Random(0)
    names = ["sparse.{}.table".format("".join(rng.choices("abcdefghijklmnop", k=10))) for _ in range(3000)]
    near = NearNames(names)
    for name in names[:300]:
        place = rng.randrange(len(name))
        slip = name[:place] + rng.choice(["", "z", "z" + name[place]]) + name[place + 1 :]
        assert near.nearest(slip) == name


@given(st.text("abc", max_size=12), st.text("abc", max_size=12))
def test_a_name_is_suggested_if_enough_of_its_characters_come_in_order(text, name):
    common = np.zeros((len(text) + 1, len(name) + 1), int)
    for i, j in np.ndindex(len(text), len(name)):
        common[i + 1, j + 1] = max(common[i, j] + (text[i] == name[j]), common[i, j + 1], common[i + 1, j])
    is_near = 2 * common[-1, -1] / (len(text + name) or 1) >= 0.6
    assert NearNames([name]).nearest(text) == (name if is_near else None)


def test_a_refusal_compares_a_few_names_however_many_the_model_has(monkeypatch):
    arrays = {f"{name}.weight": np.ones((2, 4), np.float32) for name in TABLES}
    model = ragbag.load(arrays | {f"rnn.{key}": array for key, array in lstm_arrays(4, 2).items()})
    indexed, compared, index, compare = [], [], NearNames.__init__, near_names._in_common
    monkeypatch.setattr(NearNames, "__init__", lambda *args: indexed.append(1) or index(*args))
    monkeypatch.setattr(near_names, "_in_common", lambda *args: compared.append(1) or compare(*args))
    refusals = [
        lambda name: model.lookup({name: [0]}),
        lambda name: model.encode("rnn", [[0]], table=name),
        lambda name: model.top_k(name, np.ones(4)),
        lambda name: model.top_k("table_0", np.ones(4), bias=name),
    ]
    for number in range(600):
        with pytest.raises(ragbag.NotFound, match=f'Did you mean "table_{number}"'):
            refusals[number % 4](f"tabel_{number}")
    assert len(indexed) == 1
    assert len(compared) <= 8 * 600
