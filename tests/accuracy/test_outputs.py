import copy

import numpy as np
import pytest
import torch
from support.rankers import FREE, ITEMS, RANKERS, RUNNABLE, export_archive, mlp
from torch import nn

import ragbag
from ragbag import InvalidRequest, NotFound
from ragbag.accuracy.differences import Difference
from ragbag.accuracy.page import render

DIN, DLRM = RANKERS["din"], RANKERS["dlrm"]


def requests_of(ranker, count=3, rows=20):
    return [ranker.request(rows, seed=seed, length=4 + seed % 3) for seed in range(count)]


def noted(report, text):
    return any(text in note for note in report.notes)


@pytest.mark.parametrize("name", RUNNABLE)
def test_the_figures_are_those_of_the_model_against_the_module(name):
    ranker = RANKERS[name]
    requests = requests_of(ranker)
    model = ragbag.load(ranker.archive, dtype="int4", dense="int8")
    report = ragbag.check(ranker.archive, model, requests=requests)
    assert (report.mismatches, report.reference, list(report.outputs)) == ((), "torch", list(model.outputs))
    for key, output in report.outputs.items():
        exact = np.stack([ranker.expected(request)[key] for request in requests]).reshape(3, 20, -1)
        found = np.stack([model.score(request)[key] for request in requests]).reshape(3, 20, -1)
        best = [np.argsort(np.argsort(-each, 1, "stable"), 1) < 10 for each in (exact, found)]
        assert (output.inputs, output.requests, output.rows) == ("requests", 3, 60)
        assert output.error == pytest.approx(np.linalg.norm(found - exact) / np.linalg.norm(exact), rel=1e-3)
        assert output.largest_difference == pytest.approx(np.abs(found - exact).max(), rel=1e-3)
        assert output.top_overlap == pytest.approx((best[0] & best[1]).sum() / best[0].sum())
    assert report.max_error == max(output.error for output in report.outputs.values())


@pytest.mark.parametrize("name", RUNNABLE)
def test_without_requests_inputs_are_made_up_and_the_report_says_so(name):
    report = ragbag.check(RANKERS[name].archive, dtype="fp32")
    assert report.outputs
    assert all(each.inputs == "made up" and each.error < 1e-5 for each in report.outputs.values())
    assert noted(report, "inputs were made up")


def test_made_up_inputs_follow_the_seed_and_leave_the_tables_under_the_limit():
    first, again, other = (ragbag.check(DIN.archive, dtype="int4", seed=seed) for seed in (1, 1, 2))
    assert first.outputs == again.outputs != other.outputs
    assert first.max_error >= first.tables["item"].error > first.outputs["output"].error


class Columns(nn.Module):
    """Ids in columns of one float matrix, fields that share a table, a length, and a logarithm."""

    def __init__(self):
        super().__init__()
        self.small, self.joint = nn.Embedding(3, 4), nn.Embedding(40, 4)
        self.register_buffer("offsets", torch.tensor([0, 35]))

    def forward(self, x, fields, steps, lengths):
        last = self.joint(steps).gather(1, (lengths - 1).view(-1, 1, 1).expand(-1, 1, 4))[:, 0]
        vectors = self.small(x[:, 0].long()) + self.joint(fields + self.offsets).sum(1) + last
        return vectors.sum(1) * x[:, 1].log()


def test_made_up_inputs_keep_to_the_range_of_whatever_they_index(tmp_path):
    ones = torch.ones(3, 5, dtype=torch.int64)
    example = torch.ones(3, 2), ones[:, :2].clone(), ones, ones[:, 0].clone()
    shapes = {0: FREE}, {0: FREE}, {0: FREE, 1: FREE}, {0: FREE}
    report = ragbag.check(export_archive(Columns(), example, tmp_path / "m.pt2", shapes), dtype="fp32")
    assert report.outputs["output"].error < 1e-5


class Picky(nn.Module):
    def __init__(self):
        super().__init__()
        self.item = nn.Embedding(10, 4)

    def forward(self, item):
        return self.item(item * item - 1000).sum(1)


def test_outputs_go_unchecked_where_no_valid_input_can_be_made_up(tmp_path):
    archive = export_archive(Picky(), (torch.tensor([32, 32]),), tmp_path / "m.pt2")
    report = ragbag.check(archive)
    assert not report.outputs
    assert noted(report, "outputs went unchecked")
    assert noted(report, "--requests")


def test_shared_inputs_are_repeated_for_torch():
    request = DLRM.request(12)
    shared = {"dense": request["dense"][0], "tags": [3, 1, 4]}
    line = {"inputs": {"items": request["items"]}, "shared": shared}
    output = ragbag.check(DLRM.archive, dtype="fp32", requests=[line]).outputs["output"]
    assert (output.rows, output.top_overlap) == (12, 1.0)
    assert output.error < 1e-5


def test_the_ids_of_score_requests_are_the_bags_and_sequences_of_the_tables():
    request = DLRM.request(7)
    feature = ragbag.check(DLRM.archive, requests=[request]).features["tag"]
    assert feature == ragbag.check(DLRM.archive, requests={"tag": request["tags"]}).features["tag"]
    assert (feature.inputs, feature.bags) == ("requests", 7)
    lstm = ragbag.check(RANKERS["lstm"].archive, requests=[RANKERS["lstm"].request(7)]).lstms["rnn"]
    assert (lstm.fed_by, lstm.inputs, lstm.sequences) == ("item", "requests", 7)


def test_lines_of_feature_ids_still_check_the_tables_of_an_archive():
    report = ragbag.check(
        RANKERS["two_tower"].archive, requests=[{"item": [3, 1, 4], "user": 7}, {"item": 5}]
    )
    assert (report.features["item"].inputs, report.features["item"].bags) == ("requests", 2)
    assert report.outputs["output"].inputs == "made up"
    assert noted(report, "read as {feature: ids}")
    with pytest.raises(NotFound, match=r'requests\[1\]: there is no feature "tap"'):
        ragbag.check(DLRM.archive, requests=[{"item": [3]}, {"tap": [1]}])


@pytest.mark.parametrize(
    "change", [{"item": [ITEMS] * 5}, {"item": [1, 2]}, {"history": [1, 2, 3, 4, 5, 6]}, {"user": [0.5] * 5}]
)
def test_a_request_that_score_refuses_is_named(change):
    with pytest.raises(InvalidRequest, match=r"^requests\[1\]: "):
        ragbag.check(DIN.archive, requests=[DIN.request(), DIN.request() | change])


@pytest.mark.parametrize("formats", [{"dtype": "fp32"}, {"dtype": "int4", "dense": "int8"}])
@pytest.mark.parametrize("change", ["weights", "operator"])
def test_another_graph_over_the_same_tables_is_a_mismatch(change, formats, tmp_path):
    ranker = RANKERS["two_tower"]
    other = copy.deepcopy(ranker.net)
    if change == "weights":
        other.item_tower[2].bias.data += 0.05
    else:
        other.item_tower[1] = nn.LeakyReLU(0.1)
    model = ragbag.load(export_archive(other, ranker.example, tmp_path / "m.pt2"), **formats)
    [mismatch] = ragbag.check(ranker.archive, model).mismatches
    assert "other weights or operators" in mismatch


def test_a_graph_of_other_shapes_is_a_mismatch(tmp_path):
    other = copy.deepcopy(DIN.net)
    other.head = mlp(48, 32, 1)
    model = ragbag.load(export_archive(other, DIN.example, tmp_path / "m.pt2"))
    assert 'dense layer "head.0" is 48 to 32 in the model' in "".join(
        ragbag.check(DIN.archive, model).mismatches
    )


def test_a_model_without_a_graph_passes_on_its_tables_as_in_release_1_and_the_report_says_so():
    tables_only = ragbag.load(DIN.net)
    report = ragbag.check(DIN.archive, tables_only)
    assert (report.mismatches, report.outputs) == ((), {})
    assert 0 < report.max_error < 0.02
    assert "The outputs went unchecked, as the model has no graph" in "".join(report.notes)
    with pytest.raises(NotFound, match="not inputs of score, as the model has no graph"):
        ragbag.check(DIN.archive, tables_only, requests=[DIN.request()])


def test_tables_that_were_rounded_twice_do_not_make_the_graph_another(tmp_path):
    ragbag.load(DIN.archive, dtype="fp16").save(tmp_path / "half.ragbag")
    report = ragbag.check(DIN.archive, ragbag.load(tmp_path / "half.ragbag", dtype="int4", dense="int8"))
    assert not [mismatch for mismatch in report.mismatches if "graph" in mismatch]


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.item, self.rnn = nn.Embedding(ITEMS, 16), nn.GRU(16, 32, batch_first=True)

    def forward(self, history):
        return self.rnn(self.item(history))[1][0]


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
def test_a_gru_is_the_sources_at_either_format(dtype, tmp_path):
    example = (torch.ones(3, 5, dtype=torch.int64),)
    report = ragbag.check(export_archive(Gru(), example, tmp_path / "m.pt2", ({0: FREE},)), dtype=dtype)
    assert report.mismatches == ()
    assert (report.outputs["output"].error > 1e-4) == (dtype == "int8")


def test_a_bundle_as_the_source_has_only_its_own_graph(tmp_path):
    ragbag.load(RANKERS["two_tower"].archive, dtype="fp32", dense="int8").save(tmp_path / "m.ragbag")
    report = ragbag.check(tmp_path / "m.ragbag")
    assert (report.source_has_fp32, report.reference, report.mismatches) == (False, "ragbag", ())
    assert noted(report, "only its own graph")
    assert noted(report, 'no fp32 to compare with for "user_tower.')
    assert 0 < report.outputs["output"].error < 0.1


def test_outputs_go_unchecked_where_the_source_has_no_graph_that_runs():
    for report in (
        ragbag.check(RANKERS["unsupported"].archive),
        ragbag.check(DIN.net, ragbag.load(DIN.archive)),
        ragbag.check(DIN.archive, ragbag.load(DIN.archive), tables="item"),
    ):
        assert (report.outputs, report.mismatches) == ({}, ())
        assert noted(report, "outputs went unchecked")


def test_a_live_module_is_exported_for_the_check():
    options = {"dense": "int8", "requests": requests_of(DIN)}
    live = ragbag.check(DIN.net, example=DIN.example, method="forward", **options)
    assert live.outputs == ragbag.check(DIN.archive, **options).outputs
    with pytest.raises(InvalidRequest, match="either a model or dense="):
        ragbag.check(DIN.archive, ragbag.load(DIN.archive), dense="int8")


class AgainstRowZero(nn.Module):
    def __init__(self):
        super().__init__()
        self.item = nn.Embedding(40, 16)

    def forward(self, item):
        return (self.item(item) * self.item(torch.zeros_like(item))).sum(1)


def test_a_row_that_lookup_hides_may_be_rounded_twice_but_may_not_be_another(tmp_path):
    torch.manual_seed(0)
    net, example, free = AgainstRowZero(), (torch.arange(5),), ({0: FREE},)
    archive, keys = export_archive(net, example, tmp_path / "m.pt2", free), {"item": [None, *range(39)]}
    for first, second in (("fp16", "int8"), ("int8", "int4")):
        ragbag.load(archive, dtype=first).save(tmp_path / "once")
        assert ragbag.check(archive, ragbag.load(tmp_path / "once", dtype=second, keys=keys)).mismatches == ()
    net.item.weight.data[0] *= 1.2
    other = ragbag.load(export_archive(net, example, tmp_path / "other.pt2", free), keys=keys)
    assert "other weights" in ragbag.check(archive, other).mismatches[0]


def test_fields_that_are_no_inputs_can_be_ignored():
    requests = requests_of(DIN)
    logged = [{**request, "ts": 1.7e9} for request in requests]
    with pytest.raises(NotFound, match=r'"ts".*--ignore-fields'):
        ragbag.check(DIN.archive, requests=logged)
    report = ragbag.check(DIN.archive, requests=logged, ignore_fields="ts")
    assert (report, report.assumed) == (ragbag.check(DIN.archive, requests=requests), ())


def test_the_page_shows_the_outputs():
    page = render(ragbag.check(RANKERS["multi_task"].archive))
    assert all(text in page for text in ("<h2>Outputs</h2>", "largest difference", "rating", "made up"))


@pytest.mark.parametrize(
    ("expected", "actual", "error"),
    [
        ([3, 4, -np.inf, np.nan], [3, 4.5, -np.inf, np.nan], 0.1),
        ([3, 4], [3, np.nan], np.inf),
        ([3, -np.inf], [3, -1e30], np.inf),
        ([3, 4], [[3, 4]], np.inf),
        ([True, False], [True, True], 1),
    ],
)
def test_a_value_that_is_not_finite_counts_only_where_the_sides_differ(expected, actual, error):
    difference = Difference()
    difference.add(np.array(expected), np.array(actual))
    assert difference.error == pytest.approx(error)


def test_a_wide_output_ranks_its_columns_and_ten_rows_rank_nothing():
    scores, difference = np.arange(40.0).reshape(2, 20), Difference()
    difference.add_ranking(scores[:, :5], scores[:, :5])
    assert difference.overlap is None
    difference.add_ranking(scores, np.roll(scores, -3, 1))
    assert difference.overlap == pytest.approx(0.7)


def test_a_frozen_batch_is_checked_at_its_own_size(tmp_path):
    example = DIN.arguments(DIN.request(3))
    output = ragbag.check(export_archive(DIN.net, example, tmp_path / "din.pt2", None)).outputs["output"]
    assert (output.rows, output.top_overlap) == (3 * output.requests, None)
    only_ids = None, {0: FREE}, None, {0: FREE}, None
    archive = export_archive(DLRM.net, DLRM.example, tmp_path / "dlrm.pt2", only_ids)
    output = ragbag.check(archive, dtype="fp32").outputs["output"]
    assert output.rows == 5 * output.requests
    assert output.error < 1e-5


def test_a_shared_history_is_one_sequence_of_the_lstm():
    request = {"inputs": {"item": [1, 2, 3]}, "shared": {"user": 4, "history": [5, 6, 7, 8]}}
    lstm = ragbag.check(RANKERS["lstm"].archive, requests=request).lstms["rnn"]
    assert (lstm.sequences, len(lstm.runs[0].error_by_step)) == (1, 4)


def test_score_requests_are_refused_for_a_source_with_no_graph():
    with pytest.raises(NotFound, match="not inputs of score, as the source has no graph"):
        ragbag.check(DIN.net, requests={"inputs": DIN.request()})
