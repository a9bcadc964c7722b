"""Runs a served model's calls in batches that each take only a short time."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.errors import InputError
from ovdeploy.modalities.base import Encoded
from ovdeploy.runtime import Predictor
from ovdeploy.runtime.examples import example_inputs
from ovdeploy.runtime.read_ahead import ThreadQuota
from ovdeploy.runtime.sequences import map_by_length, takes_sequences
from ovdeploy.serving.batching import Batcher, Job
from ovdeploy.serving.lanes import lane_of
from ovdeploy.serving.monitoring import Metrics, StageMetrics
from ovdeploy.serving.work_sizes import bytes_of
from ovdeploy.signature import Signature, Tensors

T = TypeVar("T")
Finish = Callable[[Encoded, Tensors], T]
# A larger batch is no faster, and makes the next one wait longer.
_BATCH_ROWS = 64
_BATCH_BYTES = 2_500_000
_BATCH_TOKENS = 1024
# As a share of an output's norm. It allows for INT8 values that round the other way.
_BATCH_TOLERANCE = 0.02


@dataclass(frozen=True)
class Work:
    """One call of the model, and the function that makes its result from the model's outputs."""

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
        return ()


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
        return self._loaded().for_items(inputs)


@dataclass(frozen=True)
class _Runner:
    """One way to run the model, with the outputs that it gives."""

    signature: Signature
    run: Callable[[Tensors], Tensors]

    def map(self, stream: Iterable[Tensors]) -> Iterator[Tensors]:
        return map(self.run, stream)


class ModelRunner:
    """A compiled model with a worker for each of its streams."""

    def __init__(
        self, bundle: Bundle, name: str, most_rows: int, metrics: Metrics, quota: ThreadQuota, **runtime: Any
    ) -> None:
        self.signature = bundle.signature
        self.predictor = _Predictor(bundle, **runtime)
        self.streams = self.predictor.settings["streams"] or 1
        # Only export has shown that a model's rows are independent, so a plain file's requests run one by one.
        self._has_own_rows = bundle.is_folder and self.signature.batched
        self._batch_rows = min(self.signature.fixed_batch or _BATCH_ROWS, most_rows) if self._has_own_rows else 1
        self._takes_tokens = takes_sequences(self.signature) and self.signature.inputs[0].dtype.startswith("int")
        self._raw = _Runner(self.signature, functools.partial(self._run, is_raw=True))
        self._answering = _Runner(self.predictor.answering_signature, functools.partial(self._run, is_raw=False))
        if self._batch_rows > 1 and not any(None in spec.shape[1:] for spec in self.signature.inputs):
            # Made-up values may be outside what the model takes.
            with contextlib.suppress(InputError):
                if not self._batches_agree():
                    journal.warn(f"'{name}' answers differently in a batch, so its requests run one by one.")
                    self._batch_rows = 1
                    self._has_own_rows = False
        self._batch_sizes = metrics.batch_rows.labels(name)
        self._run_seconds = metrics.run_seconds.labels(name)
        counts = self.predictor.stage_counts
        self._stages = StageMetrics(metrics, name, counts) if counts else None
        share = -(-(self.predictor.settings["threads"] or 1) // self.streams)
        self._batcher = Batcher(quota.counted(self._run_batch, share), self.streams)

    def close(self) -> None:
        self._batcher.close()
        self.predictor.close()

    async def outputs(self, inputs: Tensors, wanted: Collection[str]) -> Tensors:
        """Return the `wanted` outputs for a client's own tensors. Many rows run in parts, if they are independent."""

        def kept(_: Encoded, outputs: Tensors) -> Tensors:
            return {name: outputs[name] for name in wanted}

        parts = [Work(Encoded(part), kept, is_sequence=False, is_raw=True) for part in self._parts(inputs)]
        results: list[Tensors] = await self.results(parts)
        if len(results) == 1:
            return results[0]
        return await asyncio.to_thread(self._joined, results)

    async def results(self, works: Sequence[Work], lane: int = 0) -> list[Any]:
        """Return each work's result. They run in `lane`, or in a slower one if they are too many for it."""
        jobs = [Job(work, self._key(work), self._share(work.inputs)) for work in works]
        lane = max(lane, lane_of(sum(job.share for job in jobs)))
        for job in jobs:
            job.lane = lane
        # Shortest first, so that each batch needs little padding.
        queued = sorted(jobs, key=lambda job: bytes_of([job.work.inputs]))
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

    def _parts(self, inputs: Tensors) -> list[Tensors]:
        """Cut tensors along their rows into parts that each fill one batch."""
        rows = self._rows(inputs)
        if not self._has_own_rows or (share := self._share(inputs)) <= 1:
            return [inputs]
        step = self.signature.fixed_batch or max(math.floor(rows / share + 1e-9), 1)
        return [{name: array[at : at + step] for name, array in inputs.items()} for at in range(0, rows, step)]

    def _joined(self, parts: Sequence[Tensors]) -> Tensors:
        specs = self.signature.with_outputs(parts[0]).outputs
        return {spec.name: np.concatenate([part[spec.name] for part in parts], spec.batch_axis) for spec in specs}

    def _key(self, work: Work) -> tuple[Any, bool]:
        shapes = None if work.is_sequence else tuple(array.shape[1:] for array in work.inputs.values())
        return shapes, work.is_raw

    def _share(self, inputs: Tensors) -> float:
        """Return how much of a batch one call fills."""
        tokens = next(iter(inputs.values())).size if self._takes_tokens else 0
        return max(self._rows(inputs) / self._batch_rows, bytes_of([inputs]) / _BATCH_BYTES, tokens / _BATCH_TOKENS)

    def _run(self, inputs: Tensors, *, is_raw: bool) -> Tensors:
        """Run the model on one batch, on the calling worker's thread, and return its outputs."""
        started = time.perf_counter()
        outputs = self.predictor.run(inputs) if is_raw else self.predictor.run_for_answers(inputs)
        self._run_seconds.observe(time.perf_counter() - started)
        self._batch_sizes.observe(self._rows(inputs))
        if self._stages:
            self._stages.update(lambda: self.predictor.stage_counts)
        return outputs

    def _rows(self, inputs: Tensors) -> int:
        return len(next(iter(inputs.values()))) if self.signature.batched else 1

    def _run_batch(self, works: list[Work]) -> list[Any]:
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
