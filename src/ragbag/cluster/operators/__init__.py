"""One module an operator: how the router shares a request among shards, and joins their answers."""

from collections.abc import Callable
from typing import Any

from ragbag.cluster.operators.base import RoutedJob, RouterContext
from ragbag.cluster.operators.encode import routed_encode
from ragbag.cluster.operators.lookup import RoutedLookup
from ragbag.cluster.operators.score import routed_score
from ragbag.cluster.operators.top_k import routed_top_k
from ragbag.core.requests import EncodeRequest, LookupRequest, OperatorTable, ScoreRequest, TopKRequest

ROUTED_JOBS: OperatorTable[Callable[[Any, RouterContext], RoutedJob]] = OperatorTable(
    {
        LookupRequest: RoutedLookup,
        EncodeRequest: routed_encode,
        TopKRequest: routed_top_k,
        ScoreRequest: routed_score,
    }
)
