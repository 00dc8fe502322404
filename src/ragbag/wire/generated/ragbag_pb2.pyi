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

class ElementType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ELEMENT_TYPE_UNSPECIFIED: _ClassVar[ElementType]
    ELEMENT_TYPE_FLOAT32: _ClassVar[ElementType]
    ELEMENT_TYPE_INT64: _ClassVar[ElementType]
    ELEMENT_TYPE_BOOL: _ClassVar[ElementType]
    ELEMENT_TYPE_INT32: _ClassVar[ElementType]
    ELEMENT_TYPE_FLOAT64: _ClassVar[ElementType]
    ELEMENT_TYPE_FLOAT16: _ClassVar[ElementType]
    ELEMENT_TYPE_INT8: _ClassVar[ElementType]
    ELEMENT_TYPE_INT16: _ClassVar[ElementType]
    ELEMENT_TYPE_UINT8: _ClassVar[ElementType]
    ELEMENT_TYPE_UINT16: _ClassVar[ElementType]
    ELEMENT_TYPE_UINT32: _ClassVar[ElementType]
    ELEMENT_TYPE_UINT64: _ClassVar[ElementType]
    ELEMENT_TYPE_KEYS: _ClassVar[ElementType]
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
ELEMENT_TYPE_UNSPECIFIED: ElementType
ELEMENT_TYPE_FLOAT32: ElementType
ELEMENT_TYPE_INT64: ElementType
ELEMENT_TYPE_BOOL: ElementType
ELEMENT_TYPE_INT32: ElementType
ELEMENT_TYPE_FLOAT64: ElementType
ELEMENT_TYPE_FLOAT16: ElementType
ELEMENT_TYPE_INT8: ElementType
ELEMENT_TYPE_INT16: ElementType
ELEMENT_TYPE_UINT8: ElementType
ELEMENT_TYPE_UINT16: ElementType
ELEMENT_TYPE_UINT32: ElementType
ELEMENT_TYPE_UINT64: ElementType
ELEMENT_TYPE_KEYS: ElementType

class Integers(_message.Message):
    __slots__ = ("values", "raw_int32", "raw_int64", "unsigned_values", "strings", "parts", "packed")
    class Packed(_message.Message):
        __slots__ = ("forms", "numbers", "text")
        FORMS_FIELD_NUMBER: _ClassVar[int]
        NUMBERS_FIELD_NUMBER: _ClassVar[int]
        TEXT_FIELD_NUMBER: _ClassVar[int]
        forms: bytes
        numbers: bytes
        text: bytes
        def __init__(self, forms: _Optional[bytes] = ..., numbers: _Optional[bytes] = ..., text: _Optional[bytes] = ...) -> None: ...
    VALUES_FIELD_NUMBER: _ClassVar[int]
    RAW_INT32_FIELD_NUMBER: _ClassVar[int]
    RAW_INT64_FIELD_NUMBER: _ClassVar[int]
    UNSIGNED_VALUES_FIELD_NUMBER: _ClassVar[int]
    STRINGS_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    PACKED_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[int]
    raw_int32: bytes
    raw_int64: bytes
    unsigned_values: _containers.RepeatedScalarFieldContainer[int]
    strings: _containers.RepeatedScalarFieldContainer[str]
    parts: _containers.RepeatedCompositeFieldContainer[Integers]
    packed: Integers.Packed
    def __init__(self, values: _Optional[_Iterable[int]] = ..., raw_int32: _Optional[bytes] = ..., raw_int64: _Optional[bytes] = ..., unsigned_values: _Optional[_Iterable[int]] = ..., strings: _Optional[_Iterable[str]] = ..., parts: _Optional[_Iterable[_Union[Integers, _Mapping]]] = ..., packed: _Optional[_Union[Integers.Packed, _Mapping]] = ...) -> None: ...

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
    __slots__ = ("model", "revision", "lstm", "lengths", "table", "ids", "vectors", "initial_h", "initial_c", "return_sequences", "out_of_range")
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
    OUT_OF_RANGE_FIELD_NUMBER: _ClassVar[int]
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
    out_of_range: OutOfRange
    def __init__(self, model: _Optional[str] = ..., revision: _Optional[str] = ..., lstm: _Optional[str] = ..., lengths: _Optional[_Union[Integers, _Mapping]] = ..., table: _Optional[str] = ..., ids: _Optional[_Union[Integers, _Mapping]] = ..., vectors: _Optional[_Union[Floats, _Mapping]] = ..., initial_h: _Optional[_Union[Floats, _Mapping]] = ..., initial_c: _Optional[_Union[Floats, _Mapping]] = ..., return_sequences: bool = ..., out_of_range: _Optional[_Union[OutOfRange, str]] = ...) -> None: ...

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
    __slots__ = ("model", "revision", "table", "queries", "k", "metric", "exclude_ids", "exclude_lengths", "allow_ids", "allow_mask", "bias", "out_of_range", "graph_inputs")
    class Mask(_message.Message):
        __slots__ = ("rows", "bits")
        ROWS_FIELD_NUMBER: _ClassVar[int]
        BITS_FIELD_NUMBER: _ClassVar[int]
        rows: int
        bits: bytes
        def __init__(self, rows: _Optional[int] = ..., bits: _Optional[bytes] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_IDS_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_LENGTHS_FIELD_NUMBER: _ClassVar[int]
    ALLOW_IDS_FIELD_NUMBER: _ClassVar[int]
    ALLOW_MASK_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    OUT_OF_RANGE_FIELD_NUMBER: _ClassVar[int]
    GRAPH_INPUTS_FIELD_NUMBER: _ClassVar[int]
    model: str
    revision: str
    table: str
    queries: Floats
    k: int
    metric: Metric
    exclude_ids: Integers
    exclude_lengths: Integers
    allow_ids: Integers
    allow_mask: TopKRequest.Mask
    bias: str
    out_of_range: OutOfRange
    graph_inputs: ScoreRequest
    def __init__(self, model: _Optional[str] = ..., revision: _Optional[str] = ..., table: _Optional[str] = ..., queries: _Optional[_Union[Floats, _Mapping]] = ..., k: _Optional[int] = ..., metric: _Optional[_Union[Metric, str]] = ..., exclude_ids: _Optional[_Union[Integers, _Mapping]] = ..., exclude_lengths: _Optional[_Union[Integers, _Mapping]] = ..., allow_ids: _Optional[_Union[Integers, _Mapping]] = ..., allow_mask: _Optional[_Union[TopKRequest.Mask, _Mapping]] = ..., bias: _Optional[str] = ..., out_of_range: _Optional[_Union[OutOfRange, str]] = ..., graph_inputs: _Optional[_Union[ScoreRequest, _Mapping]] = ...) -> None: ...

class TopKResponse(_message.Message):
    __slots__ = ("revision", "execution", "ids", "lengths", "scores", "key_kind", "unsigned_ids", "string_ids")
    REVISION_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    KEY_KIND_FIELD_NUMBER: _ClassVar[int]
    UNSIGNED_IDS_FIELD_NUMBER: _ClassVar[int]
    STRING_IDS_FIELD_NUMBER: _ClassVar[int]
    revision: str
    execution: Execution
    ids: _containers.RepeatedScalarFieldContainer[int]
    lengths: _containers.RepeatedScalarFieldContainer[int]
    scores: bytes
    key_kind: str
    unsigned_ids: _containers.RepeatedScalarFieldContainer[int]
    string_ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, revision: _Optional[str] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., ids: _Optional[_Iterable[int]] = ..., lengths: _Optional[_Iterable[int]] = ..., scores: _Optional[bytes] = ..., key_kind: _Optional[str] = ..., unsigned_ids: _Optional[_Iterable[int]] = ..., string_ids: _Optional[_Iterable[str]] = ...) -> None: ...

class Input(_message.Message):
    __slots__ = ("name", "shape", "floats", "ints", "bools", "lengths", "weights", "keys", "packed", "ids")
    class Packed(_message.Message):
        __slots__ = ("type", "rank", "lengths_type", "weighted")
        TYPE_FIELD_NUMBER: _ClassVar[int]
        RANK_FIELD_NUMBER: _ClassVar[int]
        LENGTHS_TYPE_FIELD_NUMBER: _ClassVar[int]
        WEIGHTED_FIELD_NUMBER: _ClassVar[int]
        type: ElementType
        rank: int
        lengths_type: ElementType
        weighted: bool
        def __init__(self, type: _Optional[_Union[ElementType, str]] = ..., rank: _Optional[int] = ..., lengths_type: _Optional[_Union[ElementType, str]] = ..., weighted: bool = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    INTS_FIELD_NUMBER: _ClassVar[int]
    BOOLS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PACKED_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    floats: _containers.RepeatedScalarFieldContainer[float]
    ints: _containers.RepeatedScalarFieldContainer[int]
    bools: _containers.RepeatedScalarFieldContainer[bool]
    lengths: _containers.RepeatedScalarFieldContainer[int]
    weights: _containers.RepeatedScalarFieldContainer[float]
    keys: _containers.RepeatedScalarFieldContainer[str]
    packed: Input.Packed
    ids: Integers
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., floats: _Optional[_Iterable[float]] = ..., ints: _Optional[_Iterable[int]] = ..., bools: _Optional[_Iterable[bool]] = ..., lengths: _Optional[_Iterable[int]] = ..., weights: _Optional[_Iterable[float]] = ..., keys: _Optional[_Iterable[str]] = ..., packed: _Optional[_Union[Input.Packed, _Mapping]] = ..., ids: _Optional[_Union[Integers, _Mapping]] = ...) -> None: ...

class ScoreRequest(_message.Message):
    __slots__ = ("packed_values", "packed_sizes", "inputs", "shared", "model", "revision", "out_of_range")
    PACKED_VALUES_FIELD_NUMBER: _ClassVar[int]
    PACKED_SIZES_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    OUT_OF_RANGE_FIELD_NUMBER: _ClassVar[int]
    packed_values: bytes
    packed_sizes: _containers.RepeatedScalarFieldContainer[int]
    inputs: _containers.RepeatedCompositeFieldContainer[Input]
    shared: _containers.RepeatedCompositeFieldContainer[Input]
    model: str
    revision: str
    out_of_range: OutOfRange
    def __init__(self, packed_values: _Optional[bytes] = ..., packed_sizes: _Optional[_Iterable[int]] = ..., inputs: _Optional[_Iterable[_Union[Input, _Mapping]]] = ..., shared: _Optional[_Iterable[_Union[Input, _Mapping]]] = ..., model: _Optional[str] = ..., revision: _Optional[str] = ..., out_of_range: _Optional[_Union[OutOfRange, str]] = ...) -> None: ...

class ScoreResponse(_message.Message):
    __slots__ = ("revision", "execution", "outputs")
    class Output(_message.Message):
        __slots__ = ("name", "shape", "type", "floats", "ints", "bools")
        NAME_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        TYPE_FIELD_NUMBER: _ClassVar[int]
        FLOATS_FIELD_NUMBER: _ClassVar[int]
        INTS_FIELD_NUMBER: _ClassVar[int]
        BOOLS_FIELD_NUMBER: _ClassVar[int]
        name: str
        shape: _containers.RepeatedScalarFieldContainer[int]
        type: ElementType
        floats: _containers.RepeatedScalarFieldContainer[float]
        ints: _containers.RepeatedScalarFieldContainer[int]
        bools: _containers.RepeatedScalarFieldContainer[bool]
        def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., type: _Optional[_Union[ElementType, str]] = ..., floats: _Optional[_Iterable[float]] = ..., ints: _Optional[_Iterable[int]] = ..., bools: _Optional[_Iterable[bool]] = ...) -> None: ...
    REVISION_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    revision: str
    execution: Execution
    outputs: _containers.RepeatedCompositeFieldContainer[ScoreResponse.Output]
    def __init__(self, revision: _Optional[str] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., outputs: _Optional[_Iterable[_Union[ScoreResponse.Output, _Mapping]]] = ...) -> None: ...

class ListModelsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListModelsResponse(_message.Message):
    __slots__ = ("models",)
    class Model(_message.Message):
        __slots__ = ("name", "revision")
        NAME_FIELD_NUMBER: _ClassVar[int]
        REVISION_FIELD_NUMBER: _ClassVar[int]
        name: str
        revision: str
        def __init__(self, name: _Optional[str] = ..., revision: _Optional[str] = ...) -> None: ...
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[ListModelsResponse.Model]
    def __init__(self, models: _Optional[_Iterable[_Union[ListModelsResponse.Model, _Mapping]]] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("model", "revision")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    model: str
    revision: str
    def __init__(self, model: _Optional[str] = ..., revision: _Optional[str] = ...) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("revision", "execution", "model", "tables", "features", "lstms", "limits", "graph", "grus", "keys", "placement")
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
    class Keys(_message.Message):
        __slots__ = ("name", "kind", "count", "unknown_id", "nbytes")
        NAME_FIELD_NUMBER: _ClassVar[int]
        KIND_FIELD_NUMBER: _ClassVar[int]
        COUNT_FIELD_NUMBER: _ClassVar[int]
        UNKNOWN_ID_FIELD_NUMBER: _ClassVar[int]
        NBYTES_FIELD_NUMBER: _ClassVar[int]
        name: str
        kind: str
        count: int
        unknown_id: int
        nbytes: int
        def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., count: _Optional[int] = ..., unknown_id: _Optional[int] = ..., nbytes: _Optional[int] = ...) -> None: ...
    class Lstm(_message.Message):
        __slots__ = ("name", "input_size", "hidden_size", "num_layers", "bidirectional", "proj_size", "bias", "dtype", "nbytes", "cell")
        NAME_FIELD_NUMBER: _ClassVar[int]
        INPUT_SIZE_FIELD_NUMBER: _ClassVar[int]
        HIDDEN_SIZE_FIELD_NUMBER: _ClassVar[int]
        NUM_LAYERS_FIELD_NUMBER: _ClassVar[int]
        BIDIRECTIONAL_FIELD_NUMBER: _ClassVar[int]
        PROJ_SIZE_FIELD_NUMBER: _ClassVar[int]
        BIAS_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        NBYTES_FIELD_NUMBER: _ClassVar[int]
        CELL_FIELD_NUMBER: _ClassVar[int]
        name: str
        input_size: int
        hidden_size: int
        num_layers: int
        bidirectional: bool
        proj_size: int
        bias: bool
        dtype: str
        nbytes: int
        cell: str
        def __init__(self, name: _Optional[str] = ..., input_size: _Optional[int] = ..., hidden_size: _Optional[int] = ..., num_layers: _Optional[int] = ..., bidirectional: bool = ..., proj_size: _Optional[int] = ..., bias: bool = ..., dtype: _Optional[str] = ..., nbytes: _Optional[int] = ..., cell: _Optional[str] = ...) -> None: ...
    class Graph(_message.Message):
        __slots__ = ("inputs", "outputs", "dense", "runs_alone", "fault", "id_limits")
        class Size(_message.Message):
            __slots__ = ("fixed", "free")
            FIXED_FIELD_NUMBER: _ClassVar[int]
            FREE_FIELD_NUMBER: _ClassVar[int]
            fixed: int
            free: str
            def __init__(self, fixed: _Optional[int] = ..., free: _Optional[str] = ...) -> None: ...
        class Tensor(_message.Message):
            __slots__ = ("name", "dtype", "shape", "ragged", "weighted", "group", "keys")
            NAME_FIELD_NUMBER: _ClassVar[int]
            DTYPE_FIELD_NUMBER: _ClassVar[int]
            SHAPE_FIELD_NUMBER: _ClassVar[int]
            RAGGED_FIELD_NUMBER: _ClassVar[int]
            WEIGHTED_FIELD_NUMBER: _ClassVar[int]
            GROUP_FIELD_NUMBER: _ClassVar[int]
            KEYS_FIELD_NUMBER: _ClassVar[int]
            name: str
            dtype: str
            shape: _containers.RepeatedCompositeFieldContainer[DescribeResponse.Graph.Size]
            ragged: bool
            weighted: bool
            group: str
            keys: _containers.RepeatedScalarFieldContainer[str]
            def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[_Union[DescribeResponse.Graph.Size, _Mapping]]] = ..., ragged: bool = ..., weighted: bool = ..., group: _Optional[str] = ..., keys: _Optional[_Iterable[str]] = ...) -> None: ...
        class Dense(_message.Message):
            __slots__ = ("name", "inputs", "outputs", "dtype", "nbytes")
            NAME_FIELD_NUMBER: _ClassVar[int]
            INPUTS_FIELD_NUMBER: _ClassVar[int]
            OUTPUTS_FIELD_NUMBER: _ClassVar[int]
            DTYPE_FIELD_NUMBER: _ClassVar[int]
            NBYTES_FIELD_NUMBER: _ClassVar[int]
            name: str
            inputs: int
            outputs: int
            dtype: str
            nbytes: int
            def __init__(self, name: _Optional[str] = ..., inputs: _Optional[int] = ..., outputs: _Optional[int] = ..., dtype: _Optional[str] = ..., nbytes: _Optional[int] = ...) -> None: ...
        class IdLimitsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: int
            def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
        INPUTS_FIELD_NUMBER: _ClassVar[int]
        OUTPUTS_FIELD_NUMBER: _ClassVar[int]
        DENSE_FIELD_NUMBER: _ClassVar[int]
        RUNS_ALONE_FIELD_NUMBER: _ClassVar[int]
        FAULT_FIELD_NUMBER: _ClassVar[int]
        ID_LIMITS_FIELD_NUMBER: _ClassVar[int]
        inputs: _containers.RepeatedCompositeFieldContainer[DescribeResponse.Graph.Tensor]
        outputs: _containers.RepeatedCompositeFieldContainer[DescribeResponse.Graph.Tensor]
        dense: _containers.RepeatedCompositeFieldContainer[DescribeResponse.Graph.Dense]
        runs_alone: str
        fault: str
        id_limits: _containers.ScalarMap[str, int]
        def __init__(self, inputs: _Optional[_Iterable[_Union[DescribeResponse.Graph.Tensor, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[DescribeResponse.Graph.Tensor, _Mapping]]] = ..., dense: _Optional[_Iterable[_Union[DescribeResponse.Graph.Dense, _Mapping]]] = ..., runs_alone: _Optional[str] = ..., fault: _Optional[str] = ..., id_limits: _Optional[_Mapping[str, int]] = ...) -> None: ...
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
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    GRUS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    revision: str
    execution: Execution
    model: str
    tables: _containers.RepeatedCompositeFieldContainer[DescribeResponse.Table]
    features: _containers.RepeatedCompositeFieldContainer[DescribeResponse.Feature]
    lstms: _containers.RepeatedCompositeFieldContainer[DescribeResponse.Lstm]
    limits: DescribeResponse.Limits
    graph: DescribeResponse.Graph
    grus: _containers.RepeatedCompositeFieldContainer[DescribeResponse.Lstm]
    keys: _containers.RepeatedCompositeFieldContainer[DescribeResponse.Keys]
    placement: str
    def __init__(self, revision: _Optional[str] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., model: _Optional[str] = ..., tables: _Optional[_Iterable[_Union[DescribeResponse.Table, _Mapping]]] = ..., features: _Optional[_Iterable[_Union[DescribeResponse.Feature, _Mapping]]] = ..., lstms: _Optional[_Iterable[_Union[DescribeResponse.Lstm, _Mapping]]] = ..., limits: _Optional[_Union[DescribeResponse.Limits, _Mapping]] = ..., graph: _Optional[_Union[DescribeResponse.Graph, _Mapping]] = ..., grus: _Optional[_Iterable[_Union[DescribeResponse.Lstm, _Mapping]]] = ..., keys: _Optional[_Iterable[_Union[DescribeResponse.Keys, _Mapping]]] = ..., placement: _Optional[str] = ...) -> None: ...

class StreamRequest(_message.Message):
    __slots__ = ("calls", "cancel")
    CALLS_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedCompositeFieldContainer[Call]
    cancel: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, calls: _Optional[_Iterable[_Union[Call, _Mapping]]] = ..., cancel: _Optional[_Iterable[int]] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("id", "timeout_micros", "max_reply_bytes", "lookup", "encode", "top_k", "score")
    ID_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MICROS_FIELD_NUMBER: _ClassVar[int]
    MAX_REPLY_BYTES_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_FIELD_NUMBER: _ClassVar[int]
    ENCODE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    id: int
    timeout_micros: int
    max_reply_bytes: int
    lookup: LookupRequest
    encode: EncodeRequest
    top_k: TopKRequest
    score: ScoreRequest
    def __init__(self, id: _Optional[int] = ..., timeout_micros: _Optional[int] = ..., max_reply_bytes: _Optional[int] = ..., lookup: _Optional[_Union[LookupRequest, _Mapping]] = ..., encode: _Optional[_Union[EncodeRequest, _Mapping]] = ..., top_k: _Optional[_Union[TopKRequest, _Mapping]] = ..., score: _Optional[_Union[ScoreRequest, _Mapping]] = ...) -> None: ...

class StreamResponse(_message.Message):
    __slots__ = ("answers",)
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.RepeatedCompositeFieldContainer[Answer]
    def __init__(self, answers: _Optional[_Iterable[_Union[Answer, _Mapping]]] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("id", "error", "lookup", "encode", "top_k", "score")
    ID_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_FIELD_NUMBER: _ClassVar[int]
    ENCODE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    id: int
    error: Error
    lookup: LookupResponse
    encode: EncodeResponse
    top_k: TopKResponse
    score: ScoreResponse
    def __init__(self, id: _Optional[int] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., lookup: _Optional[_Union[LookupResponse, _Mapping]] = ..., encode: _Optional[_Union[EncodeResponse, _Mapping]] = ..., top_k: _Optional[_Union[TopKResponse, _Mapping]] = ..., score: _Optional[_Union[ScoreResponse, _Mapping]] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "reason", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    reason: str
    message: str
    def __init__(self, code: _Optional[int] = ..., reason: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...
