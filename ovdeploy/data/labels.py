"""Matches the class names in the data with the model's classes, or says why that cannot be done."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.errors import InputError, first_few
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.coco_classes import OTHER_SPELLINGS
from ovdeploy.tasks.samples import Objects

# What tools write where the user gave no name.
_NO_NAME = re.compile(r"((class|label|category)[ _-]?)?[0-9]*", re.IGNORECASE)

_BACKGROUND = ("background", "bg", "void", "unlabeled", "unlabelled", "none")


@dataclass(frozen=True)
class ClassMatch:
    """The model's class index for each class name in the data."""

    indices: dict[str, int]
    # The data's names in class order, where the model had none.
    learned_names: tuple[str, ...] | None = None


def match_classes(found: Iterable[str], manifest: Manifest, where: str) -> ClassMatch:
    """Return the model's class index for each class name `found` in the data.

    The names are matched with the model's labels; else read as indices, if they are numbers; else numbered in sorted
    order. Raise InputError if none of these fits the model.
    """
    names = sorted(set(found))
    known = indices_by_name(names, manifest)
    count = manifest.class_count
    if len(known) == len(names):
        return ClassMatch(known)
    if all(name.isdecimal() for name in names) and (count is None or max(map(int, names)) < count):
        if names != sorted(names, key=int):
            journal.assume("the numbered classes in the data are class indices, not names sorted as text")
        return ClassMatch({name: int(name) for name in names})
    in_order = {name: index for index, name in enumerate(names)}
    if count in (None, len(names)) and all(in_order[name] == index for name, index in known.items()):
        # A model that takes any classes has no order of its own to get wrong.
        if count is not None:
            journal.assume(f"the data's class names, sorted, are the model's classes in order: {first_few(names, 3)}")
        return ClassMatch(in_order, None if manifest.labels else tuple(names))
    if manifest.labels:
        problem = (
            f"{first_few(name for name in names if name not in known)} match no single label of the model "
            f"({first_few(manifest.labels)}). Name them by its labels or by class index"
        )
    else:
        problem = (
            "the model has no label names to match them by. Export it with --labels FILE, or name them by class index"
        )
    raise InputError(f"{where} has {len(names)} classes and the model has {count}, and {problem}.")


def match_pixel_classes(
    names: Sequence[str], manifest: Manifest, where: str, used: Collection[str] | None = None
) -> ClassMatch:
    """Match the classes of a segmenter's data, given in the data's order, with the model's classes.

    In the result, "" stands for the pixels in no region, and the pixels of a name without an index are to be ignored.
    Only the names in `used`, if it is given, must match.
    """
    known = indices_by_name(names, manifest)
    labels = manifest.labels or ()
    count = manifest.class_count
    backgrounds = [name for name in names if name not in known and _plain(name) in _BACKGROUND]
    objects = [name for name in names if name not in backgrounds]
    if known and all(name in known for name in objects if used is None or name in used):
        own = [index for index, label in enumerate(labels) if _plain(label) in _BACKGROUND]
        if not own and set(range(len(labels))) - set(known.values()) == {0}:
            journal.assume(f"the model's first class, '{labels[0]}', is the background")
            own = [0]
        if not own:
            journal.assume("the pixels in no region are ignored, since the model has no class called background")
        return ClassMatch(dict.fromkeys(("", *backgrounds), own[0]) | known if own else known)
    orders = ([*names] if backgrounds else ["background", *names], objects)
    order = next((order for order in orders if count in (None, len(order))), None)
    if order is None or any(order.index(name) != index for name, index in known.items()):
        unknown = first_few(name for name in objects if name not in known)
        problem = f"{unknown} match none of its labels ({first_few(labels)})" if labels else "it has no label names"
        raise InputError(
            f"{where} has {len(objects)} classes beside the background, the model has {count}, and {problem}. "
            "Export the model with --labels, and use those names."
        )
    journal.assume(f"the model's classes are, in order, {first_few(order, 4)} (name them with --labels)")
    indices = {name: index for index, name in enumerate(order)}
    if order is orders[0]:
        indices[""] = indices[backgrounds[0] if backgrounds else "background"]
    return ClassMatch(indices, None if labels else tuple(order))


def are_placeholders(names: Iterable[str]) -> bool:
    """Tell whether none of these class names says more than a number, as LABEL_0 does not."""
    return all(_NO_NAME.fullmatch(name) for name in names)


def has_background(names: Iterable[str]) -> bool:
    """Tell whether one of these class names means the background."""
    return any(_plain(name) in _BACKGROUND for name in names)


def match_numbered_classes(
    used: Collection[int], names: Mapping[int, str], manifest: Manifest, where: object
) -> dict[int, int]:
    """Return the model's class index for each class number in `used`, which are those that the annotations use.

    `names` gives the data's name for each number. Classes are matched by name where both the data and the model have
    names, and otherwise by number. Raise InputError if they do not fit the model.
    """
    own = {number: names.get(number, "") for number in used}
    by_name = indices_by_name(own.values(), manifest)
    count = manifest.class_count
    if all(name in by_name for name in own.values()):
        return {number: by_name[name] for number, name in own.items()}
    unknown = first_few(name or number for number, name in own.items() if name not in by_name)
    if not (are_placeholders(own.values()) or are_placeholders(manifest.labels or ())):
        raise InputError(
            f"The classes {unknown} in {where} match no label of the model ({first_few(manifest.labels or ())}). "
            "Rename them, or export the model with --labels."
        )
    if not all(isinstance(number, int) for number in used):
        raise InputError(f"The classes {unknown} in {where} have no numbers. Export the model with --labels.")
    if count == len(names) and max(names) >= count and names.keys() >= set(used):
        journal.assume(f"the {count} classes in the annotations, in the order of their numbers, are the model's")
        return {number: index for index, number in enumerate(sorted(names))}
    if count and max(used) >= count:
        raise InputError(
            f"{where} has the class {max(used)}, and the model's classes are 0 to {count - 1}. Check that they belong "
            "together; with --labels, classes are matched by name."
        )
    journal.assume("the class numbers in the annotations are the model's own")
    return {number: number for number in used}


def indices_by_name(names: Iterable[str], manifest: Manifest) -> dict[str, int]:
    """Return the model's class index for each name that matches exactly one class, and leave out the other names.

    A name may be a class's label, id or synonym. Without an exact match, letter case and separators are ignored.
    """
    exact: dict[str, set[int]] = defaultdict(set)
    loose: dict[str, set[int]] = defaultdict(set)
    for labels in (manifest.labels, manifest.label_ids):
        for index, label in enumerate(labels or ()):
            exact[label].add(index)
            for synonym in (label, *label.split(", ")):
                loose[_plain(synonym)].add(index)
    if Task.of(manifest).label_type is Objects:
        for spelling, name in OTHER_SPELLINGS.items():
            loose.setdefault(spelling, loose[name])
    matches = {name: exact.get(name) or loose.get(_plain(name), set()) for name in names}
    return {name: min(indices) for name, indices in matches.items() if len(indices) == 1}


def _plain(name: str) -> str:
    # macOS stores file names decomposed.
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()
