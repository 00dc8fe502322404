"""Tells a key file's form, and reads it without running any of it."""

import io
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from ragbag.core.errors import CheckpointError, InvalidRequest, quoted
from ragbag.formats.checkpoint.pickles import OpaqueKey, Placeholder, as_dict, as_extent, unpickle
from ragbag.formats.extents import File, reading
from ragbag.formats.file_types import HEAD_BYTES, compressor_of, sniff
from ragbag.formats.keys.delimited import from_text
from ragbag.formats.keys.json_text import from_json, parse_json
from ragbag.formats.keys.listing import KeyListing
from ragbag.formats.keys.values import read_key_values

_SAVE_AS = "Save the keys as JSON, CSV or one a line, or as .npy, as numpy.save(path, encoder.classes_) does."
_OTHER_FORMS = {
    "zip": "it is a zip archive, such as .xlsx, .npz or what torch.save writes.",
    "pickle": "it is a pickle.",
    "safetensors": "it is a safetensors file.",
}


def read_key_file(source: str | os.PathLike[str], table_rows: int) -> KeyListing:
    path = Path(os.path.expanduser(source))
    with reading(path):
        data = File(path).whole().read()
        kind = sniff(data[:HEAD_BYTES])
        if kind == "npy":
            return read_key_values(_read_npy(data), gap="None")
    if kind == "lfs":
        raise CheckpointError(f"{quoted(path)} is a Git LFS pointer, not the keys. Run `git lfs pull`.")
    if kind in _OTHER_FORMS:
        raise InvalidRequest(f"{_OTHER_FORMS[kind]} {_SAVE_AS}")
    text, suffix = _decode(data), path.suffix.lower()
    if suffix in (".json", ".jsonl") or text[:HEAD_BYTES].lstrip().startswith(("[", "{")):
        try:
            value = parse_json(text)
        except InvalidRequest:
            # A vocabulary may begin with [PAD], and a list of GUIDs with a brace.
            if suffix in (".json", ".jsonl") or text[:HEAD_BYTES].lstrip()[1:].lstrip().startswith(
                ("'", '"')
            ):
                raise
        else:
            return from_json(value, text)
    return from_text(text, table_rows, is_csv=suffix in (".csv", ".tsv"))


def _decode(data: bytes) -> str:
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if tool := compressor_of(data):
            raise InvalidRequest(f"it is compressed with {tool}. Decompress it first.") from None
        if b"\0" in data[:HEAD_BYTES]:
            raise InvalidRequest(f"it is not text. {_SAVE_AS}") from None
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(f"line {line} is not valid {encoding}. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InvalidRequest(f"it is not text. {_SAVE_AS}")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _read_npy(data: bytes) -> Any:
    stream = io.BytesIO(data)
    is_old = npy.read_magic(stream) == (1, 0)
    shape, is_fortran, dtype = (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(stream)
    if not dtype.hasobject:
        array = np.frombuffer(data, dtype, int(np.prod(shape)), stream.tell())
        return array.reshape(shape, order="F" if is_fortran else "C")
    saved = unpickle(stream)
    items = saved.state[-1] if isinstance(saved.state, tuple) else None
    if not isinstance(items, list):
        raise InvalidRequest("its array is of a type that cannot be read. Save array.astype(object) instead.")
    if shape == () and (pairs := as_dict(items[0])):  # numpy.save of a dict
        return dict(zip(map(_unpickled, pairs), map(_unpickled, pairs.values()), strict=True))
    array = np.empty(len(items), object)
    for at, item in enumerate(items):
        array[at] = _unpickled(item)
    return array.reshape(shape)


def _unpickled(item: Any) -> Any:
    """numpy's scalars, and pandas' missing value, from the calls that would have rebuilt them."""
    if isinstance(item, OpaqueKey):
        if isinstance(item.value, tuple | list):
            raise InvalidRequest("it has a tuple as a key, but a key must be an integer or a string.")
        return item.value
    if not isinstance(item, Placeholder):
        return item
    if item.name.startswith("pandas") and item.short_name == "NA":
        return None
    if item.name.endswith("multiarray.scalar") and item.args:
        dtype, data = item.args
        kind = np.dtype(dtype.args[0]).newbyteorder(dtype.state[1])
        if kind.kind in "iufUS":
            return np.frombuffer(as_extent(data).read(), kind)[0].item() if kind.itemsize else ""
    raise InvalidRequest(
        f"it holds an object of class {quoted(item.name)}, but a key must be an integer or a string. "
        "Save array.astype(str) instead."
    )
