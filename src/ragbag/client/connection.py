"""One gRPC channel, with its methods and its stream."""

import math
from typing import Any, Generic, TypeVar

import grpc

from ragbag.client.heap import reply_parser
from ragbag.client.target import Address
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.methods import SERVICE
from ragbag.wire.operators import METHODS

_Stream = TypeVar("_Stream")

READY = grpc.ChannelConnectivity.READY
FAILED = grpc.ChannelConnectivity.TRANSIENT_FAILURE
_STATES = {state.value[0]: state for state in grpc.ChannelConnectivity}


class Connection(Generic[_Stream]):
    def __init__(self, channel: Any, address: Address, opened_at: float) -> None:
        self.channel = channel
        self.address = address
        self.opened_at = opened_at
        self.expires_at = math.inf
        # As the last reply said, or 0 before the first.
        self.workers = 0
        # Calls in flight. A retired connection takes no more, and is closed after its last.
        self.calls = 0
        self.is_retired = False
        self.unary = {
            method: channel.unary_unary(
                f"/{SERVICE}/{method.rpc}", response_deserializer=reply_parser(method.response_type)
            )
            for method in METHODS
        }
        self.describe = channel.unary_unary(
            f"/{SERVICE}/Describe", pb.DescribeRequest.SerializeToString, pb.DescribeResponse.FromString
        )
        self.open_stream = channel.stream_stream(
            f"/{SERVICE}/Stream", response_deserializer=reply_parser(pb.StreamResponse)
        )
        self.stream: _Stream | None = None
        # A blocking channel shows its state in public only through a thread that polls this. Should a later
        # grpcio drop it, every connection counts as ready, and a call finds out by trying.
        self._core_state = getattr(getattr(channel, "_channel", None), "check_connectivity_state", None)

    def state(self) -> grpc.ChannelConnectivity:
        """Also has an idle channel connect."""
        return _STATES[self._core_state(True)] if self._core_state else READY
