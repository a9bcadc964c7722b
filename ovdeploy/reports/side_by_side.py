"""The pictures of the report: an image with the float model's answer, and with the result's."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle, is_graph
from ovdeploy.errors import OvdeployError, gist
from ovdeploy.evaluation.answer_images import answer_images
from ovdeploy.modalities.base import Encoder
from ovdeploy.reports.drawing import drawn
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.loading import LoadedModel
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import AnswerImages
from ovdeploy.tasks.samples import Sample

_GAIN = 8
# The pictures of one sample, by their captions.
Row = dict[str, Image.Image]


def answered_again(step: Mapping[str, Any], bundle: Bundle, files: Sequence[Path | None]) -> list[AnswerImages | None]:
    """A bundle holds no pixels, so this runs it and its float model, if that is still in its place and unchanged."""
    changes, named = step["changes"], step["recipe"].get("model")
    if not any(files) or not isinstance(named, str):
        return []
    path = Path(os.path.normpath(bundle.path.resolve() / named))
    try:
        if not is_graph(path) or (source := Bundle(path)).fingerprint != changes["float_fingerprint"]:
            return []
        models = [LoadedModel.load(side, Settings()).engine for side in (source, bundle)]
        encoder, task = Encoder.of(bundle), Task.of(bundle.manifest)

        def answered(file: Path) -> AnswerImages | None:
            encoded = encoder(file)
            return answer_images(Sample(encoded.inputs, None, encoded.context, str(file)), models, task)

        return [answered(file) if file else None for file in files]
    except OvdeployError as error:
        journal.log.info("No pictures side by side: %s", gist(error))
        return []


def pictures(answers: AnswerImages) -> Row:
    before, after, image = answers.before, answers.after, Image.fromarray(answers.image)
    if before.values is not None and after.values is not None:
        return _outputs(image, before.values, after.values)
    row = {"float": drawn(image, before), "result": drawn(image, after)}
    if before.boxes is None and before.mask is not None and after.mask is not None:
        faded = np.array(image.convert("L").convert("RGB")) // 2
        faded[before.mask != after.mask] = (255, 48, 48)
        row["pixels that changed class"] = Image.fromarray(faded)
    return row


def _outputs(image: Image.Image, before: Any, after: Any) -> Row:
    sides: Sequence[Any] = [np.nan_to_num(side.astype(np.float32)) for side in (before, after)]
    if before.dtype != np.uint8:
        low, spread = sides[0].min(), np.ptp(sides[0]) or 1
        sides = [(side - low) / spread * 255 for side in sides]
    levels = {"float": sides[0], "result": sides[1], f"difference × {_GAIN}": np.abs(sides[0] - sides[1]) * _GAIN}
    row = {caption: Image.fromarray(values.clip(0, 255).astype(np.uint8)) for caption, values in levels.items()}
    return {"input": image, **row}
