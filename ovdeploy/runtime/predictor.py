"""Holds `Predictor`, the class with which an application runs a model."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle, StrPath
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.errors import InputError, OvdeployError, choose
from ovdeploy.modalities.abilities import Spoken
from ovdeploy.modalities.base import Encoded
from ovdeploy.modalities.text import TextPreprocessing, warn_of_truncation
from ovdeploy.runtime import compile_cache, lifecycle
from ovdeploy.runtime.arithmetic import judged_precision
from ovdeploy.runtime.devices import Settings, device_choices, or_cpu, precision_named, require_count
from ovdeploy.runtime.loading import Loader, warn_if_saturating
from ovdeploy.runtime.predictor_engines import PredictorEngines
from ovdeploy.runtime.read_ahead import PHOTO_BYTES, read_ahead
from ovdeploy.runtime.sequences import map_by_length
from ovdeploy.runtime.several_graphs import CascadeEngine, ModelEngine, engines_in
from ovdeploy.runtime.verdict_notice import warn_if_judged_elsewhere
from ovdeploy.settings.runtime import MODES
from ovdeploy.signature import Array, Signature, Tensors
from ovdeploy.tasks.abilities import MatchesTexts
from ovdeploy.tasks.answers import embedder_of, ranker_of
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.outputs import first_output
from ovdeploy.tasks.prediction import Prediction

if TYPE_CHECKING:
    import torch

# Fewer pixels are resized sooner than they are copied for another thread.
_FRAME_BYTES = 200_000
# The text vectors of so many lists of candidates are kept, since an application asks with the same ones again.
_KEPT_CANDIDATE_LISTS = 32
Made = TypeVar("Made")


@dataclass(frozen=True)
class _Arguments:
    """Holds what is needed to make a Predictor again in another process."""

    path: Path
    settings: Settings
    # None is the precision that the bundle was evaluated at.
    inference_precision: str | None
    batch: int | None
    cache: Path | bool
    # None is the bundle's own.
    lengths: tuple[int, ...] | None = None
    # The further tower of the model at `path` that is run, or None for the model itself.
    tower: str | None = None

    def load(self, bundle: Bundle) -> tuple[PredictorEngines, Encoder]:
        """Compile the bundle, and return its engines with the encoder that prepares its items."""
        precision = self.inference_precision or judged_precision(bundle.manifest, self.settings.device)
        loader = Loader(bundle, self.batch, compile_cache.chosen_folder(self.cache))
        try:
            settings = dataclasses.replace(self.settings, inference_precision=precision)
            # Of an image and text model, only the text tower has tokens.
            engines = PredictorEngines(loader, settings, () if bundle.manifest.towers else self.lengths)
            engine = engines.answering
            _refuse_state(bundle, engine)
            warn_if_saturating(bundle, engine.device)
            warn_if_judged_elsewhere(bundle, engine.build)
            return engines, Encoder.of(bundle)
        except InputError:
            # A new version may have been published between reading the manifest and reading the weights.
            # A tower must not be loaded from it, since it may not fit the tower that is in use.
            newer = Bundle(self.path) if bundle.is_folder and not (self.tower or bundle.manifest.towers) else bundle
            if newer.manifest != bundle.manifest:
                return self.load(newer)
            raise


class Predictor:
    """Runs a bundle, an IR or an ONNX file. One Predictor may be shared by any number of threads.

    Results are the caller's own arrays. `threads`, `streams` and `pinning` default to what `benchmark --tune` found on
    this hardware, or else to OpenVINO's choice.

    Args:
        model: The path of the model.
        device: The device to run on, such as "CPU", "GPU", "NPU" or "AUTO".
        fallback: Whether to use the CPU where `device` is missing or refuses the model.
        mode: "latency" for the quickest single answer, or "throughput" for the most answers a second from
            `map`, `predict_many` or several threads.
        threads: The number of CPU threads. It holds for `predict_many`'s decoding and inference together.
        streams: The number of calls that the device runs at once.
        pinning: Whether threads stay on their cores.
        inference_precision: What float layers compute in. The default is what the bundle was evaluated at.
        properties: Any other properties of OpenVINO's.
        batch: The batch size to be fastest at, which `predict_many` fills. Other sizes work too.
        lengths: The numbers of tokens to be fastest at, such as (16, 24, 32). A single text is padded to the first that
            holds it. Each takes its own compilation and its own copy of the weights. The default is those that
            `optimize` chose, on a CPU in latency mode. With (), the model loads sooner and takes less memory.
        cache: A folder for compiled models, True for the default folder, or False for none.
    """

    _engines: PredictorEngines | None
    # The one that gives every output, once it has been asked for. The quickest calls look no further.
    _engine: ModelEngine | None
    _encoder: Encoder
    # The bundle as it was first read. Each tower is compiled from this one, so that all are of one version.
    _bundle: Bundle

    def __init__(
        self,
        model: StrPath,
        *,
        device: str = "CPU",
        fallback: bool = False,
        mode: str = "latency",
        threads: int | None = None,
        streams: int | None = None,
        pinning: bool | None = None,
        inference_precision: str | None = None,
        properties: Mapping[str, Any] | None = None,
        batch: int | None = 1,
        lengths: Sequence[int] | None = None,
        cache: StrPath | bool = True,
    ) -> None:
        require_count("batch", batch)
        if lengths is not None:
            if not isinstance(lengths, Sequence) or not all(type(length) is int and length > 0 for length in lengths):
                raise InputError(f"lengths must list whole numbers of tokens, as (16, 32) does; got {lengths!r}.")
            lengths = tuple(lengths)
        settings = Settings(
            or_cpu(device) if fallback else device,
            choose("mode", mode, MODES),
            threads=threads,
            streams=streams,
            pinning=pinning,
            extra={str(name): value for name, value in (properties or {}).items()},
        )
        precision = None if inference_precision is None else precision_named(inference_precision)
        folder = Path(cache).absolute() if isinstance(cache, str | os.PathLike) else bool(cache)
        path = Path(model).absolute()
        tower = model.tower if isinstance(model, Bundle) else None
        self.__setstate__(
            _Arguments(path, settings, precision, batch=batch, cache=folder, lengths=lengths, tower=tower)
        )
        self._bundle = Bundle(model)
        if self._bundle.manifest.towers:
            self._read(self._bundle)
            # Each tower waits for its first use, but a missing device is reported now.
            device_choices(settings.device)
        else:
            self._loaded()

    @property
    def signature(self) -> Signature:
        """The names, shapes and types of the model's inputs and outputs."""
        return self._manifest.signature

    @property
    def labels(self) -> tuple[str, ...] | None:
        """The names of the model's classes, or None if it has none."""
        return self._manifest.labels

    @property
    def device(self) -> str:
        """The device that the model really runs on, such as "GPU.1"; never "AUTO"."""
        return self._answering().device

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that the model really runs with, and whether a tuning or the compile cache was used."""
        build = self._answering().build
        return {
            "device": build.device,
            "mode": self._arguments.settings.mode,
            "inference_precision": build.inference_precision,
            "streams": build.streams,
            "threads": build.threads,
            "pinning": build.pinning,
            "tuned": build.tuned,
            "cached": build.cached,
        }

    @property
    def stage_counts(self) -> dict[str, int]:
        """For a cascade, how many rows each stage has answered so far, by the stage's name. Otherwise it is empty."""
        engines = self._loaded()
        counts = Counter[str]()
        for engine in (engines.answering, *engines.by_length.values()):
            counts.update(engine.answered if isinstance(engine, CascadeEngine) else {})
        return dict(counts)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """Run the model on tensors, and return an array if it has one output, or else a dict of arrays.

        Args:
            *inputs: The model's tensors by position, or one dict of them by name.
            **named: The model's tensors by name.
        """
        engine = self._engine or self._open()
        if len(inputs) == 1 == len(engine.signature.outputs) and not (named or engine.signature.padding):
            return engine.in_order(inputs[0])[0]
        return _unwrapped(self.run(*inputs, **named))

    def run(self, *inputs: Any, **named: Any) -> Tensors:
        """Run the model on tensors, and return a dict of its outputs by name.

        Args:
            *inputs: The model's tensors by position, or one dict of them by name.
            **named: The model's tensors by name.
        """
        if named:
            names = [spec.name for spec in self.signature.inputs]
            if len(inputs) > len(names) or named.keys() & names[: len(inputs)]:
                raise InputError(f"An input was given twice; the model's inputs are {', '.join(names)}.")
            inputs = (dict(zip(names, inputs, strict=False)) | named,)
        engine = self._open()
        run = self._loaded().for_tensors if engine.signature.padding else engine
        return run(inputs[0] if len(inputs) == 1 else inputs)

    async def run_async(self, *inputs: Any, **named: Any) -> Tensors:
        """Run the model on tensors in another thread, so that the event loop goes on, and return its outputs by name.

        Args:
            *inputs: The model's tensors by position, or one dict of them by name.
            **named: The model's tensors by name.
        """
        import asyncio

        return await asyncio.to_thread(self.run, *inputs, **named)

    def map(self, inputs: Iterable[Any]) -> Iterator[Any]:
        """Call the model on each set of tensors, and yield the answers in order, keeping the device busy.

        Args:
            inputs: For each call, one tensor, a tuple of them, or a dict of them by name.
        """
        return (_unwrapped(outputs) for outputs in self._open().map(inputs))

    def predict(
        self,
        item: Any,
        *,
        top_k: int = 5,
        threshold: float | None = None,
        bgr: bool = False,
        nms_threshold: float | None = None,
        language: str | None = None,
        timestamps: bool = False,
        candidates: Sequence[str] | None = None,
    ) -> Prediction:
        """Prepare one item, run the model on it, and return the answer, such as its labels and scores.

        Args:
            item: A path, an open file, bytes, a Pillow image or pixels. A text model takes a text or a pair of
                texts, an audio model also a waveform or `(waveform, rate)`, and a table's model a row: a dict by
                column, or the numbers in order.
            top_k: The most classes that a classifier lists.
            threshold: The least score of a detector's boxes. The default is the export's.
            bgr: Whether pixels are in OpenCV's order.
            nms_threshold: NMS drops a box whose IoU with a better one is over this. The default is the export's.
            language: The code of the language that a Whisper model hears, such as "en". By default it is detected.
            timestamps: Whether a Whisper model cuts even a clip of up to 30 seconds into segments.
            candidates: The texts that an image and text model chooses among, which become the `labels`.
        """
        _check_top_k(top_k)
        engine = self._loaded().for_items
        encoded = self._encoder(item, bgr=bgr, **self._of_speech(language, timestamps))
        if encoded.truncated and "truncated" not in self._encoder.warned:
            self._encoder.warned.add("truncated")
            journal.warn_aloud(
                f"A text is past the model's limit ({self._manifest.modality}), so it was cut. Each "
                "prediction's `truncated` counts the tokens that were cut."
            )
        decode = self._decoder(candidates, top_k=top_k, threshold=threshold, nms_threshold=nms_threshold)
        if encoded.more:
            return next(map_by_length(engine, [encoded], decode))
        return decode(encoded, engine(encoded.inputs))

    async def predict_async(
        self,
        item: Any,
        *,
        top_k: int = 5,
        threshold: float | None = None,
        bgr: bool = False,
        nms_threshold: float | None = None,
        language: str | None = None,
        timestamps: bool = False,
        candidates: Sequence[str] | None = None,
    ) -> Prediction:
        """Return the answer for one item, working in another thread so that the event loop goes on.

        Args:
            item: Anything that `predict` takes.
            top_k: The most classes that a classifier lists.
            threshold: The least score of a detector's boxes. The default is the export's.
            bgr: Whether pixels are in OpenCV's order.
            nms_threshold: NMS drops a box whose IoU with a better one is over this. The default is the export's.
            language: The code of the language that a Whisper model hears, such as "en". By default it is detected.
            timestamps: Whether a Whisper model cuts even a clip of up to 30 seconds into segments.
            candidates: The texts that an image and text model chooses among, which become the `labels`.
        """
        import asyncio

        return await asyncio.to_thread(
            self.predict,
            item,
            top_k=top_k,
            threshold=threshold,
            bgr=bgr,
            nms_threshold=nms_threshold,
            language=language,
            timestamps=timestamps,
            candidates=candidates,
        )

    def predict_many(
        self,
        items: Iterable[Any],
        *,
        top_k: int = 5,
        threshold: float | None = None,
        bgr: bool = False,
        nms_threshold: float | None = None,
        language: str | None = None,
        timestamps: bool = False,
        candidates: Sequence[str] | None = None,
    ) -> Iterator[Prediction]:
        """Yield the answer for each item, in order. Files are decoded while the model runs, and texts run by length.

        Args:
            items: Any number of items that `predict` takes.
            top_k: The most classes that a classifier lists.
            threshold: The least score of a detector's boxes. The default is the export's.
            bgr: Whether pixels are in OpenCV's order.
            nms_threshold: NMS drops a box whose IoU with a better one is over this. The default is the export's.
            language: The code of the language that a Whisper model hears, such as "en". By default it is detected.
            timestamps: Whether a Whisper model cuts even a clip of up to 30 seconds into segments.
            candidates: The texts that an image and text model chooses among, which become the `labels`.
        """
        _check_top_k(top_k)
        decode = self._decoder(candidates, top_k=top_k, threshold=threshold, nms_threshold=nms_threshold)
        options = self._of_speech(language, timestamps)
        return self._each("predict_many", items, lambda item: self._encoder(item, bgr=bgr, **options), decode)

    def encode(self, item: Any, *, bgr: bool = False) -> Tensors:
        """Preprocess one item, such as an image or a text, and return the input tensors that `run` takes.

        A long text that the model reads in several windows gives a batch with one row for each window.

        Args:
            item: Anything that `predict` takes.
            bgr: Whether pixels are in OpenCV's order.
        """
        self._loaded()
        encoded = self._encoder(item, bgr=bgr)
        warn_of_truncation([encoded.truncated])
        return self._manifest.modality.collate([encoded.inputs, *encoded.more]) if encoded.more else encoded.inputs

    def embed(self, items: Iterable[Any], *, prompt: str | None = None, modality: str | None = None) -> Array:
        """Return the vector of each item, as a float32 array of shape [N, D].

        Args:
            items: The texts or images.
            prompt: The name of one of the model's prompts, such as "query".
            modality: What the items are, for a model with two towers: "image", which is the default, or "text".
        """
        if (tower := self._tower_for(modality)) is not self:
            return tower.embed(items, prompt=prompt)
        task = embedder_of(self._task)
        size = task.embedding_size() or 0
        if prompt is not None:
            self._manifest.modality.prompt_named(prompt)
        encode = functools.partial(self._encoder, prompt=prompt)
        vectors = list(self._each("embed", items, encode, lambda _, outputs: task.embedding(outputs)))
        return np.stack(vectors) if vectors else np.zeros((0, size), np.float32)

    def rerank(self, query: str, passages: Iterable[str]) -> Array:
        """Return a score for each passage in their order, as a float32 array. Higher is more relevant.

        Args:
            query: The text that is searched for.
            passages: The texts to score against it.
        """
        task = ranker_of(self._task)
        scores = self._each(
            "rerank", passages, lambda passage: self._encoder((query, passage)), lambda _, out: task.relevance(out)[0]
        )
        return np.fromiter(scores, np.float32)

    def as_module(self) -> torch.nn.Module:
        """Return a torch module that stands in for the model in evaluation code. It has no gradients."""
        from ovdeploy.runtime.torch_module import PredictorModule

        return PredictorModule(self, from_torch=bool(self._manifest.source.get("architecture")))

    def close(self) -> None:
        """Free the compiled model. Calls that are under way finish first."""
        self._closed = True
        self._engines = self._engine = None
        for tower in list(self._towers.values()):
            tower.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        arguments = self._arguments
        engines = self._engines
        device = engines.answering.device if engines else arguments.settings.device
        return f"Predictor({str(arguments.path)!r}, device={device!r}, mode={arguments.settings.mode!r})"

    def __getstate__(self) -> _Arguments:
        return self._arguments

    def __setstate__(self, arguments: _Arguments) -> None:
        # Loading waits for the first use: an error while unpickling would hang a multiprocessing.Pool.
        self._arguments = arguments
        self._closed = False
        self._loading = threading.Lock()
        self._towers: dict[str, Predictor] = {}
        self._candidates: Callable[[tuple[str, ...]], Array] | None = None
        self._engines = self._engine = None

    @property
    def _manifest(self) -> Manifest:
        if not hasattr(self, "_encoder"):
            self._read(Bundle(self._arguments.path).for_modality(self._arguments.tower))
        manifest: Manifest = self._encoder.manifest
        return manifest

    @functools.cached_property
    def _task(self) -> Task:
        return Task.of(self._manifest)

    def _of_speech(self, language: str | None, timestamps: bool) -> dict[str, Any]:
        """Return these options of `predict` for the encoder. Raise InputError if the model cannot follow them."""
        if language is None and not timestamps:
            return {}
        if not isinstance(self._manifest.modality, Spoken):
            raise InputError(
                f"A language and timestamps are for Whisper models; this one's task is '{self._task.name}'."
            )
        return {"language": language, "timestamps": timestamps}

    def _tower_for(self, modality: str | None) -> Predictor:
        """Return the Predictor that takes this kind of item: that of a further tower, or else this one."""
        if modality in (None, self._manifest.preprocessing and self._manifest.modality.kind):
            return self
        if self._closed:
            raise OvdeployError("This Predictor is closed; make a new one.")
        part = self._bundle.for_modality(modality)
        if part.tower is None or part.tower == self._arguments.tower:
            return self
        if part.tower not in self._towers:
            tower = Predictor.__new__(Predictor)
            # Texts run in batches of any size.
            tower.__setstate__(dataclasses.replace(self._arguments, tower=part.tower, batch=None))
            tower._read(part)
            # Threads that race here all take the first, and only that one gets compiled.
            self._towers.setdefault(part.tower, tower)
        return self._towers[part.tower]

    def _matcher(self, candidates: Sequence[str], top_k: int) -> Callable[[Encoded, Tensors], Prediction]:
        """Return the function that scores an image's outputs against the candidates, whose vectors are kept."""
        task = self._task
        if not isinstance(task, MatchesTexts):
            raise InputError(f"Only an image and text model takes candidates, and this model's task is '{task.name}'.")
        texts = () if isinstance(candidates, str) or not isinstance(candidates, Iterable) else tuple(candidates)
        if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
            raise InputError('The candidates must be a list of texts, none of them empty, such as ["a cat", "a dog"].')
        if self._candidates is None:
            self._candidates = functools.lru_cache(_KEPT_CANDIDATE_LISTS)(self._tower_for(TextPreprocessing.kind).embed)
        vectors = self._candidates(texts)
        return lambda _, outputs: task.match(outputs, texts, vectors, top_k)

    def _decoder(self, candidates: Sequence[str] | None, **options: Any) -> Callable[[Encoded, Tensors], Prediction]:
        """Return the function that turns an encoded item and the model's outputs into a Prediction."""
        task = self._task
        if candidates is None and self._manifest.matching:
            candidates = self._manifest.labels
        if candidates is not None:
            return self._matcher(candidates, options["top_k"])

        def decode(encoded: Encoded, outputs: Tensors) -> Prediction:
            prediction = task.decode(outputs, encoded.context, **options)
            return dataclasses.replace(prediction, truncated=encoded.truncated) if encoded.truncated else prediction

        return decode

    def _each(
        self, method: str, items: Any, encode: Callable[[Any], Encoded], finish: Callable[[Encoded, Tensors], Made]
    ) -> Iterator[Made]:
        """Encode each item, run the model, and yield what `finish` makes of its outputs, in order.

        `method` is the public method's name, for the error if `items` is only one item.
        """
        modality = self._manifest.modality
        if modality.is_one_item(items) or not (isinstance(items, Iterable) or hasattr(items, "__getitem__")):
            raise InputError(
                f"{method} takes several items, and this {type(items).__name__} is one. "
                "Use predict, or pass a list of items."
            )
        engine = self._answering()
        waiting = deque[Encoded]()
        is_live = not operator.length_hint(items)
        items = modality.items_of(items)
        workers = engine.quota.decoders if modality.suffixes else 1
        # Reading ahead would hold back a camera's answers, which latency mode is not to do.
        with_frames = workers > 1 and (not is_live or self._arguments.settings.mode == "throughput")
        if with_frames:
            # The source may write its next frame into the same buffer.
            items = (item.copy() if _is_frame(item) else item for item in items)
        can_wait = (lambda item: _is_frame(item) or _is_photo(item)) if with_frames else _is_photo
        encoded = read_ahead(engine.quota.counted(encode), items, workers, can_wait)
        finish = engine.quota.counted(finish)
        if modality.is_sequence:
            return map_by_length(self._loaded().for_items, _counting_cuts(encoded), finish, is_live=is_live)

        def inputs() -> Iterator[Tensors]:
            for one in encoded:
                waiting.append(one)
                yield one.inputs

        return (finish(waiting.popleft(), outputs) for outputs in engine.map_samples(inputs()))

    def _read(self, bundle: Bundle) -> None:
        """Take the bundle's manifest and preprocessing, and compile nothing yet."""
        self._bundle = bundle
        self._encoder = Encoder.of(bundle)

    def _load(self) -> PredictorEngines:
        if not hasattr(self, "_bundle"):
            self._bundle = Bundle(self._arguments.path).for_modality(self._arguments.tower)
        engines, self._encoder = self._arguments.load(self._bundle)
        self._engines = engines
        return engines

    def _open(self) -> ModelEngine:
        """Return the engine that gives every output."""
        if engine := self._engine:
            return engine
        engine = self._engine = self._loaded().whole()
        # Another thread may have closed it meanwhile.
        if self._closed:
            self._engine = None
        return engine

    def _answering(self) -> ModelEngine:
        """Return the engine that gives the outputs which the task decodes."""
        return self._loaded().answering

    def _loaded(self) -> PredictorEngines:
        """Return the engines, compiling the model first if that was put off, as after unpickling."""
        if engines := self._engines:
            return engines
        lifecycle.require_safe()
        with self._loading:
            if self._closed:
                raise OvdeployError("This Predictor is closed; make a new one.")
            return self._engines or self._load()


def _refuse_state(bundle: Bundle, engine: ModelEngine) -> None:
    """Raise InputError if the model keeps a state from one call to the next, as a stateful RNN does.

    A Predictor reuses its infer requests, so each call would start from the state that some other call left.
    """
    with lifecycle.in_openvino():
        # A causal graph's state lasts for one sequence.
        others = [one for one in engines_in(engine).values() if not one.signature.stepped]
        keeps_state = any(one.compiled.create_infer_request().query_state() for one in others)
    if keeps_state:
        raise InputError(
            f"{bundle} keeps a state between calls, and a Predictor's calls must be independent. Convert the model "
            "with its state as inputs and outputs, or run it in OpenVINO itself."
        )


def _counting_cuts(items: Iterable[Encoded]) -> Iterator[Encoded]:
    """Yield the encoded items unchanged. After the last, warn if any texts were truncated to the model's limit."""
    counts = Counter[int]()
    for item in items:
        counts[item.truncated] += 1
        yield item
    warn_of_truncation(counts.elements())


def _is_frame(item: Any) -> bool:
    """Return whether an item is an array of pixels that is large enough to be prepared in another thread."""
    return isinstance(item, np.ndarray) and item.nbytes > _FRAME_BYTES


def _is_photo(item: Any) -> bool:
    """Return whether an item is a file, or a file's content, that is large enough to be slow to decode."""
    if isinstance(item, str | os.PathLike):
        with contextlib.suppress(OSError, ValueError):
            return Path(item).stat().st_size > PHOTO_BYTES
    return isinstance(item, bytes) and len(item) > PHOTO_BYTES


def _unwrapped(outputs: Tensors) -> Any:
    return first_output(outputs) if len(outputs) == 1 else outputs


def _check_top_k(top_k: int) -> None:
    if top_k < 1:
        raise InputError(f"top_k must be 1 or more; got {top_k}.")
