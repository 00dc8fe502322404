"""`encode` as its callers see it: on a model, and through a real server."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from support.lstms import assert_same_bits, gru_arrays, lstm_arrays, named, uniform
from support.server import ServerProcess

import ragbag
from ragbag.core.requests import encode_request
from ragbag.kernels import cpu
from ragbag.kernels.rnn import PackedRnn

ARRAYS = {
    "item.weight": uniform(1, (30, 2)),
    "user.weight": np.float32([[1, 2], [3, 4], [1e30, 0]]),
    "wide.weight": uniform(2, (3, 5)),
    **named("rnn", lstm_arrays(2, 4, layers=2, projection=3)),
    **named("both", lstm_arrays(2, 5, bidirectional=True)),
    **named("gru", gru_arrays(2, 3, layers=2)),
}
HISTORIES = [[3, 1, 4, 1, 5], [], [9, 2], [6]]


@pytest.fixture(scope="module")
def model():
    return ragbag.load(ARRAYS)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("encode") / "model.npz"
    np.savez(path, **ARRAYS)
    return path


@pytest.fixture(scope="module")
def client(checkpoint):
    with ServerProcess(checkpoint) as server, server.client() as client:
        yield client


@pytest.fixture(params=["model", "client"])
def recommender(request):
    return request.getfixturevalue(request.param)


def test_h_is_as_wide_as_the_projection_and_c_as_the_hidden_size(recommender):
    state = recommender.encode("rnn", HISTORIES, table="item")
    assert (state.h.shape, state.c.shape, state.output) == ((2, 4, 3), (2, 4, 4), None)
    assert (state.revision, state.reduce_range) == (recommender.revision, cpu.default_reduce_range())


def test_a_gru_is_listed_beside_the_lstms_and_its_state_has_no_c(recommender):
    cells = {name: info.cell for name, info in recommender.rnns.items()}
    assert (cells, set(recommender.lstms)) == ({"rnn": "lstm", "both": "lstm", "gru": "gru"}, {"rnn", "both"})
    state = recommender.encode("gru", HISTORIES, table="item")
    assert (state.h.shape, state.c) == ((2, 4, 3), None)


def test_a_gru_continues_from_h_in_any_form(recommender):
    earlier = recommender.encode("gru", HISTORIES, table="item")
    wanted = recommender.encode("gru", [ids * 2 for ids in HISTORIES], table="item")
    for initial in (earlier.h, earlier.h.tolist(), (earlier.h, None)):
        assert_same_bits(recommender.encode("gru", HISTORIES, table="item", initial=initial), wanted)


@pytest.mark.parametrize("name", ["rnn", "both", "gru"])
def test_steps_that_are_out_of_range_are_dropped_on_request(recommender, name):
    ask = partial(recommender.encode, name, table="item", return_sequences=True)
    dirty = [[30, 3, 1, 4, -1, 1, 5], [2**40], [9, 2, 30], [6]]
    assert_same_bits(ask(dirty, out_of_range="skip"), ask(HISTORIES))
    with pytest.raises(ragbag.InvalidRequest, match='Pass out_of_range="skip"'):
        ask(dirty)


@pytest.mark.parametrize("lstm", ["rnn", "both", "gru"])
def test_a_server_gives_the_local_bits_for_ids_and_for_vectors(model, client, lstm):
    wanted = model.encode(lstm, HISTORIES, table="item", return_sequences=True)
    vectors = [model.lookup({"item": [ids]}, pooling="none")["item"] for ids in HISTORIES]
    assert_same_bits(client.encode(lstm, HISTORIES, table="item", return_sequences=True), wanted)
    assert_same_bits(client.encode(lstm, vectors, return_sequences=True), wanted)


def test_an_empty_sequence_keeps_its_initial_state_and_its_place(recommender):
    h, c = uniform(1, (2, 3, 3)), uniform(2, (2, 3, 4))
    histories = [[7, 8], [], [9]]
    state = recommender.encode("rnn", histories, table="item", initial=(h, c), return_sequences=True)
    assert_same_bits((state.h[:, 1], state.c[:, 1]), (h[:, 1], c[:, 1]))
    assert_same_bits([state.output[[1, 2]]], [state.h[-1, [0, 2]]])
    for i in (0, 2):
        alone = recommender.encode("rnn", [histories[i]], table="item", initial=(h[:, [i]], c[:, [i]]))
        assert_same_bits((state.h[:, [i]], state.c[:, [i]]), (alone.h, alone.c))
    assert_same_bits((h, c), (uniform(1, h.shape), uniform(2, c.shape)))


@pytest.mark.parametrize("name", ["rnn", "gru"])
def test_sending_only_new_events_gives_the_bits_of_the_whole_history(recommender, name):
    earlier = recommender.encode(name, [ids[:2] for ids in HISTORIES], table="item")
    later = recommender.encode(name, [ids[2:] for ids in HISTORIES], table="item", initial=earlier)
    assert_same_bits(later, recommender.encode(name, HISTORIES, table="item"))


@pytest.mark.parametrize("table", [None, "item"])
@pytest.mark.parametrize("batch", [0, 2])
def test_a_request_without_steps_is_valid(recommender, table, batch):
    state = recommender.encode("both", [[]] * batch, table=table, return_sequences=True)
    zeros = np.zeros((2, batch, 5), np.float32)
    assert_same_bits(state, (zeros, zeros, np.zeros((0, 10), np.float32)))


@pytest.mark.parametrize(
    ("lstm", "sequences", "options", "message"),
    [
        ("both", [[1]], {"table": "item", "initial": (np.zeros((2, 1, 5)),) * 2}, '"both" is bidirectional'),
        ("rnn", [[1]], {"table": "item", "initial": (np.zeros((2, 1, 4)),) * 2}, "initial h has shape"),
        ("rnn", [[1]], {"table": "item", "initial": np.zeros((2, 1, 3))}, "has a state of two parts"),
        ("gru", [[1]], {"table": "item", "initial": (np.zeros((2, 1, 3)),) * 2}, 'GRU "gru" has no c'),
        ("gru", [[1]], {"table": "item", "initial": np.zeros((1, 3))}, r"must be \(2, 1, 3\)"),
        ("gru", [[1]], {"table": "item", "out_of_range": "clip"}, "out_of_range"),
        ("rnn", [[1, 30]], {"table": "item"}, 'table "item": id 30 at position 1 is out of range'),
        ("rnn", [[1]], {"table": "wide"}, '"wide" has dim 5'),
        ("rnn", [[0, 2]], {"table": "user"}, r"row of id 2: 1e\+30"),
        ("rnn", [[[0, np.nan]]], {}, r"nan at position \[0, 1\]"),
        ("rnn", [[[0, 1e38]]], {}, r"1e\+38 at position \[0, 1\] is past the limit"),
        ("rnn", [[[0, 1, 2]]], {}, "these are 3 wide"),
    ],
)
def test_a_bad_request_is_refused_and_the_next_is_answered(recommender, lstm, sequences, options, message):
    with pytest.raises(ragbag.InvalidRequest, match=message):
        recommender.encode(lstm, sequences, **options)
    assert recommender.encode("rnn", [[0]], table="user").h.any()


def test_concurrent_callers_get_their_own_answers(model, recommender):
    def ask(target, seed):
        steps = uniform(seed, (1 + seed % 40, 2), 1 + seed)
        return target.encode(("rnn", "both", "gru")[seed % 3], [steps], return_sequences=seed % 2 == 0)

    with ThreadPoolExecutor(8) as pool:
        for seed, got in enumerate(pool.map(ask, [recommender] * 100, range(100))):
            assert_same_bits(got, ask(model, seed))


def test_a_batch_takes_one_native_call_for_each_layer_and_a_bad_job_fails_alone(model, monkeypatch):
    initial = uniform(1, (2, 1, 3)), uniform(2, (2, 1, 4))
    changed_later = uniform(3, (2, 2))
    requests = [
        encode_request("rnn", HISTORIES, "item", None, True),
        encode_request("both", HISTORIES, "item", None, False),
        encode_request("rnn", [changed_later], None, None, False),
        encode_request("rnn", [[1, 0]], "user", initial, False),
        encode_request("rnn", [uniform(4, (3, 2))], None, initial, True),
        encode_request("gru", HISTORIES, "item", None, True),
    ]
    engine = model._engine
    alone, jobs = list(map(engine.execute, requests)), list(map(engine.prepare, requests))
    changed_later[1, 0] = np.nan
    sizes, run = [], PackedRnn.run
    monkeypatch.setattr(PackedRnn, "run", lambda self, *args: sizes.append(len(args[0])) or run(self, *args))
    answers = engine.run(jobs)
    assert sizes == [4, 1, 1]
    assert "nan at position [1, 0]" in str(answers[2])
    for i in (0, 1, 3, 4, 5):
        assert_same_bits(answers[i], alone[i])
        parts = answers[i].h, answers[i].c, answers[i].output
        assert jobs[i].reply_bytes == sum(part.nbytes for part in parts if part is not None)


def test_a_server_shows_its_isa_and_the_range_that_it_was_given(checkpoint):
    other = not cpu.default_reduce_range()
    settings = {"RAGBAG_ISA": "scalar", "RAGBAG_REDUCE_RANGE": str(other).lower()}
    with ServerProcess(checkpoint, env=settings) as server, server.client() as client:
        state = client.encode("rnn", HISTORIES, table="item")
        assert (client.describe().isa, client.reduce_range, state.reduce_range) == ("scalar", other, other)
        server.wait_for(f"^serving .*scalar.*reduce_range {'on' if other else 'off'}")
    assert_same_bits(state, ragbag.load(ARRAYS, reduce_range=other).encode("rnn", HISTORIES, table="item"))
    assert state.h.tobytes() != ragbag.load(ARRAYS).encode("rnn", HISTORIES, table="item").h.tobytes()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_length_of_a_sequence(checkpoint):
    program = """
import re, sys, numpy as np, ragbag
def peak_kib():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
model = ragbag.load(sys.argv[1])
history = ragbag.Ragged(np.ones(1_000_000, np.int32), lengths=[1_000_000])
open("/proc/self/clear_refs", "w").write("5")
before = peak_kib()
for name in model.rnns:
    model.encode(name, history, table="item")
print(peak_kib() - before)
"""
    # Keeping even the two inputs of each step would take 7,800 KiB.
    assert int(subprocess.check_output([sys.executable, "-c", program, checkpoint])) < 3000
