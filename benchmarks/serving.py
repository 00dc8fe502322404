"""The server's CPU time a request, beside its peers. Linux only, and it needs h2load.

    python benchmarks/serving.py [small] [rmc2] [score] [lstm] [overload]

Every server is a real process with one kernel thread. They take turns under the same client, and the time
counts all threads of the server's process, in user and kernel mode.
"""

import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from harness import cpu_name, interleave, print_markdown, run_benchmark, verdict
from serving_peers import onnx_message
from serving_rig import ROUNDS, Rig, Sample, Target, compare

import ragbag
from ragbag.core.requests import encode_request, lookup_request, score_request
from ragbag.formats.parts import ModelParts
from ragbag.kernels.table import PackedTable
from ragbag.quant.tables import quantize_table
from ragbag.runtime.options import RunOptions
from ragbag.server.metrics import proportional_memory
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.requests import serialize_request

CANDIDATES, DEEPFM_ROWS = 200, 1_000_000
FLOOD_SECONDS = 6
rng = np.random.default_rng(0)


def int8_model(tables: int, rows: int, dim: int) -> ragbag.Model:
    block = quantize_table(rng.standard_normal((1000, dim), np.float32), "int8", name="block").data
    packed = {f"table{index}": PackedTable.empty("int8", rows, dim) for index in range(tables)}
    for table in packed.values():
        table.data.reshape(-1, *block.shape)[:] = block
    features = {name: ragbag.Feature(name, pooling="sum") for name in packed}
    return ragbag.Model(ModelParts(packed, features, {}, "benchmark"), RunOptions(threads=1))


def lookups(model: ragbag.Model, count: int, batch: int, bag: int) -> list:
    keys, rows = list(model.tables), model.tables["table0"].rows
    lengths = np.full(len(keys) * batch, bag)
    bags = (
        ragbag.KeyedRagged(keys, rng.integers(rows, size=lengths.sum()), lengths=lengths)
        for _ in range(count)
    )
    return [lookup_request(keyed, None, "error") for keyed in bags]


def messages_of(requests: list) -> list[bytes]:
    return [serialize_request(request).payload for request in requests]


def require_same_answer(target: Target, model: ragbag.Model, request) -> None:
    with ragbag.Client(target.address) as client:
        np.testing.assert_allclose(client._execute(request).matrix, model._execute(request).matrix, atol=1e-4)


def small(rig: Rig) -> None:
    model = int8_model(26, 100_000, 64)
    model.save(bundle := rig.folder / "small.ragbag")
    requests = lookups(model, 2048, batch=1, bag=8)
    one, ours = messages_of(requests[:1]), rig.ragbag(bundle)
    servers = rig.empty_servers(ours.call("Lookup", one[0])) | {
        "grpcio and torch": rig.peer("torch", bundle),
        "ragbag on grpc.aio": rig.ragbag(bundle, "--transport", "aio"),
        "ragbag": ours,
    }
    for target in servers.values():
        require_same_answer(target, model, requests[0])
    turns = {
        f"{name}, {in_flight} in flight": rig.unary(target, "Lookup", one, in_flight)
        for in_flight in (1, 64)
        for name, target in servers.items()
    }
    turns["ragbag stream, 64 in flight"] = rig.from_python(ours, requests, 64, stream=True)
    result = compare("26 tables × 8 ids, dim 64", turns)
    for at, target in {"1 in flight": 0.75, "64 in flight": 0.4}.items():
        unary = result[f"ragbag, {at}"].cpu
        empty, torch = result[f"empty grpc.aio, {at}"].cpu, result[f"grpcio and torch, {at}"].cpu
        verdict(f"CPU over an empty grpc.aio handler's, {at}", unary / empty, at_most=target)
        verdict(f"requests a CPU-second over the torch server's, {at}", torch / unary, at_least=2)
    verdict("the mean batch at 64 in flight", result["ragbag, 64 in flight"].batch, at_least=8)


def rmc2(rig: Rig) -> None:
    """Eight requests read more than a cache holds. Each comes from its own h2load, one at a time."""
    model = int8_model(32, 500_000, 64)
    model.save(bundle := rig.folder / "rmc2.ragbag")
    requests = lookups(model, 8, batch=64, bag=120)
    messages, ours = messages_of(requests), rig.ragbag(bundle)
    require_same_answer(ours, model, requests[0])

    def in_process() -> Sample:
        began, cpu, repeated = time.perf_counter(), time.thread_time(), 8 * requests
        for request in repeated:
            model.lookup(request.bags)
        count = len(repeated)
        return Sample((time.thread_time() - cpu) / count, count / (time.perf_counter() - began), 1)

    servers = rig.empty_servers(ours.call("Lookup", messages[0])) | {"ragbag": ours}
    turns = {"Model.lookup": in_process}
    turns |= {
        f"{name}, 8 in flight": rig.unary(each, "Lookup", messages, 8) for name, each in servers.items()
    }
    turns["ragbag, 1 in flight"] = rig.from_python(ours, requests, 1, stream=False)
    turns["ragbag stream, 8 in flight"] = rig.from_python(ours, requests, 8, stream=True)
    result = compare("RMC2: 32 tables × 64 bags × 120 ids", turns)
    for name in ("ragbag, 8 in flight", "ragbag, 1 in flight"):
        ratio = result[name].cpu / result["Model.lookup"].cpu
        verdict(f"{name}: CPU over Model.lookup's", ratio, at_most=1.3)


def score(rig: Rig) -> None:
    """ONNX Runtime gets its fastest int8 form, and the cheaper of grpcio's two servers."""
    from scoring_cases import CASES
    from scoring_onnx import INT8_FORMS, OnnxPeer
    from scoring_peers import full_tables, ragbag_model, torch_eager

    case = CASES["DeepFM"].capped(DEEPFM_ROWS)
    tables, batch = full_tables(case), case.request(rng, CANDIDATES)
    batch |= {name: batch[name][:1].repeat(CANDIDATES, 0) for name in case.user}
    model = ragbag_model(case, tables, "int8", "int8")
    model.save(bundle := rig.folder / "deepfm.ragbag")
    forms = {form: OnnxPeer(case, tables, form, model.reduce_range).call(batch) for form in INT8_FORMS}
    times = interleave(forms)
    shared = {name: batch[name][0] for name in batch if name in case.user}
    request = score_request({name: batch[name] for name in batch if name not in shared}, shared, "error")
    start_onnx = partial(rig.peer, "onnx", min(times, key=times.get), DEEPFM_ROWS)
    peers = {
        "grpcio's threads and ONNX Runtime": (start_onnx("threads"), onnx_message(case, batch)),
        "grpc.aio and ONNX Runtime": (start_onnx("aio"), onnx_message(case, batch)),
    }
    ours, messages = rig.ragbag(bundle), messages_of([request, score_request(batch, None, "error")])
    servers = peers | {"ragbag": (ours, messages[0]), "ragbag, user repeated": (ours, messages[1])}
    wanted = torch_eager(case, tables).answers([batch]).ravel()
    for name, (target, message) in servers.items():
        reply = target.call("Score", message)
        is_peer = name in peers
        got = np.frombuffer(reply, "f4") if is_peer else pb.ScoreResponse.FromString(reply).outputs[0].floats
        print(f"{name}: relative error {np.linalg.norm(got - wanted) / np.linalg.norm(wanted):.4f}")
        np.testing.assert_allclose(got, wanted, atol=0.15)
    turns = {
        f"{name}, {in_flight} in flight": rig.unary(target, "Score", [message], in_flight)
        for in_flight in (1, 16)
        for name, (target, message) in servers.items()
    }
    result = compare(f"DeepFM at int8, one user and {CANDIDATES} candidates", turns)
    for at in ("1 in flight", "16 in flight"):
        best = min(result[f"{name}, {at}"].cpu for name in peers)
        verdict(f"CPU over the ONNX Runtime server's, {at}", result[f"ragbag, {at}"].cpu / best, at_most=0.5)


def lstm_bundle(folder: Path, inputs: int, hidden: int) -> Path:
    shapes = {"weight_ih_l0": (inputs,), "weight_hh_l0": (hidden,), "bias_ih_l0": (), "bias_hh_l0": ()}
    arrays = {f"rnn.{key}": rng.uniform(-0.1, 0.1, (4 * hidden, *shape)) for key, shape in shapes.items()}
    arrays["item.weight"] = rng.standard_normal((100_000, inputs))
    ragbag.load({key: array.astype(np.float32) for key, array in arrays.items()}).save(folder / "lstm.ragbag")
    return folder / "lstm.ragbag"


def histories(count: int, batch: int, steps: int) -> list:
    ids = rng.integers(100_000, size=(count, batch, steps))
    return [encode_request("rnn", each, "item", None, False) for each in ids]


def lstm(rig: Rig) -> None:
    bundle, one = lstm_bundle(rig.folder, 64, 128), messages_of(histories(1, 1, 25))
    servers = {"batching off": rig.ragbag(bundle, "--max-batch-cost", 0), "batching on": rig.ragbag(bundle)}
    turns = {name: rig.unary(target, "Encode", one, 32) for name, target in servers.items()}
    off, on = compare("LSTM 64 → 128, 25 steps, 32 in flight", turns).values()
    verdict("requests a CPU-second, batching on over off", off.cpu / on.cpu, at_least=1)


def overload(rig: Rig) -> None:
    """The server has one core and h2load another. Flags are the defaults."""
    server_core, client_core = (("taskset", "-c", str(core)) for core in sorted(os.sched_getaffinity(0))[:2])
    model = int8_model(26, 100_000, 128)
    model.save(bundle := rig.folder / "bags.ragbag")
    loads = {
        "LSTM 128 → 256, 4 × 50 steps": (lstm_bundle(rig.folder, 128, 256), "Encode", histories(8, 4, 50)),
        "26 tables × 8 bags × 120 ids (100 kB)": (bundle, "Lookup", lookups(model, 8, batch=8, bag=120)),
    }
    rows, shares, growth = [], {}, []
    for name, (source, rpc, requests) in loads.items():
        ours = rig.ragbag(source, launcher=server_core)
        send = partial(rig.h2load(ours, rpc, messages_of(requests)).send, launcher=client_core)
        rates, memory = [], []
        for _ in range(ROUNDS):
            # h2load counts a warm-up's bytes but not its calls, so there is none.
            capacity = send("-m", 8, "-D", 2).answered / 2
            flood = send("-m", 4096, "-D", FLOOD_SECONDS, "--rps", 3 * capacity / len(requests))
            rates.append((capacity, flood.calls / FLOOD_SECONDS, flood.answered / FLOOD_SECONDS))
            time.sleep(3)  # what is left of the flood would lower the next capacity
            memory.append(proportional_memory(ours.pid) / 1e6)
        # A host's speed drifts, so each flood is compared with the capacity just before it.
        each = [answered / capacity for capacity, _, answered in rates]
        medians = (f"{rate:.0f}" for rate in np.median(rates, axis=0))
        rows.append(
            [name, *medians, f"{min(each):.2f} to {max(each):.2f}", " ".join(f"{n:.0f}" for n in memory)]
        )
        shares[name] = np.median(each)
        growth.append(memory[-1] / memory[0])
    print()
    print_markdown(["requests a second", "capacity", "ended", "answered", "share", "MB after each"], rows)
    for name, share in shares.items():
        verdict(f"{name}: answered at three times capacity, over capacity", share, at_least=0.8)
    verdict("memory after all overloads, over that after one", max(growth), at_most=1.1)


def main() -> None:
    cases = {case.__name__: case for case in (small, rmc2, score, lstm, overload)}
    print(cpu_name())
    for name in sys.argv[1:] or cases:
        with tempfile.TemporaryDirectory() as folder, Rig(Path(folder)) as rig:
            cases[name](rig)


if __name__ == "__main__":
    run_benchmark(main)
