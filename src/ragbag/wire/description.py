"""A model's description, to and from its message."""

from dataclasses import MISSING, asdict, fields
from typing import Any

from ragbag.core.description import (
    COMPONENT_INFOS,
    DenseInfo,
    Description,
    Feature,
    GraphInfo,
    KeysInfo,
    TableInfo,
    TensorInfo,
)
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import Limits
from ragbag.wire.operators.lookup import POOLINGS

_INFOS = {"tables": TableInfo, **COMPONENT_INFOS}


def encode_description(
    description: Description, name: str, limits: Limits, workers: int
) -> pb.DescribeResponse:
    message = pb.DescribeResponse(
        revision=description.revision,
        execution=pb.Execution(isa=description.isa, reduce_range=description.reduce_range, workers=workers),
        model=name,
        placement=description.placement,
        limits=pb.DescribeResponse.Limits(
            max_message_bytes=limits.max_message_size,
            max_reply_bytes=limits.max_reply_size,
            max_ids=limits.max_ids,
            max_steps=limits.max_steps,
        ),
    )
    for kind in _INFOS:
        for key, info in getattr(description, kind).items():
            getattr(message, kind).add(name=key, **asdict(info))
    for key, feature in description.features.items():
        message.features.add(
            name=key,
            table=feature.table,
            pooling=POOLINGS.index(feature.pooling),
            pooling_assumed=key in description.assumed_pooling,
            padding_id=feature.padding_id,
        )
    for key, keys in description.keys.items():
        message.keys.add(name=key, **asdict(keys))
    if description.graph is not None:
        message.graph.CopyFrom(_encode_graph(description.graph))
    return message


def decode_description(message: pb.DescribeResponse) -> Description:
    infos: dict[str, Any] = {
        kind: _decode_infos(info, getattr(message, kind)) for kind, info in _INFOS.items()
    }
    return Description(
        **infos,
        features={
            feature.name: Feature(
                feature.table,
                pooling=POOLINGS[feature.pooling],
                padding_id=feature.padding_id if feature.HasField("padding_id") else None,
            )
            for feature in message.features
        },
        assumed_pooling=frozenset(feature.name for feature in message.features if feature.pooling_assumed),
        revision=message.revision,
        placement=message.placement,
        isa=message.execution.isa,
        reduce_range=message.execution.reduce_range,
        graph=_decode_graph(message.graph) if message.HasField("graph") else None,
        keys={
            keys.name: KeysInfo(
                keys.kind, keys.count, keys.unknown_id if keys.HasField("unknown_id") else None, keys.nbytes
            )
            for keys in message.keys
        },
    )


def _encode_graph(graph: GraphInfo) -> pb.DescribeResponse.Graph:
    message = pb.DescribeResponse.Graph(
        runs_alone=graph.runs_alone, fault=graph.fault, id_limits=graph.id_limits
    )
    for entries, tensors in ((message.inputs, graph.inputs), (message.outputs, graph.outputs)):
        for name, info in tensors.items():
            shape = [{"free" if isinstance(size, str) else "fixed": size} for size in info.shape]
            entries.add(name=name, **asdict(info) | {"shape": shape})
    for name, layer in graph.dense.items():
        message.dense.add(name=name, **asdict(layer))
    return message


def _decode_graph(message: pb.DescribeResponse.Graph) -> GraphInfo:
    return GraphInfo(
        {entry.name: _decode_tensor(entry) for entry in message.inputs},
        {entry.name: _decode_tensor(entry) for entry in message.outputs},
        _decode_infos(DenseInfo, message.dense),
        runs_alone=message.runs_alone if message.HasField("runs_alone") else None,
        fault=message.fault if message.HasField("fault") else None,
        id_limits=dict(message.id_limits),
    )


def _decode_tensor(entry: pb.DescribeResponse.Graph.Tensor) -> TensorInfo:
    shape = tuple(size.free if size.HasField("free") else size.fixed for size in entry.shape)
    group = entry.group if entry.HasField("group") else None
    return TensorInfo(entry.dtype, shape, entry.ragged, entry.weighted, group, tuple(entry.keys))


def _decode_infos(info: type, entries: Any) -> dict[str, Any]:
    """A field that has a default is optional on the wire."""
    return {
        entry.name: info(
            **{
                f.name: getattr(entry, f.name)
                for f in fields(info)
                if f.default is MISSING or entry.HasField(f.name)
            }
        )
        for entry in entries
    }
