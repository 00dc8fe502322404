"""Observes a running server as a stranger would: through reflection, model metadata and a scrape."""

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import ragbag

_Field = descriptor_pb2.FieldDescriptorProto
_NATIVE, _OPEN_INFERENCE = "ragbag.v1.Recommender", "inference.GRPCInferenceService"


def wire(address, model_name):
    with grpc.insecure_channel(address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        yield "services", {name: [] for name in sorted(database.get_services())}
        pool = descriptor_pool.DescriptorPool(database)
        for name in (_NATIVE, _OPEN_INFERENCE):
            file = descriptor_pb2.FileDescriptorProto.FromString(
                pool.FindServiceByName(name).file.serialized_pb
            )
            for service in file.service:
                yield (
                    f"service {file.package}.{service.name}",
                    {rpc.name: _rpc(rpc) for rpc in service.method},
                )
            yield from _types(file.package, file.message_type, file.enum_type)
        method = pool.FindServiceByName(_OPEN_INFERENCE).methods_by_name["ModelMetadata"]
        request, response = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        call = channel.unary_unary(f"/{_OPEN_INFERENCE}/ModelMetadata")
        metadata = response.FromString(call(request(name=model_name).SerializeToString(), timeout=60))
    for side in ("inputs", "outputs"):
        tensors = getattr(metadata, side)
        yield f"Open Inference {side}", {t.name: [t.datatype, f"rank={len(t.shape)}"] for t in tensors}


def _rpc(method):
    return [
        f"takes={'stream,' * method.client_streaming}{method.input_type.rpartition('.')[2]}",
        f"gives={'stream,' * method.server_streaming}{method.output_type.rpartition('.')[2]}",
    ]


def _types(scope, messages, enums):
    for enum in enums:
        yield f"enum {scope}.{enum.name}", {value.name: [f"={value.number}"] for value in enum.value}
    for message in messages:
        name = f"{scope}.{message.name}"
        yield f"message {name}", {field.name: _field(message, field) for field in message.field}
        yield from _types(name, message.nested_type, message.enum_type)


def _field(message, field):
    kind = field.type_name.rpartition(".")[2] or _Field.Type.Name(field.type).removeprefix("TYPE_").lower()
    if field.label == _Field.LABEL_REPEATED:
        kind += "[]"
    elif field.proto3_optional:
        kind += "?"
    elif field.HasField("oneof_index"):
        kind += f"@{message.oneof_decl[field.oneof_index].name}"
    return [f"={field.number}", kind]


def error_reasons():
    reasons, kinds = {}, [ragbag.RagbagError]
    for kind in kinds:
        kinds += kind.__subclasses__()
        raised = next(base.__name__ for base in kind.__mro__ if base.__name__ in ragbag.__all__)
        reasons.setdefault(kind.reason, [kind.status, raised])
    yield "error reasons", dict(sorted(reasons.items()))


def metrics(server):
    labels = {}
    for sample in server.samples():
        traits = labels.setdefault(sample.name, set())
        for label, value in sample.labels.items():
            # Dashboards select by these values. The others depend on the model or the machine.
            traits.add(f"{label}={value}" if label in ("method", "status", "outcome") else label)
    for name, traits in labels.items():
        yield f"metric {name}", {trait: [] for trait in sorted(traits)}
