"""One single-layer LSTM or GRU in PyTorch and ONNX Runtime, in each form that may be their fastest."""

import logging
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_packed_sequence, pad_sequence


class TorchPeer:
    """`packed` skips the padding. A padded block wastes work, but may reach a faster kernel."""

    def __init__(self, rnn: nn.RNNBase, *, int8: bool, packed: bool = True) -> None:
        self._rnn, self._packed = rnn, packed
        if int8:
            with warnings.catch_warnings(action="ignore"):  # torch.ao is deprecated
                self._rnn = torch.ao.quantization.quantize_dynamic(nn.Sequential(rnn), dtype=torch.qint8)[0]

    def call(self, sequences: Sequence[np.ndarray]) -> Callable[[], tuple]:
        """Packing and padding are done here, outside the timing."""
        tensors = [torch.from_numpy(sequence) for sequence in sequences]
        batch = pack_sequence(tensors, enforce_sorted=False) if self._packed else pad_sequence(tensors)
        return torch.inference_mode()(lambda: self._rnn(batch))

    def outputs(self, sequences: Sequence[np.ndarray]) -> np.ndarray:
        steps = self.call(sequences)()[0]
        padded = pad_packed_sequence(steps)[0] if isinstance(steps, PackedSequence) else steps
        return _unpad(padded.numpy(), sequences)


class OnnxPeer:
    """`int8` is ONNX Runtime's per-channel quantization, which saturates at full range without VNNI.

    `unsigned` moves the same codes to uint8, for which it has a slower kernel that is exact on every CPU.
    It has no int8 GRU operator, so that layer is written out for `steps` steps, over its int8 product.
    """

    def __init__(
        self, rnn: nn.RNNBase, *, int8: bool, steps: int, reduce_range: bool = False, unsigned: bool = False
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 3
        self._is_unrolled = int8 and rnn.mode == "GRU"
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rnn.onnx")
            onnx.save(_unrolled_gru(rnn, steps) if self._is_unrolled else _one_operator(rnn), path)
            if int8:
                logging.disable(logging.WARNING)  # advice to preprocess the graph
                quantize_dynamic(path, path, per_channel=True, reduce_range=reduce_range)
                assert not {"LSTM", "MatMul"} & {node.op_type for node in onnx.load(path).graph.node}
            if unsigned:
                _make_unsigned(path)
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def call(self, sequences: Sequence[np.ndarray], wanted: str = "h") -> Callable[[], list]:
        feed = {"x": pad_sequence([torch.from_numpy(sequence) for sequence in sequences]).numpy()}
        if self._is_unrolled:
            wanted = "y"  # each sequence's last state is a row of this
        else:
            feed["lengths"] = np.array([len(sequence) for sequence in sequences], np.int32)
        return lambda: self._session.run([wanted], feed)

    def outputs(self, sequences: Sequence[np.ndarray]) -> np.ndarray:
        steps = self.call(sequences, "y")()[0]
        return _unpad(steps.reshape(len(steps), len(sequences), -1), sequences)


def _make_unsigned(path: Path) -> None:
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT8:  # the codes and their zero points
            shifted = numpy_helper.to_array(tensor).astype(np.int16) + 128
            tensor.CopyFrom(numpy_helper.from_array(shifted.astype(np.uint8), tensor.name))
    onnx.save(model, path)


def _unpad(padded: np.ndarray, sequences: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([padded[: len(sequence), i] for i, sequence in enumerate(sequences)])


def _one_operator(rnn: nn.RNNBase) -> onnx.ModelProto:
    # ONNX's order of torch's gates.
    order = [0, 3, 1, 2] if rnn.mode == "LSTM" else [1, 0, 2]

    def reordered(key: str) -> np.ndarray:
        gates = np.split(rnn.state_dict()[key].numpy(), len(order))
        return np.concatenate([gates[i] for i in order])[None]

    arrays = {
        "w": reordered("weight_ih_l0"),
        "r": reordered("weight_hh_l0"),
        "b": np.concatenate([reordered("bias_ih_l0"), reordered("bias_hh_l0")], axis=1),
    }
    outputs = {"y": ["steps", 1, "batch", rnn.hidden_size], "h": [1, "batch", rnn.hidden_size]}
    settings = {"hidden_size": rnn.hidden_size} | ({"linear_before_reset": 1} if rnn.mode == "GRU" else {})
    node = helper.make_node(rnn.mode, ["x", *arrays, "lengths"], outputs, "rnn", **settings)
    inputs = [
        helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["steps", "batch", rnn.input_size]),
        helper.make_tensor_value_info("lengths", onnx.TensorProto.INT32, ["batch"]),
    ]
    return _model([node], inputs, outputs, arrays)


def _unrolled_gru(gru: nn.RNNBase, steps: int) -> onnx.ModelProto:
    """All inputs go through one product, and the first step leaves out the product of its zero state."""
    size, nodes = gru.hidden_size, []
    arrays = {key: value.numpy().T.copy() for key, value in gru.state_dict().items()}
    arrays |= {"cut": np.array([2 * size, size]), "halves": np.array([size, size])}
    arrays |= {"each_step": np.ones(steps, np.int64), "zero": np.zeros(1, np.float32)}

    def node(operator: str, *inputs: str) -> str:
        nodes.append(helper.make_node(operator, inputs, [name := f"n{len(nodes)}"], name))
        return name

    def split(value: str, sizes: str, axis: int = -1) -> list[str]:
        parts = [f"n{len(nodes)}.{i}" for i in range(len(arrays[sizes]))]
        nodes.append(helper.make_node("Split", [value, sizes], parts, f"n{len(nodes)}", axis=axis))
        return parts

    fed = split(node("Add", node("MatMul", "x", "weight_ih_l0"), "bias_ih_l0"), "cut")
    states: list[str] = []
    for gates, candidate in zip(*(split(part, "each_step", 0) for part in fed), strict=True):
        h, kept = "zero", "bias_hh_l0"
        if states:
            h = states[-1]
            kept = node("Add", node("MatMul", h, "weight_hh_l0"), kept)
        kept_gates, kept_candidate = split(kept, "cut")
        reset, keep = split(node("Sigmoid", node("Add", gates, kept_gates)), "halves")
        fresh = node("Tanh", node("Add", candidate, node("Mul", reset, kept_candidate)))
        states.append(node("Add", fresh, node("Mul", keep, node("Sub", h, fresh))))
    nodes.append(helper.make_node("Concat", states, ["y"], "y", axis=0))
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [steps, "batch", gru.input_size])
    return _model(nodes, [x], {"y": [steps, "batch", size]}, arrays)


def _model(nodes: list, inputs: list, outputs: dict, arrays: dict[str, np.ndarray]) -> onnx.ModelProto:
    graph = helper.make_graph(
        nodes,
        "rnn",
        inputs,
        [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
            for name, shape in outputs.items()
        ],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
