"""Settles what a plan leaves open, from the model and its data, and makes the course that a loop follows."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from ovdeploy import journal
from ovdeploy.checkpoints.loading import load_model
from ovdeploy.checkpoints.nncf_internals import quantizers
from ovdeploy.data.dataset import Indexed, shuffled
from ovdeploy.errors import InputError, gist
from ovdeploy.evaluation.referee import Referee
from ovdeploy.evaluation.scoring import outputs_in_order
from ovdeploy.exporting.flattening import output_tensors
from ovdeploy.modalities.image import Geometry
from ovdeploy.tasks.metrics import first_output
from ovdeploy.tasks.samples import Sample
from ovdeploy.training.batches import Batches
from ovdeploy.training.distillation import Distillation
from ovdeploy.training.layers import feeding_no_layer, forward, layers_of
from ovdeploy.training.loop import Course, train_device
from ovdeploy.training.losses import Loss, label_loss, loss_name, output_kind
from ovdeploy.training.optimizers import GENTLE, RECOVERING
from ovdeploy.training.plan import Plan
from ovdeploy.training.policies import FrozenBatchNorm, HeldZeros, Policy, Quantization
from ovdeploy.training.team import Team
from ovdeploy.training.trainee import Trainee
from ovdeploy.training.wrapping import unwrap

_MIRROR_SAMPLES, _MIRROR_AGREEMENT = 96, 0.8
# Statistics of fewer samples are too noisy to adapt to.
_LEAST_ADAPTING_BATCH = 8


@dataclass(frozen=True)
class Syllabus:
    """What stays the same over every stretch of training on one model."""

    batches: Batches
    loss_name: str
    loss: Loss | None
    teacher: nn.Module | None
    kind: str
    teacher_kind: str
    heads: tuple[str, ...]
    team: Team

    @classmethod
    def of(cls, trainee: Trainee, plan: Plan, data: Indexed, referee: Referee, team: Team) -> Syllabus:
        """`trainee` is the model before compression."""
        train_device(plan.train_device, team)
        manifest, first = trainee.source.manifest, data[0]
        name = loss_name(trainee, referee.metric, data if first.target is not None else referee.data)
        kind = output_kind(trainee, name)
        size = min(plan.batch_size, len(data))
        if not trainee.takes_batches:
            size = (trainee.source.signature.fixed_batch or 1) * team.size
            journal.note(f"The model takes no other batch size, so it trains on {size} sample(s) at a time")
        loss = label_loss(trainee, plan, name, data) if plan.label_weight or not plan.distill else None
        batches = Batches(data, manifest, size, plan.epoch_size or len(data), _augmentation(plan, kind, data, referee))
        teacher, teacher_kind = _teacher(trainee, plan, kind)
        return cls(batches, name, loss, teacher, kind, teacher_kind, decoded_heads(trainee), team)

    def following(self, trainee: Trainee, before: Plan, plan: Plan) -> Syllabus:
        batches, loss = self.batches, self.loss
        is_free = plan.batch_size != before.batch_size and trainee.takes_batches
        batches = dataclasses.replace(
            batches,
            size=min(plan.batch_size, len(batches.data)) if is_free else batches.size,
            epoch_size=plan.epoch_size or len(batches.data),
            augment=batches.augment if plan.augment == "auto" else plan.augment,
        )
        if loss is None and plan.label_weight and not before.label_weight:
            loss = label_loss(trainee, plan, self.loss_name, batches.data)
        return dataclasses.replace(self, batches=batches, loss=loss)

    def course(self, trainee: Trainee, plan: Plan, given: Sequence[Policy] = (), *, recovering: bool = False) -> Course:
        """`recovering` is for a model that has lost weights, and has far to go."""
        policies = list(given)

        def lacks(kind: type) -> bool:
            return not any(isinstance(policy, kind) for policy in policies)

        if quantizers(trainee.module) and lacks(Quantization):
            policies.insert(0, Quantization())
        if plan.distill and lacks(Distillation):
            policies.insert(0, self.distillation(trainee, plan))
        if lacks(HeldZeros) and (held := HeldZeros.of(trainee.module)).masks:
            journal.assume("the weights that are zero were masked, and stay zero")
            policies.append(held)
        may_adapt = recovering and self.batches.size // self.team.size >= _LEAST_ADAPTING_BATCH
        if plan.batch_norm == "frozen":
            policies.append(FrozenBatchNorm())
        elif plan.batch_norm is None and lacks(FrozenBatchNorm):
            # Each batch's own statistics are noise that the teacher lacks, so they adapt only while masks move.
            needed = max(policy.epochs_needed for policy in [Policy(), *policies])
            policies.append(FrozenBatchNorm(start_epoch=needed if may_adapt else 0))
        return Course(plan, self.batches, self.loss, policies, RECOVERING if recovering else GENTLE, self.team)

    def distillation(self, trainee: Trainee, plan: Plan, **changes: object) -> Distillation:
        if self.teacher is None:
            raise InputError("The recipe has a distillation policy, and --no-distill turns it off. Drop one of them.")
        settings = {
            "temperature": plan.temperature,
            "weight": plan.distill_weight,
            "label_weight": plan.label_weight,
            "start_epoch": plan.distill_start,
            "kind": self.kind,
            "teacher_kind": self.teacher_kind,
            "outputs": trainee.model.conventions.outputs,
            "layers": self.heads,
        }
        return Distillation(self.teacher, **settings | changes)  # type: ignore[arg-type]


def decoded_heads(trainee: Trainee) -> tuple[str, ...]:
    """The last layers of a detector. Which boxes come out of NMS has no gradient, and differs from model to model."""
    if not {"boxes", "scores"} <= {spec.name for spec in trainee.source.signature.outputs}:
        return ()
    return tuple(feeding_no_layer(trainee.module, layers_of(trainee.module), trainee.example_call))


def _teacher(trainee: Trainee, plan: Plan, kind: str) -> tuple[nn.Module | None, str]:
    """With what its first output is."""
    if not plan.distill or plan.teacher is None:
        return unwrap(trainee.module).requires_grad_(False) if plan.distill else None, kind
    teacher = load_model(plan.teacher, {"arch": plan.teacher_arch}).module
    try:
        scores = next(iter(output_tensors(forward(teacher, trainee.example_call)).values()))
    except Exception as error:
        raise InputError(f"The teacher cannot run on the model's inputs: {gist(error)}.") from error
    if kind == "values" or scores.ndim < 2 or scores.shape[1] == 1:
        return teacher, kind
    adds_up = bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-3).all())
    return teacher, "probabilities" if adds_up else "logits"


def _augmentation(plan: Plan, kind: str, data: Indexed, referee: Referee) -> str:
    signature, first = referee.reference.signature, data[0]
    is_image = isinstance(first.context, Geometry) and len(signature.inputs[0].shape) == 4
    # Labels with a place in the image, and values measured from it, would have to move with it.
    is_safe = first.target is None or (kind != "values" and np.ndim(first.target) < 2)
    if plan.augment not in ("auto", "none") and not (len(signature.inputs[0].shape) == 4 and is_safe):
        raise InputError("--augment is for images whose labels are classes, or that have none. Use --augment none.")
    if plan.augment != "auto" or not (is_image and is_safe):
        return "none" if plan.augment == "auto" else plan.augment
    if kind == "values" or len(signature.outputs[0].shape) != 2:
        return "shift"
    some = list(data.subset(shuffled(len(data))[:_MIRROR_SAMPLES]))
    answers = (outputs_in_order(referee.reference, side) for side in (some, list(map(_mirrored, some))))
    same = np.mean([_decision(a) == _decision(b) for a, b in zip(*answers, strict=True)])
    # Digits and text mean something else in a mirror, which the model shows by changing its answers.
    augment = "shift-flip" if same >= _MIRROR_AGREEMENT else "shift"
    journal.assume(f"--augment {augment}, as the model keeps {same:.0%} of its answers on mirrored images")
    return augment


def _mirrored(sample: Sample) -> Sample:
    ((name, image),) = sample.inputs.items()
    across = 3 if sample.context and image.shape[2:] == sample.context.size else 2
    return dataclasses.replace(sample, inputs={name: np.flip(image, across).copy()})


def _decision(outputs: dict[str, np.ndarray]) -> int:
    scores = first_output(outputs).ravel()
    return int(scores.argmax() if scores.size > 1 else scores[0] > (0.5 if 0 <= scores[0] <= 1 else 0))
