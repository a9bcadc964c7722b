"""Makes training batches. Their order and augmentation follow from the seed alone, so a run resumes exactly."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.related import identities
from ovdeploy.errors import InputError
from ovdeploy.modalities.base import pad_and_stack
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import UNLABELLED, Sample
from ovdeploy.training.augmentation import augmented
from ovdeploy.training.process_group import ProcessGroup


@dataclass(frozen=True)
class Batch:
    """The samples of one training step.

    Attributes:
        inputs: One tensor for each of the model's inputs.
        targets: The labels, as one tensor if they are arrays and otherwise as a list. None without labels.
    """

    inputs: tuple[Tensor, ...]
    targets: Any


@dataclass
class Batches:
    """Draws each epoch's batches from the training samples, leaving out any that are also evaluation samples.

    Attributes:
        data: The training samples.
        manifest: The float bundle's manifest, which says how samples are stacked.
        size: The samples in one batch, over all processes.
        epoch_size: The samples in one epoch.
        augment: "none", "shift" or "shift-flip".
        eval_fingerprints: The fingerprints of the evaluation samples.
        duplicates: The positions of the training samples that were found among those so far.
    """

    data: Indexed
    manifest: Manifest
    size: int
    epoch_size: int
    augment: str = "none"
    eval_fingerprints: frozenset[bytes] = field(default=frozenset(), repr=False)
    duplicates: set[int] = field(default_factory=set, repr=False)

    def __len__(self) -> int:
        return max(self.epoch_size // self.size, 1)

    def epoch(self, seed: int, epoch: int, group: ProcessGroup) -> Iterator[Batch]:
        """Yield this process's share of each batch of one epoch, in a random order that `seed` and `epoch` fix."""
        shared = np.random.default_rng([seed, epoch])
        own = np.random.default_rng([seed, epoch, group.rank + 1])
        size = max(self.size, group.size)
        no_label = Task.of(self.manifest).label_type.padding
        order = np.resize(shared.permutation(len(self.data)), (len(self), size))
        for indices in order:
            samples = [self._sample(index) for index in indices[group.rank :: group.size].tolist()]
            inputs = list(self.manifest.modality.collate([sample.inputs for sample in samples]).values())
            if self.augment != "none":
                inputs[0] = augmented(inputs[0], self.augment, self.manifest, own)
            yield Batch(tuple(map(torch.from_numpy, inputs)), _targets(samples, no_label))

    def allowed(self, indices: Sequence[int]) -> Indexed:
        """Return the training samples at `indices`, with a substitute for each that is also an evaluation sample."""
        return Indexed(len(indices), lambda position: self._sample(indices[position]))

    def _sample(self, index: int) -> Sample:
        """Return the first training sample from `index` on that is not also an evaluation sample.

        The positions that are skipped are added to `duplicates`. Raise InputError if no sample is left.
        """
        for candidate in (row % len(self.data) for row in range(index, index + len(self.data))):
            if candidate not in self.duplicates:
                sample = self.data[candidate]
                if self.eval_fingerprints.isdisjoint(identities(sample)):
                    return sample
                self.duplicates.add(candidate)
        raise InputError("Every training sample is also in the evaluation data. Give other --train-data.")


def _targets(samples: Sequence[Sample], no_label: float) -> Any:
    """Return a batch's labels as one padded tensor, as a list if they are not arrays, or None if any is missing."""
    targets = [sample.target for sample in samples]
    if any(target is None for target in targets):
        return None
    if not all(isinstance(target, int | float | np.ndarray | np.generic) for target in targets):
        return targets
    arrays = [np.asarray(target)[None] for target in targets]
    joined = pad_and_stack(arrays, no_label if arrays[0].dtype.kind == "f" else UNLABELLED)
    return torch.from_numpy(joined.astype(np.float32 if joined.dtype.kind == "f" else np.int64))
