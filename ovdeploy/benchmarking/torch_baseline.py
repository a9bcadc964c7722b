"""Runs the torch model behind a benchmarked one eagerly, as its baseline."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch

from ovdeploy import journal
from ovdeploy.benchmarking.cases import BenchmarkCase, baseline_setup, batches_for, on_baseline
from ovdeploy.benchmarking.config import BenchmarkConfig
from ovdeploy.benchmarking.models import BenchmarkModel
from ovdeploy.bundle.folder import is_graph
from ovdeploy.checkpoints.loading import load_model
from ovdeploy.checkpoints.model import precision_of
from ovdeploy.checkpoints.nncf_internals import runnable
from ovdeploy.errors import InputError
from ovdeploy.exporting.box_decoding import own_decoder
from ovdeploy.exporting.detectors import without_postprocessing
from ovdeploy.exporting.examples import make_example
from ovdeploy.exporting.flattening import FlatModule
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.exporting.origins import origin_of
from ovdeploy.exporting.pixels import from_pixels
from ovdeploy.exporting.probing import run_example
from ovdeploy.runtime.onnx_session import OtherRuntime
from ovdeploy.signature import Array


class TorchRunner(OtherRuntime):
    """Runs a torch model on a bundle's inputs, with a given number of threads."""

    def __init__(self, flat: FlatModule, entry: BenchmarkModel, threads: int) -> None:
        super().__init__(entry.bundle.signature)
        self._flat = flat
        self._entry = entry
        self._threads = threads

    def run(self, arrays: Sequence[Array]) -> Sequence[Array]:
        before = torch.get_num_threads()
        if before != self._threads:
            torch.set_num_threads(self._threads)
        try:
            return list(run_example(self._flat.run, _as_torch_takes(self._entry, arrays)).values())
        finally:
            if before != self._threads:
                torch.set_num_threads(before)


def on_torch(
    entries: list[BenchmarkModel], config: BenchmarkConfig, options: ModelOptions, scope: contextlib.ExitStack
) -> Iterator[BenchmarkCase]:
    """Yield the rows of `--baseline torch`: each original torch model, loaded for each batch size and thread count.

    Bundles with the same source, such as a float one and its INT8 form, share their rows. Raise InputError if no
    model's source is known.
    """
    sources: dict[object, tuple[BenchmarkModel, Any, ModelOptions]] = {}
    for entry in entries:
        found = _source_of(entry, options)
        if found:
            sources.setdefault(entry.bundle.manifest.source.get("sha256") or found[0], (entry, *found))
    if not sources:
        raise InputError(
            "--baseline torch needs the torch model, and no model here records a checkpoint or a hub name. "
            "Name the checkpoint as a model; in Python, pass the module."
        )
    for entry, source, own_options in sources.values():
        flat = _load(entry, source, own_options, scope)
        precision = precision_of(flat.inner)
        size = sum(tensor.nbytes for tensor in flat.inner.state_dict().values() if isinstance(tensor, torch.Tensor))
        for wanted, batch in itertools.product(config.threads, batches_for(entry, config)):
            threads = wanted or torch.get_num_threads()
            setup = baseline_setup(entry, "torch", precision, batch=batch, threads=threads, size_bytes=size)
            yield on_baseline(entry, setup, TorchRunner(flat, entry, threads))


def _source_of(entry: BenchmarkModel, options: ModelOptions) -> tuple[Any, ModelOptions] | None:
    """Return the torch model or checkpoint behind a benchmarked model and its options, or None if it is unknown."""
    if not is_graph(entry.source):
        return entry.source, options
    origin = origin_of(entry.bundle, "--baseline torch")
    given = cast(ModelOptions, {name: value for name, value in options.items() if value is not None})
    return (origin.model, origin.options | given) if origin else None


def _load(entry: BenchmarkModel, source: Any, options: ModelOptions, scope: contextlib.ExitStack) -> FlatModule:
    """Load a torch model, wrapped so that it takes and gives the same tensors as the benchmarked bundle."""
    manifest = entry.bundle.manifest
    with journal.quiet():
        model = load_model(source, options)
    if not options.get("postprocess", True):
        model = without_postprocessing(model)
    scope.enter_context(runnable(model.module))
    given = options.get("example")
    if given is None and model.metadata.example is None:
        feed = entry.inputs.feeds(manifest.signature.fixed_batch or 1)[0]
        given = tuple(_as_torch_takes(entry, list(feed.values())).values())
    shapeless = cast(ModelOptions, {name: value for name, value in options.items() if name != "input_shape"})
    example = make_example(model, given, shapeless)
    flat = FlatModule(model.module, example.call, model.metadata.outputs, False, own_decoder(options))
    outputs = run_example(flat.run, example.tensors)
    if (len(example.tensors), len(outputs)) != (len(manifest.signature.inputs), len(manifest.signature.outputs)):
        raise InputError(
            f"The torch model's inputs and outputs are not those of {entry.title}. Name the checkpoint as a model, "
            "with the options that it was exported with."
        )
    # A softmax that export added is part of the work, and of what the metric reads.
    scores = next(iter(outputs.values()))
    flat.softmax = manifest.probabilities and not (scores.size and scores.min() >= 0 and scores.max() <= 1)
    return flat


def _as_torch_takes(entry: BenchmarkModel, arrays: Sequence[Array]) -> dict[str, Array]:
    """Return a bundle's inputs by name, as its torch model takes them: with any embedded preprocessing applied."""
    manifest = entry.bundle.manifest
    steps = manifest.modality.image_steps
    if steps and steps.embedded:
        arrays = [from_pixels(arrays[0], dataclasses.replace(steps, embedded=False, layout="NCHW"))]
    return {spec.name: array for spec, array in zip(manifest.signature.inputs, arrays, strict=True)}
