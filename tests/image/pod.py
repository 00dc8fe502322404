"""Starts the image as a container runtime would, and probes it as a kubelet would."""

import http.client
import os
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import yaml
from fleet.tools import REPO, output_of
from support.server import wait_until

# Not 127.0.0.1, since nothing outside a pod can reach that.
POD_IP = "127.0.0.2"
MANIFEST = {each["kind"]: each for each in yaml.safe_load_all((REPO / "deploy/kubernetes.yaml").read_text())}
POD = MANIFEST["Deployment"]["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
PORTS = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}


@contextmanager
def container(image, arguments, *, options=(), privileges=(), environment=None):
    """Yields the process that has the container's exit status, and the id of the first process inside."""
    addresses = output_of("ip", "-oneline", "address").splitlines()
    assert {line.split()[1] for line in addresses} == {"lo"}, "the image listens on every network"
    user, group = image.user.split(":")
    command = [*image.sandbox(), "--as-pid-1", *options]
    command += ["setpriv", "--reuid", user, "--regid", group, "--clear-groups", *privileges]
    command += [*image.entrypoint, *arguments]
    with subprocess.Popen(command, env=image.environment | (environment or {})) as process:
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        first = int(wait_until(children.read_text, "the container"))
        try:
            yield process, first
        finally:
            if process.poll() is None:
                os.kill(first, signal.SIGKILL)


def pod(image, volumes):
    """As `container`, under the manifest. `volumes` has a folder for each name."""
    security, options = CONTAINER["securityContext"], []
    for mount in CONTAINER["volumeMounts"]:
        options += [
            "--ro-bind" if mount.get("readOnly") else "--bind",
            volumes[mount["name"]],
            mount["mountPath"],
        ]
    if security["readOnlyRootFilesystem"]:
        options += ["--remount-ro", "/"]
    privileges = [f"--bounding-set=-{name.lower()}" for name in security["capabilities"]["drop"]]
    environment = {each["name"]: each["value"] for each in CONTAINER.get("env", ())}
    if POD.get("enableServiceLinks", True):
        environment[f"{MANIFEST['Service']['metadata']['name'].upper()}_PORT"] = f"tcp://{POD_IP}:8001"
    assert "command" not in CONTAINER
    return container(
        image, CONTAINER["args"], options=options, privileges=privileges, environment=environment
    )


def request(port, path, timeout, body=None):
    """The status and the body, or (None, None) if there is no answer."""
    connection = http.client.HTTPConnection(POD_IP, PORTS.get(port, port), timeout=timeout)
    try:
        connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
        reply = connection.getresponse()
        return reply.status, reply.read()
    except OSError:
        return None, None
    finally:
        connection.close()


def passes(name):
    probe = CONTAINER[f"{name}Probe"]
    status, _ = request(probe["httpGet"]["port"], probe["httpGet"]["path"], probe.get("timeoutSeconds", 1))
    return status is not None and 200 <= status < 400


def wait_for_start():
    probe = CONTAINER["startupProbe"]
    for _ in range(probe.get("failureThreshold", 3)):
        if passes("startup"):
            return
        time.sleep(probe.get("periodSeconds", 10))
    raise AssertionError("the kubelet would restart the container")
