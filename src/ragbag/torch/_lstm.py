"""A drop-in `nn.LSTM`."""

from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from ragbag.core.arrays import Floats, Ints, as_floats
from ragbag.core.requests import EncodeRequest
from ragbag.core.results import State
from ragbag.kernels.lstm_weights import LstmWeights
from ragbag.runtime.model import Model
from ragbag.runtime.parts import ModelParts, RunOptions
from ragbag.torch._base import QuantizedModule

Pair = tuple[torch.Tensor, torch.Tensor]


class QuantizedLSTM(QuantizedModule):
    SETTINGS = (
        *("input_size", "hidden_size", "num_layers", "bias"),
        *("batch_first", "dropout", "bidirectional", "proj_size"),
    )
    hidden_size: int
    num_layers: int
    batch_first: bool
    dropout: float
    bidirectional: bool
    proj_size: int

    def __init__(self, original: nn.Module, name: str, weights: LstmWeights, options: RunOptions) -> None:
        super().__init__(original, name, weights.info.dtype, options)
        self._element_types = {key: array.dtype.str for key, array in weights.arrays.items()}
        self._one_way: Model | None = None
        for key, array in weights.arrays.items():
            self._store(key, array.copy())

    def flatten_parameters(self) -> None:
        """Models call this for cuDNN's sake. It does nothing on a CPU."""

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
        vectors = as_floats(steps, "the input")
        initial = None if hx is None else self._initial(hx, len(lengths))
        model = self._model()
        if self.bidirectional and initial is not None:
            arrays = self._run_each_direction(vectors, lengths, *initial)
        else:
            arrays = _encode(model, self._name, vectors, lengths, initial)
        return [self._result(array, [steps, *(hx or ())]) for array in arrays]

    def _initial(self, hx: Pair, batch: int) -> tuple[Floats, Floats] | None:
        """The state to start from, or None for zeros."""
        h, c = as_floats(hx[0], "h_0"), as_floats(hx[1], "c_0")
        cells = self.num_layers * (2 if self.bidirectional else 1)
        expected = (cells, batch, self.proj_size or self.hidden_size), (cells, batch, self.hidden_size)
        if (h.shape, c.shape) != expected:
            raise self._refusal(f"h_0 and c_0 have shapes {h.shape, c.shape}, but must have {expected}.")
        return (h, c) if h.any() or c.any() else None

    def _run_each_direction(
        self, vectors: Floats, lengths: Ints, h: Floats, c: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """`encode` takes no initial state for a bidirectional LSTM, so each cell runs on its own."""
        if self._one_way is None:
            self._one_way = Model(ModelParts({}, {}, self._cells(), revision=""), self._options)
        ends = np.cumsum(lengths)
        backwards = np.repeat(2 * ends - lengths - 1, lengths) - np.arange(len(vectors))
        names, h, c = list(self._one_way.lstms), h.copy(), c.copy()
        for layer in range(self.num_layers):
            halves = []
            for cell, order in enumerate((np.arange(len(vectors)), backwards), 2 * layer):
                own = slice(cell, cell + 1)
                output, h[own], c[own] = _encode(
                    self._one_way, names[cell], vectors[order], lengths, (h[own], c[own])
                )
                halves.append(output[order])
            vectors = np.hstack(halves)
        return vectors, h, c

    def _cells(self) -> dict[str, LstmWeights]:
        arrays, cells = self._weights().arrays, {}
        for tag in (f"_l{layer}{way}" for layer in range(self.num_layers) for way in ("", "_reverse")):
            own = {key: array for key, array in arrays.items() if key.removesuffix("_scale").endswith(tag)}
            cells[self._name + tag] = LstmWeights({key.replace(tag, "_l0"): own[key] for key in own})
        return cells

    def _weights(self) -> LstmWeights:
        return LstmWeights({key: self._stored(key).view(kind) for key, kind in self._element_types.items()})

    def _parts(self) -> ModelParts:
        return ModelParts({}, {}, {self._name: self._weights()}, revision="")

    def _forget(self) -> None:
        self._running = self._one_way = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_one_way": None}


def _encode(
    model: Model, name: str, vectors: Floats, lengths: Ints, initial: tuple[Floats, Floats] | None
) -> tuple[Floats, Floats, Floats]:
    request = EncodeRequest(name, lengths, vectors=vectors, initial=initial, return_sequences=True)
    state = cast(State, model._execute(request))
    return cast(Floats, state.output), state.h, state.c
