"""A bundle as it is served: its queue, and the way from a request's items or tensors to their results."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine, Iterator, Sequence
from typing import Any, TypeVar

from starlette.exceptions import HTTPException

from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle
from ovdeploy.modalities.abilities import Timed, Tokenizing
from ovdeploy.modalities.audio import LONGEST_WHOLE
from ovdeploy.modalities.base import Encoded
from ovdeploy.modalities.text import TextPreprocessing
from ovdeploy.runtime.heap import release_memory
from ovdeploy.runtime.inputs import InputChecker
from ovdeploy.runtime.read_ahead import ThreadQuota
from ovdeploy.runtime.sequences import joined
from ovdeploy.serving import work_sizes
from ovdeploy.serving.items import SizedImage, items_from, naming_item
from ovdeploy.serving.lanes import LaneThreads, lane_of
from ovdeploy.serving.limits import Limits
from ovdeploy.serving.memory import Lease, Room
from ovdeploy.serving.model_runner import Finish, ModelRunner, Work
from ovdeploy.serving.monitoring import Metrics
from ovdeploy.serving.towers import TextTower
from ovdeploy.signature import Tensors
from ovdeploy.tasks.answers import answers_in_pixels, gives_pixels, ranker_of
from ovdeploy.tasks.base import Task

T = TypeVar("T")
# In each lane, the files or parts of requests that may be encoded and waiting, for each stream. The rest wait as they
# came in.
_ENCODED_PARTS = 16
# A file's size says little of how long its sound lasts. One that proves longer than this waits for more memory.
_SHORT_SECONDS = 30
_LONG_CLIP_LANE = 2
# Before a file that takes this much memory, what other threads have freed goes back to the system.
_LARGE_FILE_BYTES = 300_000_000
# So many texts or rows are checked in less time than they are handed to a thread.
_QUICK_ITEMS = 64


class _LongClip(Exception):
    """A sound is longer than the memory that was set aside for it allows."""


class ServedModel:
    """A loaded bundle with its queue. Its coroutines run on the event loop, and hand all long work to threads.

    A route holds a place with `admitted`, and calls `items_from` and then `each`. These see to the limits, the memory
    in `room` and the lanes, and stop when the route is cancelled.
    """

    def __init__(self, bundle: Bundle, name: str, limits: Limits, metrics: Metrics, room: Room, **runtime: Any) -> None:
        self.name = name
        self.limits = limits
        self.signature = bundle.signature
        self.encoder = Encoder.of(bundle)
        self.task = Task.of(bundle.manifest)
        self.ranker = ranker_of(self.task)
        self._room = room
        self._decodes_slowly = answers_in_pixels(self.task)
        self._gives_pixels = gives_pixels(self.task)
        self._check = InputChecker(self.signature, any_batch=bool(self.signature.fixed_batch), narrow_integers=True)
        modality = bundle.manifest.preprocessing
        self._tokenizing = modality if isinstance(modality, Tokenizing) else None
        self._timed = modality if isinstance(modality, Timed) else None
        if modality:
            # The first request should not wait for these.
            _ = self.encoder.resources
            modality.import_decoders()
        self._quota = ThreadQuota(runtime.get("threads"))
        self._runner = ModelRunner(bundle, name, limits.most_items(), metrics, self._quota, **runtime)
        self.predictor = self._runner.predictor
        self._threads = LaneThreads(self._quota.threads, "ovdeploy-decode")
        self._places: dict[int, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_ENCODED_PARTS * self._runner.streams)
        )
        self._checking: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._requests = 0
        self.text_tower = None
        if bundle.manifest.tower_named(TextPreprocessing.kind):
            tower = bundle.part(TextPreprocessing.kind)
            # Texts run in batches of any size.
            options = runtime | {"batch": None}
            self.text_tower = TextTower(lambda: ServedModel(tower, f"{name}/text", limits, metrics, room, **options))
        metrics.queued.labels(name).set_function(lambda: self._requests)

    def close(self) -> None:
        self._threads.close()
        self._runner.close()
        if self.text_tower:
            self.text_tower.close()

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

    async def in_thread(self, lane: int, function: Callable[..., T], *arguments: Any) -> T:
        return await self._threads.run(lane, self._quota.counted(function), *arguments)

    def tokens_in(self, encoded: Encoded) -> int:
        """Return how many tokens an item has, or 0 if it is no text."""
        return self._tokenizing.count_tokens(encoded.inputs) if self._tokenizing else 0

    async def infer(self, given: Tensors, wanted: Collection[str]) -> Tensors:
        """Check a client's own tensors, run the model on them, and return its `wanted` outputs."""
        specs = self.signature.inputs
        inputs = dict(zip((spec.name for spec in specs), self._check(given), strict=True))
        for spec in specs:
            if spec.batch_axis is not None:
                self.limits.check_batch(inputs[spec.name].shape[spec.batch_axis])
        if self._timed:
            seconds = self._timed.seconds_in(inputs[specs[0].name])
            self.limits.check_seconds(seconds, self._timed.sample_rate, LONGEST_WHOLE)
        with Lease(self._room) as lease:
            # The parts of the outputs are copied once, to join them.
            await lease.take(2 * work_sizes.bytes_of_outputs(self.signature.with_outputs(wanted), inputs))
            return await self._runner.outputs(inputs, wanted)

    async def items_from(self, values: Sequence[Any], lane: int = 0) -> list[Any]:
        """Return a request's values as the items that `each` takes, or raise InputError if they pass a limit."""
        given = (values, self.encoder.modality, self.limits)
        if len(values) > _QUICK_ITEMS:
            # One at a time, so that the event loop never has to plan many such requests in one step.
            async with self._checking[lane]:
                return await self.in_thread(max(lane, 1), items_from, *given)
        return await self.in_thread(lane, items_from, *given) if self.encoder.modality.suffixes else items_from(*given)

    async def each(
        self, items: Sequence[Any], finish: Finish[T], check: Callable[[Encoded], None] | None = None, **options: Any
    ) -> list[T]:
        """Preprocess each item and run the model on it, and return `finish(encoded_item, outputs)` for each, in order.

        `check` may refuse an encoded item before it runs. `options` go to the preprocessing, such as `prompt`.
        """

        def encode(index: int, most_seconds: float = float("inf")) -> Encoded:
            def check_length(seconds: float, rate: int) -> None:
                self.limits.check_seconds(seconds, rate)
                if seconds > most_seconds:
                    raise _LongClip

            item = items[index].content if isinstance(items[index], SizedImage) else items[index]
            with naming_item(index, len(items)):
                encoded = self.encoder(item, check_length=check_length, **options)
                if check:
                    check(encoded)
            return encoded

        if self.encoder.modality.suffixes:
            return await self._each_file(items, encode, finish)
        return await self._each_text_or_row(items, encode, finish)

    async def _each_text_or_row(
        self, items: Sequence[Any], encode: Callable[[int], Encoded], finish: Finish[T]
    ) -> list[T]:
        lengths = list(map(work_sizes.length_of, items))
        if sum(lengths) <= work_sizes.QUICK_LENGTH:
            return await self._finished(list(map(encode, range(len(items)))), finish, lane=0)
        lane = lane_of(sum(lengths) / work_sizes.SHORT_LENGTH)
        results: dict[int, T] = {}

        async def run(part: list[int]) -> None:
            async with self._places[lane]:
                with Lease(self._room) as lease:
                    await lease.take(work_sizes.BYTES_PER_CHARACTER * sum(lengths[index] for index in part))
                    encodings: list[Encoded] = await self.in_thread(lane, list, map(encode, part))
                    lease.shrink(_bytes_to_run(encodings))
                    results.update(zip(part, await self._finished(encodings, finish, lane), strict=True))

        await _all([run(part) for part in work_sizes.parts_of(lengths)])
        return [results[index] for index in range(len(items))]

    async def _each_file(
        self, files: Sequence[bytes | SizedImage], encode: Callable[[int, float], Encoded], finish: Finish[T]
    ) -> list[T]:
        async def run(index: int, lane: int, seconds: float) -> T:
            size = work_sizes.bytes_to_decode(files[index])
            if self._timed:
                size += work_sizes.bytes_to_hear(min(seconds, self.limits.max_seconds), self._timed.sample_rate)
            async with self._places[lane]:
                with Lease(self._room) as lease:
                    await lease.take(size)
                    if size > _LARGE_FILE_BYTES:
                        await self.in_thread(lane, release_memory)
                    encoded = await self.in_thread(lane, encode, index, seconds)
                    # A mask or an image for an answer is as large as the file's own pixels.
                    if not self._gives_pixels:
                        lease.shrink(_bytes_to_run([encoded]))
                    return (await self._finished([encoded], finish, lane))[0]

        lane = lane_of(sum(map(work_sizes.work_of_file, files)))

        async def short_or_long(index: int) -> T:
            with contextlib.suppress(_LongClip):
                return await run(index, lane, _SHORT_SECONDS)
            return await run(index, max(lane, _LONG_CLIP_LANE), float("inf"))

        return await _all([short_or_long(index) for index in range(len(files))])

    async def _finished(self, encodings: Sequence[Encoded], finish: Finish[T], lane: int) -> list[T]:
        """Run the model on encoded items, and return their results.

        Each window of a long item is a job of its own, so that other requests run between them.
        """
        is_sequence = self.encoder.modality.is_sequence
        # Boxes, masks and windows take long enough to leave a stream idle. The rest are not worth another thread.
        if not self._decodes_slowly and not any(encoded.more for encoded in encodings):
            return await self._runner.results([Work(encoded, finish, is_sequence) for encoded in encodings], lane)
        works = [Work(Encoded(call), _outputs_only, is_sequence) for one in encodings for call in _calls(one)]
        outputs = iter(await self._runner.results(works, lane))

        def finish_all() -> list[T]:
            return [finish(encoded, joined([next(outputs) for _ in _calls(encoded)])) for encoded in encodings]

        return await self.in_thread(lane, finish_all)


def _bytes_to_run(encodings: Sequence[Encoded]) -> int:
    """Return about how much memory encoded items hold until they are finished, with their context and outputs."""
    return 2 * work_sizes.bytes_of(call for encoded in encodings for call in _calls(encoded))


def _calls(encoded: Encoded) -> tuple[Tensors, ...]:
    return encoded.inputs, *encoded.more


def _outputs_only(_: Encoded, outputs: Tensors) -> Tensors:
    return outputs


async def _all(parts: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """Run the parts side by side, and return their results. If one fails or the client leaves, cancel the rest."""
    if len(parts) == 1:
        return [await parts[0]]
    tasks = [asyncio.ensure_future(part) for part in parts]
    try:
        return await asyncio.gather(*tasks)
    finally:
        # Failed tasks and this frame would hold each other, and so the items, until the next full collection.
        while tasks:
            tasks.pop().cancel()
