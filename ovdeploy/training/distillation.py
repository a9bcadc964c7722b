"""Knowledge distillation: trains a compressed model to match a teacher's outputs, which needs no labels."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ovdeploy import journal
from ovdeploy.errors import InputError, choose
from ovdeploy.exporting.flattening import leaves, output_tensors
from ovdeploy.signature import format_shape
from ovdeploy.training.layers import evaluating, watching
from ovdeploy.training.policies import Policy, Step

KINDS = ("logits", "probabilities", "values")
Named = dict[str, Tensor]


class Distillation(Policy):
    """A policy that trains the model to match a teacher's outputs.

    The loss becomes `label_weight` times your own, plus `weight` times the distance from the teacher's outputs. Logits
    and probabilities are compared as distributions; values and further outputs by their squared error. Where the
    teacher's layer or further output has another width, as after pruning, the two are compared by how alike each makes
    any two samples or positions.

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
        self._heads: Named = {}
        self._left_out: set[str] = set()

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
        theirs = self._teacher_outputs(step, next(iter(ours.values())).device)
        distances = self._between_layers(ours, theirs) if self._heads else self._between_outputs(ours, theirs)
        return self.label_weight * loss + self.weight * torch.stack(distances).mean()

    def batch_end(self, step: Step) -> None:
        self._scope.close()
        self._heads = {}

    def _between_outputs(self, ours: Named, theirs: Named) -> list[Tensor]:
        """Return the distance of each of the model's outputs from the teacher's output in the same place."""
        first, taught = next(iter(ours.values())), list(theirs.values())
        if not taught or taught[0].shape != first.shape:
            given = format_shape(taught[0].shape) if taught else "nothing"
            raise InputError(f"The teacher gives {given} where the model gives {format_shape(first.shape)}.")
        distances = []
        for place, (name, output) in enumerate(ours.items()):
            # A teacher with one output teaches every exit.
            is_exit = place == 0 or (len(taught) == 1 and output.shape == first.shape)
            if is_exit and self.kind != "values":
                distances.append(self._divergence(output.float(), taught[0].float()))
            else:
                counterpart = taught[0] if is_exit else next(iter(taught[place:]), None)
                distances += self._between_values(name, output, counterpart)
        return distances

    def _between_layers(self, ours: Named, theirs: Named) -> list[Tensor]:
        distances = [one for name in ours for one in self._between_values(name, ours[name], theirs.get(name))]
        if not distances:
            raise InputError(f"None of the layers {', '.join(self.layers)} can be compared with the teacher's.")
        return distances

    def _between_values(self, name: str, ours: Tensor, theirs: Tensor | None) -> list[Tensor]:
        """Return a list with the distance between two tensors. It is empty if there is nothing to compare."""
        if theirs is None:
            self._leave_out(name, "the teacher has nothing in its place")
            return []
        if ours.shape == theirs.shape:
            return [squared_error(ours.float(), theirs.float())] if ours.numel() else []
        differing = [axis for axis, (a, b) in enumerate(zip(ours.shape, theirs.shape, strict=False)) if a != b]
        if ours.ndim != theirs.ndim or len(differing) > 1:
            raise InputError(
                f"Distillation cannot compare {name}: it is {format_shape(ours.shape)} in the model, and "
                f"{format_shape(theirs.shape)} in the teacher. Choose others with its `layers` or `outputs`."
            )
        if differing == [0]:
            # A detector's later heads have a row for each box that it found.
            self._leave_out(name, "the model and the teacher give different numbers of rows for it in some batches")
            return []
        return [_similarity_error(*(side.float().movedim(differing[0], -1).flatten(0, -2) for side in (ours, theirs)))]

    def _leave_out(self, name: str, reason: str) -> None:
        if name not in self._left_out:
            self._left_out.add(name)
            journal.warn_aloud(f"Distillation leaves out {name}: {reason}.")

    def _teacher_outputs(self, step: Step, device: torch.device) -> Named:
        """Run the teacher on the step's inputs, and return the tensors that are to be compared."""
        if any(parameter.device != device for parameter in self.teacher.parameters()):
            self.teacher.to(device)
        with contextlib.ExitStack() as scope, torch.no_grad(), evaluating(self.teacher):
            heads = self._watch(self.teacher, scope)
            outputs = self.teacher(*step.args, **step.kwargs)
        return heads or _floats(outputs, self.outputs)

    def _watch(self, model: nn.Module, scope: contextlib.ExitStack) -> Named:
        """Return a dict that fills with the outputs of the compared layers whenever `model` runs inside `scope`."""
        seen: Named = {}
        calls = Counter[str]()

        def see(layer: str, _: Tensor, output: Any) -> None:
            calls[layer] += 1
            name = layer if calls[layer] == 1 else f"{layer} (call {calls[layer]})"
            seen.update((key, tensor.clone()) for key, tensor in leaves(output, name) if tensor.is_floating_point())

        try:
            parts = {name: model.get_submodule(name) for name in self.layers}
        except AttributeError as error:
            raise InputError(f"Both models need the layers that distillation compares: {error}.") from error
        scope.enter_context(watching(parts, see))
        return seen

    def _divergence(self, ours: Tensor, theirs: Tensor) -> Tensor:
        are_probabilities = (self.kind == "probabilities", self.teacher_kind == "probabilities")
        return class_divergence(ours, theirs, are_probabilities, self.temperature)


def class_divergence(
    ours: Tensor, theirs: Tensor, are_probabilities: tuple[bool, bool], temperature: float = 1.0
) -> Tensor:
    """Return the Kullback-Leibler divergence between two models' softened class distributions."""
    sides = map(class_logits, (ours, theirs), are_probabilities)
    ours, theirs = ((logits / temperature).log_softmax(-1) for logits in sides)
    # The gradient would otherwise shrink with the square of the temperature.
    return functional.kl_div(ours, theirs, reduction="batchmean", log_target=True) * temperature**2


def class_logits(scores: Tensor, are_probabilities: bool) -> Tensor:
    """Return a model's class scores as a matrix of logits, with one row for each sample, pixel or token.

    If `are_probabilities`, their logarithm is taken. A single score becomes two columns, for the classes 0 and 1.
    """
    scores = scores[:, None] if scores.ndim == 1 else scores
    rows = (scores if scores.ndim == 3 else scores.movedim(1, -1)).flatten(0, -2)
    if rows.shape[1] == 1:
        rows = torch.cat([1 - rows if are_probabilities else torch.zeros_like(rows), rows], 1)
    return rows.clamp(min=1e-12).log() if are_probabilities else rows


def _floats(result: Any, names: Sequence[str] | None) -> Named:
    """Return the floating-point tensors in the `result` of a forward pass.

    They are the outputs in `names`; or, if it has none of those, all but the one called "loss".
    """
    named = output_tensors(result)
    chosen = [name for name in names or () if name in named] or [name for name in named if name != "loss"]
    return {name: named[name] for name in chosen if named[name].is_floating_point()}


def squared_error(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return the mean squared difference between two tensors, as a share of the variance of `theirs`."""
    spread = theirs.var(correction=0)
    return functional.mse_loss(ours, theirs) / torch.where(spread > 0, spread, 1)


def _similarity_error(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return how far the products of all pairs of rows differ between two matrices, which may differ in width.

    That is the squared distance between A·Aᵀ and B·Bᵀ, as a share of the size of B·Bᵀ. It is worked out from the
    products of the columns, which are far fewer.
    """
    own, mixed, wanted = ((a.T @ b).square().sum() for a, b in ((ours, ours), (ours, theirs), (theirs, theirs)))
    return (own - 2 * mixed + wanted) / torch.where(wanted > 0, wanted, 1)
