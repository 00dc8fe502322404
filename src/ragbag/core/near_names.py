"""Finds the name that a caller probably meant, in a time that does not grow with the number of names."""

from bisect import bisect
from collections.abc import Collection

# A slip leaves the start of a name or its end as it was, so the right name sorts near it from one end.
_NEIGHBOURS = 2
# The share of two names' characters that they must have in common, in order.
_LEAST_LIKENESS = 0.6
_LONGEST_COMPARED = 200


class NearNames:
    def __init__(self, names: Collection[str]) -> None:
        folded = {name[:_LONGEST_COMPARED].lower(): name for name in names}
        self._names = folded
        self._by_start = sorted(folded)
        self._by_end = sorted(text[::-1] for text in folded)
        self._by_last_parts: dict[str, str] = {}
        for name in names:
            rest = name[-_LONGEST_COMPARED:]
            while rest := rest.partition(".")[2]:
                self._by_last_parts.setdefault(rest, name)

    def nearest(self, text: str) -> str | None:
        """The first name that ends in a dot and `text`, or else one that is much like it."""
        if text in self._by_last_parts:
            return self._by_last_parts[text]
        text = text[:_LONGEST_COMPARED].lower()
        near = _around(self._by_start, text) + [each[::-1] for each in _around(self._by_end, text[::-1])]
        places: dict[str, int] = {}
        for position, character in enumerate(text):
            places[character] = places.get(character, 0) | 1 << position
        best, most = None, 0.0
        for other in dict.fromkeys(near):
            likeness = 2 * _in_common(places, len(text), other) / (len(text) + len(other) or 1)
            if likeness > most and likeness >= _LEAST_LIKENESS:
                best, most = self._names[other], likeness
        return best


def _around(ordered: list[str], text: str) -> list[str]:
    place = bisect(ordered, text)
    return ordered[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS]


def _in_common(places: dict[str, int], length: int, other: str) -> int:
    """The length of the longest common subsequence, with a row of the usual table in one integer's bits."""
    row = full = (1 << length) - 1
    for character in other:
        if matches := row & places.get(character, 0):
            row = (row + matches) | (row - matches)
    return length - (row & full).bit_count()
