"""Copies of images with a prediction drawn on them."""

from __future__ import annotations

import colorsys
import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from ovdeploy.bundle.publishing import staging
from ovdeploy.errors import InputError
from ovdeploy.modalities.image import load_image
from ovdeploy.tasks.base import Prediction

_MARK = ("Software", "ovdeploy")
_BACKGROUND = ("background", "__background__")
_LEGEND_LINES = 8
Colour = tuple[int, ...]


def drawing_paths(items: Sequence[Any], folder: Path) -> list[Path]:
    """Where each item's drawing goes: files keep their places below the folder that they share."""
    files = {n: Path(item).absolute() for n, item in enumerate(items) if isinstance(item, str | os.PathLike)}
    files = {n: Path(os.path.normpath(file)) for n, file in files.items()}
    try:
        shared = Path(os.path.commonpath([file.parent for file in files.values()]))
        names = {n: file.relative_to(shared) for n, file in files.items()}
    except ValueError:
        # No files, or files on several drives.
        names = {n: Path(f"{n}-{file.name}") for n, file in files.items()}
    stems = Counter(str(name.with_suffix("")).casefold() for name in set(names.values()))
    paths = []
    for number in range(len(items)):
        name = names.get(number, Path(f"input-{number}"))
        is_shared = stems[str(name.with_suffix("")).casefold()] > 1
        paths.append(folder / (f"{name}.png" if is_shared else name.with_suffix(".png")))
        if paths[-1].exists() and not is_drawing(paths[-1]):
            raise InputError(f"{paths[-1]} was not drawn by ovdeploy, so it is not replaced. Draw in another folder.")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--draw takes a folder, and {folder} is a file.")
    return paths


def is_drawing(path: Path) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return bool(image.info.get(_MARK[0]) == _MARK[1])
    except (OSError, Image.DecompressionBombError):
        return False


@contextlib.contextmanager
def drawing_in(folder: Path) -> Iterator[Callable[[Any, Prediction, Path], None]]:
    """Gives a function that draws an item for a path. The drawings take their places only if all succeed."""
    facts, drafts = PngImagePlugin.PngInfo(), dict[Path, Path]()
    facts.add_text(*_MARK)
    # One work folder for all: making one looks through everything that is in `folder`.
    with staging(folder / "drawings.png", single_file=True) as stage:

        def draw(item: Any, prediction: Prediction, path: Path) -> None:
            draft = drafts.setdefault(path, stage.root / str(len(drafts)))
            drawn(load_image(item), prediction).save(draft, "PNG", pnginfo=facts, compress_level=1)

        yield draw
        for path, draft in drafts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(path)


def drawn(image: Image.Image, prediction: Prediction) -> Image.Image:
    """A detector's boxes, a segmenter's mask with its legend, or a classifier's best class."""
    canvas = image.convert("RGB")
    entries = list(zip(prediction.labels, prediction.scores, prediction.indices, strict=True))
    if prediction.mask is not None:
        entries = [entry for entry in entries if entry[0].lower() not in _BACKGROUND]
        pixels = np.array(canvas)
        for _, _, index in entries:
            inside = prediction.mask == index
            pixels[inside] = pixels[inside] // 2 + np.array(colour_of(index), np.uint8) // 2
        canvas = Image.fromarray(pixels)
    pen, size = ImageDraw.Draw(canvas), max(round(min(canvas.size) / 32), 10)
    font, line = ImageFont.load_default(size), round(size * 1.3)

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


def colour_of(index: int) -> Colour:
    """Steps of the golden ratio keep neighbouring classes apart in hue."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.7, 1))
