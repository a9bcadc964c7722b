"""Rewrites a model that has torch.ao's fake quantizers into the form that runtimes turn into INT8 kernels.

That form has a Q/DQ pair (QuantizeLinear, then DequantizeLinear) right before each layer and on its weights, and no
BatchNorm inside a layer.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.ao.nn import qat
from torch.ao.nn.intrinsic import qat as fused
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize, ObserverBase
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ovdeploy import journal
from ovdeploy.checkpoints.ao_quantizers import WEIGHT_QUANTIZER, fake_quantizers, rounds_activations
from ovdeploy.errors import InputError, first_few
from ovdeploy.exporting.flattening import FlatModule
from ovdeploy.exporting.qdq_pairs import Grid, QdqPair
from ovdeploy.signature import Tensors

_WITHOUT_BATCH_NORM: dict[type, type[nn.Module]] = {
    fused.ConvBn1d: qat.Conv1d,
    fused.ConvBn2d: qat.Conv2d,
    fused.ConvBn3d: qat.Conv3d,
    fused.ConvBnReLU1d: fused.ConvReLU1d,
    fused.ConvBnReLU2d: fused.ConvReLU2d,
    fused.ConvBnReLU3d: fused.ConvReLU3d,
    fused.LinearBn1d: qat.Linear,
}
# torch puts no quantizer after these, since their integer kernels keep the scale and zero point of their input.
_KEEP_THE_GRID = (
    *("relu", "hardtanh", "clamp", "max_pool", "avg_pool", "adaptive_", "mean", "interpolate", "pad", "dropout"),
    *("flatten", "view", "reshape", "squeeze", "unsqueeze", "permute", "transpose", "contiguous", "__getitem__"),
    *("chunk", "split", "pixel_shuffle", "channel_shuffle"),
)


def replace_fake_quantizers(flat: FlatModule, example: Tensors) -> None:
    """Replace the model's torch.ao fake quantizers with Q/DQ pairs, and fold its BatchNorms, in place.

    The model is run once on `example` to see which quantizers are used. If only weights are quantized, they are rounded
    and stay in float, with a warning. Raise InputError if a quantizer that is used has no range yet.
    """
    model = flat.inner
    quantizers = fake_quantizers(flat.inner)
    for layer in [layer for layer in model.modules() if type(layer) in _WITHOUT_BATCH_NORM]:
        _fold_batch_norm(layer)
    run = _Run.of(flat, example)
    blind = [name for name, quantizer in quantizers.items() if quantizer in run.ranks and _has_no_range(quantizer)]
    if blind:
        raise InputError(
            f"The fake quantizers {first_few(blind, 3)} have seen no data, so they have no range. Train or calibrate "
            "the prepared model with its observers enabled, or load its trained weights."
        )
    in_integers = rounds_activations(model)
    if run.ranks and not in_integers:
        journal.warn(
            "Only the weights have fake quantizers with fixed ranges, so the model runs in float, on the rounded "
            "weights. For INT8, run ovdeploy quantize on the result."
        )
    for layer, sources in run.sources.items():
        source = sources.pop() if len(sources) == 1 else None
        if source is not None and len(source.scale) == 1:
            # The values are inside the range already, so all eight bits will do.
            grid = _grid(source, 0)
            limits = torch.iinfo(torch.int8 if grid.low < 0 else torch.uint8)
            layer.add_module("input_pair", QdqPair(grid._replace(low=limits.min, high=limits.max), 0))
            layer.register_forward_pre_hook(_round_input)
    for name, quantizer in quantizers.items():
        parent = model.get_submodule(name.rpartition(".")[0])
        pair: nn.Module = nn.Identity()
        if quantizer in run.ranks and in_integers and quantizer.qscheme != torch.per_channel_affine_float_qparams:
            pair = QdqPair(_grid(quantizer, run.ranks[quantizer]), run.ranks[quantizer])
        elif quantizer in run.ranks:
            # Rounded once and for all. An embedding's zero points are fractions, which Q/DQ cannot hold.
            parent.get_parameter("weight").data = quantizer(parent.weight)
        model.set_submodule(name, pair)
    for name, part in list(model.named_modules(remove_duplicate=False)):
        if isinstance(part, ObserverBase):
            model.set_submodule(name, nn.Identity())


def _round_input(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return layer.input_pair(args[0]), *args[1:]


def _fold_batch_norm(layer: Any) -> None:
    """Fold a fused QAT layer's BatchNorm into its weights, in place, keeping its hooks and quantizers.

    Training rounded the folded weights, so the quantizers' ranges already fit them.
    """
    norm = layer.bn
    layer.weight, layer.bias = fuse_conv_bn_weights(
        layer.weight, layer.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )
    del layer.bn
    layer.__class__ = _WITHOUT_BATCH_NORM[type(layer)]


def _has_no_range(quantizer: Any) -> bool:
    """Return whether a fake quantizer's range was never observed, learned or set by hand."""
    least = getattr(getattr(quantizer, "activation_post_process", None), "min_val", torch.zeros(1))
    has_observed = least.numel() and least.isfinite().all()
    # The fused kind works its scale out from the observer on each call.
    return not has_observed and (isinstance(quantizer, FusedMovingAvgObsFakeQuantize) or (quantizer.scale == 1).all())


def _grid(quantizer: Any, rank: int) -> Grid:
    low, high = quantizer.quant_min, quantizer.quant_max
    zero_point = quantizer.zero_point.detach().float().round().clamp(low, high)
    scale = quantizer.scale
    if (
        isinstance(quantizer, FusedMovingAvgObsFakeQuantize)
        and quantizer.is_symmetric_quant
        and low < 0
        and len(scale) > 1
    ):
        # It gives a channel of one sign a zero point, which INT8 kernels do not take. torch's convert drops it too.
        scale = torch.where(zero_point == 0, scale, quantizer.calculate_qparams()[0])
        zero_point = torch.zeros_like(zero_point)
    return Grid(low, high, scale, zero_point, quantizer.ch_axis % rank if len(scale) > 1 else None)


class _Run(TorchFunctionMode):
    """Records, during one forward pass, which fake quantizers ran and which of them rounded each layer's input."""

    def __init__(self) -> None:
        super().__init__()
        # The rank of each one's input.
        self.ranks: dict[nn.Module, int] = {}
        # For each quantized layer, those whose grid its inputs keep; None for an input that gets no new pair.
        self.sources: dict[nn.Module, set[Any]] = defaultdict(set)
        # For each tensor, the quantizer whose grid it has, and whether it is that quantizer's own output.
        self._grids = WeakIdKeyDictionary()

    @classmethod
    def of(cls, flat: FlatModule, example: Tensors) -> _Run:
        run = cls()
        quantizers = fake_quantizers(flat.inner)
        enabled = {name: quantizer for name, quantizer in quantizers.items() if quantizer.fake_quant_enabled}
        with contextlib.ExitStack() as hooks:
            for name, quantizer in enabled.items():
                hooks.enter_context(quantizer.register_forward_hook(run._rounded))
                if name.endswith(WEIGHT_QUANTIZER):
                    layer = flat.inner.get_submodule(name.rpartition(".")[0])
                    hooks.enter_context(layer.register_forward_pre_hook(run._entered))
            with run:
                flat.run(example)
        return run

    def _rounded(self, quantizer: nn.Module, args: tuple[Any, ...], output: torch.Tensor) -> None:
        self.ranks[quantizer] = output.ndim
        self._grids[output] = (quantizer, True)

    def _entered(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        quantizer, is_direct = self._grids.get(args[0], (None, True)) if args else (None, True)
        self.sources[layer].add(None if is_direct else quantizer)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and isinstance(args[0], torch.Tensor) and args[0] in self._grids:
            name = getattr(func, "__name__", "")
            quantizer = self._grids[args[0]][0]
            made = result if isinstance(result, tuple) else (result,)
            for tensor in made:
                if isinstance(tensor, torch.Tensor) and name.startswith(_KEEP_THE_GRID):
                    self._grids[tensor] = (quantizer, False)
                elif tensor is args[0]:
                    # Changed in place.
                    del self._grids[tensor]
        return result
