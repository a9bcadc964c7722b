"""`predict`: what a model says of files, folders of them, texts or rows of numbers."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import StrPath
from ovdeploy.bundle.output_files import write_output
from ovdeploy.config.defaults import as_bundle
from ovdeploy.data.file_datasets import readable
from ovdeploy.data.folders import files_below, is_item_file, note_ignored, with_patterns_matched
from ovdeploy.data.sources import table_modality
from ovdeploy.data.text_files import lines_of, read_text
from ovdeploy.errors import InputError
from ovdeploy.evaluation.layout_guesses import check_guessed_target
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.modalities.abilities import Spoken
from ovdeploy.modalities.base import Modality, read_stream
from ovdeploy.modalities.image import load_image
from ovdeploy.reports.destinations import check_destination, write_result_file
from ovdeploy.reports.drawing import drawn
from ovdeploy.reports.image_files import image_paths, is_drawn_by_us, saving_in
from ovdeploy.reports.pixel_store import PixelStore
from ovdeploy.reports.predictions import PredictResult
from ovdeploy.runtime import Prediction, Predictor
from ovdeploy.runtime.devices import device_choices
from ovdeploy.settings.deployment import PredictSettings
from ovdeploy.settings.runtime import RuntimeSettings
from ovdeploy.tasks.abilities import MakesImages
from ovdeploy.tasks.answers import gives_pixels
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.pictures import as_image
from ovdeploy.tasks.subtitles import SUBTITLES

_DEFAULT_FOLDER = "predictions"


def predict(
    model: Any,
    inputs: Any,
    *,
    top_k: int = PredictSettings.top_k,
    threshold: float | None = None,
    device: str = RuntimeSettings.device,
    fallback: bool = False,
    inference_precision: str | None = None,
    output: StrPath | None = None,
    draw: StrPath | None = None,
    keep_masks: bool = True,
    prompt: str | None = None,
    candidates: Sequence[str] | StrPath | None = None,
    modality: str | None = None,
    **options: Unpack[ModelOptions],
) -> PredictResult:
    """Predict for one input or several. An app that predicts again and again should keep a Predictor.

    Args:
        model: A bundle, or any model that `export` takes.
        inputs: One input or several. A folder stands for the files in it, and a table for its texts or rows. A reranker
            or a question-answering model takes pairs, or one query and then its passages.
        top_k: How many classes to return for each input.
        threshold: The least score of a box or a label. By default the export's, or 0.5; for entities and answers, 0.
        device: The OpenVINO device to run on.
        fallback: Use the CPU if the device is missing or fails.
        inference_precision: The float arithmetic: "f32", "f16", "bf16" or "auto". By default, the one that the bundle
            was judged at.
        output: A .json or .csv file for the predictions, a .npy file for their `values`, a .srt or .vtt file for one
            recording's subtitles, or a folder for a model's masks or output images.
        draw: A folder for the images with the predictions drawn on them.
        keep_masks: Whether the result holds masks and output images; of many, most stay in a temporary file. If not,
            output images go to ./predictions, unless a folder is named.
        prompt: The name of one of an embedding model's own prompts.
        candidates: The texts that an image and text model chooses among: a list, a file with one on each line, or one
            text with commas between them.
        modality: What the inputs of an image and text model are: "image", which is the default, or "text".
        **options: The flags for exporting the model and reading the data, such as `arch`, `input_shape` and
            `label_column`. See docs/export.md and docs/data.md.

    Returns:
        Each input's name and prediction, and the paths of any images that were written.
    """
    # These apply to any bundle as it is.
    score_threshold = options.pop("score_threshold", None)
    nms_threshold = options.pop("nms_threshold", None)
    language = options.pop("language", None)
    threshold = threshold if score_threshold is None else score_threshold
    if threshold is not None and threshold > 1:
        raise InputError(f"--threshold is {threshold:g}, and scores run from 0 to 1. For 50%, give 0.5.")
    is_folder = output is not None and (Path(output).is_dir() or not Path(output).suffix)
    file = None if is_folder else output
    is_array = file is not None and Path(file).suffix.lower() == ".npy"
    as_subtitles = None if file is None else SUBTITLES.get(Path(file).suffix.lower()[1:])
    check_destination("--output", file, (".json", ".csv", ".npy", *(f".{name}" for name in SUBTITLES)))
    if file is not None and any(
        _is_same_file(item, file) for item in (inputs if isinstance(inputs, list | tuple) else [inputs])
    ):
        raise InputError(f"--output would replace {file}, which is an input. Give another name.")
    if not fallback:
        device_choices(device)
    with journal.recording() as messages, as_bundle(model, options) as whole, contextlib.ExitStack() as scope:
        bundle = whole.for_modality(modality)
        first = inputs[0] if isinstance(inputs, list | tuple) and inputs else inputs
        if table := table_modality(first, bundle.manifest, options):
            bundle = bundle.with_preprocessing(table)
            check_guessed_target(bundle, first, options)
        encoder = Encoder.of(bundle)
        preprocessing = encoder.modality
        is_one = preprocessing.is_one_item(inputs) or not (
            isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")
        )
        items = [inputs] if is_one else list(preprocessing.items_of(inputs))
        if draw is not None and preprocessing.image_steps is None:
            raise InputError(f"--draw is for images, and this model takes {preprocessing.kind}.")
        task = Task.of(bundle.manifest)
        images_in, drawn_in = _folders(task, output if is_folder else None, draw, is_kept=keep_masks)
        if preprocessing.suffixes:
            written = [folder for folder in (images_in, drawn_in) if folder]
            items = list(_with_folders_opened(with_patterns_matched(items), preprocessing, written))
        names = [str(item) if isinstance(item, str | os.PathLike) else f"input {n}" for n, item in enumerate(items)]
        if preprocessing.is_listed_in_tables:
            from ovdeploy.data.listed_inputs import listed_inputs

            listed = listed_inputs(items, bundle.manifest, options)
            names = [name for name, _ in listed]
            items = [item for _, item in listed]
        if preprocessing.suffixes:
            # An item may be read again, to check or to draw it, which a pipe does not allow.
            items = [read_stream(item) if hasattr(item, "read") else item for item in items]
        if options.get("skip_bad") and items and preprocessing.suffixes:
            kept = readable(items, encoder)
            items = [items[index] for index in kept]
            names = [names[index] for index in kept]
        if as_subtitles:
            _require_one_recording(items, preprocessing)
        images = image_paths(items, images_in, "--output") if images_in else []
        drawings = image_paths(items, drawn_in, "--draw") if drawn_in else []
        save_image = scope.enter_context(saving_in(images_in)) if images_in else None
        save_drawing = scope.enter_context(saving_in(drawn_in)) if drawn_in else None
        mode = "throughput" if len(items) > 1 else "latency"
        predictor = scope.enter_context(
            Predictor(
                bundle, device=device, fallback=fallback, mode=mode, inference_precision=inference_precision, lengths=()
            )
        )
        used = predictor.device
        store = scope.enter_context(PixelStore(keeps_pixels=keep_masks))
        if fallback or device.strip().upper() != used:
            journal.note(f"Running on {used}")
        tracked = journal.track(items, "Predicting")
        if prompt is None:
            stream = predictor.predict_many(
                tracked,
                top_k=top_k,
                threshold=threshold,
                nms_threshold=nms_threshold,
                language=language,
                timestamps=bool(as_subtitles),
                candidates=_listed(candidates),
            )
        else:
            stream = (Prediction((), (), (), values=vector) for vector in predictor.embed(tracked, prompt=prompt))
        for index, prediction in enumerate(_with_advice(stream, items)):
            if is_array and (prediction.values is None or prediction.is_image):
                raise InputError(f"A .npy file is for embeddings and other numbers, and the task is '{task.name}'.")
            if save_image:
                save_image(as_image(prediction, bundle.manifest.class_count), images[index])
            if save_drawing:
                seen = (
                    None
                    if prediction.is_image
                    else load_image(items[index], getattr(preprocessing, "pixel_range", None))
                )
                picture = drawn(seen, prediction) if seen else as_image(prediction, None)
                save_drawing(picture, drawings[index])
            store.add(prediction)
        # An output image is its own drawing.
        images = images or (drawings if isinstance(task, MakesImages) else [])
        result = PredictResult(
            inputs=tuple(names),
            predictions=store.predictions(),
            device=used,
            drawings=tuple(drawings),
            images=tuple(images),
            assumptions=tuple(messages.assumptions),
            warnings=tuple(messages.warnings),
        )
    if file is not None and is_array:
        content = io.BytesIO()
        np.save(content, np.array([one.values for one in result.predictions], np.float32))
        write_output(file, content.getvalue())
    elif file is not None and as_subtitles:
        write_output(file, as_subtitles(result.predictions[0].segments or ()).encode())
    elif file is not None:
        write_result_file(file, result)
    return result


def _require_one_recording(items: Sequence[Any], modality: Modality) -> None:
    """Raise InputError unless subtitles can be written for these items."""
    if not isinstance(modality, Spoken):
        raise InputError("Subtitles need the times that a Whisper model gives. Write a .json or .csv file instead.")
    if len(items) != 1:
        raise InputError(
            f"A file of subtitles is for one recording, and there are {len(items):,}. Run predict for each, or write a "
            ".json file."
        )


def _listed(candidates: Sequence[str] | StrPath | None) -> Sequence[str] | None:
    """Return the candidates as a list: the lines of a file, the parts of one text between its commas, or as given."""
    if not isinstance(candidates, str | os.PathLike):
        return candidates
    # Unlike Path.is_file, this takes a text that is too long for a file's name.
    if os.path.isfile(candidates):  # noqa: PTH113
        parts = lines_of(read_text(Path(candidates)))
    elif isinstance(candidates, os.PathLike) or candidates.lower().endswith(".txt"):
        raise InputError(f"The file of candidates, {candidates}, does not exist.")
    else:
        parts = candidates.split(",")
    return [part.strip() for part in parts if part.strip()]


def _is_same_file(item: Any, file: StrPath) -> bool:
    return isinstance(item, str | os.PathLike) and os.path.isfile(item) and Path(item).resolve() == Path(file).resolve()  # noqa: PTH113


def _folders(
    task: Task, output: StrPath | None, draw: StrPath | None, *, is_kept: bool
) -> tuple[Path | None, Path | None]:
    """Return two folders: for the images or masks that the model outputs, and for drawings. Either may be None.

    They are `output` and `draw`. A model that makes images gets a default folder if neither is given, unless the images
    are kept in the result (`is_kept`). Raise InputError if both name one folder, or if `output` is given for a model
    that has no images or masks.
    """
    if output is None:
        is_lost = isinstance(task, MakesImages) and draw is None and not is_kept
        output = _DEFAULT_FOLDER if is_lost else None
    elif not gives_pixels(task):
        raise InputError(
            f"--output writes a .json, .csv or .npy file; got '{output}'. A folder is for a model's masks or output "
            "images; for drawings, use --draw."
        )
    elif draw is not None and Path(output).resolve() == Path(draw).resolve():
        raise InputError(f"--output and --draw would write the same files in {draw}. Give each a folder of its own.")
    return None if output is None else Path(output), None if draw is None else Path(draw)


def _with_advice(predictions: Iterator[Prediction], items: Sequence[Any]) -> Iterator[Prediction]:
    """Yield the predictions, and add advice to an error that is about one file among several."""
    done = 0
    try:
        for prediction in predictions:
            yield prediction
            done += 1
    except InputError as error:
        is_about_a_file = len(items) > 1 and isinstance(items[done], str | os.PathLike)
        if is_about_a_file and str(error).startswith(os.fspath(items[done])):
            raise InputError(f"{error} Repair or remove it, or pass --skip-bad.") from error
        raise


def _with_folders_opened(items: Iterable[Any], modality: Modality, written: Sequence[Path]) -> Iterator[Any]:
    """Yield the items, with each folder replaced by the model's kind of files in it.

    Images that an earlier run drew in one of the `written` folders are left out.
    """

    def is_earlier_result(path: Path) -> bool:
        return any(path.resolve().is_relative_to(folder.resolve()) for folder in written) and is_drawn_by_us(path)

    for item in items:
        if not isinstance(item, str | os.PathLike) or not Path(item).is_dir():
            yield item
            continue
        files = list(files_below(Path(item)))
        images = [path for path in files if is_item_file(path.name, modality) and not is_earlier_result(path)]
        if not images:
            raise InputError(f"{item} holds no {modality.plural}.")
        note_ignored(files, modality)
        yield from images
