from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support.served import assert_same_result, damaged, served_model

from ragbag import InvalidRequest, KeyedRagged, RagbagError, Ragged
from ragbag.core.description import BATCH, DenseInfo, GraphInfo, TensorInfo
from ragbag.core.keys import RawKeys
from ragbag.core.requests import ScoreRequest, score_request
from ragbag.core.requests.score import KeyArray, score_input
from ragbag.core.results import Scores
from ragbag.wire.description import decode_description, encode_description
from ragbag.wire.framing import varint
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import Limits
from ragbag.wire.operators import SCORE
from ragbag.wire.operators.score import decode_any_score, decode_score
from ragbag.wire.packed_inputs import TYPE_NUMBERS
from ragbag.wire.requests import serialize_request
from ragbag.wire.responses import decode_reply, response_head, serialize_result

SHAPES = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
NAMES = st.sampled_from(["a", "b", "größe", "", "a.lengths"])
KEYS = st.sampled_from(["", "größe", "007", -1, 2**63, 2**64 - 1])


@st.composite
def bags(draw):
    keys = draw(st.sampled_from([(), ("x",), ("x", "y")]))
    lengths = np.array(draw(st.lists(st.integers(0, 3), max_size=3)) * max(len(keys), 1), np.int32)
    ids = draw(hnp.arrays(st.sampled_from([np.int32, np.int64]), int(lengths.sum())))
    ids = draw(st.just(ids) | st.lists(KEYS, min_size=len(ids), max_size=len(ids)))
    options = {"lengths": lengths, "weights": draw(st.none() | hnp.arrays(np.float32, len(ids)))}
    return KeyedRagged(keys, ids, **options) if keys else Ragged(ids, **options)


arrays = hnp.arrays(st.sampled_from(list(TYPE_NUMBERS)), SHAPES)
keys = st.lists(st.tuples(KEYS, KEYS), min_size=1, max_size=3).map(lambda rows: score_input("", rows))
named = st.dictionaries(NAMES, keys | arrays | arrays.map(np.transpose) | bags(), max_size=4)
requests = st.builds(ScoreRequest, named, named, st.booleans())


def contents(value):
    if isinstance(value, ScoreRequest):
        return [
            [(name, contents(each)) for name, each in part.items()] for part in (value.inputs, value.shared)
        ], value.skip_out_of_range
    if isinstance(value, KeyArray | RawKeys):
        return (value.shape, contents(value.values)) if isinstance(value, KeyArray) else value.tolist()
    if isinstance(value, Ragged | KeyedRagged):
        return getattr(value, "keys", None), *map(contents, (value.values, value.lengths, value.weights))
    return value if value is None else (value.dtype, value.shape, value.tobytes())


def outcome(decode, data):
    try:
        request, *names = decode(data, Limits())
    except InvalidRequest:
        return None
    return contents(request), names


@settings(max_examples=100)
@given(requests)
def test_a_request_of_any_form_survives_the_wire(request):
    payload = serialize_request(request, "name", "pinned").payload
    for data in (payload, pb.ScoreRequest.FromString(payload).SerializeToString()):
        for decode in (decode_score, decode_any_score):
            assert outcome(decode, data) == (contents(request), ["name", "pinned"])


@settings(max_examples=200)
@given(requests, requests, st.data())
def test_skipping_the_parser_agrees_with_protobuf_on_damaged_requests(first, second, data):
    payload = serialize_request(first).payload
    joined = st.sampled_from([serialize_request(second).payload, b"\x0a\x00"]).map(payload.__add__)
    payload = data.draw(damaged(payload) | joined)
    assert outcome(decode_score, payload) == outcome(decode_any_score, payload)


def test_one_layout_serves_requests_of_any_size_with_aligned_arrays():
    for rows in (1, 3, 3, 200, 0):
        request = score_request({"flag": np.ones(rows, bool), "id": np.arange(rows)}, {"user": 7})
        decoded = decode_score(serialize_request(request).payload, Limits())[0]
        assert contents(decoded) == contents(request)
        assert decoded.inputs["id"].flags.aligned


def test_arrays_of_another_byte_order_keep_their_values():
    request = score_request({"id": np.array([2**40, 1], ">i8"), "x": np.array([0.5], np.longdouble)}, None)
    decoded = decode_score(serialize_request(request).payload, Limits())[0].inputs
    assert (decoded["id"].tolist(), decoded["x"].tolist()) == ([2**40, 1], [0.5])


def test_plain_fields_give_every_form_of_input():
    inputs = [
        {"name": "price", "shape": [2, 1], "floats": [0.5, 2]},
        {"name": "fresh", "shape": [2], "bools": [True, False]},
        {"name": "hist", "ints": [3, 1, 2**40], "lengths": [3, 0], "weights": [1, 2, 3]},
        {"name": "sparse", "keys": ["a", "b"], "lengths": [0, 0, 0, 0]},
    ]
    data = pb.ScoreRequest(inputs=inputs, shared=[{"name": "user", "ints": [7]}]).SerializeToString()
    wanted = {
        "price": np.float32([[0.5], [2]]),
        "fresh": [True, False],
        "hist": Ragged([3, 1, 2**40], lengths=[3, 0], weights=[1, 2, 3]),
        "sparse": KeyedRagged(["a", "b"], [], lengths=[0] * 4),
    }
    assert contents(decode_score(data, Limits())[0]) == contents(score_request(wanted, {"user": 7}))


@given(st.dictionaries(NAMES, hnp.arrays(st.sampled_from([np.float32, np.int64, np.bool_]), SHAPES)))
def test_outputs_survive_the_wire_and_are_plain_numbers_to_other_clients(outputs):
    scores, head = Scores(outputs, "r"), response_head("r", "isa", True, 1, 1)
    message = pb.ScoreResponse.FromString(b"".join(serialize_result(scores, head)))
    for output in message.outputs:
        values = [*output.floats, *output.ints, *output.bools]
        np.testing.assert_array_equal(np.reshape(values, output.shape), outputs[output.name])
    assert_same_result(decode_reply(message, serialize_request(ScoreRequest({}, {}))).result, scores)


@pytest.mark.parametrize("output", [{"type": 99}, {"type": 1, "shape": [2], "floats": [1]}])
def test_a_malformed_output_is_an_error(output):
    with pytest.raises(RagbagError, match="reply is malformed"):
        decode_reply(pb.ScoreResponse(outputs=[output]), serialize_request(ScoreRequest({}, {})))


@pytest.mark.parametrize("lengths", [[2, -1], [2, 0], [0, 0], [2**63 - 1, 2**63 - 1, 3]])
def test_packed_lengths_are_checked_for_each_input(lengths):
    bags = {name: Ragged([5], lengths=[1]) for name in "abc"}
    bags["b"].lengths, bags["c"].lengths = np.array(lengths), np.array([0])
    with pytest.raises(InvalidRequest, match=r'input "b": .*length'):
        decode_score(serialize_request(ScoreRequest(bags, {})).payload, Limits())


def test_a_graph_s_description_survives_the_wire():
    inputs = {
        "a": TensorInfo("int64", (BATCH,), True, True, "sparse"),
        "b": TensorInfo("bool", (0, "length")),
    }
    dense = {"top": DenseInfo(3, 1, "int8", 2**33)}
    for graph in (
        GraphInfo(inputs, {"loss": TensorInfo("float32", ())}, dense, runs_alone="why", id_limits={"a": 9}),
        GraphInfo({}, {}, {}, fault="why"),
        GraphInfo({}, {}, {}),
    ):
        message = encode_description(replace(served_model().describe(), graph=graph), "name", Limits(), 1)
        assert vars(decode_description(message).graph) == vars(graph)


def plain(**fields):
    return {"inputs": [{"name": "x", **fields}]}


def packed(sizes, nbytes, **form):
    return plain(packed={"type": pb.ELEMENT_TYPE_INT64} | form) | {
        "packed_sizes": sizes,
        "packed_values": bytes(nbytes),
    }


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"inputs": [{"name": "x", "ints": [1]}] * 2}, '"x" appears twice'),
        ({"shared": [{"name": "x", "packed": {"type": 1}}] * 2}, '"x" appears twice'),
        (plain(ints=[1], floats=[1]), '"x" has both floats and ints'),
        (plain(ints=[1, 2]), r'"x" has shape \[\], but holds 2 values'),
        (plain(shape=[2**63, 0]), '"x": .* not a possible shape'),
        (plain(shape=[1] * 33, ints=[1]), '"x" has 33 dimensions'),
        (plain(floats=[1], lengths=[1]), '"x" is bags'),
        (plain(ints=[1], lengths=[1], shape=[1]), '"x" is bags'),
        (plain(ints=[1], lengths=[2]), '"x": the lengths add up to 2'),
        (plain(ints=[1], lengths=[2, -1]), '"x": length -1'),
        (plain(ints=[1], lengths=[1], weights=[1, 2]), '"x": weights have shape'),
        (plain(lengths=[0] * 3, keys=["a", "b"]), '"x": 3 lengths cannot be shared'),
        (plain(ints=[1] * 5, shape=[5]), "5 ids, but the limit is 4"),
        (plain(lengths=[0] * 5), "5 bags, but the limit is 4"),
        (plain(ints=[1]) | {"packed_values": bytes(8)}, '"x" is not packed'),
        (plain(ints=[1], packed={"type": 1}), '"x" is packed, so it takes no ints'),
        (packed([], 8, type=0), '"x" is packed, but has no type'),
        (packed([], 8, type=99), "does not know element type number 99"),
        (packed([], 8, rank=2**31), '"x" has 2147483648 dimensions'),
        (packed([1], 8), "1 packed_sizes, but the packed inputs need 0"),
        (packed([2], 8, rank=1), '"x": its sizes reach past the 8 bytes'),
        (packed([2**63, 2], 8, rank=2), '"x": its sizes reach past'),
        (packed([2**63, 0], 0, rank=2), '"x": .* not a possible shape'),
        (packed([1], 16, rank=1), "has 16 bytes, but the packed inputs take 8"),
        (packed([], 8, weighted=True), '"x" has weights or keys'),
        (packed([0, 1], 8, lengths_type=1), '"x": bags have no rank, and their ids and lengths must be INT'),
        (packed([1, 1], 16, lengths_type=2), '"x": the lengths add up to 0'),
        (packed([5], 40, rank=1), "5 ids, but the limit is 4"),
        (packed([0, 5], 40, lengths_type=2), "5 bags, but the limit is 4"),
    ],
)
def test_a_contradictory_message_is_refused_by_name(fields, message):
    limits = Limits(max_ids=4)
    with pytest.raises(InvalidRequest, match=message):
        SCORE.check_limits(decode_score(pb.ScoreRequest(**fields).SerializeToString(), limits)[0], limits)


@pytest.mark.parametrize("part", [lambda entry: entry, lambda entry: entry.packed])
def test_a_field_from_a_newer_client_is_refused_inside_an_input(part):
    message = pb.ScoreRequest(**packed([], 8))
    part(message.inputs[0]).MergeFromString(varint(99 << 3) + b"\1")
    with pytest.raises(InvalidRequest, match=r'does not know field 99 of \w+ "x"'):
        decode_score(message.SerializeToString(), Limits())
