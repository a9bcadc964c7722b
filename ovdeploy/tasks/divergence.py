"""A smooth measure of how far a changed model's answers are from the float model's. It needs no labels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.abilities import ChoosesAmongScores, Embeds
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.outputs import softmax

# Scores are softened by this, so that a sample counts before it is a close call.
TEMPERATURE = 2.0
# This share of the weight goes evenly to all classes, so that those which the samples lack count too.
_EVEN_SHARE = 0.05


class Divergence:
    """Measures a change in a model's outputs, and draws the directions in which such a change matters.

    For scores that compete, such as those of classes, it is the KL divergence of their softened probabilities. For
    other outputs, it is the squared error as a share of their variance.

    Args:
        task: What the outputs mean.
        examples: The float model's outputs on some calls, which show their variance.
    """

    def __init__(self, task: Task, examples: Sequence[Tensors]) -> None:
        self._are_probabilities = task.manifest.probabilities
        self._competing = task.competing_outputs() if isinstance(task, ChoosesAmongScores) else []
        self._has_unit_length = isinstance(task, Embeds) and task.compares_by_cosine
        floats = [spec.name for spec in task.outputs if spec.dtype.startswith("float")]
        plain = [task.embedding_output.name] if isinstance(task, Embeds) else floats
        self._variances = {name: self._variance(name, examples) for name in ([] if self._competing else plain)}

    def between(self, reference: Sequence[Tensors], outputs: Sequence[Tensors]) -> float:
        """Return the mean divergence of `outputs` from the float model's on the same calls. It is infinite for NaN."""
        with np.errstate(all="ignore"):
            total = math.fsum(self._of_call(*pair) for pair in zip(reference, outputs, strict=True))
        # Rounding can put the divergence of equal outputs just below zero.
        return max(total, 0.0) / len(outputs) if math.isfinite(total) else math.inf

    def directions(self, outputs: Tensors, random: np.random.Generator) -> Tensors:
        """Draw a direction for each output that counts, given the float model's outputs on a batch.

        The square of a small change's product with these is, on average, the divergence that the change causes.
        """
        found = {}
        for name in self._competing:
            scores = outputs[name]
            shares = self._shares(scores)
            drawn = np.sqrt(shares) * random.choice([-1.0, 1.0], shares.shape)
            direction = (drawn - shares * drawn.sum(-1, keepdims=True)).reshape(scores.shape) / TEMPERATURE / 2**0.5
            found[name] = direction / np.maximum(scores, 1e-6) if self._are_probabilities else direction
        for name, variance in self._variances.items():
            values = outputs[name]
            direction = random.choice([-1.0, 1.0], values.shape) / math.sqrt(variance)
            if self._has_unit_length:
                unit = self._compared(values).reshape(values.shape)
                direction = (direction - unit * (direction * unit).sum(1, keepdims=True)) / _lengths(values)
            found[name] = direction
        return {name: direction.astype(outputs[name].dtype) for name, direction in found.items()}

    def gradients(self, wanted: Tensors, got: Tensors) -> Tensors:
        """Return the gradient of a batch's divergence from the float model's outputs, at each output that counts."""
        found = {}
        for name in self._competing:
            shares, change = self._shares_and_change(wanted[name], got[name])
            slope = (softmax(np.log(shares) + change) - shares).reshape(got[name].shape) / TEMPERATURE
            found[name] = slope / np.maximum(got[name], 1e-12) if self._are_probabilities else slope
        for name, variance in self._variances.items():
            ours = self._compared(got[name])
            slope = 2 * (ours - self._compared(wanted[name])) / variance
            if self._has_unit_length:
                slope = (slope - ours * (slope * ours).sum(1, keepdims=True)) / _lengths(got[name])
            found[name] = slope
        return {name: slope.astype(got[name].dtype) for name, slope in found.items()}

    def _shares_and_change(self, wanted: Array, got: Array) -> tuple[Array, Array]:
        """Return the float model's softened probabilities, and how far the logits have moved, less their mean move."""
        shares = self._shares(wanted)
        before = self._logits(wanted)
        # The float model may mask scores with -inf.
        change = np.where(np.isfinite(before), self._logits(got) - before, 0) / TEMPERATURE
        return shares, change - (shares * change).sum(-1, keepdims=True)

    def _of_call(self, wanted: Tensors, got: Tensors) -> float:
        total = 0.0
        for name in self._competing:
            shares, change = self._shares_and_change(wanted[name], got[name])
            total += np.log((shares * np.exp(change)).sum(-1)).sum()
        for name, variance in self._variances.items():
            total += np.square(self._compared(got[name]) - self._compared(wanted[name])).sum() / variance
        return float(total)

    def _logits(self, scores: Array) -> Array:
        """Return scores as logits, with those that compete along the last axis."""
        while scores.ndim > 2 and scores.shape[-1] == 1:
            scores = scores[..., 0]
        logits = scores.astype(np.float64)
        return np.log(logits.clip(1e-12)) if self._are_probabilities else logits

    def _shares(self, scores: Array) -> Array:
        shares = softmax(self._logits(scores) / TEMPERATURE)
        return np.asarray((1 - _EVEN_SHARE) * shares + _EVEN_SHARE / shares.shape[-1])

    def _compared(self, values: Array) -> Array:
        """Return an output as it is compared: at a length of one if only its direction counts."""
        values = np.nan_to_num(values.astype(np.float64), nan=np.nan, posinf=0, neginf=0)
        return values / _lengths(values) if self._has_unit_length else values

    def _variance(self, name: str, examples: Sequence[Tensors]) -> float:
        """Return the squared distance of a usual call's output from the mean output."""
        arrays = [self._compared(np.atleast_1d(example[name])) for example in examples]
        if len({array.shape[1:] for array in arrays}) == 1:
            variance = np.concatenate(arrays).var(0).sum()
        else:
            values = np.concatenate([array.ravel() for array in arrays])
            variance = values.var() * len(values) / sum(map(len, arrays))
        return max(float(variance), 1e-30)


def _lengths(vectors: Array) -> Array:
    return np.asarray(np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12))
