"""Declares a program's inputs: which of them are bags, which axis is the batch, and the other free sizes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ragbag.core.description import BATCH, TensorInfo
from ragbag.core.errors import quoted
from ragbag.formats.checkpoint.program import ExportedSize, Program, Value
from ragbag.formats.checkpoint.program_uses import EMBEDDINGS, PASSING
from ragbag.graph.exported.context import Context, Refused, kind_of
from ragbag.graph.exported.formulas import parse
from ragbag.graph.exported.offsets import offsets_of
from ragbag.graph.exported.signature import Jagged, input_names
from ragbag.graph.ir import FLOAT, INT, Node, ids_symbol
from ragbag.graph.operators import expect
from ragbag.graph.sizes import MAX_TERMS, Size, exact_quotient, substitute, symbol, symbols_in

# torch claims that every free size is at least this, only to keep 0 and 1 out of its reasoning.
_CLAIMED_MINIMUM = 2
_UNBOUNDED = 2**40
_ROWS = symbol(BATCH)


class _Bags(NamedTuple):
    offsets: Value
    weights: Value | None
    include_last: bool


def declare_inputs(b: Context) -> dict[Value, tuple[str, Node]]:
    """The name and the node of each input of the program."""
    names, jagged = input_names(b.program)
    b.spend(len(names) + sum(len(group.keys) for group in jagged))
    for value, name in names.items():
        if value.dtype is None:
            raise Refused(f"the input {quoted(name)} is a free number", "Pass it as a tensor.")
    bags = find_bags(b.program, names)
    parts = {part for ids, each in bags.items() for part in (ids, each.offsets, each.weights)}
    plain = [value for value in names if value not in parts]
    _bind_batch(b, plain, bags, jagged)
    nodes: dict[Value, Node] = {}
    for ids in bags:
        _bind(b, ids.sizes[0], symbol(ids_symbol(names[ids])))
        b.examples[ids_symbol(names[ids])] = ids.sizes[0].example or 0
    shapes = _name_sizes(b, plain)
    owners: dict[Value, str] = {}
    for value, name in names.items():
        if value in bags:
            b.offsets_owner[name] = owners.setdefault(bags[value].offsets, name)
            nodes = _declare_bags(b, name, value, bags[value]) | nodes
        elif value in shapes:
            _declare(b, name, TensorInfo(kind_of(value.dtype), shapes[value]))
            exported = [
                _agreed(b, name, b.size_of(size), own)
                for size, own in zip(value.sizes, b.input(name).shape, strict=True)
            ]
            nodes[value] = b.reshape(b.input(name), exported)
    declared = {value: (names[value], node) for value, node in nodes.items()}
    for group in jagged:
        declared |= {value: (group.name, node) for value, node in _declare_jagged(b, group, jagged).items()}
    _require_ranges(b)
    return declared


def find_bags(program: Program, names: Mapping[Value, str]) -> dict[Value, _Bags]:
    """The flat ids that bags pool by offsets that are an input too, and always by the same ones."""
    # The inputs that each value depends on. Three are as good as any more.
    sources = {value: frozenset([value]) for value in names}
    copies = {value: value for value in names}
    uses: dict[Value, list[_Bags]] = {}
    for call in program.calls:
        tensors = [value for value in call.operands if value.dtype]
        found = frozenset(list({source for value in tensors for source in sources.get(value, ())})[:3])
        sources |= dict.fromkeys(filter(None, call.results), found)
        if call.operator in (*PASSING, "_to_copy") and tensors and tensors[0] in copies:
            copies |= dict.fromkeys(filter(None, call.results), copies[tensors[0]])
        if call.operator not in EMBEDDINGS or call.argument("offsets") not in tensors:
            continue
        indices, offsets = call.argument("indices"), copies.get(call.argument("offsets"))
        ids = _sole(sources.get(indices, frozenset()), indices, INT)
        if ids and offsets and ids is not offsets and len(offsets.sizes) == 1:
            given = sources.get(call.argument("per_sample_weights"), frozenset())
            weights = _sole(given - {ids}, indices, FLOAT)
            uses.setdefault(ids, []).append(
                _Bags(offsets, weights, bool(call.argument("include_last_offset")))
            )
    bags = {}
    taken: set[Value | None] = set()
    for ids, each in uses.items():
        weighted = {use.weights for use in each} - {None}
        if len({(use.offsets, use.include_last) for use in each}) == 1 and len(weighted) <= 1:
            # Weights that several bags share travel with the first.
            bags[ids] = each[0]._replace(weights=next(iter(weighted - taken), None))
            taken |= weighted
    return bags


def _sole(inputs: frozenset[Value], like: Value, dtype: str) -> Value | None:
    if len(inputs) != 1:
        return None
    (value,) = inputs
    fits = len(value.sizes) == len(like.sizes) == 1 and value.sizes[0].example == like.sizes[0].example
    return value if fits and kind_of(value.dtype) == dtype else None


def _bind_batch(
    b: Context, plain: Sequence[Value], bags: Mapping[Value, _Bags], jagged: Sequence[Jagged]
) -> None:
    """Each input may have its own symbol for the batch. Those equal in the example become one."""
    counted = [(each.offsets.sizes[0], 1, int(each.include_last)) for each in bags.values()]
    for group in jagged:
        parts = enumerate((group.lengths, group.offsets))
        counted += [(part.sizes[0], len(group.keys), extra) for extra, part in parts if part]
    leading = [value.sizes[0] for value in plain if value.sizes and isinstance(value.sizes[0].formula, str)]
    votes = Counter(size.example for size in leading)
    results = [out.sizes[0].example for out in b.program.outputs if isinstance(out, Value) and out.sizes]
    examples = [((size.example or 0) - extra) // keys for size, keys, extra in counted]
    rows = next(
        iter([*examples, *(n for n in results if n in votes), *(n for n, _ in votes.most_common())]), None
    )
    if len(set(examples)) > 1:
        raise Refused("its inputs differ in their number of bags", "Give every input one bag a row.")
    b.examples[BATCH] = rows or 0
    for size, keys, extra in counted:
        _bind(b, size, keys * _ROWS + extra)
    for size in leading:
        if size.example == rows:
            _bind(b, size, _ROWS)


def _bind(b: Context, exported: ExportedSize, size: Size) -> None:
    """Solves for the archive's symbol, if the formula has one that is not yet known."""
    formula = parse(exported.formula)
    if formula is None or len(unknown := symbols_in(formula)) != 1 or unknown <= b.symbols.keys():
        return
    (name,) = unknown
    constant = substitute(formula, {name: 0})
    if isinstance(factor := exact_quotient(formula - constant, symbol(name)), int):
        b.symbols[name] = (size - constant) // factor


def _name_sizes(b: Context, plain: Sequence[Value]) -> dict[Value, tuple[int | str, ...]]:
    names: dict[Size | None, str] = {_ROWS: BATCH}
    chosen: dict[int | str, int | str] = {}
    # Short formulas come first, so that "length + 1" is told in terms of "length".
    for exported in sorted(
        (s for value in plain for s in value.sizes),
        key=lambda s: "(S" in str(s.formula) or "), " in str(s.formula),
    ):
        if isinstance(exported.formula, int):
            chosen[exported.formula] = exported.formula
            continue
        if b.size_of(exported) not in names:
            name = f"length{len(names) if len(names) > 1 else ''}"
            b.examples[name] = exported.example or 0
            _bind(b, exported, symbol(name))
            if b.size_of(exported) is None:
                raise Refused(f"an input has the size {quoted(exported.formula)}", "Export it with Dim.AUTO.")
            names[b.size_of(exported)] = name
        chosen[exported.formula] = names[b.size_of(exported)]
    return {value: tuple(chosen[size.formula] for size in value.sizes) for value in plain}


def _agreed(b: Context, name: str, size: Size | None, own: Size) -> Size:
    """Requires an axis to have the size that the rest of the program knows it by, and returns that."""
    if size is None or size == own:
        return own
    for margin in (size - own, own - size):
        b.require(
            margin,
            f"{own} to equal {size}, as {quoted(name)} was exported (Dim.AUTO frees a size)",
        )
    return size


def _declare(b: Context, name: str, info: TensorInfo) -> None:
    if name in b.inputs:
        raise Refused(f"two inputs would both be named {quoted(name)}", "Rename one.")
    b.inputs[name] = info


def _declare_bags(b: Context, name: str, ids: Value, bags: _Bags) -> dict[Value, Node]:
    _declare(b, name, TensorInfo(INT, (BATCH,), ragged=True, weighted=bags.weights is not None))
    lengths = b.input(name, "lengths")
    if isinstance(ids.sizes[0].formula, int):
        _agreed(b, name, ids.sizes[0].formula, symbol(ids_symbol(name)))
    count = b.size_of(bags.offsets.sizes[0])
    rows = _agreed(b, name, None if count is None else count - bags.include_last, _ROWS)
    nodes = {
        ids: b.input(name, "ids"),
        bags.offsets: offsets_of(b, b.reshape(lengths, [rows]), bags.include_last),
    }
    if bags.weights:
        _bind(b, bags.weights.sizes[0], nodes[ids].shape[0])
        nodes[bags.weights] = b.input(name, "weights")
    return nodes


def _declare_jagged(b: Context, group: Jagged, every: Sequence[Jagged]) -> dict[Value, Node]:
    """Its flat tensors are the keys' own, end to end. offsets.py sees through what is done to split them."""
    taken = {*b.inputs, *(key for other in every if other is not group for key in other.keys)}
    names = [f"{group.name}.{key}" if key in taken else key for key in group.keys]
    for name in names:
        _declare(b, name, TensorInfo(INT, (BATCH,), True, group.weights is not None, group.name))

    rows = _ROWS
    for extra, bounds in enumerate((group.lengths, group.offsets)):
        if bounds and isinstance(count := bounds.sizes[0].formula, int):
            rows = _agreed(b, group.name, (count - extra) // len(names), _ROWS)

    if len(names) >= MAX_TERMS:
        raise Refused(
            f"{quoted(group.name)} has {len(names)} keys, and the limit is {MAX_TERMS - 1}",
            "Pass them as several KeyedJaggedTensors.",
        )

    def joined(part: str) -> Node:
        parts = [b.input(name, part) for name in names]
        return b.concat([b.reshape(each, [rows]) for each in parts] if part == "lengths" else parts, 0)

    nodes = {group.values: joined("ids")}
    if group.weights:
        nodes[group.weights] = joined("weights")
    for value, node in nodes.items():
        expect(len(value.sizes) == 1, "a KeyedJaggedTensor's values are not flat")
        _bind(b, value.sizes[0], node.shape[0])
    if group.lengths:
        nodes[group.lengths] = joined("lengths")
    if group.offsets:
        nodes[group.offsets] = offsets_of(b, joined("lengths"), True)
    return nodes


def _require_ranges(b: Context) -> None:
    """A bound on the batch or on a length stands for a branch or a slice that export settled."""
    for name, size in b.symbols.items():
        if not (bounds := b.program.ranges.get(name)):
            continue
        low, high = bounds["min_val"], bounds["max_val"]
        low, high = low if type(low) is int else 0, high if type(high) is int else _UNBOUNDED
        if symbols_in(size) == {BATCH}:
            # Offsets and a KeyedJaggedTensor's lengths count the rows in their own ways.
            extra = substitute(size, {BATCH: 0})
            each = exact_quotient(size - extra, _ROWS)
            if isinstance(each, int) and isinstance(extra, int) and each > 0:
                size, low = _ROWS, -((extra - low) // each)
                high = (high - extra) // each if high < _UNBOUNDED else high
        elif not all(part.startswith("length") for part in symbols_in(size)):
            continue
        if low > _CLAIMED_MINIMUM:
            b.require(size - low, f"{size} to be at least {low}, as it was exported")
        if high < _UNBOUNDED:
            b.require(high - size, f"{size} to be at most {high}, as it was exported")
