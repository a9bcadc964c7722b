"""Saves a candidate, reloads it, and gives the verdict on that file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import openvino as ov

from ovdeploy.bundle.folder import Bundle
from ovdeploy.evaluation.budget import Verdict
from ovdeploy.runtime.engine import Engine, Settings
from ovdeploy.runtime.kernels import Layer, layer_precisions


@dataclass(frozen=True)
class Shipped:
    """A candidate as saved and reloaded."""

    bundle: Bundle
    engine: Engine
    layers: list[Layer]

    @classmethod
    def of(cls, model: ov.Model, save: Callable[[ov.Model], Bundle], settings: Settings) -> Shipped:
        return cls.load(save(model), settings)

    @classmethod
    def load(cls, bundle: Bundle, settings: Settings) -> Shipped:
        graph = bundle.read_model()
        engine = Engine(graph, bundle.signature, settings)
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

    @property
    def float_layers(self) -> tuple[str, ...]:
        """The layers that did not get the precision asked for."""
        return tuple(dict.fromkeys(layer.name for layer in self.layers if not self._has_precision(layer)))

    @property
    def is_compressed(self) -> bool:
        return any(map(self._has_precision, self.layers))

    def _has_precision(self, layer: Layer) -> bool:
        wanted = self.bundle.manifest.precision
        return layer.weights.startswith("int") if wanted.endswith("-weights") else layer.precision == wanted
