import gzip
import json

import numpy as np
import pytest

from ragbag import Feature, InvalidRequest, NotFound, Ragged
from ragbag.accuracy import records
from ragbag.accuracy.request_file import read_requests
from ragbag.core.description import Description, TableInfo

NAMES = ("item", "café")
MODEL = Description(
    tables=dict.fromkeys(NAMES, TableInfo(10, 2, "int8", 100)),
    features={name: Feature(name, pooling="sum") for name in NAMES},
    lstms={},
    assumed_pooling=frozenset(),
    revision="r",
    isa="scalar",
    reduce_range=False,
)
RECORDS = [{"item": [3, 1, 4], "café": 7}, {"item": []}, {"item": [5], "café": 2}]
BAGS = {"item": [[3, 1, 4], [], [5]], "café": [[7], [2]]}
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
CLEAN = "\n".join(LINES) + "\n"


def as_lists(requests):
    return {
        name: [bag.tolist() for bag in np.split(bags.values, np.cumsum(bags.lengths)[:-1])]
        for name, bags in read_requests(requests, MODEL).items()
    }


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "requests.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \n\n"),
        CLEAN.replace("\n", ",\n"),
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
        gzip.compress(CLEAN.encode(), mtime=0),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        CLEAN.replace("7", "7.0").replace('"item": []', '"item": [], "café": null'),
        CLEAN.replace("[3, 1, 4]", '["3", "1", "4"]'),
        '{"item": [[3, 1, 4], []], "café": [7, 2]}\n{"item": 5}',
    ],
    ids=lambda content: repr(content)[:12],
)
def test_a_file_gives_the_same_bags_however_it_was_saved(saved, content):
    assert as_lists(saved(content)) == BAGS


def test_requests_may_be_given_in_memory():
    assert as_lists(RECORDS) == BAGS
    batch = {"item": Ragged([3, 1, 4], lengths=[3, 0]), "café": np.array([7, 2])}
    assert as_lists([batch, {"item": 5}]) == BAGS


@pytest.mark.parametrize("once", [{"shared": {"café": [7, 2, 9]}}, {"shared": {"café": 7}}, {"café": 7}])
def test_a_shared_bag_or_a_lone_number_is_one_bag_beside_a_batch(once):
    bag = np.ravel(once.get("shared", once)["café"]).tolist()
    assert as_lists({"item": [[3, 1], [4]], **once}) == {"item": [[3, 1], [4]], "café": [bag]}


def test_ignored_fields_are_dropped_wherever_inputs_stand(saved):
    path = saved('{"item": [[3], [4]], "ts": [1.5, 2, 3], "shared": {"café": 7, "id": "x"}}')
    assert as_lists(records.ignoring(path, ["ts", "id"])) == {"item": [[3], [4]], "café": [[7]]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"item": [1, 2', "not valid JSON"),
        ("{'item': [1]}", "not valid JSON"),
        ('{"item": [10]}', "id 10 at position 0 is out of range"),
        ('{"item": [-1]}', "id -1"),
        ('{"item": [1.5]}', "1.5 is not an id"),
        ('{"item": [true]}', "true is not an id"),
        ('{"item": [NaN]}', "NaN is not an id"),
        ('{"item": [1, null]}', "null is not an id"),
        ('{"item": "a"}', '"a" is not an id'),
        ('{"item": [[[1]]]}', "is not an id"),
        ('{"item": 1e300}', "out of range"),
        ('{"item": 1, "item": 2}', "appears twice"),
        ('{"item": [[1], [2]], "café": [4, 9, 2]}', '"café" has 3 bags, but "item" has 2.*"shared"'),
        ('{"item": [[1], [2]], "café": [[4]]}', '"café" has 1 bag, but "item" has 2'),
        ('{"item": 1, "shared": {"item": 2}}', "appears twice"),
        ('{"shared": {"item": [[1], [2]]}}', "is not an id"),
        ('{"iten": 1}', 'Did you mean "item"'),
        ("[3, 1, 4]", "must be an object"),
        ('{"item": ' + "[" * 100_000, "nested too deeply"),
        ('{"item": ' + "9" * 10_000 + "}", "too many digits"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named(saved, line, message):
    with pytest.raises((InvalidRequest, NotFound), match=f'requests.jsonl", line 3.*{message}'):
        read_requests(saved(f"{LINES[0]}\r\n\r\n{line}\r\n{LINES[1]}"), MODEL)


def test_a_bad_request_in_a_one_line_array_is_named_by_its_number(saved):
    with pytest.raises(InvalidRequest, match=r"line 1 \(request 2\)"):
        read_requests(saved('[{"item": 1}, {"item": 99}]'), MODEL)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no ids"),
        ("[]", "holds no ids"),
        ('{"item": []}', "holds no ids"),
        ('[{"item": 1},', "cut short"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cannot read"),
    ],
)
def test_an_empty_or_cut_file_is_refused(saved, content, message):
    with pytest.raises(InvalidRequest, match=message):
        read_requests(saved(content), MODEL)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(InvalidRequest, match="No such file"):
        read_requests(tmp_path / "absent.jsonl", MODEL)


def test_the_size_limit_applies_after_unpacking(saved, monkeypatch):
    monkeypatch.setattr(records, "MAX_FILE_BYTES", 1000)
    with pytest.raises(InvalidRequest, match=r"is over 1\.0 kB"):
        read_requests(saved(gzip.compress(CLEAN.encode() * 100)), MODEL)
