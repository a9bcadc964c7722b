"""Datasets of image files: class folders, a flat folder, or any list of files with targets."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.preprocessing import ImagePreprocessing
from ovdeploy.data.dataset import Indexed, Sample
from ovdeploy.data.files import IMAGE_SUFFIXES, children, files_below, is_image, note_ignored, short_name
from ovdeploy.data.labels import match_classes
from ovdeploy.errors import InputError, first_few
from ovdeploy.runtime.devices import usable_cpus
from ovdeploy.runtime.encoding import Encoder
from ovdeploy.runtime.images import load_image
from ovdeploy.runtime.read_ahead import read_ahead

# A file, and its target or a function that makes the target once the image's size is known.
Entry = tuple[Path, Any]
# Smaller files take more of Python's time than of the decoder's, so threads would only wait for each other.
_PHOTO_BYTES, _MOST_THREADS = 8000, 8


def image_dataset(entries: Sequence[Entry], encoder: Encoder, *, skip_bad: bool) -> Indexed:
    if not isinstance(encoder.require_preprocessing(), ImagePreprocessing):
        raise InputError("The data holds images, but the model takes text. Give it a CSV, TSV or JSON Lines file.")
    if skip_bad:
        entries = [entries[index] for index in readable([path for path, _ in entries])]

    def load(index: int) -> Sample:
        path, target = entries[index]
        try:
            encoded = encoder(path)
        except InputError as error:
            raise InputError(f"{error} Repair or remove it, or pass --skip-bad.") from error
        target = target(encoded.geometry) if callable(target) else target
        return Sample(encoded.inputs, target, encoded.geometry, str(path))

    return Indexed(len(entries), load, threads=_threads_for([path for path, _ in entries]))


def _threads_for(images: Sequence[Any]) -> int:
    sizes = []
    for image in images[:: len(images) // 8 + 1]:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(Path(image).stat().st_size if isinstance(image, str | os.PathLike) else 0)
    return min(usable_cpus(), _MOST_THREADS) if sum(sizes) > _PHOTO_BYTES * len(sizes) else 1


def _fault_of(image: Any) -> str | None:
    try:
        load_image(image)
    except InputError as error:
        return str(error)
    return None


def readable(images: Sequence[Any]) -> list[int]:
    """The positions of the images that can be decoded. The others are reported."""
    good, bad = [], []
    faults = read_ahead(_fault_of, images, _threads_for(images), lambda _: True)
    for index, fault in enumerate(journal.track(faults, "Checking the images", len(images))):
        if fault is None:
            good.append(index)
            continue
        journal.log.info("Skipped: %s", fault)
        image = images[index]
        bad.append(short_name(Path(image)) if isinstance(image, str | os.PathLike) else f"input {index}")
    if not good:
        raise InputError(f"None of the {len(bad)} images can be read ({first_few(bad)}).")
    if bad:
        journal.warn(f"Skipped {len(bad)} unreadable image(s): {first_few(bad)}.")
    return good


def open_image_folder(root: Path, encoder: Encoder, *, labelled: bool, skip_bad: bool) -> Indexed:
    """Subfolders are classes, as for torchvision's ImageFolder; a folder without any has no labels."""
    folders, loose = children(root)
    by_class = {folder.name: list(files_below(folder)) for folder in folders}
    classed = [(path, name) for name, paths in by_class.items() for path in paths if is_image(path.name)]
    unclassed = [path for path in loose if is_image(path.name)]
    if not classed and not unclassed:
        raise InputError(
            f"{root} holds no images ({', '.join(sorted(IMAGE_SUFFIXES))}). "
            "Put them in one subfolder for each class, or directly in it if they have no labels."
        )
    note_ignored(path for paths in by_class.values() for path in paths)
    if not classed or not labelled or encoder.manifest.task != "classification":
        paths = unclassed + [path for path, _ in classed]
        return image_dataset([(path, None) for path in paths], encoder, skip_bad=skip_bad)
    if unclassed:
        journal.warn(f"Left out {len(unclassed)} image(s) in no class folder: {first_few(p.name for p in unclassed)}.")
    if empty := sorted(by_class.keys() - {name for _, name in classed}):
        journal.note(f"{len(empty)} class folder(s) hold no images: {first_few(empty)}")
    # An empty folder keeps its place in the order only if it is one of the model's classes.
    complete = len(by_class) == encoder.manifest.class_count
    match = match_classes(by_class if complete else (name for _, name in classed), encoder.manifest, str(root))
    dataset = image_dataset([(path, match.indices[name]) for path, name in classed], encoder, skip_bad=skip_bad)
    dataset.class_names = match.learned_names
    return dataset
