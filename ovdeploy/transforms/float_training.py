"""The transform that trains a model in float."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ovdeploy.training.trainer import Trainer
from ovdeploy.transforms.base import BY_TRAINING, IN_FLOAT, Context, Recipe, Rewrite, quantization_of
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.trained import Trained, after_training


@dataclass(frozen=True)
class FloatTraining(Trained):
    """Trains the model without quantizers.

    Attributes:
        for_rewrites: Whether its only purpose is to prepare the model for the recipe's rewrites.
    """

    name = "float-training"

    for_rewrites: bool = False

    @classmethod
    def chosen_by(cls, parameters: Mapping[str, Any], earlier: Recipe) -> Self | None:
        """Return the transform if the trial has a rewrite to train for, and no other step that trains."""
        quantization = quantization_of(parameters)
        has_purpose = any(isinstance(one, Rewrite) and one.can_be_trained_for for one in earlier)
        is_trained_otherwise = quantization == BY_TRAINING or any(one.trains for one in earlier)
        may_train = bool(parameters.get("epochs")) or quantization == IN_FLOAT
        if not has_purpose or is_trained_otherwise or not may_train:
            return None
        return dataclasses.replace(cls.with_parameters(parameters), for_rewrites=True)

    def is_idle(self, context: Context) -> bool:
        """Return True if this step only serves to train for the recipe's rewrites, and none can be trained for."""
        return self.for_rewrites and not context.recipe.training_policies(context)

    @property
    def title(self) -> str:
        """An empty text, since `retitle` adds the training to a candidate's title instead."""
        return ""

    def retitle(self, title: str) -> str:
        """Return a title that says what the model was trained for, such as "trained for 160-pixel input, INT8"."""
        return f"trained for {title}" if self.for_rewrites else title

    @property
    def training_cost(self) -> float:
        """The time of one epoch relative to the float model's, which is 1."""
        return 1.0

    def apply(self, model: Model, context: Context) -> Model:
        """Train a copy of the torch model in float, and return the model with the weights of its best epoch."""
        setup, policies = self.prepare(context)
        student = model.require_torch().trainable.copy()
        trainer = Trainer(setup, student, [*setup.named_policies(), *policies], recovering=False)
        context.supervisor.run_epochs(trainer)
        return after_training(model, trainer)
