"""Draws predictions on copies of images."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ovdeploy.tasks.pictures import colour_of
from ovdeploy.tasks.prediction import Prediction

_BACKGROUND = ("background", "__background__")
_LEGEND_LINES = 8


def drawn(image: Image.Image, prediction: Prediction) -> Image.Image:
    """Return a copy of the image with a detector's boxes, a segmenter's mask and legend, or the best class on it."""
    canvas = image.convert("RGB")
    entries = list(zip(prediction.labels, prediction.scores, prediction.indices, strict=True))
    if prediction.mask is not None:
        entries = [entry for entry in entries if entry[0].lower() not in _BACKGROUND]
        pixels = np.array(canvas)
        for _, _, index in entries:
            inside = prediction.mask == index
            pixels[inside] = pixels[inside] // 2 + np.array(colour_of(index), np.uint8) // 2
        canvas = Image.fromarray(pixels)
    if prediction.masks is not None:
        pixels = np.array(canvas)
        for inside, index in zip(prediction.masks[::-1], prediction.indices[::-1], strict=True):
            pixels[inside] = pixels[inside] // 2 + np.array(colour_of(index), np.uint8) // 2
        canvas = Image.fromarray(pixels)
    pen = ImageDraw.Draw(canvas)
    size = max(round(min(canvas.size) / 32), 10)
    font = ImageFont.load_default(size)
    line = round(size * 1.3)

    def caption(left: float, top: float, label: str, score: float, index: int) -> None:
        text = f"{' '.join(label.split())} {score:.0%}"
        width = pen.textlength(text, font) + 4
        left = max(min(left, canvas.width - width), 0)
        pen.rectangle((left, top, left + width, top + line), colour_of(index))
        pen.text((left + 2, top), text, "black", font)

    if prediction.boxes is None:
        for row, entry in enumerate(entries[: 1 if prediction.mask is None else _LEGEND_LINES]):
            caption(0, row * line, *entry)
        return canvas
    # The best object last, so that nothing covers it.
    objects = list(zip(prediction.boxes, entries, strict=True))[::-1]
    for (left, top, right, bottom), (_, _, index) in objects:
        corners = (left, top, max(right, left), max(bottom, top))
        pen.rectangle(corners, outline=colour_of(index), width=max(size // 6, 1))
    for (left, top, _, _), entry in objects:
        caption(left, top - line if top >= line else top, *entry)
    return canvas
