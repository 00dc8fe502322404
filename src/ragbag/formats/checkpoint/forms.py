"""Tells a checkpoint's form from its content, and reads it into entries."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ragbag.core.errors import CheckpointError, listed, quoted
from ragbag.formats.bundle import Bundle
from ragbag.formats.bundle.header import is_bundle
from ragbag.formats.checkpoint import array_files, distributed, exported, torch_save, torchscript
from ragbag.formats.checkpoint.entries import Entry, Files
from ragbag.formats.checkpoint.joblib_arrays import TOO_OLD
from ragbag.formats.checkpoint.observing import about_to_read
from ragbag.formats.checkpoint.pickles import as_dict
from ragbag.formats.checkpoint.program import Program
from ragbag.formats.checkpoint.walk import is_optimizer_key, walk
from ragbag.formats.checkpoint.zips import Archive
from ragbag.formats.compression import spill, unpacked_pieces
from ragbag.formats.container import read_container
from ragbag.formats.extents import Damaged, Extent, File, reading
from ragbag.formats.file_types import HEAD_BYTES, compressor_of, is_headless_pickle, is_tar, sniff
from ragbag.formats.limits import allowance

_FORMS = (
    "torch.save, TorchScript, torch.export, torch.distributed.checkpoint, safetensors, .npy, .npz, "
    "joblib and bundles"
)
_MAX_INDEX_BYTES = 100_000_000
# What trainers write beside the weights.
_SIDE_FILES = ("scheduler", "rng_state", "training_args", "scaler", "random_states", "trainer_state")


@dataclass(frozen=True)
class Saved:
    form: str
    entries: list[Entry]
    # What a lone array is named after.
    path: Path | None = None
    program: Program | None = None


def read_path(path: Path, files: Files) -> Saved | Bundle:
    about_to_read(path)
    with reading(path):
        if not path.exists():
            raise CheckpointError(f"{quoted(path)} does not exist. Check the path.")
        if path.is_dir():
            return read_path(checkpoint_in(path), files)
        if distributed.is_metadata(path):
            return Saved("torch.distributed.checkpoint", distributed.read_folder(path, files), path.parent)
        if path.suffix == ".distcp":
            raise CheckpointError(
                f"{quoted(path)} holds only one rank's share. Give the folder that it is in."
            )
        data = files.open(path)
        kind = sniff(data.head(HEAD_BYTES))
        is_index = kind == "json" or (kind is None and path.suffix == ".json")
        if is_index and 0 < data.size <= _MAX_INDEX_BYTES:
            return _read_shards(path, array_files.read_index(data, path), files)
        form, saved = _read_file(path, data)
        if isinstance(saved, Bundle):
            return saved
        if shard := array_files.SHARD_NAME.fullmatch(path.name):
            return _read_numbered(path, shard[1], int(shard[3]), shard[4], files)
        if isinstance(saved, Saved):
            return Saved(form, saved.entries, path, saved.program)
        return Saved(form, walk(saved), path)


def _read_file(path: Path, data: Extent) -> tuple[str, Any]:
    head = data.head(HEAD_BYTES)
    match sniff(head):
        case "safetensors":
            container = read_container(data)
            if is_bundle(container) and isinstance(data.store, File):
                return "bundle", Bundle(data.store, container)
            return "safetensors", array_files.read_safetensors(container, path)
        case "zip":
            return _read_zip(Archive(data, path))
        case "npy":
            return "npy", array_files.read_npy(data)
        case "pickle":
            return torch_save.read_unzipped(data)
        case "lfs":
            raise CheckpointError(
                f"{quoted(path)} is a Git LFS pointer, not the checkpoint. Run `git lfs pull`."
            )
    if not head:
        raise CheckpointError(f"{quoted(path)} is empty. Copy it again, or save it again.")
    if compressor := compressor_of(head):
        form, saved = torch_save.read_unzipped(_unpacked_pickle(path, data, compressor))
        return f"{form} ({compressor})", saved
    if is_headless_pickle(head):
        return torch_save.read_unzipped(data)
    if head.startswith(b"ZF0x"):
        raise CheckpointError(f"{quoted(path)} {TOO_OLD}")
    if is_tar(head):
        raise CheckpointError(f"{quoted(path)} is a tar archive. Unpack it first.")
    if head.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise CheckpointError(f"{quoted(path)} is a web page, not the checkpoint. Download it again.")
    if head.startswith(b"PK\x05\x06"):
        raise CheckpointError(f"{quoted(path)} is an empty zip archive. Save the arrays into it.")
    if len(head) < 16 and not (len(head) > 2 and head.isascii() and head.decode().strip().isprintable()):
        raise Damaged(f"it has only {len(head)} bytes")
    raise CheckpointError(f"{quoted(path)} is no checkpoint of a form that is known. ragbag reads {_FORMS}.")


def _unpacked_pickle(path: Path, data: Extent, compressor: str) -> Extent:
    pieces = iter(()) if compressor == "zstd" else unpacked_pieces(data, compressor, path)
    first = next(pieces, b"")
    if sniff(first[:HEAD_BYTES]) != "pickle" and not is_headless_pickle(first[:HEAD_BYTES]):
        raise CheckpointError(f"{quoted(path)} is compressed with {compressor}. Decompress it first.")

    def counted() -> Iterator[bytes]:
        for piece in itertools.chain([first], pieces):
            allowance().unpack(len(piece))
            yield piece

    return spill(counted(), path).whole()


def _read_zip(archive: Archive) -> tuple[str, Any]:
    if (found := exported.read_archive(archive)) is not None:
        return "torch.export", Saved("", found[0], program=found[1])
    if (folder := torch_save.folder_of(archive, "data.pkl")) is not None:
        if f"{folder}constants.pkl" in archive.names:
            return "TorchScript", Saved("", torchscript.read_archive(archive, folder))
        return "torch.save", torch_save.read_zipped(archive, folder)
    if arrays := array_files.read_npz(archive):
        return "npz", arrays
    raise CheckpointError(
        f"{quoted(archive.path)} is a zip archive, but no checkpoint. It holds {listed(archive.names)}. "
        "If one of them is the checkpoint, unzip it first."
    )


def _read_shard(index: Path, name: str, files: Files) -> tuple[str, dict[Any, Any]]:
    path, data = array_files.open_shard(index, name, files)
    with reading(path):
        form, saved = _read_file(path, data)
        return form, {
            key: entries[0].value for key, value in as_dict(saved).items() if (entries := walk(value))
        }


def _read_shards(index: Path, homes: dict[str, str], files: Files) -> Saved:
    shards = {name: _read_shard(index, name, files) for name in sorted(set(homes.values()))}
    for key, name in homes.items():
        if key not in shards[name][1]:
            raise CheckpointError(
                f"shard {quoted(name)} lacks {quoted(key)}, which {quoted(index)} places there. "
                "Copy the index and its shards from one checkpoint."
            )
    # In the shards' order, which does not depend on how the index was written.
    tensors = {
        key: value
        for name, (_, shard) in shards.items()
        for key, value in shard.items()
        if homes.get(key, name) == name
    }
    return Saved(f"{next(iter(shards.values()), ('safetensors',))[0]} (sharded)", walk(tensors), index)


def _read_numbered(path: Path, stem: str, count: int, suffix: str, files: Files) -> Saved:
    """One shard stands for all of its set, since alone it would silently lack tables."""
    first = 0 if path.with_name(f"{stem}-00000-of-{count:05}{suffix}").exists() else 1
    names = (f"{stem}-{number:05}-of-{count:05}{suffix}" for number in range(first, first + count))
    shards = [_read_shard(path, name, files) for name in names]
    entries = [entry for _, tensors in shards for entry in walk(tensors)]
    return Saved(f"{shards[0][0]} (sharded)", entries, path)


def _kind_of(path: Path) -> str | None:
    """Unlike a `File`, this lets a file grow or vanish meanwhile, as a log beside the checkpoint does."""
    try:
        with path.open("rb", buffering=0) as file:
            head = file.read(HEAD_BYTES)
    except FileNotFoundError:
        return None
    return sniff(head) or ("compressed" if compressor_of(head) else None)


def checkpoint_in(folder: Path) -> Path:
    """The file or subfolder that a folder stands for."""
    if (folder / distributed.METADATA).is_file():
        return folder / distributed.METADATA
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    if ranks := [path for path in paths if distributed.is_metadata(path)]:
        return ranks[0]
    if any(path.suffix == ".distcp" for path in paths):
        raise CheckpointError(
            f"{quoted(folder)} lacks its .metadata file: the save did not finish, or the copy left "
            "hidden files out. Copy the whole folder."
        )
    kinds = {path: _kind_of(path) for path in paths if path.is_file()}
    found = [path for path, kind in kinds.items() if kind == "json" and path.name.endswith(".index.json")]
    if not found:
        sets = {
            array_files.SHARD_NAME.sub(r"\1\3\4", p.name): p
            for p, k in kinds.items()
            if k not in (None, "json", "compressed")
        }
        found = list(sets.values())
        found = [
            p for p in found if not is_optimizer_key(p.stem) and not p.name.startswith(_SIDE_FILES)
        ] or found
    found = found or [path for path in paths if distributed.has_metadata(path)]
    found = found or [path for path, kind in kinds.items() if kind == "compressed"]
    if len(found) == 1:
        return found[0]
    if found:
        names = listed([path.name for path in found])
        raise CheckpointError(f"{quoted(folder)} holds several checkpoints: {names}. Give the path of one.")
    names = listed([path.name for path in paths])
    raise CheckpointError(
        f"{quoted(folder)} holds no checkpoint. Its files are: {names}. ragbag reads {_FORMS}."
    )
