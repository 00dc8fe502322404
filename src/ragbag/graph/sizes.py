"""Sizes that a request decides, such as `2 * length + 1`: polynomials over symbols that are never negative.

They are kept in one canonical form, so two sizes that are equal as polynomials compare equal.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from ragbag.graph.errors import InvalidGraph

# These keep the arithmetic on a hostile file's sizes cheap. A KeyedJaggedTensor's size has a term a key.
MAX_TERMS = 2048
_MAX_TERM_TEXT, _MAX_TEXT = 2000, 400_000
# Long division, and a search through a concatenation, take time with the square of the terms.
_FEW_TERMS = 256
_MAX_COEFFICIENT = 2**64
_TOO_LONG = "the formula of a size is too long"

_FUNCTIONS: dict[str, Callable[[int, int], int]] = {"floordiv": operator.floordiv, "min": min, "max": max}


class _Call(NamedTuple):
    function: str
    left: "Size"
    right: "Size"

    def __str__(self) -> str:
        return f"{self.function}({self.left}, {self.right})"


_Factor: TypeAlias = str | _Call
_Monomial: TypeAlias = tuple[_Factor, ...]


@dataclass(frozen=True, slots=True)
class Symbolic:
    """Never a plain number, which is an int. Make one with `symbol` and arithmetic."""

    terms: tuple[tuple[_Monomial, int], ...]  # highest degree first
    text: str

    def __add__(self, other: "Size") -> "Size":
        return _from_terms([*self.terms, *_terms(other)])

    def __mul__(self, other: "Size") -> "Size":
        if len(self.terms) * len(_terms(other)) > 2 * MAX_TERMS:
            raise InvalidGraph(_TOO_LONG)
        return _from_terms((a + b, c * d) for a, c in self.terms for b, d in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other

    def __floordiv__(self, other: "Size") -> "Size":
        return floor_divide(self, other)

    def __rfloordiv__(self, other: "Size") -> "Size":
        return floor_divide(other, self)

    def __mod__(self, other: "Size") -> "Size":
        return self - self // other * other

    def __rmod__(self, other: "Size") -> "Size":
        return other - other // self * self

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text


Size: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Size, ...]


def symbol(name: str) -> Size:
    return _from_terms([((name,), 1)])


def total(sizes: Iterable[Size]) -> Size:
    """Unlike `sum`, it orders the terms only once."""
    return _from_terms(term for size in sizes for term in _terms(size))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def is_long(size: Size) -> bool:
    return len(_terms(size)) > _FEW_TERMS


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """None unless the division is known to leave no remainder, whatever the symbols are."""
    if divisor == 0:
        return None
    if is_long(dividend):
        return dividend if divisor == 1 else 1 if divisor == dividend else None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    quotient: Size = 0
    lead, lead_coefficient = _terms(divisor)[0]
    while dividend != 0:
        monomial, coefficient = _terms(dividend)[0]
        if coefficient % lead_coefficient or any(monomial.count(f) < lead.count(f) for f in lead):
            return None
        rest = list(monomial)
        for factor in lead:
            rest.remove(factor)
        term = _from_terms([(tuple(rest), coefficient // lead_coefficient)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def floor_divide(dividend: Size, divisor: Size) -> Size:
    if divisor == 0:
        raise InvalidGraph("a size is divided by zero")
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    if (quotient := exact_quotient(dividend, divisor)) is not None:
        return quotient
    if isinstance(divisor, int) and all(not m or c % divisor == 0 for m, c in _terms(dividend)):
        return _from_terms((m, c // divisor) for m, c in _terms(dividend))
    return _call("floordiv", dividend, divisor)


def minimum(left: Size, right: Size) -> Size:
    if never_negative(right - left):
        return left
    return right if never_negative(left - right) else _call("min", *sorted((left, right), key=str))


def maximum(left: Size, right: Size) -> Size:
    if never_negative(right - left):
        return right
    return left if never_negative(left - right) else _call("max", *sorted((left, right), key=str))


def never_negative(size: Size) -> bool:
    """True only where that is certain."""

    def holds(factor: _Factor) -> bool:
        if isinstance(factor, str):
            return True
        return (any if factor.function == "max" else all)(map(never_negative, factor[1:]))

    return all(coefficient >= 0 and all(map(holds, monomial)) for monomial, coefficient in _terms(size))


def symbols_in(*sizes: Size) -> set[str]:
    found: set[str] = set()
    for factor in (f for size in sizes if isinstance(size, Symbolic) for m, _ in size.terms for f in m):
        found |= {factor} if isinstance(factor, str) else symbols_in(factor.left, factor.right)
    return found


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """Replaces the symbols that `values` has."""

    def replaced(factor: _Factor) -> Size:
        if isinstance(factor, str):
            return values[factor] if factor in values else symbol(factor)
        return _SYMBOLIC[factor.function](substitute(factor.left, values), substitute(factor.right, values))

    if isinstance(size, int):
        return size
    return total(coefficient * product(map(replaced, monomial)) for monomial, coefficient in size.terms)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    """May raise ZeroDivisionError."""

    def value(factor: _Factor) -> int:
        if isinstance(factor, str):
            return values[factor]
        return _FUNCTIONS[factor.function](evaluate(factor.left, values), evaluate(factor.right, values))

    if isinstance(size, int):
        return size
    return sum(coefficient * math.prod(map(value, monomial)) for monomial, coefficient in size.terms)


def to_json(size: Size) -> Any:
    """A number, or {"sum": [[coefficient, *factors], ...]}. A factor is a name or [function, a, b]."""

    def written(factor: _Factor) -> Any:
        if isinstance(factor, str):
            return factor
        return [factor.function, to_json(factor.left), to_json(factor.right)]

    if isinstance(size, int):
        return size
    return {"sum": [[coefficient, *map(written, monomial)] for monomial, coefficient in size.terms]}


def from_json(value: Any) -> Size:
    def read(factor: Any) -> Size:
        if isinstance(factor, str):
            return symbol(factor)
        function, left, right = factor
        return _SYMBOLIC[function](from_json(left), from_json(right))

    if type(value) is int:
        return value
    return total([from_json(first) * product(map(read, rest)) for first, *rest in value["sum"]])


_SYMBOLIC: dict[str, Callable[[Size, Size], Size]] = {
    "floordiv": floor_divide,
    "min": minimum,
    "max": maximum,
}


def _call(function: str, *operands: Size) -> Size:
    return _from_terms([((_Call(function, *operands),), 1)])


def _terms(size: Size) -> tuple[tuple[_Monomial, int], ...]:
    return size.terms if isinstance(size, Symbolic) else (((), operator.index(size)),)


def _from_terms(terms: Iterable[tuple[_Monomial, int]]) -> Size:
    totals: dict[_Monomial, int] = {}
    for monomial, coefficient in terms:
        ordered = tuple(sorted(monomial, key=str))
        totals[ordered] = totals.get(ordered, 0) + coefficient
    kept = sorted((term for term in totals.items() if term[1]), key=lambda t: (-len(t[0]), [*map(str, t[0])]))
    if not kept or not kept[0][0]:
        return totals.get((), 0)
    if any(abs(coefficient) > _MAX_COEFFICIENT for _, coefficient in kept):
        raise InvalidGraph("a size is too large")
    parts = [" * ".join(map(str, m if m and c == 1 else (c, *m))) for m, c in kept]
    text = " + ".join(parts).replace("+ -", "- ")
    if len(parts) > MAX_TERMS or len(text) > _MAX_TEXT or max(map(len, parts)) > _MAX_TERM_TEXT:
        raise InvalidGraph(_TOO_LONG)
    return Symbolic(tuple(kept), text)
