"""Divides the data that the user named into training and evaluation samples."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle
from ovdeploy.config.defaults import find_data
from ovdeploy.data.dataset import Indexed, shuffled
from ovdeploy.data.options import DataOptions
from ovdeploy.data.related import find_groups, fingerprint
from ovdeploy.data.sources import is_data_path, open_data
from ovdeploy.data.split_names import FOR_TRAINING, MissingSplitError
from ovdeploy.data.splits import require_finite, take_groups
from ovdeploy.errors import InputError
from ovdeploy.settings.data import DataSources
from ovdeploy.training.config import TrainingConfig

# Where the same data is named for both uses, this share of it is set aside for evaluation...
_SET_ASIDE_SHARE = 0.2
# ...but no more samples than this.
_MOST_SET_ASIDE = 5000
# Two data sets of one length count as the same if so many of their samples are.
_SAMPLES_COMPARED = 16


def split_training_data(
    source: Bundle, sources: DataSources, config: TrainingConfig, options: DataOptions, scope: contextlib.ExitStack
) -> tuple[Any, Indexed]:
    """Return the data to evaluate on and the samples to train on, from the user's --data and --train-data.

    One folder with a training and a validation split gives both. If both flags name the same samples, a part of them is
    set aside for evaluation, with a warning. Raise InputError if either kind of data is missing.
    """
    data = sources.data
    train_data = sources.train_data
    data = find_data(source) if data is None else data
    if train_data is None and not is_data_path(data):
        raise _no_training_data()
    encoder = Encoder.of(source)
    given = data if train_data is None else train_data
    opened = open_data(given, encoder, options, splits=FOR_TRAINING)
    if not isinstance(opened, Indexed):
        # A generator may never end.
        is_bounded = is_data_path(given) or hasattr(given, "__len__") or not config.epoch_size
        opened = opened.stored(scope, None if is_bounded else max(config.epochs, 1) * (config.epoch_size or 0))
    elif is_data_path(given):
        # The user's own dataset is not kept, as it may augment.
        opened = opened.stored(scope)
    training_samples = opened.mapped(require_finite)
    eval_data = train_data if data is None else data
    if data is not None and data is not train_data and not is_data_path(data):
        return data, training_samples
    if is_data_path(eval_data) and not _are_same(eval_data, training_samples, encoder, options, scope):
        return eval_data, training_samples
    if train_data is None:
        raise _no_training_data()
    if sources.data is None:
        raise InputError(
            "There is only training data. A model loses less on the samples that it was trained on than on new ones, "
            "so they cannot show that a budget is met. Pass unseen samples with --data. If the float model never saw "
            "these, pass them as both --data and --train-data, and a part is set aside."
        )
    total = len(training_samples)
    related, by_group = find_groups(training_samples, total, source.manifest.modality)
    groups = related.groups if by_group else np.arange(total)
    count = min(round(total * _SET_ASIDE_SHARE), _MOST_SET_ASIDE)
    aside, rest = take_groups(np.array(shuffled(total)), groups, count, 1, len(np.unique(groups)) // 2)
    journal.warn(
        f"--data and --train-data are the same, so {len(aside)} training samples are set aside for evaluation. If the "
        "float model was trained on them, the drop may be larger on new samples."
    )
    return training_samples.subset(aside.tolist()), training_samples.subset(rest.tolist())


def has_training_split(data: Any, source: Bundle, options: DataOptions) -> bool:
    """Return whether `data` is a path that holds a training split apart from its evaluation samples."""
    if not is_data_path(data):
        return False
    encoder = Encoder.of(source)
    with journal.muted(), contextlib.ExitStack() as scope:
        training_samples = open_data(data, encoder, options, splits=FOR_TRAINING).stored(scope)
        return not _are_same(data, training_samples, encoder, options, scope)


def _are_same(
    data: Any, training_samples: Indexed, encoder: Encoder, options: DataOptions, scope: contextlib.ExitStack
) -> bool:
    """Return whether the evaluation samples of `data` are the same as `training_samples`, judging by a few.

    The answer is also true if `data` has no evaluation split.
    """
    try:
        with journal.muted():
            eval_data = open_data(data, encoder, options).stored(scope)
    except MissingSplitError:
        return True
    probes = shuffled(len(training_samples))[:_SAMPLES_COMPARED]
    return len(eval_data) == len(training_samples) and all(
        fingerprint(eval_data[i]) == fingerprint(training_samples[i]) for i in probes
    )


def _no_training_data() -> InputError:
    return InputError(
        "Training needs its own samples, apart from the evaluation data. Pass --train-data, which needs no labels, "
        "or give --data a folder with train and val in it."
    )
