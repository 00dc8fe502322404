"""The HTTP port and the metrics port of a real `ragbag serve`."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import closing

from prometheus_client.parser import text_string_to_metric_families
from support.in_process import assert_refused, run_command
from support.served import served_model
from support.server import ServerProcess, wait_until
from support.web import call, connect, http_port_of, receive, send

LOOKUP, BODY = "/v1/models/model/lookup", {"features": {"T": [1]}}
# `ragbag serve`, with a load that waits until the named pipe $GATE is opened for writing.
SLOW_TO_LOAD = """
import os
from ragbag.cli.main import main
from ragbag.loading.options import LoadOptions
load = LoadOptions.load
LoadOptions.load = lambda *a, **k: (open(os.environ["GATE"]).close(), load(*a, **k))[1]
main()
"""


def saved(folder):
    served_model().save(folder / "model.ragbag")
    return folder / "model.ragbag"


def metric(port, name, **labels):
    families = text_string_to_metric_families(call(port, "/metrics").body.decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def test_probes_tell_the_truth_on_both_ports_from_loading_to_stopping(tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    flags = "--http-port", 0, "--metrics-port", 0, "--stop-delay", 600
    command = sys.executable, "-c", SLOW_TO_LOAD, "serve"
    with ServerProcess(
        saved(tmp_path), *flags, command=command, env={"GATE": str(gate)}, wait=False
    ) as server:
        ports = http_port_of(server), int(server.wait_for(r"^metrics on \S+:(\d+)")[1])

        def statuses():
            paths = "/ready", "/readyz", "/healthz", "/metrics"
            return {tuple(call(port, path).status for path in paths) for port in ports}

        assert statuses() == {(404, 503, 200, 200)}
        assert b"ragbag_ready 0" in call(ports[1], "/").body
        gate.open("w").close()
        server.wait_until_ready()
        assert statuses() == {(404, 200, 200, 200)}
        server.process.terminate()
        wait_until(lambda: statuses() == {(404, 503, 200, 200)})
        answer = call(ports[0], LOOKUP, BODY)
        assert (answer.status, answer.headers["Connection"]) == (200, "close")
        server.process.kill()


def test_workers_share_the_port_and_each_gives_the_metrics_of_all(tmp_path):
    with ServerProcess(saved(tmp_path), "--workers", 2, "--http-port", 0) as server:
        port = http_port_of(server)
        assert {call(port, LOOKUP, BODY).json["outputs"]["T"][0][1] for _ in range(30)} == {20}
        assert {metric(port, "ragbag_requests_total", status="OK") for _ in range(6)} == {30}
        assert metric(port, "ragbag_workers") == 2
        assert_refused(run_command("serve", saved(tmp_path), "--port", 0, "--http-port", port), "--http-port")
        with closing(connect(port)) as idle:
            assert receive(send(idle, LOOKUP, {"features": {"T": [1] * 60_000}})).status == 200
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(60) == 0
        assert not {"ERROR", "WARNING", "Traceback"} & set(server.output.split())
    socket.create_server(("127.0.0.1", port)).close()


def test_a_server_without_the_port_does_not_import_its_libraries():
    code = "import sys, ragbag.cli.serve; sys.exit(bool({'aiohttp', 'orjson'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
