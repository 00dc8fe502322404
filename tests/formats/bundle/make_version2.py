"""Wrote version2.ragbag, and in version2.json torch's answers. Once released, they must never change."""

import json
from pathlib import Path

import torch
from torch import nn

import ragbag


class Sample(nn.Module):
    def __init__(self):
        super().__init__()
        self.item = nn.Embedding(20, 8, padding_idx=0)
        self.tag = nn.EmbeddingBag(10, 48, mode="mean")
        self.rnn, self.gru = nn.LSTM(8, 8, batch_first=True), nn.GRU(8, 8, batch_first=True)
        self.first, self.wide, self.head = nn.Linear(17, 48), nn.Linear(48, 48), nn.Linear(48, 3)

    def forward(self, price, history, tags, offsets):
        seen = self.item(history)
        x = torch.cat([self.rnn(seen)[0][:, -1], self.gru(seen)[1][0], price[:, None]], 1)
        x = self.head(self.wide(self.first(x).relu() + self.tag(tags, offsets)).tanh())
        return {"click": x[:, 0].sigmoid(), "rating": x[:, 1:].softmax(1)}


if __name__ == "__main__":
    torch.manual_seed(0)
    net, path = Sample().eval(), Path(__file__).with_name("version2.ragbag")
    request = {"price": [0.5, -1.0, 2.0], "history": [[3, 1, 4, 1], [5, 9, 0, 0], [2, 6, 19, 0]]}
    example = tuple(map(torch.tensor, [*request.values(), [1, 2, 9, 4], [0, 3, 3]]))
    model = ragbag.load(net, example=example, dtype={"*": "fp32", "rnn": "int8"}, dense={"wide": "int8"})
    model.save(path)
    expected = {
        "revision": model.revision,
        "dense": {name: layer.dtype for name, layer in model.describe().graph.dense.items()},
        "request": request | {"tags": [[1, 2, 9], [], [4]]},
        "outputs": {name: value.tolist() for name, value in net(*example).items()},
    }
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
    path.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
