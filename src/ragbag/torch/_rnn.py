"""Drop-ins for `nn.LSTM`, `nn.GRU` and `nn.GRUCell`. Shapes change in numpy, where that costs less."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from ragbag.core.arrays import Floats, Ints
from ragbag.core.description import RnnInfo
from ragbag.core.errors import quoted
from ragbag.kernels.cost import CostModel, threads_for
from ragbag.kernels.cpu import default_reduce_range, resolve_threads
from ragbag.kernels.rnn import PackedRnn, RnnInput
from ragbag.kernels.rnn_weights import RnnWeights, cell_suffixes, expected_shapes
from ragbag.runtime.options import RunOptions
from ragbag.torch._base import QuantizedModule, floats_of, on_cpu
from ragbag.torch._weights import outside_graphs

# An LSTM's is (h, c), and a GRU's is h.
Hidden = torch.Tensor | tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class _WeightDecoder:
    module_name: str
    buffers: dict[str, Any]
    key: str
    dtype: str

    def __call__(self, pick_rows: Callable[[torch.Tensor], torch.Tensor] | None = None) -> torch.Tensor:
        stored = on_cpu(self.buffers[f"{self.key}_{self.dtype}"], self.module_name)
        scales = self.buffers.get(f"{self.key}_scale_{self.dtype}")
        if scales is None:
            values = stored.view(torch.float32).clone()
        else:
            values = stored.view(torch.int8) * scales.view(torch.float32)[:, None]
        return values if pick_rows is None else pick_rows(values)


class _Recurrent(QuantizedModule[PackedRnn]):
    def __init__(self, original: nn.Module, name: str, weights: RnnWeights, options: RunOptions) -> None:
        super().__init__(original, name, weights.info.dtype, options)
        self._info = weights.info
        self._element_types = {key: array.dtype.str for key, array in weights.arrays.items()}
        for key, array in weights.arrays.items():
            self._store(key, array.copy())
        for key, shape in expected_shapes(weights.info).items():
            own_key = key.removesuffix("_l0") if isinstance(original, nn.GRUCell) else key
            self._stand_in(own_key, shape, _WeightDecoder(name, self._buffers, key, self._format))

    def _parts(self, hx: Hidden | None) -> list[torch.Tensor]:
        if hx is None:
            return []
        is_gru = self._info.cell == "gru"
        parts = [hx] if is_gru else list(hx)
        if len(parts) != len(self._info.state_sizes) or not all(map(torch.is_tensor, parts)):
            raise self._refusal(f"hx must be {'a tensor' if is_gru else 'a pair (h_0, c_0)'}.")
        return cast(list[torch.Tensor], parts)

    def _run(self, rnn: PackedRnn, steps: Floats, lengths: Ints, state: Sequence[Floats]) -> list[Floats]:
        """The parts of the last state, and then the output."""
        info, batch = self._info, len(lengths)
        if steps.shape[1:] != (info.input_size,):
            raise self._refusal(f"it takes inputs of size {info.input_size}, not {steps.shape[-1]}.")
        initial = self._initial(state, batch) if state else None
        sequences = RnnInput(lengths, steps, None, initial, True)
        (result,) = rnn.run((sequences,), _threads_for(info, len(steps), batch, self._threads))
        if result is None:
            raise rnn.refusal(sequences, f"module {quoted(self._name)}")
        return [array for array in result if array is not None]

    def _initial(self, state: Sequence[Floats], batch: int) -> tuple[Floats, Floats | None]:
        info = self._info
        for (part, size), array in zip(info.state_sizes.items(), state, strict=True):
            expected = (info.num_layers * info.directions, batch, size)
            if array.shape != expected:
                raise self._refusal(f"{part}_0 has shape {array.shape}, but must have {expected}.")
        return state[0], state[1] if len(state) > 1 else None

    def _build(self) -> PackedRnn:
        arrays = {key: self._stored(key).view(kind) for key, kind in self._element_types.items()}
        self._threads = resolve_threads(self._options.threads)
        asked = self._options.reduce_range
        return PackedRnn(
            RnnWeights(arrays), reduce_range=default_reduce_range() if asked is None else bool(asked)
        )


class QuantizedRNN(_Recurrent):
    """An `nn.LSTM` or an `nn.GRU`, as `mode` says."""

    SETTINGS = (
        *("mode", "input_size", "hidden_size", "num_layers", "bias"),
        *("batch_first", "dropout", "bidirectional", "proj_size"),
    )
    num_layers: int
    batch_first: bool
    dropout: float

    @property
    def all_weights(self) -> list[list[torch.Tensor]]:
        weights = self._weights
        return [[weights[key] for key in weights if key.endswith(end)] for end in cell_suffixes(self._info)]

    def flatten_parameters(self) -> None:
        """Models call this for cuDNN's sake. It does nothing on a CPU."""

    @outside_graphs
    def forward(self, input: torch.Tensor | PackedSequence, hx: Hidden | None = None) -> tuple[Any, Hidden]:
        if self.training and self.dropout and self.num_layers > 1:
            raise self._refusal("it cannot apply dropout, which training mode asks for. Call .eval().")
        rnn, parts = self._kernel(), self._parts(hx)
        state = [floats_of(part, what) for part, what in zip(parts, ("h_0", "c_0"), strict=False)]
        if isinstance(input, PackedSequence):
            steps, arrays = input.data, self._run_packed(rnn, input, state)
        else:
            steps, arrays = input, self._run_padded(rnn, input, state)
        results = [self._result(torch.from_numpy(array), (steps, *parts)) for array in arrays]
        output = input._replace(data=results[0]) if isinstance(input, PackedSequence) else results[0]
        return output, results[1] if len(results) == 2 else tuple(results[1:])

    def _run_padded(self, rnn: PackedRnn, input: torch.Tensor, state: list[Floats]) -> list[Floats]:
        """The output, and then the parts of the last state."""
        if input.dim() not in (2, 3):
            raise self._refusal(f"the input must be 2-D or 3-D, not {input.dim()}-D.")
        if input.dim() == 2:
            state = [part[:, None] if part.ndim else part for part in state]
            *last, output = self._run(rnn, floats_of(input, "the input"), np.array([len(input)]), state)
            return [output, *(part[:, 0] for part in last)]
        block = floats_of(input if self.batch_first else input.transpose(0, 1), "the input")
        batch, steps, width = block.shape
        *last, output = self._run(rnn, block.reshape(batch * steps, width), np.full(batch, steps), state)
        output = output.reshape(batch, steps, output.shape[1])
        output = output if self.batch_first else np.ascontiguousarray(output.swapaxes(0, 1))
        return [output, *last]

    def _run_packed(self, rnn: PackedRnn, packed: PackedSequence, state: list[Floats]) -> list[Floats]:
        # Packed rows run step after step, longest sequence first. Ours run sequence after sequence.
        sizes = packed.batch_sizes.numpy()
        sequence_of_row = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        if packed.sorted_indices is not None:
            sequence_of_row = packed.sorted_indices.numpy()[sequence_of_row]
        order = np.argsort(sequence_of_row, kind="stable")
        steps = floats_of(packed.data, "the input")[order]
        *last, by_sequence = self._run(rnn, steps, np.bincount(sequence_of_row), state)
        output = np.empty_like(by_sequence)
        output[order] = by_sequence
        return [output, *last]


class QuantizedGRUCell(_Recurrent):
    SETTINGS = ("input_size", "hidden_size", "bias")

    @outside_graphs
    def forward(self, input: torch.Tensor, hx: torch.Tensor | None = None) -> torch.Tensor:
        if input.dim() not in (1, 2):
            raise self._refusal(f"the input must be 1-D or 2-D, not {input.dim()}-D.")
        unbatched = input.dim() == 1
        rnn, parts, rows = self._kernel(), self._parts(hx), floats_of(input, "the input")
        rows = rows[None] if unbatched else rows
        state = [floats_of(h, "h_0")[(None, None) if unbatched else None] for h in parts]
        h = self._run(rnn, rows, np.ones(len(rows), np.int64), state)[0]
        return self._result(torch.from_numpy(h[0, 0] if unbatched else h[0]), (input, *parts))


@lru_cache(maxsize=1024)
def _threads_for(info: RnnInfo, steps: int, batch: int, limit: int) -> int:
    return threads_for(CostModel().rnn(info, steps=steps, batch=batch).seconds, limit)
