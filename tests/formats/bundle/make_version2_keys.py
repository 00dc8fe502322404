"""Wrote version2_keys.ragbag, and its answers beside it. Once released, they must never change."""

import json
from pathlib import Path

import numpy as np

import ragbag

# Enough keys to fill some buckets, of sizes on both sides of each word of the hash.
ITEMS = {"": 1, "007": 2, "größe": 3, "alias": 2} | {"x" * size: 3 + size for size in range(1, 27)}
KEYS = {
    "item": ITEMS,
    "tied": ITEMS,
    "user": {2**64 - 1 - 3**row: row for row in range(32)},
    "shop": {(-2) ** (2 * row + row % 2): row for row in range(32)},
}

if __name__ == "__main__":
    rows = np.arange(32, dtype=np.float32)[:, None] * np.float32([1, 10])
    tables = {"item": rows, "tied": rows, "user": -rows, "shop": rows + 0.5}
    model = ragbag.load(tables, dtype="fp32", keys=KEYS, unknown_id={"item": 0, "user": 31})
    path = Path(__file__).with_name("version2_keys.ragbag")
    model.save(path)
    expected = {"revision": model.revision} | {
        name: [[key, row, tables[name][row].tolist()] for key, row in keys.items()]
        for name, keys in KEYS.items()
    }
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
    path.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
