"""The grammar of the sympy expressions in which an archive writes sizes. They are never evaluated."""

import re
from collections.abc import Callable
from functools import lru_cache, reduce

from ragbag.graph.errors import InvalidGraph
from ragbag.graph.sizes import Size, floor_divide, maximum, minimum, product, symbol

_MAX_LENGTH = 4000
_MAX_DEPTH = 20
_TOKEN = re.compile(
    r"\s*(?:Symbol\('(?P<symbol>\w+)'(?:, \w+=\w+)*\)|Integer\((?P<integer>-?\d{1,19})\)"
    r"|(?P<function>\w+)\(|(?P<close>\))),?",
    re.ASCII,
)


def _power(base: Size, exponent: Size) -> Size:
    if not isinstance(exponent, int) or not 0 <= exponent <= 4 or len(str(base)) > 40:
        raise ValueError(exponent)
    return product([base] * exponent)


_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "Min": minimum,
    "Max": maximum,
    "CeilDiv": lambda a, b: floor_divide(a + b - 1, b),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a - floor_divide(a, b) * b),
    **dict.fromkeys(("Pow", "PowByNatural"), _power),
}


def parse(formula: int | str) -> Size | None:
    """In the archive's own symbols. None for what the grammar lacks."""
    if isinstance(formula, int):
        return formula
    return _parse(formula) if len(formula) <= _MAX_LENGTH else None


@lru_cache(maxsize=256)
def _parse(text: str) -> Size | None:
    stack: list[tuple[str, list[Size]]] = [("", [])]
    position = 0
    try:
        while token := _TOKEN.match(text, position):
            position = token.end()
            if token["function"]:
                if len(stack) > _MAX_DEPTH:
                    return None
                stack.append((token["function"], []))
            elif token["close"]:
                function, operands = stack.pop()
                size = reduce(_FUNCTIONS[function], operands)
                if isinstance(size, int) and abs(size) >= 2**64:
                    return None
                stack[-1][1].append(size)
            else:
                stack[-1][1].append(symbol(token["symbol"]) if token["symbol"] else int(token["integer"]))
        ((_, (size,)),) = stack
    except (LookupError, TypeError, ValueError, InvalidGraph):
        return None
    return size if position == len(text) else None
