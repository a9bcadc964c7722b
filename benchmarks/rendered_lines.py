"""Renders images of lines of text, with a table of their texts, as data for a text recogniser."""

from __future__ import annotations

import csv
import io
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib as mpl
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

_FONTS = (
    "DejaVuSans",
    "DejaVuSans-Bold",
    "DejaVuSans-Oblique",
    "DejaVuSansMono",
    "DejaVuSerif",
    "DejaVuSerif-Italic",
    "STIXGeneral",
    "STIXGeneralBol",
    "STIXGeneralItalic",
)
# Python's own reference manual, which every installation has.
_WORDS = [word for name in sorted(topics) for word in topics[name].split() if word.strip(".,()").isalnum()]


def write_lines(folder: Path, count: int, seed: int) -> Path:
    """Write so many images of lines into a new folder, with `lines.csv`, and return the path of that table."""
    random = np.random.default_rng(seed)
    folder.mkdir(parents=True)
    rows = [(f"{number:05}.png", _text(random)) for number in range(count)]
    for name, text in rows:
        _picture(text, random).save(folder / name)
    table = folder / "lines.csv"
    with table.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("path", "text"), *rows])
    return table


def _text(random: np.random.Generator) -> str:
    """Return a few words in a row, or now and then a code and an amount, which no language model can guess."""
    if random.random() < 0.2:
        code = "".join(random.choice(list("ABCDEFGHJKLMNPRSTUVWXYZ23456789"), random.integers(3, 9)))
        return f"{code} {random.uniform(0, 5000):,.2f}"
    start = random.integers(len(_WORDS) - 8)
    return " ".join(_WORDS[start : start + random.integers(1, 8)])


def _picture(text: str, random: np.random.Generator) -> Image.Image:
    """Draw a text in a random font, size and colour, with the tilt, blur, noise and JPEG loss of a phone's photo."""
    size = int(random.integers(11, 48))
    font = ImageFont.truetype(Path(mpl.get_data_path(), "fonts", "ttf", f"{random.choice(_FONTS)}.ttf"), size)
    paper, ink = tuple(random.integers(160, 256, 3)), tuple(random.integers(0, 110, 3))
    if random.random() < 0.15:
        paper, ink = ink, paper
    image = Image.new("RGB", (int(font.getlength(text) + 0.6 * size), int(1.5 * size)), paper)
    ImageDraw.Draw(image).text((0.3 * size, 0.75 * size), text, ink, font, anchor="lm")
    tilt = np.degrees(random.uniform(-0.25, 0.25) * size / max(image.width, 4 * size))
    image = image.rotate(tilt, Image.Resampling.BILINEAR, fillcolor=paper)
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(random.uniform(0, 0.075) * size)))
    noisy = (pixels + random.normal(0, random.uniform(0, 16), pixels.shape)).clip(0, 255).astype(np.uint8)
    jpeg = io.BytesIO()
    Image.fromarray(noisy).save(jpeg, "JPEG", quality=int(random.integers(30, 95)))
    return Image.open(jpeg)
