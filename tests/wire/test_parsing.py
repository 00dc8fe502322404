"""Fields are counted before they are parsed, and the scanner reads a message as protobuf does."""

import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from support.fields import UNKNOWN_FIELD, inside, is_repeated, messages_within, shortest, sized, wire_type

from ragbag import InvalidRequest
from ragbag.kernels import _native
from ragbag.wire import parsing
from ragbag.wire.arrays import listed_values
from ragbag.wire.framing import varint
from ragbag.wire.generated import open_inference_pb2
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import MAX_REPEATS, Limits
from ragbag.wire.operators import LOOKUP, SCORE, TOP_K
from ragbag.wire.parsing import parse, parse_known
from ragbag.wire.stream_request import decode_call, decode_stream_message

KINDS = [
    pb.LookupRequest,
    pb.EncodeRequest,
    pb.TopKRequest,
    pb.ScoreRequest,
    pb.DescribeRequest,
    pb.StreamRequest,
    open_inference_pb2.ModelInferRequest,
    open_inference_pb2.ModelReadyRequest,
    health_pb2.HealthCheckRequest,
    reflection_pb2.ServerReflectionRequest,
]
for_each_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
FEW = Limits(max_ids=10, max_steps=5)
KEY_FIELDS = ("strings", "bytes_contents")


def is_number_list(field):
    return is_repeated(field) and wire_type(field) != 2


@for_each_kind
def test_too_many_of_any_field_at_any_depth_are_refused_unparsed(kind, monkeypatch):
    monkeypatch.setattr(parsing, "_parse_counted", lambda *_: pytest.fail("it was parsed"))
    for message, path in {message: path for path, message in messages_within(kind.DESCRIPTOR)}.items():
        floods = [("unknown fields", b"\x78\0" * (MAX_REPEATS + 1))]
        for field in message.fields:
            name = f"{MAX_REPEATS} of the field {message.name}.{field.name}"
            if is_number_list(field):
                floods.append((f"{FEW.max_numbers} numbers", shortest(field) * (FEW.max_numbers + 1)))
                floods.append((name, sized(field.number) * (MAX_REPEATS + 1)))
            elif field.name in KEY_FIELDS:
                floods.append((f"{FEW.max_keys} string keys", shortest(field) * (FEW.max_keys + 1)))
            else:
                floods.append((name, shortest(field) * (MAX_REPEATS + 1)))
        for cause, flood in floods:
            with pytest.raises(InvalidRequest, match=cause):
                parse(kind, inside(path, flood), FEW)


def test_fields_count_together_however_they_are_spread():
    half = MAX_REPEATS // 2
    spread = sized(3, sized(8) * half) + sized(4, sized(8) * half)
    assert len(parse_known(pb.ScoreRequest, spread).shared[0].keys) == half
    with pytest.raises(InvalidRequest, match=r"of the field Input\.keys"):
        parse_known(pb.ScoreRequest, spread + sized(3, sized(8)))
    with pytest.raises(InvalidRequest, match="unknown fields"):
        parse(pb.ScoreRequest, b"\x7b" + b"\x08\0" * MAX_REPEATS + b"\x7c")  # in a group


def test_packed_integers_count_one_by_one():
    def request(count):
        return sized(1, sized(1, b"\x81\1" * FEW.max_keys)) + sized(2, sized(1, b"\1" * count))

    assert len(parse_known(pb.LookupRequest, request(FEW.max_keys), FEW).ids.values) == FEW.max_keys
    with pytest.raises(InvalidRequest, match=r"numbers\. .* raise --max-ids"):
        parse_known(pb.LookupRequest, request(FEW.max_keys + 1), FEW)


def test_the_keys_of_packed_inputs_count_together():
    keys = sized(2) * MAX_REPEATS
    inputs = [{"name": name, "packed": {"type": "ELEMENT_TYPE_KEYS", "rank": 1}} for name in "ab"]
    message = pb.ScoreRequest(packed_values=keys * 2, packed_sizes=[0, len(keys)] * 2, inputs=inputs)
    with pytest.raises(InvalidRequest, match=r"of the field Integers\.raw_int32"):
        SCORE.decode_request(message.SerializeToString(), Limits())


def test_more_string_keys_than_any_other_field_may_have_are_decoded():
    count = 2 * MAX_REPEATS
    data = sized(1, sized(5, b"k") * count) + sized(2, sized(1, b"\1" * count)) + sized(4, b"item")
    bags = LOOKUP.decode_request(data, Limits(max_ids=count, max_steps=1))[0].bags
    assert len(bags.values) == len(bags.lengths) == count


@pytest.mark.parametrize(
    ("method", "number", "shape", "field", "width"),
    [(TOP_K, 4, 3, 1, 4), (SCORE, 3, 2, 3, 4), (SCORE, 3, 2, 5, 1)],
)
def test_packed_floats_and_bools_cost_only_their_bytes(method, number, shape, field, width):
    count = 2 * FEW.max_numbers
    data = sized(number, sized(shape, varint(count)) + sized(field, b"\1" * width * count))
    tracemalloc.start()
    try:
        method.decode_request(data, FEW)
        assert tracemalloc.get_traced_memory()[1] < 3 * len(data)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("count", [0, 3, 1000])
def test_listed_values_are_those_of_the_field(count):
    floats = np.random.default_rng(count).normal(size=count).astype(np.float32)
    fields = {"floats": floats, "bools": floats > 0, "weights": -floats}
    message = pb.Input(
        name="x", shape=[300], ints=[-1], keys=["a"], **{k: v.tolist() for k, v in fields.items()}
    )
    for name, wanted in fields.items():
        np.testing.assert_array_equal(listed_values(message, name, wanted.dtype), wanted, strict=True)


@pytest.mark.parametrize("kind", KINDS[:7], ids=lambda kind: kind.__name__)
def test_an_unknown_field_is_refused_at_any_depth(kind):
    for path, message in messages_within(kind.DESCRIPTOR):
        with pytest.raises(InvalidRequest, match=f"does not know field 99 of {message.name}\\."):
            parse_known(kind, inside(path, UNKNOWN_FIELD))


def test_nesting_ends_where_protobuf_ends_it():
    parts = [pb.Integers.DESCRIPTOR.fields_by_name["parts"]]
    assert parse(pb.Integers, inside(parts * 99, b"")).parts
    for data in (inside(parts * 5000, b""), b"\x7b" * 1_000_000):
        with pytest.raises(InvalidRequest, match="not a valid"):
            parse(pb.Integers, data)


def random_value(rng, kind):
    if kind == 0:
        return varint(rng.getrandbits(rng.choice([1, 8, 31, 64])))
    return rng.randbytes({1: 8, 5: 4}[kind])


def random_message(rng, descriptor, depth=0, odd=0.04):
    """Fields in any order and any number of times, some unknown, and some of the wrong wire type."""
    data = b""
    for _ in range(rng.randrange(7 - depth)):
        field = rng.choice(descriptor.fields)
        number, kind = field.number, wire_type(field)
        if rng.random() < odd:
            number, kind = rng.choice([number, 15, 2**29 - 1]), rng.choice([0, 1, 2, 3, 5])
        if kind == 3:
            data += (
                varint(number << 3 | 3)
                + random_message(rng, descriptor, depth + 1, odd)
                + varint(number << 3 | 4)
            )
        elif kind == 2:
            inner = field.message_type
            data += sized(
                number, random_message(rng, inner, depth + 1, odd) if inner else b"a" * rng.randrange(3)
            )
        elif is_number_list(field) and rng.random() < 0.5:
            data += sized(number, b"".join(random_value(rng, kind) for _ in range(rng.randrange(4))))
        else:
            data += varint(number << 3 | kind) + random_value(rng, kind)
    return data


def damage(rng, data):
    start = rng.randrange(len(data) + 1)
    patch = rng.choice([rng.randbytes(rng.randrange(3)), b"\x80" * rng.randrange(11) + b"\0"])
    return data[:start] + patch + data[start + rng.choice([0, 1, 1, 1000]) :]


def is_map_entry(descriptor):
    return descriptor.GetOptions().map_entry


def parsed_counts(message, counts):
    for field, content in message.ListFields():
        items = content if is_repeated(field) else [content]
        if field.message_type and is_map_entry(field.message_type):
            items = list(content.values())
        if not is_number_list(field):
            counts["keys" if field.name in KEY_FIELDS else field] += len(items)
        else:
            counts["numbers"] += len(items) * (wire_type(field) == 0 and field.type != field.TYPE_BOOL)
        for item in items if field.message_type else ():
            parsed_counts(item, counts)
    return counts


def scanned_counts(kind, data):
    counted = _native.FieldCounts()
    parsing._count(kind, data, FEW, False, counted)
    tallies, fields = counted.tallies, parsing._schema(kind.DESCRIPTOR.file).fields
    pairs = zip(fields, tallies[-len(fields) :], strict=True)
    # Neither a packed run, nor a map's key or value as it was sent, can be seen once it is parsed.
    by_field = {f: count for f, count in pairs if not (is_number_list(f) or is_map_entry(f.containing_type))}
    return Counter({"numbers": tallies[0], "keys": tallies[1], "unknown": tallies[2], **by_field})


def refuses_as_unknown(kind, data):
    try:
        parse_known(kind, data)
    except InvalidRequest as error:
        return "does not know" in str(error)
    return False


@for_each_kind
def test_the_scanner_agrees_with_protobuf_on_random_messages(kind):
    rng, seen = random.Random(kind.__name__), Counter()
    for _ in range(1000):
        data = random_message(rng, kind.DESCRIPTOR)
        if rng.random() < 0.5:
            data = damage(rng, data)
        try:
            message = kind.FromString(data)
        except DecodeError:
            with pytest.raises(InvalidRequest, match="not a valid"):
                parse(kind, data)
            seen["malformed"] += 1
            continue
        # Parsing drops a value that a later one replaces, so only a rewritten message has equal counts.
        scanned, rewritten = scanned_counts(kind, data), message.SerializeToString()
        assert scanned >= parsed_counts(message, Counter()), data
        assert refuses_as_unknown(kind, data) == bool(scanned["unknown"]), data
        message.DiscardUnknownFields()
        known = message.SerializeToString()
        has_unknown = len(known) < len(rewritten)
        assert refuses_as_unknown(kind, rewritten) == has_unknown <= bool(scanned["unknown"]), data
        assert scanned_counts(kind, known) == parsed_counts(message, Counter()), data
        seen["unknown" if has_unknown else "known"] += 1
    assert min(seen[outcome] for outcome in ("malformed", "unknown", "known")) > 50


def test_the_requests_of_a_call_merge_as_in_protobuf():
    rng = random.Random(0)
    for _ in range(500):
        calls = [random_message(rng, pb.Call.DESCRIPTOR, odd=0) for _ in range(3)]
        data = b"\x10\1".join(sized(1, call) for call in calls)
        for got, call in zip(decode_stream_message(data).calls, calls, strict=True):
            wanted = pb.Call.FromString(call)
            field = wanted.WhichOneof("request")
            assert (got.id, got.WhichOneof("request")) == (wanted.id, field)
            if field:
                request = getattr(wanted, field)
                assert (
                    request.FromString(getattr(got, field)).SerializeToString() == request.SerializeToString()
                )


def test_a_request_that_is_cut_short_does_not_run_on_into_the_next():
    features = sized(4, b"item")
    (call,) = decode_stream_message(sized(1, sized(4, features[:3]) + sized(4, features[3:]))).calls
    with pytest.raises(InvalidRequest, match=r"not a valid ragbag\.v1\.LookupRequest"):
        decode_call(call, "lookup", Limits())
