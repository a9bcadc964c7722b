"""Data in folders: finding the files and the right split."""

from __future__ import annotations

import contextlib
import glob
import itertools
import operator
import os
import re
import urllib.parse
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.folder import Manifest
from ovdeploy.data.labels import indices_by_name
from ovdeploy.errors import InputError, choose, first_few
from ovdeploy.modalities.base import MODALITIES, Modality
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import Objects

_LITTER = frozenset({"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir"})
_TABLES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".parquet")
_TOOL_EXPORT = re.compile(rb'(?s)<annotations>|\A[^{]*\[\s*\{.*"(annotations|annotation_id|rle|polygonlabels)"\s*:')
_COCO_EXPORT = re.compile(rb'"(images|annotations)"\s*:\s*\[\s*\{|"supercategory"')
_MOST_EXPORTS, _EXPORT_START_BYTES = 8, 65536
# Each split, with the words for it.
SPLITS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev", "eval"),
    "test": ("test", "testing"),
    "calibration": ("calibration", "calib"),
}
_HELD_OUT = SPLITS["val"] + SPLITS["test"]
_TRAINING = SPLITS["train"]
FOR_EVALUATION = _HELD_OUT + _TRAINING
FOR_TRAINING = _TRAINING + _HELD_OUT
# Words that leave a split's name a split's, as in training_set or val_images.
_FILLERS = frozenset({"set", "sets", "split", "data", "dataset", "image", "images", "img", "imgs", "dir", "samples"})
# What the folders of masks and other targets are called.
TARGET_WORDS = re.compile(
    "masks?|labels?|annot(ations?)?|ann|gt|segmentation(class)?|segs?|targets?|ground.?truths?", re.IGNORECASE
)
# What the folders of a detector's images are called.
IMAGE_FOLDERS = ("images", "jpegimages")
FOR_CALIBRATING = SPLITS["calibration"] + FOR_TRAINING


class MissingSplitError(InputError):
    """The data has splits, but not the one that is needed."""


def is_item_file(name: str, modality: Modality | None = None) -> bool:
    """Whether a file's ending is one that `modality` reads; an image's, for a model that reads no files."""
    readers = [modality] if modality and modality.suffixes else [m for m in MODALITIES.values() if m.is_image_like]
    return any(name[name.rfind(".") :].lower() in reader.suffixes for reader in readers)


def children(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's subfolders and files, sorted by name, without hidden files and desktop litter."""
    try:
        with os.scandir(folder) as listing:
            entries = [e for e in listing if not e.name.startswith(".") and e.name.lower() not in _LITTER]
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}.") from error
    entries.sort(key=lambda entry: entry.name)
    return [folder / e.name for e in entries if e.is_dir()], [folder / e.name for e in entries if not e.is_dir()]


def files_below(folder: Path, _ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    real = folder.resolve()
    if real in _ancestors:
        return
    folders, files = children(folder)
    yield from files
    for subfolder in folders:
        yield from files_below(subfolder, (*_ancestors, real))


def images_below(folder: Path, modality: Modality | None = None) -> list[Path]:
    return [path for path in files_below(folder) if is_item_file(path.name, modality)]


def note_ignored(files: Iterable[Path], modality: Modality) -> None:
    """Tell of those that are not read; some may be meant to be, as .heic files are."""
    if others := [short_name(path) for path in files if not is_item_file(path.name, modality)]:
        journal.note(
            f"Ignoring {len(others)} file(s) without a known {modality.kind} extension: {first_few(others, 3)}"
        )


def short_name(path: Path) -> str:
    """Enough to find a file by, since names recur in class folders, yet no absolute path."""
    return Path(path.parent.name, path.name).as_posix()


def locate(written: str, folder: Path, modality: Modality | None = None) -> Path:
    """The file that a table or an annotation in `folder` names, with Windows separators too."""
    name = written.replace("\\", "/")
    places = [folder / written, folder / name, folder / "images" / name, Path(name)]
    if not is_item_file(name, modality):
        usual = sorted(modality.suffixes) if modality and not modality.is_image_like else (".jpg", ".png", ".jpeg")
        places += [Path(f"{place}{suffix}") for place in places[1:3] for suffix in usual]
    return next((path for path in places if os.path.isfile(path)), folder / name)  # noqa: PTH113


def locate_all(written: Sequence[str], listing: Path, modality: Modality | None = None) -> list[Path]:
    """The files that `listing` names. A labelling tool writes where they were on its server, so they may be sought."""
    files = [locate(name, listing.parent, modality) for name in written]
    if any(map(os.path.isfile, files)):
        return files
    is_inside = listing.absolute().parent.name.lower() == "annotations"
    root, split = Path(os.path.normpath(listing.parent / (".." if is_inside else "."))), split_of(listing.stem)
    by_name = defaultdict(list)
    with contextlib.suppress(InputError):
        for file in images_below(root, modality):
            own = {split_of(part) for part in file.parent.relative_to(root).parts} - {None}
            if not split or not own or split in own:
                by_name[file.name].append(file)
    found = {name: _likeliest(name, by_name, split, root) for name in written}
    matches = [file for file in found.values() if file]
    if matches and len(set(matches)) == len(matches):
        journal.assume(
            f"the files that {listing.name} lists are those of the same names, such as {short_name(matches[0])}"
        )
        return [found[name] or file for name, file in zip(written, files, strict=True)]
    if written and re.match(r"\w+://|/data/(upload|local-files)/", written[0]):
        raise InputError(
            f"{listing} names its images by their place on a server, such as {written[0]}, and nothing is downloaded. "
            f"Copy them into {root}, or a folder in it, each under its own name."
        )
    return files


def _likeliest(written: str, by_name: Mapping[str, list[Path]], split: str | None, root: Path) -> Path | None:
    """The one file whose path ends most like `written`."""
    # Label Studio names a local file in the query, and puts eight hexadecimal digits before an upload's name.
    path = re.sub(r"^.*[?&]d=|[?&]\w[\w-]*=.*$", "", written).replace("\\", "/")
    for parts in (path.split("/"), urllib.parse.unquote(path).split("/")):
        scores = {
            file: (
                sum(itertools.takewhile(bool, map(operator.eq, parts[::-1][1:], file.parts[::-1][1:]))),
                split is not None and split in map(split_of, file.parts[:-1]),
            )
            for file in by_name.get(parts[-1]) or by_name.get(re.sub("^[0-9a-f]{8}-", "", parts[-1]), [])
            if not _contradicts(parts[:-1], file.parent.relative_to(root).parts)
        }
        best = [file for file in scores if scores[file] == max(scores.values())]
        if best:
            return best[0] if len(best) == 1 else None
    return None


def _contradicts(written: Sequence[str], found: Sequence[str]) -> bool:
    """Say whether a file's folders show that it is not the one written: it is another split's, or it is its mask."""
    splits = [{split_of(folder) for folder in folders} - {None} for folders in (written, found)]
    has_masks = [any(re.fullmatch("(?i)masks?|gt", folder) for folder in folders) for folders in (written, found)]
    return bool(all(splits) and not splits[0] & splits[1]) or (has_masks[1] and not has_masks[0] and bool(written))


def tool_exports(files: Sequence[Path], task: Task) -> list[Path]:
    """Those that begin as CVAT's XML or Label Studio's JSON does, or for a segmenter as COCO's."""
    candidates, found = [file for file in files if file.suffix.lower() in (".json", ".xml")], []
    # More of them are one for each image.
    for file in candidates if len(candidates) <= _MOST_EXPORTS else ():
        with contextlib.suppress(OSError), file.open("rb") as opened:
            # An export in UTF-16 must be found too, so that reading it can say how to save it.
            start = opened.read(_EXPORT_START_BYTES).replace(b"\0", b"")
            if _TOOL_EXPORT.search(start) or (task.for_masks() and _COCO_EXPORT.search(start)):
                found.append(file)
    return found


def split_of(name: str) -> str | None:
    """The split that a name such as `val`, `seg_test` or `train2017` stands for."""
    return next((word for word in re.findall("[a-z]+", name.lower()) if word in FOR_CALIBRATING), None)


def words_for_split(name: str) -> tuple[str, ...]:
    """Return the words for the split that --split names."""
    word = choose("split", name, FOR_CALIBRATING)
    return next(words for words in SPLITS.values() if word in words)


def choose_split(names: Iterable[str], preferred: Sequence[str]) -> str | None:
    """Return the name of the most preferred split. One that --split asked for must be there, if any split is."""
    # Of `test` and `test_small`, the plainer name is the split.
    present = {split_of(name): name for name in sorted(names, key=len, reverse=True)}
    chosen = next((present[split] for split in preferred if split in present), None)
    others = sorted(name for split, name in present.items() if split)
    if chosen is None and others and preferred in SPLITS.values():
        raise MissingSplitError(f"--split asks for {preferred[0]}, and the data has only {first_few(others)}.")
    return chosen


def check_split(name: str, preferred: Sequence[str], where: Path) -> None:
    """Refuse a split that is not the one asked for, or that is the training split where a score is wanted."""
    # CVAT calls its folder this whatever the images are for.
    split = None if name == "obj_train_data" else choose_split([name], preferred)
    if split and split_of(split) in _TRAINING and preferred == FOR_EVALUATION:
        raise MissingSplitError(
            f"{where} has only a training split ({name}), and a model does better on the samples that it was trained "
            "on than on new ones. Give validation data; or to use these samples all the same, pass --split train."
        )


def file_of_split(files: Sequence[Path], preferred: Sequence[str]) -> Path | None:
    name = choose_split((file.name for file in files), preferred)
    return next((file for file in files if file.name == name), None)


def choose_file(files: Sequence[Path], folder: Path, preferred: Sequence[str]) -> Path:
    """The only data file of `folder`, or that of a preferred split."""
    if file := (files[0] if len(files) == 1 else file_of_split(files, preferred)):
        check_split(file.stem, preferred, folder)
        return file
    raise InputError(f"{folder} holds several data files ({first_few(one.name for one in files)}); name one.")


def descend(folder: Path, manifest: Manifest, preferred: Sequence[str]) -> Path:
    """The folder that holds the samples."""
    start, seen = folder, set()
    while (real := folder.resolve()) not in seen:
        seen.add(real)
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
    """Those that are splits. Classes may be called train, bullet_train or test_tube too."""
    named = [path for path in folders if split_of(path.name) and not indices_by_name([path.name], manifest)]
    words = {path: set(re.findall(r"[^\W\d_]+", path.name.lower())) - {*FOR_CALIBRATING, *_FILLERS} for path in folders}
    enough = 1 if len(folders) == 1 and not has_images else 2

    def are_several(paths: Iterable[Path]) -> bool:
        return len({split_of(path.name) for path in paths}) >= enough

    if not are_several(named):
        return []
    is_evident = (
        Task.of(manifest).answers_in_pixels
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
    """As a class's folder is. A split has classes or a table in it."""
    folders, files = children(folder)
    return not folders and not any(file.suffix.lower() in (*_TABLES, ".npz") for file in files)


def _holds_targets(name: str, splits: list[str]) -> bool:
    """As val_masks does, beside val_images."""
    others = (other for other in splits if split_of(other) == split_of(name))
    return bool(TARGET_WORDS.search(name)) and not all(map(TARGET_WORDS.search, others))


def _only_wraps(names: list[str], files: list[Path], manifest: Manifest) -> bool:
    """Whether a folder has nothing to offer but one subfolder that is not a class."""
    listings = (".json",) if Task.of(manifest).label_type is Objects else _TABLES
    has_listing = any(file.suffix.lower() in listings for file in files) or tool_exports(files, Task.of(manifest))
    return len(names) == 1 and not (has_listing or names[0].isdecimal() or indices_by_name(names, manifest))


def with_patterns_matched(items: Iterable[Any]) -> Iterator[Any]:
    """Windows' shells leave *.jpg to the program."""
    for item in items:
        is_pattern = isinstance(item, str) and not os.path.lexists(item) and ("*" in item or "?" in item)
        yield from (sorted(glob.glob(item.replace("[", "[[]"))) if is_pattern else ()) or [item]  # noqa: PTH207


def subfolder_named(folder: Path, names: Sequence[str]) -> Path | None:
    """Return the first subfolder that has one of these lower-case names, in any letter case."""
    return next((sub for sub in children(folder)[0] if sub.name.lower() in names), None)
