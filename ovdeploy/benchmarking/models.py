"""Opens the models that a benchmark names, and gives each its inputs."""

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Any, cast

from ovdeploy import journal
from ovdeploy.benchmarking.inputs import Inputs
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle, is_bundle, is_graph
from ovdeploy.checkpoints.options import LoadOptions
from ovdeploy.config.defaults import as_bundle, display_name, find_data
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.options import DataOptions
from ovdeploy.data.sources import open_data
from ovdeploy.errors import InputError
from ovdeploy.exporting.options import ModelOptions


@dataclass(frozen=True)
class BenchmarkModel:
    """One model of a benchmark.

    Attributes:
        title: Its name in the results.
        source: What the caller named, which may still be a torch model.
        bundle: The model as a bundle.
        inputs: What it is timed and scored on.
    """

    title: str
    source: Any
    bundle: Bundle
    inputs: Inputs


class ModelOpener:
    """Opens a benchmark's models and their data, which stay open until `scope` closes.

    With `loads_torch`, options such as --arch are meant for the torch baseline, and not for a graph.
    """

    def __init__(self, scope: contextlib.ExitStack, options: ModelOptions, *, loads_torch: bool) -> None:
        self._scope = scope
        self._options = options
        self._loads_torch = loads_torch
        self._opened: dict[object, Indexed] = {}

    def open(self, model: Any, data: Any, metric: Any) -> BenchmarkModel:
        """Open a model, exporting it if need be, with samples from `data` or else a synthetic input."""
        options = self._for_export(model)
        bundle = self._scope.enter_context(as_bundle(model, options, as_it_is=True))
        source = bundle if model is None else model
        input_shape = self._options.get("input_shape")
        if data is None:
            inputs = Inputs.made_up(bundle.signature, input_shape)
        elif input_shape and "input_shape" not in options:
            raise InputError("--data gives the inputs their shapes, so leave out --input-shape; --batch sets the rows.")
        else:
            inputs = Inputs.real(bundle, self._samples(bundle, data), metric)
        return BenchmarkModel(display_name(source), source, bundle, inputs)

    def for_cascades(self, entries: list[BenchmarkModel], data: Any, metric: Any) -> list[BenchmarkModel]:
        """Return the models, all with a mix of real samples if the time of one of them depends on its inputs' values.

        Without `data`, the samples are those that such a model was made with. Raise InputError if a cascade has none.
        """
        bundles = [one.bundle for one in entries if one.bundle.manifest.is_cascade or one.bundle.manifest.exits]
        cascade = next((bundle for bundle in bundles if bundle.manifest.is_cascade), None)
        if cascade and data is None:
            data = find_data(cascade)
            if data is None:
                raise InputError(
                    f"{cascade} is a cascade, whose time depends on its inputs, so made-up ones would not show it. "
                    "Name real samples with --data."
                )
        if bundles and data is None:
            journal.note(f"Without --data, {bundles[0]} is timed through all of its exits")
        if not bundles or data is None:
            return entries
        with journal.muted():
            mixed = [Inputs.real(one.bundle, self._samples(one.bundle, data), metric, is_mixed=True) for one in entries]
        return [dataclasses.replace(one, inputs=inputs) for one, inputs in zip(entries, mixed, strict=True)]

    def _for_export(self, model: Any) -> ModelOptions:
        """Return the options that apply to opening a model.

        A graph is timed as it is, so its --input-shape is left out: that only says what to feed it.
        """
        if model is not None and not is_graph(model):
            return self._options
        ours = {"input_shape", *(LoadOptions.__annotations__ if self._loads_torch else ())}
        rest = {name: value for name, value in self._options.items() if name not in ours}
        is_converted = model is not None and not is_bundle(model) and rest.keys() - DataOptions.__annotations__.keys()
        return self._options if is_converted else cast(ModelOptions, rest)

    def _samples(self, bundle: Bundle, data: Any) -> Indexed:
        """Return the data as this bundle's inputs. It is read once for all the models that prepare inputs alike."""
        manifest = bundle.manifest
        key = (
            manifest.signature,
            manifest.preprocessing,
            manifest.labels,
            *map(manifest.hashes.get, manifest.modality.files),
        )
        if key not in self._opened:
            self._opened[key] = open_data(data, Encoder.of(bundle), self._options).stored(self._scope)
        return self._opened[key]
