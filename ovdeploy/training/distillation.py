"""Knowledge distillation: trains a compressed model to match a teacher's outputs, which needs no labels."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ovdeploy.errors import InputError, choose
from ovdeploy.exporting.flattening import leaves, output_tensors
from ovdeploy.signature import format_shape
from ovdeploy.training.layers import evaluating, watching
from ovdeploy.training.policies import Policy, Step

KINDS = ("logits", "probabilities", "values")


class Distillation(Policy):
    """A policy that trains the model to match a teacher's outputs.

    The loss becomes `label_weight` times your own, plus `weight` times the distance from the teacher's outputs. Logits
    and probabilities are compared as distributions; values and further outputs by their squared error.

    Args:
        teacher: The model to imitate. It gets the same inputs, and is not trained.
        temperature: How much both distributions are softened before they are compared.
        weight: The weight of the distance from the teacher.
        label_weight: The weight of your own loss.
        kind: What the model's first output holds: "logits", "probabilities" or "values".
        teacher_kind: The same for the teacher, if that differs.
        outputs: The names of the outputs to compare. By default it is all of them.
        layers: Modules whose outputs are compared in place of the model's, as for a detector's heads.
        **schedule: `start_epoch`, `end_epoch` and `frequency`, as for any `Policy`.
    """

    def __init__(
        self,
        teacher: nn.Module,
        *,
        temperature: float = 4.0,
        weight: float = 1.0,
        label_weight: float = 0.1,
        kind: str = "logits",
        teacher_kind: str | None = None,
        outputs: Sequence[str] | None = None,
        layers: Sequence[str] = (),
        **schedule: Any,
    ) -> None:
        super().__init__(**schedule)
        if not temperature > 0 or not weight >= 0 or not label_weight >= 0:
            raise InputError(
                f"Distillation has temperature {temperature}, weight {weight} and label weight {label_weight}; "
                "the first must be above zero, and the others zero or more."
            )
        self.teacher = teacher
        self.temperature = temperature
        self.weight = weight
        self.label_weight = label_weight
        self.kind = choose("kind of output", kind, KINDS)
        self.outputs = outputs
        self.layers = layers
        self.teacher_kind = choose("kind of output", teacher_kind or kind, KINDS)
        self._scope = contextlib.ExitStack()
        self._heads: list[Tensor] = []

    def batch_begin(self, step: Step) -> None:
        self._scope.close()
        self._heads = self._watch(step.model, self._scope)

    def before_backward(self, step: Step, loss: Tensor) -> Tensor:
        self._scope.close()
        if step.outputs is None:
            raise InputError(
                "Distillation saw no forward pass. Call the model between batch_begin and before_backward."
            )
        ours = self._heads or _floats(step.outputs, self.outputs)
        if not ours:
            raise InputError("The model gives no floating-point output, so there is nothing to distil.")
        theirs = self._teacher_outputs(step, ours[0].device)
        if not theirs or theirs[0].shape != ours[0].shape:
            given = format_shape(theirs[0].shape) if theirs else "nothing"
            raise InputError(f"The teacher gives {given} where the model gives {format_shape(ours[0].shape)}.")
        # A teacher with one output teaches every exit.
        scored = len(ours) if len(theirs) == 1 else 1
        theirs = theirs * len(ours) if len(theirs) == 1 else theirs
        pairs = [(a.float(), b.float()) for a, b in zip(ours, theirs, strict=False) if a.shape == b.shape and a.numel()]
        are_classes = self.kind != "values" and not self.layers
        distances = [
            self._divergence(*pair) if are_classes and position < scored else _squared_error(*pair)
            for position, pair in enumerate(pairs)
        ]
        return self.label_weight * loss + self.weight * torch.stack(distances).mean()

    def batch_end(self, step: Step) -> None:
        self._scope.close()
        self._heads = []

    def _teacher_outputs(self, step: Step, device: torch.device) -> list[Tensor]:
        """Run the teacher on the step's inputs, and return the tensors that are to be compared."""
        if any(parameter.device != device for parameter in self.teacher.parameters()):
            self.teacher.to(device)
        with contextlib.ExitStack() as scope, torch.no_grad(), evaluating(self.teacher):
            heads = self._watch(self.teacher, scope)
            outputs = self.teacher(*step.args, **step.kwargs)
        return heads or _floats(outputs, self.outputs)

    def _watch(self, model: nn.Module, scope: contextlib.ExitStack) -> list[Tensor]:
        """Return a list that fills with the outputs of the compared layers whenever `model` runs inside `scope`."""
        seen: list[Tensor] = []
        try:
            parts = {name: model.get_submodule(name) for name in self.layers}
        except AttributeError as error:
            raise InputError(f"Both models need the layers that distillation compares: {error}.") from error
        scope.enter_context(
            watching(parts, lambda name, _, output: seen.extend(t.clone() for _, t in leaves(output, "")))
        )
        return seen

    def _divergence(self, ours: Tensor, theirs: Tensor) -> Tensor:
        """Return the Kullback-Leibler divergence between the teacher's and the model's softened class distributions."""
        sides = (
            class_logits(ours, self.kind == "probabilities"),
            class_logits(theirs, self.teacher_kind == "probabilities"),
        )
        ours, theirs = ((logits / self.temperature).log_softmax(-1) for logits in sides)
        # The gradient would otherwise shrink with the square of the temperature.
        return functional.kl_div(ours, theirs, reduction="batchmean", log_target=True) * self.temperature**2


def class_logits(scores: Tensor, are_probabilities: bool) -> Tensor:
    """Return a model's class scores as a matrix of logits, with one row for each sample, pixel or token.

    If `are_probabilities`, their logarithm is taken. A single score becomes two columns, for the classes 0 and 1.
    """
    scores = scores[:, None] if scores.ndim == 1 else scores
    rows = (scores if scores.ndim == 3 else scores.movedim(1, -1)).flatten(0, -2)
    if rows.shape[1] == 1:
        rows = torch.cat([1 - rows if are_probabilities else torch.zeros_like(rows), rows], 1)
    return rows.clamp(min=1e-12).log() if are_probabilities else rows


def _floats(result: Any, names: Sequence[str] | None) -> list[Tensor]:
    """Return the floating-point tensors in the `result` of a forward pass.

    They are the outputs in `names`; or, if it has none of those, all but the one called "loss".
    """
    named = output_tensors(result)
    chosen = [named[name] for name in names or () if name in named] or [t for n, t in named.items() if n != "loss"]
    return [tensor for tensor in chosen if tensor.is_floating_point()]


def _squared_error(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return the mean squared difference between two tensors, as a share of the variance of `theirs`."""
    spread = theirs.var(correction=0)
    return functional.mse_loss(ours, theirs) / torch.where(spread > 0, spread, 1)
