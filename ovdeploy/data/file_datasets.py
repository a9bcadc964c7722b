"""Turns a list of files with their labels into a dataset, and checks such lists."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.folders import short_name
from ovdeploy.data.options import DataOptions
from ovdeploy.errors import InputError, first_few
from ovdeploy.modalities.base import Modality
from ovdeploy.modalities.image import Geometry
from ovdeploy.runtime.read_ahead import PHOTO_BYTES, ThreadQuota, read_ahead
from ovdeploy.tasks.samples import Sample

# Data sets seldom have a larger share of empty images.
_MOST_BARE_SHARE = 0.1
# This many images may lack a label file in a data set of any size.
_FEW_BARE = 2
# A file, and its target or a function that makes the target once the image's size is known.
Entry = tuple[Path, Any]
# The name of each file's group.
Groups = Mapping[Path, str | None]


def file_dataset(
    entries: Sequence[Entry], encoder: Encoder, options: DataOptions, groups: Groups | None = None
) -> Indexed:
    """Return a dataset that encodes each entry's file as it is read, and pairs it with the entry's label.

    `groups` gives each file's group, for a source that knows it better than the file's folder tells.
    """
    require_files(encoder.modality)
    if groups is None and groups_by_folder(options):
        top = Path(os.path.commonpath([path.absolute().parent for path, _ in entries]))
        groups = {path: "/".join(path.absolute().relative_to(top).parts[:-1]) or None for path, _ in entries}
    if options.get("skip_bad"):
        entries = [entries[index] for index in readable([path for path, _ in entries], encoder)]

    def load(index: int) -> Sample:
        path, target = entries[index]
        try:
            encoded = encoder(path)
        except InputError as error:
            raise InputError(f"{error} Repair or remove it, or pass --skip-bad.") from error
        target = target(encoded.context) if callable(target) else target
        return Sample.of(encoded, target, str(path), groups.get(path) if groups else None)

    return Indexed(len(entries), load, threads=_threads_for([path for path, _ in entries]))


def groups_by_folder(options: DataOptions) -> bool:
    """Tell whether the user asked for the files of each folder to be one group."""
    return str(options.get("group_by")).strip().lower() == "folder"


def _threads_for(images: Sequence[Any]) -> int:
    """Return how many threads should decode these items: several for large photos, and otherwise one."""
    sizes = []
    for image in images[:: len(images) // 8 + 1]:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(Path(image).stat().st_size if isinstance(image, str | os.PathLike) else 0)
    return ThreadQuota().decoders if sum(sizes) > PHOTO_BYTES * len(sizes) else 1


def require_files(modality: Modality) -> None:
    """Raise InputError if the model's inputs are not read from files of their own, as texts are not."""
    if not modality.suffixes:
        raise InputError(
            f"The data is a set of files, but the model takes {modality.kind}. Give it a CSV, TSV or JSON Lines file."
        )


def readable(items: Sequence[Any], encoder: Encoder) -> list[int]:
    """Return the positions of the items that `encoder` can read, and warn of the others. Raise InputError if it can
    read none.
    """

    def fault_of(item: Any) -> str | None:
        try:
            encoder(item)
        except InputError as error:
            return str(error)
        return None

    good = []
    bad = []
    kind = encoder.modality.plural
    faults = read_ahead(fault_of, items, _threads_for(items), lambda _: True)
    for index, fault in enumerate(journal.track(faults, f"Checking the {kind}", len(items))):
        if fault is None:
            good.append(index)
            continue
        journal.log.info("Skipped: %s", fault)
        item = items[index]
        bad.append(short_name(Path(item)) if isinstance(item, str | os.PathLike) else f"input {index}")
    if not good:
        raise InputError(f"None of the {len(bad)} {kind} can be read ({first_few(bad)}).")
    if bad:
        journal.warn(f"Skipped {len(bad)} unreadable {kind[:-1]}(s): {first_few(bad)}.")
    return good


def require_most_labelled(images: Sequence[Path], files: Sequence[Path | None], where: Path) -> None:
    """Raise InputError if more than a tenth of the images, and more than two, lack a label file.

    `files` holds each image's label file, or None. If fewer lack one, tell the user that those images are taken to hold
    no objects.
    """
    bare = [short_name(image) for image, file in zip(images, files, strict=True) if not (file and file.is_file())]
    if len(bare) > max(_MOST_BARE_SHARE * len(images), _FEW_BARE):
        raise InputError(
            f"{len(bare):,} of the {len(images):,} images of {where} have no label file: {first_few(bare, 3)}. Remove "
            "those that are not labelled yet, and give an empty label file to those that show no objects."
        )
    if bare:
        journal.assume(f"the {len(bare):,} image(s) without a label file hold no objects")


def checked_against_size(target: Any, written: tuple[Any, Any], where: str) -> Any:
    """Wrap a label in a function that takes the loaded image's geometry, checks its size and returns the label.

    That function raises InputError if the size differs from `written`, the width and height in the annotation. If the
    annotation gives no size, `target` is returned as it is.
    """
    return functools.partial(_at_size, target, written, where) if all(written) else target


def _at_size(target: Any, written: tuple[Any, Any], where: str, geometry: Geometry) -> Any:
    """Return an image's label, calling `target` with the geometry if it is a function. Raise InputError if the image's
    width and height differ from `written`, the size at which it was labelled.
    """
    height, width = geometry.original
    if (width, height) != written:
        raise InputError(
            f"{where} was labelled at {written[0]}×{written[1]} pixels, and upright it is {width}×{height}, so its "
            "boxes would miss. Use the images that were labelled; or if the boxes do fit, correct that size."
        )
    return target(geometry) if callable(target) else target
