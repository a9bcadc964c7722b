"""Equalises a torch model's outlier channels before quantization-aware training, which cannot fix them itself.

One outlier channel sets the range of a whole activation, and leaves the others a step or two. Its scale is
moved from the layer that makes it into the weights that read it, which leaves the function as it was.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ovdeploy.calibration.corrections import outlier_scales
from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.exporting.flattening import output_tensors
from ovdeploy.training.layers import Layer, by_channel, by_input, forward, layers_of, watching

# So many of the modules that ran before a layer are tried as the maker of its input.
_PRODUCERS_TRIED = 3


@torch.no_grad()
def balance(module: nn.Module, calls: Sequence[Arguments]) -> list[str]:
    """Scale down the outlier channels of the layers' inputs, and return the names of the layers that read them.

    The outliers are found by running `calls`. The weights of `module` change in place, and its outputs stay the same.
    """
    layers = layers_of(module)
    peaks = _peaks(module, calls)
    expected = _outputs(module, calls[0])
    changed = []
    for names, producers in _shared_inputs(module, calls[0]):
        readers = [layers[name] for name in names]
        reach = torch.stack([by_input(reader).abs().amax((1, 3)).flatten() for reader in readers]).amax(0)
        factors = outlier_scales(peaks[names[0]].cpu().numpy(), reach.cpu().numpy())
        if factors is None:
            continue
        # Powers of two change no bit of the outputs, and can be taken back exactly.
        scales = torch.tensor(2 ** np.rint(np.log2(factors))).to(reach)
        # The proof that only operators which keep a scale lie between is that nothing changes.
        for producer in [p for p in producers if len(p.get_parameter("weight")) == len(scales)][:_PRODUCERS_TRIED]:
            _move(scales, producer, readers)
            if all(map(_same, expected, _outputs(module, calls[0]))):
                changed += names
                break
            _move(1 / scales, producer, readers)
    return changed


def _peaks(module: nn.Module, calls: Sequence[Arguments]) -> dict[str, Tensor]:
    """Run the calls, and return the largest magnitude that each layer sees in each of its input channels."""
    layers = layers_of(module)
    peaks = dict[str, Tensor]()

    def see(name: str, values: Tensor, _: object) -> None:
        if values.numel():
            peak = by_channel(layers[name], values).abs().amax(0)
            peaks[name] = torch.maximum(peak, peaks.get(name, peak))

    with watching(layers, see):
        for call in calls:
            forward(module, call)
    return peaks


def _shared_inputs(module: nn.Module, call: Arguments) -> list[tuple[list[str], list[nn.Module]]]:
    """Run `module`, and return a pair for each tensor that its convolutions or linear layers read.

    A pair holds the names of the layers that read the tensor, and the modules with weights that ran before the first of
    those layers, latest first.
    """
    parts = {n: part for n, part in module.named_modules() if "weight" in dict(part.named_parameters(recurse=False))}
    order: list[nn.Module] = []
    # The tensors are kept, so that no two have the same id.
    shared: dict[int, tuple[Tensor, list[str], list[nn.Module]]] = {}

    def see(name: str, values: Tensor, _: object) -> None:
        if isinstance(parts[name], Layer) and values.numel():
            shared.setdefault(id(values), (values, [], order[::-1]))[1].append(name)
        order.append(parts[name])

    with watching(parts, see):
        forward(module, call)
    return [(names, producers) for _, names, producers in shared.values()]


def _move(scales: Tensor, producer: nn.Module, readers: Sequence[Layer]) -> None:
    """Divide the output channels of `producer` by `scales`, and multiply the weights that read them to match."""
    for name, parameter in producer.named_parameters(recurse=False):
        if name in ("weight", "bias"):
            parameter.div_(scales.reshape(-1, *[1] * (parameter.ndim - 1)))
    for reader in readers:
        grouped = by_input(reader)
        reader.weight.copy_((grouped * scales.reshape(len(grouped), 1, -1, 1)).reshape(reader.weight.shape))


def _outputs(module: nn.Module, call: Arguments) -> list[Tensor]:
    """Run `module`, and return the output of the last layer that ran, followed by the module's own outputs.

    The layer's output is included because a detector's own outputs may be empty.
    """
    last: list[Tensor] = []
    with watching(layers_of(module), lambda name, _, output: last.append(output.clone())):
        outputs = output_tensors(forward(module, call))
    return [*last[-1:], *outputs.values()]


def _same(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors are equal but for rounding."""
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True)
