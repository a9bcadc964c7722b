"""The transform that removes attention heads and MLP neurons without training. `pruning/` has the mathematics."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ovdeploy.graph.units import find_unit_layers
from ovdeploy.settings.checks import at_least
from ovdeploy.settings.fields import setting
from ovdeploy.transforms.base import Context, Level, Rewrite, Stage, Transform
from ovdeploy.transforms.checks import share_below_one
from ovdeploy.transforms.coverage import may_try
from ovdeploy.transforms.fitting_calls import tokens_in_time
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.pruned_graph import PrunedGraph, pruned_graph
from ovdeploy.transforms.unit_pruner import UnitPruners, free_layers, layer_costs

# Each level leaves this share of the time that the one before it left.
_LEVEL_STEP = 0.94
# The error of the level with this number is measured. The others' errors are predicted from it.
_MEASURED_LEVEL = 8
# Heads and neurons must take this share of a model's time to be worth a search.
_LEAST_SHARE = 0.25


@dataclass(frozen=True)
class UnitPruning(Rewrite):
    """Removes the heads, neurons and whole branches that cost the least error, and fits the rest by least squares."""

    name = "unit-pruning"
    plural = "pruned heads and neurons"
    specializes = True
    stage = Stage.LAYERS
    is_fitted = True

    pruned_work: float = setting(
        0.0, "The share of the model's time to remove with heads and neurons.", check=share_below_one, searchable=True
    )
    fitting_tokens: int = setting(
        0, "The most tokens to fit the remaining weights to, or 0 for as many as the model needs.", searchable=True
    )
    recovery_steps: int = setting(
        0, "The steps of distillation from the float model that follow the fit.", check=at_least(0), searchable=True
    )

    @classmethod
    def applies_to(cls, model: Model, context: Context) -> str | None:
        """Return None if the model's one graph, or its encoder, has heads or neurons to remove, or else why not."""
        name = pruned_graph(model)
        if name is None:
            return "it has several graphs"
        return None if find_unit_layers(model.graphs[name]) else "it has no attention heads or MLPs that can be removed"

    @classmethod
    def measured_levels(cls, model: Model, context: Context, measure: Callable[[Transform], Level]) -> Iterator[Level]:
        """Yield ever larger shares of removed work. One is fitted and measured, which scales the others' errors."""
        layers = free_layers(model, context)
        if sum(cost.fixed + cost.shrinking for cost in layer_costs(model, layers, context)) < _LEAST_SHARE:
            return
        if not may_try(cls.plural, context):
            return
        tokens = tokens_in_time(layers, context)
        pruner = context.once(UnitPruners).of(model, context, tokens)
        shares = (round(1 - _LEVEL_STEP**number, 2) for number in itertools.count(1))
        levels = [cls(share, tokens) for share in itertools.takewhile(lambda one: one < pruner.most_saved, shares)]
        if not levels:
            return
        errors = [pruner.plan(level.pruned_work).error for level in levels]
        place = min(_MEASURED_LEVEL, len(levels)) - 1
        scale = measure(levels[place]).distance / max(errors[place], 1e-30)
        for level, error in zip(levels, errors, strict=True):
            yield Level(level, work=1 - level.pruned_work, distance=scale * error)

    @property
    def title(self) -> str:
        """The share in words, such as "heads and neurons pruned by 35%"."""
        recovery = f" and distilled for {self.recovery_steps} steps" if self.recovery_steps else ""
        return f"heads and neurons pruned by {self.pruned_work:.0%}{recovery}"

    def apply(self, model: Model, context: Context) -> Model:
        """Return the model with fewer heads and neurons, and with the layers that read them fitted again."""
        pruner = context.once(UnitPruners).of(model, context, self.fitting_tokens)
        graph = pruner.pruned(self.pruned_work, context)
        removed = pruner.removal(self.pruned_work)
        if self.recovery_steps:
            graph, fitted_to = pruner.recovered(graph, self.recovery_steps, context)
            removed = dataclasses.replace(removed, fitted_to=fitted_to)
        return dataclasses.replace(
            model, graphs={**model.graphs, PrunedGraph(model, context).name: graph}, removed=removed
        )
