"""A server in this process, whose kernel a test holds, and callers for it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc

import ragbag
from ragbag.server import counters
from ragbag.server.server import Server
from ragbag.server.settings import Settings
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.methods import SERVICE
from ragbag.wire.outbox import frame_item
from ragbag.wire.requests import serialize_request
from support.held import HeldEngine
from support.served import lookup_of, served_model
from support.server import PATIENCE, wait_until

LOOKUP = f"/{SERVICE}/Lookup"


def payload_of(*ids):
    return serialize_request(lookup_of(*ids)).payload


def call_of(call_id, payload):
    return frame_item(call_id, 4, len(payload)) + payload


class Rig(ExitStack):
    def __init__(self, transport):
        super().__init__()
        self.transport = transport

    def start(self, model=None, **settings):
        self.engine = HeldEngine(model or served_model())
        settings = Settings(port=0, transport=self.transport, **settings)
        self.server = self.enter_context(Server(settings, self.engine))
        self.threads = self.enter_context(ThreadPoolExecutor(16))
        self.channel = self.enter_context(grpc.insecure_channel(self.server.address))
        self.callback(self.engine.release)
        return self.engine

    def client(self, **options):
        return self.enter_context(ragbag.Client(self.server.address, **options))

    def ask(self, row, **options):
        """From a caller of its own."""
        return self.threads.submit(self.client(**options).lookup, {"T": [row]})

    def hold(self):
        first = self.ask(0)
        self.engine.wait_until_held()
        return first

    def wait_for_queue(self, count):
        wait_until(lambda: self.server.counts[counters.QUEUED] == count, f"{count} requests in the queue")

    def ended_as(self, status):
        return self.server.counts[counters.REQUESTS["lookup"][status]]

    def raw_stream(self, *messages):
        call = self.channel.stream_stream(
            f"/{SERVICE}/Stream", response_deserializer=pb.StreamResponse.FromString
        )
        return call(iter(messages), timeout=PATIENCE)
