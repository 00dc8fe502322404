"""`load(module, example=...)`, and live exported programs."""

import copy
import json
import tracemalloc

import numpy as np
import pytest
import torch
from support.rankers import RANKERS, RUNNABLE, free_sizes
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence as pack
from torch.utils import _pytree as pytree

import ragbag
from ragbag import CheckpointError, InvalidRequest

IDS = torch.tensor([[1, 2, 3], [4, 5, 6], [7, 8, 0]])


class Small(nn.Module):
    """Its forward is the given function of itself and the arguments."""

    def __init__(self, body=None, **settings):
        super().__init__()
        torch.manual_seed(0)
        self.item, self.head = nn.Embedding(10, 4, **settings), nn.Linear(4, 1)
        self.scale, self.body = nn.Parameter(torch.tensor(2.0)), body or Small.pooled

    def pooled(self, ids):
        return self.head(self.item(ids).mean(1)) * self.scale

    def forward(self, ids):
        return self.body(self, ids)

    def predict(self, ids, mask):
        return self(ids * mask.long()).sigmoid() + mask.mean(1, keepdim=True)


def assert_scores_as(model, call, **inputs):
    expected = call(*inputs.values()).detach().float()
    np.testing.assert_allclose(model.score(inputs)["output"], expected, atol=1e-5)


@pytest.mark.parametrize("name", RUNNABLE)
def test_an_example_of_one_row_gives_a_model_of_any_batch_and_length(name):
    ranker = RANKERS[name]
    model = ragbag.load(ranker.build(), example=ranker.arguments(ranker.request(1, seed=3)), dtype="fp32")
    for rows, length in ((1, 2), (9, 11)):
        request = ranker.request(rows, seed=4, length=length)
        scores = model.score(request)
        for output, expected in ranker.expected(request).items():
            np.testing.assert_allclose(scores[output], expected, atol=1e-4)


def test_a_module_its_program_and_its_archive_are_one_model():
    ranker = RANKERS["din"]
    program = torch.export.export(ranker.net, ranker.example, dynamic_shapes=free_sizes(ranker.example))
    archived = ragbag.load(ranker.archive, dense="int8").describe()
    assert ragbag.load(program, dense="int8").describe() == archived
    assert ragbag.load(ranker.net, example=ranker.example, dense="int8").describe() == archived


def test_the_module_is_left_as_it_was():
    def body(net, ids):
        net.calls += 1
        return net.pooled(ids)

    net = Small(body, max_norm=0.5)
    net.calls = 0
    net.head.eval()
    before, fields = copy.deepcopy(net.state_dict()), dict(vars(net))
    weight = net.item.weight
    model = ragbag.load(net, example=(IDS,), dtype="fp32")
    assert (net.training, net.item.training, net.head.training) == (True, True, False)
    assert vars(net) == fields
    assert net.item.weight is weight
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert_scores_as(model, net, ids=IDS)


def test_a_module_that_writes_to_its_input_and_buffer_is_refused_with_both_unchanged():
    net, example = Small(lambda net, ids: net.pooled(ids.add_(1)) * net.calls.add_(1)), IDS.clone()
    net.register_buffer("calls", torch.zeros(()))
    with pytest.raises(CheckpointError, match="in place"):
        ragbag.load(net, example=(example,))
    assert example.equal(IDS)
    assert net.calls == 0


def test_lengths_that_cannot_be_freed_are_frozen_with_a_warning():
    def body(net, ids):
        return net.pooled(ids) * {2: 0.5, 3: 0.25}[ids.shape[1]]

    with pytest.warns(UserWarning, match="frozen at the example's. With free lengths"):
        model = ragbag.load(Small(body), example=(IDS,))
    assert model.inputs["ids"].shape == ("batch", 3)


def test_a_module_in_training_is_exported_in_eval_mode_and_may_go_on_training():
    ranker = RANKERS["deepfm"]
    net, request = ranker.build().train(), ranker.request()
    model = ragbag.load(net, example=ranker.example, dtype="fp32")
    assert net.deep[1].training
    for weight in net.state_dict().values():
        weight.zero_()
    np.testing.assert_allclose(model.score(request)["output"], ranker.expected(request)["output"], atol=1e-5)


def test_a_method_keeps_the_names_and_a_mask_shares_its_length():
    net = Small()
    model = ragbag.load(net, example=(IDS, torch.ones(3, 3)), method="predict", dtype="fp32")
    assert (list(model.tables), list(model.describe().graph.dense)) == (["item"], ["head"])
    assert_scores_as(model, net.predict, ids=IDS.repeat(2, 2), mask=(IDS.repeat(2, 2) > 2).float())


@pytest.mark.parametrize(
    "body",
    [
        lambda net, ids: net.item(ids[:, 0]) * net.item(ids[:, 1:3]).sum(1),
        lambda net, ids: sum(net.item(ids[:, step]) for step in range(ids.shape[1])),
    ],
    ids=["columns", "loop"],
)
def test_an_axis_of_fields_stays_fixed(body):
    assert ragbag.load(Small(body), example=(IDS,)).inputs["ids"].shape == ("batch", 3)


def test_weighted_bags_with_a_last_offset_grow_from_one_id():
    net = nn.EmbeddingBag(10, 4, mode="sum", include_last_offset=True)
    example = (torch.tensor([3]), torch.tensor([0, 1]), torch.tensor([0.5]))
    model = ragbag.load(net, example=example, dtype="fp32")
    ids, offsets, weights = torch.tensor([1, 2, 3]), torch.tensor([0, 2, 2, 3]), torch.tensor([1.0, 2, 3])
    scores = model.score({"input": ragbag.Ragged(ids, offsets=offsets, weights=weights)})
    np.testing.assert_allclose(scores["output"], net(ids, offsets, weights).detach(), atol=1e-6)


class Keyed:
    """Has the constructor, the methods and the leaves of TorchRec's KeyedJaggedTensor."""

    def __init__(self, keys, values, weights=None, lengths=None):
        self.parts = [values, weights, lengths, None, None, None]
        self.keys, self.values = lambda: keys, lambda: values
        self.lengths, self.weights_or_none = lambda: lengths, lambda: weights


pytree.register_pytree_node(
    Keyed,
    lambda keyed: (keyed.parts, keyed.keys()),
    lambda parts, keys: Keyed(keys, *list(parts)[:3]),
    serialized_type_name="example.KeyedJaggedTensor",
    to_dumpable_context=json.dumps,
    from_dumpable_context=json.loads,
    flatten_with_keys_fn=lambda k: ([(pytree.SequenceKey(i), p) for i, p in enumerate(k.parts)], k.keys()),
)


def test_a_keyed_jagged_tensor_of_one_row_gives_an_input_a_key():
    class Pooled(nn.EmbeddingBag):
        def forward(self, sparse, scale):
            lengths = sparse.lengths().view(2, -1)
            bounds = torch.cat([lengths.new_zeros(2, 1), lengths.cumsum(-1)], -1).unbind()
            ids, pool = sparse.values().split(lengths.sum(1).tolist()), super().forward
            return (pool(ids[0], bounds[0]) - pool(ids[1], bounds[1])) * scale

    def keyed(ids, lengths):
        return Keyed(["seen", "liked"], torch.tensor(ids), lengths=torch.tensor(lengths))

    net = Pooled(10, 4, include_last_offset=True)
    model = ragbag.load(net, example=(keyed([1, 2, 3], [2, 1]), torch.ones(1, 1)), dtype="fp32")
    assert {name for name, info in model.inputs.items() if info.group == "sparse"} == {"seen", "liked"}
    assert_scores_as(model, net, sparse=keyed([4, 5, 6, 7], [1, 0, 2, 1]), scale=torch.tensor([[2.0], [3]]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_module_of_another_precision_loads(dtype):
    net = Small().to(dtype)
    assert_scores_as(ragbag.load(net, example=(IDS,), dtype="fp32"), net.float(), ids=IDS)


def test_a_large_table_is_not_copied():
    net = Small()
    net.item = nn.Embedding(2_000_000, 4)
    ragbag.load(Small(), example=(IDS,))
    tracemalloc.start()
    try:
        ragbag.load(net, example=(IDS,), threads=1)
        assert tracemalloc.get_traced_memory()[1] < net.item.weight.nbytes / 2
    finally:
        tracemalloc.stop()


def test_a_module_that_reads_data_for_detach_loads():
    net = Small(lambda net, ids: net.item(ids).masked_fill(ids.data.eq(1)[..., None], 0).sum(1))
    assert_scores_as(ragbag.load(net, example=(IDS,), dtype="fp32"), net, ids=torch.tensor([[1, 2, 1, 7]]))


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_a_recurrent_length_is_free_after_an_export_that_froze_it():
    net = Small(lambda net, ids: net.gru(net.item(ids))[1][0])
    net.gru = nn.GRU(4, 4, batch_first=True)
    torch.export.export(net, (IDS,))
    assert ragbag.load(net, example=(IDS,)).inputs["ids"].shape == ("batch", "length")


def test_a_batch_that_is_frozen_for_one_input_is_refused_with_the_line():
    net = Small()
    net.forward = lambda ids, place: net.pooled(ids)[torch.arange(len(place)), place]
    with pytest.raises(CheckpointError, match=r'freezes the batch.*"test_example.py".*len\(x\)'):
        ragbag.load(net, example=(IDS, torch.zeros(len(IDS), dtype=torch.int64)))


def test_a_recurrent_layer_on_packed_steps_is_refused_with_the_remedy():
    net = Small(lambda net, ids: net.gru(pack(net.item(ids), (ids > 0).sum(1), True, False))[1][0])
    net.gru = nn.GRU(4, 4)
    with pytest.raises(CheckpointError, match="padded batch"):
        ragbag.load(net, example=(IDS,))


def packed(net, ids):
    return pack(net.item(ids), (ids > 0).sum(1), True, False).data


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            lambda net, ids: net.pooled(ids) if ids.sum() > 0 else ids,
            r'"test_example.py", line \d+.*torch.where',
        ),
        (lambda net, ids: net.pooled(ids).max(1), "plain tuples"),
        (packed, "padded batch"),
        (
            lambda net, ids: net.pooled(ids).view(len(ids)),
            r'freezes the batch.*"test_example.py".*x.shape\[0\]',
        ),
        (lambda net, ids: net.pooled(ids) + torch.tensor(np.tile(1, (ids.size(0), 1))), "numpy's .tile"),
        (lambda net, ids: torch.sparse.mm(net.links, net.item.weight)[ids], "sparse matrix once"),
        (lambda net, ids: net.pooled(ids).lgamma(), "lgamma.*Without example="),
        (lambda net, ids: net.pooled(ids) + torch.compiler.is_exporting(), "does not answer.*on the example"),
        (lambda net, ids: net.pooled(ids) * (2 if ids.shape[0] == 1 else 1), "at a batch size of 1:"),
        (lambda net, ids: net.pooled(ids) * (2 if ids.shape[0] == 200 else 1), "at a batch size of 200"),
        (lambda net, ids: net.pooled(ids) * (2 if ids.shape[1] == 50 else 1), "is 50"),
    ],
    ids=[
        *("branch", "named tuple", "packed", "frozen", "numpy", "sparse", "unsupported", "differs"),
        *("one row", "batch", "length"),
    ],
)
def test_a_module_that_cannot_be_trusted_is_refused_with_the_remedy(body, message):
    net = Small(body)
    net.links = torch.eye(10).to_sparse()
    with pytest.raises(CheckpointError, match=message):
        ragbag.load(net, example=(IDS,))
    assert net.item.training


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"example": IDS}, r"example=\(batch,\)"),
        ({"example": {"ids": IDS}}, r"example=\(batch,\)"),
        ({"example": (IDS, IDS)}, "fails on the example"),
        ({"example": (IDS + 10,)}, "fails on the example.*out of range"),
        ({"example": (IDS[:0],)}, "one row or more"),
        ({"example": (IDS,), "method": "rank"}, "no such method"),
        ({"method": "predict"}, "without example"),
    ],
)
def test_a_bad_example_is_refused(options, message):
    with pytest.raises(InvalidRequest, match=message):
        ragbag.load(Small(), **options)


def test_an_example_needs_a_module():
    with pytest.raises(InvalidRequest, match="live torch module"):
        ragbag.load(Small().state_dict(), example=(IDS,))
