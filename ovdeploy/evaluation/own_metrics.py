"""The user's own metric: a function of all predictions and targets, or a torchmetrics object.

Either may pool over samples, so each sample's outputs are kept as its record.
"""

from __future__ import annotations

import contextlib
import inspect
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.errors import InputError, gist
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.metrics import Metric, Unstacked

_SOUNDS_LIKE_A_COST = re.compile(
    r"(\b|_)(errors?|loss|r?mse|mae|mape|distance|deviance|perplexity)(\b|_)", re.IGNORECASE
)
_TRUTH_FIRST = ("y_true", "targets", "target", "labels", "references")


def own_metric(measure: Any, task: Task, *, lower_is_better: bool) -> Metric:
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
            "higher is better for {} (--lower-is-better says otherwise)"
            if higher
            else "lower is better for {}, by its name"
        )
        journal.assume(way.format(name))
    return Metric(name, task.for_own_metric, value, higher, is_share=False)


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
