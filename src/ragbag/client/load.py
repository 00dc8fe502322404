"""The load generator behind `ragbag bench`.

Latency counts from when a request was due, not from when it left. A stall therefore shows in every request
that it held up, whether the server or this process stalled.
"""

import asyncio
import itertools
import selectors
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic, process_time

import numpy as np

from ragbag.client.async_client import AsyncClient
from ragbag.client.key_samples import sample_keys
from ragbag.client.workloads import Maker, Workload
from ragbag.core.errors import InvalidRequest, RagbagError
from ragbag.wire.requests import SerializedRequest

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "p99.9": 99.9, "max": 100}
# Requests are made beforehand and sent in turn: enough of them that their rows do not stay in cache.
_POOL_REQUESTS, _POOL_BYTES = 4096, 64 << 20
# Bounds this process's memory when a server stops answering.
_MAX_IN_FLIGHT = 65_536
# The most requests that start between two looks at the answers.
_BURST = 256
_BUSY_CORE = 0.9


@dataclass(frozen=True, kw_only=True)
class Load:
    """Poisson arrivals at `rate` a second, or without it, a closed loop of `concurrency` callers."""

    rate: float | None = None
    concurrency: int = 8
    duration: float = 10.0
    warmup: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.rate is not None and not 0 < self.rate <= 1e7:
            raise InvalidRequest(f"--rate is {self.rate}, but must be above 0, and at most 1e7 a second.")
        if not 0 < self.duration <= 86_400:
            raise InvalidRequest(
                f"--duration is {self.duration}, but must be above 0, and at most 86400 seconds."
            )
        if not 0 <= self.warmup <= 86_400:
            raise InvalidRequest(f"--warmup is {self.warmup}, but must be from 0 to 86400 seconds.")


@dataclass(frozen=True)
class LoadReport:
    """Covers the requests that were due after the warm-up. Latency is that of the answered ones."""

    request: str
    rate: float | None
    concurrency: int | None
    duration: float
    sent: int
    answered: int
    errors: dict[str, int]
    # Answers a second that arrived during the measurement, so a backlog that drains later does not count.
    throughput: float
    latency_ms: dict[str, float] | None
    mean_batch_size: float | None
    # How far this process was behind its schedule at the end, and the cores that it used.
    behind_seconds: float
    generator_cpu: float
    notes: list[str]


def run_load(client: AsyncClient, workload: Workload, load: Load) -> LoadReport:
    """Measures, and closes the client."""

    async def main() -> LoadReport:
        async with client:
            model, random = await client.describe(), np.random.default_rng(load.seed)
            make, what = workload.fit(
                model, await sample_keys(client, model, random) if workload.draws_ids else {}
            )
            requests = list(_pool(client, make, random))
            await client._call(requests[-1])  # a request that can never succeed is an error, not a result
            return await _Run(client, requests, load).measure(what, random)

    # select() sleeps to the microsecond. epoll rounds up to a millisecond, which would count as latency.
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selectors.SelectSelector())) as runner:
        return runner.run(main())


def _pool(client: AsyncClient, make: Maker, random: np.random.Generator) -> Iterator[SerializedRequest]:
    nbytes = 0
    for _ in range(_POOL_REQUESTS):
        yield (request := client._serialize(make(random)))
        nbytes += len(request.payload)
        if nbytes >= _POOL_BYTES:
            return


def _arrivals(rate: float, start: float, random: np.random.Generator) -> Iterator[float]:
    while True:
        times = start + np.cumsum(random.exponential(1 / rate, 1024))
        yield from times.tolist()
        start = times[-1]


class _Run:
    def __init__(self, client: AsyncClient, requests: list[SerializedRequest], load: Load) -> None:
        self._client = client
        self._requests = itertools.cycle(requests)
        self._load = load
        self._began = monotonic()
        self._start = self._began + load.warmup
        self._end = self._start + load.duration
        self._latencies = array("f")
        self._errors: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._arrived = 0
        self._batches = self._behind = 0.0

    async def measure(self, what: str, random: np.random.Generator) -> LoadReport:
        load, cpu = self._load, process_time()
        async with asyncio.TaskGroup() as tasks:
            if load.rate is None:
                for _ in range(load.concurrency):
                    tasks.create_task(self._closed_loop())
            else:
                await self._open_loop(tasks, _arrivals(load.rate, self._began, random))
            await asyncio.sleep(self._end - monotonic())
            cores = (process_time() - cpu) / (monotonic() - self._began)
        return self._report(what, cores)

    async def _closed_loop(self) -> None:
        while (now := monotonic()) < self._end:
            if not await self._send(now):
                await asyncio.sleep(0)  # a call that fails at once must not keep the loop to itself

    async def _open_loop(self, tasks: asyncio.TaskGroup, arrivals: Iterator[float]) -> None:
        in_flight: set[asyncio.Task[bool]] = set()
        for count, due in enumerate(itertools.takewhile(self._end.__gt__, arrivals)):
            if (wait := due - monotonic()) > 0 or count % _BURST == 0:
                await asyncio.sleep(wait)
            while len(in_flight) >= _MAX_IN_FLIGHT and monotonic() < self._end:
                await asyncio.sleep(0.001)
            if monotonic() >= self._end:
                self._behind = self._end - due
                return
            task = tasks.create_task(self._send(due))
            in_flight.add(task)
            task.add_done_callback(in_flight.remove)

    async def _send(self, due: float) -> bool:
        try:
            reply = await self._client._call(next(self._requests))
        except RagbagError as error:
            if due >= self._start:
                self._errors[error.reason] += 1
                self._examples.setdefault(error.reason, str(error))
            return False
        now = monotonic()
        self._arrived += self._start <= now < self._end
        if due >= self._start:
            self._latencies.append(now - due)
            self._batches += 1 / max(reply.batched_requests, 1)
        return True

    def _report(self, what: str, cores: float) -> LoadReport:
        load, answered = self._load, len(self._latencies)
        latency = None
        if answered:
            ms = 1000 * np.array(self._latencies, np.float64)
            ranked = np.percentile(ms, list(_PERCENTILES.values()), method="inverted_cdf")
            latency = {"mean": float(ms.mean()), **dict(zip(_PERCENTILES, ranked.tolist(), strict=True))}
        notes = [f"{reason}: {message}" for reason, message in self._examples.items()]
        if cores > _BUSY_CORE or self._behind > 0.05 * load.duration:
            notes.append(
                f"the generator used {cores:.0%} of a core and ended {self._behind:.2f} s behind, so these "
                "figures may show its limit and not the server's. Run several, each with its own --seed."
            )
        return LoadReport(
            request=what,
            rate=load.rate,
            concurrency=load.concurrency if load.rate is None else None,
            duration=load.duration,
            sent=answered + self._errors.total(),
            answered=answered,
            errors=dict(self._errors.most_common()),
            throughput=self._arrived / load.duration,
            latency_ms=latency,
            mean_batch_size=answered / self._batches if answered else None,
            behind_seconds=self._behind,
            generator_cpu=cores,
            notes=notes,
        )
