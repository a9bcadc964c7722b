"""Makes the report's pictures of an image with the float model's answer, and with the result's."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from ovdeploy.reports.answer_images import AnswerImages
from ovdeploy.reports.drawing import drawn

_GAIN = 8
# The pictures of one sample, by their captions.
Row = dict[str, Image.Image]


def data_url(image: Image.Image, *, is_exact: bool) -> str:
    """Return an image as a data URL: a PNG if it must be exact, and otherwise a JPEG."""
    # Comments and profiles are the user's, and are not passed on with the page.
    image.info.clear()
    kind = "png" if is_exact else "jpeg"
    content = io.BytesIO()
    image.save(content, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def pictures(answers: AnswerImages) -> Row:
    """Return a dict from caption to picture that shows the float and the compressed model's answers on one image."""
    before = answers.before
    after = answers.after
    image = Image.fromarray(answers.image)
    if before.values is not None and after.values is not None:
        return _outputs(image, before.values, after.values)
    row = {"float": drawn(image, before), "result": drawn(image, after)}
    if before.boxes is None and before.mask is not None and after.mask is not None:
        faded = np.array(image.convert("L").convert("RGB")) // 2
        faded[before.mask != after.mask] = (255, 48, 48)
        row["pixels that changed class"] = Image.fromarray(faded)
    return row


def _outputs(image: Image.Image, before: Any, after: Any) -> Row:
    """Return the input, both models' output images, and their amplified difference, by their captions."""
    sides: Sequence[Any] = [np.nan_to_num(side.astype(np.float32)) for side in (before, after)]
    if before.dtype != np.uint8:
        low = sides[0].min()
        spread = np.ptp(sides[0]) or 1
        sides = [(side - low) / spread * 255 for side in sides]
    levels = {"float": sides[0], "result": sides[1], f"difference × {_GAIN}": np.abs(sides[0] - sides[1]) * _GAIN}
    row = {caption: Image.fromarray(values.clip(0, 255).astype(np.uint8)) for caption, values in levels.items()}
    return {"input": image, **row}
