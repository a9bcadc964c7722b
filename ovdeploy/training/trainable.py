"""Holds a torch model under training, and exports it as a bundle like the float one that it must stand in for."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openvino as ov
import torch
from torch import Tensor, nn

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.openvino_internals import store_weights_as_integers
from ovdeploy.bundle.publishing import save_ir, write_manifest_like
from ovdeploy.calibration.planning import wants_convolutions
from ovdeploy.calibration.pointwise import rewrite_as_convolutions
from ovdeploy.checkpoints.loading import copy_module
from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.checkpoints.nncf_internals import quantizers, runnable
from ovdeploy.data.dataset import Indexed, stack
from ovdeploy.errors import ExportError, gist
from ovdeploy.evaluation.parity import TOLERANCES, compare_outputs
from ovdeploy.exporting.flattening import Call, FlatModule, as_torch
from ovdeploy.exporting.observing import ForwardObserver
from ovdeploy.exporting.probing import run_example
from ovdeploy.exporting.quantized import with_qdq_pairs
from ovdeploy.exporting.routes import ROUTES, TRACING, StageFailure, plain_attention
from ovdeploy.exporting.tracing import Tracer
from ovdeploy.graph.names import node_names, renumber_new_nodes
from ovdeploy.graph.precision import has_full_range_weights
from ovdeploy.parity import Parity
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.signature import Tensors
from ovdeploy.simplifying.rewrites import simplified_and_checked


@dataclass(frozen=True)
class TrainableModel:
    """A torch model under training, with all that is needed to call it and to export it.

    Attributes:
        model: The module and its metadata.
        call: How the flat inputs are arranged into the arguments of forward.
        example: One example of those inputs, by name.
        source: The float bundle that the model is measured against.
        softmax: Whether the export adds a softmax that the module lacks.
        decoder: The user's own box decoder, which the export appends.
        devices: The device that it is evaluated on, and the target device if that differs.
    """

    model: TorchModel
    call: Call
    example: Tensors = dataclasses.field(repr=False)
    source: Bundle
    softmax: bool
    decoder: nn.Module | None = None
    devices: tuple[str, str | None] = ("CPU", None)

    @property
    def module(self) -> nn.Module:
        return self.model.module

    @property
    def gives_probabilities(self) -> bool:
        """Whether the torch module itself returns probabilities, before any softmax that the export adds."""
        return self.source.manifest.probabilities and not self.softmax

    @property
    def example_call(self) -> Arguments:
        """The example as the arguments of forward."""
        return self.call.filled(as_torch(self.example))

    def with_module(self, module: nn.Module) -> TrainableModel:
        """Return a copy of this object that holds `module` in place of its own torch module."""
        return dataclasses.replace(self, model=dataclasses.replace(self.model, module=module, in_float64=None))

    def copy(self) -> TrainableModel:
        """Return a copy with weights of its own."""
        return self.with_module(copy_module(self.module))

    def flat(self) -> FlatModule:
        """Return the module wrapped so that it takes and returns flat tuples of tensors."""
        return FlatModule(self.module, self.call, self.model.metadata.outputs, softmax=False)

    def calls(self, data: Indexed, size: int) -> Iterator[Arguments]:
        """Yield the samples as calls of forward, in batches of up to `size` that need no padding.

        A model with a fixed batch size gets full batches of that size.
        """
        fixed = None if self.takes_batches else self.source.signature.fixed_batch
        for _, alike in itertools.groupby(data, lambda sample: [array.shape for array in sample.inputs.values()]):
            while samples := list(itertools.islice(alike, fixed or (size if self.source.signature.batched else 1))):
                yield self.call.filled(as_torch(stack(samples, fixed)))

    def small_batch(self) -> tuple[Tensor, ...]:
        """Return a batch of three copies of the example's first sample, as one tensor for each input."""
        return tuple(torch.cat([tensor[:1]] * 3) for tensor in as_torch(self.example))

    @functools.cached_property
    def takes_batches(self) -> bool:
        """Whether the module itself runs on several samples at once, whatever its export does."""
        if not self.source.signature.batched:
            return False
        try:
            with torch.no_grad():
                first: Tensor = self.flat()(*self.small_batch())[0]
        except Exception:
            return False
        return first.shape[:1] == (3,)

    def export(self, folder: Path) -> Bundle:
        """Export the module with its present weights into `folder`, and return it as a bundle like the float `source`.

        The way of converting that worked for `source` is tried first. Raise ExportError if no way works.
        """
        module = copy_module(self.module).to("cpu").eval().requires_grad_(False)
        is_quantized = bool(quantizers(module))
        flat = FlatModule(module, self.call, self.model.metadata.outputs, self.softmax, self.decoder)
        with journal.progress("Exporting"), journal.quiet_native(folder), runnable(module), plain_attention():
            example = self._traced_example()
            observer = ForwardObserver.watch(flat, example)
            tracer = Tracer(with_qdq_pairs(flat, example), example, observer)
            graph, modules = self._convert(tracer, folder)
        if is_quantized:
            graph = simplified_and_checked(graph, self.source.signature, [self.example])
        if is_quantized and wants_convolutions(graph, *self.devices):
            exported_names = node_names(graph)
            rewrite_as_convolutions(graph)
            store_weights_as_integers(graph)
            renumber_new_nodes(graph, exported_names)
        save_ir(graph, folder)
        return write_manifest_like(
            folder,
            self.source,
            precision="int8" if is_quantized else "fp32",
            modules=modules,
            full_range_weights=has_full_range_weights(graph),
        )

    def parity_with(self, bundle: Bundle) -> Parity:
        """Compare the torch module's outputs on the example with those of `bundle`, and return the result."""
        flat = FlatModule(self.module, self.call, self.model.metadata.outputs, self.softmax, self.decoder)
        outputs = Engine(bundle.read_model(), bundle.signature, Settings())(self.example)
        tolerance = TOLERANCES[bundle.manifest.precision]
        return Parity.of([compare_outputs(run_example(flat.run, self.example), outputs, "an example", tolerance)])

    def _traced_example(self) -> Tensors:
        """Return the example inputs, resized to the shapes at which the float bundle was traced if it records any.

        Tracing at the example's own shapes might give a graph that is wrong at other sizes.
        """
        shapes = self.source.manifest.steps[0].get("attempts", [{}])[-1].get("traced_shapes")
        if not shapes:
            return self.example
        return {
            name: np.resize(array, shape) for (name, array), shape in zip(self.example.items(), shapes, strict=True)
        }

    def _convert(self, tracer: Tracer, folder: Path) -> tuple[ov.Model, dict[str, str]]:
        """Convert the model to an OpenVINO graph, and return that with the name of the torch module behind each node.

        The export route that made the float bundle is tried first, and then the others. Raise ExportError if all fail.
        """
        proven = self.source.manifest.steps[0]["route"]
        failures = []
        others = [route for route in ROUTES if route not in (proven, "script")]
        if proven not in TRACING and tracer.observer.reads:
            # The model reads its inputs' values, and a trace would keep only the example's.
            others = [route for route in others if route not in TRACING]
        for route in (proven, *others):
            try:
                graph, modules = tracer.by_route(route, self.source.signature, folder)
            except StageFailure as failure:
                journal.log.info("The %s route failed", route, exc_info=failure.cause)
                failures.append(f"\n  {route}: {failure.stage}: {gist(failure.cause, 200)}")
                for stale in folder.iterdir():
                    stale.unlink()
            else:
                assert graph is not None
                return graph, modules
        raise ExportError(f"No route could convert the compressed model.{''.join(failures)}")
