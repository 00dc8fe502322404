"""The table of torch's operators that ragbag lowers. The modules in operators/ fill it."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from ragbag.core.errors import quoted
from ragbag.graph.exported.context import Refused

# These say where and how a result is stored. Its type is read from the archive.
_IGNORED = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    # Whether each result shares the memory of the first operand.
    view: bool = False
    # Whether the first operand comes as a Reference, and so is not read unless the function asks.
    lazy: bool = False

    @cached_property
    def _parameters(self) -> tuple[int, set[str]]:
        every = list(inspect.signature(self.function).parameters.values())[1:]
        named = {each.name for each in every if each.kind is not each.POSITIONAL_ONLY}
        return len(every) - len(named), named

    def bind(self, arguments: Sequence[tuple[str, Any]]) -> tuple[list[Any], dict[str, Any]]:
        """An argument that the function does not know is refused, because it could change the answer."""
        count, known = self._parameters
        positional: list[Any] = []
        named = {}
        for name, value in arguments:
            if name in known:
                named[name] = value
            elif name not in _IGNORED and len(positional) < count:
                positional.append(value)
            elif name not in _IGNORED and value is not None:
                raise Refused(f"it has the argument {quoted(name)}")
        return positional, named


RULES: dict[str, Rule] = {}


def lowers(*operators: str, view: bool = False, lazy: bool = False) -> Callable[[_Function], _Function]:
    """Registers a function for every overload, and the in-place form, of each operator.

    It takes a Context, and then torch's arguments: by position before a `/`, and after it by their names in
    the operator's schema. It returns a node, or one for each result.
    """

    def register(function: _Function) -> _Function:
        for operator in operators:
            assert operator not in RULES, operator
            RULES[operator] = Rule(function, view, lazy)
        return function

    return register


def find_rule(operator: str) -> tuple[Rule | None, bool]:
    """Also says whether the operator writes its result over its first operand."""
    if operator in RULES:
        return RULES[operator], False
    if operator.startswith("__i"):
        return RULES.get(f"__{operator[3:]}"), True
    if operator.endswith("_copy") and (rule := RULES.get(operator.removesuffix("_copy"))) and rule.view:
        return Rule(rule.function), False
    return RULES.get(operator.removesuffix("_")), True
