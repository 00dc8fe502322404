"""Wrote grus.ragbag, and in grus.json torch's answers. Once released, they must never change."""

import json
from pathlib import Path

import torch
from torch import nn

import ragbag

if __name__ == "__main__":
    torch.manual_seed(0)
    layers = {"exact": nn.GRU(4, 3, 2, bias=False, bidirectional=True), "rounded": nn.GRU(4, 5)}
    net, path = (
        nn.ModuleDict({"item": nn.Embedding(10, 4), **layers}),
        Path(__file__).with_name("grus.ragbag"),
    )
    model = ragbag.load(net, dtype={"*": "fp32", "rounded": "int8"})
    model.save(path)
    sequences = [[3, 1, 4, 1, 5], [9], [2, 6]]
    steps = [net["item"](torch.tensor(ids)) for ids in sequences]
    expected = {
        "revision": model.revision,
        "sequences": sequences,
        "h": {name: torch.stack([gru(x)[1] for x in steps], 1).tolist() for name, gru in layers.items()},
    }
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
    path.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
