"""Gathers the samples that transforms may be fitted to. They need no labels, and no score is ever taken on them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

from ovdeploy.data.dataset import Indexed, batches, shuffled, stack
from ovdeploy.data.related import find_groups, fingerprint
from ovdeploy.signature import Signature, Tensors
from ovdeploy.tasks.samples import Sample
from ovdeploy.transforms.base import Context

# With fewer calls than this to fit to, some of the search samples are fitted to as well.
_ENOUGH_CALLS = 512
# At most so many of the user's unlabelled samples are looked at.
_MOST_SAMPLES = 8192
# Samples are checked against the scored ones so many at a time, so that those which no fit needs are never read.
_CHECKED_AT_ONCE = 2048
_LARGE_CHECKED_AT_ONCE = 256
_LARGE_SAMPLE_VALUES = 10_000
# A batch holds up to so many tokens. Larger calls, such as images, run one by one.
_BATCH_VALUES = 384


class FittingData:
    """The calls that a run's transforms are fitted to. `context.once(FittingData)` returns the one that a run shares.

    They come from the calibration samples, the rest of --calibration-data, and --train-data. Where those are few,
    they come from the spare search samples too, on which a fitted model is then not scored.
    """

    def __init__(self, context: Context) -> None:
        self._evaluator = context.session.evaluator
        self._modality = context.session.source.manifest.modality
        given = {
            "calibration_data": self._evaluator.unlabelled,
            "train_data": context.training.batches.data if context.training else None,
        }
        self._given = {
            name: data.subset(shuffled(len(data))[:_MOST_SAMPLES]) for name, data in given.items() if data is not None
        }
        self._checked: dict[tuple[str, int], list[int]] = {}

    @functools.cached_property
    def uses_spare_samples(self) -> bool:
        """Whether some of the search samples are among those fitted to."""
        calls = _calls_of(self._own_samples())
        return sum(1 for _ in itertools.islice(calls, _ENOUGH_CALLS)) < _ENOUGH_CALLS

    def calls(self) -> Iterator[Sample]:
        """Yield each different call once, as a sample without a label, in an order that is the same in every run."""
        return (call for _, call in self.calls_with_sources())

    def calls_with_sources(self) -> Iterator[tuple[str, Sample]]:
        """Yield the same calls as `calls`, each after the name of the argument that gave it, such as "data"."""
        spare = self._evaluator.spare_samples if self.uses_spare_samples else ()
        return _calls_of(itertools.chain(self._own_samples(), (("data", sample) for sample in spare)))

    def _own_samples(self) -> Iterator[tuple[str, Sample]]:
        source = "data" if self._evaluator.unlabelled is None else "calibration_data"
        yield from ((source, sample) for sample in self._evaluator.whole_calibration)
        first = self._evaluator.calibration[0]
        is_large = sum(array.size for array in first.inputs.values()) > _LARGE_SAMPLE_VALUES
        step = _LARGE_CHECKED_AT_ONCE if is_large else _CHECKED_AT_ONCE
        for start in range(0, max(map(len, self._given.values()), default=0), step):
            for source, data in self._given.items():
                if (source, start) not in self._checked:
                    self._checked[source, start] = self._unrelated(data, range(start, min(start + step, len(data))))
                yield from ((source, sample) for sample in data.subset(self._checked[source, start]))

    def _unrelated(self, data: Indexed, indices: range) -> list[int]:
        """Return those of the indices whose samples are no copies or relatives of a sample that is scored."""
        if not indices:
            return []
        scored = self._evaluator.scored_samples
        related, by_group = find_groups(scored.followed_by(data.subset(indices)), len(scored), self._modality)
        numbers = (related.groups if by_group else related.copies).tolist()
        taken = set(numbers[: len(scored)])
        return [index for index, number in zip(indices, numbers[len(scored) :], strict=True) if number not in taken]


def in_batches(calls: Iterable[Sample], signature: Signature) -> list[Tensors]:
    """Return the calls as small batches without padding, in an order that is random but the same in every run."""
    feeds = []
    for group in batches(calls, signature):
        samples: Sequence[Sample] = [sample for _, sample in group]
        size = signature.fixed_batch or max(_BATCH_VALUES // max(size_of(samples[0].inputs), 1), 1)
        feeds += [stack(samples[at : at + size], signature.fixed_batch) for at in range(0, len(samples), size)]
    return [feeds[index] for index in shuffled(len(feeds))]


def size_of(feed: Tensors) -> int:
    """Return the number of values in a call's first input, such as its tokens or pixels."""
    return int(next(iter(feed.values())).size)


def _calls_of(samples: Iterable[tuple[str, Sample]]) -> Iterator[tuple[str, Sample]]:
    """Yield the calls that the samples take, such as a query's passages, leaving out repeated ones."""
    seen = set()
    for source, sample in samples:
        for inputs in (sample.inputs, *sample.more):
            call = Sample(inputs, name=sample.name)
            if (key := fingerprint(call)) not in seen:
                seen.add(key)
                yield source, call
