"""What a verb with a budget was asked to do."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from ovdeploy.bundle.folder import StrPath
from ovdeploy.calibration.planning import QuantizationScope
from ovdeploy.config.defaults import only_float_bundle
from ovdeploy.config.options import TrainingOptions
from ovdeploy.config.recipes import arguments_of
from ovdeploy.evaluation.budget import Budget
from ovdeploy.evaluation.limits import Limits
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.settings.budget import Scoring
from ovdeploy.settings.data import DataSources
from ovdeploy.settings.fields import values_of


@dataclass(frozen=True, kw_only=True)
class Request:
    """The checked arguments that the verbs with a budget share.

    Attributes:
        verb: The verb's name, such as "quantize".
        model: The model as the user named it, or else the only float bundle in the working folder.
        sources: The data as the user named it. `SessionInputs.open_data` opens it.
        budget: How much of the metric may be lost.
        scoring: The metric.
        limits: The time and the trials that the run may take.
        scope: Which layers may be quantized or pruned.
        device: The device that models are scored and timed on.
        options: The options for exporting the model and reading the data.
        training: The training options that the caller set.
        original: The model that the user said the budget counts from, if any.
        arguments: All that the caller set, for the result's recipe.
    """

    verb: str
    model: Any
    sources: DataSources
    budget: Budget
    scoring: Scoring
    limits: Limits
    scope: QuantizationScope
    device: str
    options: ModelOptions
    training: Mapping[str, Any]
    original: Any
    arguments: Mapping[str, Any]

    @classmethod
    def of(
        cls,
        verb: Callable[..., Any],
        model: Any,
        *,
        sources: DataSources,
        budget: Budget,
        scoring: Scoring,
        limits: Limits,
        scope: QuantizationScope,
        device: str,
        output: StrPath | None,
        own: Sequence[object],
        options: Mapping[str, Any],
    ) -> Request:
        """Gather a verb's arguments into a request.

        `own` holds the groups of settings that only this verb takes, and `options` is its `**options`.
        """
        if model is None:
            model = only_float_bundle()
        values = {"model": model, "device": device, "output": output}
        for group in (sources, budget, scoring, limits, scope, *own):
            values |= values_of(group)
        model_options = dict(options)
        training = {name: model_options.pop(name) for name in TrainingOptions.__annotations__ if name in options}
        original = model_options.pop("original", None)
        return cls(
            verb=verb.__name__,
            model=model,
            sources=sources,
            budget=budget,
            scoring=scoring,
            limits=limits,
            scope=scope,
            device=device,
            options=cast(ModelOptions, model_options),
            training=training,
            original=original,
            arguments=arguments_of(verb, values) | dict(options),
        )

    @property
    def has_default_output(self) -> bool:
        """Whether ovdeploy chooses the output's name, since the user gave none."""
        return self.arguments.get("output") is None
