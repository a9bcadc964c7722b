"""Defines compression as a list of policies, each with a schedule and six hooks into a training loop."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ovdeploy.checkpoints import nncf_internals
from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.errors import InputError
from ovdeploy.training.layers import BATCH_NORMS, copied, layers_of


@dataclass
class Step:
    """Where training stands, as every hook of a policy sees it.

    Attributes:
        model: The model that is trained.
        optimizer: Its optimizer, if one was given.
        epoch: The present epoch, counted from zero.
        batch: The present batch of that epoch, counted from zero.
        args: The model's positional arguments, from its forward pass until the batch ends.
        kwargs: Its keyword arguments, for the same time.
        outputs: What it returned, for the same time.
    """

    model: nn.Module = field(repr=False)
    optimizer: torch.optim.Optimizer | None = field(default=None, repr=False)
    epoch: int = -1
    batch: int = -1
    args: tuple[Any, ...] = field(default=(), repr=False)
    kwargs: Mapping[str, Any] = field(default_factory=dict, repr=False)
    outputs: Any = field(default=None, repr=False)


class Policy:
    """The base class for a technique that acts during training. Override the hooks that you need.

    Args:
        start_epoch: The first epoch in which the hooks run, counted from zero.
        end_epoch: The first epoch in which they no longer run. By default they run to the end.
        frequency: They run in every so many epochs.
    """

    def __init__(self, *, start_epoch: int = 0, end_epoch: int | None = None, frequency: int = 1) -> None:
        if start_epoch < 0 or frequency < 1 or (end_epoch is not None and end_epoch <= start_epoch):
            raise InputError(
                f"{type(self).__name__} has start epoch {start_epoch}, end epoch {end_epoch} and frequency "
                f"{frequency}. It must start at 0 or later, end after it starts, and have a frequency of 1 or more."
            )
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.frequency = frequency

    def is_scheduled(self, epoch: int) -> bool:
        """Return whether `epoch` is one of those that the start, end and frequency select."""
        has_ended = self.end_epoch is not None and epoch >= self.end_epoch
        return epoch >= self.start_epoch and not has_ended and (epoch - self.start_epoch) % self.frequency == 0

    def runs_in(self, epoch: int) -> bool:
        """Return whether the hooks are called in `epoch`. Override this to act outside the schedule too."""
        return self.is_scheduled(epoch)

    @property
    def epochs_needed(self) -> int:
        """The least number of epochs in which this policy reaches its goal, such as its final sparsity."""
        return 0

    def epoch_begin(self, step: Step) -> None:
        """Act before an epoch's first batch."""

    def batch_begin(self, step: Step) -> None:
        """Act before a batch's forward pass."""

    def before_backward(self, step: Step, loss: Tensor) -> Tensor:
        """Return the loss to run backward on, given the loss so far."""
        return loss

    def before_step(self, step: Step) -> None:
        """Act after the backward pass, before the optimizer's step."""

    def batch_end(self, step: Step) -> None:
        """Act after the optimizer's step."""

    def epoch_end(self, step: Step) -> None:
        """Act after an epoch's last batch."""

    def state_dict(self) -> dict[str, Any]:
        """Return what this policy needs in order to resume from a checkpoint."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""


class Compression:
    """Runs the policies of one model. Call its six hooks from your loop, or hand it to the Lightning callback.

    Args:
        model: The model that is trained.
        policies: The policies, in the order in which their hooks run.
        optimizer: The model's optimizer, for policies that need it.
    """

    def __init__(
        self, model: nn.Module, policies: Iterable[Policy], *, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        self.policies = list(policies)
        inner = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        self.step = Step(inner, optimizer)
        self._running: list[Policy] = []
        self._listeners = contextlib.ExitStack()

    @property
    def is_settled(self) -> bool:
        """Whether every policy has had its `epochs_needed` by the end of this epoch, as to reach its final sparsity."""
        return all(policy.epochs_needed <= self.step.epoch + 1 for policy in self.policies)

    def epoch_begin(self, epoch: int | None = None) -> None:
        """Start `epoch`, or by default the next one, and tell the policies that run in it."""
        self.step.epoch = self.step.epoch + 1 if epoch is None else epoch
        self.step.batch = -1
        self._running = [policy for policy in self.policies if policy.runs_in(self.step.epoch)]
        for policy in self._running:
            policy.epoch_begin(self.step)

    def batch_begin(self) -> None:
        """Start a batch. Call this before the forward pass."""
        if self.step.epoch < 0:
            raise InputError("Call epoch_begin() before the first batch_begin().")
        self._forget()
        self.step.batch += 1
        model = self.step.model
        self._listeners.enter_context(model.register_forward_pre_hook(self._remember_call, with_kwargs=True))
        self._listeners.enter_context(model.register_forward_hook(self._remember_outputs))
        for policy in self._running:
            policy.batch_begin(self.step)

    def before_backward(self, loss: Tensor | None = None) -> Tensor:
        """Return the loss to run backward on: yours, as the policies have changed it. Without labels, pass none."""
        total = torch.zeros(()) if loss is None else loss
        for policy in self._running:
            total = policy.before_backward(self.step, total)
        return total

    def before_step(self) -> None:
        """Let the policies change the gradients. Call this between the backward pass and the optimizer's step."""
        for policy in self._running:
            policy.before_step(self.step)

    def batch_end(self) -> None:
        """End a batch. Call this after the optimizer's step."""
        for policy in self._running:
            policy.batch_end(self.step)
        self._forget()

    def epoch_end(self) -> None:
        """End an epoch. Call this before you evaluate or save the model."""
        self._forget()
        for policy in self._running:
            policy.epoch_end(self.step)

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch and the state of every policy, for a checkpoint."""
        return {"epoch": self.step.epoch, "policies": [policy.state_dict() for policy in self.policies]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned for the same list of policies."""
        if len(state["policies"]) != len(self.policies):
            raise InputError(f"The state is of {len(state['policies'])} policies, and there are {len(self.policies)}.")
        self.step.epoch = state["epoch"]
        for policy, own in zip(self.policies, state["policies"], strict=True):
            policy.load_state_dict(own)

    def _remember_call(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.step.args, self.step.kwargs = copied(Arguments(args, kwargs))

    def _remember_outputs(self, _: nn.Module, args: Any, outputs: Any) -> None:
        self.step.outputs = outputs

    def _forget(self) -> None:
        """Remove the hooks that record the model's calls, and clear the arguments and outputs from `step`."""
        self._listeners.close()
        self.step.args = ()
        self.step.kwargs = {}
        self.step.outputs = None


class Quantization(Policy):
    """A policy that schedules the quantizers of a model that `wrap` returned.

    They are switched off while the model trains before `start_epoch`, and are on from then on and between epochs. Their
    ranges are learned only in the scheduled epochs.
    """

    _quantizers: tuple[Any, ...] = ()

    def runs_in(self, epoch: int) -> bool:
        return True

    @property
    def epochs_needed(self) -> int:
        return self.start_epoch + 1 if self.start_epoch else 0

    def epoch_begin(self, step: Step) -> None:
        self._quantizers = self._quantizers or tuple(nncf_internals.quantizers(step.model).values())
        if not self._quantizers:
            raise InputError("The Quantization policy needs a model with quantizers: see ovdeploy.training.wrap.")
        for quantizer in self._quantizers:
            nncf_internals.switch_quantizer(quantizer, on=step.epoch >= self.start_epoch)

    def before_step(self, step: Step) -> None:
        if self.is_scheduled(step.epoch):
            return
        for quantizer in self._quantizers:
            quantizer.zero_grad(set_to_none=True)

    def epoch_end(self, step: Step) -> None:
        # Whatever is evaluated or saved between epochs is the quantized model.
        for quantizer in self._quantizers:
            nncf_internals.switch_quantizer(quantizer, on=True)


class FrozenBatchNorm(Policy):
    """Keeps BatchNorm's statistics as they are, so that training sees the model as it will be exported."""

    _frozen: tuple[nn.Module, ...] = ()

    def batch_begin(self, step: Step) -> None:
        # For one batch at a time, since a host changes the modes in between to validate.
        self._frozen = tuple(p.eval() for p in step.model.modules() if isinstance(p, BATCH_NORMS) and p.training)

    def batch_end(self, step: Step) -> None:
        for part in self._frozen:
            part.train()


class HeldZeros(Policy):
    """A policy that sets the masked weights back to zero after every batch, as training would make them grow again.

    `masks` holds a tensor for each layer's name, which is false where a weight must be zero.
    """

    def __init__(self, **schedule: Any) -> None:
        super().__init__(**schedule)
        self.masks: dict[str, Tensor] = {}

    @classmethod
    def of(cls, model: nn.Module) -> HeldZeros:
        """Return a policy that keeps the present zeros of `model`, in each layer whose weights are over 10% zeros.

        A layer whose weights are all zero is left out.
        """
        policy = cls()
        masks = {name: layer.weight != 0 for name, layer in layers_of(model).items()}
        policy.masks = {name: mask for name, mask in masks.items() if 0 < mask.float().mean() < 0.9}
        return policy

    def batch_end(self, step: Step) -> None:
        self.apply(step.model)

    @torch.no_grad()
    def apply(self, model: nn.Module) -> None:
        """Set the masked weights of `model` to zero."""
        for name, mask in self.masks.items():
            weight = model.get_parameter(f"{name}.weight".lstrip("."))
            self.masks[name] = mask.to(weight.device)
            weight.mul_(self.masks[name])

    def state_dict(self) -> dict[str, Any]:
        return {"masks": self.masks}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.masks = dict(state["masks"])
