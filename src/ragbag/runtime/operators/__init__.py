"""One module an operator: its validation, cost, reply size, slices and native backend."""

from ragbag.core.requests import EncodeRequest, LookupRequest, OperatorTable, ScoreRequest, TopKRequest
from ragbag.runtime.operators import encode, lookup, score, top_k
from ragbag.runtime.operators.base import OperatorSpec

OPERATORS = OperatorTable(
    {
        LookupRequest: OperatorSpec("lookup", lookup.native_lookup, lookup.slices, lookup.parallelism),
        EncodeRequest: OperatorSpec("encode", encode.NativeEncode, encode.slices, encode.parallelism),
        TopKRequest: OperatorSpec("top_k", top_k.NativeTopK, top_k.slices, top_k.parallelism),
        ScoreRequest: OperatorSpec("score", score.NativeScore, score.slices, score.parallelism),
    }
)
