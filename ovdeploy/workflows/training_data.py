"""Divides the data that the user named into samples to learn from and data to judge on."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.calibration.data_checks import require_finite
from ovdeploy.data.dataset import Indexed, shuffled
from ovdeploy.data.folders import FOR_JUDGING, FOR_TRAINING, descend
from ovdeploy.data.options import DataOptions
from ovdeploy.data.sources import open_data
from ovdeploy.data.splits import fingerprint
from ovdeploy.errors import InputError
from ovdeploy.modalities.base import Encoder
from ovdeploy.training.plan import Plan
from ovdeploy.workflows.assignment import Assignment
from ovdeploy.workflows.defaults import find_data, is_data_path
from ovdeploy.workflows.options import Material

_SET_ASIDE_SHARE, _MOST_SET_ASIDE = 0.2, 5000
_TWIN_PROBES = 16


def divided(assignment: Assignment, material: Material, plan: Plan, options: DataOptions) -> tuple[Any, Indexed]:
    """The data to judge on, and the samples to learn from. One folder with both splits can give both."""
    source, data, train_data = assignment.source, material.data, material.train_data
    data = find_data(source) if data is None else data
    if train_data is None and not is_data_path(data):
        raise _no_training_data()
    encoder = Encoder.of(source)
    given = data if train_data is None else train_data
    opened = open_data(given, encoder, options, splits=FOR_TRAINING)
    if not isinstance(opened, Indexed):
        # A generator may never end.
        is_bounded = is_data_path(given) or hasattr(given, "__len__") or not plan.epoch_size
        opened = opened.stored(assignment, None if is_bounded else max(plan.epochs, 1) * (plan.epoch_size or 0))
    elif is_data_path(given):
        # The user's own dataset is not kept, as it may augment.
        opened = opened.stored(assignment)
    lessons = opened.mapped(require_finite)
    judged = train_data if data is None else data
    if data is not None and not is_data_path(data):
        return data, lessons
    if is_data_path(judged) and not _are_same(judged, lessons, encoder, options, assignment):
        return judged, lessons
    if train_data is None:
        raise _no_training_data()
    order = shuffled(len(lessons))
    count = min(round(len(order) * _SET_ASIDE_SHARE), _MOST_SET_ASIDE)
    journal.warn(
        f"There is no other data to judge on, so {count} training samples are set aside for that. If the float model "
        "was trained on them, its baseline is flattered; --data names better ones."
    )
    return lessons.subset(order[:count]), lessons.subset(order[count:])


def has_training_split(data: Any, source: Bundle) -> bool:
    if not (is_data_path(data) and Path(data).is_dir()):
        return False
    with journal.muted():
        return len({descend(Path(data), source.manifest, splits) for splits in (FOR_TRAINING, FOR_JUDGING)}) == 2


def _are_same(data: Any, lessons: Indexed, encoder: Encoder, options: DataOptions, scope: Assignment) -> bool:
    with journal.muted():
        judged = open_data(data, encoder, options).stored(scope)
    probes = shuffled(len(lessons))[:_TWIN_PROBES]
    return len(judged) == len(lessons) and all(fingerprint(judged[i]) == fingerprint(lessons[i]) for i in probes)


def _no_training_data() -> InputError:
    return InputError(
        "Training needs samples other than those that judge it. Pass --train-data, which needs no labels, or give "
        "--data a folder with train and val in it."
    )
