"""Chooses how a detector's outputs become boxes, from the user's options, the model's metadata and its outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ovdeploy import journal
from ovdeploy.bundle.manifest import GUESSABLE
from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.errors import InputError, choose
from ovdeploy.signature import Signature, Tensors, format_shape
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.choosing import choose_task, task_named
from ovdeploy.tasks.coco_classes import COCO_CLASSES
from ovdeploy.tasks.decoders import DECODED, FAMILIES, LISTS, NAMED, TRACED, TRACED_OUTPUTS, Decoder
from ovdeploy.tasks.detection import Detection
from ovdeploy.tasks.heads import (
    NAME_A_DECODER,
    evident_decoder,
    fit_decoder,
    guess_family,
    input_size,
    list_family,
    misreading,
    query_family,
)
from ovdeploy.tasks.outputs import first_output

if TYPE_CHECKING:
    from ovdeploy.exporting.own_decoder import OwnDecoder

_THRESHOLDS = ("score_threshold", "nms_threshold")


def own_decoder(options: Mapping[str, Any]) -> OwnDecoder | None:
    """Return the user's own box decoder as a torch module, or None if the `decoder` option is not such a function."""
    wanted = options.get("decoder")
    if not (callable(wanted) or ":" in str(wanted) or str(wanted).endswith(".py")):
        return None
    from ovdeploy.exporting.own_decoder import OwnDecoder

    return OwnDecoder(options["decoder"])


def with_family(metadata: ModelMetadata, options: Mapping[str, Any]) -> ModelMetadata:
    """Return the metadata with the usual preprocessing of the detector family that the `decoder` option names.

    The metadata is returned unchanged if it has a preprocessing already, or if the option names no known family.
    """
    family = FAMILIES.get(_spelled(options.get("decoder")))
    if family is None or metadata.preprocessing:
        return metadata
    return dataclasses.replace(metadata, preprocessing=family.preprocessing, guessed=False, guessed_options=GUESSABLE)


def settle_decoder(
    signature: Signature, outputs: Tensors, metadata: ModelMetadata, options: Mapping[str, Any]
) -> ModelMetadata:
    """Return a detector's metadata with its task, box decoder, preprocessing and classes filled in.

    `outputs` are the model's outputs for an example. For any other model, return the metadata without a decoder. Raise
    InputError if an option such as --decoder or --nms-threshold does not suit the model.
    """
    named = options.get("task") or (None if options.get("decoder") else metadata.task)
    task = task_named(named) if named else Detection
    if options.get("decoder") and task is not Detection:
        raise InputError(f"--decoder is for detectors, and --task is {task.name}. Leave one of them out.")
    decoder = _decoder(signature, outputs, metadata, options) if task is Detection else None
    thresholds = {name: options[name] for name in _THRESHOLDS if options.get(name) is not None}
    if decoder is None:
        if thresholds:
            flag = "--" + next(iter(thresholds)).replace("_", "-")
            if task is not Detection:
                raise InputError(f"{flag} is for detectors, and the task is {named}.")
            raise InputError(f"{flag} is for detectors. Name the --decoder.")
        if not named and input_size(signature) and (likely := list_family(outputs)):
            return as_plain_numbers(metadata, f"--decoder {likely}")
        return dataclasses.replace(metadata, decoder=None)
    if "nms_threshold" in thresholds and not decoder.needs_nms:
        raise InputError(f"--nms-threshold does not apply: this model chooses its objects itself ({decoder.name}).")
    if decoder.name == DECODED:
        _require_a_box_for_each_score(outputs)
    elif decoder.name in LISTS and not metadata.preprocessing:
        _require_preprocessing(decoder.name, options)
    is_new = decoder != metadata.decoder and not (decoder.name == DECODED and metadata.task)
    size = input_size(signature)
    reason = misreading(decoder, outputs, size) if is_new and size else None
    if reason:
        raise InputError(f"{reason}. Name another --decoder, or your own as file.py:function that gives pixel corners.")
    metadata = dataclasses.replace(
        with_family(metadata, {"decoder": decoder.name}),
        task=Detection.name,
        decoder=dataclasses.replace(decoder, **thresholds),
    )
    if decoder.classes == len(COCO_CLASSES) and not metadata.labels and options.get("labels") is None:
        journal.assume("the 80 classes are COCO's: person, bicycle, car and so on (set others with --labels)")
        guesses = GUESSABLE if metadata.guessed else metadata.guessed_options
        return dataclasses.replace(metadata, labels=COCO_CLASSES, guessed=False, guessed_options=guesses)
    return metadata


def as_plain_numbers(metadata: ModelMetadata, flag: str = NAME_A_DECODER) -> ModelMetadata:
    """Return the metadata of a detector that has no decoder, so that no other task is guessed, and name the flag."""
    journal.assume(
        f"the outputs are plain numbers, although they look like a detector's. For boxes, export with {flag} (or set "
        "--task)"
    )
    return dataclasses.replace(metadata, task=Task.name, decoder=None)


def lists_all_images(metadata: ModelMetadata, outputs: Tensors) -> bool:
    """Return whether the model is a detector that gives one list of objects for a whole batch."""
    is_list = isinstance(metadata.decoder, Decoder) and metadata.decoder.name in LISTS
    return is_list and first_output(outputs).ndim == 2


def for_one_image(signature: Signature) -> Signature:
    """Return the signature with a fixed batch and outputs without a batch axis, so that no images share a list."""
    inputs = tuple(
        dataclasses.replace(spec, shape=((spec.example_shape or spec.shape)[0], *spec.shape[1:]))
        for spec in signature.inputs
    )
    outputs = tuple(dataclasses.replace(spec, batch_axis=None) for spec in signature.outputs)
    return dataclasses.replace(signature, inputs=inputs, outputs=outputs)


def _require_a_box_for_each_score(outputs: Tensors) -> None:
    """Raise InputError unless outputs named boxes, scores and labels have four corners and a class for each score."""
    boxes, scores, labels = (outputs[name] for name in ("boxes", "scores", "labels"))
    if not boxes.size == 4 * scores.size == 4 * labels.size or boxes.shape[-1:] != (4,):
        raise InputError(
            f"The outputs boxes {format_shape(boxes.shape)}, scores {format_shape(scores.shape)} and labels "
            f"{format_shape(labels.shape)} are not four corners, a score and a class for each object. Name your own "
            "--decoder as file.py:function, or keep them as numbers with --task other."
        )


def _require_preprocessing(family: str, options: Mapping[str, Any]) -> None:
    """Raise InputError if the family has no usual preprocessing, and the user gave none."""
    if FAMILIES[family].preprocessing is None and options.get("mean") is None and options.get("std") is None:
        raise InputError(
            f"Models that are decoded as {family} differ in their preprocessing. Give --mean and --std from this one's "
            "config, on a scale of 0–1, and --channel-order BGR or --letterbox if it has those."
        )


def _query_decoder(outputs: Tensors, size: tuple[int, int] | None) -> Decoder:
    """Return the decoder that the values of logits beside pred_boxes show, or raise InputError if they show none."""
    family = query_family(outputs)
    if family is None:
        raise InputError(
            "The outputs logits and pred_boxes do not show how they become scores. Name --decoder detr for a softmax "
            'with a last class for "no object", or --decoder rt-detr for a sigmoid for each class.'
        )
    return fit_decoder(family, outputs, size) if size else Decoder(family)


def _decoder(
    signature: Signature, outputs: Tensors, metadata: ModelMetadata, options: Mapping[str, Any]
) -> Decoder | None:
    """Return the box decoder that the user named, the metadata holds or the outputs suggest; None if there is none."""
    wanted = options.get("decoder")
    known = metadata.decoder
    size = input_size(signature)
    if not wanted and isinstance(known, Decoder):
        if known.name == TRACED and TRACED_OUTPUTS[1] not in outputs:
            raise InputError(
                "The model had a decoder of your own, and a checkpoint holds no code. Name it with --decoder."
            )
        return known
    if TRACED_OUTPUTS[1] in outputs and _spelled(wanted) not in NAMED:
        scores = outputs[TRACED_OUTPUTS[1]]
        if scores.min(initial=0) < 0 or scores.max(initial=0) > 1 + 1e-5:
            raise InputError(
                f"The decoder's scores run from {scores.min():.3g} to {scores.max():.3g}, and must be from 0 to 1. "
                "Apply the sigmoid or the softmax in it."
            )
        return known if isinstance(known, Decoder) and known.name == TRACED else Decoder(TRACED, scores.shape[-1])
    if wanted or known:
        name = choose("decoder", _spelled(wanted or known), NAMED)
        if size is None:
            inputs = ", ".join(map(str, signature.inputs))
            raise InputError(f"--decoder is for a model with one image input; this one takes {inputs}.")
        if name == "yolo-nas" and signature.inputs[0].dtype == "uint8":
            raise InputError(
                "The model takes uint8 tensors, which ovdeploy does not make from images. Export it from "
                "super-gradients with preprocessing=False, or leave out --decoder and call it with tensors."
            )
        if not wanted:
            journal.note(f"Decoding boxes as {name}, as the model's metadata says")
        class_count = len(metadata.labels) if known and metadata.labels else None
        fitted = fit_decoder(name, outputs, size, class_count)
        has_queries = name in ("detr", "rt-detr") and len(outputs) > 1
        if has_queries and not metadata.task and (shown := query_family(outputs)) not in (None, name):
            raise InputError(
                f"The logits look like those of {shown}, and are decoded as {name}: detr takes a softmax with a last "
                'class for "no object", and rt-detr a sigmoid for each class. Name another --decoder.'
            )
        return fitted
    decoder = evident_decoder(signature.outputs)
    if decoder:
        if decoder.name == "detr" and not metadata.task:
            decoder = _query_decoder(outputs, size)
        if decoder.name in NAMED and not metadata.task:
            journal.assume(f"the model is a detector of the {decoder.name} family (override with --decoder or --task)")
        elif not (metadata.task or options.get("task")):
            # It prints the guess.
            choose_task(signature, None)
        return decoder
    family = guess_family(outputs, size) if size else None
    if size and family:
        journal.assume(f"the model is a detector of the {family} family, from its outputs (override with --decoder)")
        return fit_decoder(family, outputs, size)
    return None


def _spelled(name: Any) -> str:
    return str(name).strip().lower().replace("_", "-")
