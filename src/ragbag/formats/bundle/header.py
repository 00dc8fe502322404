"""A bundle's header: where each tensor lies, the manifest, and the checksum over both."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ragbag.core.errors import CheckpointError, quoted
from ragbag.formats.blocks import ConversionPlan, RowSource, block_starts, checksum
from ragbag.formats.components import KINDS, Component, array_owners, stored_kinds
from ragbag.formats.container import LENGTH_BYTES, MAX_HEADER_BYTES, Container
from ragbag.formats.extents import Damaged
from ragbag.formats.limits import MAX_TENSORS, PastLimit, load_json

BLANK = "0" * 16
PADDING = "ragbag/padding/"
ARRAY_TYPES = {"F32": "float32", "I8": "int8", "U8": "uint8", "I64": "int64", "BOOL": "bool"}

_ALIGNMENT = 64
_CHECKSUM_FIELD = re.compile(rb'(?<="ragbag\.checksum":")[0-9a-f]{16}')


def table_key(index: int) -> str:
    return f"ragbag/table/{index}"


def array_key(kind: str, index: int, array: str) -> str:
    return f"ragbag/{KINDS[kind].tensor_prefix}/{index}/{array}"


def component_arrays(plan: ConversionPlan) -> dict[str, NDArray[Any]]:
    return {
        array_key(kind, owner, name): array
        for kind, named in stored_kinds(plan.components).items()
        for owner, component in zip(array_owners(kind, named), named.values(), strict=True)
        for name, array in component.arrays.items()
    }


@dataclass(frozen=True)
class Header:
    encoded: bytes
    # From the start of the file.
    offsets: Mapping[str, int]
    file_size: int


def build_header(plan: ConversionPlan, checksums: Mapping[RowSource, Sequence[str]] | None = None) -> Header:
    """Without checksums, a header of the same length, which tells where the data will go."""
    tensors: dict[str, Any] = {}
    end = 0

    def place(key: str, dtype: str, shape: Sequence[int], nbytes: int) -> None:
        nonlocal end
        # safetensors allows no gaps, so alignment takes a tensor of its own.
        if gap := -end % _ALIGNMENT:
            tensors[f"{PADDING}{end}"] = {"dtype": "U8", "shape": [gap], "data_offsets": [end, end + gap]}
        tensors[key] = {"dtype": dtype, "shape": shape, "data_offsets": [end + gap, end + gap + nbytes]}
        end += gap + nbytes

    codes = {name: code for code, name in ARRAY_TYPES.items()}
    for key, array in component_arrays(plan).items():
        place(key, codes[array.dtype.name], array.shape, array.nbytes)
    for index, source in enumerate(plan.sources):
        info = source.info
        place(table_key(index), "U8", [info.rows, info.nbytes // info.rows], info.nbytes)

    metadata = {
        "ragbag.version": str(max(KINDS[kind].version for kind in stored_kinds(plan.components))),
        "ragbag.checksum": BLANK,
        "ragbag.manifest": _manifest(plan, checksums),
    }
    text = _compact({"__metadata__": metadata, **tensors}).encode()
    text += b" " * (-(LENGTH_BYTES + len(text)) % _ALIGNMENT)
    if len(text) > MAX_HEADER_BYTES or len(tensors) > 2 * MAX_TENSORS:
        raise CheckpointError(
            "the model is too large for one bundle. Convert part of it, chosen with tables=."
        )
    text = _CHECKSUM_FIELD.sub(checksum(text).encode(), text, count=1)
    start = LENGTH_BYTES + len(text)
    offsets = {key: start + tensor["data_offsets"][0] for key, tensor in tensors.items()}
    return Header(len(text).to_bytes(LENGTH_BYTES, "little") + text, offsets, start + end)


def _manifest(plan: ConversionPlan, checksums: Mapping[RowSource, Sequence[str]] | None) -> str:
    sources = {source: index for index, source in enumerate(plan.sources)}
    storages = [
        {
            "dtype": source.info.dtype,
            "rows": source.info.rows,
            "dim": source.info.dim,
            "checksums": "".join(checksums[source]) if checksums else BLANK * len(block_starts(source.info)),
        }
        for source in sources
    ]
    return _compact(
        {
            "revision": BLANK if checksums is None else plan.revision(checksums),
            "storages": storages,
            "tables": [{"name": name, "storage": sources[source]} for name, source in plan.tables.items()],
            "features": [
                {"name": name, "table": f.table, "pooling": f.pooling, "padding_id": f.padding_id}
                for name, f in plan.features.items()
            ],
            **{kind: _entries(kind, named) for kind, named in stored_kinds(plan.components).items()},
        }
    )


def _entries(kind: str, named: Mapping[str, Component]) -> list[dict[str, Any]]:
    return [
        _entry(name, named[name]) | ({} if owner == index else {"arrays_of": owner})
        for index, (name, owner) in enumerate(zip(named, array_owners(kind, named), strict=True))
    ]


def _entry(name: str, component: Component) -> dict[str, Any]:
    entry = {"name": name, "checksums": {key: checksum(array) for key, array in component.arrays.items()}}
    return entry if component.settings is None else entry | {"settings": component.settings}


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def is_bundle(container: Container) -> bool:
    """True for a damaged bundle too, which must not pass for an ordinary checkpoint."""
    return "ragbag.version" in container.metadata or any(
        key.startswith("ragbag/") for key in container.records
    )


def read_manifest(container: Container, path: Path) -> Any:
    version = container.metadata.get("ragbag.version")
    if version is None:
        raise CheckpointError(
            f"{quoted(path)} is a bundle whose format version is missing. Convert the checkpoint again."
        )
    known = sorted({str(kind.version) for kind in KINDS.values()})
    if version not in known:
        raise CheckpointError(
            f"{quoted(path)} is a bundle of format version {quoted(version)}, but this ragbag reads version "
            f"{' or '.join(known)}. Upgrade ragbag, or convert the checkpoint again."
        )
    blanked = _CHECKSUM_FIELD.sub(BLANK.encode(), container.header, count=1)
    if checksum(blanked) != container.metadata.get("ragbag.checksum"):
        raise Damaged("its header fails its checksum")
    try:
        return load_json(container.metadata["ragbag.manifest"])
    except PastLimit as error:
        raise Damaged(f"its manifest {error}") from None
