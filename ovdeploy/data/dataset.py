"""Defines the two kinds of dataset, one read in order and one by index, and puts their samples in batches."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO

import numpy as np

from ovdeploy import journal
from ovdeploy.runtime.read_ahead import ThreadQuota, read_ahead
from ovdeploy.signature import Signature, Tensors
from ovdeploy.tasks.samples import Corpus, Sample

# Decoded samples stay in memory up to the first size, then in a temporary file up to the second.
CACHE_MEMORY_BYTES = 64 << 20
CACHE_DISK_BYTES = 4 << 30
# Batches save the per-call overhead of small models. Large inputs gain nothing, and run one by one.
_BATCH_ELEMENTS = 100_000
_MAX_BATCH = 32
_WAITING_ELEMENTS = 4_000_000


class Dataset:
    """The base of the datasets, whose samples can be read in order.

    `class_names` holds the model's class names if they were learned from the data, and is otherwise None.
    """

    class_names: tuple[str, ...] | None = None

    def __iter__(self) -> Iterator[Sample]:
        raise NotImplementedError

    def mapped(self, function: Callable[[Sample], Sample]) -> Dataset:
        """Return a dataset that passes each of these samples through `function` as it is read."""
        return Stream(map(function, self))

    def within(self, quota: ThreadQuota) -> Dataset:
        """Return the same samples, to be decoded on the threads that `quota` allows. A user's loader keeps its own
        threads.
        """
        return self

    def stored(self, scope: contextlib.ExitStack, limit: int | None = None) -> Indexed:
        """Return the samples, or `limit` of them, as a dataset with an index that decodes each only once.

        The stored samples last until `scope` closes.
        """
        raise NotImplementedError


class Indexed(Dataset):
    """A dataset of known length, which loads any sample by its index."""

    def __init__(
        self, count: int, load: Callable[[int], Sample], class_names: tuple[str, ...] | None = None, threads: int = 1
    ) -> None:
        """Make a dataset of `count` samples, each made by `load`. Up to `threads` load at once when it is read in
        order.
        """
        self._count = count
        self._load = load
        self.class_names = class_names
        self._threads = threads

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Sample:
        return self._load(index)

    def __iter__(self) -> Iterator[Sample]:
        return read_ahead(self._load, range(self._count), self._threads, lambda _: True)

    def subset(self, indices: Sequence[int]) -> Indexed:
        """Return a dataset of the samples at these indices, in this order."""
        return self._like(len(indices), lambda position: self._load(indices[position]))

    def mapped(self, function: Callable[[Sample], Sample]) -> Indexed:
        return self._like(self._count, lambda index: function(self._load(index)))

    def within(self, quota: ThreadQuota) -> Indexed:
        return Indexed(self._count, quota.counted(self._load), self.class_names, min(self._threads, quota.decoders))

    def followed_by(self, other: Indexed) -> Indexed:
        """Return a dataset of these samples and then those of `other`."""
        return self._like(len(self) + len(other), lambda i: self[i] if i < len(self) else other[i - len(self)])

    def stored(self, scope: contextlib.ExitStack, limit: int | None = None) -> Indexed:
        store = _Store(scope)

        def load(index: int) -> Sample:
            if index in store:
                return store.get(index)
            sample = self._load(index)
            # A full disk only costs another decode.
            with contextlib.suppress(OSError):
                if store.size < CACHE_DISK_BYTES:
                    store.put(index, sample)
            return sample

        cached = self._like(self._count, load)
        return cached if limit is None else cached.subset(shuffled(self._count)[:limit])

    def _like(self, count: int, load: Callable[[int], Sample]) -> Indexed:
        return Indexed(count, load, self.class_names, self._threads)


class Stream(Dataset):
    """A dataset that is read in order, and perhaps only once, as a generator is."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        self._samples = samples

    def __iter__(self) -> Iterator[Sample]:
        return iter(self._samples)

    def stored(self, scope: contextlib.ExitStack, limit: int | None = None) -> Indexed:
        store = _Store(scope)
        count = 0
        for count, sample in enumerate(journal.track(itertools.islice(self, limit), "Reading the data"), 1):
            store.put(count - 1, sample)
        return Indexed(count, store.get)


class _Store:
    """A cache of samples by index, pickled into a private temporary file that lasts until `scope` closes."""

    def __init__(self, scope: contextlib.ExitStack) -> None:
        self._file: IO[bytes] = scope.enter_context(tempfile.SpooledTemporaryFile(CACHE_MEMORY_BYTES))  # noqa: SIM115
        self._offsets: dict[int, int] = {}
        self._lock = threading.Lock()
        # Many samples share a corpus, so each is kept here once, by its id, and stays out of the file.
        self._corpora: dict[int, Corpus] = {}
        self.size = 0

    def __contains__(self, index: int) -> bool:
        return index in self._offsets

    def put(self, index: int, sample: Sample) -> None:
        with self._lock:
            self._file.seek(self.size)
            if sample.corpus:
                self._corpora[id(sample.corpus)] = sample.corpus
            pickle.dump((dataclasses.replace(sample, corpus=None), id(sample.corpus)), self._file, protocol=5)
            self._file.flush()
            self._offsets[index] = self.size
            self.size = self._file.tell()

    def get(self, index: int) -> Sample:
        with self._lock:
            self._file.seek(self._offsets[index])
            stored: tuple[Sample, int] = pickle.load(self._file)
        sample, corpus = stored
        return dataclasses.replace(sample, corpus=self._corpora[corpus]) if corpus in self._corpora else sample


def shuffled(count: int) -> list[int]:
    """Return the numbers below `count` in a random order that is the same in every run, so that results repeat."""
    order: list[int] = np.random.default_rng(0).permutation(count).tolist()
    return order


def mixed_calls(samples: Indexed, count: int) -> Iterator[Sample]:
    """Yield up to `count` calls of the first samples, as many of each, and each as a sample without a label.

    A sample's calls are drawn at random: a query's first passage is often its relevant one, and so the slowest.
    """
    rng = np.random.default_rng(0)
    for sample in samples.subset(range(min(count, len(samples)))):
        calls = [sample.inputs, *sample.more]
        for index in rng.permutation(len(calls))[: max(count // len(samples), 1)]:
            yield Sample(calls[index], name=sample.name)


def batch_size(sample: Sample, signature: Signature) -> int:
    """Return how many samples of this one's size should run in one call of the model."""
    elements = sum(array.size for array in sample.inputs.values())
    roomy = min(max(_BATCH_ELEMENTS // max(elements, 1), 1), _MAX_BATCH)
    return (signature.fixed_batch or roomy) if signature.batched else 1


def batches(samples: Iterable[Sample], signature: Signature) -> Iterator[list[tuple[int, Sample]]]:
    """Yield the samples in batches of one shape, each sample with its position in `samples`."""
    waiting: dict[object, list[tuple[int, Sample]]] = {}
    held = 0
    for position, sample in enumerate(samples):
        shapes = tuple(array.shape for array in sample.inputs.values())
        elements = sum(array.size for array in sample.inputs.values())
        group = waiting.setdefault(shapes, [])
        group.append((position, sample))
        held += elements
        if len(group) >= batch_size(sample, signature):
            held -= elements * len(group)
            yield waiting.pop(shapes)
        elif held > _WAITING_ELEMENTS and len(waiting) > 1:
            yield from waiting.values()
            waiting = {}
            held = 0
    yield from waiting.values()


def stack(samples: Sequence[Sample], size: int | None = None) -> Tensors:
    """Return the samples' inputs as one batch. If `size` is given, samples are repeated until it has that many."""
    rows = [samples[index % len(samples)].inputs for index in range(size or len(samples))]
    return rows[0] if len(rows) == 1 else {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def unstack(outputs: Tensors, signature: Signature, count: int) -> list[Tensors]:
    """Split a batch's outputs into those of its first `count` samples."""
    if count == 1:
        return [outputs]
    return [
        {spec.name: outputs[spec.name].take([row], spec.batch_axis) for spec in signature.outputs}
        for row in range(count)
    ]
