"""Puts NNCF's quantizers into a copy of a torch model, and takes them out again."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import nn

from ovdeploy import journal
from ovdeploy.bundle.folder import StrPath
from ovdeploy.calibration.planning import config_for
from ovdeploy.calibration.quantizer import QuantizationConfig, calling_nncf, placement_options
from ovdeploy.checkpoints import nncf_internals
from ovdeploy.checkpoints.baking import bake
from ovdeploy.checkpoints.loading import copy_module
from ovdeploy.checkpoints.metadata import EXAMPLE, Arguments
from ovdeploy.checkpoints.stand_ins import CalibrationCall
from ovdeploy.checkpoints.torch_internals import uses_torch_ao
from ovdeploy.errors import InputError, first_few, nearest
from ovdeploy.exporting.flattening import parameter_names
from ovdeploy.exporting.routes import plain_attention
from ovdeploy.graph.name_patterns import TORCH_ALIASES, match_pattern
from ovdeploy.graph.postprocessing import decodes_boxes
from ovdeploy.training.balancing import balance
from ovdeploy.training.calibration_calls import calibration_calls
from ovdeploy.training.layers import copied, evaluating, feeding_no_layer, forward, watching
from ovdeploy.training.operators import in_openvino_terms, operators_of
from ovdeploy.training.saving import load_checkpoint

M = TypeVar("M", bound=nn.Module)


# A squeeze-and-excitation gate, as calibration leaves it. Its input has outlier channels that the gate scales down, and
# one range for them all loses more than training can win back.
_GATING = r".*/_*(r?mul|mean|adaptive_avg_pool2d)_*/\d+$"


def wrap(
    model: M,
    calibration_data: Iterable[Any] | None = None,
    *,
    checkpoint: StrPath | None = None,
    ignore: str | Sequence[str] = (),
    quantize_postprocessing: bool = False,
    target_device: str | None = None,
) -> M:
    """Return a copy of `model` with INT8 quantizers, ready to train or to export. It needs no compiler.

    Args:
        model: The float model. It is not changed.
        calibration_data: Batches to set the ranges from, as a DataLoader yields them. Labels in them are ignored.
        checkpoint: A compressed checkpoint to restore the quantizers and weights from, in place of any data.
        ignore: Modules, globs or kinds of operator to leave in float.
        quantize_postprocessing: Whether a detector's box decoding gets quantizers too.
        target_device: The device that the model is for, such as "vnni". By default it is safe on any x86 CPU.
    """
    if (calibration_data is None) == (checkpoint is None):
        raise InputError(
            "wrap needs one of two things: calibration_data, to set the quantizers' ranges from, or "
            "checkpoint=PATH, to restore them from a compressed checkpoint."
        )
    if nncf_internals.is_wrapped(model):
        raise InputError("The model has NNCF's quantizers already. Train it as it is, or unwrap it first.")
    refuse_torch_ao(model)
    if calibration_data is None:
        restored = load_checkpoint(model, cast(StrPath, checkpoint))[0]
        if not nncf_internals.is_wrapped(restored):
            raise InputError(f"{checkpoint} is a float checkpoint. Load its weights, and pass calibration_data.")
        return restored
    module = copy_module(model)
    with evaluating(module):
        calls = calibration_calls(module, calibration_data)
    bake(module)
    was_training = {name: part.training for name, part in module.named_modules()}
    with torch.random.fork_rng(devices=[]), evaluating(module), plain_attention():
        operators = operators_of(module, calls[0])
        ignored = _ignored(module, [ignore] if isinstance(ignore, str) else ignore, operators, calls[0])
        if operators & {"sigmoid", "hardsigmoid"} and operators & {"mean", "adaptive_avg_pool2d"}:
            ignored.append(_GATING)
        equalised = balance(module, calls)
        if equalised:
            journal.note(f"Equalised the input channels of {first_few(equalised, 3)}")
        kinds = in_openvino_terms(operators)
        wrapped = _quantize(module, calls, config_for(kinds, target_device), ignored)
        _hold_to_seven_bits(wrapped, calls[0])
        if decodes_boxes(kinds) and not quantize_postprocessing:
            for name in feeding_no_layer(wrapped, nncf_internals.quantizers(wrapped), calls[0]):
                nncf_internals.remove_quantizer(wrapped, name)
    if not nncf_internals.quantizers(wrapped):
        raise InputError("Nothing in the model can be quantized: it needs a convolution or a linear layer not ignored.")
    for name, part in wrapped.named_modules():
        part.training = was_training.get(name, model.training)
    nncf_internals.make_picklable(wrapped)
    setattr(wrapped, EXAMPLE, CalibrationCall(*copied(calls[0])))
    return cast(M, wrapped)


def refuse_torch_ao(module: nn.Module) -> None:
    """Refuse a module that has torch.ao's quantizers, which cannot be trained together with NNCF's."""
    if not uses_torch_ao(module):
        return
    from ovdeploy.checkpoints.ao_quantizers import fake_quantizers, rounds_activations

    if fake_quantizers(module) or rounds_activations(module):
        raise InputError(
            "The model has torch.ao's quantizers, which cannot be trained or pruned together with NNCF's. Export it "
            "as it is, which keeps its ranges, or start from the float model."
        )


def unwrap(model: M) -> M:
    """Return a float copy of a model, with its weights as they are now.

    Args:
        model: A model that `wrap` returned. One without quantizers is simply copied.
    """
    module = copy_module(model)
    if nncf_internals.is_wrapped(module):
        known = set(nncf_internals.quantizers(module, disabled_too=True).values())
        if others := {type(hook).__name__ for hook in nncf_internals.hooks_of(module).values() if hook not in known}:
            raise InputError(f"Besides quantizers, NNCF added {first_few(others)}, which the model's weights need.")
        nncf_internals.remove_hooks(module)
    return cast(M, module)


def _ignored(module: nn.Module, patterns: Iterable[str], operators: set[str], call: Arguments) -> list[str]:
    """Turn `--ignore` patterns into regular expressions over NNCF's node names, which read module/operator/count."""
    names = {name: name for name, _ in module.named_modules() if name}
    modules: list[str] = []
    expressions = []
    for pattern in patterns:
        match = match_pattern(pattern, names, operators, TORCH_ALIASES)
        if match is None:
            raise InputError(f"--ignore '{pattern}' matches no module or operator.{nearest(pattern, list(names))}")
        modules += match.parts
        if match.operators:
            kinds = "|".join(map(re.escape, match.operators))
            expressions.append(f".*/_*({kinds})_*/\\d+$")
    inside = [f"^{re.escape(name.replace('.', '/'))}/.*" for name in modules]
    return [*expressions, *inside, *(f"^{re.escape(name)}$" for name in _weighted_nodes(module, modules, call))]


def _weighted_nodes(module: nn.Module, names: list[str], call: Arguments) -> list[str]:
    """Return NNCF's names for the operators that use the named modules' weights.

    They cannot be derived from the modules' names, since NNCF leaves out containers such as ModuleList.
    """
    if not names:
        return []
    with calling_nncf("Finding the ignored layers") as nncf:
        nncf_internals.use_plain_kernels()
        graph = nncf.build_graph(copy_module(module), example_input=_as_nncf_takes_it(module, call))
    weights = [node for node in graph.get_all_nodes() if node.node_name.rpartition(".")[0] in names]
    return [user.node_name for node in weights for user in graph.get_next_nodes(node)]


def _quantize(
    module: nn.Module, calls: Sequence[Arguments], config: QuantizationConfig, ignored: list[str]
) -> nn.Module:
    """Have NNCF insert quantizers into `module` and set their ranges from the calls, and return the result."""
    with calling_nncf("Placing the quantizers") as nncf:
        nncf_internals.use_plain_kernels()
        wrapped: nn.Module = nncf.quantize(
            module,
            nncf.Dataset(calls, lambda call: _as_nncf_takes_it(module, call)),
            subset_size=len(calls),
            ignored_scope=nncf.IgnoredScope(patterns=ignored, validate=False),
            **placement_options(nncf, config),
        )
    return wrapped


@torch.no_grad()
def _hold_to_seven_bits(module: nn.Module, call: Arguments) -> None:
    """Change to seven bits, in place, each weight quantizer whose weights use only half of its 8-bit range.

    NNCF leaves that half empty so that INT8 sums cannot saturate, and training could otherwise grow the weights into
    it. The module is run on `call` to find those quantizers.
    """
    quantizers = nncf_internals.quantizers(module)
    halved = set()

    def see(name: str, values: torch.Tensor, _: object) -> None:
        if isinstance(values, nn.Parameter):
            _, high, steps, _, axis = nncf_internals.quantizer_grid(quantizers[name])
            rows = values.movedim(axis or 0, 0).reshape(len(steps), -1)
            if (rows.abs().amax(1) < 0.51 * high * steps).all():
                halved.add(quantizers[name])

    with watching(quantizers, see):
        forward(module, call)
    for quantizer in halved:
        nncf_internals.narrow_to_seven_bits(quantizer)


def _as_nncf_takes_it(module: nn.Module, call: Arguments) -> Any:
    """Return a copy of the call as a tuple of arguments or a dict of keywords, since NNCF cannot take both."""
    call = copied(call)
    return dict(zip(parameter_names(module), call.args, strict=False)) | dict(call.kwargs) if call.kwargs else call.args
