"""Prometheus metrics, summed over the workers when they are scraped."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from pathlib import Path
from typing import Any, Protocol, TypeVar

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ragbag.core.description import PLACEMENTS, Description
from ragbag.server import counters
from ragbag.server.settings import Settings

_Family = TypeVar("_Family", CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily)

_HISTOGRAMS: list[tuple[str, str, list[str], dict[Any, counters.Histogram]]] = [
    (
        "request_seconds",
        "From accepted to answered.",
        ["method"],
        {(method,): histogram for method, histogram in counters.LATENCY.items()},
    ),
    ("queue_seconds", "From accepted to started.", [], {(): counters.QUEUE_TIME}),
    ("batch_size", "Requests that ran together.", [], {(): counters.BATCH_SIZE}),
]
_SINGLE_SLOTS: list[tuple[Any, str, str, int]] = [
    (CounterMetricFamily, "skipped_ids", "Ids out of range, skipped.", counters.SKIPPED_IDS),
    (
        CounterMetricFamily,
        "unknown_keys",
        "Keys that no table had, in answered requests.",
        counters.UNKNOWN_KEYS,
    ),
    (GaugeMetricFamily, "queued_requests", "Accepted and unanswered.", counters.QUEUED),
]


class Workers(Protocol):
    @property
    def all_counts(self) -> Sequence[Any]: ...

    @property
    def pids(self) -> Sequence[int]: ...

    @property
    def restarts(self) -> int: ...


class ModelState:
    def __init__(self) -> None:
        # None until the first load has ended.
        self.description: Description | None = None
        self.reloads = dict.fromkeys(("ok", "breaking", "failed", "refused"), 0)


class Metrics(Collector):
    def __init__(self, settings: Settings, workers: Workers) -> None:
        self._is_labelled = bool(settings.names)
        self._workers = workers
        self.models = {name: ModelState() for name in settings.model_names}
        self.ready = False

    def collect(self) -> Iterator[Metric]:
        each_worker = (counts.tolist() for counts in self._workers.all_counts)
        totals = counters.blocks_of([sum(slot) for slot in zip(*each_worker, strict=True)])
        blocks = dict(zip(counters.block_labels(list(self.models)), totals, strict=True))
        requests = self._family(
            CounterMetricFamily, "requests", "Requests, by how they ended.", "method", "status"
        )
        for model, total in blocks.items():
            for method, slots in counters.REQUESTS.items():
                for status, slot in slots.items():
                    requests.add_metric(self._values(model, method, status), total[slot])
        yield requests
        yield from self._work({model: blocks[model] for model in self.models})
        yield from self._processes()
        yield from self._revisions()

    def _family(self, kind: type[_Family], name: str, meaning: str, *labels: str) -> _Family:
        return kind(f"ragbag_{name}", meaning, labels=self._values("model", *labels))

    def _values(self, model: str, *others: str) -> list[str]:
        """A source without a name has no label for it."""
        return [model, *others] if self._is_labelled else [*others]

    def _work(self, blocks: dict[str, list[float]]) -> Iterator[Metric]:
        for name, meaning, labels, series in _HISTOGRAMS:
            histograms = self._family(HistogramMetricFamily, name, meaning, *labels)
            for (model, total), (values, histogram) in product(blocks.items(), series.items()):
                bounds = [*map(str, histogram.bounds), "+Inf"]
                buckets = list(zip(bounds, accumulate(total[histogram.first : histogram.sum]), strict=True))
                histograms.add_metric(self._values(model, *values), buckets, total[histogram.sum])
            yield histograms
        for kind, name, meaning, slot in _SINGLE_SLOTS:
            family = self._family(kind, name, meaning)
            for model, total in blocks.items():
                family.add_metric(self._values(model), total[slot])
            yield family

    def _processes(self) -> Iterator[Metric]:
        pids = self._workers.pids
        yield GaugeMetricFamily("ragbag_ready", "1 while requests are accepted.", self.ready)
        yield GaugeMetricFamily("ragbag_workers", "Workers that are running.", len(pids))
        yield CounterMetricFamily("ragbag_worker_restarts", "Workers that died.", self._workers.restarts)
        memory = sum(map(proportional_memory, {os.getpid(), *pids}))
        yield GaugeMetricFamily(
            "ragbag_memory_bytes", "All processes, with shared pages counted once.", memory
        )

    def _revisions(self) -> Iterator[Metric]:
        reloads = self._family(CounterMetricFamily, "reloads", "Attempts to reload the model.", "outcome")
        info = GaugeMetricFamily(
            "ragbag_model_info",
            "The model that is served.",
            labels=["model", "revision", "isa", "reduce_range"],
        )
        placement = self._family(GaugeMetricFamily, "tables_placement", "1 where the tables are.", "place")
        for name, state in self.models.items():
            for outcome, count in state.reloads.items():
                reloads.add_metric(self._values(name, outcome), count)
            if model := state.description:
                info.add_metric([name, model.revision, model.isa, str(model.reduce_range).lower()], 1)
                for place in PLACEMENTS:
                    placement.add_metric(self._values(name, place), place == model.placement)
        yield from (family for family in (reloads, info, placement) if family.samples)


def proportional_memory(pid: int) -> int:
    """Resident bytes, with each shared page divided among its users. Zero where the system does not say."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith("Pss:"):
                return 1024 * int(line.split()[1])
    return 0
