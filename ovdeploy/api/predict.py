"""`predict`: labels for files, folders of them, or texts."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from ovdeploy import journal
from ovdeploy.bundle.folder import StrPath
from ovdeploy.config.defaults import as_bundle
from ovdeploy.data.folders import files_below, is_item_file, note_ignored, readable, with_patterns_matched
from ovdeploy.errors import InputError
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.modalities.base import Encoder, Modality, is_raw
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.reports.destinations import check_result_file, write_result_file
from ovdeploy.reports.drawing import drawing_in, drawing_paths, is_drawing
from ovdeploy.results import Result
from ovdeploy.runtime import Prediction, Predictor
from ovdeploy.runtime.devices import device_choices

_EDGES = ("left", "top", "right", "bottom")


@dataclass(frozen=True)
class PredictResult(Result):
    inputs: tuple[str, ...]
    predictions: tuple[Prediction, ...]
    device: str = "CPU"
    # One for each input, where they were asked for.
    drawings: tuple[Path, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        rows = [{"input": name, **one.to_dict()} for name, one in zip(self.inputs, self.predictions, strict=True)]
        for row, drawing in zip(rows, self.drawings, strict=False):
            row["drawing"] = str(drawing)
        return {"predictions": rows, "device": self.device}

    def to_rows(self) -> list[dict[str, Any]]:
        """One flat row for each class or object, as in the CSV file; an empty one where nothing was found."""
        rows: list[dict[str, Any]] = []
        for name, one in zip(self.inputs, self.predictions, strict=True):
            blank = dict.fromkeys(("rank", "label", "index", "score", *(() if one.boxes is None else _EDGES)))
            for at, (label, index, score) in enumerate(zip(one.labels, one.indices, one.scores, strict=True)):
                box = dict(zip(_EDGES, one.boxes[at], strict=True)) if one.boxes else {}
                rows.append({"input": name, "rank": at + 1, "label": label, "index": index, "score": score, **box})
            rows += [] if one.labels else [{"input": name, **blank}]
        return rows


def predict(
    model: Any,
    inputs: Any,
    *,
    top_k: int = 5,
    threshold: float = 0.5,
    device: str = "CPU",
    fallback: bool = False,
    inference_precision: str | None = None,
    output: StrPath | None = None,
    draw: StrPath | None = None,
    keep_masks: bool = True,
    **options: Unpack[ModelOptions],
) -> PredictResult:
    """Predict for one input or several; a folder stands for the images in it. Apps should keep a Predictor.

    `output` is a .json or .csv file for the predictions, and `draw` a folder for the images with them drawn in.
    A segmenter's masks take four bytes a pixel; `keep_masks=False` frees each once it is drawn.
    """
    is_one = is_raw(inputs) or hasattr(inputs, "shape")
    check_result_file(output)
    if not fallback:
        device_choices(device)
    with as_bundle(model, options) as bundle, contextlib.ExitStack() as scope:
        items = [inputs] if is_one else list(inputs)
        modality = (encoder := Encoder.of(bundle)).modality
        if draw is not None and not isinstance(modality, ImagePreprocessing):
            raise InputError(f"--draw is for images, and this model takes {modality.kind}.")
        if modality.suffixes:
            items = list(
                _with_folders_opened(with_patterns_matched(items), modality, None if draw is None else Path(draw))
            )
        names = [str(item) if isinstance(item, str | os.PathLike) else f"input {n}" for n, item in enumerate(items)]
        if options.get("skip_bad") and items and modality.suffixes:
            kept = readable(items, encoder)
            items, names = [items[index] for index in kept], [names[index] for index in kept]
        drawings = [] if draw is None else drawing_paths(items, Path(draw))
        draw_one = None if draw is None else scope.enter_context(drawing_in(Path(draw)))
        mode = "throughput" if len(items) > 1 else "latency"
        predictor = scope.enter_context(
            Predictor(bundle, device=device, fallback=fallback, mode=mode, inference_precision=inference_precision)
        )
        used, predictions = predictor.device, []
        if fallback or device.strip().upper() != used:
            journal.note(f"Running on {used}")
        stream = predictor.predict_many(journal.track(items, "Predicting"), top_k=top_k, threshold=threshold)
        for index, prediction in enumerate(_with_advice(stream, items)):
            if draw_one:
                draw_one(items[index], prediction, drawings[index])
            predictions.append(prediction if keep_masks else dataclasses.replace(prediction, mask=None))
    result = PredictResult(tuple(names), tuple(predictions), used, tuple(drawings))
    if output is not None:
        write_result_file(output, result)
    return result


def _with_advice(predictions: Iterator[Prediction], items: Sequence[Any]) -> Iterator[Prediction]:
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


def _with_folders_opened(items: Iterable[Any], modality: Modality, drawn_in: Path | None) -> Iterator[Any]:
    def is_earlier_drawing(path: Path) -> bool:
        return drawn_in is not None and path.resolve().is_relative_to(drawn_in.resolve()) and is_drawing(path)

    for item in items:
        if not isinstance(item, str | os.PathLike) or not Path(item).is_dir():
            yield item
            continue
        files = list(files_below(Path(item)))
        images = [path for path in files if is_item_file(path.name, modality) and not is_earlier_drawing(path)]
        if not images:
            raise InputError(f"{item} holds no {modality.kind}s.")
        note_ignored(files, modality)
        yield from images
