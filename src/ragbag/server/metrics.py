"""Prometheus metrics, summed over the workers when they are scraped."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ragbag.core.description import Description
from ragbag.server import counters
from ragbag.server.ports import cannot_listen
from ragbag.server.settings import address_of


class Workers(Protocol):
    @property
    def all_counts(self) -> Sequence[Any]: ...

    @property
    def pids(self) -> Sequence[int]: ...

    @property
    def restarts(self) -> int: ...


class Metrics(Collector):
    def __init__(self, name: str, workers: Workers) -> None:
        self._name = name
        self._workers = workers
        self.model: Description | None = None
        self.ready = False
        self.reloads = Counter({"ok": 0, "failed": 0})

    @contextlib.contextmanager
    def served(self, host: str, port: int) -> Iterator[str]:
        """Answers scrapes over HTTP, and yields the address."""
        registry = CollectorRegistry()
        registry.register(self)
        try:
            server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise cannot_listen(host, port, error, "--metrics-port") from None
        with server:
            try:
                yield address_of(host, server.server_port)
            finally:
                server.shutdown()

    def collect(self) -> Iterator[Metric]:
        total = [
            sum(slot) for slot in zip(*(counts.tolist() for counts in self._workers.all_counts), strict=True)
        ]
        requests = CounterMetricFamily(
            "ragbag_requests", "Requests, by how they ended.", labels=["method", "status"]
        )
        for method, slots in counters.REQUESTS.items():
            for status, slot in slots.items():
                requests.add_metric([method, status], total[slot])
        yield requests
        latencies = {(method,): histogram for method, histogram in counters.LATENCY.items()}
        yield _histograms(
            "ragbag_request_seconds", "From accepted to answered.", total, latencies, ["method"]
        )
        yield _histograms(
            "ragbag_queue_seconds", "From accepted to started.", total, {(): counters.QUEUE_TIME}
        )
        yield _histograms(
            "ragbag_batch_size", "Requests that ran together.", total, {(): counters.BATCH_SIZE}
        )
        yield CounterMetricFamily(
            "ragbag_skipped_ids", "Ids out of range, skipped.", total[counters.SKIPPED_IDS]
        )
        yield GaugeMetricFamily("ragbag_queued_requests", "Accepted and unanswered.", total[counters.QUEUED])
        yield from self._state()

    def _state(self) -> Iterator[Metric]:
        pids = self._workers.pids
        yield GaugeMetricFamily("ragbag_ready", "1 while requests are accepted.", self.ready)
        yield GaugeMetricFamily("ragbag_workers", "Workers that are running.", len(pids))
        yield CounterMetricFamily("ragbag_worker_restarts", "Workers that died.", self._workers.restarts)
        memory = sum(map(proportional_memory, {os.getpid(), *pids}))
        yield GaugeMetricFamily(
            "ragbag_memory_bytes", "All processes, with shared pages counted once.", memory
        )
        reloads = CounterMetricFamily("ragbag_reloads", "Attempts to reload the model.", labels=["outcome"])
        for outcome, count in self.reloads.items():
            reloads.add_metric([outcome], count)
        yield reloads
        if model := self.model:
            labels = {
                "model": self._name,
                "revision": model.revision,
                "isa": model.isa,
                "reduce_range": str(model.reduce_range).lower(),
            }
            info = GaugeMetricFamily("ragbag_model_info", "The model that is served.", labels=list(labels))
            info.add_metric(list(labels.values()), 1)
            yield info


def _histograms(
    name: str,
    meaning: str,
    total: list[float],
    series: dict[Any, counters.Histogram],
    labels: Sequence[str] = (),
) -> Metric:
    family = HistogramMetricFamily(name, meaning, labels=labels)
    for values, histogram in series.items():
        bounds = [*map(str, histogram.bounds), "+Inf"]
        below = accumulate(total[histogram.first : histogram.sum])
        family.add_metric(values, list(zip(bounds, below, strict=True)), total[histogram.sum])
    return family


def proportional_memory(pid: int) -> int:
    """Resident bytes, with each shared page divided among its users. Zero where the system does not say."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith("Pss:"):
                return 1024 * int(line.split()[1])
    return 0
