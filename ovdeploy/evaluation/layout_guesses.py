"""Checks two guesses about the data by running the model: a table's target column, and the order of the classes."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle
from ovdeploy.data.cell_numbers import number_in
from ovdeploy.data.dataset import shuffled
from ovdeploy.data.formats.number_tables import NumberTable
from ovdeploy.data.options import DataOptions
from ovdeploy.data.sources import is_data_path, number_table, open_data
from ovdeploy.data.split_names import FOR_TRAINING
from ovdeploy.errors import InputError, first_few
from ovdeploy.evaluation.scoring import run_over
from ovdeploy.modalities.table import takes_rows
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.loading import Loader
from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.class_baseline import other_order
from ovdeploy.tasks.classification import Classification
from ovdeploy.tasks.outputs import first_output
from ovdeploy.tasks.samples import Sample

_SAMPLES = 200
# On a scale where guessing scores 0 and perfect answers score 1.
_LEAST_FIT = 0.05
_PLAIN_GAIN = 0.3


def check_guessed_target(bundle: Bundle, data: Any, options: DataOptions) -> None:
    """Raise InputError if a table's last columns were guessed to be the target, and the model does not predict them."""
    if not takes_rows(bundle.manifest):
        return
    # A bundle that had its features' names already may not fit this reading, and does not rest on it.
    try:
        with journal.muted():
            table = number_table(data, dataclasses.replace(bundle.manifest, preprocessing=None), options)
    except InputError:
        return
    if table is None or not table.guessed_targets or bundle.manifest.preprocessing not in (None, table.modality):
        return
    columns = [*table.features, *table.guessed_targets]
    rows = [table.rows[place][1] for place in shuffled(len(table.rows))[:_SAMPLES]]
    values = np.array([[number_in(cells[n]) for n in columns] for cells in rows], np.float64)
    values = values[np.isfinite(values).all(1)]
    # A column of words, or an empty one, cannot have been a feature.
    if len(values):
        _check_fit(bundle, table, values)


def _check_fit(bundle: Bundle, table: NumberTable, values: Array) -> None:
    """Raise InputError if the model does not predict the table's last columns, or predicts its first ones far better.

    `values` holds some of the table's rows, with the features followed by the guessed targets.
    """
    count = len(table.guessed_targets)
    spec = bundle.signature.inputs[0]
    inputs = np.concatenate([values[:, :-count], values[:, count:]]).astype(spec.dtype)
    samples = [Sample({spec.name: row[None]}) for row in inputs]
    outputs = np.array([first_output(one).ravel() for one in _outputs(bundle, samples)], np.float64)
    as_last = _fit(outputs[: len(values)], values[:, -count:])
    as_first = _fit(outputs[len(values) :], values[:, :count])
    if as_first > max(as_last, 0) + _PLAIN_GAIN:
        names = ",".join(table.header[n] for n in table.features[:count])
        raise InputError(f"The model's target in {table.path} seems to be '{names}'. Name it with --label-column.")
    if as_last < _LEAST_FIT:
        names = first_few(repr(table.header[n]) for n in table.guessed_targets)
        raise InputError(
            f"{table.path} has more columns than the model has features, and the last ({names}) may not be the "
            "target: the model does not predict it. Name the target with --label-column, or the features, in the "
            "model's order, with --input-column A,B,C."
        )


def _fit(outputs: Array, targets: Array) -> float:
    """Return how well the outputs predict the targets: by R² as values, or by Cohen's kappa as classes."""
    fits = [0.0]
    if outputs.shape == targets.shape:
        with np.errstate(all="ignore"):
            unexplained = np.square(outputs - targets).mean(0) / targets.var(0)
        fits.append(float(1 - np.median(unexplained)))
        if np.isin(targets, (0, 1)).all():
            # Logits and probabilities alike are higher than usual where the label is 1.
            fits.append(_kappa((outputs > outputs.mean(0)).ravel(), targets.ravel()))
    elif targets.shape[1] == 1:
        classes, ranks = np.unique(targets[:, 0], return_inverse=True)
        fits.append(_kappa(outputs.argmax(1), ranks if len(classes) == outputs.shape[1] else targets[:, 0]))
    return float(np.nanmax(fits))


def _kappa(said: Array, wanted: Array) -> float:
    chance = sum(np.mean(said == one) * np.mean(wanted == one) for one in np.unique(said))
    return float((np.mean(said == wanted) - chance) / (1 - chance)) if chance < 1 else 0.0


def check_learned_classes(bundle: Bundle, data: Any, options: DataOptions) -> None:
    """Raise InputError if the bundle has the data's class names in sorted order, but its outputs show another."""
    manifest = bundle.manifest
    task = Task.of(bundle.manifest)
    if not (isinstance(task, Classification) and is_data_path(data) and manifest.labels):
        return
    if list(manifest.labels) != sorted(manifest.labels):
        return
    unnamed = Encoder(dataclasses.replace(manifest, labels=None, label_ids=None), bundle.modality_files())
    with journal.muted(), contextlib.ExitStack() as scope:
        try:
            dataset = open_data(data, unnamed, options, splits=FOR_TRAINING)
            samples = list(dataset.stored(scope, _SAMPLES)) if dataset.class_names == manifest.labels else []
        except InputError:
            # The verbs that score report such data. The names did not come from it.
            return
    if not samples:
        return
    truth = np.array([sample.target for sample in samples])
    predicted = np.array([task.class_scores(outputs).argmax() for outputs in _outputs(bundle, samples)])
    if truth.ndim == 1 and (other := other_order(task.manifest, truth, predicted, len(manifest.labels))):
        raise InputError(f"The model's classes are not those of {Path(data)} in sorted order. {other}")


def _outputs(bundle: Bundle, samples: Iterable[Sample]) -> list[Tensors]:
    loader = Loader(bundle, batch=None, use_tuning=False, checks_ranges=False)
    engine = loader.model_engine(Settings("CPU", "latency", bundle.manifest.inference_precision))
    by_position = {position: outputs for position, _, outputs in run_over(engine, samples)}
    return [by_position[position] for position in sorted(by_position)]
