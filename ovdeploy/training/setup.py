"""Prepares the batches, loss, teacher and policies for training, with defaults that follow from the data."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ovdeploy import journal
from ovdeploy.calibration.planning import QuantizationScope
from ovdeploy.checkpoints.loading import load_model
from ovdeploy.checkpoints.nncf_internals import is_wrapped, quantizers
from ovdeploy.data.dataset import Indexed
from ovdeploy.errors import InputError, OvdeployError, choose, gist
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.evaluation.limits import Limits
from ovdeploy.exporting.flattening import output_tensors
from ovdeploy.imports import import_named
from ovdeploy.runtime.loading import LoadedModel
from ovdeploy.training.augmentation import choose_augmentation
from ovdeploy.training.batches import Batches
from ovdeploy.training.config import TrainingConfig
from ovdeploy.training.distillation import Distillation
from ovdeploy.training.initialising import fit_weights
from ovdeploy.training.layers import forward
from ovdeploy.training.loop import train_device
from ovdeploy.training.losses import Loss, decoded_heads, label_loss, loss_name, output_kind
from ovdeploy.training.magnitude import MagnitudePruning
from ovdeploy.training.policies import FrozenBatchNorm, HeldZeros, Policy, Quantization
from ovdeploy.training.process_group import ProcessGroup
from ovdeploy.training.trainable import TrainableModel
from ovdeploy.training.wrapping import unwrap, wrap

# Statistics of fewer samples are too noisy to adapt to.
_LEAST_ADAPTING_BATCH = 8
# A range is the mean of each batch's extremes.
CALIBRATION_BATCH = 8
_BUILT_IN = {"quantization": Quantization, "frozen-batch-norm": FrozenBatchNorm, "magnitude": MagnitudePruning}


@dataclass(frozen=True)
class TrainingSetup:
    """Everything that stays the same over every stretch of training on one model.

    Attributes:
        trainable: The model as it came, which is never trained itself.
        config: The training settings.
        group: The processes that train together.
        evaluator: Scores each epoch's model on the search samples.
        limits: The most time that training may take.
        export: Exports weights as the bundle that would be published, and loads it.
        batches: The training samples.
        loss_name: The name of the built-in loss that suits the task.
        loss: The loss on the labels, or None if only distillation is used.
        teacher: The model to distil from, or None if distillation is off.
        teacher_kind: What the teacher's first output holds: "logits", "probabilities" or "values".
        heads: The layers that distillation compares in place of a detector's decoded boxes.
    """

    trainable: TrainableModel
    config: TrainingConfig
    group: ProcessGroup
    evaluator: Evaluator
    limits: Limits
    export: Callable[[TrainableModel], LoadedModel]
    batches: Batches
    loss_name: str
    loss: Loss | None
    teacher: nn.Module | None
    teacher_kind: str
    heads: tuple[str, ...]

    @classmethod
    def of(
        cls,
        trainable: TrainableModel,
        config: TrainingConfig,
        group: ProcessGroup,
        data: Indexed,
        evaluator: Evaluator,
        limits: Limits,
        export: Callable[[TrainableModel], LoadedModel],
    ) -> TrainingSetup:
        """Return the setup for training on `data`, choosing the loss, batch size, augmentation and teacher."""
        train_device(config.train_device, group)
        name = loss_name(trainable, evaluator.metric, data if data[0].target is not None else evaluator.data)
        kind = output_kind(trainable, name)
        size = min(config.batch_size, len(data))
        if not trainable.takes_batches:
            size = (trainable.source.signature.fixed_batch or 1) * group.size
            journal.note(f"The model takes no other batch size, so it trains on {size} sample(s) at a time")
        loss = label_loss(trainable, config, name, data) if config.label_weight or not config.distill else None
        augment = choose_augmentation(config, kind, data, evaluator.reference)
        batches = Batches(
            data=data,
            manifest=trainable.source.manifest,
            size=size,
            epoch_size=config.epoch_size or len(data),
            augment=augment,
            eval_fingerprints=evaluator.fingerprints(),
        )
        teacher, teacher_kind = _teacher(trainable, config, kind)
        return cls(
            trainable=trainable,
            config=config,
            group=group,
            evaluator=evaluator,
            limits=limits,
            export=export,
            batches=batches,
            loss_name=name,
            loss=loss,
            teacher=teacher,
            teacher_kind=teacher_kind,
            heads=decoded_heads(trainable),
        )

    @property
    def kind(self) -> str:
        """What the model's first output holds: "logits", "probabilities" or "values"."""
        return output_kind(self.trainable, self.loss_name)

    @property
    def fits_weights(self) -> bool:
        """Whether the weights' ranges, rounding and biases are fitted to the calibration samples before training.

        They are not if the model came with quantizers, or if one of the user's policies needs epochs to reach its goal,
        as pruning does, and so will move the weights far first.
        """
        return not is_wrapped(self.trainable.module) and not any(p.epochs_needed for p in self.named_policies())

    def with_config(self, config: TrainingConfig) -> TrainingSetup:
        """Return a setup with the same data and teacher, under other training settings."""
        batches = self.batches
        loss = self.loss
        is_free = config.batch_size != self.config.batch_size and self.trainable.takes_batches
        batches = dataclasses.replace(
            batches,
            size=min(config.batch_size, len(batches.data)) if is_free else batches.size,
            epoch_size=config.epoch_size or len(batches.data),
            augment=batches.augment
            if config.augment in ("auto", self.config.augment)
            else choose_augmentation(config, self.kind, batches.data, self.evaluator.reference),
        )
        if loss is None and config.label_weight and not self.config.label_weight:
            loss = label_loss(self.trainable, config, self.loss_name, batches.data)
        return dataclasses.replace(self, config=config, batches=batches, loss=loss)

    def student(self, trainable: TrainableModel, scope: QuantizationScope | None) -> TrainableModel:
        """Return a copy of `trainable` to train: a float one if `scope` is None, or else a quantized one.

        A float model gets calibrated quantizers where `scope` says. A model that has quantizers keeps them, and
        InputError is raised if `scope` asks for others.
        """
        if scope is None:
            return trainable.with_module(unwrap(trainable.module))
        trainable = self.for_device(trainable, scope)
        if not is_wrapped(trainable.module):
            calls = list(trainable.calls(self.evaluator.calibration, CALIBRATION_BATCH))
            module = wrap(trainable.module, calls, **vars(scope))
            if self.fits_weights:
                fit_weights(module, calls, trainable.model.frozen)
            return trainable.with_module(module)
        if scope.patterns or scope.quantize_postprocessing or scope.target_device:
            raise InputError("The model has its quantizers already, so --ignore and similar flags cannot move them.")
        return trainable.copy()

    def for_device(self, trainable: TrainableModel, scope: QuantizationScope | None) -> TrainableModel:
        """Return `trainable` with its `devices` set to the evaluator's device and the target device of `scope`.

        Its export chooses the form of the graph by those. The torch module is not moved.
        """
        return dataclasses.replace(
            trainable, devices=(self.evaluator.reference.device, scope.target_device if scope else None)
        )

    def named_policies(self) -> list[Policy]:
        """Return the policies that the user asked for in the settings, as objects."""
        return list(map(self._policy, self.config.policies))

    def with_default_policies(
        self, trainable: TrainableModel, given: Sequence[Policy], *, recovering: bool
    ) -> list[Policy]:
        """Return the `given` policies, together with each default one that the model needs and that they lack.

        The defaults are quantization, distillation, holding masked weights at zero, and frozen BatchNorm statistics.
        `recovering` says that the model has been pruned; the statistics may then adapt for as long as masks change.
        """
        config = self.config
        policies = list(given)

        def lacks(kind: type) -> bool:
            return not any(isinstance(policy, kind) for policy in policies)

        if quantizers(trainable.module) and lacks(Quantization):
            policies.insert(0, Quantization())
        if config.distill and lacks(Distillation):
            policies.insert(0, self._distillation())
        if lacks(HeldZeros) and (held := HeldZeros.of(trainable.module)).masks:
            journal.assume("the weights that are zero were masked, and stay zero")
            policies.append(held)
        may_adapt = recovering and self.batches.size // self.group.size >= _LEAST_ADAPTING_BATCH
        if config.batch_norm == "frozen":
            policies.append(FrozenBatchNorm())
        elif config.batch_norm is None and lacks(FrozenBatchNorm):
            # Each batch's own statistics are noise that the teacher lacks, so they adapt only while masks move.
            needed = max(policy.epochs_needed for policy in [Policy(), *policies])
            policies.append(FrozenBatchNorm(start_epoch=needed if may_adapt else 0))
        return policies

    def warn_of_duplicates(self) -> None:
        """Warn if any training samples were left out because they are also evaluation samples."""
        if count := len(self.batches.duplicates):
            journal.warn(f"{count} training sample(s) are also in the evaluation data, and were left out of training.")

    def _distillation(self, **changes: object) -> Distillation:
        """Return the distillation policy for this setup's teacher and settings, with `changes` to its arguments."""
        if self.teacher is None:
            raise InputError("The policies include distillation, and --no-distill turns it off. Drop one of them.")
        settings = {
            "temperature": self.config.temperature,
            "weight": self.config.distill_weight,
            "label_weight": self.config.label_weight,
            "start_epoch": self.config.distill_start,
            "kind": self.kind,
            "teacher_kind": self.teacher_kind,
            "outputs": self.trainable.model.metadata.outputs,
            "layers": self.heads,
        }
        return Distillation(self.teacher, **settings | changes)  # type: ignore[arg-type]

    def _policy(self, given: Any) -> Policy:
        """Return the policy that one entry of the settings stands for: an object, a name, or a table with a name."""
        if isinstance(given, Policy):
            return given
        given = {"name": given} if isinstance(given, str) else given
        if not isinstance(given, Mapping) or not isinstance(given.get("name"), str):
            raise InputError(f"A policy is a Policy object, or a table with its name and settings; got {given!r}.")
        settings = {str(key).replace("-", "_"): value for key, value in given.items()}
        name = settings.pop("name")
        name = name if ":" in name else choose("policy", name.replace("_", "-"), (*_BUILT_IN, "distillation"))
        if ":" not in name:
            # A settings file may quote a number, or leave a value empty. Layers may be named by numbers.
            settings = {k: v if k == "layers" else _as_number(v) for k, v in settings.items() if v is not None}
        try:
            if name == "distillation":
                return self._distillation(**settings)
            policy = (_BUILT_IN.get(name) or import_named(name))(**settings)
        except OvdeployError:
            raise
        except Exception as error:
            raise InputError(f"The policy {name} cannot be made from {settings}: {gist(error)}.") from error
        if not isinstance(policy, Policy):
            raise InputError(f"{name} must give a subclass of ovdeploy.training.Policy.")
        return policy


def _as_number(value: Any) -> Any:
    """Return text that spells a number as that number, a whole float as an int, and any other value as it is."""
    try:
        number = float(value) if isinstance(value, str | float) else value
    except ValueError:
        return value
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _teacher(trainable: TrainableModel, config: TrainingConfig, kind: str) -> tuple[nn.Module | None, str]:
    """Return the model to distil from, or None without distillation, and the kind of its first output.

    By default the teacher is a float copy of the model itself.
    """
    if not config.distill:
        return None, kind
    if config.teacher is None:
        return unwrap(trainable.module).requires_grad_(False), kind
    teacher = load_model(config.teacher, {"arch": config.teacher_arch}).module
    try:
        scores = next(iter(output_tensors(forward(teacher, trainable.example_call)).values()))
    except Exception as error:
        raise InputError(f"The teacher cannot run on the model's inputs: {gist(error)}.") from error
    if kind == "values" or scores.ndim < 2 or scores.shape[1] == 1:
        return teacher, kind
    adds_up = bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-3).all())
    return teacher, "probabilities" if adds_up else "logits"
