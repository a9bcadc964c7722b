"""Drafts the manifest of a model that is about to be exported, and reads the real samples to check it on."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.data.label_files import read_labels
from ovdeploy.data.options import DataOptions
from ovdeploy.data.sources import open_data, table_modality
from ovdeploy.data.vocabularies import read_vocabulary, usual_spelling
from ovdeploy.errors import InputError, first_few
from ovdeploy.exporting.image_input import guessed_options, require_preprocessing, settle_preprocessing
from ovdeploy.exporting.options import ConversionOptions
from ovdeploy.exporting.probing import Run
from ovdeploy.exporting.text_lines import is_recogniser, recogniser_manifest
from ovdeploy.modalities.audio import AudioPreprocessing
from ovdeploy.modalities.base import MODALITIES, image_steps_of
from ovdeploy.signature import Signature
from ovdeploy.tasks.abilities import MakesImages
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.choosing import choose_task, task_for_labels
from ovdeploy.tasks.decoders import DECODED, Decoder
from ovdeploy.tasks.heads import evident_decoder
from ovdeploy.tasks.image_to_image import ImageToImage
from ovdeploy.tasks.label_reading import manifest_for_masks
from ovdeploy.tasks.samples import Entities, Sample, Transcript
from ovdeploy.tasks.tags import require_readable

_CHECK_SAMPLES = 4


def draft_manifest(
    signature: Signature, metadata: ModelMetadata, options: ConversionOptions, run: Run | None = None
) -> Manifest:
    """Return a manifest with the preprocessing, task and labels that the metadata and the user's options imply.

    `run` runs the model. If it is given, the model may be run on a test picture, to see whether its output is an image.
    Raise InputError if an option does not suit the model, such as the wrong number of labels.
    """
    if is_recogniser(signature, metadata, options):
        return recogniser_manifest(signature, metadata, options, run)
    known = metadata.preprocessing
    rate = options.get("sample_rate")
    if rate is not None:
        known = AudioPreprocessing.at(rate, signature.inputs, known)
    for modality in MODALITIES.values():
        if known is None and (known := modality.for_inputs(signature.inputs)):
            journal.assume(f"the model's inputs are of the kind '{known.kind}'")
    preprocessing = settle_preprocessing(signature.inputs, known, options, guessed=metadata.guessed)
    if image_steps_of(preprocessing):
        require_preprocessing(metadata, options)
    guessed = guessed_options(preprocessing, metadata, options)
    manifest = Manifest(signature, preprocessing=preprocessing, guessed=guessed, similarity=metadata.similarity)
    manifest = _with_task(manifest, metadata, options, run)
    if isinstance(metadata.decoder, Decoder) and not _is_implied(metadata.decoder, signature):
        manifest = dataclasses.replace(manifest, decoder=metadata.decoder)
    manifest = _with_labels(manifest, metadata, options)
    if manifest.labels and Task.of(manifest).label_type is Entities:
        require_readable(manifest.labels)
    return manifest


def _with_labels(manifest: Manifest, metadata: ModelMetadata, options: ConversionOptions) -> Manifest:
    """Return the manifest with the labels that the user gave, or else with the model's own."""
    count = manifest.class_count
    given = options.get("labels")
    if given is not None:
        is_vocabulary = Task.of(manifest).label_type is Transcript
        read = read_vocabulary if is_vocabulary else read_labels
        labels = read(Path(given)) if isinstance(given, str | os.PathLike) else tuple(map(str, given))
        if count not in (None, len(labels)):
            advice = " List each class, the blank and the space too." if is_vocabulary else ""
            raise InputError(f"There are {len(labels)} labels, and the model has {count} classes.{advice}")
        return dataclasses.replace(manifest, labels=usual_spelling(labels) if is_vocabulary else labels)
    if metadata.labels and count in (None, len(metadata.labels)):
        if metadata.guessed:
            journal.assume(f"the classes are {first_few(metadata.labels, 3)} (set others with --labels)")
        return dataclasses.replace(manifest, labels=metadata.labels, label_ids=metadata.label_ids)
    return manifest


def _is_implied(decoder: Decoder, signature: Signature) -> bool:
    """Return whether the outputs alone imply this box decoder, so that the manifest need not store it."""
    return decoder.name in (DECODED, "detr") and decoder == evident_decoder(signature.outputs)


def _with_task(manifest: Manifest, metadata: ModelMetadata, options: ConversionOptions, run: Run | None) -> Manifest:
    signature = manifest.signature
    output_range = options.get("output_range")
    wanted = None
    if not metadata.decoder:
        wanted = options.get("task") or (None if output_range is None else ImageToImage.name)
    is_known = bool(wanted or metadata.task)
    if is_known or len(signature.outputs[0].shape) < 3 or not ImageToImage.accepts(signature.outputs):
        manifest = dataclasses.replace(
            manifest, task=choose_task(signature, wanted, metadata.task), task_known=is_known
        )
        if not isinstance(Task.of(manifest), MakesImages):
            if output_range is not None:
                raise InputError(f"--output-range is for models that give images, and the task is '{manifest.task}'.")
            return manifest
    from ovdeploy.exporting.image_output import Response, with_image_output

    output_range = metadata.output_range if output_range is None else output_range
    has_classes = not is_known and bool(options.get("labels") or metadata.labels or options.get("softmax"))
    response = Response.of(run, manifest) if run and output_range is None and not has_classes else None
    if not is_known:
        if response is None or not response.is_image:
            return dataclasses.replace(manifest, task=choose_task(signature, None))
        journal.assume(f"the task is '{ImageToImage.name}', from the output for a test picture (override with --task)")
    return with_image_output(manifest, output_range, response)


def check_samples(data: Any, encoder: Encoder, options: DataOptions) -> tuple[Sequence[Sample], Manifest]:
    """Return a few samples of `data` to check an export on, and the manifest with what the data adds to it.

    The data may give class names, a table's columns, or proof of the task.
    """
    manifest = encoder.manifest
    table = table_modality(data, manifest, options)
    if table:
        manifest = dataclasses.replace(manifest, preprocessing=table)
        encoder = Encoder(manifest)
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
    if dataset.class_names and (for_masks := manifest_for_masks(manifest)):
        manifest = for_masks
    if dataset.class_names and _labels_confirm_the_task(manifest, samples):
        manifest = dataclasses.replace(manifest, task_known=True)
    return samples, dataclasses.replace(manifest, labels=manifest.labels or dataset.class_names)


def _labels_confirm_the_task(manifest: Manifest, samples: Sequence[Sample]) -> bool:
    """Return whether the kind of label that the samples have proves that the manifest's guessed task is right."""
    with journal.muted():
        shown = task_for_labels(manifest, [sample.target for sample in samples if sample.target is not None])
    return shown.name == manifest.task and shown.manifest.task_known
