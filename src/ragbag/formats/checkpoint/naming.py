"""The names of tables and recurrent layers."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ragbag.core.errors import CheckpointError, quoted
from ragbag.formats.checkpoint.contents import Skipped
from ragbag.formats.checkpoint.entries import Entry
from ragbag.formats.names import no_match

WEIGHT = re.compile(r"(^|\.)(weight|_packed_params\._packed_weight)$")

WRAPPERS = ("module", "_orig_mod")
_GENERIC_KEY = re.compile(r"(model_?)?(state(_?dict)?)?")
_FILE_SUFFIX = re.compile(
    r"(\.(pt|pth|pt2|tar|bin|ckpt|pkl|pickle|npy|npz|safetensors|joblib|z|gz|bz2|xz|lzma|lz4))+$",
    re.IGNORECASE,
)


class Namer:
    def __init__(self, path: Path | None) -> None:
        name = path.absolute().name if path else ""
        self._stem = _FILE_SUFFIX.sub("", name) or name

    def name(self, entry: Entry, default: str = "table") -> str:
        parts = WEIGHT.sub("", entry.key).split(".")
        name = ".".join(part for part in parts if part not in WRAPPERS)
        # A lone array, or the state dict of a lone layer, is named after what holds it.
        above = [key for key in entry.root if not _GENERIC_KEY.fullmatch(key)]
        name = name or (above[-1] if above else self._stem or default)
        return name.encode(errors="backslashreplace").decode()  # the wire takes no lone surrogate


def below(entries: Sequence[Entry], root: str | None) -> tuple[list[Entry], list[Skipped]]:
    """Under an explicit root, names keep every key below it."""
    if root is None:
        return list(entries), []
    prefix, above = ("", ()) if root == "." else (f"{root}.", (root,))
    inside = [
        dataclasses.replace(entry, root=above, key=entry.path.removeprefix(prefix))
        for entry in entries
        if entry.path.startswith(prefix)
    ]
    if not inside:
        roots = [".".join(entry.root) for entry in entries if entry.root]
        prefixes = [entry.key.partition(".")[0] for entry in entries if "." in entry.key]
        raise no_match(root, dict.fromkeys(roots or prefixes), "root")
    outside = (entry for entry in entries if not entry.path.startswith(prefix))
    return inside, [Skipped(entry.path, "outside the root", entry.shape) for entry in outside]


def unique(found: Iterable[tuple[str, Entry, object]]) -> dict[str, Entry]:
    """Entries by name, given each one's name and the identity of its data."""
    named: dict[str, tuple[Entry, object]] = {}
    for name, entry, identity in found:
        if name not in named:
            named[name] = entry, identity
            continue
        first, first_identity = named[name]
        if first.root != entry.root and first.key == entry.key and first_identity == identity:
            # One model saved twice, as in {"model": model, "state_dict": model.state_dict()}.
            named[name] = (first if first.layer else entry), identity
            continue
        remedy = "Choose one by its full key with tables= (--tables), or rename one."
        if first.root != entry.root:
            example = quoted(".".join(first.root or entry.root))
            remedy = f'Choose one with root={example} (--root), or keep both, with root=".".'
        raise CheckpointError(
            f"{quoted(first.path)} and {quoted(entry.path)} would both be named {quoted(name)}. {remedy}"
        )
    return {name: entry for name, (entry, _) in named.items()}
