"""LSTMs, GRUs and their cells, as one node for each layer and direction."""

from collections.abc import Sequence

from ragbag.core.errors import quoted
from ragbag.formats.checkpoint.tensors import Tensor
from ragbag.graph.exported.context import Context
from ragbag.graph.exported.operators.joins import flip
from ragbag.graph.exported.operators.products import linear
from ragbag.graph.exported.registry import lowers
from ragbag.graph.ir import FLOAT, Node


def _layer_name(b: Context, weight: Node) -> str:
    """The checkpoint's name for the layer, and otherwise the path of the module."""
    key = weight.attrs.get("name", "")
    if isinstance(tensor := b.program.tensors.get(key), Tensor):
        for name, rnn in b.checkpoint.rnns.items():
            if rnn.tensors["weight_ih_l0"].identity == tensor.identity:
                return name
    return key.rpartition(".")[0] or b.module or b.call.operator.removesuffix("_cell")


def _run(b: Context, x: Node, states: Sequence[Node], weights: dict[str, Node], layer: str) -> list[Node]:
    """h at every step, and then the last states."""
    cell = "lstm" if len(states) == 2 else "gru"
    b.require(x.shape[1] - 1, f"{x.shape[1]} to be at least 1, to run {quoted(layer)}")
    output, *cells = (
        b.make(
            "recurrent",
            x,
            *states,
            *weights.values(),
            cell=cell,
            layer=layer,
            weights=tuple(weights),
            result=result,
        )
        for result in ("output", "cell")[: len(states)]
    )
    return [output, b.select(output, 1, x.shape[1] - 1), *cells]


@lowers("lstm", "gru")
def layers(
    b: Context,
    x: Node,
    /,
    hx: Node | list[Node],
    params: list[Node],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Node]:
    initial = hx if isinstance(hx, list) else [hx]
    directions, layer = 1 + bool(bidirectional), _layer_name(b, params[0])
    each = len(params) // (num_layers * directions)
    names = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * bool(has_biases), "weight_hr"][:each]
    x = x if batch_first else b.swap_axes(x, 0, 1)
    finals = []
    for depth in range(num_layers):
        outputs = []
        for is_reverse in range(directions):
            index = depth * directions + is_reverse
            weights = dict(zip(names, params[index * each : (index + 1) * each], strict=True))
            states = [_initial(b, state, index) for state in initial]
            output, *last = _run(b, flip(b, x, [1] * is_reverse), states, weights, layer)
            outputs.append(flip(b, output, [1] * is_reverse))
            finals.append([b.unsqueeze(state, 0) for state in last])
        x = b.concat(outputs, 2)
    return [
        x if batch_first else b.swap_axes(x, 0, 1),
        *(b.concat(parts, 0) for parts in zip(*finals, strict=True)),
    ]


def _initial(b: Context, states: Node, index: int) -> Node:
    if states.op == "expand" and states.inputs[0].shape[0] == 1:
        return b.expand(b.squeeze(states.inputs[0], [0]), states.shape[1:])
    return b.select(states, 0, index)


@lowers("lstm_cell", "gru_cell")
def cell(
    b: Context,
    x: Node,
    /,
    hx: Node | list[Node],
    w_ih: Node,
    w_hh: Node,
    b_ih: Node | None = None,
    b_hh: Node | None = None,
) -> list[Node]:
    weights = {"weight_ih": w_ih, "weight_hh": w_hh}
    if b_ih or b_hh:
        zeros = b.full(w_ih.shape[:1], 0, FLOAT)
        weights |= {"bias_ih": b_ih or zeros, "bias_hh": b_hh or zeros}
    return _run(b, b.unsqueeze(x, 1), hx if isinstance(hx, list) else [hx], weights, _layer_name(b, w_ih))[1:]


@lowers("rnn_tanh_cell", "rnn_relu_cell")
def plain_cell(
    b: Context,
    x: Node,
    /,
    hx: Node,
    w_ih: Node,
    w_hh: Node,
    b_ih: Node | None = None,
    b_hh: Node | None = None,
) -> Node:
    return b.apply(b.call.operator.split("_")[1], b.add(linear(b, x, w_ih, b_ih), linear(b, hx, w_hh, b_hh)))
