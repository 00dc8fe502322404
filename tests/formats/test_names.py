import random

import numpy as np
import pytest

import ragbag
from ragbag.formats.names import Names


def test_the_index_finds_what_a_scan_does():
    rng = random.Random(0)
    names = list({".".join(rng.choices(["a", "b", ""], k=rng.randint(1, 12))): 0 for _ in range(300)})
    indexed = Names(names)
    for suffix in {name[start:] for name in names for start in range(len(name) + 1)}:
        assert indexed.ending_in(suffix) == [name for name in names if name.endswith(f".{suffix}")]


class Counted(str):
    """Counts how often a pattern is set against a name, which a timing would show only roughly."""

    uses = 0

    def __format__(self, spec):
        Counted.uses += 1
        return str(self)


@pytest.mark.parametrize(("option", "value"), [("dtype", "fp16"), ("pooling", "mean"), ("tables", None)])
def test_a_pattern_for_each_table_takes_linear_work(option, value):
    count, Counted.uses = 300, 0
    state = {f"{'ab'[n % 2]}.t{n}.weight": np.ones((2, 2), np.float32) for n in range(count)}
    patterns = [Counted(f"t{n}") for n in range(count)]
    model = ragbag.load(state, **{option: dict.fromkeys(patterns, value) if value else patterns})
    assert len(model.tables) == count
    assert count <= Counted.uses < 20 * count
