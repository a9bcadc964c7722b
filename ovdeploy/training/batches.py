"""Training batches. Each epoch's order and augmentation follow from the seed alone, so a run resumes exactly."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ovdeploy.bundle.folder import Manifest
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.splits import identities
from ovdeploy.errors import InputError
from ovdeploy.modalities.base import pad_and_stack
from ovdeploy.signature import Array
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import UNLABELLED, Sample
from ovdeploy.training.process_group import ProcessGroup

# As in the usual CIFAR recipe: four pixels of 32.
_SHIFT = 1 / 8


@dataclass(frozen=True)
class Batch:
    inputs: tuple[Tensor, ...]
    # One tensor where the labels are arrays, else a list of them; None without labels.
    targets: Any


@dataclass
class Batches:
    data: Indexed
    manifest: Manifest
    size: int
    epoch_size: int
    augment: str = "none"
    # Fingerprints of the evaluation samples, which are never trained on.
    eval_fingerprints: frozenset[bytes] = field(default=frozenset(), repr=False)
    duplicates: set[int] = field(default_factory=set, repr=False)

    def __len__(self) -> int:
        return max(self.epoch_size // self.size, 1)

    def epoch(self, seed: int, epoch: int, group: ProcessGroup) -> Iterator[Batch]:
        """This process's share of each batch."""
        shared, own = np.random.default_rng([seed, epoch]), np.random.default_rng([seed, epoch, group.rank + 1])
        size, no_label = max(self.size, group.size), Task.of(self.manifest).no_label
        order = np.resize(shared.permutation(len(self.data)), (len(self), size))
        for indices in order:
            samples = [self._sample(index) for index in indices[group.rank :: group.size].tolist()]
            inputs = list(self.manifest.modality.collate([sample.inputs for sample in samples]).values())
            if self.augment != "none":
                inputs[0] = self._augmented(inputs[0], own)
            yield Batch(tuple(map(torch.from_numpy, inputs)), _targets(samples, no_label))

    def allowed(self, indices: Sequence[int]) -> Indexed:
        return Indexed(len(indices), lambda position: self._sample(indices[position]))

    def _sample(self, index: int) -> Sample:
        for candidate in (row % len(self.data) for row in range(index, index + len(self.data))):
            if candidate not in self.duplicates:
                sample = self.data[candidate]
                if self.eval_fingerprints.isdisjoint(identities(sample)):
                    return sample
                self.duplicates.add(candidate)
        raise InputError("Every training sample is also in the evaluation data. Give other --train-data.")

    def _augmented(self, images: Array, rng: np.random.Generator) -> Array:
        is_planar = getattr(self.manifest.preprocessing, "layout", "NCHW") == "NCHW"
        planes = images if is_planar else images.transpose(0, 3, 1, 2)
        height, width = planes.shape[-2:]
        down, across = int(height * _SHIFT), int(width * _SHIFT)
        padded = np.pad(planes, ((0, 0), (0, 0), (down, down), (across, across)), "reflect")
        for row, image in enumerate(padded):
            top, left = rng.integers(2 * down + 1), rng.integers(2 * across + 1)
            direction = -1 if self.augment == "shift-flip" and rng.integers(2) else 1
            planes[row] = image[:, top : top + height, left : left + width][:, :, ::direction]
        return images


def _targets(samples: Sequence[Sample], no_label: float) -> Any:
    targets = [sample.target for sample in samples]
    if any(target is None for target in targets):
        return None
    if not all(isinstance(target, int | float | np.ndarray | np.generic) for target in targets):
        return targets
    arrays = [np.asarray(target)[None] for target in targets]
    joined = pad_and_stack(arrays, no_label if arrays[0].dtype.kind == "f" else UNLABELLED)
    return torch.from_numpy(joined.astype(np.float32 if joined.dtype.kind == "f" else np.int64))
