"""How far a graph's outputs lie from the expected ones, over many requests."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ragbag.quant.measures import root_ratio, top_hits

Outputs: TypeAlias = Mapping[str, NDArray[Any]]

TOP = 10


class Difference:
    """Of one output. A NaN or an infinity counts for nothing if both sides have it, and else as infinite."""

    def __init__(self) -> None:
        self._wrong = self._whole = self.largest = 0.0
        self._hits = self._places = 0

    def add(self, expected: NDArray[Any], actual: NDArray[Any]) -> None:
        if expected.shape != actual.shape:
            self._wrong = self.largest = math.inf
            return
        exact, found = expected.astype(np.float64).ravel(), actual.astype(np.float64).ravel()
        alike = (exact == found) | (np.isnan(exact) & np.isnan(found))
        gaps = np.abs(found[~alike] - exact[~alike])
        gaps[np.isnan(gaps)] = math.inf
        self._wrong += float(np.square(gaps).sum())
        self._whole += float(np.square(exact[np.isfinite(exact)]).sum())
        self.largest = max(self.largest, float(gaps.max(initial=0)))

    def add_ranking(self, expected: NDArray[Any], actual: NDArray[Any]) -> None:
        """The candidates lie along a wide last axis, and otherwise along the rows of the request."""
        if expected.shape != actual.shape or expected.dtype.kind != "f" or expected.size <= TOP:
            return
        if expected.shape[-1] > TOP:
            lists = [each.reshape(-1, each.shape[-1]) for each in (expected, actual)]
        elif len(expected) > TOP:
            lists = [each.reshape(len(each), -1).T for each in (expected, actual)]
        else:
            return
        hits, places = top_hits(lists[0], lists[1], TOP)
        self._hits, self._places = self._hits + hits, self._places + places

    @property
    def error(self) -> float:
        return float(root_ratio(self._wrong, self._whole))

    @property
    def overlap(self) -> float | None:
        return self._hits / self._places if self._places else None


def output_errors(expected: Iterable[Outputs], actual: Iterable[Outputs]) -> dict[str, float]:
    """The relative L2 error of each output, given the answers to the same requests."""
    differences: dict[str, Difference] = {}
    for exact, found in zip(expected, actual, strict=True):
        for name in exact:
            differences.setdefault(name, Difference()).add(exact[name], found[name])
    return {name: difference.error for name, difference in differences.items()}
