"""A bundle as it is served: its queue, and the way from a request's items or tensors to their results."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from starlette.exceptions import HTTPException

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle
from ovdeploy.errors import InputError
from ovdeploy.modalities.abilities import Timed
from ovdeploy.modalities.audio import LONGEST_WHOLE
from ovdeploy.modalities.base import Encoded
from ovdeploy.runtime import Predictor
from ovdeploy.runtime.examples import example_inputs
from ovdeploy.runtime.inputs import InputChecker
from ovdeploy.runtime.read_ahead import ThreadQuota
from ovdeploy.runtime.sequences import map_by_length
from ovdeploy.serving.batching import Batcher, Job
from ovdeploy.serving.items import naming_item
from ovdeploy.serving.limits import Limits
from ovdeploy.serving.monitoring import Metrics, StageMetrics
from ovdeploy.signature import Signature, Tensors
from ovdeploy.tasks.answers import answers_in_pixels, ranker_of
from ovdeploy.tasks.base import Task

T = TypeVar("T")
Finish = Callable[[Encoded, Tensors], T]
# A larger batch is no faster, and makes its first request wait longer.
_BATCH_ROWS = 64
_BATCH_BYTES = 2_500_000
# As a share of an output's norm. It allows for INT8 values that round the other way.
_BATCH_TOLERANCE = 0.02
# The files that may be decoded and waiting, for each stream. The rest wait as the bytes that they came in.
_DECODED_FILES = 16
# So many characters or numbers are encoded in about the time that it takes to hand them to a thread and back.
_QUICK_LENGTH = 1000
# An item takes as long as so many more of them.
_ITEM_LENGTH = 100


@dataclass(frozen=True)
class _Work:
    """One encoded item, and the function that makes its result from the model's outputs."""

    encoded: Encoded
    finish: Finish[Any]
    # Whether it may be padded and sorted by length. A client's own tensors never are.
    is_sequence: bool
    # Whether it needs every output, and not only those that the task decodes.
    is_raw: bool = False

    @property
    def inputs(self) -> Tensors:
        return self.encoded.inputs

    @property
    def more(self) -> tuple[Tensors, ...]:
        return self.encoded.more


class _Predictor(Predictor):
    """A Predictor that also runs ready tensors for their answers alone."""

    @property
    def answering_signature(self) -> Signature:
        return self._answering().signature

    @property
    def has_every_output(self) -> bool:
        """Whether `run` needs no further compilation."""
        return self._loaded().is_whole

    def run_for_answers(self, inputs: Tensors) -> Tensors:
        """Run the model, and return only the outputs that its task decodes."""
        return self._answering()(inputs)


@dataclass(frozen=True)
class _Runner:
    """One way to run the model, with the outputs that it gives."""

    signature: Signature
    run: Callable[[Tensors], Tensors]

    def map(self, stream: Iterable[Tensors]) -> Iterator[Tensors]:
        return map(self.run, stream)


class ServedModel:
    """A loaded bundle with its queue. Its coroutines run on the event loop, and hand all long work to threads."""

    def __init__(self, bundle: Bundle, name: str, limits: Limits, metrics: Metrics, **runtime: Any) -> None:
        self.name = name
        self.limits = limits
        self.signature = bundle.signature
        self.encoder = Encoder.of(bundle)
        self.task = Task.of(bundle.manifest)
        self._decodes_slowly = answers_in_pixels(self.task)
        self.ranker = ranker_of(self.task)
        self.predictor = _Predictor(bundle, **runtime)
        self._check = InputChecker(self.signature, any_batch=bool(self.signature.fixed_batch), narrow_integers=True)
        # Only export has shown that a model's rows are independent, so a plain file's requests run one by one.
        is_batched = bundle.is_folder and self.signature.batched
        self._batch_rows = min(self.signature.fixed_batch or _BATCH_ROWS, limits.max_batch) if is_batched else 1
        self._raw = _Runner(self.signature, functools.partial(self._run, is_raw=True))
        self._answering = _Runner(self.predictor.answering_signature, functools.partial(self._run, is_raw=False))
        self._warm_up()
        self._requests = 0
        self._batch_sizes = metrics.batch_rows.labels(name)
        self._run_seconds = metrics.run_seconds.labels(name)
        counts = self.predictor.stage_counts
        self._stages = StageMetrics(metrics, name, counts) if counts else None
        metrics.queued.labels(name).set_function(lambda: self._requests)
        streams = self.predictor.settings["streams"] or 1
        self._decoded_files = asyncio.Semaphore(_DECODED_FILES * streams)
        self._quota = ThreadQuota(runtime.get("threads"))
        self._threads = ThreadPoolExecutor(self._quota.threads, "ovdeploy-decode")
        share = -(-(self.predictor.settings["threads"] or 1) // streams)
        self._batcher = Batcher(self._quota.counted(self._run_batch, share), streams)

    def close(self) -> None:
        self._threads.shutdown()
        self._batcher.close()
        self.predictor.close()

    @property
    def has_room(self) -> bool:
        return self._requests < self.limits.max_queue

    def require_room(self) -> None:
        if not self.has_room:
            message = f"The queue of '{self.name}' is full, at {self._requests:,} request(s). Try again shortly."
            raise HTTPException(503, message, {"Retry-After": "1"})

    @contextlib.contextmanager
    def admitted(self) -> Iterator[None]:
        """Hold a place in the queue for a request, or refuse it with 503 if the queue is full."""
        self.require_room()
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    def in_thread(self, function: Callable[..., T], *arguments: Any) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._threads, self._quota.counted(function), *arguments)

    async def infer(self, given: Tensors) -> Tensors:
        """Check a client's own tensors, run the model on them, and return its outputs."""
        specs = self.signature.inputs
        inputs = dict(zip((spec.name for spec in specs), self._check(given), strict=True))
        for spec in specs:
            if spec.batch_axis is not None:
                self.limits.check_batch(inputs[spec.name].shape[spec.batch_axis])
        modality = self.encoder.manifest.preprocessing
        if isinstance(modality, Timed):
            self.limits.check_seconds(modality.seconds_in(inputs[specs[0].name]), modality.sample_rate, LONGEST_WHOLE)
        outputs: list[Tensors] = await self._results(
            [_Work(Encoded(inputs), _outputs_only, is_sequence=False, is_raw=True)]
        )
        return outputs[0]

    async def each(self, items: Sequence[Any], finish: Finish[T], **options: Any) -> list[T]:
        """Preprocess each item and run the model on it, and return the list of `finish(encoded_item, outputs)`, in
        order.

        `options` go to the preprocessing, such as `prompt`.
        """
        modality = self.encoder.modality

        def encode(index: int) -> Encoded:
            with naming_item(index, len(items)):
                return self.encoder(items[index], check_length=self.limits.check_seconds, **options)

        async def one_file(index: int) -> T:
            async with self._decoded_files:
                encoded = await self.in_thread(encode, index)
                # Boxes and masks take long enough to leave a stream idle. The rest are not worth another thread.
                if not self._decodes_slowly:
                    results: list[T] = await self._results([_Work(encoded, finish, modality.is_sequence)])
                    return results[0]
                (outputs,) = await self._results([_Work(encoded, _outputs_only, modality.is_sequence)])
                return await self.in_thread(finish, encoded, outputs)

        if modality.suffixes:
            return await _all([asyncio.ensure_future(one_file(index)) for index in range(len(items))])
        encoding = map(encode, range(len(items)))
        is_quick = sum(_ITEM_LENGTH + _length(item) for item in items) <= _QUICK_LENGTH
        encodings: list[Encoded] = list(encoding) if is_quick else await self.in_thread(list, encoding)
        return await self._results([_Work(encoded, finish, modality.is_sequence) for encoded in encodings])

    def _run(self, inputs: Tensors, *, is_raw: bool) -> Tensors:
        """Run the model on one batch, on the calling worker's thread, and return its outputs."""
        started = time.perf_counter()
        outputs = self.predictor.run(inputs) if is_raw else self.predictor.run_for_answers(inputs)
        self._run_seconds.observe(time.perf_counter() - started)
        self._batch_sizes.observe(self._rows(inputs))
        if self._stages:
            self._stages.update(lambda: self.predictor.stage_counts)
        return outputs

    async def _results(self, works: Sequence[_Work]) -> list[Any]:
        jobs = [self._job(work) for work in works]
        # Shortest first, so that each batch needs little padding.
        queued = sorted(jobs, key=lambda job: _size(job.work.inputs))
        self._batcher.submit(queued)
        try:
            # The last ends last, so the event loop is woken once, and not for each job.
            for job in reversed(queued):
                if not job.future.done():
                    await asyncio.wrap_future(job.future)
            return [job.future.result() for job in jobs]
        finally:
            for job in jobs:
                job.future.cancel()

    def _job(self, work: _Work) -> Job[_Work]:
        calls = (work.inputs, *work.more)
        share = max(sum(map(self._rows, calls)) / self._batch_rows, sum(map(_size, calls)) / _BATCH_BYTES)
        shapes = None if work.is_sequence else tuple(array.shape[1:] for array in work.inputs.values())
        return Job(work, (shapes, work.is_raw), share)

    def _rows(self, inputs: Tensors) -> int:
        return len(next(iter(inputs.values()))) if self.signature.batched else 1

    def _run_batch(self, works: list[_Work]) -> list[Any]:
        runner = self._raw if works[0].is_raw else self._answering
        if works[0].is_sequence:
            return list(map_by_length(runner, works, lambda work, outputs: work.finish(work.encoded, outputs)))
        if len(works) == 1:
            return [works[0].finish(works[0].encoded, runner.run(works[0].inputs))]
        outputs = runner.run({name: np.concatenate([w.inputs[name] for w in works]) for name in works[0].inputs})
        cuts = list(itertools.accumulate(self._rows(work.inputs) for work in works[:-1]))
        parts = {
            spec.name: np.split(outputs[spec.name], cuts, spec.batch_axis or 0) for spec in runner.signature.outputs
        }
        return [
            work.finish(work.encoded, {name: pieces[index] for name, pieces in parts.items()})
            for index, work in enumerate(works)
        ]

    def _warm_up(self) -> None:
        """Load what the first request will need, and stop batching if the model answers differently in a batch."""
        if modality := self.encoder.manifest.preprocessing:
            _ = self.encoder.resources
            modality.import_decoders()
        if self._batch_rows > 1 and not any(None in spec.shape[1:] for spec in self.signature.inputs):
            # Made-up values may be outside what the model takes.
            with contextlib.suppress(InputError):
                if not self._batches_agree():
                    journal.warn(f"'{self.name}' answers differently in a batch, so its requests run one by one.")
                    self._batch_rows = 1

    def _batches_agree(self) -> bool:
        """Return whether a row gets the same answer alone and in a batch, which runs on other kernels."""
        inputs = example_inputs(self.signature, batch=2)
        run = self.predictor.run if self.predictor.has_every_output else self.predictor.run_for_answers
        together = run(inputs)
        alone = run({name: array[:1] for name, array in inputs.items()})
        for spec in self.signature.with_outputs(alone).outputs:
            one, other = (
                np.nan_to_num(out[spec.name].take(0, spec.batch_axis), nan=0) * 1.0 for out in (alone, together)
            )
            if one.shape != other.shape or np.linalg.norm(one - other) > _BATCH_TOLERANCE * np.linalg.norm(one):
                return False
        return True


def _outputs_only(_: Encoded, outputs: Tensors) -> Tensors:
    return outputs


def _length(item: Any) -> int:
    """Return how many characters a text or a pair of texts has, or how many numbers a row has."""
    if isinstance(item, tuple):
        return sum(map(len, item))
    return len(item) if isinstance(item, Sized) else 0


def _size(inputs: Tensors) -> int:
    return sum(array.nbytes for array in inputs.values())


async def _all(futures: Sequence[asyncio.Future[T]]) -> list[T]:
    """Wait for the futures and return their results. If one fails or the client leaves, cancel the rest."""
    try:
        return [await futures[0]] if len(futures) == 1 else await asyncio.gather(*futures)
    finally:
        for future in futures:
            future.cancel()
