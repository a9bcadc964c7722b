"""Chooses how a detector's outputs become boxes, from the user's options, the model's metadata and its outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ovdeploy import journal
from ovdeploy.bundle.manifest import GUESSABLE
from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.errors import InputError, choose
from ovdeploy.signature import Signature, Tensors
from ovdeploy.tasks.choosing import choose_task, task_named
from ovdeploy.tasks.coco_classes import COCO_CLASSES
from ovdeploy.tasks.decoders import DECODED, FAMILIES, NAMED, TRACED, TRACED_OUTPUTS, Decoder
from ovdeploy.tasks.detection import Detection
from ovdeploy.tasks.heads import evident_decoder, fit_decoder, guess_family, input_size, misreading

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
        return dataclasses.replace(metadata, decoder=None)
    if "nms_threshold" in thresholds and not decoder.needs_nms:
        raise InputError(f"--nms-threshold does not apply: this model chooses its objects itself ({decoder.name}).")
    is_new = decoder.name != DECODED and decoder != metadata.decoder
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
        if not wanted:
            journal.note(f"Decoding boxes as {name}, as the model's metadata says")
        class_count = len(metadata.labels) if known and metadata.labels else None
        return fit_decoder(name, outputs, size, class_count)
    decoder = evident_decoder(signature.outputs)
    if decoder:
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
