"""Finds the folder that holds a split's samples, and the labelling tools' exports in a folder."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.folders import TARGET_WORDS, children, is_item_file
from ovdeploy.data.labels import indices_by_name
from ovdeploy.data.split_names import FOR_CALIBRATING, check_split, choose_split, split_of
from ovdeploy.tasks.answers import answers_in_pixels
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.label_reading import takes_masks
from ovdeploy.tasks.samples import Objects

_TABLES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".parquet")
_TOOL_EXPORT = re.compile(rb'(?s)<annotations>|\A[^{]*\[\s*\{.*"(annotations|annotation_id|rle|polygonlabels)"\s*:')
_COCO_EXPORT = re.compile(rb'"(images|annotations)"\s*:\s*\[\s*\{|"supercategory"')
# A folder with more JSON and XML files than this has one for each image, and no export.
_MOST_EXPORTS = 8
# How much of a file is searched for the marks of an export.
_EXPORT_START_BYTES = 65536
# Words that leave a split's name a split's, as in training_set or val_images.
_FILLERS = frozenset({"set", "sets", "split", "data", "dataset", "image", "images", "img", "imgs", "dir", "samples"})


def tool_exports(files: Sequence[Path], task: Task) -> list[Path]:
    """Return those of `files` that look like a labelling tool's export: CVAT's XML, Label Studio's JSON or, for a
    segmenter, COCO's JSON. Return none if there are so many JSON and XML files that each must be one image's.
    """
    candidates = [file for file in files if file.suffix.lower() in (".json", ".xml")]
    found = []
    if len(candidates) > _MOST_EXPORTS:
        return []
    for file in candidates:
        with contextlib.suppress(OSError), file.open("rb") as opened:
            # An export in UTF-16 must be found too, so that reading it can say how to save it.
            start = opened.read(_EXPORT_START_BYTES).replace(b"\0", b"")
            if _TOOL_EXPORT.search(start) or (takes_masks(task) and _COCO_EXPORT.search(start)):
                found.append(file)
    return found


def descend(folder: Path, manifest: Manifest, preferred: Sequence[str]) -> Path:
    """Return the folder at or below `folder` that holds the samples.

    Go down into a lone subfolder that is no class, and into the folder of the first of the `preferred` splits that is
    there. Raise MissingSplitError if the data has splits, but none that may be used.
    """
    start = folder
    seen = set()
    while folder.resolve() not in seen:
        seen.add(folder.resolve())
        folders, files = children(folder)
        names = [path.name for path in folders]
        has_images = any(is_item_file(path.name, manifest.modality) for path in files)
        splits = _splits_among(folders, manifest, has_images=has_images)
        split = choose_split([name for name in splits if not _holds_targets(name, splits)], preferred)
        if split:
            check_split(split, preferred, folder)
            folder /= split
        elif not has_images and _only_wraps(names, files, manifest):
            folder = folders[0]
    if folder != start:
        journal.note(f"Using {folder}")
    return folder


def _splits_among(folders: list[Path], manifest: Manifest, *, has_images: bool) -> list[str]:
    """Return the names of the folders that are splits, and not classes with names such as train or test_tube."""
    named = [path for path in folders if split_of(path.name) and not indices_by_name([path.name], manifest)]
    words = {path: set(re.findall(r"[^\W\d_]+", path.name.lower())) - {*FOR_CALIBRATING, *_FILLERS} for path in folders}
    enough = 1 if len(folders) == 1 and not has_images else 2

    def are_several(paths: Iterable[Path]) -> bool:
        return len({split_of(path.name) for path in paths}) >= enough

    if not are_several(named):
        return []
    is_evident = (
        answers_in_pixels(Task.of(manifest))
        or are_several(path for path in named if not words[path])
        # As in seg_train, seg_test and seg_pred.
        or (len(folders) > 1 and set.intersection(*words.values()))
        or (
            (len(named) == len(folders) or len(folders) != manifest.class_count)
            and are_several(path for path in named if not _is_only_items(path))
        )
    )
    return [path.name for path in named] if is_evident else []


def _is_only_items(folder: Path) -> bool:
    """Tell whether a folder has no subfolders and no table, which makes it more likely a class than a split."""
    folders, files = children(folder)
    return not folders and not any(file.suffix.lower() in (*_TABLES, ".npz") for file in files)


def _holds_targets(name: str, splits: list[str]) -> bool:
    """Tell whether a split's folder holds the labels of another, as val_masks does beside val_images."""
    others = (other for other in splits if split_of(other) == split_of(name))
    return bool(TARGET_WORDS.search(name)) and not all(map(TARGET_WORDS.search, others))


def _only_wraps(names: list[str], files: list[Path], manifest: Manifest) -> bool:
    """Tell whether a folder with the subfolders `names` and these files merely wraps one subfolder: that subfolder is
    no class, and none of the files lists samples.
    """
    listings = (".json",) if Task.of(manifest).label_type is Objects else _TABLES
    has_listing = any(file.suffix.lower() in listings for file in files) or tool_exports(files, Task.of(manifest))
    return len(names) == 1 and not (has_listing or names[0].isdecimal() or indices_by_name(names, manifest))
