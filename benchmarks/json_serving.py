"""The server's CPU time for one score, as JSON over HTTP and over gRPC. Linux only, and it needs h2load.

python benchmarks/json_serving.py
"""

import json
import re
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
from harness import cpu_name, run_benchmark
from scoring_cases import CASES
from scoring_peers import full_tables, ragbag_model
from serving_rig import Rig, Target, Turn, compare, measured

from ragbag.core.requests import score_request
from ragbag.wire.requests import serialize_request

ROWS, CALLS = 10_000, 320


def over_http(target: Target, url: str, body: Path, in_flight: int) -> Turn:
    """A closed loop, with a connection for each request in flight."""

    def send() -> tuple[int, float]:
        began = time.perf_counter()
        command = ["h2load", "--h1", "-n", str(CALLS), "-c", str(in_flight), "-d", str(body), url]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        if f" {CALLS} 2xx" not in report:
            raise SystemExit(f"some calls were not answered:\n{report}")
        return CALLS, time.perf_counter() - began

    return measured(target, send)


def main() -> None:
    print(cpu_name())
    case, rng = CASES["DeepFM"].capped(ROWS), np.random.default_rng(0)
    model = ragbag_model(case, full_tables(case), "int8", "int8")
    with tempfile.TemporaryDirectory() as folder, Rig(Path(folder)) as rig:
        model.save(bundle := rig.folder / "deepfm.ragbag")
        target = rig.ragbag(bundle, "--http-port", 0)
        url = re.search(r"HTTP on (\S+)", target.greeting)[1] + "/v1/models/deepfm/score"
        for candidates in (10, 200):
            inputs = case.request(rng, candidates)
            shared = {name: inputs.pop(name)[0] for name in list(inputs) if name in case.user}
            text = json.dumps({"inputs": inputs, "shared": shared}, default=lambda array: array.tolist())
            (body := rig.folder / "body.json").write_text(text)
            with build_opener(ProxyHandler({})).open(url, text.encode()) as reply:
                got = np.float32(json.load(reply)["outputs"]["output"])
            np.testing.assert_array_equal(got, model.score(inputs, shared=shared)["output"])
            message, turns = serialize_request(score_request(inputs, shared)).payload, {}
            for count in (1, 16):
                turns[f"gRPC, {count} in flight"] = rig.unary(target, "Score", [message], count)
                turns[f"HTTP, {count} in flight"] = over_http(target, url, body, count)
            compare(f"DeepFM, {len(model.inputs)} inputs, {candidates} candidates, {len(text)} bytes", turns)


if __name__ == "__main__":
    run_benchmark(main)
