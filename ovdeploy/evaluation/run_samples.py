"""Offers the parts of a run's data in the forms that calibrating, fitting and timing take them in."""

from __future__ import annotations

import functools

from ovdeploy.bundle.folder import Bundle
from ovdeploy.data.dataset import Indexed, mixed_calls, stack
from ovdeploy.data.related import identities
from ovdeploy.data.splits import Split
from ovdeploy.evaluation.scoring import own_documents
from ovdeploy.signature import Tensors

_TIMED_SAMPLES = 128
_TIMED_BYTES = 100e6


class RunSamples:
    """Holds a run's samples, as one float model takes them. It runs no model.

    Attributes:
        source: The float model.
        signature: Its inputs and outputs.
        data: All the samples that were given for evaluation.
        calibration: The samples that set the quantizers' ranges.
    """

    def __init__(self, source: Bundle, split: Split) -> None:
        self.source = source
        self.signature = source.signature
        self.data = split.data
        self.calibration = split.calibration
        self._split = split

    @property
    def search_samples(self) -> Indexed:
        return self.data.subset(self._split.search)

    @property
    def steering_samples(self) -> Indexed:
        """The search samples that no transform is fitted to."""
        return self.data.subset(self._split.steering)

    @property
    def spare_samples(self) -> Indexed:
        """The other search samples, which a transform may be fitted to if it has too few others."""
        return self.data.subset(self._split.spare)

    @property
    def scored_samples(self) -> Indexed:
        """The search and held-out samples."""
        return self.data.subset(self._split.outside_calibration)

    @property
    def whole_calibration(self) -> Indexed:
        """The calibration samples with all of their calls."""
        return self._split.whole_calibration or self.calibration

    @property
    def judged_towers(self) -> list[str]:
        """The names of the further towers for which the scored samples bring data, such as each image's captions."""
        return [tower.name for tower in self.source.manifest.towers if own_documents([self.data[0]], tower.name)]

    @functools.cached_property
    def tower_calibration(self) -> dict[str, Indexed]:
        """For each tower that is judged, the documents that came with the calibration samples, if there are any."""
        documents = {name: own_documents(self.calibration, name) for name in self.judged_towers}
        return {name: Indexed(len(own), own.__getitem__) for name, own in documents.items() if own}

    @property
    def unlabelled(self) -> Indexed | None:
        """All of the user's calibration data, where the run keeps that for fitting."""
        return self._split.unlabelled

    def fingerprints(self) -> frozenset[bytes]:
        """Return the hashes of the search and held-out samples, so that training can leave those out."""
        return frozenset(key for sample in self.scored_samples for key in identities(sample))

    def typical_feed(self) -> Tensors:
        """Return a real sample of middling size, as the inputs to estimate a model's time on."""
        samples = list(self.data.subset(self._split.held_out[:9]))
        samples.sort(key=lambda sample: sum(array.size for array in sample.inputs.values()))
        return stack([samples[len(samples) // 2]], self.signature.fixed_batch)

    def varied_feeds(self) -> list[Tensors]:
        """Return the inputs of many held-out samples, to time a model on. Large samples give fewer."""
        feeds = []
        held_bytes = 0
        for sample in mixed_calls(self.data.subset(self._split.held_out), _TIMED_SAMPLES):
            feeds.append(stack([sample], self.signature.fixed_batch))
            held_bytes += sum(array.nbytes for array in feeds[-1].values())
            if held_bytes > _TIMED_BYTES:
                break
        return feeds
