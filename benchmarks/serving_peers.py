"""The servers that serving.py compares with. Run as `serving_peers.py KIND ARGUMENT...`.

`empty` and `torch` speak ragbag's Lookup. `onnx` takes bare arrays, which is the least work that it could do.
"""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np

from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.methods import SERVICE


def _listen(server, answer, *codec) -> int:
    methods = dict.fromkeys(("Lookup", "Score"), grpc.unary_unary_rpc_method_handler(answer, *codec))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
    return server.add_insecure_port("127.0.0.1:0")


async def _serve_on_aio(answer) -> None:
    server = grpc.aio.server()
    port = _listen(server, answer)
    await server.start()
    print(f"serving on 127.0.0.1:{port} ", flush=True)
    await server.wait_for_termination()


def _serve_on_threads(answer, threads: int, *codec) -> None:
    server = grpc.server(ThreadPoolExecutor(threads))
    port = _listen(server, answer, *codec)
    server.start()
    print(f"serving on 127.0.0.1:{port} ", flush=True)
    server.wait_for_termination()


def empty(reply_file: str) -> None:
    """Parses nothing, and answers with bytes that it read at the start."""
    reply = Path(reply_file).read_bytes()

    async def lookup(request, context):
        return reply

    asyncio.run(_serve_on_aio(lookup))


def plain_torch(bundle: str) -> None:
    """grpcio's threaded server, calling torch's quantized operator for each table of each request."""
    import torch

    from ragbag.formats.bundle import open_bundle

    torch.set_num_threads(1)
    stored = open_bundle(bundle)
    # ragbag's int8 rows are laid out as embedding_bag_byte_prepack's.
    tables = {name: torch.from_numpy(stored.read_table(name).data) for name in stored.tables}
    bag = torch.ops.quantized.embedding_bag_byte_rowwise_offsets

    def integers(message):
        raw, dtype = (message.raw_int32, np.int32) if message.raw_int32 else (message.raw_int64, np.int64)
        return np.frombuffer(raw, dtype).astype(np.int64)

    def lookup(request, context):
        lengths = integers(request.lengths).reshape(len(request.features), -1)
        ids = torch.from_numpy(integers(request.ids)).split(lengths.sum(axis=1).tolist())
        offsets = torch.from_numpy(lengths.cumsum(axis=1) - lengths).unbind()
        pooled = [
            bag(tables[name], *rest) for name, *rest in zip(request.features, ids, offsets, strict=True)
        ]
        return pb.LookupResponse(
            batch_size=lengths.shape[1],
            dims=[part.shape[1] for part in pooled],
            values=torch.cat(pooled, dim=1).numpy().tobytes(),
        )

    _serve_on_threads(lookup, 2, pb.LookupRequest.FromString, pb.LookupResponse.SerializeToString)


def onnx_message(case, request: dict[str, np.ndarray]) -> bytes:
    """The user's ids, the candidates' ids field by field, and the user's dense values."""
    user = [request[name][:1] for name in case.ids if name in case.user]
    items = [request[name] for name in case.ids if name not in case.user]
    return np.concatenate([*user, *items]).tobytes() + request["dense"][0].tobytes()


def onnx(form: str, max_rows: str, api: str) -> None:
    """DeepFM in ONNX Runtime at int8, for one user and any number of candidates."""
    from scoring_cases import CASES
    from scoring_onnx import OnnxPeer
    from scoring_peers import full_tables

    from ragbag.kernels.cpu import default_reduce_range

    case = CASES["DeepFM"].capped(int(max_rows))
    peer = OnnxPeer(case, full_tables(case), form, default_reduce_range())
    user = [name for name in case.ids if name in case.user]
    items = [name for name in case.ids if name not in case.user]

    def score(data, context):
        end = len(data) - 4 * case.dense
        ids = np.frombuffer(data, np.int64, end // 8)
        candidates = ids[len(user) :].reshape(len(items), -1)
        rows = candidates.shape[1]
        request = dict(zip(user + items, [*ids[: len(user), None].repeat(rows, 1), *candidates], strict=True))
        request["dense"] = np.frombuffer(data, np.float32, offset=end)[None].repeat(rows, 0)
        return peer.call(request)().tobytes()

    async def score_on_the_loop(data, context):
        return score(data, context)

    if api == "aio":
        asyncio.run(_serve_on_aio(score_on_the_loop))
    else:
        _serve_on_threads(score, 1)


if __name__ == "__main__":
    {"empty": empty, "torch": plain_torch, "onnx": onnx}[sys.argv[1]](*sys.argv[2:])
