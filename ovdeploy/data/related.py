"""Finds the samples that are copies or near-copies of each other, or that the user grouped."""

from __future__ import annotations

import functools
import hashlib
import math
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ovdeploy import journal
from ovdeploy.data.dataset import Indexed
from ovdeploy.modalities.base import Modality
from ovdeploy.signature import Array
from ovdeploy.tasks.samples import Sample

MIN_SAMPLES = 4
# With fewer groups than this, one or two would have to stand for all the data in calibration.
_LEAST_GROUPS = 8
# The length of the vector by which samples are compared.
_SKETCH_SIZE = 128
# How many samples are compared with their neighbours in one matrix product.
_ROWS_AT_ONCE = 256
# How many unrelated samples may, on average, be as close to a sample as its near-copies are.
_CHANCE_NEIGHBOURS = 0.1


@dataclass(frozen=True)
class Related:
    """The result of `find_groups`: two arrays with a number for each sample. Exact copies have the same number in
    `copies`. Copies, near-copies and samples that the user grouped have the same number in `groups`.
    """

    copies: Array
    groups: Array
    # Whether the user named groups.
    is_named: bool

    def report(self, count: int, *, is_kept_apart: bool) -> None:
        """Tell the user if some of the first `count` samples are related, and warn if few of them are distinct.

        `is_kept_apart` says that every group stayed within one split. If not, related samples bring a warning too.
        """
        sizes = np.bincount(self.groups[:count])
        groups = np.count_nonzero(sizes)
        worth = count**2 / float(sizes @ sizes)
        if self.is_named and is_kept_apart:
            journal.note(f"The {count:,} samples are in {groups:,} groups, each on one side of the split")
        elif worth < count / 4 or (groups < count and not is_kept_apart):
            sides = (
                ""
                if is_kept_apart
                else " They could not be kept on one side of the split, which may make the result look better."
            )
            journal.warn(
                f"The {count:,} samples are copies or near-copies of only {groups:,} distinct ones, so the interval "
                f"counts them as about {worth:,.0f}.{sides} Add more varied samples for a verdict that holds on new "
                "data."
            )
        elif groups < count:
            journal.note(f"{count - groups:,} sample(s) are copies or near-copies, and stay on one side of the split")


def find_groups(data: Indexed, count: int, modality: Modality | None = None) -> tuple[Related, bool]:
    """Find the copies, near-copies and named groups in `data`. Return them, and whether the first `count` samples can
    be divided into splits without breaking up a group.

    Those are the samples for evaluation; any after them are calibration samples.
    """
    modality = modality or Modality()
    copies = []
    names = []
    classes = []
    sketches = []
    for sample in journal.track(data, "Reading the data"):
        copies.append(fingerprint(sample))
        names.append(sample.group)
        classes.append(np.asarray(sample.target).item() if np.size(sample.target) == 1 else None)
        sketches.append(_sketch(modality.features(sample.inputs)))
    exact = _numbered(copies)
    is_named = any(name is not None for name in names[:count])
    named = _numbered([row if name is None else name for row, name in enumerate(names)])
    groups = _joined(exact, named, _near_copies(np.stack(sketches), modality.copy_distance))
    found = len(np.unique(groups[:count]))
    # Where each class is one group, a split by groups would leave whole classes out of the verdict.
    are_classes = found == len({c for c in classes[:count] if isinstance(c, int)}) and found * MIN_SAMPLES <= count
    if is_named and (found < _LEAST_GROUPS or are_classes):
        groups = _joined(exact, named)
    can_split = is_named or found == count or (found >= _LEAST_GROUPS and not are_classes)
    return Related(exact, groups, is_named), can_split


def _numbered(keys: Sequence[Hashable]) -> Array:
    """Return a number for each key, the same for equal keys."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def _sketch(features: Array) -> Array:
    """Return a random projection of a vector to a short, fixed length, which roughly keeps distances."""
    padded = np.zeros(-(-max(features.size, 1) // _SKETCH_SIZE) * _SKETCH_SIZE, np.float32)
    padded[: features.size] = features
    return np.asarray((padded * _signs(padded.size)).reshape(-1, _SKETCH_SIZE).sum(0))


@functools.lru_cache(maxsize=8)
def _signs(size: int) -> Array:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), size)


def _near_copies(sketches: Array, distance: float) -> Array:
    """Return a group number for each sample, the same for near-copies, such as a video's frames.

    `sketches` has a vector for each sample. Samples are near-copies if a chain of steps of at most `distance` links
    them, where 1 is the usual distance between samples, and that chain stays in a small region.
    """
    # Each feature on its own scale, and the usual distance between two samples at one.
    points = sketches.astype(np.float64) - sketches.mean(0, np.float64)
    points /= np.maximum(points.std(0), 1e-30)
    points = (points / math.sqrt(max(2 * np.square(points).sum(1).mean(), 1e-30))).astype(np.float32)
    groups = np.arange(len(points))
    left = np.arange(len(points))
    # In few dimensions, chance alone brings unrelated samples that close.
    dimensions = int(np.count_nonzero(points.any(0))) or 1
    distance = min(distance, (_CHANCE_NEIGHBOURS / len(points)) ** (1 / dimensions))
    for link in (distance, distance / 10, distance / 100):
        chains = _chains(points[left], link)
        # Part of a dense cloud looks like a chain too, until slightly longer steps join it to the rest.
        regions = _chains(points[left], 1.5 * link) if chains.max() + 1 < len(left) else chains
        sizes = np.bincount(regions)
        centres = np.zeros((regions.max() + 1, points.shape[1]))
        np.add.at(centres, regions, points[left])
        spreads = np.bincount(regions, np.square(points[left] - (centres / sizes[:, None])[regions]).sum(1)) / sizes
        is_tight = (spreads <= (1.5 * link) ** 2)[regions]
        groups[left[is_tight]] = left[np.unique(chains, return_index=True)[1]][chains[is_tight]]
        left = left[~is_tight]
        if not len(left):
            break
    return groups


def _chains(points: Array, link: float) -> Array:
    """Return a number for each point, shared by the points that steps of at most `link` connect."""
    # Points that are close are close along any one direction, so each need only meet its neighbours there.
    direction = points[0]
    for _ in range(8):
        direction = points.T @ (points @ direction)
        direction /= max(np.linalg.norm(direction), 1e-30)
    places = points @ direction
    order = np.argsort(places)
    points = points[order].astype(np.float64)
    places = places[order]
    chains = np.arange(len(points))
    lengths = np.square(points).sum(1)
    for start in range(0, len(points), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        near = slice(start, np.searchsorted(places, places[rows][-1] + link, "right"))
        first, second = np.nonzero(lengths[rows, None] + lengths[near] - 2 * points[rows] @ points[near].T <= link**2)
        chains = _merged(chains, first + start, second + start)
    return np.unique(chains[np.argsort(order)], return_inverse=True)[1]


def _merged(groups: Array, first: Array, second: Array) -> Array:
    """Return the samples' group numbers after joining the groups of each pair `first[i]` and `second[i]`.

    Each group is numbered by its first sample.
    """
    while (apart := groups[first] != groups[second]).any():
        pairs = np.sort([groups[first[apart]], groups[second[apart]]], axis=0)
        parents = np.arange(len(groups))
        np.minimum.at(parents, pairs[1], pairs[0])
        while (parents != parents[parents]).any():
            parents = parents[parents]
        groups = parents[groups]
    return groups


def _joined(*groupings: Array) -> Array:
    """Combine several groupings of the samples into one, in which samples share a group if any
    grouping connects them.
    """
    groups = rows = np.arange(len(groupings[0]))
    for numbers in groupings:
        _, firsts, index = np.unique(numbers, return_index=True, return_inverse=True)
        groups = _merged(groups, rows, firsts[index])
    return groups


def identities(sample: Sample) -> list[bytes]:
    """Return the keys that a sample shares with its exact copies, and with the others of its named group."""
    return [fingerprint(sample), *([] if sample.group is None else [os.fsencode(sample.group)])]


def fingerprint(sample: Sample) -> bytes:
    """Return a hash of all of a sample's input tensors."""
    digest = hashlib.sha256()
    for call in (sample.inputs, *sample.more):
        for array in call.values():
            digest.update(array.tobytes())
    return digest.digest()


def one_call(sample: Sample) -> Sample:
    """Return a sample that needs only one run of the model, for calibration.

    If the sample has several windows or passages, or a corpus of documents, one input is drawn from those, the same in
    every run, and the label is dropped. Any other sample is returned as it is, and so is one whose corpus is for a
    further tower.
    """
    if not (sample.more or sample.corpus) or (sample.corpus and sample.corpus.tower):
        return sample
    calls = [sample.inputs, *sample.more]
    draw = np.random.default_rng(list(fingerprint(sample))).integers
    if sample.corpus:
        calls.append(sample.corpus.encode(int(draw(sample.corpus.count))).inputs)
    return Sample(calls[draw(len(calls))], name=sample.name)
