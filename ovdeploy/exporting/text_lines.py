"""Works out how a text recogniser takes its images, and which character each of its classes writes."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.data.vocabularies import read_characters
from ovdeploy.errors import InputError
from ovdeploy.exporting.image_input import guessed_options, image_layout, settle_preprocessing, wanted_size
from ovdeploy.exporting.options import ConversionOptions
from ovdeploy.exporting.probing import Run, attempt
from ovdeploy.modalities.base import Modality, image_steps_of
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.modalities.line_image import LinePreprocessing
from ovdeploy.signature import Signature
from ovdeploy.tasks.choosing import choose_task, task_named
from ovdeploy.tasks.ctc import BLANK
from ovdeploy.tasks.outputs import first_output
from ovdeploy.tasks.text_recognition import TextRecognition

# The key under which PaddleOCR's ONNX files, as RapidOCR ships them, list their characters, one a line.
_CHARACTERS_KEY = "character"
# PaddleOCR pads every line to at least this.
_PADDLE_WIDTH = 320
_HALF = (0.5,)
_BLANK_NAMES = re.compile(r"(?i)blank|[<\[](pad|blank|blk|ctc[ _-]?blank|ctc|eps)[>\]]|")
_SPACE_NAMES = re.compile(r"(?i)[<\[](space|spc)[>\]]")
# The options that set a line's size. The others apply as they do to any image.
_SIZE_OPTIONS = ("resize", "crop", "letterbox")


def recogniser_metadata(file: Bundle) -> ModelMetadata | None:
    """Return a recogniser's task and characters, if its ONNX file lists them; otherwise None."""
    listed = file.properties().get(_CHARACTERS_KEY)
    if not listed or not image_layout(file.signature.inputs) or len(file.signature.outputs[0].shape) != 3:
        return None
    characters = tuple(re.split(r"\r?\n", listed.removesuffix("\n").removesuffix("\r")))
    return ModelMetadata(labels=characters, task=TextRecognition.name)


def is_named_recogniser(metadata: ModelMetadata | None, options: ConversionOptions) -> bool:
    """Tell whether the user, or else the model's own metadata, says that it reads lines of text."""
    named = options.get("task") or (metadata.task if metadata else None)
    return named is not None and task_named(named) is TextRecognition


def is_recogniser(signature: Signature, metadata: ModelMetadata, options: ConversionOptions) -> bool:
    """Tell whether the model reads lines of text, by the user's word, its own metadata, or else its shapes."""
    if options.get("task") or metadata.task:
        return is_named_recogniser(metadata, options)
    # A spectrogram has a fixed height and a free width too, but only one channel.
    takes_lines = image_layout(signature.inputs) == "NCHW" and signature.inputs[0].shape[-3] == 3
    takes_lines = takes_lines and signature.inputs[0].shape[-2] is not None and signature.inputs[0].shape[-1] is None
    if not takes_lines or not TextRecognition.accepts(signature.outputs):
        return False
    if options.get("labels") is None:
        journal.note(f"If this model reads lines of text, pass --task {TextRecognition.name} --labels CHARACTERS.txt")
        return False
    journal.assume(f"the task is '{TextRecognition.name}', from the model's shapes (override with --task)")
    return True


def recogniser_manifest(
    signature: Signature, metadata: ModelMetadata, options: ConversionOptions, run: Run | None
) -> Manifest:
    """Return the manifest of a model that reads lines of text. `run` runs the model."""
    task = choose_task(signature, TextRecognition.name)
    preprocessing = _preprocessing(signature, metadata, options)
    guessed = () if _is_paddles(metadata) else guessed_options(preprocessing, metadata, options)
    manifest = Manifest(signature, task=task, task_known=True, preprocessing=preprocessing, guessed=guessed)
    return dataclasses.replace(manifest, labels=_class_characters(manifest, metadata, options, run))


def _is_paddles(metadata: ModelMetadata) -> bool:
    """Tell whether the metadata is that of `recogniser_metadata`, so that PaddleOCR's preprocessing is no guess."""
    return metadata.task == TextRecognition.name and metadata.preprocessing is None


def _preprocessing(signature: Signature, metadata: ModelMetadata, options: ConversionOptions) -> Modality | None:
    """Return a recogniser's preprocessing, which follows PaddleOCR unless the options say otherwise.

    Raise InputError if the model takes no image, or if nothing tells the height of its lines.
    """
    layout = image_layout(signature.inputs)
    if layout is None:
        raise InputError(
            f"--task {TextRecognition.name} needs a model with one image input of 1 or 3 channels; this one takes "
            f"{', '.join(map(str, signature.inputs))}."
        )
    if options.get("crop") is not None:
        raise InputError("--crop would cut the ends off a line of text. Leave it out.")
    has_size_options = any(options.get(name) is not None for name in (*_SIZE_OPTIONS, "interpolation"))
    known = metadata.preprocessing
    is_guessed = metadata.guessed if known else not _is_paddles(metadata)
    if has_size_options or known is None:
        shape = signature.inputs[0].shape
        known = _usual_steps(dict(zip(layout[-len(shape) :], shape, strict=True)), options)
        if own := image_steps_of(metadata.preprocessing):
            known = dataclasses.replace(known, color=own.color, mean=own.mean, std=own.std)
    others: Any = {name: value for name, value in options.items() if name not in _SIZE_OPTIONS}
    return settle_preprocessing(signature.inputs, known, others, guessed=is_guessed)


def _usual_steps(sizes: Mapping[str, int | None], options: ConversionOptions) -> ImagePreprocessing:
    """Return the usual preprocessing for an input with these sizes, which are None for a free axis.

    Models of colour images follow PaddleOCR. Those of grey ones follow CRNN, which pads nothing.
    """
    is_colour = sizes["C"] == 3
    color = "BGR" if is_colour else "L"
    asked = wanted_size(options)
    height = asked[0] if asked else sizes["H"]
    width = asked[1] if asked and np.size(options.get("resize") or 0) == 2 else sizes["W"]
    if height is None:
        raise InputError(
            "The model's input has a free height, so it does not tell how high a line should be. Give the height that "
            "it was trained at: --resize 48 for PP-OCRv3 and later, and --resize 32 for most older models."
        )
    if sizes["H"] not in (None, height) or sizes["W"] not in (None, width):
        raise InputError(f"--resize does not fit the model, whose lines are {sizes['H'] or '?'}×{sizes['W'] or '?'}.")
    letterbox = options.get("letterbox")
    is_padded = is_colour if letterbox is None else letterbox
    if width and not is_padded:
        return ImagePreprocessing(resize=(height, width), color=color, mean=_HALF, std=_HALF)
    # Even without padding, a model's strides need some width.
    least_width = width or (_PADDLE_WIDTH if is_padded else height)
    return LinePreprocessing(
        color=color,
        mean=_HALF,
        std=_HALF,
        height=height,
        least_width=least_width,
        is_fixed=width is not None,
        antialias=bool(options.get("interpolation")),
    )


def _class_characters(
    manifest: Manifest, metadata: ModelMetadata, options: ConversionOptions, run: Run | None
) -> tuple[str, ...]:
    """Return the character of each of a recogniser's classes, from the user's list or else from the model's own.

    Such a list usually leaves out the blank, and PaddleOCR's also leave out the space, which is then the last class.
    """
    count = manifest.class_count or 0
    given = options.get("labels")
    if isinstance(given, str | os.PathLike):
        listed: Sequence[str] = read_characters(Path(given), count)
    else:
        listed = (metadata.labels or ()) if given is None else tuple(map(str, given))
    if not listed:
        raise InputError(
            "The model does not list its characters. Name the file that it was trained with, which has one a line, "
            f"with --labels. The model has {count:,} classes."
        )
    tokens = [BLANK if _BLANK_NAMES.fullmatch(one) else " " if _SPACE_NAMES.fullmatch(one) else one for one in listed]
    if BLANK not in tokens:
        tokens = _with_blank(tokens, count, _class_of_nothing(manifest, run))
    if len(tokens) == count - 1 and tokens[0] == BLANK:
        tokens.append(" ")
    if len(tokens) != count:
        raise InputError(
            f"There are {len(listed):,} characters, and the model has {count:,} classes, so this is not its list. Only "
            "the blank, and a space after the last character, may be left out."
        )
    return tuple(tokens)


def _with_blank(tokens: list[str], count: int, class_of_nothing: int | None) -> list[str]:
    """Return the tokens with CTC's blank, which is the first class unless the model shows that it is the last."""
    # Where the last class is a space, an empty image says nothing about the blank.
    is_last = class_of_nothing == count - 1 and len(tokens) >= count - 1 and tokens[-1] != " "
    place = "last" if is_last else "first"
    if len(tokens) == count:
        # The list has an entry for the blank, such as "-".
        journal.assume(f"the {place} class, '{tokens[-1 if is_last else 0]}', is the blank (name another {BLANK})")
        return [*tokens[:-1], BLANK] if is_last else [BLANK, *tokens[1:]]
    if class_of_nothing != 0:
        journal.assume(f"the blank is the {place} class (to place it, list it in --labels as {BLANK})")
    return [*tokens, BLANK] if is_last else [BLANK, *tokens]


def _class_of_nothing(manifest: Manifest, run: Run | None) -> int | None:
    """Return the class that the model gives most often for an empty image, or None if it cannot be run on one."""
    spec = manifest.signature.inputs[0]
    if run is None or spec.example_shape is None:
        return None
    outputs = attempt(run, {spec.name: np.zeros(spec.example_shape, spec.dtype)})
    return None if outputs is None else int(np.bincount(first_output(outputs).argmax(-1).ravel()).argmax())
