"""The pictures of the report: an image with the float model's answer, and with the result's."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle, file_hash, is_graph
from ovdeploy.errors import InputError, OvdeployError, gist
from ovdeploy.modalities.base import Encoder
from ovdeploy.modalities.image import open_image
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import SHOWN_SIDE_BY_SIDE, AnswerImages
from ovdeploy.tasks.samples import Sample

_THUMBNAIL, _SHARP_UP_TO, _GAIN = 192, 64, 8
# The address of each picture in a row, by its caption.
Row = dict[str, str]


def evaluated_file(sample: Mapping[str, Any], bundle: Path) -> Path | None:
    """Only the exact file that was evaluated is taken: a bundle from elsewhere could name any picture."""
    if not sample.get("path"):
        return None
    try:
        file = Path(os.path.normpath(bundle.resolve() / sample["path"]))
        return file if file.is_file() and file_hash(file) == sample.get("sha256") else None
    except OSError:
        return None


def thumbnail(sample: Mapping[str, Any], bundle: Path) -> str | None:
    if (file := evaluated_file(sample, bundle)) is None:
        return None
    try:
        opened = open_image(file)
        image = opened if isinstance(opened, Image.Image) else opened.stretched()
    except InputError:
        return None
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return data_url(image, is_exact=max(image.size) <= _SHARP_UP_TO)


def data_url(image: Image.Image, *, is_exact: bool) -> str:
    # Comments and profiles are the user's, and are not passed on with the page.
    image.info.clear()
    kind, content = "png" if is_exact else "jpeg", io.BytesIO()
    image.save(content, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def answered_again(step: Mapping[str, Any], bundle: Bundle) -> list[AnswerImages | None]:
    """A bundle holds no pixels, so this runs it and its float model, if that is still in its place and unchanged."""
    changes, named = step.get("changes") or {}, step.get("recipe", {}).get("model")
    if not changes.get("float_fingerprint") or not isinstance(named, str):
        return []
    from ovdeploy.evaluation.answer_images import answer_images
    from ovdeploy.runtime.devices import Settings
    from ovdeploy.runtime.loading import LoadedModel

    files = [evaluated_file(sample, bundle.path) for sample in changes["samples"][:SHOWN_SIDE_BY_SIDE]]
    path = Path(os.path.normpath(bundle.path.resolve() / named))
    try:
        if not any(files) or not is_graph(path) or (source := Bundle(path)).fingerprint != changes["float_fingerprint"]:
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
    from ovdeploy.reports.drawing import drawn

    before, after, image = answers.before, answers.after, Image.fromarray(answers.image)
    if before.values is not None and after.values is not None:
        return _outputs(image, before.values, after.values)
    row = {"float": drawn(image, before), "result": drawn(image, after)}
    if before.boxes is None and before.mask is not None and after.mask is not None:
        faded = np.array(image.convert("L").convert("RGB")) // 2
        faded[before.mask != after.mask] = (255, 48, 48)
        row["pixels that changed class"] = Image.fromarray(faded)
    return {caption: data_url(picture, is_exact=False) for caption, picture in row.items()}


def _outputs(image: Image.Image, before: Any, after: Any) -> Row:
    """Without loss, since JPEG's own noise is as large as INT8's."""
    sides: Sequence[Any] = [np.nan_to_num(side.astype(np.float32)) for side in (before, after)]
    if before.dtype != np.uint8:
        low, spread = sides[0].min(), np.ptp(sides[0]) or 1
        sides = [(side - low) / spread * 255 for side in sides]
    levels = {"float": sides[0], "result": sides[1], f"difference × {_GAIN}": np.abs(sides[0] - sides[1]) * _GAIN}
    row = {caption: Image.fromarray(values.clip(0, 255).astype(np.uint8)) for caption, values in levels.items()}
    return {caption: data_url(picture, is_exact=True) for caption, picture in {"input": image, **row}.items()}
