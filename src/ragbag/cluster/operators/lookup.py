"""A lookup, cut into one for each shard and joined again. Shards pool before they answer."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ragbag.cluster.operators.base import RoutedJob, ShardContext, bag_of_each_id, local_ids, within
from ragbag.cluster.planner import Piece
from ragbag.core.arrays import Floats, Ints
from ragbag.core.description import Feature
from ragbag.core.ragged import KeyedRagged
from ragbag.core.requests import LookupRequest
from ragbag.core.results import LookupResult
from ragbag.runtime.operators.lookup import LookupChecker, blank_result, part_of


class _Route(LookupChecker):
    """What is the same for all requests with these keys and options."""

    def __init__(self, request: LookupRequest, context: ShardContext) -> None:
        super().__init__(request, context.model, context.costs)
        self.revision = context.model.revision
        self.pieces = [context.plan.pieces[feature.table] for feature in self.features]
        shards = {piece.shard for pieces in self.pieces for piece in pieces}
        self.only_shard = shards.pop() if len(shards) == 1 else None
        # Each piece of a split table answers a row for each bag. The reply has one of them.
        self.extra_bytes_a_bag = sum(
            4 * dim * (len(pieces) - 1)
            for dim, pooled, pieces in zip(self.layout.dims, self.layout.pooled, self.pieces, strict=True)
            if pooled
        )


class _Bags(NamedTuple):
    """One key's bags, as a shard gets them."""

    key: str
    pooling: str | None
    ids: Ints
    lengths: Ints
    weights: Floats | None


class _Share(NamedTuple):
    """The ids of a split table's feature that went to one shard."""

    shard: int
    chosen: NDArray[np.bool_]
    lengths: Ints


class RoutedLookup(RoutedJob):
    request: LookupRequest

    def __init__(self, request: LookupRequest, context: ShardContext) -> None:
        key = request.bags.keys, request.pooling, request.bags.weights is None, request.unweighted
        if (route := context.routes.get(key)) is None:
            route = _Route(request, context)
            context.routes.add(key, route, request)
        self.route: _Route = route
        checked, counts = self.route.check(request)
        self.counts: list[int] = counts
        super().__init__(checked)
        if route.only_shard is None:
            self.held_bytes = self.reply_bytes + request.bags.batch_size * route.extra_bytes_a_bag

    def scatter(self) -> dict[int, LookupRequest]:
        """A shard that holds none of the ids is not asked, so the request does not fail with it."""
        request, route, bags = self.request, self.route, self.request.bags
        if route.only_shard is not None:
            return {route.only_shard: request} if len(bags.values) else {}
        self._whole: list[tuple[str, int]] = []
        self._split: list[tuple[str, str | None, list[_Share]]] = []
        sent: defaultdict[int, list[_Bags]] = defaultdict(list)
        all_lengths = bags.lengths.reshape(len(bags.keys), bags.batch_size)
        for i, (key, stop) in enumerate(zip(bags.keys, accumulate(self.counts), strict=True)):
            if not self.counts[i]:
                continue
            span, feature, pieces = slice(stop - self.counts[i], stop), route.features[i], route.pieces[i]
            weights = None if bags.weights is None else bags.weights[span]
            own = _Bags(key, feature.pooling, bags.values[span], all_lengths[i], weights)
            if len(pieces) == 1:
                sent[pieces[0].shard].append(own)
                self._whole.append((key, pieces[0].shard))
            else:
                self._split.append((key, feature.pooling, _share_out(own, feature, pieces, sent)))
        return {shard: _joined(parts, request) for shard, parts in sent.items()}

    def gather(self, answers: Mapping[int, LookupResult]) -> LookupResult:
        route = self.route
        if route.only_shard in answers:
            (result,) = answers.values()
            result.revision = route.revision
            return result
        result = blank_result(route.layout, self.request.bags.batch_size, self.counts, route.revision)
        if answers:
            for key, shard in self._whole:
                result[key][:] = answers[shard][key]
            for key, pooling, shares in self._split:
                _combine(result[key], pooling, shares, [answers[share.shard][key] for share in shares])
        return result


def _share_out(
    bags: _Bags, feature: Feature, pieces: tuple[Piece, ...], sent: Mapping[int, list[_Bags]]
) -> list[_Share]:
    """Padding, and ids that are out of range, go to no shard, and so count for nothing."""
    shares, bag_of_id = [], bag_of_each_id(bags.lengths)
    pooling = "sum" if bags.pooling == "mean" else bags.pooling
    for piece in pieces:
        chosen = within(bags.ids, piece)
        if feature.padding_id is not None:
            chosen &= bags.ids != feature.padding_id
        if len(ids := local_ids(bags.ids, chosen, piece)):
            lengths = np.bincount(bag_of_id[chosen], minlength=len(bags.lengths))
            weights = None if bags.weights is None else bags.weights[chosen]
            sent[piece.shard].append(_Bags(bags.key, pooling, ids, lengths, weights))
            shares.append(_Share(piece.shard, chosen, lengths))
    return shares


def _joined(parts: list[_Bags], whole: LookupRequest) -> LookupRequest:
    keys, poolings, ids, lengths, weights = zip(*parts, strict=True)
    bags = KeyedRagged(
        keys,
        np.concatenate(ids),
        lengths=np.concatenate(lengths),
        weights=None if whole.bags.weights is None else np.concatenate(weights),
    )
    return part_of(whole, bags, poolings)


def _combine(out: Floats, pooling: str | None, shares: list[_Share], parts: list[Floats]) -> None:
    """`out` holds zeros. Parts combine in row order, so the result does not depend on who answered first."""
    if pooling == "none":
        for share, part in zip(shares, parts, strict=True):
            out[share.chosen] = part
        return
    counts = np.zeros((len(out), 1), np.int64)
    with np.errstate(over="ignore", invalid="ignore"):
        for share, part in zip(shares, parts, strict=True):
            lengths = share.lengths[:, None]
            if pooling == "max":
                # A shard answers zeros for a bag of which it got nothing, and those are no candidate.
                np.copyto(out, part, where=(lengths > 0) & ((counts == 0) | (part > out)))
            else:
                out += part
            counts += lengths
        if pooling == "mean":
            out /= np.maximum(counts, 1).astype(np.float32)
