"""Estimates of an operator's flops, bytes and time. They steer threads and batches, never results."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from ragbag.core.arrays import as_int
from ragbag.core.description import DTYPES, GATES, RnnInfo, TableInfo
from ragbag.core.errors import InvalidRequest, one_of, quoted
from ragbag.kernels.rates import Rates, machine_rates, rnn_rates, scan_rates
from ragbag.kernels.table import row_bytes

__all__ = ["Cost", "CostModel", "estimate_cost", "machine_rates", "parse_cost_overrides", "threads_for"]

OPERATORS = ("ragged_gather", "ragged_gather_reduce", "lstm", "gru", "top_k")
QUANTITIES = ("flops", "bytes_accessed")
AUTOMATIC = -1

_CACHE_LINE = 64
_ID_BYTES = 8
# Less work than this does not repay waking a thread.
_SECONDS_PER_THREAD = 25e-6
# Loop and branch work, in the flops that take as long.
_ID_OVERHEAD_FLOPS = 40
_BAG_OVERHEAD_FLOPS = 60
# The sigmoids, the tanhs and the update of one hidden unit.
_GATE_FLOPS = {"lstm": 100, "gru": 60}
# Putting a row into top_k's heap, beside its exact score.
_CONTENDER_FLOPS = 2400
# Only the recurrent weights are read again at each step, and in order, which is faster than at random.
_REREAD = 0.3
# Loading, changing and storing one value of a graph, and the values that take as long as starting a step.
_POINTWISE_FLOPS = 2
_STEP_VALUES = 500


@dataclass(frozen=True)
class Cost:
    flops: int
    bytes_accessed: int
    seconds: float  # on one thread of this machine


class Work(NamedTuple):
    """Flops and bytes, with the time that each would take alone."""

    flops: float
    bytes_accessed: float
    compute_seconds: float
    memory_seconds: float


def threads_for(seconds: float, limit: int) -> int:
    return max(1, int(min(limit, seconds / _SECONDS_PER_THREAD)))


class CostModel:
    """`overrides` is `{operator: {"flops" | "bytes_accessed": value}}`, for each call; -1 is automatic."""

    def __init__(self, overrides: Mapping[str, Mapping[str, float]] | None = None) -> None:
        self._overrides = _checked_overrides({} if overrides is None else overrides)
        self.rates: Rates = machine_rates()

    def seconds(self, operator: str, compute_seconds: float, memory_seconds: float) -> float:
        if fixed := self._overrides.get(operator):
            if "flops" in fixed:
                compute_seconds = fixed["flops"] / self.rates.flops_per_second
            if "bytes_accessed" in fixed:
                memory_seconds = fixed["bytes_accessed"] / self.rates.memory_bytes_per_second
        # Between the two extremes: arithmetic hides wholly behind memory traffic, or not at all.
        return self.rates.call_seconds + math.hypot(compute_seconds, memory_seconds)

    def cost(self, operator: str, work: Work) -> Cost:
        fixed = self._overrides.get(operator, {})
        return Cost(
            round(fixed.get("flops", work.flops)),
            round(fixed.get("bytes_accessed", work.bytes_accessed)),
            self.seconds(operator, work.compute_seconds, work.memory_seconds),
        )

    def per_id(self, table: TableInfo, *, reduce: bool, weighted: bool, tables: int = 1) -> Work:
        """Reading one random row of one of `tables` tables that share the cache."""
        stride = row_bytes(table.dtype, table.dim)
        flops = table.dim * (_decode_flops(table.dtype) + reduce + weighted)
        inputs = _ID_BYTES + 4 * weighted
        # A row that starts anywhere in a cache line brings in the rest of its first and last lines.
        touched = stride + _CACHE_LINE - math.gcd(stride, _CACHE_LINE)
        # Decoding is paced by its instructions, which are the same with a weight as without.
        paced = table.dim * {"fp32": 1.5, "fp16": 2, "int8": 3, "int4": 4}[table.dtype] + _ID_OVERHEAD_FLOPS
        memory = (
            touched * self._seconds_per_byte(table.nbytes * tables)
            + inputs / self.rates.cache_bytes_per_second
        )
        return Work(flops, stride + inputs, paced / self.rates.flops_per_second, memory)

    def per_bag(self, table: TableInfo, *, reduce: bool) -> Work:
        """Writing one row of the result."""
        written = 4 * table.dim + _ID_BYTES * reduce
        rates = self.rates
        return Work(
            0, written, _BAG_OVERHEAD_FLOPS / rates.flops_per_second, written / rates.cache_bytes_per_second
        )

    def bags(self, table: TableInfo, *, ids: int, bags: int | None, weighted: bool, tables: int = 1) -> Cost:
        """A ragged gather-reduce, or with `bags=None`, a ragged gather."""
        reduce = bags is not None
        per_id = self.per_id(table, reduce=reduce, weighted=weighted, tables=tables)
        per_bag = self.per_bag(table, reduce=reduce)
        rows = ids if bags is None else bags
        total = Work(*(ids * a + rows * b for a, b in zip(per_id, per_bag, strict=True)))
        return self.cost("ragged_gather_reduce" if reduce else "ragged_gather", total)

    def rnn(self, rnn: RnnInfo, *, steps: int, batch: int) -> Cost:
        """`steps` counts the steps of all `batch` sequences."""
        cells = rnn.num_layers * rnn.directions
        width = rnn.output_size
        inputs = rnn.directions * (rnn.input_size + (rnn.num_layers - 1) * rnn.directions * width)
        weights = rnn.hidden_size * (GATES[rnn.cell] * (inputs + cells * width) + cells * rnn.proj_size)
        weight_bytes = weights * (1 if rnn.dtype == "int8" else 4)
        state_bytes = 4 * cells * batch * sum(rnn.state_sizes.values())
        accessed = weight_bytes + 4 * steps * (inputs + cells * width) + state_bytes
        units = cells * rnn.hidden_size
        per_weight, per_unit = rnn_rates(rnn.cell, rnn.dtype)
        compute = steps * (weights * per_weight + units * per_unit)
        # A few sequences share each reading of the weights, and a lone one has no partner.
        memory = (
            self._stream_seconds(accessed)
            + weight_bytes * steps / max(batch, 1) * _REREAD / self.rates.cache_bytes_per_second
        )
        flops = steps * (2 * weights + _GATE_FLOPS[rnn.cell] * units)
        return self.cost(rnn.cell, Work(flops, accessed, compute, memory))

    def scan(self, table: TableInfo, *, queries: int, k: int, allowed: int | None = None) -> Cost:
        """Scoring every row, or `allowed` of them, against each query, and keeping the best `k`."""
        rows, read = table.rows, table.nbytes
        if allowed is not None:
            # Scattered rows bring in the rest of their cache lines.
            stride = row_bytes(table.dtype, table.dim)
            rows, read = allowed, min(allowed * (stride + _CACHE_LINE), read) + rows // 8
        values = rows * table.dim
        accessed = read + 4 * queries * table.dim
        per_value, per_query = scan_rates(table.dtype)
        flops = values * (2 * queries + _decode_flops(table.dtype))
        # In random order, about this many rows are among the best so far when they are met.
        kept = min(k, rows)
        contenders = queries * kept * (1 + math.log(rows / kept)) if kept else 0
        ranking = contenders * (_CONTENDER_FLOPS + 10 * table.dim) / self.rates.flops_per_second
        compute = values * (per_value + queries * per_query) + ranking
        memory = accessed * self._seconds_per_byte(table.nbytes)
        return self.cost("top_k", Work(flops, accessed, compute, memory))

    def products(self, count: int, is_int8: bool) -> float:
        """Seconds for the multiply-adds of dense layers."""
        return count * rnn_rates("lstm", "int8" if is_int8 else "fp32")[0]

    def pointwise(self, values: int) -> float:
        return values * _POINTWISE_FLOPS / self.rates.flops_per_second

    def graph_call(self, steps: int, weight_bytes: int) -> float:
        """What a graph costs whatever its rows: Python, starting each step, and reading the weights."""
        return (
            self.rates.call_seconds
            + self.pointwise(steps * _STEP_VALUES)
            + self._stream_seconds(weight_bytes) * _REREAD
        )

    def _stream_seconds(self, nbytes: int) -> float:
        return nbytes * self._seconds_per_byte(nbytes)

    def _seconds_per_byte(self, footprint: int) -> float:
        # Other cores, and the ids and results, take about half of the cache.
        hits = min(1.0, self.rates.cache_bytes / 2 / max(footprint, 1))
        return hits / self.rates.cache_bytes_per_second + (1 - hits) / self.rates.memory_bytes_per_second


def estimate_cost(
    operator: str, *, flops: float = AUTOMATIC, bytes_accessed: float = AUTOMATIC, **shape: Any
) -> Cost:
    """Flops, bytes accessed, and seconds on one thread of this machine, for one call.

    ragged_gather         rows, dim, ids; optionally weighted, tables
    ragged_gather_reduce  rows, dim, ids, bags; optionally weighted, tables
    lstm, gru             input_size, hidden_size, steps; optionally batch, num_layers, bidirectional,
                          and an LSTM's proj_size
    top_k                 rows, dim, queries; optionally k

    All take `dtype`, which is "int8" unless given. `ids`, `bags` and `steps` are totals for the call.
    `flops` and `bytes_accessed` replace the computed values, and -1 leaves them automatic.
    """
    model = CostModel({operator: {"flops": flops, "bytes_accessed": bytes_accessed}})
    dtype = one_of("dtype", shape.pop("dtype", "int8"), ("fp32", "int8") if operator in GATES else DTYPES)

    def size(name: str, default: int | None = None) -> int:
        if name not in shape and default is None:
            raise InvalidRequest(f"the cost of {operator} needs {name}=.")
        value = as_int(shape.pop(name, default), name)
        if not 0 <= value < 2**63:
            raise InvalidRequest(f"{name} must be from 0 to 2**63 - 1.")
        return value

    if operator in GATES:
        sizes = size("input_size"), size("hidden_size"), size("num_layers", 1)
        proj_size = size("proj_size", 0) if operator == "lstm" else 0
        rnn = RnnInfo(*sizes, bool(shape.pop("bidirectional", False)), proj_size, True, dtype, 0, operator)
        cost = model.rnn(rnn, steps=size("steps"), batch=size("batch", 1))
    else:
        rows, dim = size("rows"), size("dim")
        table = TableInfo(rows, dim, dtype, rows * row_bytes(dtype, dim))
        if operator == "top_k":
            cost = model.scan(table, queries=size("queries"), k=size("k", 10))
        else:
            bags = size("bags") if operator == "ragged_gather_reduce" else None
            weighted = bool(shape.pop("weighted", False))
            cost = model.bags(table, ids=size("ids"), bags=bags, weighted=weighted, tables=size("tables", 1))
    if shape:
        raise InvalidRequest(f"the cost of {operator} does not depend on {quoted(min(shape))}.")
    return cost


def parse_cost_overrides(settings: Iterable[str]) -> dict[str, dict[str, float]]:
    """Reads settings such as `lstm.flops=1e6`."""
    overrides: dict[str, dict[str, float]] = {}
    for setting in settings:
        name, _, value = setting.partition("=")
        operator, _, quantity = name.strip().partition(".")
        try:
            overrides.setdefault(operator, {})[quantity] = float(value)
        except ValueError:
            raise InvalidRequest(
                f"the cost override {quoted(setting)} must look like lstm.flops=1e6."
            ) from None
    _checked_overrides(overrides)
    return overrides


def _checked_overrides(overrides: Mapping[str, Mapping[str, float]]) -> dict[str, dict[str, float]]:
    """The overrides that are not automatic."""
    if not isinstance(overrides, Mapping) or not all(isinstance(v, Mapping) for v in overrides.values()):
        raise InvalidRequest('costs must look like {"lstm": {"flops": 1e6, "bytes_accessed": -1}}.')
    for operator, values in overrides.items():
        one_of("the operator of a cost", operator, OPERATORS)
        for quantity, value in values.items():
            one_of(f"the overridden cost of {operator}", quantity, QUANTITIES)
            if not isinstance(value, Real) or not (value == AUTOMATIC or 0 <= value < 1e300):
                raise InvalidRequest(
                    f"{operator}.{quantity} is {quoted(value)}, but must be 0 or more, or -1 for automatic."
                )
    return {
        op: {k: float(v) for k, v in values.items() if v != AUTOMATIC} for op, values in overrides.items()
    }


def _decode_flops(dtype: str) -> int:
    return 2 if dtype in ("int8", "int4") else 0
