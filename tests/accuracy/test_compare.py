import json
import math

import numpy as np
import pytest
import torch
from support.recommender import small_state
from torch import nn

import ragbag
from ragbag import CheckpointError, Feature, InvalidRequest, NotFound, Unavailable
from ragbag.accuracy import candidate, reference
from ragbag.core.description import DTYPES
from ragbag.core.protocol import Recommender
from ragbag.core.requests import LookupRequest


class Proxy(Recommender):
    """Passes each request through `answer`, as a faulty or reloading server would."""

    def __init__(self, model, answer):
        self.model, self.answer = model, answer

    def describe(self):
        return self.model.describe()

    def _execute(self, request):
        return self.answer(request)


@pytest.fixture
def state():
    return small_state()


@pytest.fixture
def small_pieces(monkeypatch):
    for module in (reference, candidate):
        monkeypatch.setattr(module, "PIECE_VALUES", 16 * 37)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def nearest(rows):
    scores = unit(rows) @ unit(rows).T
    np.fill_diagonal(scores, -2)
    return np.argsort(-scores)[:, :10]


@pytest.mark.parametrize("dtype", ["fp16", "int8", "int4"])
def test_table_figures_equal_a_direct_computation(dtype, small_pieces):
    state = small_state(rows=150)
    model = ragbag.load(state, dtype=dtype)
    exact = state["item.weight"].double().numpy()
    stored = model.lookup({"item": range(150)})["item"].astype(np.float64)
    errors = np.linalg.norm(stored - exact, axis=1) / np.linalg.norm(exact, axis=1)

    table = ragbag.check(state, model).tables["item"]
    assert table.error == pytest.approx(np.linalg.norm(stored - exact) / np.linalg.norm(exact))
    assert table.lowest_cosine == pytest.approx((unit(exact) * unit(stored)).sum(1).min(), abs=1e-12)
    assert [row.row for row in table.worst_rows] == np.argsort(-errors)[:5].tolist()
    assert table.worst_rows[0].error == pytest.approx(errors.max())
    assert table.bytes_saved == 150 * 16 * 4 - model.tables["item"].nbytes
    assert sum(count for _, count in table.histogram) == 150
    assert table.histogram[-1][0] / 10**0.1 < errors.max() <= table.histogram[-1][0]
    shared = (nearest(exact)[:, :, None] == nearest(stored)[:, None]).sum() / 1500
    assert table.neighbour_overlap == pytest.approx(shared, abs=1e-3)


@pytest.mark.parametrize("pooling", ["sum", "mean", "max", "none"])
def test_fp32_is_exact_in_every_pooling_with_padding(state, pooling, small_pieces):
    model = ragbag.load(state, dtype="fp32", pooling=pooling, padding_id=3)
    report = ragbag.check(state, model)
    assert report.mismatches == ()
    assert report.max_error < 1e-5
    assert {(t.error, t.neighbour_overlap, t.worst_rows) for t in report.tables.values()} == {(0, 1, ())}


def test_pooled_and_lstm_errors_are_those_of_the_users_requests(state):
    bags = [[3, 1, 4], [1, 5, 9], [2, 6, 5]]
    model = ragbag.load(state, dtype="int4", features={"seen": Feature("item", pooling="max")})
    report = ragbag.check(state, model, requests=[{"seen": bag} for bag in bags])

    rows = state["item.weight"][torch.tensor(bags)]
    pooled = rows.amax(1).numpy()
    seen = report.features["seen"]
    assert (seen.inputs, seen.bags, report.features["user"].inputs) == ("requests", 3, "samples")
    wrong = model.lookup({"seen": bags})["seen"] - pooled
    assert seen.error == pytest.approx(np.linalg.norm(wrong) / np.linalg.norm(pooled))

    lstm = nn.LSTM(16, 12, batch_first=True).requires_grad_(False)
    lstm.load_state_dict({key[4:]: value for key, value in state.items() if key.startswith("rnn.")})
    expected = lstm(rows)[0].numpy()
    assert report.lstms["rnn"].fed_by == "seen"
    assert [run.reduce_range for run in report.lstms["rnn"].runs] == [True, False]
    for run in report.lstms["rnn"].runs:
        other = ragbag.load(state, dtype="int4", reduce_range=run.reduce_range)
        wrong = (
            other.encode("rnn", bags, table="item", return_sequences=True).output.reshape(3, 3, 12) - expected
        )
        by_step = np.linalg.norm(wrong, axis=(0, 2)) / np.linalg.norm(expected, axis=(0, 2))
        assert run.error_by_step == pytest.approx(by_step, rel=1e-4)
        assert run.in_use == (run.reduce_range == model.reduce_range)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("shape", [{"bias": False}, {"num_layers": 2, "bidirectional": True, "proj_size": 5}])
def test_any_lstm_on_any_backend_is_recognized(shape, backend):
    state = small_state(**shape)
    report = ragbag.check(state, ragbag.load(state, backend=backend))
    assert report.mismatches == ()
    assert 1e-4 < report.lstms["rnn"].error < 0.03


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("shape", [{}, {"num_layers": 2, "bidirectional": True, "bias": False}])
def test_a_gru_is_measured_beside_an_lstm_and_other_weights_are_noticed(state, shape, backend):
    torch.manual_seed(0)
    state |= nn.ModuleDict({"gru": nn.GRU(24, 9, **shape)}).state_dict()
    model = ragbag.load(state, backend=backend)
    report = ragbag.check(state, model)
    assert report.mismatches == ()
    assert {name: rnn.fed_by for name, rnn in report.rnns.items()} == {"rnn": "item", "gru": "user"}
    assert 1e-4 < report.grus["gru"].error < 0.03
    state["gru.weight_hh_l0"] = state["gru.weight_hh_l0"].flip(0)
    assert ragbag.check(state, model).mismatches == (
        'GRU "gru" differs from the source by more than int8 explains.',
    )


def test_an_lstm_that_no_table_fits_gets_normal_vectors(state):
    lstm = ragbag.check(state, tables=["user"]).lstms["rnn"]
    assert lstm.fed_by is None
    assert 1e-4 < lstm.error < 0.03


def test_the_feeding_table_is_a_stated_guess_that_can_be_overruled(state):
    state["other.weight"] = state["item.weight"][:50] * 3
    assert any('fed by "item"' in note for note in ragbag.check(state).notes)
    report = ragbag.check(state, lstm_inputs={"rnn": "other"})
    assert report.lstms["rnn"].fed_by == "other"
    assert not any("fed by" in note for note in report.notes)
    with pytest.raises(InvalidRequest, match="has dim 24"):
        ragbag.check(state, lstm_inputs="user")
    with pytest.raises(NotFound):
        ragbag.check(state, lstm_inputs="absent")


def test_a_seed_fixes_the_report_and_leaves_torchs_state_alone(state):
    before = torch.get_rng_state()
    first = ragbag.check(state)
    assert torch.equal(torch.get_rng_state(), before)
    assert ragbag.check(state) == first
    assert ragbag.check(state, seed=1).features != first.features


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("key", "message"), [("user.weight", "1 of 40 rows, first in row 17"), ("rnn.bias_ih_l0", 'LSTM "rnn"')]
)
def test_one_changed_row_or_bias_marks_another_model(state, dtype, key, message):
    model = ragbag.load(state, dtype=dtype)
    state[key][17] += 0.5
    report = ragbag.check(state, model)
    assert [message in mismatch for mismatch in report.mismatches] == [True]
    assert report.max_error == math.inf
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["max_error"] is None


def test_missing_extra_and_reshaped_parts_are_named(state):
    other = small_state(rows=301, num_layers=2)
    other["shop.weight"] = other.pop("user.weight")
    text = "\n".join(ragbag.check(state, ragbag.load(other), requests=[{"user": 1}]).mismatches)
    for fault in (
        'model has no table "user"',
        'source has no table "shop"',
        "repeat it here",
        "301 × 16",
        "num_layers=2",
    ):
        assert fault in text


def test_tables_limits_the_comparison(state):
    report = ragbag.check(state, ragbag.load(state), tables="user")
    assert (list(report.tables), list(report.features), report.mismatches) == (["user"], ["user"], ())


def test_assumed_pooling_that_the_source_contradicts_is_a_mismatch():
    module = nn.ModuleDict({"seen": nn.EmbeddingBag(30, 8, mode="mean")})
    assert ragbag.check(module).mismatches == ()
    assert "records mean" in ragbag.check(module, ragbag.load(module.state_dict())).mismatches[0]
    assert "records pooling mean" in ragbag.check(module, ragbag.load(module, pooling="max")).notes[0]


def test_a_fault_in_pooling_alone_is_seen(state):
    model = ragbag.load(state, pooling="mean")

    def sum_for_mean(request):
        if isinstance(request, LookupRequest) and request.pooling is None:
            request.pooling = "sum"
        return model._execute(request)

    report = ragbag.check(state, Proxy(model, sum_for_mean))
    assert report.tables["item"].error < 0.01
    assert report.max_error > 1


def test_a_reload_during_the_check_is_an_error(state):
    with pytest.raises(Unavailable, match="changed during the check"):
        ragbag.check(state, Proxy(ragbag.load(state), ragbag.load(small_state(1))._execute))


def test_a_source_without_fp32_is_called_so(state, tmp_path):
    assert ragbag.check(state).source_has_fp32
    ragbag.load(state).save(tmp_path / "model.ragbag")
    for source in (tmp_path / "model.ragbag", {key: value.bfloat16() for key, value in state.items()}):
        report = ragbag.check(source)
        assert (report.source_has_fp32, report.mismatches) == (False, ())
        assert "no fp32 to compare with" in report.notes[0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_zero_constant_duplicate_and_tiny_tables_are_exact(dtype):
    state = {"zero": np.zeros((30, 4), np.float32), "same": np.full((30, 2), 5, np.float32)}
    report = ragbag.check(state | {"lone": np.ones((1, 3), np.float32)}, dtype=dtype)
    assert report.max_error == 0
    assert [table.neighbour_overlap for table in report.tables.values()] == [1, 1, None]


def test_nan_in_the_source_is_named(state):
    model = ragbag.load(state)
    state["item.weight"][250, 3] = math.nan
    with pytest.raises(CheckpointError, match="row 250"):
        ragbag.check(state, model)


def test_conflicting_or_wrong_arguments_are_refused(state, tmp_path):
    torch.save(state, tmp_path / "model.pt")
    for arguments, message in [
        ({"model": ragbag.load(state), "dtype": "int4"}, "either a model or dtype"),
        ({"model": tmp_path / "model.pt"}, "not a bundle"),
        ({"model": state}, "takes a Model"),
        ({"seed": -1}, "0 or more"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            ragbag.check(state, **arguments)


def test_a_lost_padding_id_is_a_mismatch():
    module = nn.ModuleDict({"seen": nn.EmbeddingBag(30, 8, mode="mean", padding_idx=2)})
    state = module.state_dict()
    (mismatch,) = ragbag.check(module, ragbag.load(state, pooling="mean")).mismatches
    assert "has no padding id, but the source records 2" in mismatch
    assert ragbag.check(module, ragbag.load(state, pooling="mean", padding_id=2)).mismatches == ()
