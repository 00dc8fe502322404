import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.served import assert_same_result, damaged, lookup_of, lookups, requests, served_model

import ragbag
from ragbag import InvalidRequest, NotFound, RagbagError
from ragbag.core.requests import lookup_request
from ragbag.wire import errors
from ragbag.wire.arrays import listed_ints, listed_strings
from ragbag.wire.description import decode_description, encode_description
from ragbag.wire.framing import varint
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import Limits
from ragbag.wire.operators import ENCODE, LOOKUP, METHODS, TOP_K
from ragbag.wire.operators.lookup import decode_any_lookup, decode_lookup
from ragbag.wire.requests import serialize_request
from ragbag.wire.responses import decode_reply, response_head, serialize_result
from ragbag.wire.stream_request import decode_stream_message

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


@settings(max_examples=120)
@given(requests)
def test_a_request_and_its_result_survive_the_wire(request):
    wanted, encoded = served_model()._execute(request), serialize_request(request, "name", "pinned")
    rewritten = MESSAGES[encoded.method].FromString(encoded.payload).SerializeToString()
    for payload in (encoded.payload, rewritten):
        assert encoded.method.decode_request(payload, Limits())[1:] == ("name", "pinned")
        result = answer(encoded.method.decode_request, payload)
        head = response_head(result.revision, "isa", served_model().reduce_range, 3, 2)
        reply = decode_reply(
            encoded.method.response_type.FromString(b"".join(serialize_result(result, head))), encoded
        )
        assert_same_result(reply.result, wanted)
        assert reply[1:] == (3, 2)


@settings(max_examples=300)
@given(requests, st.data())
def test_a_damaged_request_is_answered_or_refused_and_nothing_else(request, data):
    encoded = serialize_request(request)
    outcome = answer(encoded.method.decode_request, data.draw(damaged(encoded.payload)))
    assert outcome in (InvalidRequest, NotFound) or outcome.revision == served_model().revision


@settings(max_examples=200)
@given(st.sampled_from(METHODS), st.binary(max_size=40))
def test_random_bytes_are_refused(method, data):
    assert answer(method.decode_request, data) in (InvalidRequest, NotFound)


@settings(max_examples=150)
@given(lookups(), lookups(), st.data())
def test_reading_ids_in_place_agrees_with_protobuf(first, second, data):
    payload = serialize_request(first).payload
    payload = data.draw(damaged(payload) | st.just(payload + serialize_request(second).payload))
    quick, full = answer(decode_lookup, payload), answer(decode_any_lookup, payload)
    if isinstance(full, type):
        assert quick is full
    else:
        assert_same_result(quick, full)


def test_large_ids_are_read_without_a_copy_and_wide_ones_do_not_wrap():
    for last in (5, 2**31, -(2**31) - 1):
        ids = np.append(np.arange(10_000), last)
        bags = ragbag.KeyedRagged(["T"], ids, lengths=[len(ids)])
        payload = serialize_request(lookup_request(bags, None, "skip")).payload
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
        (ENCODE, {"initial_c": ONE}, "Set both, or neither"),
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
        method.decode_request(MESSAGES[method](**fields).SerializeToString(), Limits(max_ids=2))


@pytest.mark.parametrize(
    ("decode", "start"),
    [
        *((method.decode_request, b"") for method in METHODS),
        (decode_lookup, serialize_request(lookup_of(1)).payload),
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


@pytest.mark.parametrize("count", [0, 1, 1 << 14, (1 << 15) + 1])
def test_long_lists_are_read_in_pieces_without_losing_a_value(count):
    numbers = [2**64 - 1 - number for number in range(count)]
    message = pb.Integers(unsigned_values=numbers, strings=map(str, numbers))
    assert listed_ints(message.unsigned_values, np.uint64).tolist() == numbers
    keys = listed_strings(message.strings, "ids")
    assert keys.forms.tolist() == [20] * count
    assert keys.text.tobytes().decode() == "".join(map(str, numbers))
