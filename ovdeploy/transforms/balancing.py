"""The transform that evens out a torch model's channels before it is calibrated."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ovdeploy.training.balancing import balance
from ovdeploy.training.setup import CALIBRATION_BATCH
from ovdeploy.transforms.base import BY_CALIBRATION, Context, Recipe, Stage, Transform, quantization_of
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.resized_samples import resampled


@dataclass(frozen=True)
class Balancing(Transform):
    """Rescales channels so that their ranges are alike, which suits INT8 and leaves the model's outputs as they are."""

    name = "balancing"
    stage = Stage.TORCH

    @classmethod
    def chosen_by(cls, parameters: Mapping[str, Any], earlier: Recipe) -> Self | None:
        """Return this transform if the trial quantizes by calibration, and otherwise None.

        A trial that has rewrites and does not train gets None too, since it never uses the torch model.
        """
        trains = bool(parameters.get("epochs")) or any(transform.trains for transform in earlier)
        is_wanted = quantization_of(parameters) == BY_CALIBRATION and (trains or not earlier.rewrites)
        return cls() if is_wanted else None

    def is_idle(self, context: Context) -> bool:
        """Return True in a run without training data, which never opens the torch model."""
        return context.training is None

    @property
    def title(self) -> str:
        """An empty text, since titles do not name a step that changes no output."""
        return ""

    def apply(self, model: Model, context: Context) -> Model:
        """Return the model with its channels balanced on the calibration samples.

        A model that was trained for a smaller input gets the samples at that size.
        """
        samples = context.session.evaluator.calibration
        if context.recipe.training_policies(context):
            rewritten = context.recipe.rewrites.apply(context.source, context)
            if rewritten.manifest.preprocessing != context.source.manifest.preprocessing:
                samples = resampled(samples, rewritten.manifest)
        trainable = model.require_torch().trainable.copy()
        balance(trainable.module, list(trainable.calls(samples, CALIBRATION_BATCH)))
        return model.with_weights(trainable)
