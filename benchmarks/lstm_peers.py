"""One single-layer LSTM in PyTorch and ONNX Runtime, each given its input in the form that suits it best."""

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
    def __init__(self, lstm: nn.LSTM, *, int8: bool) -> None:
        self._lstm = lstm
        if int8:
            with warnings.catch_warnings(action="ignore"):  # torch.ao is deprecated
                self._lstm = torch.ao.quantization.quantize_dynamic(nn.Sequential(lstm), dtype=torch.qint8)[0]

    def call(self, sequences: Sequence[np.ndarray]) -> Callable[[], tuple]:
        """Packing is done here, outside the timing. Equal lengths go as a plain tensor, which is faster."""
        tensors = [torch.from_numpy(sequence) for sequence in sequences]
        equal = len(set(map(len, tensors))) == 1
        batch = pad_sequence(tensors) if equal else pack_sequence(tensors, enforce_sorted=False)
        return torch.inference_mode()(lambda: self._lstm(batch))

    def outputs(self, sequences: Sequence[np.ndarray]) -> np.ndarray:
        steps = self.call(sequences)()[0]
        padded = pad_packed_sequence(steps)[0] if isinstance(steps, PackedSequence) else steps
        return _unpad(padded.numpy(), sequences)


class OnnxPeer:
    """`int8` is ONNX Runtime's per-channel quantization, which saturates at full range without VNNI.

    `unsigned` moves the same codes to uint8, for which it has a slower kernel that is exact on every CPU.
    """

    def __init__(
        self, lstm: nn.LSTM, *, int8: bool, reduce_range: bool = False, unsigned: bool = False
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 3
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "lstm.onnx")
            onnx.save(_onnx_model(lstm), path)
            if int8:
                logging.disable(logging.WARNING)  # advice to preprocess a graph of one node
                quantize_dynamic(path, path, per_channel=True, reduce_range=reduce_range)
                assert [node.op_type for node in onnx.load(path).graph.node] == ["DynamicQuantizeLSTM"]
            if unsigned:
                _make_unsigned(path)
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def call(self, sequences: Sequence[np.ndarray], wanted: Sequence[str] = ("h", "c")) -> Callable[[], list]:
        padded = pad_sequence([torch.from_numpy(sequence) for sequence in sequences]).numpy()
        feed = {"x": padded, "lengths": np.array([len(sequence) for sequence in sequences], np.int32)}
        return lambda: self._session.run(wanted, feed)

    def outputs(self, sequences: Sequence[np.ndarray]) -> np.ndarray:
        return _unpad(self.call(sequences, ["y"])()[0][:, 0], sequences)


def _make_unsigned(path: Path) -> None:
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT8:  # the codes and their zero points
            shifted = numpy_helper.to_array(tensor).astype(np.int16) + 128
            tensor.CopyFrom(numpy_helper.from_array(shifted.astype(np.uint8), tensor.name))
    onnx.save(model, path)


def _unpad(padded: np.ndarray, sequences: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([padded[: len(sequence), i] for i, sequence in enumerate(sequences)])


def _onnx_model(lstm: nn.LSTM) -> onnx.ModelProto:
    def reordered(key: str) -> np.ndarray:
        enter, forget, cell, output = np.split(lstm.state_dict()[key].numpy(), 4)
        return np.concatenate([enter, output, forget, cell])[None]

    arrays = {
        "w": reordered("weight_ih_l0"),
        "r": reordered("weight_hh_l0"),
        "b": np.concatenate([reordered("bias_ih_l0"), reordered("bias_hh_l0")], axis=1),
    }
    outputs = {"y": ["steps", 1, "batch", lstm.hidden_size]} | dict.fromkeys(
        "hc", (1, "batch", lstm.hidden_size)
    )
    node = helper.make_node("LSTM", ["x", *arrays, "lengths"], outputs, "lstm", hidden_size=lstm.hidden_size)
    graph = helper.make_graph(
        [node],
        "lstm",
        [
            helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["steps", "batch", lstm.input_size]),
            helper.make_tensor_value_info("lengths", onnx.TensorProto.INT32, ["batch"]),
        ],
        [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
            for name, shape in outputs.items()
        ],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
