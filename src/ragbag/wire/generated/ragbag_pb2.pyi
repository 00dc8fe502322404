from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Pooling(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    POOLING_DEFAULT: _ClassVar[Pooling]
    POOLING_SUM: _ClassVar[Pooling]
    POOLING_MEAN: _ClassVar[Pooling]
    POOLING_MAX: _ClassVar[Pooling]
    POOLING_NONE: _ClassVar[Pooling]

class OutOfRange(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OUT_OF_RANGE_DEFAULT: _ClassVar[OutOfRange]
    OUT_OF_RANGE_ERROR: _ClassVar[OutOfRange]
    OUT_OF_RANGE_SKIP: _ClassVar[OutOfRange]

class Metric(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    METRIC_DEFAULT: _ClassVar[Metric]
    METRIC_DOT: _ClassVar[Metric]
    METRIC_COSINE: _ClassVar[Metric]
POOLING_DEFAULT: Pooling
POOLING_SUM: Pooling
POOLING_MEAN: Pooling
POOLING_MAX: Pooling
POOLING_NONE: Pooling
OUT_OF_RANGE_DEFAULT: OutOfRange
OUT_OF_RANGE_ERROR: OutOfRange
OUT_OF_RANGE_SKIP: OutOfRange
METRIC_DEFAULT: Metric
METRIC_DOT: Metric
METRIC_COSINE: Metric

class Integers(_message.Message):
    __slots__ = ("values", "raw_int32", "raw_int64")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    RAW_INT32_FIELD_NUMBER: _ClassVar[int]
    RAW_INT64_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[int]
    raw_int32: bytes
    raw_int64: bytes
    def __init__(self, values: _Optional[_Iterable[int]] = ..., raw_int32: _Optional[bytes] = ..., raw_int64: _Optional[bytes] = ...) -> None: ...

class Floats(_message.Message):
    __slots__ = ("values", "raw", "shape")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    raw: bytes
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, values: _Optional[_Iterable[float]] = ..., raw: _Optional[bytes] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Execution(_message.Message):
    __slots__ = ("isa", "reduce_range", "batched_requests", "workers")
    ISA_FIELD_NUMBER: _ClassVar[int]
    REDUCE_RANGE_FIELD_NUMBER: _ClassVar[int]
    BATCHED_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    isa: str
    reduce_range: bool
    batched_requests: int
    workers: int
    def __init__(self, isa: _Optional[str] = ..., reduce_range: bool = ..., batched_requests: _Optional[int] = ..., workers: _Optional[int] = ...) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ("ids", "lengths", "weights", "features", "unweighted", "pooling", "out_of_range", "model", "revision")
    IDS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    UNWEIGHTED_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    OUT_OF_RANGE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    ids: Integers
    lengths: Integers
    weights: Floats
    features: _containers.RepeatedScalarFieldContainer[str]
    unweighted: _containers.RepeatedScalarFieldContainer[str]
    pooling: _containers.RepeatedScalarFieldContainer[Pooling]
    out_of_range: OutOfRange
    model: str
    revision: str
    def __init__(self, ids: _Optional[_Union[Integers, _Mapping]] = ..., lengths: _Optional[_Union[Integers, _Mapping]] = ..., weights: _Optional[_Union[Floats, _Mapping]] = ..., features: _Optional[_Iterable[str]] = ..., unweighted: _Optional[_Iterable[str]] = ..., pooling: _Optional[_Iterable[_Union[Pooling, str]]] = ..., out_of_range: _Optional[_Union[OutOfRange, str]] = ..., model: _Optional[str] = ..., revision: _Optional[str] = ...) -> None: ...

class LookupResponse(_message.Message):
    __slots__ = ("revision", "execution", "batch_size", "dims", "unpooled", "unpooled_rows", "values")
    REVISION_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    UNPOOLED_FIELD_NUMBER: _ClassVar[int]
    UNPOOLED_ROWS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    revision: str
    execution: Execution
    batch_size: int
    dims: _containers.RepeatedScalarFieldContainer[int]
    unpooled: _containers.RepeatedScalarFieldContainer[int]
    unpooled_rows: _containers.RepeatedScalarFieldContainer[int]
    values: bytes
    def __init__(self, revision: _Optional[str] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., batch_size: _Optional[int] = ..., dims: _Optional[_Iterable[int]] = ..., unpooled: _Optional[_Iterable[int]] = ..., unpooled_rows: _Optional[_Iterable[int]] = ..., values: _Optional[bytes] = ...) -> None: ...

class EncodeRequest(_message.Message):
    __slots__ = ("model", "revision", "lstm", "lengths", "table", "ids", "vectors", "initial_h", "initial_c", "return_sequences")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    LSTM_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    VECTORS_FIELD_NUMBER: _ClassVar[int]
    INITIAL_H_FIELD_NUMBER: _ClassVar[int]
    INITIAL_C_FIELD_NUMBER: _ClassVar[int]
    RETURN_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    model: str
    revision: str
    lstm: str
    lengths: Integers
    table: str
    ids: Integers
    vectors: Floats
    initial_h: Floats
    initial_c: Floats
    return_sequences: bool
    def __init__(self, model: _Optional[str] = ..., revision: _Optional[str] = ..., lstm: _Optional[str] = ..., lengths: _Optional[_Union[Integers, _Mapping]] = ..., table: _Optional[str] = ..., ids: _Optional[_Union[Integers, _Mapping]] = ..., vectors: _Optional[_Union[Floats, _Mapping]] = ..., initial_h: _Optional[_Union[Floats, _Mapping]] = ..., initial_c: _Optional[_Union[Floats, _Mapping]] = ..., return_sequences: bool = ...) -> None: ...

class EncodeResponse(_message.Message):
    __slots__ = ("revision", "execution", "h", "c", "output")
    REVISION_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    H_FIELD_NUMBER: _ClassVar[int]
    C_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    revision: str
    execution: Execution
    h: Floats
    c: Floats
    output: Floats
    def __init__(self, revision: _Optional[str] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., h: _Optional[_Union[Floats, _Mapping]] = ..., c: _Optional[_Union[Floats, _Mapping]] = ..., output: _Optional[_Union[Floats, _Mapping]] = ...) -> None: ...

class TopKRequest(_message.Message):
    __slots__ = ("model", "revision", "table", "queries", "k", "metric", "exclude_ids", "exclude_lengths")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_IDS_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_LENGTHS_FIELD_NUMBER: _ClassVar[int]
    model: str
    revision: str
    table: str
    queries: Floats
    k: int
    metric: Metric
    exclude_ids: Integers
    exclude_lengths: Integers
    def __init__(self, model: _Optional[str] = ..., revision: _Optional[str] = ..., table: _Optional[str] = ..., queries: _Optional[_Union[Floats, _Mapping]] = ..., k: _Optional[int] = ..., metric: _Optional[_Union[Metric, str]] = ..., exclude_ids: _Optional[_Union[Integers, _Mapping]] = ..., exclude_lengths: _Optional[_Union[Integers, _Mapping]] = ...) -> None: ...

class TopKResponse(_message.Message):
    __slots__ = ("revision", "execution", "ids", "lengths", "scores")
    REVISION_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    revision: str
    execution: Execution
    ids: _containers.RepeatedScalarFieldContainer[int]
    lengths: _containers.RepeatedScalarFieldContainer[int]
    scores: bytes
    def __init__(self, revision: _Optional[str] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., ids: _Optional[_Iterable[int]] = ..., lengths: _Optional[_Iterable[int]] = ..., scores: _Optional[bytes] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("model", "revision")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    model: str
    revision: str
    def __init__(self, model: _Optional[str] = ..., revision: _Optional[str] = ...) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("revision", "execution", "model", "tables", "features", "lstms", "limits")
    class Table(_message.Message):
        __slots__ = ("name", "rows", "dim", "dtype", "nbytes")
        NAME_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        DIM_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        NBYTES_FIELD_NUMBER: _ClassVar[int]
        name: str
        rows: int
        dim: int
        dtype: str
        nbytes: int
        def __init__(self, name: _Optional[str] = ..., rows: _Optional[int] = ..., dim: _Optional[int] = ..., dtype: _Optional[str] = ..., nbytes: _Optional[int] = ...) -> None: ...
    class Feature(_message.Message):
        __slots__ = ("name", "table", "pooling", "pooling_assumed", "padding_id")
        NAME_FIELD_NUMBER: _ClassVar[int]
        TABLE_FIELD_NUMBER: _ClassVar[int]
        POOLING_FIELD_NUMBER: _ClassVar[int]
        POOLING_ASSUMED_FIELD_NUMBER: _ClassVar[int]
        PADDING_ID_FIELD_NUMBER: _ClassVar[int]
        name: str
        table: str
        pooling: Pooling
        pooling_assumed: bool
        padding_id: int
        def __init__(self, name: _Optional[str] = ..., table: _Optional[str] = ..., pooling: _Optional[_Union[Pooling, str]] = ..., pooling_assumed: bool = ..., padding_id: _Optional[int] = ...) -> None: ...
    class Lstm(_message.Message):
        __slots__ = ("name", "input_size", "hidden_size", "num_layers", "bidirectional", "proj_size", "bias", "dtype", "nbytes")
        NAME_FIELD_NUMBER: _ClassVar[int]
        INPUT_SIZE_FIELD_NUMBER: _ClassVar[int]
        HIDDEN_SIZE_FIELD_NUMBER: _ClassVar[int]
        NUM_LAYERS_FIELD_NUMBER: _ClassVar[int]
        BIDIRECTIONAL_FIELD_NUMBER: _ClassVar[int]
        PROJ_SIZE_FIELD_NUMBER: _ClassVar[int]
        BIAS_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        NBYTES_FIELD_NUMBER: _ClassVar[int]
        name: str
        input_size: int
        hidden_size: int
        num_layers: int
        bidirectional: bool
        proj_size: int
        bias: bool
        dtype: str
        nbytes: int
        def __init__(self, name: _Optional[str] = ..., input_size: _Optional[int] = ..., hidden_size: _Optional[int] = ..., num_layers: _Optional[int] = ..., bidirectional: bool = ..., proj_size: _Optional[int] = ..., bias: bool = ..., dtype: _Optional[str] = ..., nbytes: _Optional[int] = ...) -> None: ...
    class Limits(_message.Message):
        __slots__ = ("max_message_bytes", "max_reply_bytes", "max_ids", "max_steps")
        MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
        MAX_REPLY_BYTES_FIELD_NUMBER: _ClassVar[int]
        MAX_IDS_FIELD_NUMBER: _ClassVar[int]
        MAX_STEPS_FIELD_NUMBER: _ClassVar[int]
        max_message_bytes: int
        max_reply_bytes: int
        max_ids: int
        max_steps: int
        def __init__(self, max_message_bytes: _Optional[int] = ..., max_reply_bytes: _Optional[int] = ..., max_ids: _Optional[int] = ..., max_steps: _Optional[int] = ...) -> None: ...
    REVISION_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    LSTMS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    revision: str
    execution: Execution
    model: str
    tables: _containers.RepeatedCompositeFieldContainer[DescribeResponse.Table]
    features: _containers.RepeatedCompositeFieldContainer[DescribeResponse.Feature]
    lstms: _containers.RepeatedCompositeFieldContainer[DescribeResponse.Lstm]
    limits: DescribeResponse.Limits
    def __init__(self, revision: _Optional[str] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., model: _Optional[str] = ..., tables: _Optional[_Iterable[_Union[DescribeResponse.Table, _Mapping]]] = ..., features: _Optional[_Iterable[_Union[DescribeResponse.Feature, _Mapping]]] = ..., lstms: _Optional[_Iterable[_Union[DescribeResponse.Lstm, _Mapping]]] = ..., limits: _Optional[_Union[DescribeResponse.Limits, _Mapping]] = ...) -> None: ...

class StreamRequest(_message.Message):
    __slots__ = ("calls", "cancel")
    CALLS_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedCompositeFieldContainer[Call]
    cancel: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, calls: _Optional[_Iterable[_Union[Call, _Mapping]]] = ..., cancel: _Optional[_Iterable[int]] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("id", "timeout_micros", "max_reply_bytes", "lookup", "encode", "top_k")
    ID_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MICROS_FIELD_NUMBER: _ClassVar[int]
    MAX_REPLY_BYTES_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_FIELD_NUMBER: _ClassVar[int]
    ENCODE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    id: int
    timeout_micros: int
    max_reply_bytes: int
    lookup: LookupRequest
    encode: EncodeRequest
    top_k: TopKRequest
    def __init__(self, id: _Optional[int] = ..., timeout_micros: _Optional[int] = ..., max_reply_bytes: _Optional[int] = ..., lookup: _Optional[_Union[LookupRequest, _Mapping]] = ..., encode: _Optional[_Union[EncodeRequest, _Mapping]] = ..., top_k: _Optional[_Union[TopKRequest, _Mapping]] = ...) -> None: ...

class StreamResponse(_message.Message):
    __slots__ = ("answers",)
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.RepeatedCompositeFieldContainer[Answer]
    def __init__(self, answers: _Optional[_Iterable[_Union[Answer, _Mapping]]] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("id", "error", "lookup", "encode", "top_k")
    ID_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_FIELD_NUMBER: _ClassVar[int]
    ENCODE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    id: int
    error: Error
    lookup: LookupResponse
    encode: EncodeResponse
    top_k: TopKResponse
    def __init__(self, id: _Optional[int] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., lookup: _Optional[_Union[LookupResponse, _Mapping]] = ..., encode: _Optional[_Union[EncodeResponse, _Mapping]] = ..., top_k: _Optional[_Union[TopKResponse, _Mapping]] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "reason", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    reason: str
    message: str
    def __init__(self, code: _Optional[int] = ..., reason: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...
