"""Which metric to judge by: the one named, the user's own, or the usual one for the model and its labels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import Objects, Sample
from ovdeploy.errors import InputError, choose
from ovdeploy.evaluation.metric import Metric
from ovdeploy.evaluation.metrics import BUILT_IN, is_one_hot
from ovdeploy.evaluation.own_metrics import own_metric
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
        outputs = manifest.signature.outputs
        if len(outputs) > 1 and not metric.imitate and manifest.task != "detection":
            journal.assume(f"the labels are for the first output, '{outputs[0].name}'; the others are not judged")
    else:
        metric = own_metric(wanted, manifest, lower_is_better=lower_is_better)
    if some[0].target is None and not metric.imitate:
        raise InputError(f"The metric {metric.name} needs labels, and the data has none.")
    return metric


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
        if manifest.signature.outputs[0].shape[1] == 1 and is_binary:
            journal.assume("the one output scores class 1 against class 0, since the labels are 0 or 1")
            return "top1"
        if manifest.signature.outputs[0].shape[1] != 1 and all(t.size == 1 or is_one_hot(t) for t in targets):
            return "top1"
    if is_binary:
        raise InputError(
            "The labels are several zeros and ones for each sample, and no built-in metric is right for that. "
            "Name your own with --metric file.py:function, or use --metric agreement."
        )
    journal.assume("the labels are values to regress, so the metric is the mean squared error (--metric chooses)")
    return "mse"
