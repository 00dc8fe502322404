"""safetensors, single and sharded, and numpy's .npy and .npz."""

import math
import re
import warnings
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy

from ragbag.core.errors import CheckpointError, quoted
from ragbag.formats.checkpoint.elements import CARRIERS
from ragbag.formats.checkpoint.entries import Files
from ragbag.formats.checkpoint.observing import about_to_read
from ragbag.formats.checkpoint.rebuild import not_dense, numpy_view
from ragbag.formats.checkpoint.tensors import Strided, Tensor
from ragbag.formats.checkpoint.zips import Archive
from ragbag.formats.container import Container
from ragbag.formats.extents import Damaged, Extent, reading
from ragbag.formats.limits import allowance, load_json, require_few_tensors

SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.\w+)")

_MAX_NPY_HEADER = 10_000  # numpy's own limit
_SAFETENSORS_TYPES = {
    **{
        f"{code}{bits}": f"{name}{bits}"
        for code, name in (("I", "int"), ("U", "uint"))
        for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def read_safetensors(container: Container, path: Path) -> dict[str, Tensor]:
    # torch.distributed.checkpoint writes safetensors too. Only its name tells rank 0's file from a whole.
    places = load_json(container.metadata.get("DCP_SHARDING_INFO", "{}")).values()
    if places and (
        re.match(r"shard-\d+-", path.name) or any(any(place["saved_offsets"]) for place in places)
    ):
        raise CheckpointError(
            f"{quoted(path)} holds only one rank's share. Save with enable_consolidation=True, and give the "
            "consolidated files."
        )
    tensors: dict[str, Tensor] = {}
    for key, record in container.records.items():
        dtype = _SAFETENSORS_TYPES.get(record.dtype)
        if dtype is None:
            tensors[key] = not_dense(record.shape, record.dtype, f"{quoted(record.dtype)} tensor")
        elif math.prod(record.shape) * CARRIERS[dtype].itemsize != record.data.size:
            raise Damaged(
                f"tensor {quoted(key)} claims shape {record.shape}, but has {record.data.size} bytes"
            )
        else:
            tensors[key] = Strided(record.data, dtype, record.shape)
    # safetensors' save_model drops all but one name of tied weights, and notes them here.
    for key, kept in container.metadata.items():
        if isinstance(kept, str) and kept in tensors and key.rpartition(".")[2].startswith("weight"):
            tensors.setdefault(key, tensors[kept])
    return tensors


def read_index(data: Extent, path: Path) -> dict[str, str]:
    """The file of each tensor, from a Hugging Face index."""
    try:
        index = load_json(data.read())
    except ValueError as error:
        raise Damaged(f"it is not valid JSON ({error})") from None
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise CheckpointError(
            f'{quoted(path)} is JSON without a "weight_map" from tensors to files, so it is no index '
            "of shards. Give the checkpoint's own file or folder."
        )
    require_few_tensors(len(files))
    return files


def open_shard(index: Path, name: str, files: Files) -> tuple[Path, Extent]:
    relative = Path(name)
    if relative.is_absolute() or ".." in relative.parts:
        raise CheckpointError(
            f"{quoted(index)} names the shard {quoted(name)}, outside its folder. Put the shards beside it."
        )
    path = index.parent / relative
    about_to_read(path)
    if not path.exists():
        raise CheckpointError(f"shard {quoted(name)} of {quoted(index)} is missing. Copy the whole folder.")
    with reading(path):
        return path, files.open(path)


def read_npy(data: Extent) -> Any:
    """A Tensor, or for an array of anything but numbers, its numpy type."""
    stream: Any = data.stream()
    try:
        with warnings.catch_warnings(action="ignore"):  # about headers that Python 2 wrote
            is_old = npy.read_magic(stream) == (1, 0)
            length = int.from_bytes(data.part(stream.tell(), 2 if is_old else 4).read(), "little")
            if _MAX_NPY_HEADER < length < data.size:  # only a record of many fields needs so much
                return np.dtype("V")
            allowance().parse(length)
            read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
            shape, is_fortran, dtype = read_header(stream)
    except (ValueError, TokenError, MemoryError):  # the last two are the parser's, for deep nesting
        raise Damaged("an array's header is cut short or unreadable") from None
    if dtype.name not in CARRIERS:
        return dtype
    return numpy_view(data.part(stream.tell(), data.size - stream.tell()), dtype, shape, is_fortran)


def read_npz(archive: Archive) -> dict[str, Any]:
    return {name[:-4]: read_npy(archive.member(name)) for name in archive.names if name.endswith(".npy")}
