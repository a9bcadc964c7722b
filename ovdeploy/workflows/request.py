"""The arguments that the verbs with a budget share. Below the public verb they travel as one object."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

from ovdeploy.calibration.trials import Limits
from ovdeploy.evaluation.budget import Budget
from ovdeploy.workflows.assignment import Terms
from ovdeploy.workflows.defaults import only_float_bundle
from ovdeploy.workflows.models import ModelOptions
from ovdeploy.workflows.options import Material, Placement, TrainingOptions
from ovdeploy.workflows.reproducing import arguments_of


@dataclass(frozen=True)
class Request:
    model: Any
    material: Material
    terms: Terms
    placement: Placement
    options: ModelOptions
    # Only those that the caller set.
    training: Mapping[str, Any]

    @classmethod
    def of(
        cls, verb: Callable[..., Any], values: Mapping[str, Any], budget: Budget, max_trials: int | None = None
    ) -> Request:
        """`values` is the verb's locals(), before it changes an argument."""
        model = only_float_bundle() if values["model"] is None else values["model"]
        asked, limits = arguments_of(verb, {**values, "model": model}), Limits(values["timeout"], max_trials)
        options = dict(values["options"])
        training = {name: options.pop(name) for name in TrainingOptions.__annotations__ if name in options}
        return cls(
            model,
            Material(values["data"], values["train_data"], values.get("calibration_data")),
            Terms(budget, limits, values["metric"], values["lower_is_better"], values["device"], asked),
            Placement(**{name: values[name] for name in Placement.__dataclass_fields__ if name in values}),
            cast(ModelOptions, options),
            training,
        )
