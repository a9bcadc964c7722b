"""Chooses which of a model's shortcuts to take under a given risk, and builds the cascade of those.

One pass over the search samples records what every shortcut answers, and how sure it is. The outputs and the cost of
any cascade of them follow from that record, without running a model again.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovdeploy import journal
from ovdeploy.bundle.manifest import CASCADE, LEAVES, GraphSpec
from ovdeploy.bundle.publishing import DYNAMIC_QUANTIZATION, save_graphs, write_manifest_like
from ovdeploy.evaluation.cost import STAGE_COST, cost_in_int8, graph_cost
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.evaluation.paired_scores import PairedScores
from ovdeploy.evaluation.scoring import run_over
from ovdeploy.graph.names import module_of, node_names, renumber_new_nodes
from ovdeploy.graph.nodes import computing_nodes
from ovdeploy.graph.shapes import with_input_shapes
from ovdeploy.graph.stages import cut_into_stages
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.loading import exact_engine
from ovdeploy.signature import Array, Tensors, TensorSpec
from ovdeploy.simplifying.rewrites import simplified
from ovdeploy.symbolic import Symbol
from ovdeploy.tasks.samples import Sample
from ovdeploy.transforms.base import Context
from ovdeploy.transforms.cascading.pictures import Pictures
from ovdeploy.transforms.fitting_data import FittingData, size_of
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.resizing import resampled_inputs

# The name of a cascade's last stage.
FULL_MODEL = "full"
_MOST_SHORTCUTS = 3
_LEAST_RISK = 1e-9
# Each shortcut adds mistakes and work, so it must take this share off the expected cost.
_LEAST_GAIN = 0.03
# The hardest input may cost this many times as much as without the cascade...
_WORST_CASE = 1.39
# ...or this many times as much as in plain INT8, whose cost is only estimated from the float graph.
_WORST_CASE_OF_PLAIN_INT8 = 1.25
# A row counts as unfamiliar if it is farther from the fitting data than this share of the search samples are.
_FAMILIAR_SHARE = 0.98
# The same, for how a picture looks.
_USUAL_LOOK_SHARE = 0.99


@dataclass(frozen=True)
class Shortcut:
    """A cheap way to answer, as nodes that hang on the model's graph. They may read any of its tensors.

    Attributes:
        kind: What it is, such as "exit". The stage that it becomes is named after this.
        answer: What stands for the model's output.
        risk: For each row, the chance that the answer differs from the float model's. Low risks leave first.
        distance: For each row, how unlike the fitting data it is, on any scale. None if that does not matter.
        is_second_opinion: Whether it looks at the input anew, and so may be right where the model is wrong.
    """

    kind: str
    answer: Symbol
    risk: Symbol
    distance: Symbol | None = None
    is_second_opinion: bool = False


@dataclass(frozen=True)
class Route:
    """The shortcuts that a cascade takes under one risk, and what that does to the search samples.

    Attributes:
        risk: The highest risk at which a row leaves.
        taken: The numbers of the shortcuts, in the order in which they run.
        stages: For each row of the search samples, the stage that answers it. The last is the full model.
        cost: The expected cost, as a share of the cost without a cascade.
        mistakes: How many answers of a sample the shortcuts expect to get wrong, on average.
        risks: For each row, the risk at which it leaves. It is 0 for one that reaches the full model.
    """

    risk: float
    taken: tuple[int, ...]
    stages: Array
    cost: float
    mistakes: float
    risks: Array

    @property
    def leaves(self) -> Array:
        """Whether each row of the search samples leaves early."""
        return self.stages < len(self.taken)


def best_of(routes: Sequence[Route]) -> Route:
    """Return the best of some routes under one risk, by their cost and their mistakes together.

    A mistake has the price at which a row of just that risk gains nothing by leaving. By cost alone, a weak early
    shortcut would take the rows that a slightly later one answers far more surely.
    """
    cheapest = min(routes, key=lambda route: route.cost)
    if not cheapest.leaves.any():
        return cheapest
    price = (1 - cheapest.cost) / (cheapest.leaves.mean() * max(cheapest.risk, _LEAST_RISK))
    return min(routes, key=lambda one: (one.cost + price * one.risks.mean()) * (1 + _LEAST_GAIN) ** len(one.taken))


class ShortcutMaker(Protocol):
    """One way to make shortcuts, such as exits."""

    def applies_to(self, model: Model, context: Context) -> str | None:
        """Return None if the model or its INT8 form could have such shortcuts, or else why not. It runs no samples."""

    def require_data(self, context: Context) -> None:
        """Raise InputError, with the reason, if the run's data does not allow such shortcuts on any of its models."""

    def make(self, graph: ov.Model, model: Model, context: Context) -> list[Shortcut]:
        """Hang shortcuts on `graph`, a copy of the model's own, and return them; or raise InputError with the reason.

        The graph's own nodes must stay as they are. Long work calls `context.limits.check`.
        """


class Work:
    """The estimated cost of computing any few of some tensors of a graph, on a typical call."""

    def __init__(self, graph: ov.Model, groups: Sequence[Sequence[ov.Output]], model: Model, context: Context) -> None:
        """Take the tensors in `groups`, which are computed from the inputs of `graph`, one of the forms of `model`."""
        feed = feed_for(model, context.session.feed, context)
        ports = [port for group in groups for port in group]
        whole = ov.Model([ops.result(port) for port in ports], graph.get_parameters()).clone()
        sized = with_input_shapes(whole, [array.shape for array in feed.values()])
        kernels = graph_cost(sized, feed, context.session.settings.device, model.manifest.inference_precision).kernels
        results = iter(sized.get_results())
        needed = [set(node_names(ov.Model([next(results) for _ in own], sized.get_parameters()))) for own in groups]
        self._costs = np.array(list(kernels.values()))
        self._needs = np.array([[name in names for name in kernels] for names in needed])

    def so_far(self, numbers: Sequence[int]) -> Array:
        """Return the microseconds that have been spent after each of these groups, when they are computed in turn."""
        return np.asarray(np.logical_or.accumulate(self._needs[list(numbers)]) @ self._costs)


def is_worth_stages(model: Model, context: Context) -> bool:
    """Return whether the model takes so long in INT8 that even its worst case has room for a second stage."""
    feed = feed_for(model, context.session.feed, context)
    return cost_in_int8(model.graph, feed, context.session.settings.device).total * (_WORST_CASE - 1) > STAGE_COST


def room_for_shortcuts(model: Model, context: Context) -> float:
    """Return the share of a finished model's time that shortcuts may add to that of the hardest input."""
    session = context.session
    own = graph_cost(model.graph, feed_for(model, session.feed, context), session.settings.device).total
    return max(_WORST_CASE, _WORST_CASE_OF_PLAIN_INT8 * context.once(_cost_of_plain_int8) / own) - 1


def _cost_of_plain_int8(context: Context) -> float:
    return cost_in_int8(simplified(context.source.graph), context.session.feed, context.session.settings.device).total


def feed_for(model: Model, feed: Tensors, context: Context) -> Tensors:
    """Return inputs of the run's float model in the size that `model` takes."""
    return resampled_inputs(feed, model.manifest) if _is_resized(model, context) else feed


def _is_resized(model: Model, context: Context) -> bool:
    return model.manifest.modality.size != context.session.source.manifest.modality.size


def _evaluator_for(model: Model, context: Context) -> Evaluator:
    """Return an evaluator that has the samples in the size that `model` takes."""
    session = context.session
    return session.evaluator_from(model.stored.bundle) if _is_resized(model, context) else session.evaluator


def engine_for(graph: ov.Model, outputs: Sequence[Symbol], model: Model, context: Context) -> Engine:
    """Compile what computes `outputs` from the inputs of `graph`, one of the forms of `model`.

    The engine names the outputs "0", "1" and so on. Each has a row for each item.
    """
    tapped = ov.Model([ops.result(output.port) for output in outputs], graph.get_parameters()).clone()
    specs = tuple(
        TensorSpec(str(number), tuple(map(output.fixed_size, range(output.ndim))), str(output.dtype), batch_axis=0)
        for number, output in enumerate(outputs)
    )
    signature = dataclasses.replace(model.manifest.signature, outputs=specs)
    settings = dataclasses.replace(context.session.settings, inference_precision=model.manifest.inference_precision)
    return exact_engine(tapped, signature, settings) or Engine(tapped, signature, settings)


class Shortcuts:
    """A model's shortcuts, with the record of what they do on the search samples.

    Args:
        model: The finished model, which has been saved.
        graph: The copy of its graph on which the shortcuts hang.
        shortcuts: Those to choose from.
        context: The run.
    """

    def __init__(self, model: Model, graph: ov.Model, shortcuts: Sequence[Shortcut], context: Context) -> None:
        self._model = model
        self._graph = graph
        self._shortcuts = shortcuts
        self._context = context
        self._evaluator = _evaluator_for(model, context)
        self._without_spare = context.once(FittingData).uses_spare_samples
        self._full_answer = Symbol(graph.get_results()[0].input_value(0))
        self._distances = [one.risk * 0 if one.distance is None else one.distance for one in shortcuts]
        self._strangeness = self._strangeness_of_pictures()
        groups = [
            [tensor.port for tensor in (one.answer, one.risk, distance, *self._strangeness)]
            for one, distance in zip(shortcuts, self._distances, strict=True)
        ]
        self._stage_costs = self._affordable_choices(Work(graph, [*groups, [self._full_answer.port]], model, context))
        self._record()

    def route(self, risk: float) -> Route:
        """Return the best way through the shortcuts, if rows leave at up to this risk. It may take none."""
        return best_of([self.route_through(taken, risk) for taken in self._stage_costs])

    def route_through(self, taken: tuple[int, ...], risk: float) -> Route:
        """Return the way through the shortcuts that some route has taken, if rows leave at up to this risk."""
        # A row that one shortcut finds unfamiliar takes no later one either.
        leaves = (self._risks[list(taken)] <= risk) & np.logical_and.accumulate(self._is_familiar[list(taken)])
        stages = np.vstack([leaves, np.ones(len(self._weights), bool)]).argmax(0)
        cost = float(self._stage_costs[taken][stages] @ self._weights)
        risks = np.vstack([self._risks[list(taken)], np.zeros(len(stages))])[stages, np.arange(len(stages))]
        return Route(risk, taken, stages, cost, float(risks.sum()) / len(self._samples), risks)

    def has_second_opinion(self, route: Route) -> bool:
        """Return whether the first shortcut of a route looks at the input anew."""
        return any(self._shortcuts[number].is_second_opinion for number in route.taken[:1])

    def scores(self, route: Route) -> PairedScores:
        """Return the scores that the cascade would get on the search samples."""
        name = self._model.manifest.signature.outputs[0].name
        sources = np.array([*route.taken, len(self._shortcuts)])[route.stages]
        outputs = []
        for answers, own in zip(self._answers, np.split(sources, self._ends[:-1]), strict=True):
            outputs.append({name: answers[own, np.arange(len(own))]})
        return self._evaluator.score_outputs(self._samples, outputs, without_spare=self._without_spare)

    def cascade(self, route: Route) -> Model:
        """Return the model as a cascade that takes this route, saved in the work folder."""
        manifest = self._model.manifest
        stages = cut_into_stages(self._graph, manifest.signature, self._stage_outputs(route))
        names = [f"{self._shortcuts[number].kind}_{place}" for place, number in enumerate(route.taken, 1)]
        graphs = {}
        specs = []
        modules = {}
        for place, (name, stage) in enumerate(zip([*names, FULL_MODEL], stages, strict=True)):
            renumber_new_nodes(stage.graph, node_names(self._model.graph))
            graphs[name] = stage.graph
            specs.append(GraphSpec(name, stage.signature, round(float(self._weights[route.stages >= place].sum()), 4)))
            for node in computing_nodes(stage.graph):
                if module := module_of(node.get_friendly_name(), manifest.modules):
                    modules[f"{name}/{node.get_friendly_name()}"] = module
        folder = self._context.session.stage.new_folder()
        save_graphs(graphs, folder, dynamic_quantization=_is_dynamic(self._model.graph))
        bundle = write_manifest_like(
            folder,
            self._model.stored.bundle,
            graphs=tuple(specs),
            flow=CASCADE,
            modules=modules,
            full_range_weights=manifest.full_range_weights,
        )
        return self._model.with_bundle(bundle)

    def _strangeness_of_pictures(self) -> list[Symbol]:
        """Return a list of how unusual each picture looks, which is empty if the model takes no pictures."""
        pictures = Pictures.of(self._model.manifest)
        if pictures is None:
            return []
        calls = self._context.once(FittingData).calls()
        usual = (feed_for(self._model, call.inputs, self._context) for call in calls)
        return [pictures.strangeness(Symbol(self._graph.input(0)), usual)]

    def _affordable_choices(self, work: Work) -> dict[tuple[int, ...], Array]:
        """Return each choice of shortcuts under which the hardest rows do not take too long, with its costs.

        Those are the costs of a row that leaves at each stage, as shares of the cost without a cascade.
        """
        last = len(self._shortcuts)
        whole = work.so_far([last])
        worst = 1 + room_for_shortcuts(self._model, self._context)
        in_order = sorted(range(last), key=lambda number: work.so_far([number])[0])
        choices = (own for size in range(_MOST_SHORTCUTS + 1) for own in itertools.combinations(in_order, size))
        costs = {own: (work.so_far([*own, last]) + STAGE_COST * np.arange(len(own) + 1)) / whole for own in choices}
        return {taken: own for taken, own in costs.items() if own[-1] <= worst}

    def _record(self) -> None:
        """Run the model with all its shortcuts on the search samples, and keep what each of them gives."""
        count = len(self._shortcuts)
        answers = [*(one.answer for one in self._shortcuts), self._full_answer]
        outputs = [*answers, *(one.risk for one in self._shortcuts), *self._distances, *self._strangeness]
        engine = engine_for(self._graph, outputs, self._model, self._context)
        samples = self._evaluator.steering_samples if self._without_spare else self._evaluator.search_samples
        found: dict[int, tuple[Sample, list[Array], list[int]]] = {}
        for position, sample, own in journal.track(run_over(engine, samples), "Trying early answers", len(samples)):
            self._context.limits.check(0)
            sizes = [size_of(call) for call in (sample.inputs, *sample.more)]
            found[position] = dataclasses.replace(sample, inputs={}, more=()), [*map(np.copy, own.values())], sizes
        in_order = [found[position] for position in sorted(found)]
        self._samples = [sample for sample, _, _ in in_order]
        # For each sample, as [shortcut, row, ...]. A sample has several rows if it takes several calls.
        self._answers = [np.stack(arrays[: count + 1]) for _, arrays, _ in in_order]
        self._ends = np.cumsum([own.shape[1] for own in self._answers])
        numbers = np.hstack([arrays[count + 1 :] for _, arrays, _ in in_order])
        self._risks, distances, strangeness = np.split(numbers, [count, 2 * count])
        self._limits = np.nanquantile(distances, _FAMILIAR_SHARE, axis=1)
        self._most_strangeness = np.array([np.nanquantile(own, _USUAL_LOOK_SHARE) for own in strangeness])
        looks_usual = (strangeness <= self._most_strangeness[:, None]).all(0)
        self._is_familiar = (distances <= self._limits[:, None]) & looks_usual
        # A longer text takes longer.
        sizes = [size for _, _, own in in_order for size in own]
        self._weights = np.divide(sizes, sum(sizes))

    def _stage_outputs(self, route: Route) -> list[dict[str, ov.Output]]:
        """Return the outputs of each stage by name, with new nodes for the test by which its rows leave."""
        name = self._model.manifest.signature.outputs[0].name
        outputs = []
        gates = [own <= most for own, most in zip(self._strangeness, self._most_strangeness, strict=True)]
        for number in route.taken:
            shortcut = self._shortcuts[number]
            if shortcut.distance is not None:
                gates.append(shortcut.distance <= self._limits[number])
            leaves = shortcut.risk <= route.risk
            for gate in gates:
                leaves &= gate
            outputs.append({name: shortcut.answer.port, LEAVES: leaves.port})
        return [*outputs, {name: self._full_answer.port}]


def _is_dynamic(graph: ov.Model) -> bool:
    return bool(graph.has_rt_info(DYNAMIC_QUANTIZATION) and graph.get_rt_info(DYNAMIC_QUANTIZATION).astype(str) != "0")
