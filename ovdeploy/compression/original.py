"""Measures a run against the original model, where the run starts from one that was pruned or trained before."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, cast

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle, is_bundle
from ovdeploy.compression.request import Request
from ovdeploy.config.defaults import as_bundle, display_name, is_compressed
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.options import DataOptions
from ovdeploy.data.sources import is_data_path, open_data
from ovdeploy.data.splits import Split
from ovdeploy.errors import InputError
from ovdeploy.evaluation.budget import Budget
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.exporting.source_files import path_of

_EXPORT_ALIKE = "Export the original model with the same options as this one, and name that bundle with --original."


def open_original(request: Request, source: Bundle, scope: contextlib.ExitStack) -> Bundle:
    """Open the model that --original names. A checkpoint is exported with the run's own options."""
    path = path_of(request.original)
    if request.original is request.model or (path and path == path_of(request.model)):
        return source
    options = cast(ModelOptions, {}) if path and is_bundle(path) else request.options
    original = scope.enter_context(as_bundle(request.original, options))
    if is_compressed(original):
        raise InputError(f"--original takes a float model, and {display_name(request.original)} is quantized.")
    return original


def evaluator_against(
    original: Bundle,
    source: Bundle,
    split: Split,
    data: Any,
    *,
    budget: Budget,
    device: str,
    metric: Any,
    lower_is_better: bool,
    options: DataOptions,
    keeps_index: bool = False,
) -> Evaluator:
    """Return an `Evaluator` for models made from `source`, which measures their drops from the model `original`.

    `split` holds the samples, which were read from `data` with `options`. They are read again if the original takes
    other inputs. Raise InputError if the two models' outputs cannot be scored alike.
    """

    def evaluator_of(model: Bundle, samples: Split) -> Evaluator:
        return Evaluator(
            model, samples, budget, device, metric, lower_is_better=lower_is_better, keeps_index=keeps_index
        )

    if original.fingerprint == source.fingerprint:
        return evaluator_of(source, split)
    _require_same_outputs(original, source)
    original = original.with_outputs_like(source)
    journal.note("The budget counts from the original model, so it includes what earlier steps lost")
    own_split = split
    if not _take_same_inputs(original, source):
        own_split = dataclasses.replace(split, data=_read_again(original, split, data, options))
    return evaluator_of(original, own_split).for_model(source, split.data, split.calibration)


def _require_same_outputs(original: Bundle, source: Bundle) -> None:
    """Refuse an original model whose outputs cannot be scored as the source's are."""

    def form(bundle: Bundle) -> object:
        return bundle.manifest.probabilities, [len(spec.shape) for spec in bundle.signature.outputs]

    if form(original) != form(source) or original.manifest.class_count != source.manifest.class_count:
        raise InputError(
            f"The budget counts from the original model, whose outputs are not like this one's. {_EXPORT_ALIKE}"
        )


def _take_same_inputs(original: Bundle, source: Bundle) -> bool:
    """Return whether two models take the same tensors for a sample, so that the data need be read only once."""

    def tensors(bundle: Bundle) -> object:
        return [(spec.name, spec.shape[1:], spec.dtype) for spec in bundle.signature.inputs]

    if tensors(original) != tensors(source):
        return False
    steps = original.manifest.preprocessing, source.manifest.preprocessing
    # Ready tensors and rows of numbers reach a model as they are.
    if any(one is None or not one.changes_items for one in steps):
        return True
    return steps[0] == steps[1] and original.modality_files() == source.modality_files()


def _read_again(original: Bundle, split: Split, data: Any, options: DataOptions) -> Indexed:
    """Read `data` again with the original model's preprocessing, and return the samples; or raise InputError."""
    if is_data_path(data):
        with journal.muted():
            again = open_data(data, Encoder.of(original), options)
        if isinstance(again, Indexed) and len(again) == len(split.data):
            return again
    raise InputError(
        "The budget counts from the original model, which takes other inputs than this one, and this data cannot be "
        f"read again for it. Give --data as files, or: {_EXPORT_ALIKE}"
    )
