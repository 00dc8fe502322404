"""One module an operator: its request and result as bytes, and the server's limits on it."""

from ragbag.core.requests import OperatorTable
from ragbag.wire.operators.encode import ENCODE
from ragbag.wire.operators.lookup import LOOKUP
from ragbag.wire.operators.score import SCORE
from ragbag.wire.operators.top_k import TOP_K

METHODS = (LOOKUP, ENCODE, TOP_K, SCORE)

METHOD_OF_REQUEST = OperatorTable({method.request_type: method for method in METHODS})
METHOD_OF_RESULT = OperatorTable({method.result_type: method for method in METHODS})
METHOD_OF_FIELD = {method.field: method for method in METHODS}
