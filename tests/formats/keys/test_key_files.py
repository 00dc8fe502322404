"""Key files, as people and their tools save them."""

import codecs
import contextlib
import csv
import gzip
import io
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ragbag
from ragbag.formats.keys import read_keys

TEXT = ["tt0114709", "007", "NA", "größe", "Toy Story, The", "null"]
NUMBERS = [1193, 661, 914, 3408, 2**53 + 1, 2**64 - 1]
SHUFFLED = [3, 0, 5, 1, 2, 4]


def npy(value):
    stream = io.BytesIO()
    np.save(stream, value)
    return stream.getvalue()


def table(records, delimiter=",", **options):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter, **options).writerows(records)
    return stream.getvalue()


def pairs(keys):
    return [(keys[row], row) for row in SHUFFLED]


def frame(keys, *names):
    return pd.DataFrame(pairs(keys), columns=names, dtype=object)


@pytest.fixture
def read(tmp_path):
    def rows_by_key(name, content, rows=6, unknown_id=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        keys, found = read_keys(tmp_path / name, rows).build(rows, unknown_id).items()
        return dict(zip(keys.tolist(), found.tolist(), strict=True))

    return rows_by_key


FORMS = {
    "list.json": json.dumps,
    "object.json": lambda keys: json.dumps(dict(pairs(keys)), indent=2, ensure_ascii=False),
    "json_by_another_name.txt": json.dumps,
    "typed.npy": lambda keys: npy(np.array(keys, str if keys is TEXT else ">u8")),
    "objects.npy": lambda keys: npy(np.array(keys, object)),
    "column.npy": lambda keys: npy(np.array(keys, object)[:, None]),
    "dict.npy": lambda keys: npy({key: np.int64(row) for key, row in pairs(keys)}),
    "lines.txt": lambda keys: "\n".join(map(str, keys)),
    "windows.txt": lambda keys: codecs.BOM_UTF8 + "".join(f"{key} \r\n" for key in [*keys, ""]).encode(),
    "powershell.txt": lambda keys: "".join(f"{key}\r\n" for key in keys).encode("utf-16"),
    "one_column.csv": lambda keys: table([["movieId"], *zip(keys)]),
    "bare.csv": lambda keys: table(pairs(keys)),
    "bare.tsv": lambda keys: table([pair[::-1] for pair in pairs(keys)], "\t"),
    "named.csv": lambda keys: table([("Key", "Row"), *pairs(keys)], quoting=csv.QUOTE_ALL),
    "vocabulary.tsv": lambda keys: table([("token", "id"), *pairs(keys)], "\t"),
    "excel.csv": lambda keys: "sep=;\n" + table([("Films", ""), (), ("Item ID", "Index"), *pairs(keys)], ";"),
    "extra.csv": lambda keys: table([("title", "row", "item_id"), *(("x", r, k) for k, r in pairs(keys))]),
    "frame.csv": lambda keys: frame(keys, "movieId", "movie_idx").to_csv(),
    "float_rows.csv": lambda keys: frame(keys, "sku", "row").astype({"row": float}).to_csv(index=False),
    "series.csv": lambda keys: pd.Series(keys, name="item_id", dtype=object).to_csv(),
    "series_of_rows.csv": lambda keys: pd.Series(dict(pairs(keys))).to_csv(),
}


@pytest.mark.parametrize("keys", [TEXT, NUMBERS], ids=["text", "numbers"])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_keys(read, name, keys):
    assert read(name, FORMS[name](keys)) == dict(pairs(keys))


@given(
    st.lists(st.text("ab07,;\t\"' é-", min_size=1, max_size=6).map(lambda key: f"k{key}x"), unique=True),
    st.sampled_from(",;\t"),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, keys, delimiter):
    keys, path = ["first", *keys], tmp_path_factory.getbasetemp() / "written.csv"
    path.write_text(table([("key", "row"), *zip(keys, range(len(keys)), strict=True)], delimiter))
    assert read_keys(path, len(keys)).keys == keys


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("keys.txt", "7\n007\n+7", {"7": 0, "007": 1, "+7": 2}),
        ("keys.txt", f"-1\n{2**63}\n5", {"-1": 0, str(2**63): 1, "5": 2}),
        ("keys.txt", '[PAD]\n[UNK]\n"', {"[PAD]": 0, "[UNK]": 1, '"': 2}),
        ("keys.txt", "pad\n12\n13", {"pad": 0, "12": 1, "13": 2}),
        ("keys.txt", "Rocky 1\nRocky 2\nRocky 3", {"Rocky 1": 0, "Rocky 2": 1, "Rocky 3": 2}),
        ("keys.txt", "\na\nb\n", {"a": 1, "b": 2}),
        ("keys.txt", "a\n\nb\n\nc\n", {"a": 0, "b": 1, "c": 2}),
        ("keys.json", '[null, "a", ""]', {"a": 1, "": 2}),
        ("keys.json", '["<pad>", 1, 2]', {"<pad>": 0, "1": 1, "2": 2}),
        ("keys.json", '{"a": "2", "b": "0"}', {"a": 2, "b": 0}),
        ("keys.csv", "key,row\n2,0\n0,1\n1,1", {2: 0, 0: 1, 1: 1}),
        ("keys.csv", "1,0\n2,1\n3,2", {1: 0, 2: 1, 3: 2}),
        ("keys.npy", npy(np.array([b"a", "é".encode(), b"007"])), {"a": 0, "é": 1, "007": 2}),
        ("keys.npy", npy(np.array(["a", np.nan, np.str_("c")], object)), {"a": 0, "c": 2}),
    ],
)
def test_odd_keys_keep_their_spelling_and_their_rows(read, name, content, expected):
    assert read(name, content, rows=3) == expected


def test_a_word_above_many_codes_is_a_header_and_never_fills_a_spare_row(read):
    codes = {f"B07X{row}": row for row in range(20)}
    text = "\n".join(["product", *codes])
    assert read("keys.csv", text, rows=20) == codes
    with pytest.raises(ragbag.InvalidRequest, match='"product" was read as a header'):
        read("keys.csv", text, rows=21)


def test_a_list_that_is_one_short_needs_its_last_row_named_as_the_unknown_one(read):
    assert read("keys.txt", "a\nb", rows=3, unknown_id=2) == {"a": 0, "b": 1}
    with pytest.raises(ragbag.InvalidRequest, match=r"2 entries, but the table has 3 rows.*unknown_id=2"):
        read("keys.txt", "a\nb", rows=3, unknown_id=0)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("keys.txt", "a\nb\na", 'key "a" appears twice, at line 1 and line 3'),
        ("keys.json", '{\n"a": 2,\n"b": 1,\n"a": 0}', r'"a" appears twice, at line 2 \(entry 1\) and line 4'),
        ("keys.csv", "key,row\n70,2\n71,1\n70,0", "key 70 appears twice, at line 2 and line 4"),
        ("keys.csv", "a,1\nb,2\nc,3", r'line 3: key "c" has row 3, which is out of range \(rows: 3\)'),
        ("keys.json", '{"a": -1}', 'key "a" has row -1'),
        ("keys.json", '{"0": "a", "1": "b"}', "Map each key to its row, and not rows to keys"),
        ("keys.json", '{"0": 1193, "1": 661}', "they may be the rows"),
        ("keys.csv", "2,0\n0,1\n1,2", 'either could be the rows.*"key" and "row"'),
        ("keys.csv", "raw,new\n2,0\n0,1\n1,2", "either could be the rows"),
        ("keys.csv", ",item_id\n2,a\n0,b\n1,c", "the index that pandas kept"),
        ("keys.csv", "word,count\na,1\nb,1\nc,2", "line 2 and line 3 both have 1.*counts"),
        ("keys.csv", "sku,isbn,row\na,b,0", 'could be any of the columns "sku", "isbn"'),
        ("keys.csv", "a,x,0\nb,y,1", "3 columns, and nothing says which"),
        ("keys.csv", "item_id,title\na,x\nb,y", "keep only the column of keys"),
        ("keys.csv", "key,row\na,0\nb,c,1\nd,2", "line 3 has 3 fields, but most lines have 2"),
        ("keys.csv", "row\n0\n1\n2", "its only column holds rows"),
        ("keys.txt", "title\na\nb\nc", 'If "title" at line 1 is a header, delete it'),
        # The header must not fill in for the missing row.
        ("keys.txt", "item_id\na\nb", '2 entries.*"item_id" was read as a header'),
        ("keys.csv", "movieId,title\n31,a\n7,b\n2,c", 'no column holds rows, as "movieId" has'),
        ("keys.json", '[{"id": 1}, {"id": 2}, {"id": 3}]', "is a mapping.*Give a flat list"),
        ("keys.txt", "1.0\n2.0\n3.0", 'line 1: key "1.0" is a number that was saved as a float'),
        ("keys.csv", "key,row\n5,0\n9.0072E+15,1", 'line 3: key "9.0072E\\+15"'),
        ("keys.csv", "key;row\n661;0\n1.193;1", 'line 3: key "1.193"'),
        ("keys.npy", npy(np.array([1.0, 2.0, 3.0])), "is a float, which may have lost digits"),
        ("keys.npy", npy(np.zeros((3, 2), int)), r"shape \(3, 2\)"),
        ("keys.json", "[true, 1, 2]", "is a bool"),
        ("keys.json", '[["a", 0], ["b", 1]]', "Give a flat list of keys"),
        ("keys.json", "['a', 'b', 'c']", "line 1, column 2: this is not valid JSON"),
        ("keys.txt", "a\nb\nké".encode("latin-1"), "line 3 is not valid utf-8"),
        ("keys.txt.gz", gzip.compress(b"a\nb\nc"), "Decompress it first"),
        ("keys.pkl", pickle.dumps(["a", "b", "c"]), "it is a pickle"),
        ("keys.txt", "", "there is no key"),
        ("keys.csv", "key,row\n", "a header, but no key"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_file_that_is_wrong_or_ambiguous_is_refused_with_the_cause(read, name, content, message):
    with pytest.raises(ragbag.InvalidRequest, match=message):
        read(name, content, rows=3)


def test_an_array_of_objects_runs_no_code(read, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(ragbag.InvalidRequest, match="an object of class"):
        read("keys.npy", npy(np.array([Trap()], object)), rows=1)
    assert not (tmp_path / "ran").exists()


@given(st.sampled_from(list(FORMS)), st.integers(0, 400), st.integers(0, 400), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path_factory, name, start, cut, patch):
    content, path = FORMS[name](TEXT), tmp_path_factory.getbasetemp() / name
    data = bytearray(content.encode() if isinstance(content, str) else content)
    data[start % len(data) : start % len(data) + cut] = patch
    path.write_bytes(data)
    with contextlib.suppress(ragbag.RagbagError):
        assert read_keys(path, 6).build(6, None).count > 0
