"""A drop-in `nn.LSTM`."""

from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from ragbag.core.arrays import Floats, Ints, as_floats
from ragbag.core.errors import quoted
from ragbag.kernels.cost import CostModel, threads_for
from ragbag.kernels.cpu import default_reduce_range, resolve_threads
from ragbag.kernels.lstm import PackedLstm, Sequences
from ragbag.kernels.lstm_weights import LstmWeights
from ragbag.runtime.parts import RunOptions
from ragbag.torch._base import QuantizedModule, outside_graphs

Pair = tuple[torch.Tensor, torch.Tensor]


class QuantizedLSTM(QuantizedModule[PackedLstm]):
    SETTINGS = (
        *("input_size", "hidden_size", "num_layers", "bias"),
        *("batch_first", "dropout", "bidirectional", "proj_size"),
    )
    _costs = CostModel(None)
    input_size: int
    hidden_size: int
    num_layers: int
    batch_first: bool
    dropout: float
    bidirectional: bool
    proj_size: int

    def __init__(self, original: nn.Module, name: str, weights: LstmWeights, options: RunOptions) -> None:
        super().__init__(original, name, weights.info.dtype, options)
        self._element_types = {key: array.dtype.str for key, array in weights.arrays.items()}
        for key, array in weights.arrays.items():
            self._store(key, array.copy())

    def flatten_parameters(self) -> None:
        """Models call this for cuDNN's sake. It does nothing on a CPU."""

    @outside_graphs
    def forward(self, input: torch.Tensor | PackedSequence, hx: Pair | None = None) -> tuple[Any, Pair]:
        if self.training and self.dropout and self.num_layers > 1:
            raise self._refusal("it cannot apply dropout, which training mode asks for. Call .eval().")
        if isinstance(input, PackedSequence):
            return self._forward_packed(input, hx)
        if input.dim() not in (2, 3):
            raise self._refusal(f"the input must be 2-D or 3-D, not {input.dim()}-D.")
        unbatched = input.dim() == 2
        block = input[None] if unbatched else input if self.batch_first else input.transpose(0, 1)
        batch, steps, width = block.shape
        if unbatched and hx is not None:
            hx = (hx[0].unsqueeze(1), hx[1].unsqueeze(1))
        output, h, c = self._run(block.reshape(batch * steps, width), np.full(batch, steps), hx)
        if unbatched:
            return output, (h[:, 0], c[:, 0])
        output = output.reshape(batch, steps, output.shape[1])
        return output if self.batch_first else output.transpose(0, 1).contiguous(), (h, c)

    def _forward_packed(self, packed: PackedSequence, hx: Pair | None) -> tuple[PackedSequence, Pair]:
        # Packed rows run step after step, longest sequence first. Ours run sequence after sequence.
        sizes = packed.batch_sizes.numpy()
        sequence_of_row = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        if packed.sorted_indices is not None:
            sequence_of_row = packed.sorted_indices.numpy()[sequence_of_row]
        order = torch.from_numpy(np.argsort(sequence_of_row, kind="stable"))
        output, h, c = self._run(packed.data[order], np.bincount(sequence_of_row), hx)
        return packed._replace(data=output[order.argsort()]), (h, c)

    def _run(self, steps: torch.Tensor, lengths: Ints, hx: Pair | None) -> list[torch.Tensor]:
        if steps.shape[1:] != (self.input_size,):
            raise self._refusal(f"it takes inputs of size {self.input_size}, not {steps.shape[-1]}.")
        lstm, batch = self._kernel(), len(lengths)
        initial = None if hx is None else self._initial(hx, batch)
        sequences = Sequences(lengths, as_floats(steps, "the input"), initial=initial, return_sequences=True)
        seconds = self._costs.lstm(lstm.info, steps=len(steps), batch=batch).seconds
        threads = threads_for(seconds, self._threads)
        h, c, output = lstm.encode(sequences, threads, name=f"module {quoted(self._name)}")
        return [self._result(array, [steps, *(hx or ())]) for array in (cast(Floats, output), h, c)]

    def _initial(self, hx: Pair, batch: int) -> tuple[Floats, Floats]:
        h, c = as_floats(hx[0], "h_0"), as_floats(hx[1], "c_0")
        cells = self.num_layers * (2 if self.bidirectional else 1)
        expected = (cells, batch, self.proj_size or self.hidden_size), (cells, batch, self.hidden_size)
        if (h.shape, c.shape) != expected:
            raise self._refusal(f"h_0 and c_0 have shapes {h.shape, c.shape}, but must have {expected}.")
        return h, c

    def _build(self) -> PackedLstm:
        arrays = {key: self._stored(key).view(kind) for key, kind in self._element_types.items()}
        self._threads = resolve_threads(self._options.threads)
        asked = self._options.reduce_range
        return PackedLstm(
            LstmWeights(arrays), reduce_range=default_reduce_range() if asked is None else bool(asked)
        )
