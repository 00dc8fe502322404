"""The fused embedding-bag operator: any tables and any requests in one native call."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from ragbag.core.arrays import Floats
from ragbag.core.description import POOLINGS, Description
from ragbag.core.errors import InvalidRequest, RagbagError
from ragbag.core.requests import LookupRequest
from ragbag.core.results import LookupLayout, LookupResult
from ragbag.core.validation import check_lookup_values, resolve_features
from ragbag.kernels import _native
from ragbag.kernels.cost import CostModel, threads_for
from ragbag.kernels.table import PackedTable

# Counted in features, so that callers who never repeat a request's keys cannot grow the cache.
_MAX_CACHED_FEATURES = 1 << 15


class LookupCache(dict[Hashable, Any]):
    """What is kept between lookups with the same keys and options."""

    _features = 0

    def add(self, key: Hashable, entry: Any, request: LookupRequest) -> None:
        if self._features > _MAX_CACHED_FEATURES:
            self.clear()
            self._features = 0
        self._features += len(request.bags.keys) + len(request.unweighted)
        self[key] = entry


@dataclass(frozen=True, slots=True)
class _CompiledLookup:
    native: Any
    layout: LookupLayout
    operator: str


@dataclass(slots=True)
class BagJob:
    request: LookupRequest
    lookup: _CompiledLookup
    native: Any
    cost: float

    @property
    def reply_bytes(self) -> int:
        return 4 * int(self.native.out_size)


class BagOperator:
    """Python's share of a request does not grow with its features: they are resolved once and kept."""

    def __init__(
        self, tables: Mapping[str, PackedTable], model: Description, costs: CostModel, threads: int
    ) -> None:
        self._tables = tables
        self._model = model
        self._costs = costs
        self._threads = threads
        self._compiled = LookupCache()

    def prepare(self, request: LookupRequest) -> BagJob:
        job = self._job(request)
        if not job.native.ids_in_range():
            self._refuse(request)
        return job

    def run(self, jobs: Sequence[BagJob]) -> list[LookupResult | RagbagError]:
        # Each job's cost includes the Python around it, which threads cannot share.
        native_seconds = sum([job.cost for job in jobs]) - len(jobs) * self._costs.rates.call_seconds
        threads = threads_for(native_seconds, self._threads)
        results: list[LookupResult | RagbagError] = []
        for job, flat in zip(jobs, _native.run_bags([job.native for job in jobs], threads), strict=True):
            try:
                results.append(self._result(job, flat))
            except InvalidRequest as error:
                results.append(error)
        return results

    def execute(self, request: LookupRequest) -> LookupResult:
        # The kernel checks each id as it reads it, so a lone request needs no pass of its own for that.
        job = self._job(request)
        return self._result(job, _native.run_bags([job.native], threads_for(job.cost, self._threads))[0])

    def _job(self, request: LookupRequest) -> BagJob:
        bags = request.bags
        key = (
            bags.keys,
            request.pooling,
            request.skip_out_of_range,
            bags.weights is None,
            request.unweighted,
        )
        lookup = self._compiled.get(key) or self._compile(request, key)
        native = _native.BagJob(lookup.native, bags.values, bags.lengths, bags.weights)
        if not native.valid:
            self._refuse(request)
        return BagJob(request, lookup, native, self._costs.seconds(lookup.operator, *native.seconds))

    def _compile(self, request: LookupRequest, key: tuple[Any, ...]) -> _CompiledLookup:
        features, layout = resolve_features(request, self._model)
        unweighted = set(layout.keys if request.bags.weights is None else request.unweighted)
        fields = []
        for name, feature, pooled in zip(layout.keys, features, layout.pooled, strict=True):
            info, weighted = self._model.tables[feature.table], name not in unweighted
            per_id = self._costs.per_id(info, reduce=pooled, weighted=weighted, tables=len(self._tables))
            per_bag = self._costs.per_bag(info, reduce=pooled)
            padding_id = -1 if feature.padding_id is None else feature.padding_id
            table = self._tables[feature.table].native
            fields.append(
                (table, POOLINGS.index(feature.pooling), padding_id, weighted, per_id[2:], per_bag[2:])
            )
        operator = "ragged_gather_reduce" if layout.columns else "ragged_gather"
        lookup = _CompiledLookup(_native.BagPlan(fields, request.skip_out_of_range), layout, operator)
        self._compiled.add(key, lookup, request)
        return lookup

    def _result(self, job: BagJob, flat: Floats | None) -> LookupResult:
        if flat is None:
            self._refuse(job.request)
        layout = job.lookup.layout
        unpooled_rows = job.native.unpooled_rows() if layout.unpooled else ()
        return LookupResult(layout, flat, job.request.bags.batch_size, unpooled_rows, self._model.revision)

    def _refuse(self, request: LookupRequest) -> NoReturn:
        check_lookup_values(request, self._model)
        raise InvalidRequest("the request's arrays changed while it was running.")
