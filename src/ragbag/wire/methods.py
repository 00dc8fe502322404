"""The names by which both ends know the service."""

from typing import NamedTuple

from ragbag.core.requests import EncodeRequest, LookupRequest, TopKRequest

SERVICE = "ragbag.v1.Recommender"
REASON_KEY = "ragbag-reason"
MAX_MESSAGE_KEY = "ragbag-max-message-bytes"


class Method(NamedTuple):
    rpc: str
    # Its field in a stream's Call and Answer.
    field: str
    number: int


LOOKUP = Method("Lookup", "lookup", 4)
ENCODE = Method("Encode", "encode", 5)
TOP_K = Method("TopK", "top_k", 6)
METHODS = (LOOKUP, ENCODE, TOP_K)

METHOD_OF_REQUEST: dict[type, Method] = {LookupRequest: LOOKUP, EncodeRequest: ENCODE, TopKRequest: TOP_K}
METHOD_OF_FIELD = {method.field: method for method in METHODS}
