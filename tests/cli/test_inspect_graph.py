import json
from dataclasses import asdict

from support.in_process import run_command
from support.rankers import RANKERS, export_archive

import ragbag
from ragbag.formats.bundle.reader import StoredTable
from ragbag.formats.extents import File

DLRM = RANKERS["dlrm"]


def graph_of(*arguments):
    return json.loads(run_command("inspect", *arguments, "--json").stdout)["graph"]


def lines_of(*arguments):
    return [" ".join(line.split()) for line in run_command("inspect", *arguments).stdout.splitlines()]


def test_json_gives_what_loading_does():
    graph = graph_of(DLRM.archive, "--dense", "top.2=int8")
    for dtype in ("fp32", "int8"):
        info = ragbag.load(DLRM.archive, dense=dtype).describe().graph
        sizes = {name: layer["bytes"][dtype] for name, layer in graph["dense"].items()}
        assert sizes == {name: layer.nbytes for name, layer in info.dense.items()}
    assert graph["inputs"] == json.loads(
        json.dumps({name: asdict(each) for name, each in info.inputs.items()})
    )
    assert [name for name, layer in graph["dense"].items() if layer["dtype"] == "int8"] == ["top.2"]
    assert (graph["merges_requests"], graph["frozen_batch"], graph["fault"]) == (True, False, None)


def test_text_shows_inputs_outputs_layers_and_merging():
    lines = lines_of(DLRM.archive, "--dense", "int8")
    assert {"dense float32 batch × 13", "items int64 batch × bag", "output float32 batch"} <= set(lines)
    assert any(line.startswith("top.2 128 64 fp32") and line.endswith("int8") for line in lines)
    assert "Requests can merge into one batch." in lines
    assert not any("top.2.weight" in line or "Warning" in line for line in lines)


def test_it_says_why_requests_cannot_merge():
    archive = RANKERS["listwise"].archive
    reason = graph_of(archive)["runs_alone"]
    assert any("runs alone" in line and reason in line for line in lines_of(archive))


def test_a_frozen_batch_is_warned_of_with_the_remedy(tmp_path):
    ranker = RANKERS["multi_task"]
    archive = export_archive(ranker.net, ranker.example, tmp_path / "frozen.pt2", dynamic_shapes=None)
    assert graph_of(archive)["frozen_batch"]
    assert any("frozen" in line and "dynamic_shapes" in line for line in lines_of(archive))


def test_a_graph_that_cannot_run_is_shown_beside_the_tables():
    archive = RANKERS["unsupported"].archive
    lines = lines_of(archive)
    assert any(line.startswith("item 120 8") for line in lines)
    assert any("cannot score" in line and "fft_fft" in line and "lgamma" in line for line in lines)
    assert "mixer" in graph_of(archive)["fault"]


def test_it_reads_no_rows(tmp_path, monkeypatch):
    ragbag.load(DLRM.archive, dtype="fp32").save(tmp_path / "bundle")
    monkeypatch.delattr(StoredTable, "fill")
    assert graph_of(tmp_path / "bundle") == graph_of(DLRM.archive)

    start = DLRM.archive.read_bytes().index(DLRM.net.item.weight[60].detach().numpy().tobytes())
    reads, fill = [], File.fill
    monkeypatch.setattr(
        File, "fill", lambda file, out, at: reads.append((at, len(out))) or fill(file, out, at)
    )
    assert graph_of(DLRM.archive)["dense"]
    # The zip's directory is read through a buffer, which may reach into a table.
    assert not [size for at, size in reads if at <= start < at + size and size <= 120 * 32 * 4]
