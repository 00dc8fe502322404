"""What a new revision drops or reshapes, so that a request which the old one answered may fail or differ.

Other weights, formats and keys, more rows, and further features, layers or outputs break nothing.
"""

from collections.abc import Iterator, Mapping

from ragbag.core.description import BATCH, Description, TensorInfo
from ragbag.core.errors import quoted

_SHOWN = 5
_RNN_FIELDS = ("cell", "input_size", "hidden_size", "num_layers", "bidirectional", "proj_size")


def breaking_changes(old: Description, new: Description) -> list[str]:
    """A clause for each."""
    return [*_features(old, new), *_rnns(old, new), *_graph(old, new)]


def summary(changes: list[str]) -> str:
    more = [f"and {len(changes) - _SHOWN} more"] * (len(changes) > _SHOWN)
    return "; ".join(changes[:_SHOWN] + more)


def _features(old: Description, new: Description) -> Iterator[str]:
    for name, was in old.features.items():
        subject, now = f"feature {quoted(name)}", new.features.get(name)
        if now is None:
            yield f"{subject} is gone"
            continue
        before, after = old.tables[was.table], new.tables[now.table]
        old_keys, new_keys = old.keys.get(was.table), new.keys.get(now.table)
        takes, took = (f"{keys.kind} keys" if keys else "rows" for keys in (new_keys, old_keys))
        if after.dim != before.dim:
            yield f"{subject} has width {after.dim}, not {before.dim}"
        if (now.pooling == "none") != (was.pooling == "none"):
            yield f"{subject} has pooling {now.pooling}, not {was.pooling}"
        if takes != took:
            yield f"{subject} takes {takes}, not {took}"
        elif old_keys and new_keys:
            if old_keys.unknown_id is not None and new_keys.unknown_id is None:
                yield f"{subject} has no row for unknown keys"
        elif after.rows < before.rows:
            yield f"{subject} has {after.rows} rows, not {before.rows}"


def _rnns(old: Description, new: Description) -> Iterator[str]:
    layers = new.rnns
    for name, was in old.rnns.items():
        subject = f"recurrent layer {quoted(name)}"
        if name not in layers:
            yield f"{subject} is gone"
            continue
        for field in _RNN_FIELDS:
            if (after := getattr(layers[name], field)) != (before := getattr(was, field)):
                yield f"{subject} has {field} {after}, not {before}"


def _graph(old: Description, new: Description) -> Iterator[str]:
    if not old.can_score:
        return
    if not new.can_score:
        yield "it cannot score"
        return
    was, now = old.runnable_graph(), new.runnable_graph()
    yield from _tensors("input", was.inputs, now.inputs)
    yield from (f"score needs the new input {quoted(name)}" for name in now.inputs if name not in was.inputs)
    yield from _tensors("output", was.outputs, now.outputs)


def _tensors(side: str, old: Mapping[str, TensorInfo], new: Mapping[str, TensorInfo]) -> Iterator[str]:
    for name, was in old.items():
        if name not in new:
            yield f"{side} {quoted(name)} of score is gone"
        elif not _still_suits(was, new[name], is_input=side == "input"):
            yield f"{side} {quoted(name)} of score is {_form(new[name])}, not {_form(was)}"


def _still_suits(was: TensorInfo, now: TensorInfo, *, is_input: bool) -> bool:
    if _kind(was) != _kind(now) or len(was.shape) != len(now.shape):
        return False
    # An input's fixed size may become free.
    return all(
        before == after or (is_input and after == "?" and before != BATCH)
        for before, after in zip(_sizes(was), _sizes(now), strict=True)
    )


def _kind(info: TensorInfo) -> str:
    element = "keys" if info.keys else info.dtype
    return f"{'weighted ' * info.weighted}bags of {element}" if info.ragged else element


def _sizes(info: TensorInfo) -> list[str]:
    """Each export may name its free sizes anew."""
    return [str(size) if size == BATCH or isinstance(size, int) else "?" for size in info.shape]


def _form(info: TensorInfo) -> str:
    return f"{_kind(info)} [{', '.join(_sizes(info))}]"
