"""Fits a checkpoint's weights to a module strictly, looking past the prefixes that wrappers add."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ovdeploy import journal
from ovdeploy.checkpoints.reading import StateDict, Weights
from ovdeploy.checkpoints.torch_internals import EXTRA_STATE, layer_versions, with_layer_versions
from ovdeploy.checkpoints.unpickling import plain_data
from ovdeploy.errors import InputError, first_few, gist
from ovdeploy.signature import format_shape

# What a training wrapper keeps beside the model. Any other leftover may be part of the model itself.
_TRAINING_ONLY = re.compile(r"criterion|loss|metric|acc(uracy)?\b|teacher|(\b|_)ema(\b|_)|n_averaged")
_COUNTER = "num_batches_tracked"
_ADAPTER = re.compile(
    r"(^|\.)((lora|vera|hada|lokr|oft|boft|ia3)_\w+|base_layer|base_model\.model|prompt_encoder)(\.|$)"
)
_TORCH_AO = re.compile(r"(^|\.)(weight_fake_quant|activation_post_process(_\d+)?)\.")


@dataclass(frozen=True)
class View:
    """A checkpoint's weights as seen with one wrapper's prefix, such as "model.", removed from their names.

    `left_out` names the tensors that did not have that prefix.
    """

    prefix: str
    weights: StateDict
    left_out: tuple[str, ...] = ()


def views(weights: Weights) -> Iterator[View]:
    """Yield the possible namings of a checkpoint's weights: as stored, and then with more and more prefixes removed.

    The prefixes are those that wrappers add, such as DataParallel's "module." or a training class's "model.". From the
    second naming on, the masks of torch.nn.utils.prune are multiplied into their weights.
    """
    yield View("", StateDict.of(weights))
    cleaned = StateDict.of(weights).renamed(_clean)
    # torch.nn.utils.prune keeps a weight as its original values and a mask.
    for stem in [name.removesuffix("_orig") for name in cleaned if name.endswith("_orig")]:
        if f"{stem}_mask" in cleaned:
            cleaned[stem] = cleaned.pop(f"{stem}_orig") * cleaned.pop(f"{stem}_mask")
    if cleaned.keys() != weights.keys():
        yield View("", cleaned)
    prefix = ""
    while True:
        heads = {n.removeprefix(prefix).partition(".")[:2] for n in cleaned if n.startswith(prefix)}
        kept = [head for head, dot in heads if not _TRAINING_ONLY.search(head)]
        if len(kept) != 1 or (kept[0], ".") not in heads:
            return
        prefix += kept[0] + "."
        yield View(prefix, cleaned.under(prefix), tuple(name for name in cleaned if not name.startswith(prefix)))


def innermost(weights: Weights) -> Weights:
    """Return the weights with every wrapper's prefix, such as "module." or "model.", removed from their names."""
    return [*views(weights)][-1].weights


def _clean(name: str) -> str:
    """Return a weight's name without the "_orig_mod." and "module." that torch.compile and DataParallel add.

    Old DenseNet names are updated too: "norm.1" becomes "norm1".
    """
    name = re.sub(r"(?<![^.])(_orig_mod|module)\.", "", name)
    return re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2.", name)


@dataclass(frozen=True)
class Differences:
    """The tensors in which a checkpoint and an architecture disagree."""

    missing: list[str]
    unexpected: list[str]
    # Each is a name with its two shapes.
    misshapen: list[str]

    @property
    def count(self) -> int:
        return len(self.missing) + len(self.unexpected) + len(self.misshapen)

    def __str__(self) -> str:
        kinds = {
            "missing from the checkpoint": self.missing,
            "not in the architecture": self.unexpected,
            "of another shape": self.misshapen,
        }
        return "; ".join(f"{len(names)} {kind} ({first_few(names, 3)})" for kind, names in kinds.items() if names)


def differences(wanted: Weights, given: Weights) -> Differences:
    """Compare the names and shapes of a checkpoint's `given` tensors with those `wanted` by an architecture."""
    return Differences(
        missing=[name for name in wanted if name not in given and not name.endswith(_COUNTER)],
        unexpected=[name for name in given if name not in wanted and not name.endswith(_COUNTER)],
        misshapen=[
            f"{name} is {format_shape(given[name].shape)}, not {format_shape(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in given and not torch.nn.parameter.is_lazy(tensor) and given[name].shape != tensor.shape
        ],
    )


def tensors_of(module: torch.nn.Module) -> Weights:
    return {n: t for n, t in module.state_dict(keep_vars=True).items() if isinstance(t, torch.Tensor)}


def fits(module: torch.nn.Module, weights: Weights) -> bool:
    """Return whether the weights have exactly the names and shapes of the module's own tensors."""
    return differences(tensors_of(module), weights).count == 0


def load_strictly(
    module: torch.nn.Module,
    weights: Weights,
    architecture: str,
    default_sizes: Mapping[str, int] | None = None,
    *,
    needs_extra_state: bool = False,
) -> None:
    """Load the weights into `module` in place, or raise InputError saying which tensors do not fit.

    The names are tried as stored, and then without the prefixes of wrappers. Each try is a real load, since the
    module's hooks may rename, convert or resize what they are given. `architecture` names the model in errors, and
    `default_sizes`, its constructor's integer defaults, let an error suggest an --arch-arg. With `needs_extra_state`,
    it is an error if the weights lack what the module's get_extra_state saves.
    """
    wanted = tensors_of(module)
    options = [(view, differences(wanted, _with_tied(wanted, view.weights))) for view in views(weights)]
    closest, problems = min(options, key=lambda option: option[1].count)
    failures = {}
    for view, _ in options:
        failure = _load(module, wanted, view.weights)
        if failure is None:
            _review(module, view, needs_extra_state=needs_extra_state)
            return
        failures[id(view)] = failure
    if problems.count == 0:
        raise InputError(f"The weights cannot be loaded into {architecture}: {failures[id(closest)]}.")
    refuse_additions(name for name in closest.weights if name not in wanted)
    _suggest_prefix(wanted, closest.weights, architecture)
    advice = _likely_arguments(wanted, closest.weights, default_sizes or {}) or (
        "Check --arch, pass its arguments with --arch-arg, or choose other weights in the file with --key"
    )
    raise InputError(f"The weights do not fit {architecture}. Tensors: {problems}. {advice}.")


def _load(module: torch.nn.Module, wanted: Weights, weights: StateDict) -> str | None:
    """Load `weights` into `module` strictly. Return None if that worked, or else the reason why it did not.

    `wanted` holds the module's own tensors, by name.
    """
    own = module.state_dict()
    state: dict[str, Any] = dict(_with_tied(wanted, weights))
    for name, item in weights.others.items():
        try:
            state[name] = plain_data(item)
        except TypeError as error:
            if name in own:
                raise InputError(
                    f"The checkpoint's {name} holds a {error}, which cannot be read without running code. If you "
                    "trust the file, pass --trust-pickle."
                ) from error
    misfits: list[str] = []

    def judge(_: torch.nn.Module, keys: Any) -> None:
        for names in keys:
            names[:] = [n for n in names if not n.endswith((_COUNTER, EXTRA_STATE)) and n not in weights.others]
        # A module's own load_state_dict may let these pass, and keep random weights.
        misfits[:] = [*keys.missing_keys, *keys.unexpected_keys]

    # A file without layer versions is old to torch, but it may as well have come through safetensors.
    possible_versions = [weights.versions] if weights.versions else [{}, layer_versions(own)]
    for versions in possible_versions:
        try:
            # Through the base class, because TorchScript hides this method.
            with torch.nn.Module.register_load_state_dict_post_hook(module, judge):
                module.load_state_dict(with_layer_versions(state, versions), strict=True)
        # A load hook can fail in any way.
        except Exception as error:
            failure = gist(error)
        else:
            return first_few(misfits) or None
    return failure


def _review(module: torch.nn.Module, view: View, *, needs_extra_state: bool) -> None:
    """Check a module after the weights in `view` were loaded, and log any prefix removed and any tensors left out.

    Raise InputError if the weights hold NaN, or if `needs_extra_state` is set and the checkpoint lacks what the
    module's get_extra_state saves.
    """
    if view.prefix:
        journal.note(f"Removed the prefix '{view.prefix}' from the weights' names")
    if view.left_out:
        journal.assume(f"{first_few(view.left_out, 3)} are used only in training, so they are left out")
    given = view.weights.keys() | view.weights.others.keys()
    state = module.state_dict()
    lacking = [name for name in state if name.endswith(EXTRA_STATE) and name not in given and state[name] is not None]
    if lacking and needs_extra_state:
        raise InputError(
            f"The checkpoint lacks {first_few(lacking, 3)}, which the model keeps beside its weights and may compute "
            "with. Save the whole state_dict() with torch.save. If the values as built are right, load the weights "
            "yourself and pass the module."
        )
    if lacking:
        journal.assume(f"{first_few(lacking, 3)} may stay as built, since the checkpoint has no such extra state")
    # Other buffers may hold NaN on purpose, to mean "not set".
    learned = [*module.named_parameters(), *((n, t) for n, t in module.named_buffers() if "running_" in n)]
    if broken := [n for n, t in learned if not torch.nn.parameter.is_lazy(t) and not t.is_meta and t.isnan().any()]:
        raise InputError(
            f"The weights hold NaN in {first_few(broken, 3)}: training diverged. Use an earlier checkpoint."
        )


def refuse_additions(names: Iterable[str]) -> None:
    """Raise InputError if any of these weights' names belongs to a PEFT adapter or to a torch.ao fake quantizer.

    Callers pass the names that the model has no place for, so that the error can say why.
    """
    names = list(names)
    if found := [name for name in names if _ADAPTER.search(name)]:
        raise InputError(
            f"The weights are those of a LoRA or other PEFT adapter ({first_few(found, 2)}), without its settings. "
            "Pass the folder that save_pretrained wrote, which has adapter_config.json; or save the state dict of "
            "model.merge_and_unload(); or name with --arch a function that returns the model with its adapter."
        )
    if found := [name for name in names if _TORCH_AO.search(name)]:
        raise InputError(
            f"The weights hold the ranges of torch.ao's fake quantizers ({first_few(found, 2)}). Name with --arch a "
            "function that returns the model as it was trained: fused, and after prepare_qat."
        )


def _likely_arguments(wanted: Weights, given: Weights, default_sizes: Mapping[str, int]) -> str:
    """Return advice such as "Try --arch-arg classes=10" for weights that have the wrong shapes, or "" if there is none.

    An argument is suggested if the model's `wanted` tensors have its default value, from `default_sizes`, as a size
    where the checkpoint's `given` tensors have another.
    """
    problems = differences(wanted, given)
    if problems.missing or problems.unexpected or not problems.misshapen:
        return ""
    built = {name: tensor for name, tensor in wanted.items() if not torch.nn.parameter.is_lazy(tensor)}
    sizes = {pair for n in built.keys() & given.keys() for pair in zip(built[n].shape, given[n].shape, strict=False)}
    found = {name: {new for old, new in sizes if old == size != new} for name, size in default_sizes.items()}
    flags = [f"--arch-arg {name}={min(values)}" for name, values in found.items() if len(values) == 1]
    return f"Try {' '.join(flags)}" if flags else ""


def _suggest_prefix(wanted: Weights, given: Weights, architecture: str) -> None:
    """Raise InputError suggesting --key if the `given` weights under one prefix would fit the `wanted` ones alone.

    Otherwise do nothing. That part is not simply loaded, because only the user can say whether the rest matters.
    """
    for prefix in dict.fromkeys(name.partition(".")[0] for name in given):
        part = {name.removeprefix(f"{prefix}."): t for name, t in given.items() if name.startswith(f"{prefix}.")}
        if part and differences(wanted, part).count == 0:
            others = first_few((name for name in given if not name.startswith(f"{prefix}.")), 3)
            raise InputError(
                f"The weights as a whole do not fit {architecture}: those under '{prefix}' do, but {others} would "
                f"be left over. If they are not needed, pass --key {prefix}."
            )


def _with_tied(wanted: Weights, given: Weights) -> Weights:
    """Return the `given` weights, adding the missing names of tensors that the model's `wanted` state dict shares.

    safetensors stores such a tied tensor under only one of its names.
    """
    stored = {id(tensor): given[name] for name, tensor in wanted.items() if name in given}
    return {name: stored[id(tensor)] for name, tensor in wanted.items() if id(tensor) in stored} | given
