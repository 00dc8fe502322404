import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.served import assert_same_result, lookup_of, lookups, requests, served_model

import ragbag
from ragbag import InvalidRequest, NotFound, RagbagError
from ragbag.core.requests import lookup_request
from ragbag.wire import errors
from ragbag.wire.decoding import DECODERS, decode_any_lookup, decode_lookup, decode_stream_message
from ragbag.wire.description import decode_description, encode_description
from ragbag.wire.framing import varint
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import Limits
from ragbag.wire.methods import ENCODE, LOOKUP, METHODS, TOP_K
from ragbag.wire.requests import encode_request
from ragbag.wire.responses import RESPONSES, decode_reply, encode_result, response_head

MESSAGES = {LOOKUP: pb.LookupRequest, ENCODE: pb.EncodeRequest, TOP_K: pb.TopKRequest}


def answer(decode, data):
    """A result, or the class of the refusal. Any other exception fails the test."""
    engine = served_model()._engine
    try:
        request, _, _ = decode(data, Limits())
        (outcome,) = engine.run([engine.prepare(request)])
    except (InvalidRequest, NotFound) as error:
        outcome = error
    return type(outcome) if isinstance(outcome, RagbagError) else outcome


@st.composite
def damaged(draw, payload):
    data = bytearray(payload)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.sampled_from([0, 1, 1, 1, 4, 10_000]))] = draw(st.binary(max_size=3))
    return bytes(data)


@settings(max_examples=120)
@given(requests)
def test_a_request_and_its_result_survive_the_wire(request):
    wanted, encoded = served_model()._execute(request), encode_request(request, "name", "pinned")
    rewritten = MESSAGES[encoded.method].FromString(encoded.payload).SerializeToString()
    for payload in (encoded.payload, rewritten):
        assert DECODERS[encoded.method](payload, Limits())[1:] == ("name", "pinned")
        result = answer(DECODERS[encoded.method], payload)
        head = response_head(result.revision, "isa", served_model().reduce_range, 3, 2)
        reply = decode_reply(
            RESPONSES[encoded.method].FromString(b"".join(encode_result(result, head))), encoded
        )
        assert_same_result(reply.result, wanted)
        assert reply[1:] == (3, 2)


@settings(max_examples=300)
@given(requests, st.data())
def test_a_damaged_request_is_answered_or_refused_and_nothing_else(request, data):
    encoded = encode_request(request)
    outcome = answer(DECODERS[encoded.method], data.draw(damaged(encoded.payload)))
    assert outcome in (InvalidRequest, NotFound) or outcome.revision == served_model().revision


@settings(max_examples=200)
@given(st.sampled_from(METHODS), st.binary(max_size=40))
def test_random_bytes_are_refused(method, data):
    assert answer(DECODERS[method], data) in (InvalidRequest, NotFound)


@settings(max_examples=150)
@given(lookups(), lookups(), st.data())
def test_reading_ids_in_place_agrees_with_protobuf(first, second, data):
    payload = encode_request(first).payload
    payload = data.draw(damaged(payload) | st.just(payload + encode_request(second).payload))
    quick, full = answer(decode_lookup, payload), answer(decode_any_lookup, payload)
    if isinstance(full, type):
        assert quick is full
    else:
        assert_same_result(quick, full)


def test_large_ids_are_read_without_a_copy_and_wide_ones_do_not_wrap():
    for last in (5, 2**31, -(2**31) - 1):
        ids = np.append(np.arange(10_000), last)
        bags = ragbag.KeyedRagged(["T"], ids, lengths=[len(ids)])
        payload = encode_request(lookup_request(bags, None, "skip")).payload
        decoded = decode_lookup(payload, Limits())[0].bags.values
        assert decoded.tolist() == ids.tolist()
        assert decoded.itemsize == (4 if last == 5 else 8)
        assert np.shares_memory(decoded, np.frombuffer(payload, np.uint8))


ONE = {"values": [1]}
BAG = {"features": ["T"], "ids": ONE, "lengths": ONE}


@pytest.mark.parametrize(
    ("method", "fields", "message"),
    [
        (LOOKUP, {}, "names no feature"),
        (LOOKUP, BAG | {"ids": {"values": [1], "raw_int32": b"\1\0\0\0"}}, "ids come in two forms"),
        (LOOKUP, BAG | {"ids": {"raw_int64": b"\1\0\0\0"}}, "4 bytes, which is not a whole number of int64s"),
        (LOOKUP, BAG | {"ids": {"values": [1, 2, 3]}}, "3 ids, but the limit is 2"),
        (LOOKUP, BAG | {"pooling": [9]}, "does not know pooling number 9"),
        (LOOKUP, BAG | {"pooling": [1, 1]}, "2 pooling modes for 1 features"),
        (LOOKUP, BAG | {"out_of_range": -1}, "does not know out_of_range number -1"),
        (LOOKUP, BAG | {"weights": {}}, "weights have shape"),
        (LOOKUP, BAG | {"weights": {"values": [2]}, "unweighted": ["T"]}, "its weights must be 1"),
        (ENCODE, {"initial_h": ONE}, "Set both, or neither"),
        (ENCODE, {"vectors": ONE}, "must have shape"),
        (ENCODE, {"vectors": {"values": [1], "raw": b"abcd"}}, "two forms"),
        (TOP_K, {"queries": {"values": [1], "shape": [2, 2]}}, "but hold 1 values"),
        (TOP_K, {"queries": {"shape": [2**63, 0]}}, "but hold 0 values"),
        (TOP_K, {"queries": {"shape": [0] * 100}}, "100 dimensions"),
        (TOP_K, {"queries": ONE, "exclude_ids": ONE}, "lengths add up to 0"),
    ],
)
def test_a_contradictory_message_is_refused(method, fields, message):
    with pytest.raises(InvalidRequest, match=message):
        DECODERS[method](MESSAGES[method](**fields).SerializeToString(), Limits(max_ids=2))


@pytest.mark.parametrize(
    ("decode", "start"),
    [
        *((decode, b"") for decode in DECODERS.values()),
        (decode_lookup, encode_request(lookup_of(1)).payload),
        (lambda data, _: decode_stream_message(data), b""),
    ],
)
def test_a_field_from_a_newer_client_is_refused_and_not_ignored(decode, start):
    with pytest.raises(InvalidRequest, match="does not know field 99"):
        decode(start + varint(99 << 3) + b"\1", Limits())


def test_a_description_survives_the_wire():
    description = served_model().describe()
    assert decode_description(encode_description(description, "name", Limits(), 1)) == description


@pytest.mark.parametrize(
    "kind",
    [
        RagbagError,
        errors.RevisionMismatch,
        *(k for k in RagbagError.__subclasses__() if k.__name__ in ragbag.__all__),
    ],
)
def test_an_error_keeps_its_class_and_message(kind):
    error = errors.from_message(errors.as_message(kind("größe")))
    assert (type(error), str(error)) == (kind, "größe")


def test_an_unknown_reason_is_judged_by_its_code():
    assert type(errors.from_message(pb.Error(code=8, reason="QUOTA_OF_THE_FUTURE"))) is ragbag.Overloaded
