"""Modules whose stored weights are not the whole story: pruned, parametrized, subclassed or traced."""

import io
import warnings

import numpy as np
import pytest
import torch
from support.checkpoints import EXAMPLE, Net, T, assert_holds, reasons, saved
from torch import nn
from torch.nn.utils import parametrizations, prune

import ragbag
from ragbag import CheckpointError
from ragbag.formats.checkpoint import read_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")


def pruned(layer, name):
    prune.l1_unstructured(layer, name, 0.5)


def stacked(layer, name):
    pruned(nn.utils.weight_norm(layer, name), f"{name}_v")


CHANGES = {
    "prune.remove": pruned,
    "remove_weight_norm": nn.utils.weight_norm,
    "remove_spectral_norm": nn.utils.spectral_norm,
    "remove_parametrizations": parametrizations.weight_norm,
    "parametrize.remove_parametrizations": parametrizations.spectral_norm,
    "remove_": stacked,
}


def sources(net, tmp_path):
    yield net
    yield saved(net.state_dict(), tmp_path / "state.pt")
    if not any(map(nn.utils.parametrize.is_parametrized, net.modules())):  # torch cannot pickle those
        yield saved(net, tmp_path / "whole.pt")


@pytest.mark.parametrize("remedy", CHANGES)
@pytest.mark.parametrize(("layer", "weight"), [("item", "weight"), ("rnn", "weight_hh_l0")])
def test_a_computed_weight_is_refused_unless_left_out(tmp_path, remedy, layer, weight):
    net = Net()
    CHANGES[remedy](getattr(net, layer), weight)
    for source in sources(net, tmp_path):
        with pytest.raises(CheckpointError, match=f'"{layer}" is .*{remedy}.*tables='):
            read_checkpoint(source)
        with pytest.raises(CheckpointError, match=remedy):
            read_checkpoint(source, tables="*")
        rest = read_checkpoint(source, tables="user")
        assert (list(rest.tables), list(rest.lstms)) == (["user"], [] if layer == "rnn" else ["rnn"])


@pytest.mark.parametrize("remedy", CHANGES)
def test_a_computed_linear_is_skipped(tmp_path, remedy):
    net = Net()
    CHANGES[remedy](net.head, "weight")
    pruned(net.head, "bias")
    for source in sources(net, tmp_path):
        assert "Linear" in reasons(assert_holds(source, net))["head.weight"]


def test_a_live_parametrized_linear_needs_no_bias_to_be_known():
    net = Net()
    net.head = parametrizations.weight_norm(nn.Linear(17, 3, bias=False))
    assert_holds(net, net)


def test_the_remedy_gives_the_pruned_rows():
    net = Net()
    pruned(net.item, "weight")
    prune.remove(net.item, "weight")
    assert_holds(net, net)


def test_tables_that_are_only_named_like_internals_load():
    arrays = dict.fromkeys(["a_g", "a_v", "b_orig", "b_u", "c_mask"], T)
    assert list(read_checkpoint(arrays).tables) == list(arrays)


@pytest.mark.parametrize("base", [nn.Embedding, nn.EmbeddingBag, nn.LSTM])
def test_load_warns_of_code_that_it_does_not_run(base):
    class Scaled(base):
        def forward(self, ids):
            return super().forward(ids) * 8

    class Harmless(base):
        pass

    hooked = base(4, 2)
    hooked.register_forward_hook(lambda module, inputs, output: output * 8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ragbag.load(nn.ModuleDict({"a": Scaled(4, 2), "b": Harmless(4, 2), "c": hooked}))
    first, second = (str(warning.message) for warning in caught)
    assert '"a" has a forward of its own (Scaled)' in first
    assert '"c" has forward hooks' in second
    assert caught[0].filename == __file__


def reloaded(net, example):
    return torch.jit.load(io.BytesIO(torch.jit.trace(net, example).save_to_buffer()))


PROGRAMS = {
    "scripted": lambda net, example: torch.jit.script(net),
    "traced": torch.jit.trace,
    "reloaded": reloaded,
    "exported": lambda net, example: torch.export.export(net, example).module(),
    "unflattened": lambda net, example: torch.export.unflatten(torch.export.export(net, example)),
}


@pytest.mark.parametrize("form", PROGRAMS)
def test_a_live_program_is_as_exact_as_its_file(form):
    net = Net()
    net.head = nn.Linear(17, 3, bias=False)
    program = PROGRAMS[form](net, EXAMPLE)
    for source in (program, {"model": program}, nn.ModuleDict({"module": program})):
        settings = {name: (t.pooling, t.padding_id) for name, t in assert_holds(source, net).tables.items()}
        assert settings == {"user": (None, None), "item": (None, 0), "history": ("mean", 2)}


@pytest.mark.parametrize("form", PROGRAMS)
def test_a_live_program_keeps_max_norm(form):
    net = nn.Sequential(nn.Embedding.from_pretrained(torch.tensor(T), max_norm=25.0))
    rows = read_checkpoint(PROGRAMS[form](net, (torch.tensor([0, 1]),))).tables["0"].read().copy()
    np.testing.assert_allclose(rows, net(torch.arange(4)), rtol=1e-6)
