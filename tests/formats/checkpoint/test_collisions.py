"""TorchRec's managed-collision maps, against the answers that TorchRec gave in torchrec/collisions.json."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.in_process import run_command
from torch import nn

import ragbag

FOLDER = Path(__file__).with_name("torchrec")
EXPECTED = json.loads((FOLDER / "collisions.json").read_text())
SEQUENCES = FOLDER / "collisions_sequences.pt"
IDS = "_managed_collision_collection._managed_collision_modules.t_user._mch_sorted_raw_ids"


def load_quietly(source, **options):
    with warnings.catch_warnings(action="error"):
        return ragbag.load(source, **{"dtype": "fp32"} | options)


def assert_answers(model, case, *, known_only=False):
    assert len(model.tables) == len(EXPECTED[case])
    for name in model.tables:
        expected = EXPECTED[case][name.rpartition(".")[2]]
        ids, vectors = np.array(expected["ids"]), np.float32(expected["vectors"])
        chosen = model._parts.keys[name].rows_of(ids) >= 0
        assert 4 < chosen.sum() < len(ids)
        chosen |= not known_only
        np.testing.assert_allclose(model.lookup({name: ids[chosen]})[name], vectors[chosen], atol=1e-6)


def as_module(state):
    """The same names and buffers in a live module, which needs no TorchRec."""
    root = nn.Module()
    for key, tensor in state.items():
        *path, name = key.split(".")
        owner = root
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        owner.register_buffer(name, tensor)
    return root


@pytest.mark.parametrize("case", ["sequences", "bags"])
def test_known_evicted_and_unseen_ids_read_the_rows_that_torchrec_reads(case, tmp_path):
    model = load_quietly(FOLDER / f"collisions_{case}.pt")
    assert_answers(model, case)
    model.save(tmp_path / "bundle")
    assert_answers(load_quietly(tmp_path / "bundle"), case)


def test_a_quantized_collection_keeps_its_map():
    assert_answers(load_quietly(FOLDER / "collisions_quantized.pt", dtype=None, layout="int8:4"), "quantized")


def test_the_map_is_found_in_every_form_of_the_state_dict(tmp_path):
    state = torch.load(SEQUENCES)
    save_file(state, tmp_path / "model.safetensors")
    wrapped = {"epoch": 3, "state_dict": {f"module.sparse.{key}": value for key, value in state.items()}}
    for source in (state, wrapped, tmp_path / "model.safetensors", as_module(state)):
        assert_answers(load_quietly(source), "sequences")


def test_one_table_can_be_chosen_with_its_map():
    assert [keys.count for keys in load_quietly(SEQUENCES, tables="t_item").describe().keys.values()] == [7]


def test_maps_in_another_order_than_their_tables_are_paired_as_torchrec_pairs_them():
    with pytest.warns(UserWarning, match="by their order, not their names"):
        assert_answers(ragbag.load(FOLDER / "collisions_reordered.pt", dtype="fp32"), "reordered")


def test_a_sharded_model_is_exact_for_known_ids_and_warns_of_unknown_ones():
    with pytest.warns(UserWarning, match="trained in 2 shards"):
        assert_answers(ragbag.load(FOLDER / "collisions_sharded", dtype="fp32"), "sharded", known_only=True)
    load_quietly(FOLDER / "collisions_sharded", unknown_id=0)


@pytest.mark.parametrize(
    ("case", "message"), [("hash_func", "has an input_hash_func"), ("hash_zch", "is a HashZchManaged")]
)
def test_a_map_that_hashes_is_refused_until_its_keys_are_set_aside(case, message):
    with pytest.raises(ragbag.CheckpointError, match=f"{message}.*--keys NAME=none"):
        ragbag.load(FOLDER / f"collisions_{case}.pt")
    assert not load_quietly(FOLDER / f"collisions_{case}.pt", keys={"*": None}).describe().keys


def test_a_live_module_with_a_hash_function_is_refused():
    module = as_module(torch.load(SEQUENCES))
    module.get_submodule(IDS.rpartition(".")[0])._input_hash_func = torch.remainder
    with pytest.raises(ragbag.CheckpointError, match="has an input_hash_func"):
        ragbag.load(module)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ids: ids[:8], "does not cover its 16 rows"),
        (lambda ids: ids.float(), "has no int64 tensor"),
        (lambda ids: ids[[0, *range(15)]], "in two slots"),
    ],
)
def test_a_map_that_does_not_fit_is_refused(change, message):
    state = torch.load(SEQUENCES)
    with pytest.raises(ragbag.CheckpointError, match=message):
        ragbag.load(state | {IDS: change(state[IDS])})


def test_a_map_without_a_table_is_warned_of():
    state = {key.replace("embeddings.t_user", "own"): value for key, value in torch.load(SEQUENCES).items()}
    with pytest.warns(UserWarning, match="nothing says which table it serves"):
        assert len(ragbag.load(state).describe().keys) == 1


def test_the_commands_say_where_the_keys_came_from_and_check_them():
    assert "managed-collision maps" in run_command("inspect", SEQUENCES).stdout
    outcome = run_command("check", SEQUENCES, "--max-error", 0.02)
    assert outcome.status == 0, outcome
    assert "left out: 4 of the 12 rows" in outcome.stdout
