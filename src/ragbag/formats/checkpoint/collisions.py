"""TorchRec's managed-collision maps, which become the keys of their tables.

An MCHManagedCollisionModule keeps a raw id and a row for each slot. Any other id reads the last row.
"""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ragbag.core.errors import CheckpointError, quoted
from ragbag.formats.checkpoint.contents import Checkpoint
from ragbag.formats.checkpoint.entries import HASHES_ITS_IDS, Entry
from ragbag.formats.checkpoint.tensors import Tensor, Unreadable
from ragbag.kernels.keys import DuplicateKey, KeyMap

_IDS, _ROWS, _SEGMENTS = "_mch_sorted_raw_ids", "_mch_remapped_ids_mapping", "_output_segments_tensor"
_HASHED = "_hash_zch_identities"
_EMPTY_SLOT = 2**63 - 1
# Each gives the prefix of the module that holds both parts, and TorchRec's name for the table.
_MODULE = re.compile(
    r"(.*?)(?:_managed_collision_collection\.)?_managed_collision_modules\.([^.]+)\.", re.DOTALL
)
_TABLE = re.compile(r"(.*?)(?:_embedding_module\.)?(?:embedding_bags|embeddings)\.([^.]+)\.weight", re.DOTALL)


@dataclass(frozen=True, eq=False)
class CollisionMap:
    """Read only if it is wanted, so that `keys=` can replace one that cannot be reproduced."""

    # The module's key, with a final dot.
    prefix: str
    buffers: dict[str, Entry]
    table_rows: int
    # Whether it has the name of another table than the one that it serves.
    is_misnamed: bool = False

    @property
    def nbytes(self) -> int:
        return sum(entry.value.nbytes for name, entry in self.buffers.items() if name in (_IDS, _ROWS))

    def build(self, name: str, dtype: str) -> KeyMap:
        if _HASHED in self.buffers:
            raise self._refusal(
                name, "is a HashZchManagedCollisionModule, whose hashing ragbag cannot reproduce"
            )
        if (layer := self.buffers[_IDS].layer) and layer.kind == HASHES_ITS_IDS:
            raise self._refusal(
                name,
                "has an input_hash_func, which ragbag does not run",
                "Load the module's state dict, and hash each id with that function before sending it",
            )
        ids, rows = self._read(name, _IDS), self._read(name, _ROWS)
        if (
            not ids.shape == rows.shape == (self.table_rows,)
            or rows.min() < 0
            or rows.max() >= self.table_rows
        ):
            raise self._refusal(
                name,
                f"does not cover its {self.table_rows} rows, as with mch_size or with one rank's share",
            )
        filled = np.flatnonzero(ids != _EMPTY_SLOT)
        filled = filled[np.argsort(rows[filled], kind="stable")]
        try:
            return KeyMap.build(ids[filled], rows[filled], table_rows=len(rows), unknown_id=len(rows) - 1)
        except DuplicateKey as duplicate:
            raise self._refusal(name, f"has the id {ids[filled[duplicate.first]]} in two slots") from None

    def warnings(self, name: str, *, has_unknown_id: bool) -> list[str]:
        notes = []
        shards = int((self._read(name, _SEGMENTS) >= 0).sum()) - 1 if _SEGMENTS in self.buffers else 1
        if shards > 1 and not has_unknown_id:
            notes.append(
                f"table {quoted(name)} was trained in {shards} shards, where an unknown id read the last row "
                "of the shard that it fell in. Here it reads the table's last row, as in TorchRec without "
                "sharding. Known ids are exact. Pass unknown_id= (--unknown-id) to choose the row."
            )
        if self.is_misnamed:
            notes.append(
                f"table {quoted(name)} takes its keys from {quoted(self.prefix[:-1])}, because TorchRec "
                "without sharding pairs tables and managed-collision modules by their order, not their "
                "names. If the model was sharded, sort the state dict's keys, and load that."
            )
        return notes

    def _read(self, name: str, buffer: str) -> np.ndarray:
        tensor = self.buffers[buffer].value if buffer in self.buffers else None
        if isinstance(tensor, Unreadable):
            raise self._refusal(name, tensor.fault, tensor.remedy.rstrip("."))
        if not isinstance(tensor, Tensor) or tensor.dtype != "int64":
            raise self._refusal(name, f"has no int64 tensor {buffer}", "Save the whole state dict")
        return np.ascontiguousarray(tensor.all_raw(), np.int64)

    def _refusal(
        self, name: str, fault: str, remedy: str = "Give the table other keys with keys="
    ) -> CheckpointError:
        return CheckpointError(
            f"table {quoted(name)}: its managed-collision map {quoted(self.prefix[:-1])} {fault}. "
            f"{remedy}, or pass keys={{NAME: None}} (--keys NAME=none) and send the rows that TorchRec gives."
        )


def with_collision_maps(checkpoint: Checkpoint, entries: Sequence[Entry]) -> Checkpoint:
    """`entries` are all that were saved, since `root` and `tables` may choose a table without its map."""
    modules: dict[str, dict[str, Entry]] = {}
    for entry in entries:
        buffer = entry.key.rpartition(".")[2]
        if buffer in (_IDS, _ROWS, _SEGMENTS, _HASHED) and not entry.skip_reason:
            modules.setdefault(entry.path.removesuffix(buffer), {})[buffer] = entry
    modules = {
        prefix: buffers for prefix, buffers in modules.items() if _IDS in buffers or _HASHED in buffers
    }
    if not modules:
        return checkpoint
    is_ordered = not checkpoint.form.startswith(("safetensors", "torch.distributed"))
    served = _served_tables(list(modules), [entry.path for entry in entries], is_ordered)
    by_key = {key: prefix for prefix, key in served.items()}
    maps = {
        name: CollisionMap(prefix, modules[prefix], table.rows, _name_in(prefix) != table.key.split(".")[-2])
        for name, table in checkpoint.tables.items()
        if (prefix := by_key.get(table.key))
    }
    used = {each.prefix + buffer for each in maps.values() for buffer in (_IDS, _ROWS)}
    strays = [
        f"{quoted(prefix[:-1] or 'the checkpoint')} is a managed-collision map, but nothing says which "
        "table it serves, so that table takes rows and not raw ids. Give it the map's ids and rows with "
        "keys= (--keys)."
        for prefix in modules
        if prefix not in served
    ]
    return dataclasses.replace(
        checkpoint,
        components={**checkpoint.components, "keys": maps},
        skipped=tuple(entry for entry in checkpoint.skipped if entry.key not in used),
        warnings=(*checkpoint.warnings, *strays),
    )


def _name_in(prefix: str) -> str:
    return prefix.split(".")[-2]


def _served_tables(prefixes: Sequence[str], keys: Sequence[str], is_ordered: bool) -> dict[str, str]:
    """The key of the table that each module serves."""
    tables = {(match[1], match[2]): key for key in keys if (match := _TABLE.fullmatch(key))}
    modules = {(match[1], match[2]): prefix for prefix in prefixes if (match := _MODULE.fullmatch(prefix))}
    served = {}
    for owner in dict.fromkeys(owner for owner, _ in modules):
        own_modules, own_tables = (
            [name for held, name in each if held == owner] for each in (modules, tables)
        )
        by_order = is_ordered and sorted(own_modules) == sorted(own_tables)
        for at, name in enumerate(own_modules):
            # A collection that stands beside its tables has only their names in common with them.
            namesakes = [key for place, key in tables.items() if place[1] == name and place not in modules]
            if name in own_tables:
                served[modules[owner, name]] = tables[owner, own_tables[at] if by_order else name]
            elif len(namesakes) == 1 and namesakes[0] not in served.values():
                served[modules[owner, name]] = namesakes[0]
    return served
