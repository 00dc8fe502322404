"""The map from keys to rows, beside a Python dict."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragbag import CheckpointError, InvalidRequest
from ragbag.core.keys import RawKeys, flat_ids, join_ids
from ragbag.kernels.keys import MAX_KEY_BYTES, DuplicateKey, KeyMap, KeyPlan, split_strings

EDGES = [-(2**63), -(2**53) - 1, -1, 0, 1, 2**31, 2**53, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 1]
TEXTS = [
    "",
    " ",
    "\0",
    "a",
    "a\0",
    "a\0b",
    "7",
    "007",
    "-1",
    "größe",
    "商品",
    "🛒",
    "\xe9",
    "e\u0301",
    "x" * 300,
]
RANGES = {"int64": range(-(2**63), 2**63), "uint64": range(2**64)}

integers = st.sampled_from(EDGES) | st.integers(-(2**63), 2**64 - 1)
strings = st.sampled_from(TEXTS) | st.text(max_size=20) | integers.map(str)


def map_of(keys, kind, rows=None, table_rows=None):
    given = keys if kind == "string" else np.array(keys, kind)
    return KeyMap.build(given, rows, table_rows=table_rows or len(keys))


def listed(keys, kind):
    return [key for key in keys if kind == "string" or key in RANGES[kind]]


@pytest.mark.parametrize("kind", ["int64", "uint64", "string"])
@given(data=st.data())
def test_a_map_agrees_with_a_dict(kind, data):
    keys = listed(data.draw(st.lists(strings if kind == "string" else integers, unique=True)), kind)
    rows = data.draw(st.lists(st.integers(0, 9), min_size=len(keys), max_size=len(keys)))
    asked = [*keys, *map(str, keys), *data.draw(st.lists(integers | strings))]
    row_of = dict(zip(map(str, keys), rows, strict=True))
    key_map = map_of(keys, kind, rows, table_rows=10)
    assert key_map.rows_of(asked).tolist() == [row_of.get(str(key), -1) for key in asked]
    named = sorted(set(rows))
    assert key_map.keys_of(np.array(named, np.int64)).tolist() == [keys[rows.index(row)] for row in named]
    assert dict(zip(*key_map.items(), strict=True)) == dict(zip(keys, rows, strict=True))
    assert key_map.keyed_mask is None if len(named) == 10 else key_map.keyed_mask.count == len(named)


@pytest.mark.parametrize("kind", RANGES)
@pytest.mark.parametrize("sent_as", RANGES)
def test_the_same_bits_with_another_sign_are_another_key(kind, sent_as):
    keys, asked = listed(EDGES, kind), listed(EDGES, sent_as)
    expected = [keys.index(key) if key in keys else -1 for key in asked]
    for form in (np.array(asked, sent_as), asked, list(map(str, asked))):
        assert map_of(keys, kind).rows_of(form).tolist() == expected


def test_neighbours_that_a_float_would_merge_stay_apart():
    keys = [2**64 - 1 - step for step in range(50)] + [2**53 + step for step in range(50)]
    key_map = map_of(keys, "uint64")
    for form in (keys, np.array(keys, object), [np.uint64(key) for key in keys]):
        assert key_map.rows_of(form).tolist() == list(range(100))
    assert key_map.rows_of([-1, keys[1], np.int64(keys[51])]).tolist() == [-1, 1, 51]
    joined = join_ids([flat_ids([-1], "ids"), flat_ids(keys[:2], "ids")])
    assert key_map.rows_of(joined).tolist() == [-1, 0, 1]


@pytest.mark.parametrize(
    "keys", [[7.0], np.array([7.0]), [True], [None], [2**64], [-(2**63) - 1], ["\ud800"]]
)
def test_what_is_no_key_is_refused(keys):
    with pytest.raises(InvalidRequest):
        map_of([1, 7], "int64").rows_of(keys)


def test_only_the_plain_decimal_names_an_integer():
    others = ["07", "+7", " 7", "7 ", "7.0", "7e0", "7\0", "\u0667", "-0", "00", "", "-", str(2**64 + 7)]
    assert map_of([0, 7], "int64").rows_of(["7", "0", *others]).tolist() == [1, 0] + [-1] * len(others)


@pytest.mark.parametrize("kind", ["uint64", "string"])
@pytest.mark.parametrize("threads", [1, 3])
def test_many_keys_of_several_features_are_found_on_any_number_of_threads(kind, threads):
    rng = np.random.default_rng(0)
    pool = rng.integers(2**64, size=60_000, dtype=np.uint64)
    pool = pool.astype(str) if kind == "string" else pool
    key_map, picks = KeyMap.build(pool[:50_000], table_rows=50_000), rng.integers(60_000, size=40_000)
    ids = join_ids([flat_ids(part, "ids") for part in (pool[picks[:999]], [5, 6, 7], pool[picks[999:]])])
    plan = KeyPlan([(key_map, -1, False), (None, -1, False), (key_map, 3, False)], threads)
    rows, unknown = plan.find(ids, np.array([999, 3, 39_001]))
    expected = np.where(picks < 50_000, picks, np.repeat([-1, 3], [999, 39_001]))
    assert np.array_equal(rows, np.insert(expected, 999, [5, 6, 7]))
    assert unknown == np.count_nonzero(picks >= 50_000)
    refusing = KeyPlan([(key_map, -1, True)], threads)
    assert refusing.find(flat_ids(pool[20_000:], "ids"), None)[1] == -2 - 30_000


def test_an_integer_key_takes_at_most_24_bytes():
    assert map_of(range(100_000), "int64").info.nbytes <= 24 * 100_000


@pytest.mark.parametrize("lengths", [[1, 1], [2, 2], [4, -1], [2**63 - 1, 2**63 - 1]])
def test_lengths_that_do_not_cover_the_keys_are_reported(lengths):
    plan = KeyPlan([(map_of([1], "int64"), -1, False)] * 2)
    assert plan.find(np.ones(3, np.int64), np.array(lengths))[1] == -1


@pytest.mark.parametrize("forms", [[2, 2], [-1, -1], [-3, 1], [2**31 - 1, 1]])
def test_forms_that_reach_past_their_arrays_are_reported(forms):
    keys = RawKeys(np.array(forms, np.int32), np.ones(1, np.int64), np.zeros(3, np.uint8))
    assert KeyPlan([(map_of(["a"], "string"), -1, False)]).find(keys, None)[1] == -1


@pytest.mark.parametrize(("keys", "kind"), [([5, 0, 7, 0], "int64"), (["a", "", "a\0", ""], "string")])
def test_a_duplicate_is_refused_with_both_positions(keys, kind):
    with pytest.raises(DuplicateKey) as refusal:
        map_of(keys, kind)
    assert (refusal.value.first, refusal.value.second) == (1, 3)


def test_rows_out_of_range_and_long_keys_are_refused():
    with pytest.raises(InvalidRequest, match="row 2 of the key at position 1 is out of range"):
        map_of([5, 6], "int64", [0, 2])
    with pytest.raises(InvalidRequest, match="position 1 takes 65536 bytes"):
        map_of(["a", "x" * (MAX_KEY_BYTES + 1)], "string")
    longest = "x" * MAX_KEY_BYTES
    assert map_of(["a", longest], "string").rows_of([longest, longest + "x"]).tolist() == [1, -1]


def with_hashes(hashes):
    """The integers that have these hashes under the first seed. It undoes `mix` in map.h."""
    x = hashes.astype(np.uint64)
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        x = (x ^ x >> np.uint64(shift) ^ x >> np.uint64(2 * shift)) * np.uint64(pow(factor, -1, 2**64))
    return x


@pytest.mark.parametrize("first_hash", [0, 2**64 - 2**20], ids=["first bucket", "last bucket"])
@pytest.mark.parametrize("count", [600, 100_000])
def test_keys_chosen_to_collide_make_no_long_chain(count, first_hash):
    keys = with_hashes(np.uint64(first_hash) + np.arange(count + 100, dtype=np.uint64))
    key_map = KeyMap.build(keys[:count], table_rows=count)
    assert np.array_equal(key_map.rows_of(keys), [*range(count), *[-1] * 100])
    # A search goes on only past a bucket that has spilled. A few keys may crowd; many get another seed.
    has_room = np.flatnonzero(key_map._buckets["spilled"] == 0)
    chain = np.diff(has_room, append=has_room[0] + len(key_map._buckets)).max()
    assert (key_map.seed, chain) == (0, 120) if count == 600 else key_map.seed and chain < 40


def test_the_same_keys_give_the_same_bytes_and_are_restored():
    first, second = (map_of(TEXTS, "string").with_unknown_id(2) for _ in range(2))
    assert all(np.array_equal(array, second.arrays[name]) for name, array in first.arrays.items())
    restored = KeyMap.restore(first.arrays, first.settings)
    assert restored.info == first.info
    assert restored.rows_of(TEXTS).tolist() == list(range(len(TEXTS)))
    assert first.same_keys(map_of(TEXTS[::-1], "string", np.arange(len(TEXTS))[::-1]))
    assert not first.same_keys(map_of(TEXTS[::-1], "string"))


@pytest.mark.parametrize(
    "changes",
    [
        {"kind": "float"},
        {"kind": ["string"]},
        {"kind": "int64"},
        {"count": 10**6},
        {"count": 1},
        {"table_rows": 1},
        {"table_rows": 2**32},
        {"seed": -1},
        {"seed": 0.0},
        {"unknown_id": len(TEXTS)},
        {"unknown_id": True},
        {"extra": 1},
        {"buckets": np.zeros(0, np.uint8)},
        {"buckets": np.zeros(1000, np.uint8)},
        {"names": np.zeros(3, np.uint8)},
        {"names": np.zeros(4, np.uint32)},
        {"text": np.zeros((2, 2), np.uint8)},
    ],
)
def test_a_stored_map_whose_parts_do_not_fit_is_refused(changes):
    key_map = map_of(TEXTS, "string")
    arrays = {name: changes.get(name, array) for name, array in key_map.arrays.items()}
    settings = key_map.settings | {name: value for name, value in changes.items() if name not in arrays}
    assert KeyMap.restore(arrays, settings) is None


@pytest.mark.parametrize(("keys", "kind"), [(listed(EDGES, "int64"), "int64"), (TEXTS, "string")])
@pytest.mark.parametrize("share", [0.02, 0.3, 1])
def test_damaged_contents_never_give_a_row_outside_the_table(keys, kind, share):
    key_map, rng, refusals = map_of(keys, kind), np.random.default_rng(0), 0
    for _ in range(100):
        arrays = {
            name: np.where(rng.random(len(a)) < share, rng.choice(np.uint8([0, 1, 7, 255]), len(a)), a)
            for name, a in key_map.arrays.items()
        }
        damaged = KeyMap.restore(arrays, key_map.settings)
        assert set(damaged.rows_of([*keys, "?", 99]).tolist()) <= set(range(-1, len(keys)))
        for read in (KeyMap.items, lambda held: held.keys_of(np.arange(len(keys)))):
            try:
                read(damaged)
            except CheckpointError:
                refusals += 1
    assert refusals


@given(st.lists(st.text(max_size=9), max_size=5))
def test_strings_after_their_sizes_are_split_only_if_they_fit_exactly(texts):
    data = b"".join(len(text).to_bytes(4, "little") + text for text in map(str.encode, texts))
    assert split_strings(data, len(texts)).tolist() == texts
    assert split_strings(data, len(texts) + 1) is None
    assert split_strings(data + b"\0", len(texts)) is None
    assert split_strings(b"\xff\xff\xff\xff" + data, len(texts) + 1) is None
