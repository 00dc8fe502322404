"""The servers that serving.py compares with. Run as `serving_peers.py empty|torch FILE`.

Both speak ragbag's Lookup, so that one client drives all three.
"""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np

from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.methods import SERVICE


def _listen(server, handler) -> int:
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, {"Lookup": handler})])
    return server.add_insecure_port("127.0.0.1:0")


async def empty(reply_file: str) -> None:
    """Parses nothing, and answers with bytes that it read at the start."""
    reply = Path(reply_file).read_bytes()

    async def lookup(request, context):
        return reply

    server = grpc.aio.server()
    port = _listen(server, grpc.unary_unary_rpc_method_handler(lookup))
    await server.start()
    print(f"serving on 127.0.0.1:{port} ", flush=True)
    await server.wait_for_termination()


def plain_torch(bundle: str) -> None:
    """grpcio's threaded server, calling torch's quantized operator for each table of each request."""
    import torch

    from ragbag.runtime.bundle import open_bundle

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

    server = grpc.server(ThreadPoolExecutor(2))
    codec = pb.LookupRequest.FromString, pb.LookupResponse.SerializeToString
    port = _listen(server, grpc.unary_unary_rpc_method_handler(lookup, *codec))
    server.start()
    print(f"serving on 127.0.0.1:{port} ", flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    if sys.argv[1] == "empty":
        asyncio.run(empty(sys.argv[2]))
    else:
        plain_torch(sys.argv[2])
