"""gRPC's reflection service, in both of its versions. They differ only in the name of their package."""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, text_format

from ragbag.core.errors import InvalidRequest, RagbagError, Unavailable
from ragbag.server.service import SHUTTING_DOWN
from ragbag.server.standard_messages import health_pb2, reflection, reflection_pb2
from ragbag.server.traffic import Handler, Traffic
from ragbag.server.transport.base import Rpc
from ragbag.wire.generated import POOL
from ragbag.wire.parsing import parse

SERVICES = ("grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection")
# A question is a name, and its answer repeats it.
_LONGEST_QUESTION = 64 << 10


def reflection_servicer(services: list[str]) -> Any:
    _add_standard_files()
    return reflection.ReflectionServicer([*services, *SERVICES], POOL)


@cache
def _add_standard_files() -> None:
    for standard in (health_pb2, reflection_pb2):
        POOL.AddSerializedFile(standard.DESCRIPTOR.serialized_pb)
    alpha = descriptor_pb2.FileDescriptorProto.FromString(reflection_pb2.DESCRIPTOR.serialized_pb)
    alpha.ClearField("options")
    renamed = text_format.MessageToString(alpha).replace("v1alpha", "v1")
    POOL.AddSerializedFile(
        text_format.Parse(renamed, descriptor_pb2.FileDescriptorProto()).SerializeToString()
    )


class ReflectionHandler(Handler):
    def __init__(self, servicer: Any, traffic: Traffic, rpc: Rpc) -> None:
        super().__init__(rpc, traffic)
        self._servicer = servicer
        rpc.watch()
        self.read()

    def on_message(self, data: bytes | None) -> None:
        if not self.awaits_message:
            return
        self.awaits_message = False
        if data is None:
            self.finish()
            return
        try:
            question = parse(reflection_pb2.ServerReflectionRequest, data)
            if len(data) > _LONGEST_QUESTION:
                raise InvalidRequest(f"the message takes {len(data)} bytes, but a name is far shorter.")
        except RagbagError as error:
            self.finish(error=error)
            return
        answer = next(self._servicer.ServerReflectionInfo([question], None)).SerializeToString()
        self.hold(len(answer))
        self.write(answer)

    def on_written(self) -> None:
        super().on_written()
        self.hold(0)
        self.read()

    def on_drain(self) -> None:
        if self.awaits_message:
            self.finish(error=Unavailable(SHUTTING_DOWN))
