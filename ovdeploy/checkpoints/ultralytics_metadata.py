"""Reads the task, class names and image size that Ultralytics records with a model, without importing it."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.folder import EXPORTER_METADATA, Bundle
from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.data.label_files import labels_in
from ovdeploy.data.text_files import read_text
from ovdeploy.data.yaml_text import parse_yaml
from ovdeploy.errors import InputError, gist
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.classification import Classification
from ovdeploy.tasks.detection import Detection

_BESIDE_BOXES = {"detect": None, "segment": "masks", "pose": "keypoints"}


def recorded_in(file: Bundle) -> dict[str, Any]:
    """Return what Ultralytics recorded in an ONNX file, or in the YAML file beside an IR; {} for any other model."""
    stored: Any = {}
    if file.model_files()[0].suffix.lower() == ".onnx":
        stored = file.properties()
    elif (beside := file.path.with_name(EXPORTER_METADATA)).is_file():
        # Another tool's file may have the same name.
        with contextlib.suppress(ValueError, RecursionError):
            stored = parse_yaml(read_text(beside), as_text=True)
    is_theirs = isinstance(stored, dict) and "names" in stored and bool({"stride", "imgsz"} & stored.keys())
    return {key: _value(value) for key, value in stored.items()} if is_theirs else {}


def _value(stored: Any) -> Any:
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(stored) if isinstance(stored, str) else stored
    return stored


def metadata_from(recorded: Mapping[str, Any]) -> ModelMetadata:
    """Return the preprocessing, labels, task and box decoder that Ultralytics' record of a model implies."""
    try:
        labels = labels_in(recorded["names"])
        sides = np.array(recorded.get("imgsz", 640), int).ravel().tolist()
        size = (sides[0], sides[-1])
        color = "L" if int(recorded.get("channels", 3)) == 1 else "RGB"
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"The model's Ultralytics metadata cannot be read: {gist(error)}. Export it again.") from error
    task = str(recorded.get("task", "detect"))
    if task == "classify":
        cropping = ImagePreprocessing(size[0] if size[0] == size[1] else size, crop=size, color=color)
        return ModelMetadata(preprocessing=cropping, guessed=False, labels=labels, task=Classification.name)
    family = _family(recorded)
    padding = ImagePreprocessing(size, letterbox=None if family == "rt-detr" else "centre", color=color)
    if task not in _BESIDE_BOXES:
        journal.note(f"Ultralytics' task '{task}' has no decoder here, so the outputs stay plain tensors")
        return ModelMetadata(preprocessing=padding, guessed=False, task=Task.name)
    if more := _BESIDE_BOXES[task]:
        journal.note(f"Only this model's boxes are decoded. Its {more} stay in the raw outputs")
    return ModelMetadata(preprocessing=padding, guessed=False, labels=labels, task=Detection.name, decoder=family)


def _family(recorded: Mapping[str, Any]) -> str:
    arguments = recorded.get("args")
    has_nms = isinstance(arguments, dict) and str(arguments.get("nms")).lower() == "true"
    description = f"{recorded.get('head')} {recorded.get('description')}".lower().replace("-", "")
    if "rtdetr" in description:
        return "rt-detr"
    # Releases before the key `end2end` had only YOLOv10 of that kind.
    is_end_to_end = str(recorded.get("end2end", "yolov10" in description)).lower() == "true"
    if has_nms or is_end_to_end:
        return "end-to-end"
    # The YOLOv5 repository records only the names and the stride.
    return "yolov8" if "imgsz" in recorded else "yolov5"
