"""Saves a candidate, reloads it, and gives the verdict on that file."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field

import openvino as ov

from ovdeploy.bundle.folder import Bundle
from ovdeploy.calibration import onnx_layers
from ovdeploy.evaluation.budget import Verdict
from ovdeploy.evaluation.drops import PairedScores
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.kernels import Layer, float_layer_names, layer_precisions
from ovdeploy.runtime.onnx_session import OnnxSession, backend_of
from ovdeploy.runtime.profiling import KernelTime, profile
from ovdeploy.runtime.settings import Settings
from ovdeploy.signature import Tensors

Compiled = Engine | OnnxSession
_PROFILED_RUNS = 20


@dataclass(frozen=True)
class Shipped:
    """A candidate as saved and reloaded, under the runtime that it is made for."""

    bundle: Bundle
    engine: Compiled
    layers: list[Layer]

    @classmethod
    def of(cls, model: ov.Model, save: Callable[[ov.Model], Bundle], settings: Settings) -> Shipped:
        return cls.load(save(model), settings)

    @classmethod
    def load(cls, bundle: Bundle, settings: Settings) -> Shipped:
        if backend_of(bundle) == "onnxruntime":
            session = OnnxSession.of(bundle)
            return cls(bundle, session, onnx_layers.layers_under(session, bundle))
        graph = bundle.read_model()
        arithmetic = bundle.manifest.inference_precision
        engine = Engine(graph, bundle.signature, dataclasses.replace(settings, inference_precision=arithmetic))
        return cls(bundle, engine, layer_precisions(graph, engine.compiled, bundle.manifest.modules))


@dataclass(frozen=True)
class Screening:
    """A model's score on the search samples, and the drop that a search should stay within."""

    baseline: float
    achieved: float
    drop: float
    aim: float
    divergence: float

    @property
    def is_safe(self) -> bool:
        return self.drop <= self.aim


@dataclass(frozen=True)
class Judged:
    title: str
    bundle: Bundle
    layers: list[Layer]
    verdict: Verdict
    # What the verdict rests on.
    scores: PairedScores | None = field(default=None, repr=False, compare=False)

    @property
    def float_layers(self) -> tuple[str, ...]:
        return float_layer_names(self.layers, self.bundle.manifest.precision)

    @property
    def is_compressed(self) -> bool:
        return any(layer.has_precision(self.bundle.manifest.precision) for layer in self.layers)

    def kernel_times(self, feed: Tensors, settings: Settings) -> list[KernelTime]:
        bundle = self.bundle
        if backend_of(bundle) == "onnxruntime":
            return onnx_layers.kernel_times(OnnxSession.of(bundle), onnx_layers.wiring_of(bundle), feed, _PROFILED_RUNS)
        return profile(bundle.read_model(), bundle.signature, feed, settings, _PROFILED_RUNS)
