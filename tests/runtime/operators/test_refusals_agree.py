"""Every backend and the router refuse the same requests in the same words."""

from dataclasses import dataclass

import numpy as np
import pytest

pytest.importorskip("grpc")

from support.lstms import lstm_arrays, named, uniform
from support.shards import Shards, save

import ragbag
from ragbag import InvalidRequest, Ragged
from ragbag.cluster.operators import ROUTED_JOBS
from ragbag.core.requests import EncodeRequest
from ragbag.kernels import rnn as lstm_kernel
from ragbag.runtime.operators import OPERATORS
from ragbag.runtime.operators.base import CheckedJob
from ragbag.runtime.slicing import SlicedRun
from ragbag.wire.operators import METHOD_OF_REQUEST
from ragbag.wire.requests import serialize_request


@pytest.fixture(scope="module")
def runners(tmp_path_factory):
    item = uniform(1, (40, 2))
    item[[35, 38], 1] = 1e30
    arrays = {"item.weight": item, "user.weight": np.float32([[1, 2], [1e30, 0]])}
    arrays |= named("rnn", lstm_arrays(2, 3)) | named("deep", lstm_arrays(2, 3, layers=2, bidirectional=True))
    path = save(tmp_path_factory.mktemp("refusals") / "model.ragbag", arrays, dtype="fp32")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lstm_kernel, "MAX_KEPT_BYTES", 10 * 2 * 3 * 4)
        with Shards(path, 2) as shards:
            assert [len(shards.router.specs[0].plan.pieces[name]) for name in ("item", "user")] == [2, 1]
            yield ragbag.load(path), ragbag.load(path, backend="reference"), shards.router


def state(value):
    return np.zeros((1, 1, 3)), np.full((1, 1, 3), value)


def shortened_exclude():
    exclude = Ragged([1, 2], lengths=[2])
    exclude.lengths[0] = 1
    return exclude


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda m: m.encode("rnn", [[[0, np.nan]]]), r"nan at position \[0, 1\]"),
        (lambda m: m.encode("rnn", [[[0, -1e38]]]), r"-1e\+38 at position \[0, 1\] is past the limit"),
        (lambda m: m.encode("rnn", [[1]], table="item", initial=state(np.inf)), "initial c: inf"),
        (lambda m: m.encode("rnn", [[1]], table="item", initial=state(1e30)), "initial c: .* past the limit"),
        (lambda m: m.encode("rnn", [[1, 40]], table="item"), "id 40 at position 1"),
        (lambda m: m.encode("rnn", [[38, 1, 35]], table="item"), r"row of id 35: 1e\+30"),
        (lambda m: m.encode("rnn", [[0, 1]], table="user"), r"row of id 1: 1e\+30"),
        (lambda m: m.encode("deep", [[1] * 11], table="item"), "may have 10 steps, not 11"),
        (lambda m: m.encode("rnn", np.ones((1, 1, 3))), "these are 3 wide"),
        (lambda m: m._execute(EncodeRequest("rnn", np.array([2]), "item", np.array([1]))), "add up to 2"),
        (lambda m: m.top_k("item", [1, 1], exclude=shortened_exclude()), "add up to 1"),
        (lambda m: m.top_k("user", [1e30, 0]), "row 1 for query 0 is too large"),
        (lambda m: m.lookup({"item": [[40]]}), "id 40 at position 0"),
    ],
)
def test_a_bad_request_gets_the_same_refusal_everywhere(runners, ask, message):
    refusals = set()
    for runner in runners:
        with pytest.raises(InvalidRequest, match=message) as refusal:
            ask(runner)
        refusals.add(str(refusal.value))
    assert len(refusals) == 1


def test_a_request_of_an_unknown_type_is_never_taken_for_another(runners):
    @dataclass
    class RankRequest:
        table: str = "item"

    def sliced(request):
        return SlicedRun(runners[0]._engine, CheckedJob(request, 1.0, 0), 0.1)

    for take in (*(runner._execute for runner in runners), serialize_request, sliced):
        with pytest.raises(InvalidRequest, match="no operator here takes a RankRequest"):
            take(RankRequest())


def test_every_layer_has_every_operator():
    assert list(OPERATORS) == list(METHOD_OF_REQUEST) == list(ROUTED_JOBS)
    assert [spec.name for spec in OPERATORS.values()] == [m.field for m in METHOD_OF_REQUEST.values()]
