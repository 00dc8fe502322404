"""The image that scripts/test_package.sh has built, in a network that has only loopback."""

import copy
import json
import os
import re
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import kubernetes_validate
import pytest
from fleet.load import Scoring
from fleet.ranker import CANDIDATES, USER, bits, save_ranker, scores_of
from fleet.tools import output_of
from support.server import PATIENCE, wait_until

import ragbag
from image.pod import CONTAINER, MANIFEST, POD, POD_IP, PORTS, container, passes, pod, request, wait_for_start

FLAGS = dict(argument.split("=") for argument in CONTAINER["args"] if "=" in argument)


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    return [save_ranker(tmp_path_factory.mktemp("ranker"), seed) for seed in (0, 1)]


@pytest.fixture
def volume(bundles, tmp_path):
    tmp_path.chmod(0o755)
    Path(shutil.copy(bundles[0], tmp_path / "model.ragbag")).chmod(0o644)
    return tmp_path


@pytest.mark.parametrize("version", ["1.31", "1.36"])
def test_the_manifest_fits_kubernetes_schema(version):
    for resource in MANIFEST.values():
        kubernetes_validate.validate(resource, version, strict=True)
    misspelt = copy.deepcopy(MANIFEST["Deployment"])
    misspelt["spec"]["template"]["spec"]["containers"][0]["readynessProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, version, strict=True)


def test_the_parts_of_the_manifest_agree():
    service, deployment = MANIFEST["Service"]["spec"], MANIFEST["Deployment"]["spec"]
    selectors = [
        each["selector"]["matchLabels"] for each in (deployment, MANIFEST["PodDisruptionBudget"]["spec"])
    ]
    assert [service["selector"], *selectors] == [deployment["template"]["metadata"]["labels"]] * 3
    assert all(PORTS[port["name"]] == port["port"] for port in service["ports"])
    assert (
        float(FLAGS["--stop-delay"]) + float(FLAGS["--drain-timeout"]) < POD["terminationGracePeriodSeconds"]
    )


def test_the_module_needs_only_libraries_that_a_slim_image_has(image):
    """This machine's /usr stands in for the image's, and would hide another."""
    (module,) = image.root.glob("base/lib/*/site-packages/ragbag/kernels/_native*.so")
    needed = set(re.findall(r"NEEDED.*\[(?!ld-)(.*?)\.so", output_of("readelf", "-d", module)))
    assert {"libc"} <= needed <= {"libc", "libm", "libstdc++", "libgcc_s"}


def test_the_image_serves_a_mounted_model_by_default(image, volume, bundles):
    (port,) = image.ports

    def scores():
        with suppress(ragbag.Unavailable):
            return scores_of(client)

    with (
        container(image, image.command, options=["--ro-bind", volume, "/models"]) as (process, first),
        ragbag.Client(f"{POD_IP}:{port}") as client,
    ):
        assert wait_until(lambda: process.poll() or scores(), "the server") == scores_of(
            ragbag.load(bundles[0])
        )
        os.kill(first, signal.SIGTERM)
        assert process.wait(PATIENCE) == 0


def test_a_pod_starts_reloads_and_stops_under_load(image, volume, bundles):
    address, newer = f"{POD_IP}:{PORTS['grpc']}", ragbag.load(bundles[1])
    with pod(image, {"models": volume}) as (process, first):
        wait_for_start()
        wait_until(lambda: passes("readiness"), "readiness")
        assert_confined(first)
        with ragbag.Client(address, retries=0) as client:
            assert scores_of(client) == scores_of(ragbag.load(bundles[0]))
            shutil.copyfile(bundles[1], volume / "model.ragbag")
            wait_until(
                lambda: newer.revision.encode() in request("metrics", "/metrics", PATIENCE)[1], "a reload"
            )
        body = json.dumps({"inputs": CANDIDATES, "shared": USER})
        reply = json.loads(request("http", "/v1/models/model/score", PATIENCE, body)[1])
        assert bits(reply["outputs"]["output"]) == scores_of(newer)

        with Scoring(address, newer, retries=0) as load:
            load.wait_for_answers()
            assert passes("liveness")
            assert passes("readiness")
            os.kill(first, signal.SIGTERM)
            stopped_at = time.monotonic()
            load.unavailable_from = stopped_at + float(FLAGS["--stop-delay"])
            wait_until(lambda: not passes("readiness"), "readiness to end")
            assert passes("liveness")
            assert process.wait(POD["terminationGracePeriodSeconds"] - (time.monotonic() - stopped_at)) == 0


def assert_confined(pid):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    assert "0" not in status["Uid"].split()
    assert status["NSpid"].split()[-1] == "1"
    assert (int(status["CapBnd"], 16), int(status["NoNewPrivs"])) == (0, 1)
    for folder in "", "tmp", "models":
        with pytest.raises(OSError, match="Read-only"):
            Path(f"/proc/{pid}/root", folder, "file").touch()
