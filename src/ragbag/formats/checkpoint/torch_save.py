"""The two forms that torch.save writes, and the pickles of Python and joblib."""

import io
from typing import Any

from ragbag.formats.checkpoint.elements import CARRIERS
from ragbag.formats.checkpoint.joblib_arrays import JoblibArrays
from ragbag.formats.checkpoint.pickles import Placeholder, as_extent, as_text, unpickle
from ragbag.formats.checkpoint.rebuild import Storage
from ragbag.formats.checkpoint.zips import Archive
from ragbag.formats.container import as_counts
from ragbag.formats.extents import Damaged, Extent
from ragbag.formats.limits import allowance

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


def _storage_dtype(cls: Placeholder) -> str:
    name = cls.short_name.removesuffix("Storage")
    return _STORAGE_TYPES.get(name, name.lower())


def folder_of(archive: Archive, record: str) -> str | None:
    """The prefix of `record`, which torch puts in one folder named after the file."""
    names = (name for name in archive.names if record in (name, name.partition("/")[2]))
    return next((name.removesuffix(record) for name in names), None)


def read_zipped(archive: Archive, folder: str, record: str = "data") -> Any:
    is_big = f"{folder}byteorder" in archive.names and archive.member(f"{folder}byteorder").head(3) == b"big"

    def storage(reference: Any) -> Storage:
        name = f"{folder}{record}/{as_text(reference[2])}"
        return Storage(_storage_dtype(reference[1]), lambda: archive.member(name), ">" if is_big else "<")

    return unpickle(io.BytesIO(archive.read(f"{folder}{record}.pkl")), storage)


def _embedded_storage(data: Any) -> Any:
    """Plain pickle stores each storage as a legacy torch.save file."""
    allowance().parse(as_extent(data).size // 100)  # many storages may share these bytes
    return read_unzipped(as_extent(data))[1]


def read_unzipped(data: Extent) -> tuple[str, Any]:
    """The form's name, and what was saved."""
    stream = data.stream()
    joblib = JoblibArrays(data, stream)
    first = unpickle(
        stream, readers={"torch.storage._load_from_bytes": _embedded_storage}, finish=joblib.finish
    )
    if not isinstance(first, int) or first != _LEGACY_MAGIC:
        return "joblib" if joblib.found else "pickle", first
    dtypes: dict[str, str] = {}
    extents: dict[str, Extent] = {}

    def storage(reference: Any) -> Any:
        if reference[0] == "module":  # a class, beside its source text
            return reference[1]
        key, view = as_text(reference[2]), reference[5]
        dtype = dtypes.setdefault(key, _storage_dtype(reference[1]))
        if view is None:
            return Storage(dtype, lambda: extents[key])
        size = CARRIERS[dtype].itemsize
        start, count = as_counts(view[1:3])
        return Storage(dtype, lambda: extents[key].part(start * size, count * size))

    unpickle(stream), unpickle(stream)  # the protocol's version, and the writer's type sizes
    saved = unpickle(stream, storage)
    keys = unpickle(stream)
    position = stream.tell()
    for key in map(as_text, keys):
        count = int.from_bytes(data.part(position, 8, "a storage").read(), "little")
        extents[key] = data.part(position + 8, count * CARRIERS[dtypes[key]].itemsize, "a storage")
        position += 8 + extents[key].size
    if extents.keys() != dtypes.keys():
        raise Damaged("a storage that it names is missing")
    return "torch.save (legacy)", saved
