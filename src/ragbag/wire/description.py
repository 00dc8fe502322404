"""A model's description, to and from its message."""

from dataclasses import asdict, fields
from typing import Any

from ragbag.core.description import Description, Feature, LstmInfo, TableInfo
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import Limits
from ragbag.wire.requests import POOLINGS


def encode_description(
    description: Description, name: str, limits: Limits, workers: int
) -> pb.DescribeResponse:
    message = pb.DescribeResponse(
        revision=description.revision,
        execution=pb.Execution(isa=description.isa, reduce_range=description.reduce_range, workers=workers),
        model=name,
        limits=pb.DescribeResponse.Limits(
            max_message_bytes=limits.max_message_size,
            max_reply_bytes=limits.max_reply_size,
            max_ids=limits.max_ids,
            max_steps=limits.max_steps,
        ),
    )
    for key, table in description.tables.items():
        message.tables.add(name=key, **asdict(table))
    for key, lstm in description.lstms.items():
        message.lstms.add(name=key, **asdict(lstm))
    for key, feature in description.features.items():
        message.features.add(
            name=key,
            table=feature.table,
            pooling=POOLINGS.index(feature.pooling),
            pooling_assumed=key in description.assumed_pooling,
            padding_id=feature.padding_id,
        )
    return message


def decode_description(message: pb.DescribeResponse) -> Description:
    return Description(
        tables={table.name: TableInfo(**_values(TableInfo, table)) for table in message.tables},
        features={
            feature.name: Feature(
                feature.table,
                pooling=POOLINGS[feature.pooling],
                padding_id=feature.padding_id if feature.HasField("padding_id") else None,
            )
            for feature in message.features
        },
        lstms={lstm.name: LstmInfo(**_values(LstmInfo, lstm)) for lstm in message.lstms},
        assumed_pooling=frozenset(feature.name for feature in message.features if feature.pooling_assumed),
        revision=message.revision,
        isa=message.execution.isa,
        reduce_range=message.execution.reduce_range,
    )


def _values(info: Any, message: Any) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in fields(info)}
