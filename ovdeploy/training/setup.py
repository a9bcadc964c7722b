"""What training needs besides the weights: batches, loss, teacher and policies, with defaults from the data."""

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
    """What stays the same over every stretch of training on one model."""

    # The model as it came, which is never trained itself.
    trainable: TrainableModel
    config: TrainingConfig
    group: ProcessGroup
    evaluator: Evaluator
    limits: Limits
    # Exports weights as the bundle that would be published, and loads it.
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
        train_device(config.train_device, group)
        name = loss_name(trainable, evaluator.metric, data if data[0].target is not None else evaluator.data)
        kind, size = output_kind(trainable, name), min(config.batch_size, len(data))
        if not trainable.takes_batches:
            size = (trainable.source.signature.fixed_batch or 1) * group.size
            journal.note(f"The model takes no other batch size, so it trains on {size} sample(s) at a time")
        loss = label_loss(trainable, config, name, data) if config.label_weight or not config.distill else None
        augment = choose_augmentation(config, kind, data, evaluator.reference)
        batches = Batches(
            data, trainable.source.manifest, size, config.epoch_size or len(data), augment, evaluator.fingerprints()
        )
        teacher = _teacher(trainable, config, kind)
        return cls(
            trainable, config, group, evaluator, limits, export, batches, name, loss, *teacher, decoded_heads(trainable)
        )

    @property
    def kind(self) -> str:
        return output_kind(self.trainable, self.loss_name)

    @property
    def fits_weights(self) -> bool:
        """Not where the user brought the quantizers, nor where a schedule moves the weights far before they count."""
        return not is_wrapped(self.trainable.module) and not any(p.epochs_needed for p in self.named_policies())

    def with_config(self, config: TrainingConfig) -> TrainingSetup:
        """The same data and teacher, under other options."""
        batches, loss = self.batches, self.loss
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
        """A copy to train, with quantizers where `scope` wants them; with no scope, in float."""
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
        return dataclasses.replace(
            trainable, devices=(self.evaluator.reference.device, scope.target_device if scope else None)
        )

    def named_policies(self) -> list[Policy]:
        """Those that the user asked for."""
        return list(map(self._policy, self.config.policies))

    def with_default_policies(
        self, trainable: TrainableModel, given: Sequence[Policy], *, recovering: bool
    ) -> list[Policy]:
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
        if count := len(self.batches.duplicates):
            journal.warn(f"{count} training sample(s) are also in the evaluation data, and were left out of training.")

    def _distillation(self, **changes: object) -> Distillation:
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
    try:
        number = float(value) if isinstance(value, str | float) else value
    except ValueError:
        return value
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _teacher(trainable: TrainableModel, config: TrainingConfig, kind: str) -> tuple[nn.Module | None, str]:
    """With what its first output is."""
    if not config.distill or config.teacher is None:
        return unwrap(trainable.module).requires_grad_(False) if config.distill else None, kind
    teacher = load_model(config.teacher, {"arch": config.teacher_arch}).module
    try:
        scores = next(iter(output_tensors(forward(teacher, trainable.example_call)).values()))
    except Exception as error:
        raise InputError(f"The teacher cannot run on the model's inputs: {gist(error)}.") from error
    if kind == "values" or scores.ndim < 2 or scores.shape[1] == 1:
        return teacher, kind
    adds_up = bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-3).all())
    return teacher, "probabilities" if adds_up else "logits"
