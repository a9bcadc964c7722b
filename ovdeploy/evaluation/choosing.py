"""Which metric to judge by: the one named, the user's own, or the usual one for the model and its labels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import Objects, Sample
from ovdeploy.errors import InputError, choose, first_few
from ovdeploy.evaluation.metric import Metric
from ovdeploy.evaluation.metrics import BUILT_IN
from ovdeploy.evaluation.own_metrics import own_metric
from ovdeploy.evaluation.readings import chooses_a_class, exit_names, has_one_score, is_one_hot
from ovdeploy.imports import import_named

# Enough to tell labels of 0 and 1 from numbers to regress.
SAMPLES_TO_SEE = 16


def resolve_metric(wanted: Any, manifest: Manifest, some: Sequence[Sample], *, lower_is_better: bool = False) -> Metric:
    if isinstance(wanted, str) and ":" in wanted:
        wanted = import_named(wanted)
    if wanted is None or isinstance(wanted, str):
        name = _usual(manifest, some) if wanted is None else wanted.replace("-", "").replace("_", "")
        metric = BUILT_IN[choose("metric", "top1" if name.lower() == "accuracy" else name, BUILT_IN)](manifest)
        if lower_is_better and metric.higher_is_better:
            raise InputError(f"--lower-is-better is for your own metric; for {metric.name}, higher is better.")
        _tell_what_is_not_judged(metric, manifest)
    else:
        metric = own_metric(wanted, manifest, lower_is_better=lower_is_better)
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


def _tell_what_is_not_judged(metric: Metric, manifest: Manifest) -> None:
    names, exits = [spec.name for spec in manifest.signature.outputs], exit_names(manifest)
    if len(names) == 1 or manifest.task == "detection":
        return
    if metric.imitate:
        others = [name for name in names[1:] if name not in exits]
        if others and chooses_a_class(manifest):
            journal.assume(f"agreement is on the classes, so nothing judges {first_few(others)}")
    elif len(exits) > 1 and metric.is_share:
        journal.warn(
            f"Of {len(exits)} outputs with class scores, only the first, '{exits[0]}', is judged, as predict answers "
            f"with it. If they are exits, that is the earliest: to judge '{exits[-1]}', make forward return it first. "
            "'evaluate --exit-thresholds' scores each exit, and 'quantize --metric agreement' holds all to the budget."
        )
    else:
        journal.assume(f"the labels are for the first output, '{names[0]}'; the others are not judged")


def _usual(manifest: Manifest, some: Sequence[Sample]) -> str:
    first = some[0].target
    if first is None:
        return "agreement"
    if isinstance(first, Objects):
        return "map"
    targets = [np.asarray(sample.target) for sample in some if sample.target is not None]
    is_binary = all(target.dtype.kind in "iubf" and np.isin(target, (0, 1)).all() for target in targets)
    if manifest.task == "segmentation" and (targets[0].dtype.kind in "iub" or is_binary):
        return "miou"
    if manifest.task == "classification":
        if has_one_score(manifest) and is_binary:
            journal.assume("the one output scores class 1 against class 0, since the labels are 0 or 1")
            return "top1"
        if not has_one_score(manifest) and all(t.size == 1 or is_one_hot(t) for t in targets):
            return "top1"
    if is_binary:
        raise InputError(
            "The labels are several zeros and ones for each sample, and no built-in metric is right for that. "
            "Name your own with --metric file.py:function, or use --metric agreement."
        )
    journal.assume("the labels are values to regress, so the metric is the mean squared error (--metric chooses)")
    return "mse"
