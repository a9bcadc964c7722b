"""The transform that removes attention heads and MLP neurons without training. `pruning/` has the mathematics."""

from __future__ import annotations

import dataclasses
import itertools
import math
import shutil
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import openvino as ov

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.evaluation.memory import release_memory
from ovdeploy.evaluation.scoring import outputs_in_order
from ovdeploy.graph.linear_weights import matrix_size
from ovdeploy.graph.multiply_adds import multiply_adds_by_node
from ovdeploy.graph.units import UnitLayer, find_unit_layers
from ovdeploy.pruning.recovery import CALLS_PER_STEP, distilled
from ovdeploy.pruning.refitting import refit, without_units
from ovdeploy.pruning.unit_plan import LayerCost, UnitPlan, unit_plans
from ovdeploy.pruning.unit_survey import survey
from ovdeploy.runtime.devices import Settings, core, usable_cpus
from ovdeploy.runtime.several_graphs import engine_of
from ovdeploy.settings.checks import at_least
from ovdeploy.settings.fields import setting
from ovdeploy.tasks.divergence import Divergence
from ovdeploy.tasks.samples import Sample
from ovdeploy.transforms.base import Context, Level, Rewrite, Stage, Transform
from ovdeploy.transforms.checks import share_below_one
from ovdeploy.transforms.coverage import may_try
from ovdeploy.transforms.fitting_data import FittingData, in_batches, size_of
from ovdeploy.transforms.measuring import Yardstick
from ovdeploy.transforms.model import Model, Removal
from ovdeploy.transforms.varied_texts import has_texts, varied_texts

# Each level leaves this share of the time that the one before it left.
_LEVEL_STEP = 0.94
# The error of the level with this number is measured. The others' errors are predicted from it.
_MEASURED_LEVEL = 8
# Heads and neurons must take this share of a model's time to be worth a search.
_LEAST_SHARE = 0.25
# The fit reads as many tokens as the float model runs in so many multiply-adds...
_FITTING_MULTIPLY_ADDS = 1.6e12
# ...and between so many tokens for each input of the widest layer.
_LEAST_TOKENS_PER_INPUT = 7
_MOST_TOKENS_PER_INPUT = 24
# Under a timeout it reads fewer: for each second and core, what the float model runs in so many multiply-adds.
_MULTIPLY_ADDS_PER_SECOND = 2e9
# At least this share of a text model's tokens are in varied copies.
_LEAST_VARIED = 0.15
# The inputs of the fit stay in memory, and take at most so many bytes.
_FITTING_BYTES = 256 * 2**20
# So many calls show the variance of the outputs.
_EXAMPLES = 16
# Up to so many calls are kept back from distillation, to show whether it has helped.
_CHECKED_CALLS = 256


@dataclass(frozen=True)
class UnitPruning(Rewrite):
    """Removes the heads, neurons and whole branches that cost the least error, and fits the rest by least squares."""

    name = "unit-pruning"
    plural = "pruned heads and neurons"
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
        """Return None if the model is one graph with heads or neurons that can be removed, or else why not."""
        if len(model.graphs) > 1:
            return "it has several graphs"
        return None if find_unit_layers(model.graph) else "it has no attention heads or MLPs that can be removed"

    @classmethod
    def measured_levels(cls, model: Model, context: Context, measure: Callable[[Transform], Level]) -> Iterator[Level]:
        """Yield ever larger shares of removed work. One is fitted and measured, which scales the others' errors."""
        layers = _free_layers(model, context)
        if sum(cost.fixed + cost.shrinking for cost in _costs(model, layers, context)) < _LEAST_SHARE:
            return
        if not may_try(cls.plural, context):
            return
        tokens = _tokens_in_time(layers, context)
        pruner = context.once(_Pruners).of(model, context, tokens)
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
        pruner = context.once(_Pruners).of(model, context, self.fitting_tokens)
        graph = pruner.pruned(self.pruned_work, context)
        removed = pruner.removal(self.pruned_work)
        if self.recovery_steps:
            graph, fitted_to = pruner.recovered(graph, self.recovery_steps, model, context)
            removed = dataclasses.replace(removed, fitted_to=fitted_to)
        return dataclasses.replace(model, graphs=dict.fromkeys(model.graphs, graph), removed=removed)


class _Pruner:
    """One float graph with its heads and neurons ranked, from which any share of the work can then be removed."""

    def __init__(self, model: Model, context: Context, most_tokens: int) -> None:
        self._graph = model.graph
        layers = _free_layers(model, context)
        if not layers:
            raise InputError("--ignore names all of its heads and neurons")
        self._names = [layer.down.product.get_friendly_name() for layer in layers]
        self._makers = [one.product.get_friendly_name() for layer in layers for one in layer.up]
        self._counts = [layer.count for layer in layers]
        self._kinds = [layer.kind for layer in layers]
        calls, self._fitted_to = _fitting_calls(model, layers, context, most_tokens or _usual_tokens(layers))
        self._batches = in_batches(calls, model.manifest.signature)
        session = context.session
        engine = engine_of(model.graphs, model.manifest, session.settings)
        self._divergence = Divergence(session.evaluator.task, outputs_in_order(engine, calls[:_EXAMPLES]))
        del engine
        release_memory()
        # The targets take about a gigabyte, and each trial that trains first has its own.
        folder = session.stage.new_folder()
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        ranked, self._targets = survey(
            self._graph,
            layers,
            self._batches,
            self._divergence,
            _compile,
            folder,
            lambda: context.limits.check(0),
        )
        self._ranked = dict(zip(self._names, ranked, strict=True))
        self._plans = unit_plans(layers, [layer.order for layer in ranked], _costs(model, layers, context))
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
            folder = context.session.stage.new_folder()
            refit(graph, first_changed, self._batches, self._targets, _compile, folder, lambda: context.limits.check(0))
            shutil.rmtree(folder)
            release_memory()
            self._last = plan, graph.clone()
        return self._last[1].clone()

    def recovered(self, graph: ov.Model, steps: int, model: Model, context: Context) -> tuple[ov.Model, dict[str, int]]:
        """Return a pruned graph after distillation, and how many calls each argument has given to it and to the fit."""
        most_calls = max(steps * CALLS_PER_STEP, sum(self._fitted_to.values())) + _CHECKED_CALLS
        calls, sources = _first_calls(context, most_calls, lambda call: 1)
        # The last calls judge the result, since the fit has read the first ones and looks too good on them.
        first_checked = len(calls) - min(_CHECKED_CALLS, math.ceil(len(calls) / 10))
        batches, checked = (
            in_batches(part, model.manifest.signature) for part in (calls[:first_checked], calls[first_checked:])
        )
        trained = {*self._makers, *self._targets.layers}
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


class _Pruners:
    """Keeps the ranking of the run's float model, which takes longer than all else that pruning does."""

    def __init__(self, context: Context) -> None:
        self._kept: dict[int, _Pruner] = {}

    def of(self, model: Model, context: Context, most_tokens: int) -> _Pruner:
        """Return a pruner for the model, which is the run's own unless an earlier transform has changed it."""
        if not (model.is_saved and model.stored.bundle is context.session.source):
            return _Pruner(model, context, most_tokens)
        if most_tokens not in self._kept:
            self._kept = {most_tokens: _Pruner(model, context, most_tokens)}
        return self._kept[most_tokens]


def _compile(graph: ov.Model) -> ov.CompiledModel:
    """Compile a part of a graph for the CPU, whichever device the model is for, since torch takes over from there."""
    return core().compile_model(graph, "CPU", Settings(pinning=False).properties("CPU"))


def _free_layers(model: Model, context: Context) -> list[UnitLayer]:
    """Return the model's layers of heads and neurons, without those that the user ignores."""
    ignored = context.scope.float_nodes(model.graph, model.manifest, calibrates=False)
    return [
        layer
        for layer in find_unit_layers(model.graph)
        if ignored.isdisjoint(one.product.get_friendly_name() for one in (*layer.up, layer.down))
    ]


def _costs(model: Model, layers: Sequence[UnitLayer], context: Context) -> list[LayerCost]:
    """Return each layer's share of the time that the model is estimated to take in INT8."""
    whole = context.once(Yardstick).kernel_costs(model)
    costs = []
    for layer in layers:
        nodes = [*(one.product for one in (*layer.up, layer.down)), *layer.nodes]
        own = [whole.kernels[name] for node in nodes if (name := node.get_friendly_name()) in whole.kernels]
        # A kernel with next to no work still costs about as much as the graph's cheapest.
        fixed = len(own) * min(whole.kernels.values())
        costs.append(LayerCost(fixed=fixed / whole.total, shrinking=(math.fsum(own) - fixed) / whole.total))
    return costs


def _weights_in(layers: Sequence[UnitLayer]) -> int:
    """Return the number of weights in the layers, which is also their multiply-adds for each token."""
    return sum(math.prod(matrix_size(one)) for layer in layers for one in (*layer.up, layer.down))


def _usual_tokens(layers: Sequence[UnitLayer]) -> int:
    """Return how many tokens the fit reads where the user gives that many, and time is no limit."""
    widest = max(layer.count * layer.width for layer in layers)
    affordable = _FITTING_MULTIPLY_ADDS / _weights_in(layers)
    # A small model is cheap to fit, and still needs samples of every kind.
    return int(min(max(affordable, _LEAST_TOKENS_PER_INPUT * widest), _MOST_TOKENS_PER_INPUT * max(widest, 512)))


def _tokens_in_time(layers: Sequence[UnitLayer], context: Context) -> int:
    """Return the most tokens that can be fitted to well within the run's timeout, or 0 if the usual number can."""
    if not context.limits.timeout:
        return 0
    tokens = context.limits.timeout * usable_cpus() * _MULTIPLY_ADDS_PER_SECOND / _weights_in(layers)
    return max(int(round(tokens, -3)), 1000) if tokens < _usual_tokens(layers) else 0


def _fitting_calls(
    model: Model, layers: Sequence[UnitLayer], context: Context, most_tokens: int
) -> tuple[list[Sample], dict[str, int]]:
    """Return the calls to fit to, which are all up to so many tokens, and how many each argument gave.

    Texts are followed by varied copies: as many again where there is room, and a few in any case.
    """
    feed = context.session.feed
    multiply_adds = multiply_adds_by_node(model.graph, [array.shape for array in feed.values()])
    in_layers = sum(
        multiply_adds[one.product.get_friendly_name()] for layer in layers for one in (*layer.up, layer.down)
    )
    tokens_per_value = max(in_layers / _weights_in(layers), 1) / size_of(feed)

    def tokens_in(call: Sample) -> float:
        return tokens_per_value * size_of(call.inputs)

    is_varied = has_texts(context.session.source)
    calls, sources = _first_calls(context, most_tokens * (1 - _LEAST_VARIED if is_varied else 1), tokens_in)
    tokens = sum(map(tokens_in, calls))
    journal.note(f"Fitting heads and neurons to {len(calls):,} unlabelled inputs, about {tokens:,.0f} tokens")
    if is_varied:
        room = min(tokens, most_tokens - tokens)
        varied = varied_texts(list(calls), context.session.source)
        while room > 0:
            calls.append(next(varied))
            room -= tokens_in(calls[-1])
    return calls, sources


def _first_calls(
    context: Context, most: float, amount_of: Callable[[Sample], float]
) -> tuple[list[Sample], dict[str, int]]:
    """Return the first unlabelled calls, until their amounts add up to `most`, and how many each argument gave."""
    calls = []
    amount = 0.0
    held_bytes = 0
    sources = Counter[str]()
    for source, call in context.once(FittingData).calls_with_sources():
        sources[source] += 1
        calls.append(call)
        amount += amount_of(call)
        held_bytes += sum(array.nbytes for array in call.inputs.values())
        if amount >= most or held_bytes >= _FITTING_BYTES:
            break
    return calls, dict(sources)
