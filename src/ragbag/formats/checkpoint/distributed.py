"""Folders of torch.distributed.checkpoint. Each piece is a torch.save file inside a rank's file."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ragbag.core.errors import CheckpointError, quoted
from ragbag.formats.checkpoint import torch_save
from ragbag.formats.checkpoint.array_files import open_shard
from ragbag.formats.checkpoint.entries import Entry, Files
from ragbag.formats.checkpoint.observing import about_to_read
from ragbag.formats.checkpoint.pickles import as_dict, as_text, unpickle
from ragbag.formats.checkpoint.rebuild import size_of, tensor_of, tiled
from ragbag.formats.checkpoint.tensors import Tensor, Unreadable
from ragbag.formats.checkpoint.walk import OPTIMIZER, is_optimizer_key, walk
from ragbag.formats.checkpoint.zips import Archive
from ragbag.formats.extents import Damaged, Extent, reading
from ragbag.formats.limits import MAX_DEPTH, allowance, require_few_tensors, too_deep

METADATA = ".metadata"

# With use_collectives=False, each rank writes metadata of its own.
_RANK_METADATA = re.compile(r"__(\d{1,9})\.metadata")
_RANK_DATA = re.compile(r"__(\d{1,9})_\d+\.distcp")

_Counts = tuple[int, ...]


@dataclass(frozen=True)
class _Piece:
    # Empty for an object that is no tensor.
    corner: _Counts
    sizes: _Counts
    shard: Path
    data: Extent


@dataclass
class _Item:
    key: str
    root: tuple[str, ...]
    name: str
    is_optimizer: bool
    # None for an object that is no tensor.
    shape: _Counts | None
    dtype: str
    pieces: list[_Piece]


def is_metadata(path: Path) -> bool:
    return path.name == METADATA or _RANK_METADATA.fullmatch(path.name) is not None


def has_metadata(folder: Path) -> bool:
    return (folder / METADATA).is_file() or (folder / f"__0{METADATA}").is_file()


def read_folder(path: Path, files: Files) -> list[Entry]:
    """`path` is the folder's metadata, or that of any one rank."""
    open_file = cache(lambda name: open_shard(path, name, files))
    items: dict[str, _Item] = {}
    for listing in [path] if path.name == METADATA else _rank_listings(path.parent):
        about_to_read(listing)
        with reading(listing):
            for item in _read_listing(unpickle(files.open(listing).stream()).attributes, open_file):
                first = items.setdefault(item.key, item)
                require_few_tensors(len(items))
                if first is not item:
                    first.pieces += item.pieces
    return [entry for item in items.values() for entry in _entries(item)]


def _rank_listings(folder: Path) -> Iterator[Path]:
    names = {path.name for path in folder.iterdir()}
    ranks = [
        int(match[1])
        for name in names
        if (match := _RANK_METADATA.fullmatch(name) or _RANK_DATA.fullmatch(name))
    ]
    for rank in range(max(ranks) + 1):
        path = folder / f"__{rank}{METADATA}"
        if path.name not in names:
            about_to_read(path)
            raise CheckpointError(
                f"{quoted(folder)} lacks {quoted(path.name)}: that rank's save did not finish, or the copy "
                "left it out. Copy the whole folder, from every rank."
            )
        yield path


def _read_listing(metadata: dict[str, Any], open_file: Any) -> Iterator[_Item]:
    places = {}
    for index, info in as_dict(metadata["storage_data"]).items():
        corner = index.attributes.get("offset")
        places[as_text(index.attributes["fqn"]), () if corner is None else size_of(corner)] = info.attributes

    def piece(key: str, corner: _Counts, sizes: _Counts) -> _Piece:
        allowance().visit(1 + len(corner))
        place = places[key, corner]
        shard, data = open_file(as_text(place["relative_path"]))
        if place.get("transform_descriptors"):
            raise CheckpointError(
                f"{quoted(shard)} was saved with a stream extension, such as zstd. Save it without one."
            )
        with reading(shard):
            offset, length = size_of([place["offset"], place["length"]])
            return _Piece(corner, sizes, shard, data.part(offset, length, f"a piece of {quoted(key)}"))

    trails = {key: _trail(trail) for key, trail in as_dict(metadata.get("planner_data")).items()}
    optimizers = {
        _text(trail[: trail.index("param_groups")]) for trail in trails.values() if "param_groups" in trail
    }
    for key, described in as_dict(metadata["state_dict_metadata"]).items():
        root, name = _split(trails.get(key, (as_text(key),)))
        steps, fields = (*root, name), described.attributes
        is_optimizer = any(map(is_optimizer_key, root)) or any(
            step in ("state", "param_groups") and steps[:at] in optimizers for at, step in enumerate(steps)
        )
        if "chunks" not in fields:
            yield _Item(key, root, name, is_optimizer, None, "", [piece(key, (), ())])
            continue
        allowance().visit(len(fields["chunks"]))
        boxes = [(size_of(c.attributes["offsets"]), size_of(c.attributes["sizes"])) for c in fields["chunks"]]
        pieces = [piece(key, corner, sizes) for corner, sizes in boxes if 0 not in sizes]
        yield _Item(
            key, root, name, is_optimizer, size_of(fields["size"]), _dtype(fields["properties"]), pieces
        )


def _entries(item: _Item) -> list[Entry]:
    reason = OPTIMIZER if item.is_optimizer else None
    if item.shape is None:
        # Checked to exist, but unpickled only if it may hold packed weights.
        is_packed = "_packed_params" in item.name or "_all_weight_values" in item.name
        saved = walk(_read_piece(item.pieces[0])[0], item.root, item.name) if is_packed else None
        return saved or [Entry(item.root, item.name, "saved object", skip_reason=reason)]
    if item.is_optimizer:
        fault = "is optimizer state", "Choose the model's own tables."
        return [Entry(item.root, item.name, Unreadable(item.shape, item.dtype, *fault), skip_reason=reason)]
    return [Entry(item.root, item.name, _join(item, item.shape))]


def _join(item: _Item, shape: _Counts) -> Tensor:
    """Ranks that do not talk to each other all save what they share, so a piece may come several times."""
    tiles: dict[_Counts, tuple[Tensor, list[int]]] = {}
    for piece in item.pieces:
        with reading(piece.shard):
            saved, checksums = _read_piece(piece)
            tile = tensor_of(saved)
            if tile.shape != piece.sizes:
                raise Damaged(f"a piece of {quoted(item.key)} has shape {tile.shape}, not {piece.sizes}")
        first, first_checksums = tiles.setdefault(piece.corner, (tile, checksums))
        if (first.shape, first_checksums) != (tile.shape, checksums):
            remedy = "Save it as a DTensor or a ShardedTensor, or under a key for each rank."
            return Unreadable(shape, item.dtype, "differs from rank to rank", remedy)
    gaps = "is not wholly in the saved pieces", "Save the checkpoint again, from every rank."
    whole = tiled(shape, item.dtype, [(corner, tile) for corner, (tile, _) in tiles.items()])
    return whole or Unreadable(shape, item.dtype, *gaps)


def _trail(trail: Any) -> tuple[str | int, ...]:
    if len(trail) > MAX_DEPTH:
        raise too_deep()
    steps = tuple(step if type(step) is int else as_text(step) for step in trail)
    allowance().visit(len(steps) + sum(map(len, _text(steps))) // 100)
    return steps


def _text(trail: Any) -> tuple[str, ...]:
    return tuple(map(as_text, trail))


def _split(trail: Any) -> tuple[tuple[str, ...], str]:
    """The dict keys above the state dict, and the key in it, which keeps any list indices."""
    last = max((depth for depth, step in enumerate(trail) if isinstance(step, str)), default=0)
    return _text(trail[:last]), ".".join(_text(trail[last:]))


def _dtype(properties: Any) -> str:
    state = properties.state
    return str((state["dtype"] if isinstance(state, dict) else state[0]).short_name)


def _read_piece(piece: _Piece) -> tuple[Any, list[int]]:
    """What was saved, and the checksums of its tensors' bytes."""
    with reading(piece.shard):
        archive = Archive(piece.data, piece.shard)
        folder = torch_save.folder_of(archive, "data.pkl") or ""
        checksums = [info.CRC for name, info in archive.names.items() if name.startswith(f"{folder}data/")]
        return torch_save.read_zipped(archive, folder), checksums
