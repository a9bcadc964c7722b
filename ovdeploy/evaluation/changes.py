"""The classes and samples on which a candidate's answers differ most from the float model's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.evaluation.answers import Answer
from ovdeploy.evaluation.readings import CONFIDENT

_CLASSES, _SAMPLES = 10, 12
_NOTABLE_SHARE, _NOTABLE_OBJECTS = 0.15, 20
Pairs = Sequence[tuple[Answer, Answer]]


@dataclass(frozen=True)
class ClassChange:
    """`before` and `after` are counts, out of `total` where there is one."""

    label: str
    before: int
    after: int
    total: int | None


@dataclass(frozen=True)
class SampleChange:
    name: str
    before: str | None = None
    after: str | None = None
    truth: str | None = None
    # Such as "lost", "gained" or "12% of pixels".
    outcome: str = "changed"
    # Its image, as the bundle sees it.
    path: str | None = None
    sha256: str | None = None


@dataclass(frozen=True)
class Changes:
    compared: int
    # Samples with another answer; None for outputs that are plain numbers, which always differ a little.
    changed: int | None
    # What the classes' counts are of.
    counted: str | None
    classes: tuple[ClassChange, ...]
    samples: tuple[SampleChange, ...]


def changes_between(pairs: Pairs, manifest: Manifest) -> Changes:
    names = manifest.labels or ()

    def label(index: int) -> str:
        return names[index] if 0 <= index < len(names) else f"class {index}"

    if pairs[0][0].values.dtype.kind == "f":
        return _in_numbers(_alike(pairs))
    if manifest.task == "classification":
        return _in_classes(pairs, label)
    if manifest.task == "detection":
        return _in_objects(pairs, label)
    return _in_pixels(_alike(pairs), label)


def doubt_about_objects(pairs: Pairs) -> str | None:
    """mAP goes by the order of scores, so it hardly sees a detector that has become bolder or shyer all round."""
    before, after = (sum(answer.values.size for answer in side) for side in zip(*pairs, strict=True))
    if abs(after - before) < max(_NOTABLE_SHARE * before, _NOTABLE_OBJECTS):
        return None
    return (
        f"The result finds {after:,} objects with a score of {CONFIDENT} or more, where the float model finds "
        f"{before:,}. The metric hardly shows that: look at 'predict --draw', and choose your threshold anew."
    )


def _alike(pairs: Pairs) -> Pairs:
    return [(old, new) for old, new in pairs if old.values.shape == new.values.shape and old.values.size]


def _in_classes(pairs: Pairs, label: Callable[[int], str]) -> Changes:
    is_labelled = all(old.truth is not None for old, _ in pairs)
    total, before, after, flips = Counter[int](), Counter[int](), Counter[int](), []
    for old, new in pairs:
        was, now = int(old.values[0]), int(new.values[0])
        wanted = int(old.truth or 0) if is_labelled else was
        total[wanted] += 1
        before[wanted] += was == wanted
        after[wanted] += now == wanted
        if was != now:
            outcome = {was: "lost", now: "gained"}.get(wanted, "changed") if is_labelled else "changed"
            told = f"{label(was)} ({old.confidence:.0%})", f"{label(now)} ({new.confidence:.0%})"
            truth = label(wanted) if is_labelled else None
            flips.append((old.confidence + new.confidence, SampleChange(old.sample, *told, truth, outcome)))
    counted = "samples answered correctly" if is_labelled else "samples that keep the float model's class"
    return Changes(len(pairs), len(flips), counted, _most_moved(before, after, total, label), _largest(flips))


def _in_pixels(pairs: Pairs, label: Callable[[int], str]) -> Changes:
    total, kept, moved = Counter[int](), Counter[int](), []
    for old, new in pairs:
        total.update(old.values.tolist())
        kept.update(old.values[old.values == new.values].tolist())
        if share := float(np.mean(old.values != new.values)):
            moved.append((share, SampleChange(old.sample, outcome=f"{share:.1%} of pixels")))
    counted = "sampled pixels that keep the float model's class"
    return Changes(len(pairs), len(moved), counted, _most_moved(total, kept, total, label), _largest(moved))


def _in_objects(pairs: Pairs, label: Callable[[int], str]) -> Changes:
    before, after, moved = Counter[int](), Counter[int](), []
    for old, new in pairs:
        was, now = Counter(old.values.tolist()), Counter(new.values.tolist())
        before.update(was)
        after.update(now)
        if count := (was - now).total() + (now - was).total():
            told = f"{was.total()} object(s)", f"{now.total()} object(s)"
            moved.append((float(count), SampleChange(old.sample, *told, outcome=f"{count} differ")))
    counted = "objects found with confidence"
    return Changes(len(pairs), len(moved), counted, _most_moved(before, after, Counter(), label), _largest(moved))


def _in_numbers(pairs: Pairs) -> Changes:
    moved = []
    for old, new in pairs:
        error = float(np.sqrt(np.mean(np.square(old.values.astype(np.float64) - new.values))))
        if error > 0:
            moved.append((error, SampleChange(old.sample, outcome=f"RMS change {error:.3g}")))
    return Changes(len(pairs), None, None, (), _largest(moved))


def _most_moved(
    before: Counter[int], after: Counter[int], total: Counter[int], label: Callable[[int], str]
) -> tuple[ClassChange, ...]:
    """By count and not by share, where a class of one sample would always lead."""
    moved = [index for index in sorted({*before, *after}) if before[index] != after[index]]
    moved.sort(key=lambda index: (-abs(after[index] - before[index]), after[index] - before[index]))
    return tuple(ClassChange(label(i), before[i], after[i], total[i] or None) for i in moved[:_CLASSES])


def _largest(moved: list[tuple[float, SampleChange]]) -> tuple[SampleChange, ...]:
    return tuple(sample for _, sample in sorted(moved, key=lambda pair: -pair[0])[:_SAMPLES])
