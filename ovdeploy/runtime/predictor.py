"""The class that applications embed."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Self

from ovdeploy.bundle.folder import Bundle, StrPath
from ovdeploy.bundle.signature import Signature, Tensors
from ovdeploy.errors import InputError, OvdeployError
from ovdeploy.runtime.encoding import Encoder
from ovdeploy.runtime.engine import Engine, Settings
from ovdeploy.runtime.images import Geometry
from ovdeploy.runtime.predictions import Prediction, first_output, interpret


class Predictor:
    """Runs a bundle, an IR or an ONNX file. One Predictor may be shared by any number of threads.

    `mode` is "latency" for the quickest single answer, or "throughput" for the most answers a second
    from `map`, `predict_many` or several threads. Results are the caller's own arrays.
    """

    def __init__(
        self, model: StrPath, *, device: str = "CPU", mode: str = "latency", threads: int | None = None
    ) -> None:
        bundle = Bundle(model)
        self._manifest = bundle.manifest
        settings = Settings(device, mode, bundle.manifest.inference_precision, threads)
        self._engine: Engine | None = Engine(bundle.read_model(), bundle.signature, settings)
        self._encoder = Encoder.of(bundle)
        self._description = f"Predictor({str(bundle)!r}, device={self.device!r}, mode={mode!r})"

    @property
    def signature(self) -> Signature:
        return self._manifest.signature

    @property
    def labels(self) -> tuple[str, ...] | None:
        return self._manifest.labels

    @property
    def device(self) -> str:
        """The device that the model runs on."""
        return self._open().device

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """The model's tensors in; an array out where the model has one output, else a dict."""
        return _unwrapped(self.run(*inputs, **named))

    def run(self, *inputs: Any, **named: Any) -> Tensors:
        """The model's tensors in, by position, by keyword or as one dict; a dict of outputs out."""
        if named:
            names = [spec.name for spec in self.signature.inputs]
            if len(inputs) > len(names) or named.keys() & names[: len(inputs)]:
                raise InputError(f"An input was given twice; the model's inputs are {', '.join(names)}.")
            return self._open()(dict(zip(names, inputs, strict=False)) | named)
        return self._open()(inputs[0] if len(inputs) == 1 else inputs)

    async def run_async(self, *inputs: Any, **named: Any) -> Tensors:
        """`run`, without blocking the event loop."""
        import asyncio

        return await asyncio.to_thread(self.run, *inputs, **named)

    def map(self, inputs: Iterable[Any]) -> Iterator[Any]:
        """Call the model on each item, in order, keeping the device busy."""
        return (_unwrapped(outputs) for outputs in self._open().map(inputs))

    def predict(self, item: Any, *, top_k: int = 5, threshold: float = 0.5, bgr: bool = False) -> Prediction:
        """Labels and scores for a file, bytes, a Pillow image or uint8 pixels; for a text model, a text.

        `top_k` limits a classifier's classes, and `threshold` a detector's boxes. `bgr` says that
        pixels are in OpenCV's order.
        """
        _check_top_k(top_k)
        encoded = self._encoder(item, bgr=bgr)
        outputs = self._open()(encoded.inputs)
        return interpret(outputs, self._manifest, encoded.geometry, top_k=top_k, threshold=threshold)

    def predict_many(
        self, items: Iterable[Any], *, top_k: int = 5, threshold: float = 0.5, bgr: bool = False
    ) -> Iterator[Prediction]:
        """`predict` on each item, in order, decoding the next ones while the model runs."""
        _check_top_k(top_k)
        if isinstance(items, str | bytes | os.PathLike):
            raise InputError("predict_many takes several items; for one, use predict.")
        geometries: deque[Geometry | None] = deque()

        def encode(item: Any) -> Tensors:
            encoded = self._encoder(item, bgr=bgr)
            geometries.append(encoded.geometry)
            return encoded.inputs

        return (
            interpret(outputs, self._manifest, geometries.popleft(), top_k=top_k, threshold=threshold)
            for outputs in self._open().map(map(encode, items))
        )

    def close(self) -> None:
        """Free the compiled model. Calls that are under way finish first."""
        self._engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return self._description

    def _open(self) -> Engine:
        engine = self._engine
        if engine is None:
            raise OvdeployError("This Predictor is closed; make a new one.")
        return engine


def _unwrapped(outputs: Tensors) -> Any:
    return first_output(outputs) if len(outputs) == 1 else outputs


def _check_top_k(top_k: int) -> None:
    if top_k < 1:
        raise InputError(f"top_k must be 1 or more; got {top_k}.")
