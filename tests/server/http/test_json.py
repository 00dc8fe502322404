import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragbag import InvalidRequest
from ragbag.accuracy.json_values import read_numbers
from ragbag.cli.output import json_numbers
from ragbag.kernels import _native
from ragbag.server.http.reading import MAX_DEPTH, measured
from ragbag.server.http.writing import json_pieces
from ragbag.wire.limits import Limits

_TEXT = st.text('[]{}:,"\\ aé', max_size=5)
_DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(_TEXT, inner, max_size=4),
)


def parse(data):
    return measured(data, None, Limits()).parse()


def written(value):
    return json.loads(b"".join(json_pieces(value)))


def extent(value):
    if not isinstance(value, list | dict):
        return 1, 0, 0
    inner = [extent(item) for item in (value.values() if isinstance(value, dict) else value)]
    values, members, depths = zip((0, 0, 0), *inner, strict=True)
    return 1 + sum(values), sum(members) + len(value) * isinstance(value, dict), 1 + max(depths)


@given(_DOCUMENTS, st.sampled_from([None, 1]))
def test_the_scanner_counts_what_the_parser_builds(document, indent):
    text = json.dumps(document, indent=indent, ensure_ascii=False).encode()
    assert _native.measure_json(text + b"[[[", len(text), 10**6, 10**6)[:3] == extent(document)
    marked = b"\xef\xbb\xbf" + text
    assert _native.measure_json(marked, len(marked), 10**6, 10**6)[1:3] == extent(document)[1:]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b'{"a": 1, "a": 2}', '"a" appears twice'),
        (b'{"a": [1,]}', "line 1, column"),
        (b'{"a": 1}\n{"a": 2}', "Extra data"),
        (b'{"a": "\\', "not valid JSON"),
        (b'{"a": "\xe9"}', "not UTF-8"),
        ('{"a": 1}'.encode("utf-16"), "UTF-16"),
        (b"\x1f\x8b\x08", "Content-Encoding: gzip"),
        (b"[" * (MAX_DEPTH + 1) + b"]" * (MAX_DEPTH + 1), "nested more than"),
        (b"[" + b"1" * 5000 + b"]", "more than 400 characters"),
    ],
)
def test_bad_text_is_refused_with_its_cause(data, words):
    with pytest.raises(InvalidRequest, match=words):
        parse(data)


def test_a_byte_order_mark_is_skipped_and_zero_keeps_its_sign():
    zero, one = parse(b"\xef\xbb\xbf[-0, 1]\r\n")
    assert (np.signbit(zero), type(one)) == (True, int)


def test_a_long_string_of_digits_takes_no_quadratic_time():
    with pytest.raises(InvalidRequest, match="is not a number"):
        read_numbers("1" * 1_000_000 + "x", "price", "float32")


def test_every_float_is_read_back_to_its_bits_even_through_a_double():
    bits = np.random.default_rng(0).integers(2**32, size=200_000, dtype=np.uint32)
    bits[:7] = 0x15AE43FD, 0x95AE43FD, 0x15AE43FE, 0x80000000, 1, 0x7F7FFFFF, 0x00800000
    floats = bits.view(np.float32)[np.isfinite(bits.view(np.float32))]
    assert np.array(written(floats), np.float64).astype(np.float32).tobytes() == floats.tobytes()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (20_000, 0), (0, 9000), (9000,), (2, 9000), (700, 3, 5)])
def test_arrays_are_spelled_as_the_score_command_spells_them(shape):
    values = np.resize(np.float32([np.inf, 0.1, np.nan, -np.inf, 1e30, -2]), shape)
    for array in values, values.T, values > 0:
        assert written({"a": np.asarray(array)}) == {"a": json_numbers(array)}


def test_no_piece_is_long():
    assert max(map(len, json_pieces({"a": [{"b": np.ones((3, 100_000), np.float32)}]}))) < 100_000
