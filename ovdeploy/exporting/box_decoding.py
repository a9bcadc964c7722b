"""Settles a detector's decoder from the user's options, the model's metadata and its outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ovdeploy import journal
from ovdeploy.bundle.manifest import GUESSABLE
from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.errors import InputError, choose
from ovdeploy.signature import Signature, Tensors
from ovdeploy.tasks.base import choose_task, task_named
from ovdeploy.tasks.coco_classes import COCO_CLASSES
from ovdeploy.tasks.decoders import DECODED, FAMILIES, NAMED, TRACED, TRACED_OUTPUTS, Decoder
from ovdeploy.tasks.detection import Detection
from ovdeploy.tasks.heads import evident_decoder, fit_decoder, guess_family, input_size, misreading

if TYPE_CHECKING:
    from ovdeploy.exporting.own_decoder import OwnDecoder

_THRESHOLDS = ("score_threshold", "nms_threshold")


def own_decoder(options: Mapping[str, Any]) -> OwnDecoder | None:
    """The user's function, where the option `decoder` is one or names one."""
    wanted = options.get("decoder")
    if not (callable(wanted) or ":" in str(wanted) or str(wanted).endswith(".py")):
        return None
    from ovdeploy.exporting.own_decoder import OwnDecoder

    return OwnDecoder(options["decoder"])


def with_family(metadata: ModelMetadata, options: Mapping[str, Any]) -> ModelMetadata:
    """With the preprocessing of the family that `decoder` names, unless the model has its own."""
    family = FAMILIES.get(_spelled(options.get("decoder")))
    if family is None or metadata.preprocessing:
        return metadata
    return dataclasses.replace(metadata, preprocessing=family.preprocessing, guessed=False, guessed_options=GUESSABLE)


def settle_decoder(
    signature: Signature, outputs: Tensors, metadata: ModelMetadata, options: Mapping[str, Any]
) -> ModelMetadata:
    """`metadata` with the task, the decoder, and the family's preprocessing and classes; unchanged for other models."""
    named = options.get("task") or (None if options.get("decoder") else metadata.task)
    task = task_named(named) if named else Detection
    if options.get("decoder") and task is not Detection:
        raise InputError(f"--decoder is for detectors, and --task is {task.name}. Leave one of them out.")
    decoder = _decoder(signature, outputs, metadata, options) if task is Detection else None
    thresholds = {name: options[name] for name in _THRESHOLDS if options.get(name) is not None}
    if decoder is None:
        if thresholds and task is not Detection:
            raise InputError(f"--{next(iter(thresholds)).replace('_', '-')} is for detectors, and the task is {named}.")
        if thresholds:
            raise InputError(f"--{next(iter(thresholds)).replace('_', '-')} is for detectors. Name the --decoder.")
        return dataclasses.replace(metadata, decoder=None)
    if "nms_threshold" in thresholds and not decoder.needs_nms:
        raise InputError(f"--nms-threshold does not apply: this model chooses its objects itself ({decoder.name}).")
    is_new = decoder.name != DECODED and decoder != metadata.decoder
    if is_new and (size := input_size(signature)) and (reason := misreading(decoder, outputs, size)):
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
    wanted, known, size = options.get("decoder"), metadata.decoder, input_size(signature)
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
        return fit_decoder(name, outputs, size, len(metadata.labels or ()) or None if known else None)
    if decoder := evident_decoder(signature.outputs):
        if decoder.name in NAMED and not metadata.task:
            journal.assume(f"the model is a detector of the {decoder.name} family (override with --decoder or --task)")
        elif not (metadata.task or options.get("task")):
            # It prints the guess.
            choose_task(signature, None)
        return decoder
    if size and (family := guess_family(outputs, size)):
        journal.assume(f"the model is a detector of the {family} family, from its outputs (override with --decoder)")
        return fit_decoder(family, outputs, size)
    return None


def _spelled(name: Any) -> str:
    return str(name).strip().lower().replace("_", "-")
