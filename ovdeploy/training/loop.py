"""Runs the training loop one epoch at a time, and keeps all that is needed to continue it exactly."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ovdeploy import journal
from ovdeploy.checkpoints.nncf_internals import quantizers
from ovdeploy.errors import InputError, gist
from ovdeploy.exporting.flattening import as_torch
from ovdeploy.runtime.devices import capabilities
from ovdeploy.training.batches import Batch
from ovdeploy.training.initialising import weight_quantizers
from ovdeploy.training.layers import BATCH_NORMS
from ovdeploy.training.lr_updater import AccuracyAwareLrUpdater
from ovdeploy.training.optimizers import QAT_LR_SCALE, RECOVERY_LR_SCALE, WeightAverage, make_optimizer, make_scheduler
from ovdeploy.training.policies import Compression, Policy
from ovdeploy.training.process_group import ProcessGroup
from ovdeploy.training.seeding import seeded
from ovdeploy.training.trainable import TrainableModel

if TYPE_CHECKING:
    from ovdeploy.training.setup import TrainingSetup


class Loop:
    """Trains one model with its optimizer, schedule and policies.

    Args:
        setup: The data, loss, teacher and settings.
        trainable: The model, which is trained in place.
        policies: The policies to use beside the default ones.
        recovering: Whether the model has been pruned, and so needs a higher learning rate.
    """

    def __init__(
        self, setup: TrainingSetup, trainable: TrainableModel, policies: Sequence[Policy] = (), *, recovering: bool
    ) -> None:
        config = setup.config
        self.trainable = trainable
        self.setup = setup
        self.policies = setup.with_default_policies(trainable, policies, recovering=recovering)
        self._device = train_device(config.train_device, setup.group)
        self._bf16 = _uses_bf16(config.bf16, self._device)
        self._channels_last = _runs_channels_last(trainable)
        is_fitted = bool(quantizers(trainable.module)) and setup.fits_weights
        fitted = weight_quantizers(trainable.module, trainable.example_call) if is_fitted else {}
        module = trainable.module.to(self._device)
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(parameter.is_floating_point() and name not in trainable.model.frozen)
        # One step of a range would undo the rounding that was chosen for it.
        for quantizer in fitted.values():
            quantizer.requires_grad_(False)
        self.optimizer = make_optimizer(module, config, RECOVERY_LR_SCALE if recovering else QAT_LR_SCALE)
        self.scheduler = make_scheduler(self.optimizer, config, max(config.epochs * len(setup.batches), 1))
        self.updater = AccuracyAwareLrUpdater(self.scheduler, host_steps=isinstance(self.scheduler, ReduceLROnPlateau))
        self.compression = Compression(module, self.policies, optimizer=self.optimizer)
        self.average = WeightAverage(self.optimizer, len(setup.batches)) if quantizers(module) else None
        self._forward: nn.Module = trainable.flat()
        if setup.group.size > 1:
            # The quantizers are in place by now; NNCF cannot wrap a DDP module.
            self._forward = nn.parallel.DistributedDataParallel(self._forward, find_unused_parameters=True)

    @property
    def learning_rate(self) -> float:
        """The present learning rate of the weights."""
        return float(self.optimizer.param_groups[0]["lr"])

    def run_epoch(self, epoch: int, deadline: float) -> tuple[float, bool]:
        """Train for one epoch, and return the mean loss and whether all of its batches were run.

        It stops after the first batch that ends past `deadline`, a value of `time.monotonic()`. Raise InputError if no
        batch had a finite loss and gradient.
        """
        setup = self.setup
        losses = []
        title = f"Epoch {epoch + 1} of {setup.config.epochs}"
        with seeded(setup.config.seed, epoch, setup.group.rank), _training_mode(self.trainable.module):
            average = self.average
            if average:
                average.begin()
            self.compression.epoch_begin(epoch)
            batches = setup.batches.epoch(setup.config.seed, epoch, setup.group)
            steps = len(setup.batches)
            for batch in journal.track(batches, title, steps):
                losses.append(self._step(batch))
                is_late = deadline < math.inf and setup.group.broadcast(time.monotonic() > deadline)
                if average:
                    average.update()
                if average and (is_late or len(losses) == steps):
                    average.apply()
                # Only now, so that a policy such as a mask has the last word on the weights.
                self.compression.batch_end()
                if is_late:
                    break
            self.compression.epoch_end()
        self.optimizer.zero_grad()
        finite = [loss for loss in losses if math.isfinite(loss)]
        if not finite:
            raise InputError(
                f"The loss or its gradient is not finite in epoch {epoch + 1}. Check the labels, or lower --lr."
            )
        loss = setup.group.mean(sum(finite) / len(finite))
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(loss)
        return loss, len(losses) == len(setup.batches)

    def _step(self, batch: Batch) -> float:
        """Train on one batch and return its loss. If the gradient is not finite, skip the update and return NaN."""
        compression = self.compression
        label_loss = self.setup.loss
        self.optimizer.zero_grad()
        compression.batch_begin()
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16):
            self._forward(*(_laid_out(tensor.to(self._device), self._channels_last) for tensor in batch.inputs))
            targets = batch.targets.to(self._device) if isinstance(batch.targets, Tensor) else batch.targets
            loss = compression.before_backward(label_loss(compression.step.outputs, targets) if label_loss else None)
        if not loss.requires_grad:
            raise InputError(
                f"There is no loss to train on in epoch {compression.step.epoch + 1}: there are no usable labels, "
                "and distillation is off. Leave it on from the start, or name a --loss."
            )
        loss.backward()
        compression.before_step()
        gradients = [p.grad for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None]
        # One bad batch would otherwise ruin the optimizer's state for good.
        is_sound = bool(nn.utils.get_total_norm(gradients).isfinite())
        if is_sound:
            self.optimizer.step()
            self.updater.step()
        return loss.item() if is_sound else math.nan

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the optimizer, the schedule, the policies and the weights' average."""
        names = ["optimizer", "scheduler", "compression"]
        if self.average:
            names.append("average")
        return {name: getattr(self, name).state_dict() for name in names}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        for name in ("optimizer", "scheduler", "compression"):
            getattr(self, name).load_state_dict(state[name])
        # Earlier checkpoints have none.
        if self.average and "average" in state:
            self.average.load_state_dict(state["average"])


def train_device(name: str, group: ProcessGroup) -> torch.device:
    """Return the torch device on which this process trains, or refuse one that does not work here."""
    try:
        device = torch.device(name.strip().lower())
        if device.type == "cuda" and device.index is None and torch.cuda.is_available():
            device = torch.device("cuda", group.local_rank % torch.cuda.device_count())
        torch.zeros(1, device=device).item()
    # torch fails in several ways for a device that it lacks.
    except Exception as error:
        raise InputError(
            f"torch cannot train on '{name}' here: {gist(error, 120)}. Use --train-device cpu, or a device such as "
            "cuda:0 that this machine and this build of torch have."
        ) from error
    return device


def _uses_bf16(wanted: bool | None, device: torch.device) -> bool:
    """Return whether to train in BF16: as `wanted`, or by default where the device has it in hardware."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device.type == "cpu" and "BF16" in capabilities("CPU")
    if wanted and not is_native:
        journal.warn(f"This {device.type.upper()} has no BF16 arithmetic, so --bf16 is emulated, and slow.")
    return is_native if wanted is None else wanted


def _laid_out(tensor: Tensor, channels_last: bool) -> Tensor:
    """Return a batch of images in channels-last memory order if that is asked for, and any other tensor as it is."""
    is_image = channels_last and tensor.ndim == 4 and tensor.is_floating_point()
    return tensor.contiguous(memory_format=torch.channels_last) if is_image else tensor


def _runs_channels_last(trainable: TrainableModel) -> bool:
    """Return whether the model has 2D convolutions and accepts channels-last images, on which those train faster.

    A `view` in its forward may refuse them.
    """
    inputs = trainable.small_batch() if trainable.takes_batches else as_torch(trainable.example)
    try:
        with torch.no_grad():
            trainable.flat()(*(_laid_out(tensor, True) for tensor in inputs))
    except Exception:
        return False
    return any(isinstance(part, nn.Conv2d) for part in trainable.module.modules())


@contextlib.contextmanager
def _training_mode(module: nn.Module) -> Iterator[None]:
    """Turn gradients on for the block, with the module's BatchNorm layers in training mode and the rest in evaluation.

    The module thus trains as it will be exported, without dropout or auxiliary heads. Recurrent layers on CUDA are in
    training mode too. After the block, the whole module is in evaluation mode.
    """
    for part in module.modules():
        # cuDNN has no backward pass for a recurrent layer in evaluation mode.
        needs_cudnn = isinstance(part, nn.RNNBase) and next(part.parameters()).is_cuda
        part.training = needs_cudnn or isinstance(part, BATCH_NORMS)
    try:
        with torch.enable_grad():
            yield
    finally:
        module.eval()
