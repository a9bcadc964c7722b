"""The manifest of a model that is about to be exported, and the real samples to check it on."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.folder import Manifest
from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.data.label_files import read_labels
from ovdeploy.data.options import DataOptions
from ovdeploy.data.sources import open_data
from ovdeploy.errors import InputError, first_few
from ovdeploy.exporting.image_input import settle_preprocessing
from ovdeploy.exporting.options import ConversionOptions
from ovdeploy.modalities.base import MODALITIES, Encoder
from ovdeploy.signature import Signature
from ovdeploy.tasks.base import choose_task
from ovdeploy.tasks.samples import Sample

_CHECK_SAMPLES = 4


def draft_manifest(signature: Signature, metadata: ModelMetadata, options: ConversionOptions) -> Manifest:
    known = metadata.preprocessing
    for modality in MODALITIES.values():
        if known is None and (known := modality.for_inputs(signature.inputs)):
            journal.assume(f"the model's inputs are of the kind '{known.kind}'")
    manifest = Manifest(
        signature,
        task=choose_task(signature, options.get("task"), metadata.task),
        task_known=bool(options.get("task") or metadata.task),
        preprocessing=settle_preprocessing(signature.inputs, known, options, guessed=metadata.guessed),
    )
    count, given = manifest.class_count, options.get("labels")
    if given is not None:
        labels = read_labels(Path(given)) if isinstance(given, str | os.PathLike) else tuple(map(str, given))
        if count not in (None, len(labels)):
            raise InputError(f"There are {len(labels)} labels, and the model has {count} classes.")
        return dataclasses.replace(manifest, labels=labels)
    if metadata.labels and count in (None, len(metadata.labels)):
        if metadata.guessed:
            journal.assume(f"the classes are {first_few(metadata.labels, 3)} (set others with --labels)")
        return dataclasses.replace(manifest, labels=metadata.labels, label_ids=metadata.label_ids)
    return manifest


def check_samples(data: Any, encoder: Encoder, options: DataOptions) -> tuple[Sequence[Sample], Manifest]:
    """A few real samples, and the manifest with the data's class names if it had none."""
    manifest = encoder.manifest
    if data is None:
        return (), manifest
    dataset = None
    if isinstance(data, str | os.PathLike) and not manifest.labels:
        # Labels that do not match are for the verbs that score to report; an export does not need them.
        with contextlib.suppress(InputError):
            dataset = open_data(data, encoder, options)
    if dataset is None:
        dataset = open_data(data, encoder, options, labelled=False)
    with contextlib.ExitStack() as scope:
        samples = list(dataset.stored(scope, _CHECK_SAMPLES))
    return samples, dataclasses.replace(manifest, labels=manifest.labels or dataset.class_names)
