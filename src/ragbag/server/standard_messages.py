"""The health and reflection packages, or why they cannot be imported."""

from google.protobuf.runtime_version import VersionError

from ragbag.core.errors import RagbagError

try:
    from grpc_health.v1 import health_pb2
    from grpc_reflection.v1alpha import reflection, reflection_pb2
except VersionError:
    raise RagbagError(
        "gRPC's health and reflection packages need a newer protobuf than is installed, as happens when "
        "tritonclient downgrades it. Install that package again together with them, as in: "
        "pip install 'tritonclient[grpc]' grpcio-health-checking grpcio-reflection"
    ) from None

__all__ = ["health_pb2", "reflection", "reflection_pb2"]
