"""The transform that makes INT8 by quantization-aware training."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ovdeploy.training.trainer import Trainer
from ovdeploy.transforms.base import BY_TRAINING, Context, Recipe
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.trained import Trained, after_training

# The time of a step with quantizers, against one without.
_QUANTIZED_COST = 1.7
# After other training, it takes this share of the trial's epochs.
_SHARE_AFTER_TRAINING = 0.25


@dataclass(frozen=True)
class QuantizedTraining(Trained):
    """Puts quantizers in the torch model, and trains until it is safely inside the budget or the epochs run out.

    Attributes:
        follows_training: Whether an earlier step has trained the model, and has run the user's policies.
    """

    name = "quantized-training"
    quantization = BY_TRAINING

    follows_training: bool = False

    @classmethod
    def chosen_by(cls, parameters: Mapping[str, Any], earlier: Recipe) -> Self | None:
        """Return this transform if the trial's `quantization` is "train", and otherwise None.

        If an `earlier` step prunes and retrains, this one is marked `follows_training`, and drops the trial's `lr`.
        """
        training = super().chosen_by(parameters, earlier)
        if training is None or not earlier.recovers:
            return training
        options = {name: value for name, value in training.options.items() if name not in cls.only_for_recovery}
        return dataclasses.replace(training, follows_training=True, options=options)

    @property
    def title(self) -> str:
        """The words "INT8 by training"."""
        return "INT8 by training"

    @property
    def training_cost(self) -> float:
        """The cost of an epoch with quantizers, times the share of the trial's epochs that this step takes."""
        return _QUANTIZED_COST * (_SHARE_AFTER_TRAINING if self.follows_training else 1)

    def apply(self, model: Model, context: Context) -> Model:
        """Add quantizers to a copy of the torch model, train it, and return the model with its best epoch's weights."""
        torch = model.require_torch()
        epochs = self.options.get("epochs", context.require_training().config.epochs)
        if self.follows_training:
            epochs = math.ceil(epochs * _SHARE_AFTER_TRAINING)
        setup, for_rewrites = self.prepare(context, epochs=epochs)
        named = [] if self.follows_training else setup.named_policies()
        student = setup.student(torch.trainable.copy(), context.scope)
        trainer = Trainer(setup, student, [*named, *for_rewrites], recovering=False, earlier=torch.history)
        for _ in trainer.epochs():
            if trainer.may_stop:
                break
        trained = after_training(model, trainer)
        if for_rewrites:
            return trained
        # The trainer has exported these weights already, to score them.
        exported = dataclasses.replace(trained.require_torch(), is_exported=True)
        return Model.of(trainer.best_loaded().bundle, exported)
