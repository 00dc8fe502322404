"""Unary gRPC calls from h2load (Debian's nghttp2-client), which takes far less CPU than any server here."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

_HEADERS = ("-H", "content-type: application/grpc", "-H", "te: trailers")


class Sent(NamedTuple):
    calls: int
    # h2load sees no gRPC status, but an error carries no message.
    answered: float
    seconds: float


class H2load:
    """Each process repeats one message, so several take a share each where ids must differ."""

    def __init__(self, folder: Path, url: str, messages: list[bytes], reply_size: int) -> None:
        if shutil.which("h2load") is None:
            raise SystemExit("This benchmark needs h2load: apt-get install nghttp2-client")
        self._url, self._reply_size = url, reply_size + 5
        folder = Path(tempfile.mkdtemp(dir=folder))
        self._bodies = [folder / str(number) for number in range(len(messages))]
        for body, message in zip(self._bodies, messages, strict=True):
            body.write_bytes(b"\0" + len(message).to_bytes(4, "big") + message)

    def send(self, *flags: object, launcher: tuple[str, ...] = ()) -> Sent:
        """`flags` go to each process."""
        commands = ([*launcher, "h2load", *_HEADERS, "-d", body, *flags, self._url] for body in self._bodies)
        running = [
            subprocess.Popen(list(map(str, line)), stdout=subprocess.PIPE, text=True) for line in commands
        ]
        calls, answered, seconds = 0, 0.0, 0.0
        for process in running:
            report = process.communicate()[0]
            calls += int(re.search(r"(\d+) done", report)[1])
            answered += int(re.search(r"\((\d+)\) data", report)[1]) / self._reply_size
            amount, unit = re.search(r"finished in ([\d.]+)(\w+)", report).groups()
            seconds = max(seconds, float(amount) * {"s": 1, "ms": 1e-3, "us": 1e-6}[unit])
        return Sent(calls, answered, seconds)
