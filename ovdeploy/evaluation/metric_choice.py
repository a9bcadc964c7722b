"""Chooses the metric: by the labels, by its name, or from the user's own code."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.errors import InputError, choose, gist
from ovdeploy.imports import import_named
from ovdeploy.tasks.abilities import FindsItsOutputs, ListsObjects
from ovdeploy.tasks.answers import exit_outputs
from ovdeploy.tasks.base import TASKS, Task
from ovdeploy.tasks.choosing import task_for_labels
from ovdeploy.tasks.judging import checks_of, label_free_metric, own_metric_record, unscored_metric, without_labels
from ovdeploy.tasks.metrics import Metric, Unstacked
from ovdeploy.tasks.samples import Sample, TargetImage, Values

# Enough to tell classes from sets of labels, and those from numbers to regress.
SAMPLES_TO_SEE = 64
_SHUFFLES = 8
_SOUNDS_LIKE_A_COST = re.compile(
    r"(\b|_)(errors?|loss|r?mse|mae|mape|distance|deviance|perplexity)(\b|_)", re.IGNORECASE
)
_TRUTH_FIRST = ("y_true", "targets", "target", "labels", "references")
_OTHER_SPELLINGS = {"accuracy": "top1", "macrof1": "f1", "em": "exact-match"} | {
    f"{name}10": name for name in ("ndcg", "mrr", "recall")
}


def resolve_metric(wanted: Any, manifest: Manifest, some: Sequence[Sample], *, lower_is_better: bool = False) -> Metric:
    """Return the metric that the user named or gave, or else the task's usual one for samples like `some`."""
    targets = [sample.target for sample in some if sample.target is not None]
    task = task_for_labels(manifest, targets)
    if isinstance(wanted, str) and ":" in wanted:
        wanted = import_named(wanted)
    if wanted is None or isinstance(wanted, str):
        if wanted is None and some[0].target is None:
            metric = label_free_metric(task)
        else:
            metric = _named(task.default_metric(targets) if wanted is None else wanted, task)
        metric = (not targets and without_labels(task, metric)) or metric
        if lower_is_better and metric.higher_is_better:
            raise InputError(f"--lower-is-better is for your own metric; for {metric.name}, higher is better.")
        _tell_what_is_not_judged(metric, task)
        metric = dataclasses.replace(metric, unscored=metric.unscored or unscored_metric(task, metric))
    else:
        metric = own_metric(wanted, task, lower_is_better=lower_is_better)
        # Of a detector's outputs it gets only the boxes. Of other models', it gets all.
        if isinstance(task, ListsObjects):
            metric = dataclasses.replace(metric, unscored=unscored_metric(task, metric))
    if some[0].target is None and not metric.imitate:
        raise InputError(f"The metric {metric.name} needs labels, and the data has none.")
    return metric if metric.imitate else dataclasses.replace(metric, checks=checks_of(task, metric, targets))


def accuracy_metric(wanted: Any, manifest: Manifest, some: Sequence[Sample]) -> Metric | None:
    """Return the metric for scoring one model against labels; None if there are no labels and none was named."""
    if wanted is None and some[0].target is None:
        return None
    metric = resolve_metric(wanted, manifest, some)
    if metric.imitate and "agreement" not in metric.name:
        raise InputError(f"The metric {metric.name} needs targets to score one model, and the data has none.")
    if metric.imitate:
        raise InputError("Agreement is between two models: see 'ovdeploy quantize' and 'ovdeploy compare'.")
    return metric


def _tell_what_is_not_judged(metric: Metric, task: Task) -> None:
    names = [spec.name for spec in task.outputs]
    exits = exit_outputs(task)
    if len(names) == 1 or isinstance(task, FindsItsOutputs) or metric.imitate or task.manifest.exits:
        return
    if len(exits) > 1 and metric.is_share:
        journal.assume(
            f"of {len(exits)} outputs with class scores, the first, '{exits[0]}', is the answer, as in predict (if "
            f"they are exits, pass --exit-thresholds; to score '{exits[-1]}' alone, make forward return it first)"
        )
    else:
        journal.assume(f"the labels are for the first output, '{names[0]}'")


def _named(name: str, task: Task) -> Metric:
    known = {"agreement": task.name} | {
        name: owner.name for owner in reversed(TASKS.values()) for name in owner.metrics
    }
    spellings = {re.sub("[-_]", "", name): name for name in known} | _OTHER_SPELLINGS
    name = choose("metric", spellings.get(re.sub("[-_@]", "", name.lower()), name), known)
    if name == "agreement":
        return task.agreement_metric()
    if name not in task.metrics:
        outputs = ", ".join(map(str, task.outputs))
        raise InputError(
            f"The metric {name} is for {known[name]}, and this model's task is '{task.name}', with the outputs "
            f"{outputs}. Choose another task with --task."
        )
    return task.metrics[name](task)


def own_metric(measure: Any, task: Task, *, lower_is_better: bool) -> Metric:
    """Wrap the user's function of all predictions and targets, or their torchmetrics object, as a Metric."""
    is_object = all(hasattr(measure, method) for method in ("update", "compute", "clone"))
    if isinstance(measure, type) or not callable(measure):
        raise InputError(f"The metric must be a name, a function or a torchmetrics object, not {measure!r}.")
    name = getattr(measure, "__name__", type(measure).__name__)

    def value(records: Sequence[tuple[Any, Any]]) -> float:
        try:
            if is_object:
                return _torchmetrics_value(measure, records)
            arguments = [_stacked(side) for side in zip(*records, strict=True)]
            return float(measure(*(arguments[::-1] if _takes_truth_first(measure) else arguments)))
        except Exception as error:
            raise InputError(
                f"The metric {name} failed with {type(error).__name__}: {gist(error)}. It gets the model's outputs "
                "and the targets of all samples, and must give one number."
            ) from error

    higher = False if lower_is_better else getattr(measure, "higher_is_better", None)
    if higher is None:
        higher = not _SOUNDS_LIKE_A_COST.search(name)
        way = (
            "higher is better for {} (override with --lower-is-better)"
            if higher
            else "lower is better for {}, by its name"
        )
        journal.assume(way.format(name))

    def guesses(records: Sequence[tuple[Any, Any]]) -> list[float]:
        values = []
        for predictions in _guessed_predictions([prediction for prediction, _ in records]):
            # A metric may have no value for such answers, which then do not count.
            with contextlib.suppress(InputError), np.errstate(all="ignore"), journal.quiet():
                values.append(value([(guess, target) for guess, (_, target) in zip(predictions, records, strict=True)]))
        return values

    def step(records: Sequence[tuple[Any, Any]]) -> float:
        """Return how far one ruined sample could move the value: from its present score to that of a guess."""
        gaps = np.abs(np.array(guesses(records)) - value(records))
        gaps = gaps[np.isfinite(gaps)]
        return float(np.median(gaps)) / len(records) if gaps.size else 0.0

    # Plain numbers are wrong by degrees, and are treated as under mse.
    can_be_lost = task.label_type not in (Values, TargetImage)
    return Metric(
        name,
        own_metric_record(task),
        value,
        higher,
        is_share=False,
        step=step if can_be_lost else None,
        guesses=guesses,
    )


def _guessed_predictions(predictions: Sequence[Any]) -> Iterator[list[Any]]:
    """Yield lists of predictions that ignore the inputs: several shuffles of these, then the first one repeated."""
    random = np.random.default_rng(0)
    for _ in range(_SHUFFLES):
        yield [predictions[index] for index in random.permutation(len(predictions))]
    yield [predictions[0]] * len(predictions)


def _stacked(values: Sequence[Any]) -> Any:
    if isinstance(values[0], Unstacked):
        return list(values)
    if isinstance(values[0], dict):
        return {key: _stacked([value[key] for value in values]) for key in values[0]}
    return np.stack(values) if len({np.shape(value) for value in values}) == 1 else list(values)


def _takes_truth_first(function: Any) -> bool:
    with contextlib.suppress(ValueError):
        return next(iter(inspect.signature(function).parameters), "") in _TRUTH_FIRST
    return False


def _torchmetrics_value(original: Any, records: Sequence[tuple[Any, Any]]) -> float:
    # Whoever made the object has loaded torch.
    torch = sys.modules["torch"]

    def tensors(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: tensors(item) for key, item in value.items()}
        return [tensors(item) for item in value] if isinstance(value, list) else torch.tensor(value)

    metric = original.clone()
    metric.reset()
    predictions, targets = (_stacked(side) for side in zip(*records, strict=True))
    if isinstance(predictions, list) and not isinstance(predictions[0], dict):
        for prediction, target in records:
            metric.update(tensors(prediction)[None], tensors(target)[None])
    else:
        is_column = getattr(predictions, "shape", ())[1:] == (1,) and np.ndim(targets) == 1
        metric.update(tensors(predictions[:, 0] if is_column else predictions), tensors(targets))
    result = metric.compute()
    return float(result["map"] if isinstance(result, dict) and "map" in result else result)
