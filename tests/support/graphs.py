"""The IR's meaning in plain numpy, and seeded random graphs to hold the executor to it."""

import contextlib
from collections import defaultdict

import numpy as np

from ragbag import Ragged
from ragbag.core.description import BATCH, TensorInfo
from ragbag.core.requests import score_request
from ragbag.graph.builder import Builder
from ragbag.graph.errors import InvalidGraph
from ragbag.graph.executor import Executor
from ragbag.graph.ir import BOOL, FLOAT, INT, ids_symbol, in_order
from ragbag.graph.sizes import evaluate, product, symbol
from ragbag.quant.tables import quantize_table

ROWS, DIM = 11, 5
TABLE = np.random.default_rng(0).integers(-3, 4, (ROWS, DIM)).astype(np.float32)

_FUNCTIONS = {
    **{name: getattr(np, name) for name in ("abs", "add", "maximum", "minimum", "where")},
    **{"neg": np.negative, "sub": np.subtract, "mul": np.multiply, "relu": lambda x: np.maximum(x, 0)},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **dict.fromkeys((FLOAT, INT, BOOL), np.asarray),
}


def executor(graph, *, reduce_range=True, tables=None):
    packed = {
        name: quantize_table(rows, "fp32", name=name) for name, rows in (tables or {"t": TABLE}).items()
    }
    return Executor(graph, packed, reduce_range=reduce_range)


def run(graph, inputs, shared=None, threads=1, **options):
    return executor(graph, **options).execute(score_request(inputs, shared), threads)


def one_node(make, **arrays):
    """Runs make(builder, *inputs) on arrays whose first axis is the batch."""
    builder = Builder({name: TensorInfo(a.dtype.name, (BATCH, *a.shape[1:])) for name, a in arrays.items()})
    return run(builder.finish({"out": make(builder, *map(builder.input, arrays))}), arrays)["out"]


def interpret(nodes, infos, inputs, values=None):
    values, sizes = {} if values is None else values, {}
    for name, info in infos.items():
        value = inputs[name]
        sizes |= dict(zip(info.shape, (len(value),) if info.ragged else value.shape, strict=True))
        sizes[ids_symbol(name)] = len(value.values) if info.ragged else 0
    for node in in_order(nodes, values):
        shape = tuple(evaluate(size, sizes) for size in node.shape)
        result = _apply(node, [values[x] for x in node.inputs], inputs, shape, sizes)
        values[node] = np.asarray(result).astype(node.dtype)
        assert values[node].shape == shape
    return values


def _apply(node, operands, inputs, shape, sizes):
    attrs, axis, x = node.attrs, node.attrs.get("axis"), operands[0] if operands else None
    match node.op:
        case "constant":
            return node.value
        case "input":
            value = inputs[attrs["name"]]
            return getattr(value, attrs["part"].replace("ids", "values")) if attrs["part"] else value
        case "size":
            return evaluate(attrs["value"], sizes)
        case "iota":
            return np.arange(shape[0])
        case "reshape":
            return x.reshape(shape)
        case "permute":
            return x.transpose(attrs["axes"])
        case "expand":
            return np.broadcast_to(x, shape)
        case "slice":
            return x.take(evaluate(attrs["start"], sizes) + attrs["step"] * np.arange(shape[axis]), axis)
        case "concat":
            return np.concatenate(operands, axis)
        case "elementwise":
            return _FUNCTIONS[node.function](*operands)
        case "reduce":
            return getattr(np, node.function)(x, axis=axis, keepdims=True)
        case "scan":
            return np.cumsum(x, axis)
        case "argsort":
            return np.argsort(-x if attrs["descending"] else x, axis, kind="stable")
        case "matmul":
            return x @ operands[1]
        case "gather":
            return np.take_along_axis(x, operands[1], axis)
        case "scatter":
            out, where = x.copy(), list(np.indices(np.broadcast(*operands[1:]).shape, sparse=True))
            where[axis] = operands[1]
            np.add.at(out, tuple(where), operands[2])
            return out
        case "lookup":
            return TABLE[x]
        case "bag":
            return (TABLE[x] * (x != attrs["padding_id"])[..., None]).sum(-2)
        case "ragged_bag":
            return [TABLE[bag].sum(0) for bag in np.split(x, np.cumsum(operands[1])[:-1])]


INPUTS = {
    "dense": TensorInfo(FLOAT, (BATCH, 6)),
    "steps": TensorInfo(FLOAT, (BATCH, "length", 4)),
    "item": TensorInfo(INT, (BATCH,)),
    "history": TensorInfo(INT, (BATCH, "length")),
    "mask": TensorInfo(BOOL, (BATCH, "length")),
    "tags": TensorInfo(INT, (BATCH,), ragged=True),
}


def random_inputs(rng, batch, length):
    lengths = rng.integers(0, 4, batch)
    return {
        "dense": rng.integers(-3, 4, (batch, 6)).astype(np.float32),
        "steps": rng.integers(-3, 4, (batch, length, 4)).astype(np.float32),
        "item": rng.integers(0, ROWS, batch).astype(np.int32),
        "history": rng.integers(0, ROWS, (batch, length)),
        "mask": rng.random((batch, length)) < 0.5,
        "tags": Ragged(rng.integers(0, ROWS, lengths.sum()), lengths=lengths),
    }


class _UnconditionalBuilder(Builder):
    """Refuses a node that some request of the tests could not run."""

    def require(self, margin, text):
        for batch, length in ((3, 3), (3, 5), (7, 3)):
            if evaluate(margin, defaultdict(int, {BATCH: batch, "length": length})) < 0:
                raise InvalidGraph(text)
        super().require(margin, text)


def random_graph(seed, *, spares_batch):
    """Its values are small whole numbers, so any order of arithmetic gives exactly one answer."""
    rng, builder = np.random.default_rng(seed), _UnconditionalBuilder(INPUTS)
    pool = [builder.input(name) for name, info in INPUTS.items() if not info.ragged]
    bag = {"table": "t", "dim": DIM, "pooling": "sum", "padding_id": None}
    pool += [builder.make("ragged_bag", *(builder.input("tags", part) for part in ("ids", "lengths")), **bag)]
    pool += [builder.input("tags", "lengths")]
    trial, values = random_inputs(rng, 4, 5), {}
    for _ in range(45):
        with contextlib.suppress(InvalidGraph, IndexError):
            node = _random_node(rng, builder, pool, spares_batch)
            value = interpret([node], INPUTS, trial, values)[node]
            if 0 < value.size < 3000 and np.abs(value.astype(float)).max() < 300:
                pool.append(node)
    outputs = pool[-2:] + [pool[i] for i in rng.integers(len(pool), size=3)]
    if spares_batch:
        outputs = [node for node in outputs if node.shape[:1] == (symbol(BATCH),)] or pool[:1]
    return builder.finish({f"out{i}": node for i, node in enumerate(outputs)})


def _random_node(rng, builder, pool, spares_batch):
    def choose(options):
        return options[rng.integers(len(options))] if len(options) else [][0]

    def constant(*shape):
        return builder.constant(rng.integers(-2, 3, shape).astype(np.float32), f"w{rng.integers(10**6)}")

    def ids(node, count):
        return builder.apply("minimum", builder.apply("abs", builder.cast(node, INT)), count - 1)

    x = choose(pool[-4:] if rng.random() < 0.6 else pool)
    axis = choose(range(spares_batch, x.rank))
    number, floats = x if x.dtype != BOOL else builder.cast(x, INT), builder.cast(x, FLOAT)

    def like(*free):
        """Another node that broadcasts with x, but for the free axes."""
        fits = [
            y
            for y in pool
            if y.rank == x.rank
            and all(
                a == b or 1 in (a, b) or i in free
                for i, (a, b) in enumerate(zip(x.shape, y.shape, strict=True))
            )
        ]
        return builder.cast(choose(fits), x.dtype)

    match choose(range(20)):
        case 0:
            return builder.reshape(
                x, (*x.shape[:axis], product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])
            )
        case 1:
            return builder.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))
        case 2:
            return builder.permute(
                x, [*range(spares_batch), *map(int, rng.permutation(range(spares_batch, x.rank)))]
            )
        case 3:
            sizes = [choose([2, 3, symbol("length")]) if size == 1 else size for size in x.shape[1:]]
            return builder.expand(x, [x.shape[0], *sizes])
        case 4:
            size = x.shape[axis]
            return builder.slice(
                x, axis, *choose([(size - 1, size, -1), (size - 1, 1, 1), (0, 2, 2), (1, size - 1, 1)])
            )
        case 5 | 6:
            parts = [x, *(like(axis) for _ in range(choose([1, 2, 3])))]
            return builder.concat(
                [builder.expand(p, (*x.shape[:axis], p.shape[axis], *x.shape[axis + 1 :])) for p in parts],
                axis,
            )
        case 7 | 8:
            names = (
                ("and", "or", "xor")
                if x.dtype == BOOL
                else ("add", "add", "sub", "mul", "maximum", "minimum")
            )
            return builder.apply(choose(names), x, like())
        case 9:
            return builder.apply(
                "where", builder.apply(choose(["eq", "ne", "lt", "le"]), x, like()), like(), x
            )
        case 10:
            return builder.apply(choose(["relu", "neg", "abs"]), floats)
        case 11:
            return builder.reduce(
                choose(["sum", "sum", "sum", "max", "min", "argmax", "argmin"]), number, axis
            )
        case 12:
            if rng.random() < 0.5:
                return builder.make("scan", number, function="sum", axis=axis)
            return builder.make("argsort", number, axis=axis, descending=bool(rng.integers(2)))
        case 13 | 14 if isinstance(x.shape[-1], int) and x.rank > 1:
            width = choose([1, 3, 9, 37])
            y = builder.make("matmul", floats, builder.with_rank(constant(x.shape[-1], width), x.rank))
            for function in rng.choice(["add", "mul", "relu"], rng.integers(3)):
                y = builder.apply(str(function), y, *[constant(width)] * (function != "relu"))
            return y
        case 15 if x.rank > 1 + spares_batch:
            other = builder.cast(like(x.rank - 2), FLOAT)
            return builder.make("matmul", floats, builder.swap_axes(other, x.rank - 2, x.rank - 1))
        case 16:
            index = ids(like(axis), x.shape[axis])
            if rng.random() < 0.6:
                return builder.make("gather", x, index, axis=axis, wrap=False)
            source = builder.expand(
                builder.slice(number, axis, 0, 1), (*x.shape[:axis], index.shape[axis], *x.shape[axis + 1 :])
            )
            return builder.make("scatter", number, index, source, axis=axis, wrap=False, add=True)
        case 17:
            return builder.make("lookup", ids(x, ROWS), table="t", dim=DIM)
        case 18 if x.rank > spares_batch:
            return builder.make("bag", ids(x, ROWS), table="t", dim=DIM, pooling="sum", padding_id=2)
    counts = builder.make("iota", length=x.shape[axis])
    return builder.apply(
        "add",
        number,
        builder.cast(builder.reshape(counts, (x.shape[axis], *[1] * (x.rank - axis - 1))), number.dtype),
    )
