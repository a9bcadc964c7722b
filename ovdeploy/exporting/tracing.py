"""Converts a torch model by one route, and finds the torch module behind each node of the result."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import openvino as ov

from ovdeploy.bundle.manifest import ONNX_FILE
from ovdeploy.checkpoints.torch_internals import PACK
from ovdeploy.exporting.attempts import Stage
from ovdeploy.exporting.flattening import FlatModule
from ovdeploy.exporting.module_names import graph_modules, onnx_modules, with_folded_layers
from ovdeploy.exporting.observing import ForwardObserver, TracedReads
from ovdeploy.exporting.onnx_files import onnx_to_ir, tidy_onnx
from ovdeploy.exporting.packed_sequences import PaddedSequences
from ovdeploy.exporting.routes import TO_ONNX, TRACING, StageFailure, convert_directly, stage
from ovdeploy.exporting.torchvision_internals import masks_without_a_loop
from ovdeploy.exporting.verification import conform
from ovdeploy.signature import Signature, Tensors


@dataclass(frozen=True)
class Tracer:
    flat: FlatModule
    example: Tensors
    observer: ForwardObserver
    reads: TracedReads = field(default_factory=TracedReads)

    def by_route(
        self, route: str, signature: Signature, folder: Path, *, onnx_only: bool = False
    ) -> tuple[ov.Model | None, dict[str, str]]:
        """Convert the model with the exporter named `route`. Return the OpenVINO graph, and a map from its nodes to
        torch modules.

        A route through ONNX leaves the ONNX file in `folder`. A failure raises StageFailure, except that with
        `onnx_only` the result is (None, {}) if only OpenVINO cannot read that file.
        """
        padded = PaddedSequences() if route in TRACING and self.observer.called(PACK) else nullcontext()
        reads = self.reads if route in TRACING and self.observer.reads else nullcontext()
        if route not in TO_ONNX:
            with stage(Stage.TORCH_TO_IR), padded, masks_without_a_loop(), reads:
                model = conform(convert_directly(self.flat, self.example), signature)
                return model, self._named(model, {})
        path = folder / ONNX_FILE
        with stage(Stage.TORCH_TO_ONNX):
            with padded, masks_without_a_loop(), reads:
                TO_ONNX[route](self.flat, signature, self.example, path)
            proto = onnx.load(path, load_external_data=False)
            names = onnx_modules(proto, (name for name, _ in self.flat.inner.named_modules(remove_duplicate=False)))
            tidy_onnx(proto, folder, folder)
        try:
            with stage(Stage.ONNX_TO_IR):
                model = conform(onnx_to_ir(path, proto), signature)
        except StageFailure:
            if onnx_only:
                return None, {}
            raise
        return model, self._named(model, names)

    def _named(self, model: ov.Model, from_onnx: dict[str, str]) -> dict[str, str]:
        return with_folded_layers(
            model, graph_modules(model, from_onnx), self.observer.normalised_layers, self.observer.recurrent_layers
        )
