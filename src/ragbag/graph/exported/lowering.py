"""Goes through a program's calls in order, and collects every reason why it cannot run."""

from collections.abc import Callable
from typing import Any

from ragbag.core.errors import InvalidRequest, listed, quoted
from ragbag.formats.checkpoint import Checkpoint
from ragbag.formats.checkpoint.program import Call, Value
from ragbag.formats.extents import Damaged, reading
from ragbag.graph.errors import InvalidGraph, UnsupportedGraph
from ragbag.graph.exported.context import EVAL, REWRITE, Context, Refused, TooLarge, kind_of
from ragbag.graph.exported.inputs import declare_inputs
from ragbag.graph.exported.operators.copies import may_copy, refuse_training, wrapped_arithmetic
from ragbag.graph.exported.references import Memory, Reference
from ragbag.graph.exported.registry import Rule, find_rule
from ragbag.graph.exported.signature import output_names
from ragbag.graph.ir import Graph, Node
from ragbag.graph.operators import expect
from ragbag.graph.sizes import evaluate, symbols_in

_MAX_LISTED = 100
_PROPAGATE = "Compute what comes from a sparse matrix once, and store the result as an Embedding."
# What arguments of the wrong type or number provoke in a rule.
_MISUSE = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)


def lower(checkpoint: Checkpoint) -> Graph:
    """Raises UnsupportedGraph for a graph that ragbag cannot run, and CheckpointError for a damaged one."""
    if checkpoint.program is None:
        raise InvalidRequest("the source has no graph. Give a torch.export archive.")
    with reading(checkpoint.files[0] if checkpoint.files else "the exported program"):
        try:
            lowering = _Lowering(Context(checkpoint, checkpoint.program))
            if graph := lowering.run():
                return graph
            fault = lowering.report()
        except Refused as refusal:
            fault = f"ragbag cannot run this graph: {refusal}. {refusal.remedy}"
        except TooLarge as error:
            fault = f"ragbag cannot run this graph: {error}. Export a smaller model."
        except InvalidGraph as error:
            raise Damaged(f"its graph is not valid, as {error}") from None
    raise UnsupportedGraph(fault)


class _Lowering:
    def __init__(self, b: Context) -> None:
        self._b = b
        # A Reference for a tensor. What depends on a refused call is left out.
        self._values: dict[Value, Any] = {}
        # The modules in which each operator was refused for each reason.
        self._faults: dict[tuple[str, str], dict[str, None]] = {}
        self._remedies: dict[str, None] = {}

    def run(self) -> Graph | None:
        b, program = self._b, self._b.program
        b.spend(len(program.calls))
        for value, key in program.keys.items():
            self._values[value] = Reference(Memory(None, key, f"the weight or buffer {quoted(key)}"))
        for value, (name, node) in declare_inputs(b).items():
            self._values[value] = Reference(Memory(node, owner=f"the input {quoted(name)}"))
        for call in program.calls:
            b.call, b.module = call, call.module
            try:
                self._lower(call)
            except Refused as refusal:
                self._refuse(call.target, str(refusal), refusal.remedy)
            except InvalidGraph as error:
                self._refuse(call.target, str(error), REWRITE)
            except _MISUSE:
                self._refuse(call.target, "its arguments are of a form that ragbag does not know", REWRITE)
        b.module = ""
        for kind, name in program.effects:
            if "mutation" in kind:
                self._refuse(
                    "forward", f"it changes {quoted(name)} in place", f"{EVAL} Change no input or buffer."
                )
            else:
                self._refuse("forward", f"it has a {quoted(kind)} named {quoted(name)}", REWRITE)
        if self._faults:
            return None
        outputs = {name: self._resolved(value) for name, value in output_names(program).items()}
        return b.finish({name: b.promoted(value)[0] for name, value in outputs.items()})

    def report(self) -> str:
        parts = []
        for (operator, reason), modules in list(self._faults.items())[:_MAX_LISTED]:
            place = f" in {listed([name or 'forward' for name in modules], 4)}" * (operator != "forward")
            parts.append(f"{quoted(operator)[1:-1]}{place}{f' ({reason})' if reason else ''}")
        if len(self._faults) > _MAX_LISTED:
            parts.append(f"and {len(self._faults) - _MAX_LISTED} more")
        remedies = " ".join(list(self._remedies)[:_MAX_LISTED])
        return f"ragbag cannot run these parts of the graph: {'; '.join(parts)}. {remedies}"

    def _refuse(self, target: str, reason: str, remedy: str) -> None:
        self._b.spend(20 if reason else 0)  # the attempt may have been costly
        self._faults.setdefault((target.removesuffix(".default"), reason), {})[self._b.module] = None
        self._remedies[remedy] = None

    def _lower(self, call: Call) -> None:
        b = self._b
        refuse_training(call)
        rule, in_place = find_rule(call.operator)
        if rule is None:
            raise Refused("", _PROPAGATE if "sparse" in call.operator else REWRITE)
        if any(operand not in self._values for operand in call.operands):
            return
        first: Any = call.arguments[0][1] if call.arguments else None
        source = self._values[first] if isinstance(first, Value) else None
        arguments = [
            (name, source if index == 0 and rule.lazy else self._resolved(value))
            for index, (name, value) in enumerate(call.arguments)
        ]
        positional, named = rule.bind(arguments)
        returned = rule.function(b, *positional, **named)
        results = list(returned) if isinstance(returned, list | tuple) else [returned]
        expect(len(results) >= sum(map(bool, call.results)), "it has too many results")
        made = {}
        for index, (value, result) in enumerate(zip(call.results, results, strict=False)):
            if value is None:
                continue
            if value.dtype is None or result is None or isinstance(result, Reference):
                made[value] = result
                continue
            node = self._conformed(result, value)
            if in_place and not rule.view and isinstance(source, Reference):
                source.write(b, node)
                made[value] = source
            elif rule.view and isinstance(source, Reference):
                made[value] = self._view(source, node, self._step(rule, positional, named, index))
                if in_place and source.memory.key and not source.parent:
                    raise Refused(f"it changes the shape of {source.memory.owner}")
                if in_place:
                    made[first] = made[value]
            else:
                made[value] = Reference(Memory(node))
        self._values |= made

    def _resolved(self, argument: Any) -> Any:
        if isinstance(argument, list):
            self._b.spend(len(argument) // 8)
            return [self._resolved(item) for item in argument]
        if not isinstance(argument, Value):
            return argument
        if (found := self._values[argument]) is None:
            raise Refused("it uses a result that only training needs")
        return found.read(self._b) if isinstance(found, Reference) else found

    def _step(
        self, rule: Rule, positional: list[Any], named: dict[str, Any], index: int
    ) -> Callable[[Node], Node]:
        """Takes the view again, once its memory has changed."""
        b, call = self._b, self._b.call

        def step(x: Node) -> Node:
            current, b.call = b.call, call
            try:
                result = rule.function(b, x, *positional[1:], **named)
            finally:
                b.call = current
            node: Node = result[index] if isinstance(result, list) else result
            return node

        return step

    def _view(self, source: Reference, node: Node, step: Callable[[Node], Node]) -> Reference:
        if may_copy(self._b.call):
            memory = Memory(node, twins=[source.memory])
            source.memory.twins.append(memory)
            return Reference(memory)
        return Reference(source.memory, source, step, source.seen and (source.seen[0], node))

    def _conformed(self, result: Any, value: Value) -> Node:
        """Gives a result its exported type, and checks its shape on the example."""
        b = self._b
        node = wrapped_arithmetic(b, b.typed(result, kind_of(value.dtype)), value.dtype)
        node = b.reshape(node, ()) if node.shape == (1,) and not value.sizes else node
        expect(node.rank == len(value.sizes), "its rank is not the exported one")
        for size, exported in zip(node.shape, value.sizes, strict=True):
            if exported.example is not None and symbols_in(size) <= b.examples.keys():
                expect(evaluate(size, b.examples) == exported.example, "its shape is not the exported one")
        return node
