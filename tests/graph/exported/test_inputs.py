"""How the arguments and the result of forward become a graph's inputs and outputs."""

import dataclasses
import json
from collections import namedtuple

import numpy as np
import pytest
import torch
from support.exported import FREE, Function, Lowered, differences, save, save_function
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from ragbag import InvalidRequest, Ragged
from ragbag.core.description import TensorInfo

BAGS = TensorInfo("int64", ("batch",), ragged=True)
WEIGHTED = dataclasses.replace(BAGS, weighted=True)

Pair = namedtuple("Pair", "left right")
pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")


@dataclasses.dataclass
class Profile:
    age: torch.Tensor
    missing: torch.Tensor | None = None


torch.export.register_dataclass(Profile, serialized_type_name="tests.Profile")


class Jagged:
    """Flattens as TorchRec's KeyedJaggedTensor does."""

    def __init__(self, keys, values, weights, lengths, offsets, *unused):
        self.keys, self.parts = keys, [values, weights, lengths, offsets, None, None]


pytree.register_pytree_node(
    Jagged,
    lambda jagged: (jagged.parts, jagged.keys),
    lambda parts, keys: Jagged(keys, *parts),
    serialized_type_name="tests.KeyedJaggedTensor",
    to_dumpable_context=json.dumps,
    from_dumpable_context=json.loads,
    flatten_with_keys_fn=lambda j: (
        [(pytree.SequenceKey(i), part) for i, part in enumerate(j.parts)],
        j.keys,
    ),
)


def ragged(rows, seed, weighted=False, lengths=None):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(5, size=rows) if lengths is None else lengths
    weights = rng.normal(size=lengths.sum()).astype(np.float32) if weighted else None
    return Ragged(rng.integers(20, size=lengths.sum()), lengths=lengths, weights=weights)


def ids_of(bags):
    return torch.tensor(bags.values).long()


def offsets_of(lengths):
    return torch.tensor(np.cumsum([0, *lengths]))


def test_inputs_and_outputs_are_named_by_their_innermost_key(tmp_path):
    class Nested(nn.Module):
        def forward(self, user, item, pair, listed, profile, scale, *, bonus):
            total = user["id"] + item["id"] + item["price"] + pair.left + pair.right + listed[0] + listed[1]
            return {
                "score": total * scale + bonus,
                "parts": (profile.age + 1, None, total),
                "pair": Pair(total, total),
            }

    def one():
        return torch.randn(3)

    example = (
        {"id": one()},
        {"id": one(), "price": one()},
        Pair(one(), one()),
        [one(), one()],
        Profile(one()),
        2,
    )
    graph = Lowered(save(tmp_path / "m.pt2", Nested(), example, None, keywords={"bonus": one()})).graph
    names = ["user.id", "item.id", "price", "left", "right", "listed0", "listed1", "age", "bonus"]
    assert graph.inputs == dict.fromkeys(names, TensorInfo("float32", (3,)))
    assert list(graph.outputs) == ["score", "parts0", "parts2", "left", "right"]


def test_batch_is_one_symbol_and_other_free_sizes_have_their_own(tmp_path):
    def function(m, user, history, longer, candidates):
        return user[:, None] * candidates, history + longer[:, 1:]

    def inputs(rows, length, count):
        sizes = {
            "user": [rows],
            "history": [rows, length],
            "longer": [rows, length + 1],
            "candidates": [count],
        }
        return {name: torch.randn(size) for name, size in sizes.items()}

    net, length = Function(function), Dim("length", max=9)
    shapes = {"user": [FREE], "history": [FREE, length], "longer": [FREE, length + 1], "candidates": [FREE]}
    lowered = Lowered(save(tmp_path / "m.pt2", net, (inputs(4, 6, 3),), (shapes,)))
    assert [info.shape for info in lowered.graph.inputs.values()] == [
        *[("batch",), ("batch", "length"), ("batch", "length3"), ("length2",)]
    ]
    given = inputs(1, 1, 5)
    assert differences(lowered(given), dict(zip(("output0", "output1"), net(given), strict=True))) == []
    with pytest.raises(InvalidRequest, match="length to be at most 9"):
        lowered(inputs(2, 10, 5))
    with pytest.raises(InvalidRequest, match=r"length3 to equal length \+ 1"):
        lowered(given | {"longer": torch.randn(1, 4)})


def test_request_on_the_other_side_of_a_settled_branch_or_slice_is_refused(tmp_path):
    def function(m, x, y):
        return {"x": x * 2 if x.size(1) > 4 else x, "y": y[:, -2:]}

    example = {"x": torch.randn(3, 6), "y": torch.randn(3, 7)}
    lowered = Lowered(save_function(tmp_path / "m.pt2", Function(function), example, lengths=example))
    with pytest.raises(InvalidRequest, match="length to be at least 5"):
        lowered(example | {"x": torch.randn(3, 4)})
    with pytest.raises(InvalidRequest, match="length2"):
        lowered(example | {"y": torch.randn(3, 1)})


def test_batch_on_the_other_side_of_a_settled_branch_is_refused(tmp_path):
    def lowered(name, function):
        return Lowered(save_function(tmp_path / name, Function(function), {"x": torch.ones(6)}))

    small = lowered("small.pt2", lambda m, x: x * 2 if x.size(0) < 9 else x)
    assert small.runs_alone() is None
    assert [small({"x": np.ones(rows)})["output"].sum() for rows in (1, 8)] == [2, 16]
    with pytest.raises(InvalidRequest, match="batch to be at most 8"):
        small({"x": np.ones(9)})

    large = lowered("large.pt2", lambda m, x: x * 2 if x.size(0) > 3 else x)
    assert large({"x": np.ones(4)})["output"].sum() == 8
    with pytest.raises(InvalidRequest, match="batch to be at least 4"):
        large({"x": np.ones(3)})


@pytest.mark.parametrize("most", [None, 7])
@pytest.mark.parametrize("plain_dim", [False, True])
def test_bound_on_offsets_counts_rows_and_the_claimed_minimum_is_none(tmp_path, most, plain_dim):
    def function(m, ids, bounds, x):
        assert plain_dim or most is None or bounds.size(0) <= most + 1
        return m.bag(ids, bounds) + x

    net = Function(function, bag=nn.EmbeddingBag(20, 4, include_last_offset=True))
    example = {"ids": torch.arange(9), "bounds": torch.tensor([0, 2, 5, 6, 9]), "x": torch.ones(4, 4)}
    rows = Dim("rows", max=most)
    shapes = {
        "ids": [FREE],
        "bounds": [rows + 1 if plain_dim else FREE],
        "x": {0: rows if plain_dim else FREE},
    }
    lowered = Lowered(save(tmp_path / "m.pt2", net, (example,), (shapes,)))
    assert lowered.runs_alone() is None
    limits = [text for _, text in lowered.graph.conditions]
    assert limits == ([f"batch to be at most {most}, as it was exported"] if most else [])
    for count in (1, 7):
        assert len(lowered({"ids": ragged(count, 0), "x": np.ones((count, 4))})["output"]) == count


@pytest.mark.parametrize("decomposed", [False, True])
def test_ids_with_offsets_are_one_ragged_input(tmp_path, decomposed):
    def function(m, seen, kinds, starts, liked, bounds, strength):
        weighted = {"per_sample_weights": strength * 2, "include_last_offset": True, "mode": "sum"}
        return {
            "seen": m.mean(seen, starts),
            "hashed": m.max(seen * 7 % 20, starts),
            "kinds": m.mean(kinds.int(), starts.int()),
            "liked": F.embedding_bag(liked.long(), m.max.weight, bounds.long(), **weighted),
            "computed": F.embedding_bag(seen, m.max.weight.tanh(), starts, mode="mean"),
            "counts": bounds.diff(),
        }

    def request(rows):
        seen = ragged(rows, 1)
        return {"seen": seen, "kinds": ragged(rows, 2, lengths=seen.lengths), "liked": ragged(rows, 3, True)}

    def tensors(seen, kinds, liked):
        flat = {"seen": ids_of(seen), "kinds": ids_of(kinds), "starts": offsets_of(seen.lengths)[:-1].clone()}
        bounds = offsets_of(liked.lengths).int()
        return flat | {
            "liked": ids_of(liked).int(),
            "bounds": bounds,
            "strength": torch.tensor(liked.weights),
        }

    net = Function(
        function, mean=nn.EmbeddingBag(20, 4, padding_idx=3), max=nn.EmbeddingBag(20, 4, mode="max")
    )
    lowered = Lowered(save_function(tmp_path / "m.pt2", net, tensors(**request(5)), decomposed=decomposed))
    assert lowered.graph.inputs == {"seen": BAGS, "kinds": BAGS, "liked": WEIGHTED}
    for rows in (1, 9):
        assert differences(lowered(request(rows)), net(tensors(**request(rows)))) == []
    assert lowered.runs_alone("seen", "kinds") is None


def test_offsets_that_forward_computes_are_followed(tmp_path):
    net = Function(
        lambda m, ids, sizes: {"bags": m.bag(ids, sizes.cumsum(0) - sizes)}, bag=nn.EmbeddingBag(20, 4)
    )
    example, other = (
        {"ids": ids_of(b), "sizes": torch.tensor(b.lengths)} for b in (ragged(3, 0), ragged(8, 1))
    )
    lowered = Lowered(save_function(tmp_path / "m.pt2", net, example))
    assert differences(lowered(other), net(other)) == []


def test_weights_that_two_bags_share_are_sent_once(tmp_path):
    def function(m, first, second, starts, weights):
        return {"both": m.bag(first, starts, weights) + m.bag(second, starts, weights)}

    first = ragged(4, 0, weighted=True)
    second = ragged(4, 1, lengths=first.lengths)
    flat = {"first": ids_of(first), "second": ids_of(second), "weights": torch.tensor(first.weights)}
    flat["starts"] = offsets_of(first.lengths)[:-1].clone()
    net = Function(function, bag=nn.EmbeddingBag(20, 4, mode="sum"))
    lowered = Lowered(save_function(tmp_path / "m.pt2", net, flat))
    assert lowered.graph.inputs == {"first": WEIGHTED, "second": BAGS}
    assert differences(lowered({"first": first, "second": second}), net(flat)) == []


class Collection(nn.Module):
    """Splits a KeyedJaggedTensor with the calls that TorchRec makes. Two keys share a table."""

    def __init__(self, order):
        super().__init__()
        self.order = order
        self.shared, self.own = (
            nn.EmbeddingBag(20, 4, mode="sum", include_last_offset=True) for _ in range(2)
        )

    def forward(self, features):
        values, weights, lengths, offsets, *_ = features.parts
        lengths = (offsets.diff() if lengths is None else lengths).view(3, -1)
        counts = lengths.sum(1).tolist()
        if self.order:
            arguments = (torch.tensor(self.order).int(), lengths, values, weights, sum(counts))
            lengths, values, weights = torch.ops.fbgemm.permute_2D_sparse_data(*arguments)
            counts = [counts[key] for key in self.order]
        bounds = torch.cat([lengths.new_zeros(3, 1), lengths.cumsum(-1).to(lengths.dtype)], -1).unbind()
        ids, factors = values.split(counts), [None] * 3 if weights is None else weights.split(counts)
        tables = {2: self.shared, 0: self.shared, 1: self.own}
        return torch.cat([table(ids[key], bounds[key], factors[key]) for key, table in tables.items()], 1)


@pytest.mark.parametrize("form", ["lengths", "weighted offsets", "weighted permuted", "frozen"])
def test_keyed_jagged_tensor_gives_one_ragged_input_a_key(tmp_path, form):
    if "permuted" in form:
        pytest.importorskip("fbgemm_gpu")

    def request(rows):
        return {key: ragged(rows, seed, "weighted" in form) for seed, key in enumerate("abc")}

    def jagged(bags):
        lengths = np.concatenate([each.lengths for each in bags.values()])
        weights = (
            torch.cat([torch.tensor(each.weights) for each in bags.values()]) if "weighted" in form else None
        )
        bounds = (
            (None, offsets_of(lengths).int()) if "offsets" in form else (torch.tensor(lengths).int(), None)
        )
        return Jagged(list(bags), torch.cat([ids_of(each) for each in bags.values()]), weights, *bounds)

    net, example = Collection([2, 0, 1] if "permuted" in form else None), jagged(request(5))
    shapes = None if form == "frozen" else ([None if part is None else [FREE] for part in example.parts],)
    lowered = Lowered(save(tmp_path / "m.pt2", net, (example,), shapes))
    info = dataclasses.replace(WEIGHTED if "weighted" in form else BAGS, group="features")
    assert lowered.graph.inputs == dict.fromkeys("abc", info)
    for rows in [5] if form == "frozen" else [1, 8]:
        assert differences(lowered(request(rows)), {"output": net(jagged(request(rows)))}) == []
    if form == "frozen":
        with pytest.raises(InvalidRequest, match=r"Dim\.AUTO"):
            lowered(request(4))
    else:
        assert lowered.runs_alone() is None
