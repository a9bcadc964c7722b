"""Divides the data into calibration, search and held-out samples, and checks that they are fit for that."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import Indexed, shuffled
from ovdeploy.data.options import DataOptions
from ovdeploy.data.related import MIN_SAMPLES, find_groups, fingerprint, one_call
from ovdeploy.data.sources import open_data
from ovdeploy.data.split_names import FOR_CALIBRATING
from ovdeploy.errors import InputError, first_few
from ovdeploy.modalities.base import Modality
from ovdeploy.signature import Array
from ovdeploy.tasks.samples import Sample

# Ranges are means over samples, and settle well before this.
CALIBRATION_SAMPLES = 128
_CALIBRATION_GROUPS = 16
_SEARCH_SHARE = 0.4
_MAX_SEARCH_SAMPLES = 2000
_LEAST_STEERING_SAMPLES = 128
# A loader or generator has no end that can be seen, so only so many of its samples are kept for fitting.
_STREAMED_FITTING_SAMPLES = 2048
_OUTLIER_FACTOR = 100
_SCALE_SAMPLES = 32


@dataclass(frozen=True)
class Split:
    """The data, divided into three parts that do not overlap.

    Attributes:
        data: All the samples that were given for evaluation.
        calibration: The samples that set the quantizers' ranges.
        search: The indices in `data` of the samples that a search may score on, in random order.
        held_out: The indices in `data` of the test samples, in random order.
        groups: Each sample's group, or None if no two samples are related.
        whole_calibration: The calibration samples with all of their calls, where `calibration` has one of each.
        unlabelled: All that the user gave as calibration data, where transforms are to be fitted to it.
    """

    data: Indexed
    calibration: Indexed
    search: list[int]
    held_out: list[int]
    groups: Array | None = None
    whole_calibration: Indexed | None = None
    unlabelled: Indexed | None = None

    @functools.cached_property
    def steering(self) -> list[int]:
        """The search samples that no transform is fitted to: half of them, or more if they are few."""
        wanted = max(len(self.search) // 2, _LEAST_STEERING_SAMPLES)
        groups = np.arange(len(self.data)) if self.groups is None else self.groups
        taken: list[int] = take_groups(np.array(self.search), groups, wanted, 1, len(self.search))[0].tolist()
        return taken

    @functools.cached_property
    def spare(self) -> list[int]:
        """The other search samples, without copies of held-out ones, which data of very few groups can have."""
        steering = set(self.steering)
        others = [index for index in self.search if index not in steering]
        if self.groups is None:
            return others
        relatives = np.array(self.held_out)[np.isin(self.groups[self.held_out], self.groups[others])]
        held_out = set(map(fingerprint, self.data.subset(relatives.tolist())))
        return [index for index in others if not held_out or fingerprint(self.data[index]) not in held_out]

    @property
    def outside_calibration(self) -> list[int]:
        return self.search + self.held_out


def split_data(data: Indexed, calibration: Indexed | None = None, modality: Modality | None = None) -> Split:
    """Divide the data into calibration, search and held-out samples, keeping related samples in one split.

    If `calibration` is given, it is used as it is, and its copies in `data` are left out. Raise InputError if too few
    samples or groups remain to evaluate on.
    """
    related, by_group = find_groups(data if calibration is None else data.followed_by(calibration), len(data), modality)
    order = np.array(shuffled(len(data)))
    groups = related.groups if by_group else np.arange(len(related.groups))
    if calibration is None:
        count = min(CALIBRATION_SAMPLES, len(order) // 4)
        most = max(len(np.unique(groups)) // 4, min(len(order) // 4, 1))
        taken, order = take_groups(order, groups, count, min(_CALIBRATION_GROUPS, most), most)
        calibration = data.subset(_in_turns(taken, groups)[:CALIBRATION_SAMPLES].tolist())
    else:
        taken = np.arange(len(data), len(groups))
    shared = related.groups if by_group and np.isin(groups[order], groups[taken]).mean() < 0.5 else related.copies
    offered = len(order)
    order = order[~np.isin(shared[order], shared[taken])]
    same = (
        f"{offered - len(order)} sample(s) are the same as calibration samples, or related to them, and are not "
        "evaluated."
    )
    if len(data) < MIN_SAMPLES or len(order) < MIN_SAMPLES - 1:
        problem = f"There are only {len(order)} sample(s) to evaluate on; a few hundred make a useful verdict."
        raise InputError(f"{problem} {same}" if len(order) < offered else problem)
    if len(order) < offered:
        tell = journal.warn if len(order) < 0.9 * offered else journal.note
        tell(same)
    count = len(np.unique(groups[order]))
    if count < 2:
        raise InputError("The samples to evaluate on are all in one group. --group-by needs at least three groups.")
    search, held_out = take_groups(
        order, groups, min(round(len(order) * _SEARCH_SHARE), _MAX_SEARCH_SAMPLES), 1, count // 2 or 1
    )
    related.report(len(data), is_kept_apart=by_group and not np.isin(groups[order], groups[taken]).any())
    has_groups = len(np.unique(related.groups[order])) < len(order)
    return Split(data, calibration, search.tolist(), held_out.tolist(), related.groups if has_groups else None)


def take_groups(order: Array, groups: Array, samples: int, least: int, most: int) -> tuple[Array, Array]:
    """Divide the sample indices in `order` in two without breaking up a group, and return both parts.

    `groups` gives each sample's group. The first part gets groups until it has `samples` samples, but no fewer than
    `least` groups and no more than `most`. The second part is the rest.
    """
    # A group's place is that of its lowest index. By whichever came first, the largest groups would always lead.
    places = np.argsort(order)
    numbers, members, sizes = np.unique(groups[order[places]], return_index=True, return_counts=True)
    by_arrival = np.argsort(places[members])
    count = min(max(int(np.searchsorted(sizes[by_arrival].cumsum(), samples)) + 1, least), most)
    is_taken = np.isin(groups[order], numbers[by_arrival[:count]])
    return order[is_taken], order[~is_taken]


def _in_turns(order: Array, groups: Array) -> Array:
    """Reorder the indices so that one sample of each group comes first, then a second of each, and so on."""
    seen = Counter[int]()
    turns = []
    for group in groups[order].tolist():
        turns.append(seen[group])
        seen[group] += 1
    return np.asarray(order[np.argsort(turns, kind="stable")])


def open_splits(
    data: Any,
    calibration_data: Any,
    encoder: Encoder,
    options: DataOptions,
    scope: contextlib.ExitStack,
    *,
    calibrates: bool,
    fits: bool = False,
) -> Split:
    """Read the user's data, check it, and divide it into splits that last until `scope` closes.

    The calibration samples come from `calibration_data`, or from `data` if that is None. There are none unless
    `calibrates` is true. With `fits`, the rest of `calibration_data` is kept too, as the `unlabelled` samples.
    """
    samples = open_data(data, encoder, options).stored(scope).mapped(require_finite)
    if (name := options.get("group_by")) and all(sample.group is None for sample in samples):
        raise InputError(
            f"--group-by {name} finds no groups in the data. Name a table's column, an .npz file's array or a dict's "
            "key; or 'folder', where the files are in a subfolder for each group."
        )
    check_scale(samples.subset(shuffled(len(samples))[:_SCALE_SAMPLES]), encoder.manifest)
    if not calibrates:
        return split_data(samples, samples.subset([]), encoder.manifest.modality)
    calibration = None
    unlabelled = None
    if calibration_data is not None:
        opened = open_data(calibration_data, encoder, options, labelled=False, splits=FOR_CALIBRATING)
        if fits and not isinstance(opened, Indexed):
            unlabelled = opened.stored(scope, _STREAMED_FITTING_SAMPLES)
            calibration = unlabelled.subset(range(min(len(unlabelled), CALIBRATION_SAMPLES)))
        else:
            calibration = opened.stored(scope, CALIBRATION_SAMPLES)
            unlabelled = opened.stored(scope) if fits else None
    split = split_data(samples, calibration, encoder.manifest.modality)
    return dataclasses.replace(
        split,
        calibration=checked_calibration(split.calibration.mapped(one_call), encoder.manifest),
        whole_calibration=split.calibration,
        unlabelled=None if unlabelled is None else unlabelled.mapped(require_finite),
    )


def require_finite(sample: Sample) -> Sample:
    """Return the sample, or refuse it if an input holds NaN or infinity."""
    for name, array in sample.inputs.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise InputError(f"Input '{name}' of {sample.name} holds NaN or infinity. Repair or remove that sample.")
    return sample


def check_scale(samples: Iterable[Sample], manifest: Manifest) -> None:
    """Raise InputError if samples that were given as tensors have a range of values that the bundle's preprocessing
    could not produce.
    """
    arrays = [next(iter(sample.inputs.values())) for sample in samples if sample.context is None]
    extremes = np.array([(a.min(), a.max()) for a in arrays if a.dtype.kind == "f" and a.size], np.float64)
    if not len(extremes) or not np.isfinite(extremes).all():
        return
    usual = extremes[~_are_wild(np.abs(extremes).max(1))]
    if usual.min() < usual.max():
        manifest.modality.check_range(usual.min(), usual.max())


def _are_wild(peaks: Array) -> Array:
    """Say which of the samples' largest values are far beyond the usual ones."""
    usual = np.quantile(peaks, 0.75, axis=0)
    return np.asarray((peaks > _OUTLIER_FACTOR * usual) & (usual > 0))


def checked_calibration(data: Indexed, manifest: Manifest) -> Indexed:
    """Return the calibration samples without extreme outliers, refusing data that is constant or on a wrong scale.

    NNCF would silently turn such data into a model with constant outputs.
    """
    first = data[0]
    names = []
    extremes = []
    varies = False
    for sample in journal.track(data, "Checking the calibration data"):
        names.append(require_finite(sample).name)
        extremes.append([(a.min(), a.max()) if a.size else (0, 0) for a in sample.inputs.values()])
        varies = varies or not all(np.array_equal(a, first.inputs[name]) for name, a in sample.inputs.items())
    lows, highs = np.array(extremes, np.float64).transpose(2, 0, 1)
    if (len(data) > 1 and not varies) or (np.array_equal(lows, highs) and lows.min() == highs.max()):
        raise InputError(f"The calibration data is constant: all {len(data)} samples are the same. Give real samples.")
    is_float = np.array([array.dtype.kind == "f" for array in first.inputs.values()])
    peaks = np.maximum(np.abs(lows), np.abs(highs))
    is_wild = (_are_wild(peaks) & is_float).any(1)
    if is_wild.any():
        journal.warn(
            f"Left {is_wild.sum()} sample(s) out of calibration for extreme outliers, up to {peaks[is_wild].max():.3g} "
            f"where {np.median(peaks, 0).max():.3g} is usual."
        )
        journal.note(f"The outliers are in {first_few(np.array(names)[is_wild], 3)}")
    if is_float[0] and first.context is None:
        manifest.modality.check_range(lows[~is_wild, 0].min(), highs[~is_wild, 0].max())
    return data.subset(np.flatnonzero(~is_wild).tolist())
