"""The `ragbag.v1.Recommender` service.

Methods take and return bytes: gRPC's own parsing would report a malformed message as UNKNOWN.
"""

from collections.abc import Sequence
from functools import partial

from ragbag.server.catalog import Catalog
from ragbag.server.service import Call
from ragbag.server.stream import serialize_outcome
from ragbag.server.unary import UnaryMethod, Work, simple_method
from ragbag.wire.description import encode_description
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.methods import Method
from ragbag.wire.operators import METHODS
from ragbag.wire.parsing import parse_known


def recommender_methods(catalog: Catalog) -> dict[str, UnaryMethod]:
    methods = {method.rpc: _operator(catalog, method) for method in METHODS}
    return methods | {
        "Describe": simple_method(partial(_describe, catalog)),
        "ListModels": simple_method(partial(_list_models, catalog)),
    }


def _operator(catalog: Catalog, method: Method) -> UnaryMethod:
    decode, check, limits = method.decode_request, catalog.check, catalog.limits

    def prepare(data: bytes, deadline: float) -> Work:
        return (check(decode(data, limits), deadline),), _reply

    fields = getattr(pb, f"{method.rpc}Request").DESCRIPTOR.fields_by_name
    return UnaryMethod(prepare, method.field, fields["model"].number)


def _reply(calls: Sequence[Call]) -> bytes:
    return b"".join(serialize_outcome(calls[0]))


def _list_models(catalog: Catalog, data: bytes) -> bytes:
    parse_known(pb.ListModelsRequest, data)
    message = pb.ListModelsResponse()
    for name, service in catalog.services.items():
        message.models.add(name=name, revision=service.describe().revision if service.is_loaded else "")
    return message.SerializeToString()


def _describe(catalog: Catalog, data: bytes) -> bytes:
    message = parse_known(pb.DescribeRequest, data)
    service = catalog.find(message.model)
    return encode_description(
        service.describe(message.revision), service.name, service.limits, service.settings.workers
    ).SerializeToString()
