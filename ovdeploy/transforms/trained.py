"""What the transforms that train have in common: their options, their search ranges, and the record of their epochs."""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from ovdeploy.runtime.loading import LoadedModel
from ovdeploy.settings.fields import Range, Setting, settings_of
from ovdeploy.training.config import TrainingConfig
from ovdeploy.training.optimizers import RECOVERY_LR_SCALE, usual_rate
from ovdeploy.training.policies import Policy
from ovdeploy.training.setup import TrainingSetup
from ovdeploy.training.trainable import TrainableModel
from ovdeploy.training.trainer import Trainer
from ovdeploy.transforms.base import QUANTIZATION, QUANTIZATIONS, Context, Stage, Transform
from ovdeploy.transforms.model import Model, TorchForm

# A search tries learning rates from the usual one divided by this to the usual one times this.
_RATE_SPAN = 3
_TRAINING_PARAMETERS = {name: declared for name, declared in settings_of(TrainingConfig).items() if declared.searchable}


@dataclass(frozen=True)
class Trained(Transform):
    """The base of the transforms that train the torch model.

    Attributes:
        options: The training options in which it differs from the run's own, such as `epochs` and `lr`.
    """

    stage = Stage.TORCH
    trains = True
    # The usual rates are far too high for a model that has no damage to recover from.
    only_for_recovery = ("lr",)

    options: Mapping[str, Any] = field(default_factory=dict, kw_only=True, hash=False)

    @property
    def settings(self) -> dict[str, Any]:
        """The transform's own fields that are not at their defaults, followed by its training options."""
        own = {name: value for name, value in super().settings.items() if name != "options"}
        return own | dict(self.options)

    @classmethod
    def search_parameters(cls) -> dict[str, Setting]:
        """Return the transform's own search parameters, and the training options that can be searched."""
        return super().search_parameters() | _TRAINING_PARAMETERS

    @classmethod
    def with_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        """Return the transform with those of a trial's parameters that are its fields or training options."""
        own = {name: value for name, value in parameters.items() if name in settings_of(cls)}
        return cls(**own, options={name: value for name, value in parameters.items() if name in _TRAINING_PARAMETERS})

    @classmethod
    def usual_ranges(cls, context: Context) -> dict[str, Any]:
        """Return the default search ranges: the `quantization` choices, `lr` around its usual value, and others."""
        rate = context.once(_usual_rate)
        rates = Range(rate / _RATE_SPAN, rate * _RATE_SPAN, log=True)
        return {QUANTIZATION: QUANTIZATIONS, "lr": rates, **super().usual_ranges(context)}

    @classmethod
    def first_guess(cls, context: Context) -> dict[str, Any]:
        """Return the usual learning rate, and the run's own value of each other option that has a range."""
        config = context.require_training().config
        options = {name: getattr(config, name) for name, declared in _TRAINING_PARAMETERS.items() if declared.search}
        return {"lr": context.once(_usual_rate), **options}

    def prepare(self, context: Context, **changes: Any) -> tuple[TrainingSetup, list[Policy]]:
        """Return this transform's training set-up, and the policies that adapt the model to the recipe's rewrites.

        If there are such policies, each epoch is scored on the rewritten model. `changes` override training options.
        """
        setup = dataclasses.replace(context.require_training(), limits=context.limits)
        policies = context.recipe.training_policies(context)
        if policies:
            setup = _scored_after_rewrites(setup, context)
        config = dataclasses.replace(setup.config, min_epochs=0, **{**self.options, **changes})
        return setup.with_config(config), policies


def after_training(model: Model, trainer: Trainer) -> Model:
    """Return the model with the trainer's best weights and its history. Its graphs are yet to be exported."""
    timed_out = model.require_torch().timed_out or trainer.timed_out
    return dataclasses.replace(model, torch=TorchForm(trainer.best_model(), tuple(trainer.whole_history), timed_out))


def _usual_rate(context: Context) -> float:
    """Return the user's learning rate, or else the one that suits recovering from pruning, to three digits."""
    setup = context.require_training()
    rate = setup.config.lr or usual_rate(setup.trainable.module, setup.config, RECOVERY_LR_SCALE)
    return float(f"{rate:.3g}")


def _scored_after_rewrites(setup: TrainingSetup, context: Context) -> TrainingSetup:
    """Return a set-up that applies the recipe's rewrites to each export, and scores on samples that suit them."""
    session = context.session
    rewrites = context.recipe.rewrites

    def export(trainable: TrainableModel) -> LoadedModel:
        whole = trainable.export(session.stage.new_folder())
        rewritten = context.bundle_of(rewrites.apply(Model.of(whole), context))
        shutil.rmtree(whole.path)
        return session.load(rewritten)

    evaluator = session.evaluator_from(context.bundle_of(rewrites.apply(context.source, context)))
    return dataclasses.replace(setup, evaluator=evaluator, export=export)
