"""Makes the table by module of a torch model, or of its weights alone."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ovdeploy import journal
from ovdeploy.analysis.findings import OWN_FORWARD, ModuleRow
from ovdeploy.checkpoints.compression import float_weights
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.checkpoints.nncf_internals import runnable
from ovdeploy.checkpoints.reading import Weights
from ovdeploy.exporting.examples import Example
from ovdeploy.exporting.flattening import FlatModule, leaves
from ovdeploy.exporting.probing import run_example
from ovdeploy.exporting.routes import plain_attention
from ovdeploy.signature import Shape

_NOT_PARAMETERS = re.compile(r"running_mean|running_var|num_batches_tracked|.*_mask")
# NNCF keeps a weight's quantizer under the operator that takes it, a/b/conv2d/0__1, or the weight, a:b:weight__0.
_WEIGHT_QUANTIZER = re.compile(
    r"__nncf_hooks\.(?:pre|post)_hooks\.(?:([^.]+)[/:])?"
    r"(?:(?:conv|linear|embedding)\w*/\d+__1|\w*weight\w*__\d+)\.\d+\._num_bits$"
)
_STORAGE = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float64": "fp64", "qint8": "int8"}
_KINDS: dict[str, tuple[type[nn.Module], ...]] = {
    "convolution": (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    "linear": (nn.Linear,),
    "recurrent": (nn.RNNBase, nn.RNNCellBase),
    "embedding": (nn.Embedding, nn.EmbeddingBag),
}


def weight_rows(weights: Weights) -> list[ModuleRow]:
    """Return one row for each module of a state dict.

    The kinds are guessed from names and shapes, and a buffer may pass for a parameter.
    """
    grouped: dict[str, Weights] = {}
    for name, tensor in float_weights(weights).items():
        module, _, leaf = name.rpartition(".")
        grouped.setdefault(module, {})[leaf] = tensor
    bits = _quantized_bits(weights)
    rows = []
    for name, tensors in grouped.items():
        own = {
            leaf: tensor
            for leaf, tensor in tensors.items()
            if not _NOT_PARAMETERS.fullmatch(leaf) and (tensor.is_floating_point() or leaf == "weight")
        }
        if own:
            rows.append(_row(name, _guessed_kind(name, own), own, tensors, bits.get(name)))
    return rows


def module_rows(model: TorchModel, example: Example | None) -> list[ModuleRow]:
    """Return one row for each module of a torch model.

    With an example, the model is run once to find the shapes and multiply-adds.
    """
    bits = _quantized_bits(model.module.state_dict())
    seen: set[int] = set()
    rows = []
    calls = _Calls.watch(model, example) if example else None
    for name, part in _own_modules(model.module).items():
        own: Weights = dict(part.named_parameters(recurse=False))
        row = _row(name, _kind(part), own, dict(part.named_buffers(recurse=False)), bits.get(name))
        # Weights that two modules share are the parameters of the first.
        row = dataclasses.replace(row, parameters=sum(p.numel() for p in own.values() if id(p) not in seen))
        seen.update(map(id, own.values()))
        if calls:
            row = dataclasses.replace(
                row,
                input_shape=calls.inputs.get(name),
                output_shape=calls.outputs.get(name),
                multiply_adds=calls.flops[name] // (2 * calls.batch),
            )
        if own or row.multiply_adds:
            rows.append(row)
    return rows


def _own_modules(module: nn.Module) -> dict[str, nn.Module]:
    """Return the model's modules by name, without those that NNCF added."""
    return {name: part for name, part in module.named_modules() if "__nncf_hooks" not in name}


def _row(name: str, kind: str, own: Weights, beside: Weights, bits: int | None) -> ModuleRow:
    """Return one module's row of the table by module: its parameter count, weight shape, sparsity and precision.

    `own` holds its parameters, and `beside` the tensors among which any pruning masks are. `bits` is the width of its
    weight quantizer, if it has one.
    """
    sizes = 0
    zeros = 0
    matrices = {leaf: tensor for leaf, tensor in own.items() if tensor.ndim > 1}
    for leaf, tensor in matrices.items():
        kept = (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()) != 0
        # torch.nn.utils.prune keeps the weights whole, beside their mask.
        mask = beside.get(leaf.removesuffix("_orig") + "_mask")
        if mask is not None and mask.shape == kept.shape:
            kept &= mask != 0
        sizes += kept.numel()
        zeros += int((~kept).sum())
    first = next(iter((matrices or own).values()), None)
    stored = None if first is None else str(first.dtype).removeprefix("torch.")
    stored = stored and _STORAGE.get(stored, stored)
    return ModuleRow(
        name=name or OWN_FORWARD,
        kind=kind,
        parameters=sum(tensor.numel() for tensor in own.values()),
        weight_shape=None if first is None else tuple(first.shape),
        weight_count=sizes,
        sparsity=zeros / sizes if sizes else None,
        precision=f"int{bits}" if bits else stored,
        weights=stored,
    )


def _quantized_bits(weights: Mapping[str, Any]) -> dict[str, int]:
    """Return the bit width of each module whose weights have one of NNCF's quantizers."""
    found = ((_WEIGHT_QUANTIZER.search(name), tensor) for name, tensor in weights.items())
    return {re.sub("[/:]", ".", match[1] or ""): int(tensor) for match, tensor in found if match}


def _kind(module: nn.Module) -> str:
    by_name = {"normalisation": "norm", "attention": "attention"}
    kinds = [kind for kind, classes in _KINDS.items() if isinstance(module, classes)]
    kinds += [kind for kind, word in by_name.items() if word in type(module).__name__.lower()]
    return kinds[0] if kinds else "other"


def _guessed_kind(name: str, own: Weights) -> str:
    """Guess the kind of a module from its name, and from the names and shapes of its tensors."""
    if any(leaf.startswith("weight_hh") for leaf in own):
        return "recurrent"
    weight = own.get("weight", own.get("weight_orig"))
    if weight is None or weight.ndim == 0:
        return "other"
    if weight.ndim == 1:
        return "normalisation" if "bias" in own else "other"
    if weight.ndim == 2:
        return "embedding" if "emb" in name.lower() and "bias" not in own else "linear"
    return "convolution"


class _Calls:
    """Records each module's shapes at its first call, and its operations in all calls, without its children's."""

    def __init__(self, batch: int) -> None:
        self.batch = batch
        self.flops: Counter[str] = Counter()
        self.inputs: dict[str, Shape | None] = {}
        self.outputs: dict[str, Shape | None] = {}
        self._counter = FlopCounterMode(display=False)
        self._counted = 0
        self._running = [""]

    @classmethod
    def watch(cls, model: TorchModel, example: Example) -> _Calls:
        """Run the model once on the example, and return what was recorded."""
        leading = {array.shape[0] if array.ndim else 1 for array in example.tensors.values()}
        calls = cls(max(leading.pop(), 1) if len(leading) == 1 else 1)
        with contextlib.ExitStack() as scope:
            for name, part in _own_modules(model.module).items():
                if not isinstance(part, torch.jit.ScriptModule):
                    scope.enter_context(part.register_forward_pre_hook(functools.partial(calls._enter, name)))
                    scope.enter_context(part.register_forward_hook(calls._leave))
            # Fused attention and recurrent kernels hide their products from the counter.
            unfused = (plain_attention(), sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False))
            for context in (journal.quiet(), torch.random.fork_rng(devices=[]), runnable(model.module), *unfused):
                scope.enter_context(context)
            with calls._counter:
                run_example(FlatModule(model.module, example.call, None, False).run, example.tensors)
                calls._charge()
        return calls

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        self._charge()
        self._running.append(name)
        self.inputs.setdefault(name, _first_shape(args))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._charge()
        self.outputs.setdefault(self._running.pop(), _first_shape(output))

    def _charge(self) -> None:
        """Add the floating-point operations counted since the last call to the total of the module now running."""
        total = self._counter.get_total_flops()
        self.flops[self._running[-1]] += total - self._counted
        self._counted = total


def _first_shape(value: Any) -> Shape | None:
    return next((tuple(tensor.shape) for _, tensor in leaves(value, "")), None)
