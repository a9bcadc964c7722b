"""Chooses where the PNG files of `predict` go, and writes all of them or none."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from ovdeploy.bundle.output_files import mark_as_ours, require_replaceable
from ovdeploy.bundle.publishing import staging
from ovdeploy.errors import InputError
from ovdeploy.tasks.pictures import MARK, save_png


def image_paths(items: Sequence[Any], folder: Path, flag: str) -> list[Path]:
    """Return the path of the PNG file in `folder` for each input item. Raise InputError if one may not be written.

    Input files keep their names and subfolders, so "a/x.jpg" and "b/y.jpg" give "a/x.png" and "b/y.png". `flag` is the
    option that named the folder, for messages.
    """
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
    inputs = {file.resolve() for file in files.values()}
    for number in range(len(items)):
        name = names.get(number, Path(f"input-{number}"))
        is_shared = stems[str(name.with_suffix("")).casefold()] > 1
        path = folder / (f"{name}.png" if is_shared else name.with_suffix(".png"))
        paths.append(path)
        if path.exists() and path.resolve() in inputs:
            raise InputError(f"{path} is one of the inputs, so it is not replaced. Give {flag} another folder.")
        require_replaceable(path)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{flag} takes a folder, and {folder} is a file.")
    return paths


def is_drawn_by_us(path: Path) -> bool:
    """Return whether `path` began as a picture from `predict`, even if it has been edited since."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return bool(image.info.get(MARK[0]) == MARK[1])
    except (OSError, Image.DecompressionBombError):
        return False


@contextlib.contextmanager
def saving_in(folder: Path) -> Iterator[Callable[[Image.Image, Path], None]]:
    """Yield a function `save(image, path)` for writing PNG files in `folder`.

    The files appear at their paths only when the `with` block ends without an error.
    """
    drafts: dict[Path, Path] = {}
    # One work folder for all: making one looks through everything that is in `folder`.
    with staging(folder / "drawings.png", single_file=True) as stage:

        def save(image: Image.Image, path: Path) -> None:
            save_png(image, drafts.setdefault(path, stage.root / str(len(drafts))))

        yield save
        # The user may have saved a file there while the model ran.
        for path in drafts:
            require_replaceable(path)
        for path, draft in drafts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(path)
            mark_as_ours(path)
