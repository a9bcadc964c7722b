"""Ranks a float model's heads and neurons once, and then makes its graph without any share of them."""

from __future__ import annotations

import math
import shutil
import weakref
from collections.abc import Sequence

import openvino as ov

from ovdeploy.errors import InputError
from ovdeploy.evaluation.memory import release_memory
from ovdeploy.evaluation.scoring import outputs_in_order
from ovdeploy.graph.units import UnitLayer, find_unit_layers
from ovdeploy.pruning.kept_survey import KeptSurvey
from ovdeploy.pruning.recovery import CALLS_PER_STEP, distilled
from ovdeploy.pruning.refitting import without_units
from ovdeploy.pruning.unit_plan import LayerCost, UnitPlan, unit_plans
from ovdeploy.runtime.devices import Settings, core
from ovdeploy.runtime.engine import Engine
from ovdeploy.tasks.divergence import Divergence
from ovdeploy.transforms.base import Context
from ovdeploy.transforms.fitting_calls import first_calls, fitting_calls, usual_tokens
from ovdeploy.transforms.fitting_data import in_batches
from ovdeploy.transforms.measuring import Yardstick
from ovdeploy.transforms.model import Model, Removal
from ovdeploy.transforms.pruned_graph import PrunedGraph

# So many calls show the variance of the outputs.
_EXAMPLES = 16
# Up to so many calls are kept back from distillation, to show whether it has helped.
_CHECKED_CALLS = 256


class UnitPruner:
    """One float graph with its heads and neurons ranked, from which any share of the work can then be removed."""

    def __init__(self, model: Model, context: Context, most_tokens: int) -> None:
        part = self._part = PrunedGraph(model, context)
        self._graph = part.graph
        layers = free_layers(model, context)
        if not layers:
            raise InputError("--ignore names all of its heads and neurons")
        self._names = [layer.down.product.get_friendly_name() for layer in layers]
        self._makers = [one.product.get_friendly_name() for layer in layers for one in layer.up]
        self._counts = [layer.count for layer in layers]
        self._kinds = [layer.kind for layer in layers]
        calls, self._fitted_to = fitting_calls(part, layers, context, most_tokens or usual_tokens(layers))
        self._batches = in_batches(calls, part.manifest.signature)
        session = context.session
        engine = Engine(part.graph, part.manifest.signature, session.settings)
        self._divergence = Divergence(part.task, outputs_in_order(engine, calls[:_EXAMPLES]))
        del engine
        release_memory()
        # The targets take about a gigabyte, and each trial that trains first has its own.
        folder = session.stage.new_folder()
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._survey = KeptSurvey(self._graph, layers, self._batches, self._divergence, _compile, folder)
        ranked = self._survey.ranked(lambda: context.limits.check(0))
        self._ranked = dict(zip(self._names, ranked, strict=True))
        self._plans = unit_plans(layers, [layer.order for layer in ranked], layer_costs(model, layers, context))
        # The first level is measured before it is tried, so the last graph is kept.
        self._last: tuple[UnitPlan, ov.Model] | None = None

    @property
    def most_saved(self) -> float:
        """The share of the model's time that all of its heads and neurons take."""
        return self._plans[-1].saved

    def plan(self, share: float) -> UnitPlan:
        """Return the mildest plan that saves this share of the time. Raise InputError if none does."""
        if share > self.most_saved:
            raise InputError(f"its heads and neurons take only {self.most_saved:.0%} of its time")
        return next(plan for plan in self._plans if plan.saved >= share)

    def removal(self, share: float) -> Removal:
        """Return what the graph loses at this share, in numbers for the user."""
        layers = list(zip(self._kinds, self.plan(share).kept, self._counts, strict=True))

        def totals(wanted: str) -> tuple[int, int]:
            own = [(kept, count) for kind, kept, count in layers if kind == wanted]
            return sum(kept for kept, _ in own), sum(count for _, count in own)

        branches = sum(kept > 0 for _, kept, _ in layers), len(layers)
        return Removal(heads=totals("heads"), neurons=totals("neurons"), branches=branches, fitted_to=self._fitted_to)

    def pruned(self, share: float, context: Context) -> ov.Model:
        """Return the graph that saves this share of the time, with its remaining weights fitted."""
        plan = self.plan(share)
        if self._last is None or self._last[0] != plan:
            self._last = None
            graph = without_units(self._graph, self._ranked, dict(zip(self._names, plan.kept, strict=True)))
            is_whole = [kept == count for kept, count in zip(plan.kept, self._counts, strict=True)]
            first_changed = [*is_whole, False].index(False)
            self._survey.refit(graph, plan.kept, first_changed, lambda: context.limits.check(0))
            release_memory()
            self._last = plan, graph.clone()
        return self._last[1].clone()

    def recovered(self, graph: ov.Model, steps: int, context: Context) -> tuple[ov.Model, dict[str, int]]:
        """Return a pruned graph after distillation, and how many calls each argument has given to it and to the fit."""
        most_calls = max(steps * CALLS_PER_STEP, sum(self._fitted_to.values())) + _CHECKED_CALLS
        calls, sources = first_calls(self._part, most_calls, lambda call: 1)
        # The last calls judge the result, since the fit has read the first ones and looks too good on them.
        first_checked = len(calls) - min(_CHECKED_CALLS, math.ceil(len(calls) / 10))
        batches, checked = (
            in_batches(some, self._part.manifest.signature) for some in (calls[:first_checked], calls[first_checked:])
        )
        trained = {*self._makers, *self._survey.fitted_names}
        graph = distilled(
            graph,
            self._graph,
            trained,
            batches,
            checked,
            steps,
            self._divergence,
            _compile,
            lambda: context.limits.check(0),
        )
        release_memory()
        return graph, sources


class UnitPruners:
    """Keeps the ranking of the run's float model, which takes longer than all else that pruning does."""

    def __init__(self, context: Context) -> None:
        self._kept: dict[int, UnitPruner] = {}

    def of(self, model: Model, context: Context, most_tokens: int) -> UnitPruner:
        """Return a pruner for the model, which is the run's own unless an earlier transform has changed it."""
        if not (model.is_saved and model.stored.bundle is context.session.source):
            return UnitPruner(model, context, most_tokens)
        if most_tokens not in self._kept:
            self._kept = {most_tokens: UnitPruner(model, context, most_tokens)}
        return self._kept[most_tokens]


def _compile(graph: ov.Model) -> ov.CompiledModel:
    """Compile a part of a graph for the CPU, whichever device the model is for, since torch takes over from there."""
    return core().compile_model(graph, "CPU", Settings(pinning=False).properties("CPU"))


def free_layers(model: Model, context: Context) -> list[UnitLayer]:
    """Return the model's layers of heads and neurons, without those that the user ignores."""
    part = PrunedGraph(model, context)
    scope = context.scope.by_graph(model.graphs, model.manifest)[part.name]
    ignored = scope.float_nodes(part.graph, part.manifest, calibrates=False)
    return [
        layer
        for layer in find_unit_layers(part.graph)
        if ignored.isdisjoint(one.product.get_friendly_name() for one in (*layer.up, layer.down))
    ]


def layer_costs(model: Model, layers: Sequence[UnitLayer], context: Context) -> list[LayerCost]:
    """Return each layer's share of the time that the model is estimated to take in INT8."""
    whole = context.once(Yardstick).kernel_costs(model)
    prefix = model.manifest.node_prefix(PrunedGraph(model, context).name)
    costs = []
    for layer in layers:
        nodes = [*(one.product for one in (*layer.up, layer.down)), *layer.nodes]
        own = [whole.kernels[name] for node in nodes if (name := prefix + node.get_friendly_name()) in whole.kernels]
        # A kernel with next to no work still costs about as much as the graph's cheapest.
        fixed = len(own) * min(whole.kernels.values())
        costs.append(LayerCost(fixed=fixed / whole.total, shrinking=(math.fsum(own) - fixed) / whole.total))
    return costs
