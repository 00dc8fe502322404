"""Tables with every kind of key, and the same tables without keys."""

from functools import cache

import ragbag
from support.lstms import lstm_arrays, uniform

ROWS = 40
KEYS = {
    "item": ["<pad>", "", "007", "7", "größe", "a\0", *(f"tt{row}" for row in range(6, ROWS))],
    "user": [2**64 - 1 - row for row in range(ROWS)],
    # Most are another row's number, so a key that is not mapped gives a wrong answer.
    "shop": [-(2**63), 2**63 - 1, *((row + 5) % ROWS for row in range(2, ROWS))],
}
# Only every third row has a key, and row 3 has two.
SPARSE = {**{f"s{row}": row for row in range(0, ROWS, 3)}, "alias": 3}
UNKNOWN_USER = 4


@cache
def tables(*, keyed):
    """The table "hour" never has keys."""
    names = [*KEYS, "sparse", "hour"]
    arrays = {f"{name}.weight": uniform(seed, (ROWS, 8)) for seed, name in enumerate(names)}
    arrays |= {f"rnn.{key}": array for key, array in lstm_arrays(8, 6).items()}
    arrays["item_bias.weight"] = uniform(9, (ROWS, 1))
    options = {"keys": KEYS | {"sparse": SPARSE}, "unknown_id": {"user": UNKNOWN_USER}} if keyed else {}
    clicked = ragbag.Feature("item", pooling="mean", padding_id=0)
    return ragbag.load(arrays, features={"clicked": clicked}, **options)


def keys_of(table, rows):
    return [keys_of(table, row) for row in rows] if hasattr(rows, "__len__") else KEYS[table][rows]
