"""Reads files as a dataset: a list of them with their targets, or a folder for each class."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.folders import children, files_below, is_item_file, note_ignored, short_name
from ovdeploy.data.labels import indices_by_name, match_classes
from ovdeploy.data.options import DataOptions
from ovdeploy.errors import InputError, first_few
from ovdeploy.modalities.base import Encoder, Modality
from ovdeploy.runtime.read_ahead import PHOTO_BYTES, ThreadQuota, read_ahead
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import ClassIndex, LabelSet, Sample

# Where CVAT and Roboflow put the images that have no class.
_NO_CLASS = ("no_label", "unlabeled", "unlabelled")
# A file, and its target or a function that makes the target once the image's size is known.
Entry = tuple[Path, Any]


def file_dataset(
    entries: Sequence[Entry], encoder: Encoder, options: DataOptions, groups: Mapping[Path, str | None] | None = None
) -> Indexed:
    """`groups` is for a source that knows each file's group better than its folder tells."""
    _require_files(encoder.modality)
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
    return str(options.get("group_by")).strip().lower() == "folder"


def _threads_for(images: Sequence[Any]) -> int:
    sizes = []
    for image in images[:: len(images) // 8 + 1]:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(Path(image).stat().st_size if isinstance(image, str | os.PathLike) else 0)
    return ThreadQuota().decoders if sum(sizes) > PHOTO_BYTES * len(sizes) else 1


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

    good, bad, kind = [], [], encoder.modality.plural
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


def open_class_folders(root: Path, encoder: Encoder, options: DataOptions, *, labelled: bool) -> Indexed:
    """Subfolders are classes, as for torchvision's ImageFolder; a folder without any has no labels."""
    modality, (folders, loose) = encoder.modality, children(root)
    _require_files(modality)
    by_class = {folder.name: list(files_below(folder)) for folder in folders}
    classed = [(path, name) for name, paths in by_class.items() for path in paths if is_item_file(path.name, modality)]
    unclassed = [path for path in loose if is_item_file(path.name, modality)]
    if not classed and not unclassed:
        raise InputError(
            f"{root} holds no {modality.plural} ({', '.join(sorted(modality.suffixes))}). "
            "Put them in one subfolder for each class, or directly in it if they have no labels."
        )
    note_ignored((path for paths in by_class.values() for path in paths), modality)
    if not classed or not labelled or Task.of(encoder.manifest).label_type not in (ClassIndex, LabelSet):
        paths = unclassed + [path for path, _ in classed]
        return file_dataset([(path, None) for path in paths], encoder, options)
    if encoder.manifest.labels or len(by_class) != encoder.manifest.class_count:
        for name in [n for n in by_class if n.lower() in _NO_CLASS and not indices_by_name([n], encoder.manifest)]:
            unclassed += [path for path in by_class.pop(name) if is_item_file(path.name, modality)]
            classed = [(path, own) for path, own in classed if own != name]
    if not classed:
        return file_dataset([(path, None) for path in unclassed], encoder, options)
    if unclassed:
        journal.warn(
            f"Left out {len(unclassed)} {modality.kind}(s) in no class folder: {first_few(p.name for p in unclassed)}."
        )
    if empty := sorted(by_class.keys() - {name for _, name in classed}):
        journal.note(f"{len(empty)} class folder(s) hold no {modality.plural}: {first_few(empty)}")
    # An empty folder keeps its place in the order only if it is one of the model's classes.
    complete = len(by_class) == encoder.manifest.class_count
    match = match_classes(by_class if complete else (name for _, name in classed), encoder.manifest, str(root))
    # One patient may have a folder in each class's.
    below = {path: path.relative_to(root).parts[1:-1] for path, _ in classed if groups_by_folder(options)}
    groups = {path: parts[0] if parts else None for path, parts in below.items()}
    dataset = file_dataset([(path, match.indices[name]) for path, name in classed], encoder, options, groups)
    dataset.class_names = match.learned_names
    return dataset
