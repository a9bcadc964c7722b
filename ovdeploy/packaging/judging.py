"""Tests whether a package's accuracy is within the budget.

The drop counts from the original float model, so it includes what compressing the bundle lost.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle, StrPath
from ovdeploy.bundle.originals import original_mark, original_of
from ovdeploy.compression.original import evaluator_against
from ovdeploy.config.defaults import is_compressed
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.options import DataOptions
from ovdeploy.data.splits import Split, split_data
from ovdeploy.errors import InputError
from ovdeploy.evaluation.budget import TEST_SHARES, Budget, Verdict
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.evaluation.scoring import Scores, run_over
from ovdeploy.packaging.branches import as_one_graph
from ovdeploy.results import with_tuples
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.loading import exact_engine, with_towers, would_saturate
from ovdeploy.runtime.verdict_notice import judged_step
from ovdeploy.tasks.base import TASKS
from ovdeploy.tasks.metrics import Metric


@dataclass(frozen=True)
class Accuracy:
    """The bundle's metric and the package's, on the same samples.

    Attributes:
        metric: The metric's name.
        bundle: The bundle's value of it.
        package: The package's value of it.
        drop: The difference, which is positive where the package is worse.
        samples: How many samples were scored.
        is_share: Whether the metric runs from 0 to 1, so that it is shown as a percentage.
    """

    metric: str
    bundle: float
    package: float
    drop: float
    samples: int
    is_share: bool


@dataclass(frozen=True)
class Terms:
    """The user's settings for testing a package's accuracy: the allowed drop, the confidence, the metric and the
    original model.

    A drop, confidence or metric that is None is taken from the bundle's own accuracy test, if it had one.
    """

    drop: float | None = None
    relative: bool = False
    confidence: float | None = None
    metric: Any = None
    lower_is_better: bool = False
    original: StrPath | None = None

    @property
    def is_set(self) -> bool:
        """Whether the user set any of the terms."""
        return self != Terms()


@dataclass(frozen=True)
class Samples:
    """The user's data, as the bundle prepares it for its model and as the package does.

    Attributes:
        data: The data as the user named it.
        options: How it is read.
        of_bundle: The samples with the bundle's preprocessing.
        of_package: The same with the package's; None where the package takes the bundle's own tensors.
    """

    data: Any
    options: DataOptions
    of_bundle: Indexed
    of_package: Indexed | None


def verdict_of_bundle(bundle: Bundle) -> Verdict:
    """Return the verdict that the bundle's manifest records, or an empty one."""
    step = with_tuples(judged_step(bundle.manifest) or {})
    names = [field.name for field in dataclasses.fields(Verdict)]
    verdict = Verdict(**{name: step[name] for name in names if step.get(name) is not None})
    # JSON has null for an end that is infinite.
    low, high = (math.nan if end is None else end for end in step.get("drop_interval") or (None, None))
    return dataclasses.replace(verdict, drop_interval=(low, high))


def judge(bundle: Bundle, samples: Samples, terms: Terms) -> tuple[Verdict, Accuracy | None]:
    """Test on held-out samples whether the package's drop from the original model is within the budget.

    Return the verdict, and the bundle's and the package's metric on all samples. The second is None unless the package
    preprocesses images itself, since it otherwise gets the same tensors as the bundle.
    """
    step = judged_step(bundle.manifest) or {}
    own = samples.of_bundle
    # A search may have chosen the bundle on this very data. The same split then keeps those samples out.
    is_searched = bool(step) and (step["name"] != "quantize" or len(step.get("trials", ())) > 1)
    split = split_data(own, None if is_searched else own.subset([]), bundle.manifest.modality)
    evaluator = _evaluator(bundle, samples, split, _filled(terms, step, is_labelled=own[0].target is not None))
    if samples.of_package:
        evaluator = evaluator.for_model(bundle, samples.of_package, split.calibration)
    # The held-out samples may also have had the bundle's tests, and this one repeats the last of those.
    evaluator.resume(min(max(step.get("looks") or 1, 1), len(TEST_SHARES)) - 1)
    graph = as_one_graph(bundle)
    settings = Settings("CPU", "throughput", bundle.manifest.inference_precision)
    engine = exact_engine(graph, bundle.signature, settings) or Engine(graph, bundle.signature, settings)
    with_towers(engine, bundle, settings)
    verdict, _ = evaluator.test(engine, "the package", is_unsearched=not is_searched)
    if samples.of_package is None:
        return verdict, None
    return verdict, _side_by_side(engine, own, samples.of_package, evaluator.metric)


def _filled(terms: Terms, step: Mapping[str, Any], *, is_labelled: bool) -> Terms:
    """Return `terms` with a missing metric, allowed drop or confidence taken from the bundle's own accuracy test.

    `step` is the manifest's record of that test, or empty. Its metric is taken only if the data has labels
    (`is_labelled`), and its allowed drop only if that has a meaning for the metric now used.
    """
    if terms.metric is None and is_labelled and step:
        terms = dataclasses.replace(terms, metric=_metric_of(step))
    stored = step.get("budget") or {}
    has_same_unit = terms.metric == step.get("metric") or step.get("is_share") or stored.get("relative")
    if terms.drop is None and stored.get("drop") is not None and has_same_unit:
        terms = dataclasses.replace(terms, drop=stored["drop"], relative=terms.relative or stored["relative"])
    if terms.confidence is None:
        terms = dataclasses.replace(terms, confidence=stored.get("confidence"))
    return terms


def _metric_of(step: Mapping[str, Any]) -> str | None:
    """Return the name of the built-in metric with which the manifest's `step` tested the bundle.

    Return None if the metric only stood in for missing labels, so that the default is used. Raise InputError if it was
    the user's own function, which must be named again.
    """
    name = str(step["metric"])
    if name == "agreement" or any(name in task.metrics for task in TASKS.values()):
        return name
    if not step["is_share"] and "agreement" not in name:
        raise InputError(f"The bundle was judged by your own metric, {name}. Name it again with --metric.")
    return None


def _evaluator(bundle: Bundle, samples: Samples, split: Split, terms: Terms) -> Evaluator:
    """Return an evaluator that measures drops from the original float model, with the budget and metric in `terms`.

    If the original cannot be found, it measures from the bundle, and adds the drop that the bundle's manifest records.
    Raise InputError if that is not possible either.
    """
    budget = Budget(
        drop=Budget.drop if terms.drop is None else terms.drop,
        relative=terms.relative,
        confidence=Budget.confidence if terms.confidence is None else terms.confidence,
    )

    def against(original: Bundle, budget: Budget) -> Evaluator:
        return evaluator_against(
            original,
            bundle,
            split,
            samples.data,
            budget=budget,
            device="CPU",
            metric=terms.metric,
            lower_is_better=terms.lower_is_better,
            options=samples.options,
        )

    if terms.original is not None:
        original = Bundle(terms.original)
        if is_compressed(original) or original_mark(original):
            raise InputError(f"--original takes the float model as it was exported, and {original} is not that.")
        return against(original, budget)
    try:
        return against(original_of(bundle), budget)
    except InputError:
        earlier = verdict_of_bundle(bundle)
        runs_as_judged = bundle.backend == "openvino" and not would_saturate(bundle, "CPU")
        if earlier.metric is None or not runs_as_judged:
            raise
        spent_bound = earlier.drop_bound if earlier.confidence >= budget.confidence else earlier.drop_interval[1]
        spent_bound = math.inf if math.isnan(spent_bound) else spent_bound
        evaluator = against(bundle, dataclasses.replace(budget, spent=earlier.drop, spent_bound=spent_bound))
        if evaluator.metric.name != earlier.metric:
            raise
    journal.note("The original model is not at hand, so the drop that the bundle records is added to the package's")
    return evaluator


def _side_by_side(engine: Engine, of_bundle: Indexed, of_package: Indexed, metric: Metric) -> Accuracy:
    """Score the model on the bundle's tensors and on the package's, and return both values."""
    before, after = Scores(metric), Scores(metric)
    imitated = {}
    for index, sample, outputs in journal.track(run_over(engine, of_bundle), "Scoring the bundle", len(of_bundle)):
        imitated[index] = metric.imitate(outputs, sample) if metric.imitate else None
        before.add(index, outputs, sample, imitated[index])
    for index, sample, outputs in journal.track(run_over(engine, of_package), "Scoring the package", len(of_package)):
        after.add(index, outputs, sample, imitated[index])
    old, new = before.value, after.value
    drop = old - new if metric.higher_is_better else new - old
    return Accuracy(
        metric=metric.name, bundle=old, package=new, drop=drop, samples=len(of_bundle), is_share=metric.is_share
    )
