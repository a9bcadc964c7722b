"""Matches the class names in the data with the model's classes, or says why that cannot be done."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ovdeploy import journal
from ovdeploy.bundle.folder import Manifest
from ovdeploy.errors import InputError, first_few


@dataclass(frozen=True)
class ClassMatch:
    indices: dict[str, int]
    # The data's names in class order, where the model had none.
    learned_names: tuple[str, ...] | None = None


def match_classes(found: Iterable[str], manifest: Manifest, where: str) -> ClassMatch:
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


def indices_by_name(names: Iterable[str], manifest: Manifest) -> dict[str, int]:
    """The class of each name that is exactly one label, id or synonym of the model."""
    exact: dict[str, set[int]] = defaultdict(set)
    loose: dict[str, set[int]] = defaultdict(set)
    for labels in (manifest.labels, manifest.label_ids):
        for index, label in enumerate(labels or ()):
            exact[label].add(index)
            for synonym in (label, *label.split(", ")):
                loose[_plain(synonym)].add(index)
    matches = {name: exact.get(name) or loose.get(_plain(name), set()) for name in names}
    return {name: min(indices) for name, indices in matches.items() if len(indices) == 1}


def _plain(name: str) -> str:
    # macOS stores file names decomposed.
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()
