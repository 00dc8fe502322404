"""Folders of torch.distributed.checkpoint. Each piece is a torch.save file inside a rank's file."""

from functools import cache
from pathlib import Path
from typing import Any

from ragbag.core.errors import CheckpointError, quoted
from ragbag.runtime.checkpoint import torch_save
from ragbag.runtime.checkpoint.array_files import open_shard
from ragbag.runtime.checkpoint.entries import Entry, Files
from ragbag.runtime.checkpoint.pickles import as_dict, unpickle
from ragbag.runtime.checkpoint.rebuild import size_of, tensor_of, tiled
from ragbag.runtime.checkpoint.tensors import Tensor, Unreadable
from ragbag.runtime.checkpoint.walk import OPTIMIZER, is_optimizer_key, walk
from ragbag.runtime.checkpoint.zips import Archive
from ragbag.runtime.container import as_counts
from ragbag.runtime.extents import Damaged, Extent, reading

METADATA = ".metadata"


def read_folder(path: Path, files: Files) -> list[Entry]:
    metadata = unpickle(files.open(path).stream()).attributes
    open_file = cache(lambda name: open_shard(path, name, files))
    places = {}
    for index, info in as_dict(metadata["storage_data"]).items():
        corner, place = index.attributes.get("offset"), info.attributes
        places[index.attributes["fqn"], None if corner is None else size_of(corner)] = place

    def piece(key: str, corner: tuple[int, ...] | None) -> tuple[Path, Extent]:
        place = places[key, corner]
        shard, data = open_file(place["relative_path"])
        if place.get("transform_descriptors"):
            raise CheckpointError(
                f"{quoted(shard)} was saved with a stream extension, such as zstd. Save it without one."
            )
        with reading(shard):
            return shard, data.part(place["offset"], place["length"], f"a piece of {quoted(key)}")

    entries = []
    trails = as_dict(metadata.get("planner_data"))
    optimizers = {
        _text(trail[: trail.index("param_groups")]) for trail in trails.values() if "param_groups" in trail
    }
    for key, described in as_dict(metadata["state_dict_metadata"]).items():
        root, name = _split(trails.get(key, (key,)))
        fields = described.attributes
        is_optimizer = any(map(is_optimizer_key, root)) or any(
            (*root, name)[: len(above) + 1] in ((*above, "state"), (*above, "param_groups"))
            for above in optimizers
        )
        if "chunks" not in fields:
            # Checked to exist, but unpickled only if it may hold packed weights.
            shard, data = piece(key, None)
            is_packed = "_packed_params" in name or "_all_weight_values" in name
            saved = walk(_read_piece(shard, data), root, name) if is_packed else None
            entries += saved or [Entry(root, name, "saved object", aside=OPTIMIZER if is_optimizer else None)]
            continue
        shape, dtype = as_counts(size_of(fields["size"])), _dtype(fields["properties"])
        boxes = [(size_of(c.attributes["offsets"]), size_of(c.attributes["sizes"])) for c in fields["chunks"]]
        pieces = [(corner, sizes, piece(key, corner)) for corner, sizes in boxes if 0 not in sizes]
        if is_optimizer:
            tensor: Tensor = Unreadable(shape, dtype, "is optimizer state", "Choose the model's own tables.")
        else:
            tiles = [(corner, _read_tile(*place, key, sizes)) for corner, sizes, place in pieces]
            gaps = "is not wholly in the saved pieces", "Save the checkpoint again, from every rank."
            tensor = tiled(shape, dtype, tiles) or Unreadable(shape, dtype, *gaps)
        entries.append(Entry(root, name, tensor, aside=OPTIMIZER if is_optimizer else None))
    return entries


def _text(trail: Any) -> tuple[str, ...]:
    return tuple(str(step) for step in trail)


def _split(trail: Any) -> tuple[tuple[str, ...], str]:
    """The dict keys above the state dict, and the key in it, which keeps any list indices."""
    last = max((depth for depth, step in enumerate(trail) if isinstance(step, str)), default=0)
    return _text(trail[:last]), ".".join(_text(trail[last:]))


def _dtype(properties: Any) -> str:
    state = properties.state
    return str((state["dtype"] if isinstance(state, dict) else state[0]).short_name)


def _read_piece(shard: Path, data: Extent) -> Any:
    with reading(shard):
        archive = Archive(data, shard)
        return torch_save.read_zipped(archive, torch_save.folder_of(archive, "data.pkl") or "")


def _read_tile(shard: Path, data: Extent, key: str, sizes: tuple[int, ...]) -> Tensor:
    with reading(shard):
        tile = tensor_of(_read_piece(shard, data))
        if tile.shape != sizes:
            raise Damaged(f"a piece of {quoted(key)} has shape {tile.shape}, not {sizes}")
        return tile
