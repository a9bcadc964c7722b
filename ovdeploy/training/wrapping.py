"""Puts NNCF's quantizers into a copy of a torch model, and takes them out again."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ovdeploy import journal
from ovdeploy.bundle.folder import StrPath
from ovdeploy.calibration.planning import target_rules
from ovdeploy.calibration.quantizer import calling_nncf
from ovdeploy.checkpoints import nncf_internals
from ovdeploy.checkpoints.baking import bake
from ovdeploy.checkpoints.conventions import EXAMPLE, Arguments
from ovdeploy.checkpoints.loading import copy_module
from ovdeploy.data.items import TARGET_NAMES
from ovdeploy.data.splits import CALIBRATION_SAMPLES
from ovdeploy.errors import InputError, first_few, gist, nearest
from ovdeploy.exporting.flattening import Call, leaves, parameter_names
from ovdeploy.exporting.routes import plain_attention
from ovdeploy.training.balancing import balance
from ovdeploy.training.layers import copied, evaluating, feeding_no_layer, forward, is_named
from ovdeploy.training.saving import load_checkpoint

M = TypeVar("M", bound=nn.Module)

_ATTENTION = (
    {"scaled_dot_product_attention"},
    {"multi_head_attention_forward"},
    {"softmax", "matmul"},
    {"softmax", "bmm"},
)
_SKEWED_ACTIVATIONS = {"silu", "hardswish", "gelu", "erf", "mish", "elu", "selu", "prelu", "leaky_relu"}
# The names by which OpenVINO and ONNX users know torch's operators.
_OPERATOR_ALIASES = {"conv": "conv[123]d", "convolution": "conv[123]d", "gemm": "linear", "matmul": "linear|matmul|bmm"}


def wrap(
    model: M,
    calibration_data: Iterable[Any] | None = None,
    *,
    checkpoint: StrPath | None = None,
    ignore: str | Sequence[str] = (),
    quantize_postprocessing: bool = False,
    target_device: str | None = None,
) -> M:
    """A copy of `model` with INT8 quantizers, ready to train or to export. It needs no compiler.

    `calibration_data` yields batches, as a DataLoader does; labels in them are passed over. Or `checkpoint`
    restores the quantizers and weights of a compressed checkpoint, with no data at all.
    """
    if (calibration_data is None) == (checkpoint is None):
        raise InputError(
            "wrap needs one of two things: calibration_data, to set the quantizers' ranges from, or "
            "checkpoint=PATH, to restore them from a compressed checkpoint."
        )
    if nncf_internals.is_wrapped(model):
        raise InputError("The model has NNCF's quantizers already. Train it as it is, or unwrap it first.")
    if calibration_data is None:
        restored = load_checkpoint(model, cast(StrPath, checkpoint))[0]
        if not nncf_internals.is_wrapped(restored):
            raise InputError(f"{checkpoint} is a float checkpoint. Load its weights, and pass calibration_data.")
        return restored
    module, calls = copy_module(model), _calls(model, calibration_data)
    bake(module)
    was_training = {name: part.training for name, part in module.named_modules()}
    with torch.random.fork_rng(devices=[]), evaluating(module), plain_attention():
        operators = _operators(module, calls[0])
        ignored = _ignored(module, [ignore] if isinstance(ignore, str) else ignore, operators, calls[0])
        if evened := balance(module, calls):
            journal.note(f"Evened out the channels that {first_few(evened, 3)} read")
        wrapped = _quantize(module, calls, operators, ignored, target_device)
        decodes_boxes = bool(operators & {"sigmoid", "exp"} and operators & {"cat", "stack"}) or "nms" in operators
        if decodes_boxes and not quantize_postprocessing:
            for name in feeding_no_layer(wrapped, nncf_internals.quantizers(wrapped), calls[0]):
                nncf_internals.remove_quantizer(wrapped, name)
    if not nncf_internals.quantizers(wrapped):
        raise InputError("Nothing in the model can be quantized: it needs a convolution or a linear layer not ignored.")
    for name, part in wrapped.named_modules():
        part.training = was_training.get(name, model.training)
    setattr(wrapped, EXAMPLE, copied(calls[0]))
    return cast(M, wrapped)


def unwrap(model: M) -> M:
    """A float copy of a wrapped model, with its weights as they are now."""
    module = copy_module(model)
    if nncf_internals.is_wrapped(module):
        known = set(nncf_internals.quantizers(module, disabled_too=True).values())
        if others := {type(hook).__name__ for hook in nncf_internals.hooks_of(module).values() if hook not in known}:
            raise InputError(f"Beside quantizers, NNCF put {first_few(others)} into the model, which its weights need.")
        nncf_internals.remove_hooks(module)
    return cast(M, module)


def _calls(model: nn.Module, data: Iterable[Any]) -> list[Arguments]:
    if isinstance(data, str | os.PathLike):
        raise InputError("wrap takes batches of tensors, such as a DataLoader. For a path, use ovdeploy.finetune.")
    device = next((parameter.device for parameter in model.parameters()), None)
    calls, samples = list[Arguments](), 0
    for batch in data.split(16) if isinstance(data, torch.Tensor) else data:
        call = _without_labels(batch, model)
        tensors = [torch.as_tensor(leaf, device=device) for _, leaf in leaves((call.args, call.kwargs), "")]
        if not tensors or not all(tensor.isfinite().all() for tensor in tensors):
            raise InputError(f"Batch {len(calls)} of the calibration data holds no tensor, or NaN or infinity.")
        calls.append(call.filled(tensors))
        samples += len(tensors[0]) if tensors[0].ndim and not isinstance(batch, Arguments) else 1
        if samples >= CALIBRATION_SAMPLES:
            break
    if not calls:
        raise InputError("The calibration data yields no batch. A generator can be read only once; make a new one.")
    return calls


def _without_labels(batch: Any, model: nn.Module) -> Call:
    if isinstance(batch, Arguments):
        return Call(*batch)
    if isinstance(batch, Mapping):
        accepted = {key: value for key, value in batch.items() if key in parameter_names(model)}
        # A mask is a label only where forward has no parameter of that name.
        inputs = {key: value for key, value in accepted.items() if key not in TARGET_NAMES or "mask" in key}
        others = [value for key, value in batch.items() if key not in TARGET_NAMES]
        return Call((), inputs) if inputs else Call((others[0] if len(others) == 1 else batch,), {})
    if not isinstance(batch, list | tuple):
        return Call((batch,), {})
    if isinstance(batch[0], Mapping):
        return _without_labels(batch[0], model)
    parameters = inspect.signature(model.forward).parameters
    required = [name for name in parameter_names(model) if parameters[name].default is inspect.Parameter.empty]
    return Call(tuple(batch[: len(required) or 1]), {})


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators.add(getattr(func, "__name__", "").partition(".")[0].strip("_"))
        return func(*args, **(kwargs or {}))


def _operators(module: nn.Module, call: Arguments) -> set[str]:
    recorder = _Recorder()
    try:
        with torch.no_grad(), recorder:
            forward(module, call)
    except Exception as error:
        raise InputError(
            f"The model does not run on the first calibration batch: {gist(error)}. Each batch must hold what "
            "forward takes, with a batch axis, and may hold labels after that."
        ) from error
    return recorder.operators


def _ignored(module: nn.Module, patterns: Iterable[str], operators: set[str], call: Arguments) -> list[str]:
    """Regular expressions over NNCF's node names, which read module/operator/count."""
    names, modules, expressions = [name for name, _ in module.named_modules() if name], list[str](), []
    for pattern in patterns:
        operator = _OPERATOR_ALIASES.get(pattern.lower(), re.escape(pattern.lower()))
        if matched := [name for name in names if is_named(name, [pattern])]:
            modules += matched
        elif any(re.fullmatch(operator, known) for known in operators):
            expressions.append(f".*/_*({operator})_*/\\d+$")
        else:
            raise InputError(f"--ignore '{pattern}' matches no module or operator.{nearest(pattern, names)}")
    inside = [f"^{re.escape(name.replace('.', '/'))}/.*" for name in modules]
    return [*expressions, *inside, *(f"^{re.escape(name)}$" for name in _weighted_nodes(module, modules, call))]


def _weighted_nodes(module: nn.Module, names: list[str], call: Arguments) -> list[str]:
    """The operators that use these modules' weights. NNCF's own names leave out containers such as ModuleList."""
    if not names:
        return []
    with calling_nncf("Finding the ignored layers") as nncf:
        nncf_internals.use_plain_kernels()
        graph = nncf.build_graph(copy_module(module), example_input=_as_nncf_takes_it(module, call))
    weights = [node for node in graph.get_all_nodes() if node.node_name.rpartition(".")[0] in names]
    return [user.node_name for node in weights for user in graph.get_next_nodes(node)]


def _quantize(
    module: nn.Module, calls: Sequence[Arguments], operators: set[str], ignored: list[str], target: str | None
) -> nn.Module:
    half_range, rules = target_rules(target, "CPU")
    transformer = any(needed <= operators for needed in _ATTENTION)
    is_skewed = transformer or bool(operators & _SKEWED_ACTIVATIONS)
    with calling_nncf("Placing the quantizers") as nncf:
        nncf_internals.use_plain_kernels()
        wrapped: nn.Module = nncf.quantize(
            module,
            nncf.Dataset(calls, lambda call: _as_nncf_takes_it(module, call)),
            subset_size=len(calls),
            preset=nncf.QuantizationPreset.MIXED if is_skewed else nncf.QuantizationPreset.PERFORMANCE,
            target_device=nncf.TargetDevice[rules],
            model_type=nncf.ModelType.TRANSFORMER if transformer else None,
            ignored_scope=nncf.IgnoredScope(patterns=ignored, validate=False),
            # The weights stay those of the float model, so that it can be had back.
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                overflow_fix=nncf.OverflowFix.ENABLE if half_range else nncf.OverflowFix.DISABLE,
                disable_bias_correction=True,
                batchwise_statistics=False,
                smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=-1),
            ),
        )
    return wrapped


def _as_nncf_takes_it(module: nn.Module, call: Arguments) -> Any:
    """A tuple of arguments or a dict of keywords, never both."""
    call = copied(call)
    return dict(zip(parameter_names(module), call.args, strict=False)) | dict(call.kwargs) if call.kwargs else call.args
