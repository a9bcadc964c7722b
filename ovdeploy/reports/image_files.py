"""The PNG files of `predict`: where each goes, and writing all of them or none."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from ovdeploy.bundle.publishing import staging
from ovdeploy.errors import InputError
from ovdeploy.reports.drawing import colour_of
from ovdeploy.tasks.base import Prediction
from ovdeploy.tasks.samples import UNLABELLED

_MARK = ("Software", "ovdeploy")
_DEEPEST = 65535


def image_paths(items: Sequence[Any], folder: Path, flag: str) -> list[Path]:
    """Where each item's image goes: files keep their places below the folder that they share."""
    files = {n: Path(item).absolute() for n, item in enumerate(items) if isinstance(item, str | os.PathLike)}
    files = {n: Path(os.path.normpath(file)) for n, file in files.items()}
    try:
        shared = Path(os.path.commonpath([file.parent for file in files.values()]))
        names = {n: file.relative_to(shared) for n, file in files.items()}
    except ValueError:
        # No files, or files on several drives.
        names = {n: Path(f"{n}-{file.name}") for n, file in files.items()}
    stems = Counter(str(name.with_suffix("")).casefold() for name in set(names.values()))
    paths, inputs = [], {file.resolve() for file in files.values()}
    for number in range(len(items)):
        name = names.get(number, Path(f"input-{number}"))
        is_shared = stems[str(name.with_suffix("")).casefold()] > 1
        paths.append(path := folder / (f"{name}.png" if is_shared else name.with_suffix(".png")))
        if path.exists() and not is_ours(path):
            raise InputError(f"{path} was not drawn by ovdeploy, so it is not replaced. Give {flag} another folder.")
        if path.exists() and path.resolve() in inputs:
            raise InputError(f"{path} is one of the inputs, so it is not replaced. Give {flag} another folder.")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{flag} takes a folder, and {folder} is a file.")
    return paths


def is_ours(path: Path) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return bool(image.info.get(_MARK[0]) == _MARK[1])
    except (OSError, Image.DecompressionBombError):
        return False


@contextlib.contextmanager
def saving_in(folder: Path) -> Iterator[Callable[[Image.Image, Path], None]]:
    """Gives a function that saves an image for a path. The files take their places only if all succeed."""
    drafts = dict[Path, Path]()
    # One work folder for all: making one looks through everything that is in `folder`.
    with staging(folder / "drawings.png", single_file=True) as stage:

        def save(image: Image.Image, path: Path) -> None:
            facts = PngImagePlugin.PngInfo()
            for key, text in (_MARK, *image.info.get("texts", {}).items()):
                facts.add_text(key, text)
            image.save(drafts.setdefault(path, stage.root / str(len(drafts))), "PNG", pnginfo=facts, compress_level=1)

        yield save
        for path, draft in drafts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(path)


def as_image(prediction: Prediction, classes: int | None) -> Image.Image:
    """The model's own picture, or a mask in the form that `evaluate` reads."""
    if (mask := prediction.mask) is not None:
        if max(classes or 0, mask.max() + 1) > UNLABELLED:
            return Image.fromarray(np.where(mask < 0, _DEEPEST, mask).astype(np.uint16))
        image = Image.fromarray(np.where(mask < 0, UNLABELLED, mask).astype(np.uint8))
        image.putpalette([part for index in range(UNLABELLED) for part in colour_of(index)] + [0, 0, 0])
        return image
    assert prediction.values is not None
    if prediction.values.dtype == np.uint8:
        return Image.fromarray(prediction.values)
    # Depths fill the 16 bits, so that the file can be looked at, and their range goes with it.
    finite = prediction.values[np.isfinite(prediction.values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    shares = np.nan_to_num((prediction.values - low) / (high - low or 1)).clip(0, 1)
    image = Image.fromarray(np.rint(shares * _DEEPEST).astype(np.uint16))
    image.info["texts"] = {"low": repr(low), "high": repr(high)}
    return image
