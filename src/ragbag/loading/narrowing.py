"""One set of options for several sources: each source gets the patterns that match something in it."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ragbag.core.errors import InvalidRequest, NotFound, quoted
from ragbag.formats.bundle import Bundle
from ragbag.formats.checkpoint import Checkpoint, read_checkpoint
from ragbag.formats.checkpoint.entries import Files
from ragbag.formats.checkpoint.forms import read_path
from ragbag.formats.names import assign, find_all, find_one, patterns_of, per_name
from ragbag.loading.graphs import source_graph
from ragbag.loading.options import LoadOptions
from ragbag.loading.planning import stated_dtypes

_PER_NAME = ("layout", "dtype", "dense", "features", "pooling", "padding_id", "keys", "unknown_id")


def narrowed(options: LoadOptions, source: Path) -> LoadOptions:
    """Leaves out what matches nothing in `source`. Any other fault is left for the load, or raised now."""
    if not _patterns(options):
        return options
    if options.keys is not None and not isinstance(options.keys, Mapping):
        raise InvalidRequest("with several models, --keys must name its table, as in item=items.json.")
    options = _for_reading(options, source)
    checkpoint = read_checkpoint(source, tables=options.tables, root=options.root, layout=options.layout)
    tables = checkpoint.tables
    own = {
        name: each
        for name, each in (options.features or {}).items()
        if find_one(each.table, tables, "features")
    }
    features = {*tables, *checkpoint.features, *own}
    keys = _matching(options.keys, _names_any(tables, "keys"))
    key_sources = {**checkpoint.components.get("keys", {}), **assign(keys or {}, tables, "keys")}
    keyed = [name for name, source in key_sources.items() if source is not None]
    return replace(
        options,
        dtype=_matching(options.dtype, lambda pattern, dtype: stated_dtypes(checkpoint, {pattern: dtype})),
        dense=_matching(options.dense, _names_dense_layers(checkpoint)) if _has_graph(checkpoint) else None,
        features=own or None,
        pooling=_matching(options.pooling, _names_any(features, "pooling")),
        padding_id=_matching(options.padding_id, _names_any(features, "padding_id")),
        keys=keys,
        unknown_id=_matching(options.unknown_id, _names_any(keyed, "unknown_id")),
    )


def require_all_used(options: LoadOptions, shares: Collection[LoadOptions]) -> None:
    """A pattern that no source kept is probably misspelt."""
    used = {entry for share in shares for entry in _patterns(share)}
    for option, pattern in _patterns(options):
        if (option, pattern) not in used:
            raise NotFound(
                f"--{option.replace('_', '-')}: {quoted(pattern)} matches nothing in any of the models. "
                "`ragbag inspect` lists the names in each."
            )


def _patterns(options: LoadOptions) -> list[tuple[str, str]]:
    return [
        *(("root", root) for root in [options.root] if root is not None),
        *(("tables", pattern) for pattern in patterns_of(options.tables, "tables") or ()),
        *(
            (option, pattern)
            for option in _PER_NAME
            for pattern in per_name(getattr(options, option), option)
        ),
    ]


def _for_reading(options: LoadOptions, source: Path) -> LoadOptions:
    """These decide what a source holds, so each is tried on it."""

    def reads(**given: Any) -> bool:
        try:
            read_checkpoint(source, **given)
        except NotFound:
            return False
        return True

    root = layout = None
    if (options.root is not None or options.layout) and not isinstance(read_path(source, Files()), Bundle):
        root = options.root if options.root is not None and reads(root=options.root) else None
        layouts = per_name(options.layout, "layout").items()
        layout = {pattern: text for pattern, text in layouts if reads(root=root, layout={pattern: text})}
    patterns = patterns_of(options.tables, "tables") or ()
    tables = [pattern for pattern in patterns if reads(root=root, layout=layout, tables=pattern)]
    return replace(options, root=root, layout=layout or None, tables=tables or None)


def _matching(option: object, resolve: Callable[[str, Any], object]) -> dict[str, Any] | None:
    """The patterns, with their values, for which `resolve` does not raise NotFound."""
    kept = {}
    for pattern, value in per_name(option, "an option").items():
        with suppress(NotFound):
            resolve(pattern, value)
            kept[pattern] = value
    return kept or None


def _names_any(names: Collection[str], option: str) -> Callable[[str, Any], object]:
    return lambda pattern, _: find_all(pattern, names, option)


def _has_graph(checkpoint: Checkpoint) -> bool:
    return bool(source_graph(checkpoint).graph or source_graph(checkpoint).fault)


def _names_dense_layers(checkpoint: Checkpoint) -> Callable[[str, Any], object]:
    return lambda pattern, dtype: source_graph(checkpoint).choose_dense({pattern: dtype})
