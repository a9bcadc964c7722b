"""Fits a newly wrapped model's weight ranges, rounding and biases to the calibration samples, before any training.

Small steps would take hundreds of batches to get as far, and would not choose the rounding at all.
"""

from __future__ import annotations

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ovdeploy import journal
from ovdeploy.calibration.corrections import bias_shift
from ovdeploy.calibration.rounding import ROWS, covariance_of, round_together
from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.checkpoints.nncf_internals import quantizer_grid, quantizers, range_parameters
from ovdeploy.exporting.routes import plain_attention
from ovdeploy.signature import Array
from ovdeploy.training.layers import (
    BATCH_NORMS,
    Layer,
    by_channel,
    by_input,
    channel_axis,
    evaluating,
    forward,
    layers_of,
    watching,
)
from ovdeploy.training.policies import HeldZeros
from ovdeploy.training.wrapping import unwrap

# Multiples of the range that holds a filter's largest weight. That weight may read a channel that is always zero.
_FACTORS = (1.0, 0.85, 0.7, 0.55, 0.4, 0.28, 0.18, 0.1, 0.05, 0.02, 0.008, 0.003)
# A weight keeps this share of a step of its old value, so that none becomes an exact zero and passes for masked.
_REMAINDER = 0.25
# To bound the memory, about so many input values are kept over all layers...
_MOST_VALUES_KEPT = 200_000_000
# ...but at least so many rows of each layer's.
_LEAST_ROWS = 512


@torch.no_grad()
def fit_weights(module: nn.Module, calls: Sequence[Arguments], frozen: Collection[str]) -> None:
    """Fit a wrapped module's weight ranges, rounding and biases to the calibration `calls`, in place.

    The `frozen` parameters and masked weights keep their values.
    """
    reference = unwrap(module).eval()
    layers = layers_of(module)
    with evaluating(module), plain_attention(), journal.progress("Fitting the weights"):
        owners = weight_quantizers(module, calls[0])
        masked = HeldZeros.of(module).masks
        rows = _input_rows(reference, calls, owners)
        biased = _biased_layers(reference, calls[0], frozen)
        for name in (name for name in owners if name in rows):
            layer = layers[name]
            inputs = np.nan_to_num(np.concatenate(rows.pop(name)), posinf=0, neginf=0)
            # What the inputs' mean adds to the error is left to the bias, where there is one.
            if name in biased:
                inputs -= inputs.mean(0)
            _clip(layer, owners[name], inputs)
            if getattr(layer, "groups", 1) == 1 and name not in masked and _parameter(name, "weight") not in frozen:
                _round(layer, owners[name], inputs)
        _correct_biases(module, reference, calls, frozen)


@torch.no_grad()
def weight_quantizers(module: nn.Module, call: Arguments) -> dict[str, Any]:
    """Run `module` on `call`, and return the weight quantizers that `fit_weights` can adjust, by layer name.

    A layer is included if it is called as a module, shares its weights with no other, and has a symmetric range for
    each filter.
    """
    uses = Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
    names = {id(layer.weight): name for name, layer in layers_of(module).items() if uses[id(layer.weight)] == 1}
    every = quantizers(module)
    found = {}
    ran = set()

    def see(name: str, values: Tensor, _: object) -> None:
        if id(values) in names:
            low, _, steps, zeros, _ = quantizer_grid(every[name])
            if low < 0 and not zeros.any() and len(steps) == len(values):
                found[names[id(values)]] = every[name]

    with evaluating(module), watching(every, see), watching(layers_of(module), lambda name, *_: ran.add(name)):
        forward(module, call)
    return {name: quantizer for name, quantizer in found.items() if name in ran}


def _input_rows(module: nn.Module, calls: Sequence[Arguments], names: Collection[str]) -> dict[str, list[Array]]:
    """Run the calls, and return a random sample of the inputs of each layer in `names`, as one matrix for each call.

    A row holds the values that the layer's filters read at one position. A layer gets up to a few thousand rows.
    """
    layers = {name: layer for name, layer in layers_of(module).items() if name in names}
    width = sum(layer.weight[0].numel() * getattr(layer, "groups", 1) for layer in layers.values())
    most = -(-min(ROWS, max(_MOST_VALUES_KEPT // max(width, 1), _LEAST_ROWS)) // len(calls))
    rng = np.random.default_rng(0)
    rows = defaultdict[str, list[Array]](list)

    def see(name: str, values: Tensor, _: object) -> None:
        if values.numel():
            windows = _windows(layers[name], values)
            places = windows.shape[: windows.ndim + channel_axis(layers[name])]
            chosen = np.unravel_index(rng.permutation(math.prod(places))[:most], places)
            rows[name].append(windows[tuple(map(torch.tensor, chosen))].flatten(1).float().cpu().numpy())

    with watching(layers, see):
        for call in calls:
            forward(module, call)
    return rows


def _windows(layer: Layer, values: Tensor) -> Tensor:
    """Return the patches of the input `values` that the layer's filters read.

    The axes are the batch and the output positions, then the channel, then the positions in the kernel. A linear layer
    gives a matrix with one row for each input vector.
    """
    if isinstance(layer, nn.Linear):
        return values.reshape(-1, layer.in_features)
    maps = values.reshape(-1, *values.shape[channel_axis(layer) :])
    for axis, (size, stride, gap) in enumerate(zip(layer.kernel_size, layer.stride, layer.dilation, strict=True), 2):
        span = (size - 1) * gap + 1
        if isinstance(layer.padding, str):
            padding = span // 2 if layer.padding == "same" else 0
        else:
            padding = layer.padding[axis - 2]
        # Some layers pad in their own forward.
        padding = max(padding, -((maps.shape[axis] - span) // 2))
        maps = nn.functional.pad(maps.movedim(axis, -1), (padding, padding)).movedim(-1, axis)
        maps = maps.unfold(axis, span, stride)[..., ::gap]
    return maps.movedim(1, channel_axis(layer))


def _biased_layers(module: nn.Module, call: Arguments, frozen: Collection[str]) -> set[str]:
    """Return the names of the layers whose mean output can be corrected through a bias that is not `frozen`.

    The bias is the layer's own, or that of a BatchNorm that reads its output. The module is run to find those.
    """
    layers = layers_of(module)
    with_bias = _with_bias(module, frozen)
    biased = set(layers) & set(with_bias)
    last = list[Any]([None, None])

    def see(name: str, values: Tensor, output: object) -> None:
        if name in layers:
            last[:] = name, output
        elif values is last[1]:
            biased.add(last[0])

    with watching({**with_bias, **layers}, see):
        forward(module, call)
    return biased


def _clip(layer: Layer, quantizer: Any, inputs: Array) -> None:
    """Narrow each filter's range in the layer's weight `quantizer`, in place, for the least error in its output.

    `inputs` is a sample of what the layer reads, with one row for each position.
    """
    low, high, steps, *_ = quantizer_grid(quantizer)
    weights = by_input(layer).flatten(2) / steps.reshape(getattr(layer, "groups", 1), -1, 1)
    # A tap that reads only padding here may read values in a larger input, so all of a channel's taps count alike.
    taps = math.prod(layer.weight.shape[2:])
    by_tap = np.square(inputs).reshape(len(inputs), -1, taps).mean((0, 2)).repeat(taps)
    energy = torch.tensor(by_tap).to(weights).reshape(len(weights), -1, 1)
    errors = [((weights / f).round_().clamp_(low, high).mul_(f).sub_(weights).square_() @ energy) for f in _FACTORS]
    factors = torch.tensor(_FACTORS).to(weights)[torch.stack(errors).argmin(0)]
    for parameter in range_parameters(quantizer):
        parameter.mul_(factors.reshape(parameter.shape))


def _round(layer: Layer, quantizer: Any, inputs: Array) -> None:
    """Move the layer's weights close to the integers that GPTQ chooses, so that its quantizer rounds to those."""
    low, high, steps, *_ = quantizer_grid(quantizer)
    weights = layer.weight.flatten(1) / steps[:, None]
    integers = round_together(weights.cpu().numpy(), covariance_of(inputs), np.ones(inputs.shape[1]), min(high, -low))
    chosen = torch.tensor(integers).to(weights)
    layer.weight.copy_(
        (weights.clamp(chosen - _REMAINDER, chosen + _REMAINDER) * steps[:, None]).reshape(layer.weight.shape)
    )


def _correct_biases(
    module: nn.Module, reference: nn.Module, calls: Sequence[Arguments], frozen: Collection[str]
) -> None:
    """Change the biases of `module` so that each layer's mean output matches that in the float `reference`.

    A bias changes during the forward pass, so that later layers see its effect.
    """
    corrections = {name: _BiasCorrection(part) for name, part in _with_bias(module, frozen).items()}
    float_parts = {name: reference.get_submodule(name) for name in corrections}
    with contextlib.ExitStack() as hooks:
        for one in corrections.values():
            hooks.enter_context(one.part.register_forward_pre_hook(one.before))
            hooks.enter_context(one.part.register_forward_hook(one.after))
        hooks.enter_context(watching(float_parts, lambda name, *tensors: corrections[name].expect(*tensors)))
        for call in calls:
            for one in corrections.values():
                one.expected.clear()
            forward(reference, call)
            forward(module, call)


class _BiasCorrection:
    """Hooks that shift one layer's or BatchNorm's bias by the running mean of its error against the float model.

    A BatchNorm's error is taken at its input, as some hold their activation too.
    """

    def __init__(self, part: Any) -> None:
        self.part = part
        self.expected = list[Tensor]()
        self._count = 0
        self._shift = torch.zeros_like(part.bias)

    def expect(self, values: Tensor, output: Tensor) -> None:
        """Store each channel's mean in the float model, as the target for this part's next run in the quantized one.

        The mean is of the input `values` for a BatchNorm, and of the `output` for a layer.
        """
        self.expected.append(self._means(values if _is_norm(self.part) else output))

    def before(self, norm: Any, args: tuple[Tensor, ...]) -> None:
        """Correct a BatchNorm's bias from its input, just before it runs."""
        if _is_norm(norm) and args:
            step = self._step(self._means(args[0]) + self._shift)
            self._shift += step
            norm.bias += step * norm.weight / (norm.running_var + norm.eps).sqrt()

    def after(self, layer: Any, _: object, output: Tensor) -> Tensor:
        """Correct a layer's bias from its output, and return that output with the correction added."""
        if _is_norm(layer):
            return output
        step = self._step(self._means(output))
        layer.bias += step
        return output + step.reshape(-1, *[1] * (-1 - channel_axis(layer)))

    def _step(self, means: Tensor) -> Tensor:
        """Return the correction for this batch: the float model's channel means minus `means`, over the runs so far.

        Dividing by the number of runs makes the corrections add up to the mean error. The result is zero if the float
        model did not run the part as often, as happens in a detector's later layers.
        """
        self._count += 1
        if not self.expected:
            return torch.zeros_like(means)
        shift = bias_shift(_known_values(self.expected.pop(0)), _known_values(means))
        return torch.from_numpy(shift).to(means) / self._count

    def _means(self, values: Tensor) -> Tensor:
        """Return the mean of each channel of `values`, which is an input or an output of this layer or BatchNorm."""
        return (values.movedim(1, -1).flatten(0, -2) if _is_norm(self.part) else by_channel(self.part, values)).mean(0)


def _known_values(means: Tensor) -> Array:
    """Return the means as an array, with NaN in place of any that overflowed."""
    return means.masked_fill(means.isinf(), torch.nan).float().cpu().numpy()


def _with_bias(module: nn.Module, frozen: Collection[str]) -> dict[str, Any]:
    """Return the layers and BatchNorms that have a bias that is not frozen, by name."""
    return {
        name: part
        for name, part in module.named_modules()
        if (isinstance(part, Layer) or (_is_norm(part) and part.running_var is not None))
        and part.bias is not None
        and _parameter(name, "bias") not in frozen
    }


def _is_norm(part: nn.Module) -> bool:
    return isinstance(part, BATCH_NORMS)


def _parameter(module_name: str, name: str) -> str:
    """Return the dotted name of a module's parameter. The root module's name is empty."""
    return f"{module_name}.{name}".lstrip(".")
