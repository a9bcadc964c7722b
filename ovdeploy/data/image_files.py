"""Datasets of image files: class folders, a flat folder, or any list of files with targets."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.files import children, files_below, is_item_file, note_ignored, short_name
from ovdeploy.data.labels import match_classes
from ovdeploy.errors import InputError, first_few
from ovdeploy.modalities.base import Encoder, Modality
from ovdeploy.runtime.devices import usable_cpus
from ovdeploy.runtime.read_ahead import read_ahead
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import Sample

# A file, and its target or a function that makes the target once the image's size is known.
Entry = tuple[Path, Any]
# Smaller files take more of Python's time than of the decoder's, so threads would only wait for each other.
_PHOTO_BYTES, _MOST_THREADS = 8000, 8


def file_dataset(entries: Sequence[Entry], encoder: Encoder, *, skip_bad: bool) -> Indexed:
    _require_files(encoder.modality)
    if skip_bad:
        entries = [entries[index] for index in readable([path for path, _ in entries], encoder)]

    def load(index: int) -> Sample:
        path, target = entries[index]
        try:
            encoded = encoder(path)
        except InputError as error:
            raise InputError(f"{error} Repair or remove it, or pass --skip-bad.") from error
        target = target(encoded.context) if callable(target) else target
        return Sample(encoded.inputs, target, encoded.context, str(path))

    return Indexed(len(entries), load, threads=_threads_for([path for path, _ in entries]))


def _threads_for(images: Sequence[Any]) -> int:
    sizes = []
    for image in images[:: len(images) // 8 + 1]:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(Path(image).stat().st_size if isinstance(image, str | os.PathLike) else 0)
    return min(usable_cpus(), _MOST_THREADS) if sum(sizes) > _PHOTO_BYTES * len(sizes) else 1


def _require_files(modality: Modality) -> None:
    if not modality.suffixes:
        raise InputError(
            f"The data is a set of files, but the model takes {modality.kind}. Give it a CSV, TSV or JSON Lines file."
        )


def readable(items: Sequence[Any], encoder: Encoder) -> list[int]:
    """The positions of the items that can be read. The others are reported."""

    def fault_of(item: Any) -> str | None:
        try:
            encoder(item)
        except InputError as error:
            return str(error)
        return None

    good, bad, kind = [], [], encoder.modality.kind
    faults = read_ahead(fault_of, items, _threads_for(items), lambda _: True)
    for index, fault in enumerate(journal.track(faults, f"Checking the {kind}s", len(items))):
        if fault is None:
            good.append(index)
            continue
        journal.log.info("Skipped: %s", fault)
        item = items[index]
        bad.append(short_name(Path(item)) if isinstance(item, str | os.PathLike) else f"input {index}")
    if not good:
        raise InputError(f"None of the {len(bad)} {kind}s can be read ({first_few(bad)}).")
    if bad:
        journal.warn(f"Skipped {len(bad)} unreadable {kind}(s): {first_few(bad)}.")
    return good


def open_class_folders(root: Path, encoder: Encoder, *, labelled: bool, skip_bad: bool) -> Indexed:
    """Subfolders are classes, as for torchvision's ImageFolder; a folder without any has no labels."""
    modality, (folders, loose) = encoder.modality, children(root)
    _require_files(modality)
    by_class = {folder.name: list(files_below(folder)) for folder in folders}
    classed = [(path, name) for name, paths in by_class.items() for path in paths if is_item_file(path.name, modality)]
    unclassed = [path for path in loose if is_item_file(path.name, modality)]
    if not classed and not unclassed:
        raise InputError(
            f"{root} holds no {modality.kind}s ({', '.join(sorted(modality.suffixes))}). "
            "Put them in one subfolder for each class, or directly in it if they have no labels."
        )
    note_ignored((path for paths in by_class.values() for path in paths), modality)
    if not classed or not labelled or Task.of(encoder.manifest).target_kind != "classes":
        paths = unclassed + [path for path, _ in classed]
        return file_dataset([(path, None) for path in paths], encoder, skip_bad=skip_bad)
    if unclassed:
        journal.warn(
            f"Left out {len(unclassed)} {modality.kind}(s) in no class folder: {first_few(p.name for p in unclassed)}."
        )
    if empty := sorted(by_class.keys() - {name for _, name in classed}):
        journal.note(f"{len(empty)} class folder(s) hold no {modality.kind}s: {first_few(empty)}")
    # An empty folder keeps its place in the order only if it is one of the model's classes.
    complete = len(by_class) == encoder.manifest.class_count
    match = match_classes(by_class if complete else (name for _, name in classed), encoder.manifest, str(root))
    dataset = file_dataset([(path, match.indices[name]) for path, name in classed], encoder, skip_bad=skip_bad)
    dataset.class_names = match.learned_names
    return dataset
