"""What the backends other than the native one share: validation, padding and the result's layout."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from ragbag.core.arrays import Floats
from ragbag.core.description import Feature
from ragbag.core.errors import RagbagError
from ragbag.core.ragged import Ragged, split_features
from ragbag.core.requests import LookupRequest, Request
from ragbag.core.results import LookupResult, Result
from ragbag.core.validation import resolve_features
from ragbag.runtime.operators.base import CheckedJob, OperatorContext
from ragbag.runtime.operators.lookup import blank_result, native_lookup


class OneAtATime(ABC):
    """An operator that gains nothing from batching."""

    def __init__(self, context: OperatorContext) -> None:
        self._context = context

    @abstractmethod
    def prepare(self, request: Any) -> CheckedJob: ...

    @abstractmethod
    def _answer(self, request: Any) -> Result: ...

    def execute(self, request: Request) -> Result:
        self.prepare(request)
        return self._answer(request)

    def run(self, jobs: Sequence[CheckedJob]) -> list[Result | RagbagError]:
        results: list[Result | RagbagError] = []
        for job in jobs:
            try:
                results.append(self._answer(job.request))
            except RagbagError as error:
                results.append(error)
        return results


class FallbackLookup(OneAtATime):
    def __init__(self, context: OperatorContext) -> None:
        super().__init__(context)
        self._validator = native_lookup(context)

    @abstractmethod
    def _reduce(self, table: str, bags: Ragged, *, take_max: bool) -> Floats:
        """The weighted sum, or the maximum, of each bag. Every id is a row, and an empty bag gives zeros."""

    def prepare(self, request: LookupRequest) -> CheckedJob:
        job = self._validator.prepare(request)
        return CheckedJob(request, job.cost, job.reply_bytes)

    def _answer(self, request: LookupRequest) -> LookupResult:
        features, layout = resolve_features(request, self._context.description)
        parts = list(split_features(request.bags))
        counts = [len(bags.values) for _, bags in parts]
        result = blank_result(layout, request.bags.batch_size, counts, self._context.description.revision)
        for feature, (key, bags) in zip(features, parts, strict=True):
            result[key][:] = self._pool(feature, bags, weighted=key not in request.unweighted)
        return result

    def _pool(self, feature: Feature, bags: Ragged, *, weighted: bool) -> Floats:
        ids = bags.values.astype(np.int64)
        lengths = np.ones(len(ids), np.int64) if feature.pooling == "none" else bags.lengths
        kept = (
            (ids >= 0) & (ids < self._context.parts.tables[feature.table].rows) & (ids != feature.padding_id)
        )
        counts = np.bincount(np.repeat(np.arange(len(lengths)), lengths)[kept], minlength=len(lengths))
        weights = bags.weights[kept] if weighted and bags.weights is not None else None
        pooled = self._reduce(
            feature.table,
            Ragged(ids[kept], lengths=counts, weights=weights),
            take_max=feature.pooling == "max",
        )
        if feature.pooling == "mean":
            pooled /= np.maximum(counts, 1).astype(np.float32)[:, None]
        return pooled
