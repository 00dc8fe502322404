"""Starts `ragbag serve` as a real process, on loopback."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import ragbag

PATIENCE = 60


def wait_until(condition, what="the condition", timeout=PATIENCE):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


class ServerProcess:
    """`with ServerProcess(path, "--dtype", "int8") as server:` gives a ready server on a free port.

    `command` replaces `python -m ragbag serve`. With `wait=False`, call `wait_until_ready` yourself.
    """

    def __init__(self, source, *flags, env=None, command=None, wait=True):
        self._folder = tempfile.TemporaryDirectory()
        self._output = Path(self._folder.name, "output")
        self._final_output = None
        command = command or [sys.executable, "-m", "ragbag", "serve"]
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [*map(str, command), str(source), *map(str, flags)],
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, "RAGBAG_PORT": "0", **(env or {})},
            )
        self.pid = self.process.pid
        if wait:
            try:
                self.wait_until_ready()
            except BaseException:
                self.stop()
                raise

    @property
    def output(self):
        """Standard output and the log, together."""
        return self._output.read_text() if self._final_output is None else self._final_output

    def wait_until_ready(self):
        self.address = self.wait_for(r"^serving .* on (\S+) \(revision")[1]

    def wait_for(self, pattern, times=1):
        """The match, once the output has matched that many times."""

        def found():
            ended = self.process.poll() is not None
            matches = list(re.finditer(pattern, self.output, re.MULTILINE))
            assert len(matches) >= times or not ended, f"the server ended:\n{self.output}"
            return matches[times - 1 :]

        return wait_until(found, f"{pattern!r} in the server's output")[0]

    def client(self, **options):
        return ragbag.Client(self.address, **options)

    def reload(self):
        """Sends SIGHUP, and returns the line that the server logs about it."""
        pattern = r"(reloaded|reload failed).*"
        before = len(re.findall(pattern, self.output))
        self.process.send_signal(signal.SIGHUP)
        return self.wait_for(pattern, before + 1)[0]

    def samples(self):
        """Every metric's samples. Needs `--metrics-port 0`."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(self.wait_for(r"^metrics on (\S+)")[1], timeout=PATIENCE) as page:
            families = text_string_to_metric_families(page.read().decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples with that name and those labels."""
        values = [s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items()]
        assert values, f"there is no metric {name} with {labels}"
        return sum(values)

    def stop(self):
        """Sends SIGTERM, and returns the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.process.kill()
            self._final_output = self.output
            self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
