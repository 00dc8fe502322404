"""An engine whose kernel a test can hold, so that what queues behind it is known exactly.

Run as a program, this is `ragbag serve` with a kernel that is held while the file named in $HOLD exists.
"""

import atexit
import os
import threading
from pathlib import Path
from types import SimpleNamespace

from support.server import PATIENCE, wait_until


class HeldEngine:
    """`executions` lists the requests of each run. `cost_of(request)` replaces the estimates."""

    def __init__(self, model, cost_of=lambda request: 1e-6):
        self._engine = model._engine
        self._cost_of = cost_of
        self._may_run = threading.Event()
        self.description = model.describe()
        self.executions = []

    @property
    def sizes(self):
        return [len(requests) for requests in self.executions]

    def release(self):
        self._may_run.set()
        return self

    def wait_until_held(self):
        wait_until(lambda: self.executions, "a request to reach the kernel")

    def prepare(self, request):
        job = self._engine.prepare(request)
        return SimpleNamespace(
            request=request, cost=self._cost_of(request), reply_bytes=job.reply_bytes, job=job
        )

    def run(self, jobs):
        self.executions.append([job.request for job in jobs])
        assert self._may_run.wait(PATIENCE)
        return self._engine.run([job.job for job in jobs])


def _serve():
    from ragbag.cli import serve
    from ragbag.cli.main import main
    from ragbag.runtime.engine import LocalEngine

    run = LocalEngine.run

    def held_run(engine, jobs):
        wait_until(lambda: not Path(os.environ["HOLD"]).exists())
        return run(engine, jobs)

    @atexit.register
    def end_the_kernel_as_python_exits():
        Path(os.environ["HOLD"]).unlink(missing_ok=True)
        for thread in threading.enumerate():
            if thread.name == "ragbag-compute":
                print("a kernel ran while Python exited", flush=True)
                thread.join(PATIENCE)

    LocalEngine.run, serve.INLINE_COST = held_run, 0.0
    main()


if __name__ == "__main__":
    _serve()
