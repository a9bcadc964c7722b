"""Which metric to judge by: the one named, the user's own, or the usual one for the model and its labels."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.errors import InputError, choose, first_few
from ovdeploy.evaluation.own_metrics import own_metric
from ovdeploy.imports import import_named
from ovdeploy.tasks.base import TASKS, Task
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.samples import Sample

# Enough to tell labels of 0 and 1 from numbers to regress.
SAMPLES_TO_SEE = 16


def resolve_metric(wanted: Any, manifest: Manifest, some: Sequence[Sample], *, lower_is_better: bool = False) -> Metric:
    task = Task.of(manifest)
    if isinstance(wanted, str) and ":" in wanted:
        wanted = import_named(wanted)
    if wanted is None or isinstance(wanted, str):
        if wanted is None:
            targets = [sample.target for sample in some if sample.target is not None]
            wanted = "agreement" if some[0].target is None else task.default_metric(targets)
        metric = _named(wanted, task)
        if lower_is_better and metric.higher_is_better:
            raise InputError(f"--lower-is-better is for your own metric; for {metric.name}, higher is better.")
        _tell_what_is_not_judged(metric, task)
    else:
        metric = own_metric(wanted, task, lower_is_better=lower_is_better)
    if some[0].target is None and not metric.imitate:
        raise InputError(f"The metric {metric.name} needs labels, and the data has none.")
    return metric


def accuracy_metric(wanted: Any, manifest: Manifest, some: Sequence[Sample]) -> Metric | None:
    """For a model that is scored by itself. None where the data has no labels, and no metric was asked for."""
    if wanted is None and some[0].target is None:
        return None
    metric = resolve_metric(wanted, manifest, some)
    if metric.imitate:
        raise InputError("Agreement is between two models: see 'ovdeploy quantize' and 'ovdeploy compare'.")
    return metric


def _tell_what_is_not_judged(metric: Metric, task: Task) -> None:
    names, exits = [spec.name for spec in task.outputs], task.exits
    if len(names) == 1 or task.lists_objects:
        return
    if metric.imitate:
        others = [name for name in names[1:] if name not in exits]
        if others and task.chooses_classes:
            journal.assume(f"agreement is on the classes, so nothing judges {first_few(others)}")
    elif len(exits) > 1 and metric.is_share:
        journal.warn(
            f"Of {len(exits)} outputs with class scores, only the first, '{exits[0]}', is judged, as predict answers "
            f"with it. If they are exits, that is the earliest: to judge '{exits[-1]}', make forward return it first. "
            "'evaluate --exit-thresholds' scores each exit, and 'quantize --metric agreement' holds all to the budget."
        )
    else:
        journal.assume(f"the labels are for the first output, '{names[0]}'; the others are not judged")


def _named(name: str, task: Task) -> Metric:
    known = {"agreement": task.name} | {
        name: owner.name for owner in reversed(TASKS.values()) for name in owner.metrics
    }
    spellings = {re.sub("[-_]", "", name): name for name in known} | {"accuracy": "top1"}
    name = choose("metric", spellings.get(re.sub("[-_]", "", name.lower()), name), known)
    if name == "agreement":
        return task.agreement_metric()
    if name not in task.metrics:
        outputs = ", ".join(map(str, task.outputs))
        raise InputError(
            f"The metric {name} is for {known[name]}, and this model's task is '{task.name}', with the outputs "
            f"{outputs}. --task names another."
        )
    return task.metrics[name](task)
