"""GRUs load from every form of checkpoint, and a faulty one never stops the rest from loading."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import reasons, saved
from torch import nn
from torch.distributed import checkpoint as distributed
from torch.nn.utils import prune

import ragbag
from ragbag.formats.checkpoint import read_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")

IDS = torch.tensor([[3, 1, 4], [1, 5, 2]])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.item = nn.Embedding(7, 4)
        self.gru = nn.GRU(4, 5, 2, bias=False, batch_first=True, bidirectional=True)
        self.cell = nn.GRUCell(4, 3)

    def forward(self, ids):
        steps = self.item(ids)
        return self.gru(steps)[0], self.cell(steps[:, 1], self.cell(steps[:, 0]))


FORMS = {
    "state.pt": lambda net, path: saved(net.state_dict(), path),
    "legacy.pt": lambda net, path: saved(net.state_dict(), path, _use_new_zipfile_serialization=False),
    "module.pt": saved,
    "script.pt": lambda net, path: torch.jit.script(net).save(path),
    "trace.pt": lambda net, path: torch.jit.trace(net, IDS).save(path),
    "export.pt2": lambda net, path: torch.export.save(torch.export.export(net, (IDS,)), path),
    "model.safetensors": lambda net, path: save_file(net.state_dict(), path),
    "model.npz": lambda net, path: np.savez(path, **net.state_dict()),
    "distributed": lambda net, path: distributed.save(net.state_dict(), checkpoint_id=path, no_dist=True),
    "model.ragbag": lambda net, path: ragbag.load(net, dtype="fp32").save(path),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_torchs_answers(tmp_path, form):
    net = Net().eval()
    FORMS[form](net, tmp_path / form)
    model = ragbag.load(tmp_path / form, dtype="fp32")
    assert (list(model.tables), set(model.rnns), model.lstms) == (["item"], {"gru", "cell"}, {})
    steps, last = (part.detach() for part in net(IDS))
    got = model.encode("gru", IDS, table="item", return_sequences=True).output
    np.testing.assert_allclose(got, steps.flatten(0, 1), atol=1e-6)
    np.testing.assert_allclose(model.encode("cell", IDS[:, :2], table="item").h[0], last, atol=1e-6)


def test_a_lone_gru_is_a_model():
    assert list(ragbag.load(nn.GRU(3, 2)).rnns) == ["gru"]


def test_a_diverged_gru_is_left_out_with_a_warning():
    state = Net().state_dict()
    state["gru.weight_hh_l1"][4, 0] = torch.inf
    with pytest.warns(UserWarning, match='GRU "gru" is left out: weight_hh_l1 holds infinity in row 4'):
        model = ragbag.load(state)
    assert (list(model.tables), list(model.rnns)) == (["item"], ["cell"])


def test_a_pruned_or_incomplete_gru_is_skipped_with_the_reason():
    net = Net()
    prune.l1_unstructured(net.gru, "weight_hh_l0", 0.5)
    state = net.state_dict()
    del state["cell.bias_hh"]
    checkpoint = read_checkpoint(state)
    assert (list(checkpoint.tables), checkpoint.rnns) == (["item"], {})
    assert reasons(checkpoint)["gru.weight_ih_l0"] == "part of a pruned or parametrized GRU"
    assert reasons(checkpoint)["cell.weight_ih"] == "part of a GRU that lacks bias_hh_l0"


def test_a_gru_never_takes_a_name_from_an_lstm_or_a_table():
    lstm, gru = (nn.ModuleDict({"rnn": cell(3, 2)}).state_dict() for cell in (nn.LSTM, nn.GRU))
    with pytest.warns(UserWarning, match="an LSTM has that name too"):
        assert ragbag.load({"old": gru, "new": lstm}).rnns["rnn"].cell == "lstm"
    state = {"towers.rnn.weight": torch.ones(2, 3)} | {f"head.{key}": value for key, value in gru.items()}
    model = ragbag.load(state, dtype={"rnn": "int4"})
    assert (model.tables["towers.rnn"].dtype, model.rnns["head.rnn"].dtype) == ("int4", "int8")
