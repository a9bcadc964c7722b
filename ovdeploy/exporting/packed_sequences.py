"""Traces packed sequences as padded ones, with ordinary recurrent layers.

torch's exporter fails where only the last state is used, and drops the padding value and the total length. OpenVINO
ignores the lengths of ONNX's recurrent layers once an axis is free. So no layer is given lengths here: each runs
forward over the padding, and its last real step is picked afterwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ovdeploy.checkpoints.torch_internals import PACK, UNPACK

_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# A sigmoid this far from zero is 0 or 1 in float32.
_SATURATED = 20


class PaddedSequences(TorchFunctionMode):
    """A torch mode in which packing, unpacking and recurrent layers work on padded tensors, for tracing.

    The packed data is traced too, for models that use it. Where none does, the exporter drops it.
    """

    def __init__(self) -> None:
        super().__init__()
        # By the id of the packed data and of the batch sizes. Each entry holds its key's tensor, to keep the id taken.
        self._padded: dict[int, tuple[Tensor, Tensor]] = {}
        self._lengths: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == PACK:
            return self._pack(*args)
        if name == "__getitem__" and id(args[0]) in self._lengths and isinstance(args[1], int) and args[1] == 0:
            return self._lengths[id(args[0])][1].size(0)
        if len(args) > 1 and id(args[1]) in self._lengths:
            if name == UNPACK:
                return self._pad(*args)
            if name in _LAYERS:
                return self._recur(func, *args)
        return func(*args, **(kwargs or {}))

    def _pack(self, padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        padded = padded.transpose(0, 1) if batch_first else padded
        is_real = torch.arange(padded.size(0))[:, None] < lengths
        batch_sizes = is_real.sum(1)[: lengths.max()]
        self._lengths[id(batch_sizes)] = batch_sizes, lengths, is_real
        return self._packed(padded, is_real), batch_sizes

    def _packed(self, padded: Tensor, is_real: Tensor) -> Tensor:
        data = padded.flatten(0, 1).index_select(0, is_real.flatten().nonzero()[:, 0])
        self._padded[id(data)] = data, padded
        return data

    def _unpacked(self, data: Tensor, is_real: Tensor) -> Tensor:
        """Return packed data as a padded tensor of [steps, batch, ...], with arbitrary values in the padding."""
        if id(data) in self._padded:
            return self._padded[id(data)][1]
        return data[(is_real.flatten().long().cumsum(0) - 1).reshape(is_real.shape)]

    def _pad(self, data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, total: Any) -> Any:
        _, lengths, is_real = self._lengths[id(batch_sizes)]
        steps = torch.arange(total)
        padded = self._unpacked(data, is_real).index_select(0, steps.clamp(max=is_real.size(0) - 1))
        is_padding = (steps[:, None] >= lengths)[(..., *[None] * (padded.ndim - 2))]
        padded = padded.masked_fill(is_padding, value)
        return padded.transpose(0, 1) if batch_first else padded, lengths

    def _recur(self, func: Any, data: Tensor, batch_sizes: Tensor, first: Any, weights: Any, *settings: Any) -> Any:
        has_biases, layers, _, _, is_bidirectional = settings
        _, lengths, is_real = self._lengths[id(batch_sizes)]
        steps = self._unpacked(data, is_real)
        directions = 2 if is_bidirectional else 1
        is_lstm = func.__name__ == "lstm"
        times = torch.arange(steps.size(0))[:, None]
        # Each sequence reversed within its own length, so that its padding still comes last.
        backwards = torch.where(is_real, lengths - 1 - times, times)
        # Multiplying by this changes no real step. It keeps NNCF from moving a layer's quantizer back across a gather,
        # where OpenVINO's INT8 kernels do not find it.
        weight = is_real[..., None].to(steps.dtype)
        each = len(weights) // (layers * directions)
        hidden = []
        cells = []

        def run(inputs: Tensor, row: int, own: Sequence[Tensor]) -> Any:
            state = [part[row : row + 1] for part in first] if is_lstm else first[row : row + 1]
            return func(inputs, state, list(own), has_biases, 1, 0.0, False, False, False)

        for layer in range(layers):
            sides = []
            for is_backward in range(directions):
                row = layer * directions + is_backward
                inputs = _at(steps, backwards) if is_backward else steps
                own = weights[row * each : (row + 1) * each]
                outputs = run(inputs * weight, row, own)[0]
                sides.append(_at(outputs, backwards) if is_backward else outputs)
                hidden.append(_at(outputs, lengths[None] - 1) * weight[:1])
                if is_lstm:
                    # The outputs do not hold the cell. The exporter drops this second layer unless the cell is used.
                    marked = torch.cat([inputs.masked_fill(~is_real[..., None], 0), -weight], 2)
                    # The last feature becomes 1 in the padding. A sum, unlike cat, also holds the quantizer.
                    marked = marked + (torch.arange(marked.size(2)) == inputs.size(2))
                    cells.append(run(marked, row, [_holding_the_cell(own, has_biases), *own[1:]])[2])
            steps = torch.cat(sides, 2) if is_bidirectional else sides[0]
        return self._packed(steps, is_real), *(torch.cat(states) for states in (hidden, cells) if states)


def _at(steps: Tensor, times: Tensor) -> Tensor:
    """Return steps picked from a [steps, batch, features] tensor, so that result[i, b] is steps[times[i, b], b]."""
    return steps.gather(0, times[..., None].expand(-1, -1, steps.size(2)))


def _holding_the_cell(weights: Sequence[Tensor], has_biases: bool) -> Tensor:
    """Return an LSTM layer's input weight matrix with one more column, for an extra input feature that marks padding.

    While that feature is 1, it shuts the input gate and opens the forget gate, so the cell state does not change.
    `weights` holds the layer's input weights, hidden weights and, with `has_biases`, its two biases.
    """
    most = weights[1].abs().sum(1) + ((weights[2] + weights[3]).abs() if has_biases else 0) + _SATURATED
    signs = torch.tensor([-1.0, 1.0, 0.0, 0.0]).repeat_interleave(int(weights[0].size(0)) // 4)
    return torch.cat([weights[0], (most * signs)[:, None]], 1)
