"""Rounds of load and disturbances. After each, the server rests and must have let go of everything."""

import asyncio
import os
import re
import shutil
import signal
from contextlib import suppress
from itertools import groupby
from time import monotonic

import grpc
import numpy as np
from support.processes import workers_of
from support.server import ServerProcess, wait_until

import ragbag
from soak import cases, nuisances
from soak.callers import OWN_SOCKET, PATIENCE, ROUTES, Judge, Routes
from soak.memory import MB, PROBE_LINE, Meter, probe_environment

CALLERS, LASTING_CALLERS = 12, 4
# Those of `Routes` with one connection a client.
LASTING_CONNECTIONS = 7
ROUND_SECONDS = 2.0
WARM_UP_ROUNDS, FEWEST_ROUNDS = 2, 5
# A worker that dies sooner than 10 s after its start is replaced ever more slowly.
ROUNDS_A_KILL = 6
QUEUE_BYTES = 32 << 20
# Half of what the stalled readers ask for. Besides the queue, it covers the buffers of many connections.
MAX_WHILE_STALLED = 134 * MB
# gRPC itself sometimes remarks on the end of the server's start-up proof.
EXPECTED_LOG = (
    r"metrics on |serving |\S+ INFO |"
    r".* (reload failed|ended with signal 9|refusing requests|unix-abstract:.* goaway)"
)


class Soak:
    def __init__(self, revisions, folder, seed, transport, workers):
        self._bundles = {revision: path for revision, (path, _) in revisions.items()}
        self._source = folder / f"{cases.NAME}.ragbag"
        self._seed, self._workers = seed, workers
        self._flags = ["--transport", transport, "--workers", workers, "--metrics-port", 0]
        # A small limit for stalled readers to reach, and no shedding when the machine is busy.
        self._flags += ["--max-queue-size", QUEUE_BYTES, "--max-wait", 0, "--max-batch-cost", 0.002]
        self._judge = Judge({revision: model for revision, (_, model) in revisions.items()}, min(revisions))

    def run(self, seconds):
        """Raises an AssertionError at the first fault."""
        shutil.copy(self._bundles[self._judge.history[0]], self._source)
        server = self._server = ServerProcess(self._source, *self._flags, env=probe_environment())
        try:
            # A worker that is killed takes its leaks with it, so one is always spared.
            self._spared_worker = min(workers_of(server), default=server.pid)
            self._meter = Meter(server, {server.pid, self._spared_worker})
            asyncio.run(self._rounds(monotonic() + seconds))
            self._check_the_end()
        except BaseException:
            print("The server's log ends:", *self._log()[-20:], sep="\n")
            raise
        finally:
            status = server.stop()
        assert status == 0, f"the server stopped with status {status}"
        strange = [line for line in self._log() if not re.match(EXPECTED_LOG, line)]
        assert not strange, "the server logged:\n" + "\n".join(strange[:40])

    def report(self):
        for subject, counts in groupby(sorted(self._judge.tally.items()), lambda item: item[0][0]):
            yield f"{subject}: " + ", ".join(f"{count} {outcome}" for (_, outcome), count in counts)
        yield from self._meter.report()

    async def _rounds(self, end):
        """gRPC's buffers for a connection would hide a leak, so only a few connections outlast a round."""
        number = 0
        async with Routes(self._server.address, self._judge, connections=1) as lasting:
            while number < FEWEST_ROUNDS or monotonic() < end:
                await self._round(number, lasting)
                await asyncio.to_thread(self._rest, number)
                number += 1

    async def _round(self, number, lasting):
        seeds, is_over = np.random.default_rng([self._seed, number]), False

        async def repeat(call, rng, pause=0.0):
            while not is_over:
                await call(rng)
                await asyncio.sleep(pause)

        async def at_some_time(disturb, rng):
            await asyncio.sleep(rng.uniform(0.1, 0.6))
            await disturb(rng)

        calls = [lambda rng: routes.call(rng, cases.any_case(rng))] * CALLERS
        calls += [lambda rng: lasting.call(rng, cases.any_case(rng))] * LASTING_CALLERS
        calls.append(lambda rng: nuisances.send_damaged(rng, channel, self._judge))
        disturbances = [self._reload]
        if number % 2:
            disturbances.append(self._stall)
        elif number % ROUNDS_A_KILL == 0 and self._workers > 1:
            disturbances.append(self._kill)
        async with (
            Routes(self._server.address, self._judge, connections=3) as routes,
            grpc.aio.insecure_channel(self._server.address, OWN_SOCKET) as channel,
            asyncio.TaskGroup() as tasks,
        ):
            for call in calls:
                tasks.create_task(repeat(call, *seeds.spawn(1)))
            tasks.create_task(
                repeat(lambda rng: routes.call(rng, cases.large_request(rng)), *seeds.spawn(1), 0.2)
            )
            events = [tasks.create_task(at_some_time(each, *seeds.spawn(1))) for each in disturbances]
            await asyncio.sleep(ROUND_SECONDS - 0.2)
            await asyncio.wait(events)
            await asyncio.sleep(0.2)  # so that the last event has calls after it
            is_over = True

    async def _reload(self, rng):
        """First a damaged file, which must change nothing, and then another revision."""
        judge = self._judge
        os.truncate(self._source, rng.integers(self._source.stat().st_size))
        line = await asyncio.to_thread(self._server.reload)
        assert line.startswith("reload failed"), line
        revision = str(rng.choice(sorted(self._bundles.keys() - {judge.history[-1]})))
        shutil.copy(self._bundles[revision], self._source)
        judge.history.append(revision)
        line = await asyncio.to_thread(self._server.reload)
        assert f"revision {revision} replaces" in line, line
        judge.settled += 1
        judge.tally["server", "reloads"] += 1

    async def _kill(self, rng):
        tally = self._judge.tally
        self._judge.excused.add("UNAVAILABLE")
        tally["server", "kills"] += 1
        os.kill(int(rng.choice(sorted(workers_of(self._server) - {self._spared_worker}))), signal.SIGKILL)
        await asyncio.to_thread(self._server.wait_for, r"worker \d+ is serving", tally["server", "kills"])

    async def _stall(self, rng):
        async def measure():
            await asyncio.sleep(0.5)
            at_rest = self._meter.last[self._spared_worker].allocated_bytes
            for pid in workers_of(self._server) or [self._server.pid]:
                held = (await asyncio.to_thread(self._meter.usage, pid)).allocated_bytes - at_rest
                assert held < MAX_WHILE_STALLED, f"a worker holds {held / MB:.0f} MB more while readers stall"

        self._judge.excused.add("RESOURCE_EXHAUSTED")
        await nuisances.stall(rng, self._server.address, self._judge, measure)

    def _rest(self, number):
        self._judge.excused.clear()
        wait_until(lambda: self._server.metric("ragbag_queued_requests") == 0, "an empty queue", PATIENCE)
        # A reply past the queue's size is allowed only while its worker counts no other byte.
        case = cases.large_reply(np.random.default_rng(self._seed), QUEUE_BYTES + MB)

        def fits(client):
            with suppress(ragbag.Overloaded):
                return case.on(client)

        with self._server.client(connections=1) as client:
            wait_until(lambda: fits(client), "the server to count no bytes at rest", PATIENCE)
        self._meter.check_handles(LASTING_CONNECTIONS)
        self._meter.check_usage(is_warm=number >= WARM_UP_ROUNDS)

    def _check_the_end(self):
        tally = self._judge.tally
        restarts = self._server.metric("ragbag_worker_restarts_total")
        assert restarts == tally["server", "kills"], "a worker died by itself"
        outcomes = [each.__name__ for each in cases.OPERATORS] + ["refused", "cancelled", "DEADLINE_EXCEEDED"]
        wanted = [(route, outcome) for route in ROUTES for outcome in outcomes]
        wanted += [("damaged", "refused"), ("stalled", "RESOURCE_EXHAUSTED")]
        missing = [each for each in wanted if not tally[each]]
        assert not missing, f"the soak never came to {missing}"

    def _log(self):
        lines = self._server.output.splitlines()
        return [line for line in lines if not re.match(PROBE_LINE.format(r"\d+"), line)]
