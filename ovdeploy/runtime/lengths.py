"""Pads texts up to a few lengths, for each of which OpenVINO has its kernels or a whole compiled graph."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import openvino as ov

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.errors import InputError
from ovdeploy.modalities.abilities import Tokenizing
from ovdeploy.runtime import lifecycle
from ovdeploy.runtime.devices import Settings, resolve_device
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.loading import Loader
from ovdeploy.runtime.sequences import is_by_token
from ovdeploy.runtime.several_graphs import ModelEngine, engines_in, joined_engines
from ovdeploy.signature import Tensors

# They add less than a tenth to a usual text, and are few enough that a stream keeps the kernels of them all.
_STEPS = (*range(4, 32, 4), *range(32, 128, 8), *range(128, 513, 16))
# A cascade's batches come in every size as their rows leave, so they need still fewer lengths.
_CASCADE_STEPS = (*range(8, 128, 8), *range(128, 513, 16))
# An ordinary transformer's layers have fewer shapes of weights than this. A pruned one's have dozens.
_MANY_SHAPES = 10


class FewLengths:
    """Runs a model, and pads texts where that saves time. Outputs have no padding.

    The CPU builds a kernel for each pair of a length and a shape of weights, which takes a pruned model longer than a
    short text's call. So such a model meets only a few lengths, in batches too. Any other input runs as it is.

    Args:
        engine: The engine that takes any length.
        manifest: The model's manifest.
        fixed: Engines that take one text of one length, by that length. They get the texts that fit.
    """

    def __init__(self, engine: ModelEngine, manifest: Manifest, fixed: Mapping[int, ModelEngine]) -> None:
        self.signature = engine.signature
        self.parallel_requests = engine.parallel_requests
        self.engine = engine
        self._manifest = manifest
        self._fixed = fixed

    def __call__(self, inputs: Any) -> Tensors:
        filled = self._filled(inputs)
        return self._cut(self._engine_for(filled)(filled), inputs, filled)

    def map(self, stream: Iterable[Tensors]) -> Iterator[Tensors]:
        """Yield the outputs for each set of inputs, in order."""
        waiting = deque[tuple[Tensors, Tensors]]()

        def filled() -> Iterator[Tensors]:
            for inputs in stream:
                waiting.append((inputs, self._filled(inputs)))
                yield waiting[-1][1]

        for engine, calls in itertools.groupby(filled(), self._engine_for):
            for outputs in engine.map(calls):
                yield self._cut(outputs, *waiting.popleft())

    def with_each_engine(self, change: Callable[[Any], ModelEngine]) -> FewLengths:
        """Return the same choice among what `change` makes of each engine."""
        fixed = {length: change(engine) for length, engine in self._fixed.items()}
        return FewLengths(change(self.engine), self._manifest, fixed)

    def _shape_of(self, inputs: Any) -> tuple[int, int]:
        """Return the rows and the length of texts' inputs, or zeros for other inputs, which the engine may refuse."""
        specs = self.signature.inputs
        if not (self.signature.padding and type(inputs) is dict and len(inputs) == len(specs)):
            return 0, 0
        shape: tuple[int, ...] = getattr(inputs.get(specs[0].name), "shape", ())
        for spec in specs:
            array = inputs.get(spec.name)
            if type(array) is not np.ndarray or array.shape != shape or array.dtype != spec.dtype:
                return 0, 0
        return (shape[0], shape[1]) if len(shape) == 2 else (0, 0)

    def _filled(self, inputs: Any) -> Any:
        """Return texts' inputs padded up to the next of the lengths, or any other inputs themselves."""
        rows, length = self._shape_of(inputs)
        if not rows or not length:
            return inputs
        lengths = self._lengths if rows == 1 else self._batch_lengths
        if (place := bisect.bisect_left(lengths, length)) == len(lengths):
            return inputs
        filled = {}
        for spec, fill in zip(self.signature.inputs, self.signature.padding, strict=True):
            filled[spec.name] = np.full((rows, lengths[place]), fill, spec.dtype)
            filled[spec.name][:, :length] = inputs[spec.name]
        return filled

    def _engine_for(self, inputs: Any) -> ModelEngine:
        rows, length = self._shape_of(inputs) if self._fixed else (0, 0)
        return self._fixed.get(length, self.engine) if rows == 1 else self.engine

    def _cut(self, outputs: Tensors, inputs: Tensors, filled: Tensors) -> Tensors:
        """Return the outputs for `inputs`, given those for its padded form."""
        if filled is inputs:
            return outputs
        name = self.signature.inputs[0].name
        length, width = inputs[name].shape[1], filled[name].shape[1]
        by_token = [spec.name for spec in self.signature.outputs if is_by_token(spec, outputs[spec.name], width)]
        return outputs | {own: outputs[own][:, :length] for own in by_token}

    @functools.cached_property
    def _has_many_shapes(self) -> bool:
        on_cpu = self.engine.device == "CPU"
        return on_cpu and sum(map(_weight_shapes, engines_in(self.engine).values())) >= _MANY_SHAPES

    @functools.cached_property
    def _batch_lengths(self) -> list[int]:
        """The lengths to pad batches to, in rising order."""
        steps = _CASCADE_STEPS if self._manifest.is_cascade else _STEPS
        return [step for step in steps if self._has_many_shapes and takes_length(self._manifest, step)]

    @functools.cached_property
    def _lengths(self) -> list[int]:
        """The lengths to pad single texts to, in rising order."""
        steps = _STEPS if self._has_many_shapes else ()
        longest_fixed = max(self._fixed, default=0)
        return sorted(
            [*self._fixed, *(step for step in steps if step > longest_fixed and takes_length(self._manifest, step))]
        )


def for_single_calls(engine: ModelEngine, loader: Loader, settings: Settings) -> FewLengths:
    """Return what runs `engine`, which `loader` made, as a Predictor with these settings would."""
    fixed = engines_at_lengths(loader, settings.settled_on(engine.device))
    return FewLengths(engine, loader.bundle.manifest, fixed)


def can_fix_lengths(manifest: Manifest) -> bool:
    """Return whether a model can be compiled for single texts of some lengths."""
    return bool(manifest.signature.padding) and isinstance(manifest.modality, Tokenizing) and not manifest.exits


def engines_at_lengths(
    loader: Loader, settings: Settings, lengths: Sequence[int] | None = None
) -> dict[int, ModelEngine]:
    """Compile a text model for one text of each of these lengths, and return the engines by length.

    None stands for the bundle's own lengths, where a CPU is to answer single texts quickly.

    Raises:
        InputError: If the model cannot be padded to one of them.
    """
    manifest = loader.bundle.manifest
    text = manifest.modality
    if lengths is None:
        is_for_single_texts = settings.mode == "latency" and loader.batch == 1
        lengths = manifest.lengths if is_for_single_texts and resolve_device(settings.device) == "CPU" else ()
    if lengths and not can_fix_lengths(manifest):
        raise InputError(
            f"lengths is for a text model of free length that masks its padding and has no exits of its own, which "
            f"{loader.bundle} is not known to be. Leave lengths out."
        )
    for length in lengths:
        if not takes_length(manifest, length):
            limits = "; ".join(map(str, (text, *manifest.signature.limits)))
            raise InputError(f"The model cannot take a text of {length:,} tokens ({limits}). Take that out of lengths.")
    # Read once, so that the engines share what the compiler does not copy, such as the embedding table.
    graphs = loader.bundle.read_graphs() if lengths else {}
    return {length: _engine_at(loader, graphs, settings, length) for length in sorted(set(lengths))}


def _engine_at(loader: Loader, graphs: Mapping[str, ov.Model], settings: Settings, length: int) -> ModelEngine:
    """Compile each of a model's graphs for the shapes that one text of this length leads to."""
    manifest = loader.bundle.manifest
    shapes = {spec.name: ov.PartialShape([1, length]) for spec in manifest.signature.inputs}

    def engine_for(name: str) -> Engine:
        part = loader.bundle.part(name)
        own = tuple(str(shapes[spec.name]) for spec in part.signature.inputs)
        engine = dataclasses.replace(loader, bundle=part, held_graph=graphs[name], input_shapes=own).engine(settings)
        # The compiled model may have one more output, for its range checks.
        ports = zip(engine.signature.outputs, engine.compiled.outputs, strict=False)
        shapes.update({spec.name: port.partial_shape for spec, port in ports})
        return engine

    return joined_engines(manifest, engine_for)


def takes_length(manifest: Manifest, length: int) -> bool:
    """Return whether a model takes texts of so many tokens."""
    text = manifest.modality
    limits = (limit for limit in manifest.signature.limits if limit.axis == 1)
    is_allowed = all(limit.outlier(np.empty((0, length))) is None for limit in limits)
    return isinstance(text, Tokenizing) and length <= text.max_length and is_allowed


def _weight_shapes(engine: Engine) -> int:
    """Return how many different shapes the weights of a compiled graph's layers have."""
    with lifecycle.in_openvino():
        kernels = engine.compiled.get_runtime_model().get_ops()
    layers = (one for one in kernels if one.get_rt_info()["layerType"].astype(str) in ("Convolution", "FullyConnected"))
    return len({str(layer.get_input_partial_shape(1)) for layer in layers})
