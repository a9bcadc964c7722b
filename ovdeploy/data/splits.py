"""Divides the data into calibration, search and held-out samples, and checks that they are fit for that."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import math
import os
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.folder import Manifest
from ovdeploy.data.dataset import Indexed, shuffled
from ovdeploy.data.options import DataOptions
from ovdeploy.data.sources import open_data
from ovdeploy.errors import InputError, first_few
from ovdeploy.modalities.base import Encoder, Modality
from ovdeploy.signature import Array
from ovdeploy.tasks.samples import Sample

# Ranges are means over samples, and settle well before this.
CALIBRATION_SAMPLES = 128
MIN_SAMPLES = 4
_SEARCH_SHARE = 0.4
_MAX_SEARCH_SAMPLES = 2000
# With fewer groups than this, one or two would have to stand for all the data in calibration.
_LEAST_GROUPS, _CALIBRATION_GROUPS = 8, 16
_SKETCH_SIZE, _ROWS_AT_ONCE = 128, 256
_CHANCE_NEIGHBOURS = 0.1
_WILD = 100


@dataclass(frozen=True)
class Split:
    """`search` and `held_out` index `data`, in random order, and neither overlaps calibration."""

    data: Indexed
    calibration: Indexed
    search: list[int]
    held_out: list[int]
    # Each sample's group; None where no two samples are related.
    groups: Array | None = None

    @property
    def outside_calibration(self) -> list[int]:
        return self.search + self.held_out


def split_data(data: Indexed, calibration: Indexed | None = None, modality: Modality | None = None) -> Split:
    """Related samples stay on one side, since a model that was fitted to one would be flattered by the rest."""
    related, by_group = find_groups(data if calibration is None else data.followed_by(calibration), len(data), modality)
    order, groups = np.array(shuffled(len(data))), related.groups if by_group else np.arange(len(related.groups))
    if calibration is None:
        count, most = (
            min(CALIBRATION_SAMPLES, len(order) // 4),
            max(len(np.unique(groups)) // 4, min(len(order) // 4, 1)),
        )
        taken, order = take_groups(order, groups, count, min(_CALIBRATION_GROUPS, most), most)
        calibration = data.subset(_in_turns(taken, groups)[:CALIBRATION_SAMPLES].tolist())
    else:
        taken = np.arange(len(data), len(groups))
    shared = related.groups if by_group and np.isin(groups[order], groups[taken]).mean() < 0.5 else related.copies
    offered, order = len(order), order[~np.isin(shared[order], shared[taken])]
    same = (
        f"{offered - len(order)} sample(s) are the same as calibration samples, or related to them, and are not "
        "evaluated."
    )
    if len(data) < MIN_SAMPLES or len(order) < MIN_SAMPLES - 1:
        raise InputError(
            f"There are only {len(order)} sample(s) to evaluate on; a few hundred make a useful verdict."
            + f" {same}" * (len(order) < offered)
        )
    if len(order) < offered:
        (journal.warn if len(order) < 0.9 * offered else journal.note)(same)
    count = len(np.unique(groups[order]))
    if count < 2:
        raise InputError("The samples to evaluate on are all in one group. --group-by needs at least three groups.")
    search, held_out = take_groups(
        order, groups, min(round(len(order) * _SEARCH_SHARE), _MAX_SEARCH_SAMPLES), 1, count // 2 or 1
    )
    related.tell(len(data), is_kept_apart=by_group and not np.isin(groups[order], groups[taken]).any())
    has_groups = len(np.unique(related.groups[order])) < len(order)
    return Split(data, calibration, search.tolist(), held_out.tolist(), related.groups if has_groups else None)


def take_groups(order: Array, groups: Array, samples: int, least: int, most: int) -> tuple[Array, Array]:
    """The first whole groups in `order` that hold so many samples, between `least` and `most` of them; and the rest."""
    # A group's place is that of its lowest index. By whichever came first, the largest groups would always lead.
    places = np.argsort(order)
    numbers, members, sizes = np.unique(groups[order[places]], return_index=True, return_counts=True)
    by_arrival = np.argsort(places[members])
    count = min(max(int(np.searchsorted(sizes[by_arrival].cumsum(), samples)) + 1, least), most)
    is_taken = np.isin(groups[order], numbers[by_arrival[:count]])
    return order[is_taken], order[~is_taken]


def _in_turns(order: Array, groups: Array) -> Array:
    """One sample of each group, then a second of each, and so on."""
    seen, turns = Counter[int](), []
    for group in groups[order].tolist():
        turns.append(seen[group])
        seen[group] += 1
    return np.asarray(order[np.argsort(turns, kind="stable")])


@dataclass(frozen=True)
class Related:
    """For each sample, a number that it shares with its exact copies, and one that it shares with all related to it."""

    copies: Array
    groups: Array
    # Whether the user named groups.
    is_named: bool

    def tell(self, count: int, *, is_kept_apart: bool) -> None:
        sizes = np.bincount(self.groups[:count])
        groups, worth = np.count_nonzero(sizes), count**2 / float(sizes @ sizes)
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
    """With whether the first `count` samples can be split by these groups."""
    modality, copies, names, classes, sketches = modality or Modality(), [], [], [], []
    for sample in journal.track(data, "Reading the data"):
        copies.append(fingerprint(sample))
        names.append(sample.group)
        classes.append(np.asarray(sample.target).item() if np.size(sample.target) == 1 else None)
        sketches.append(_sketch(modality.features(sample.inputs)))
    exact, is_named = _numbered(copies), any(name is not None for name in names[:count])
    named = _numbered([row if name is None else name for row, name in enumerate(names)])
    groups = _joined(exact, named, _near_copies(np.stack(sketches), modality.copy_distance))
    found = len(np.unique(groups[:count]))
    # Where each class is one group, a split by groups would leave whole classes out of the verdict.
    are_classes = found == len({c for c in classes[:count] if isinstance(c, int)}) and found * MIN_SAMPLES <= count
    if is_named and (found < _LEAST_GROUPS or are_classes):
        groups = _joined(exact, named)
    return Related(exact, groups, is_named), is_named or found == count or (found >= _LEAST_GROUPS and not are_classes)


def _numbered(keys: Sequence[Hashable]) -> Array:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def _sketch(features: Array) -> Array:
    """A short vector that keeps distances: long ones are summed in runs under fixed random signs."""
    padded = np.zeros(-(-max(features.size, 1) // _SKETCH_SIZE) * _SKETCH_SIZE, np.float32)
    padded[: features.size] = features
    return np.asarray((padded * _signs(padded.size)).reshape(-1, _SKETCH_SIZE).sum(0))


@functools.lru_cache(maxsize=8)
def _signs(size: int) -> Array:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), size)


def _near_copies(sketches: Array, distance: float) -> Array:
    """Chains of close samples, such as a video's frames, that stay in one small region.

    A chain that runs through much of the data only shows that the inputs have few dimensions.
    """
    # Each feature on its own scale, and the usual distance between two samples at one.
    points = sketches.astype(np.float64) - sketches.mean(0, np.float64)
    points /= np.maximum(points.std(0), 1e-30)
    points = (points / math.sqrt(max(2 * np.square(points).sum(1).mean(), 1e-30))).astype(np.float32)
    groups, left = np.arange(len(points)), np.arange(len(points))
    # In few dimensions, chance alone brings unrelated samples that close.
    dimensions = int(np.count_nonzero(points.any(0))) or 1
    distance = min(distance, (_CHANCE_NEIGHBOURS / len(points)) ** (1 / dimensions))
    for link in (distance, distance / 10, distance / 100):
        chains = _chains(points[left], link)
        # Part of a dense cloud looks like a chain too, until slightly longer steps join it to the rest.
        regions = _chains(points[left], 1.5 * link) if chains.max() + 1 < len(left) else chains
        sizes, centres = np.bincount(regions), np.zeros((regions.max() + 1, points.shape[1]))
        np.add.at(centres, regions, points[left])
        spreads = np.bincount(regions, np.square(points[left] - (centres / sizes[:, None])[regions]).sum(1)) / sizes
        is_tight = (spreads <= (1.5 * link) ** 2)[regions]
        groups[left[is_tight]] = left[np.unique(chains, return_index=True)[1]][chains[is_tight]]
        if not len(left := left[~is_tight]):
            break
    return groups


def _chains(points: Array, link: float) -> Array:
    """Numbers the sets of points that steps of at most `link` connect."""
    # Points that are close are close along any one direction, so each need only meet its neighbours there.
    direction = points[0]
    for _ in range(8):
        direction = points.T @ (points @ direction)
        direction /= max(np.linalg.norm(direction), 1e-30)
    order = np.argsort(places := points @ direction)
    points, places, chains = points[order].astype(np.float64), places[order], np.arange(len(points))
    lengths = np.square(points).sum(1)
    for start in range(0, len(points), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        near = slice(start, np.searchsorted(places, places[rows][-1] + link, "right"))
        first, second = np.nonzero(lengths[rows, None] + lengths[near] - 2 * points[rows] @ points[near].T <= link**2)
        chains = _merged(chains, first + start, second + start)
    return np.unique(chains[np.argsort(order)], return_inverse=True)[1]


def _merged(groups: Array, first: Array, second: Array) -> Array:
    """`groups`, each numbered by its first sample, with the groups of each pair of samples made one."""
    while (apart := groups[first] != groups[second]).any():
        pairs, parents = np.sort([groups[first[apart]], groups[second[apart]]], axis=0), np.arange(len(groups))
        np.minimum.at(parents, pairs[1], pairs[0])
        while (parents != parents[parents]).any():
            parents = parents[parents]
        groups = parents[groups]
    return groups


def _joined(*groupings: Array) -> Array:
    """Samples are in one group if any of the groupings connects them."""
    groups = rows = np.arange(len(groupings[0]))
    for numbers in groupings:
        _, firsts, index = np.unique(numbers, return_index=True, return_inverse=True)
        groups = _merged(groups, rows, firsts[index])
    return groups


def identities(sample: Sample) -> list[bytes]:
    """What a sample shares with its exact copies, and with the others of its named group."""
    return [fingerprint(sample), *([] if sample.group is None else [os.fsencode(sample.group)])]


def fingerprint(sample: Sample) -> bytes:
    digest = hashlib.sha256()
    for call in (sample.inputs, *sample.more):
        for array in call.values():
            digest.update(array.tobytes())
    return digest.digest()


def _one_call(sample: Sample) -> Sample:
    """Calibration takes one call of a sample: any of its windows or passages, or of a query's documents."""
    if not (sample.more or sample.corpus):
        return sample
    calls, draw = [sample.inputs, *sample.more], np.random.default_rng(list(fingerprint(sample))).integers
    if sample.corpus:
        calls.append(sample.corpus.encode(int(draw(sample.corpus.count))).inputs)
    return Sample(calls[draw(len(calls))], name=sample.name)


def open_splits(
    data: Any,
    calibration_data: Any,
    encoder: Encoder,
    options: DataOptions,
    scope: contextlib.ExitStack,
    *,
    calibrates: bool,
) -> Split:
    """The user's data, read, checked and divided. It lasts until `scope` closes."""
    samples = open_data(data, encoder, options).stored(scope).mapped(require_finite)
    if (name := options.get("group_by")) and all(sample.group is None for sample in samples):
        raise InputError(
            f"--group-by {name} finds no groups in the data. Name a table's column, an .npz file's array or a dict's "
            "key; or 'folder', where the files are in a subfolder for each group."
        )
    if not calibrates:
        return split_data(samples, samples.subset([]), encoder.manifest.modality)
    calibration = None
    if calibration_data is not None:
        calibration = open_data(calibration_data, encoder, options, labelled=False).stored(scope, CALIBRATION_SAMPLES)
    split = split_data(samples, calibration, encoder.manifest.modality)
    return dataclasses.replace(
        split, calibration=checked_calibration(split.calibration.mapped(_one_call), encoder.manifest)
    )


def require_finite(sample: Sample) -> Sample:
    for name, array in sample.inputs.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise InputError(f"Input '{name}' of {sample.name} holds NaN or infinity. Repair or remove that sample.")
    return sample


def checked_calibration(data: Indexed, manifest: Manifest) -> Indexed:
    """The samples that are fit to calibrate on. NNCF would silently turn others into a model with constant outputs."""
    first, names, extremes, varies = data[0], [], [], False
    for sample in journal.track(data, "Checking the calibration data"):
        names.append(require_finite(sample).name)
        extremes.append([(a.min(), a.max()) if a.size else (0, 0) for a in sample.inputs.values()])
        varies = varies or not all(np.array_equal(a, first.inputs[name]) for name, a in sample.inputs.items())
    lows, highs = np.array(extremes, np.float64).transpose(2, 0, 1)
    if (len(data) > 1 and not varies) or (np.array_equal(lows, highs) and lows.min() == highs.max()):
        raise InputError(f"The calibration data is constant: all {len(data)} samples are the same. Give real samples.")
    is_float = np.array([array.dtype.kind == "f" for array in first.inputs.values()])
    peaks = np.maximum(np.abs(lows), np.abs(highs))
    usual = np.quantile(peaks, 0.75, axis=0)
    is_wild = ((peaks > _WILD * usual) & (usual > 0) & is_float).any(1)
    if is_wild.any():
        journal.warn(
            f"Left {is_wild.sum()} sample(s) out of calibration for extreme outliers, up to {peaks[is_wild].max():.3g} "
            f"where {usual.max():.3g} is usual."
        )
        journal.note(f"The outliers are in {first_few(np.array(names)[is_wild], 3)}")
    if is_float[0] and first.context is None:
        manifest.modality.check_range(lows[~is_wild].min(), highs[~is_wild].max())
    return data.subset(np.flatnonzero(~is_wild).tolist())
