"""A whole model in ONNX Runtime, in each form that may be its fastest."""

import copy
import logging
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper
from onnxruntime.quantization import quantize_dynamic
from scoring_cases import Case, Request, lengthened
from torch import nn

TABLES_FILE = "tables.bin"
# Whether each output has a weight scale of its own, and the operators to quantize.
INT8_FORMS = {
    "per-channel": (True, ["MatMul"]),
    "per-tensor": (False, ["MatMul"]),
    "with tables": (True, ["MatMul", "Gather"]),
}


class OnnxPeer:
    """`form` is None for fp32, or a key of INT8_FORMS. `tables` are the case's full fp32 tables."""

    def __init__(
        self, case: Case, tables: Mapping[str, np.ndarray], form: str | None, reduce_range: bool
    ) -> None:
        path = case.cached("fp32.onnx", partial(_export, case))
        if form is not None:
            name = f"{form}{' reduced' * reduce_range}.onnx"
            path = case.cached(name, partial(_quantize, path, *INT8_FORMS[form], reduce_range))
        model = onnx.load(path)
        # The session reads these in place, so they must live as long as it does.
        self._tables = _take_out_tables(model, tables)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.log_severity_level = 3
        for name, table in self._tables.items():
            options.add_initializer(name, table)
        with tempfile.TemporaryDirectory() as folder:
            # The file that the model names must exist, though the initializers above take its place.
            Path(folder, TABLES_FILE).touch()
            onnx.save(model, path := Path(folder, "model.onnx"))
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def call(self, request: Request) -> Callable[[], np.ndarray]:
        return lambda: self._session.run(["output"], request)[0]

    def bound_call(self, request: Request) -> Callable[[], np.ndarray]:
        """The inputs are bound here, outside the timing, as if the caller wrote them to bound buffers."""
        binding = self._session.io_binding()
        for name, value in request.items():
            binding.bind_cpu_input(name, value)
        binding.bind_output("output")

        def run() -> np.ndarray:
            self._session.run_with_iobinding(binding)
            return binding.copy_outputs_to_cpu()[0]

        return run


class _GatherAndSum(nn.Module):
    """Equal bags as a matrix of ids. An EmbeddingBag would be exported as a Loop, which is slower."""

    def __init__(self, bag: nn.EmbeddingBag) -> None:
        super().__init__()
        self.weight = bag.weight

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return nn.functional.embedding(ids, self.weight).sum(1)


def _export(case: Case, path: Path) -> None:
    model = copy.deepcopy(case.short_model)
    for name, table in model.tables.items():
        if isinstance(table, nn.EmbeddingBag):
            model.tables[name] = _GatherAndSum(table)
    example = {name: torch.from_numpy(value) for name, value in case.short_request.items()}
    torch.onnx.export(
        model,
        (example, {}),  # a last dict would be taken for keyword arguments
        path,
        input_names=list(example),
        output_names=["output"],
        dynamic_axes={name: {0: "batch"} for name in (*example, "output")},
        opset_version=20,  # the first with Gelu as one operator
        dynamo=False,
    )


def _quantize(source: Path, per_channel: bool, operators: list[str], reduce_range: bool, path: Path) -> None:
    logging.disable(logging.WARNING)  # advice to preprocess, which the session's own optimisation covers
    quantize_dynamic(source, path, operators, per_channel=per_channel, reduce_range=reduce_range)


def _take_out_tables(
    model: onnx.ModelProto, tables: Mapping[str, np.ndarray]
) -> dict[str, onnxruntime.OrtValue]:
    """Declares the tables at full length and as external, since a model's own file is limited to 2 GB."""
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    values = {}
    for name, table in tables.items():
        tensor = initializers.get(f"tables.{name}.weight")
        if tensor is None:
            tensor = initializers[f"tables.{name}.weight_quantized"]
            table = lengthened(numpy_helper.to_array(tensor), len(table))
        values[tensor.name] = onnxruntime.OrtValue.ortvalue_from_numpy(table)
        external = onnx.TensorProto(
            name=tensor.name,
            data_type=tensor.data_type,
            dims=table.shape,
            data_location=onnx.TensorProto.EXTERNAL,
        )
        external.external_data.add(key="location", value=TABLES_FILE)
        tensor.CopyFrom(external)
    del model.graph.value_info[:]  # it has the short tables' shapes
    return values
