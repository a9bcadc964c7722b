"""The manifest of a model that is about to be exported, and the real samples to check it on."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.graph import guess_task
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.bundle.signature import Signature
from ovdeploy.checkpoints.conventions import Conventions
from ovdeploy.data.dataset import Sample
from ovdeploy.data.label_files import read_labels
from ovdeploy.data.options import DataOptions
from ovdeploy.data.sources import open_data
from ovdeploy.errors import InputError, first_few
from ovdeploy.exporting.image_input import settle_preprocessing
from ovdeploy.exporting.options import ConversionOptions
from ovdeploy.runtime.encoding import Encoder

_CHECK_SAMPLES = 4


def draft_manifest(signature: Signature, conventions: Conventions, options: ConversionOptions) -> Manifest:
    manifest = Manifest(
        signature,
        task=conventions.task or guess_task(signature),
        preprocessing=settle_preprocessing(
            signature.inputs, conventions.preprocessing, options, guessed=conventions.guessed
        ),
    )
    count, given = manifest.class_count, options.get("labels")
    if given is not None:
        labels = read_labels(Path(given)) if isinstance(given, str | os.PathLike) else tuple(map(str, given))
        if count not in (None, len(labels)):
            raise InputError(f"There are {len(labels)} labels, and the model has {count} classes.")
        return dataclasses.replace(manifest, labels=labels)
    if conventions.labels and count in (None, len(conventions.labels)):
        if conventions.guessed:
            journal.assume(f"the classes are {first_few(conventions.labels, 3)} (--labels names others)")
        return dataclasses.replace(manifest, labels=conventions.labels, label_ids=conventions.label_ids)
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
