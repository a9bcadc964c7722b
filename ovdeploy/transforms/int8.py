"""The transform that quantizes weights and activations to INT8 by calibration. `calibration/` has the mathematics."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import openvino as ov

from ovdeploy import journal
from ovdeploy.calibration.ir_backend import IrBackend
from ovdeploy.calibration.planning import QuantizationScope
from ovdeploy.calibration.quantizer import QuantizationConfig
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.settings.checks import one_of
from ovdeploy.settings.fields import setting
from ovdeploy.transforms.base import BY_CALIBRATION, Context, Stage, Transform
from ovdeploy.transforms.checks import share_below_one
from ovdeploy.transforms.model import Model

_AUTO = "auto"
_RANGES = (_AUTO, "minmax", "quantile")
_ACTIVATIONS = (_AUTO, "symmetric", "asymmetric")
# What a QuantizationConfig calls the ways to choose ranges.
_CONFIG_RANGES = {"minmax": "MINMAX", "quantile": "MEAN_QUANTILE"}


@dataclass(frozen=True)
class Int8(Transform):
    """Quantizes the model by calibration. A setting that is None is chosen from the graph, or by a search's repairs."""

    name = "int8"
    stage = Stage.PRECISION
    quantization = BY_CALIBRATION

    ranges: str | None = setting(
        None, "How the activations' ranges are chosen.", check=one_of("ranges", _RANGES), search=_RANGES
    )
    activations: str | None = setting(
        None,
        "Whether the activations' ranges are centred on zero.",
        check=one_of("activations", _ACTIVATIONS),
        search=_ACTIVATIONS,
    )
    # The full correction takes many times as long, so it is tried only on request.
    bias_correction: str | None = setting(
        None, "How the biases are corrected.", check=one_of("bias correction", ("fast", "full")), search=("fast",)
    )
    smoothing: float | None = setting(
        None, "SmoothQuant's strength.", check=share_below_one, searchable=True, type=float
    )

    @property
    def title(self) -> str:
        """ "INT8" and any choice of ranges or activations, such as "INT8, minmax ranges", for a candidate's title."""
        choices = {"ranges": self.ranges, "activations": self.activations}
        named = [f"{choice} {what}" for what, choice in choices.items() if choice not in (None, _AUTO)]
        return ", ".join(["INT8", *named])

    @classmethod
    def applies_to(cls, model: Model, context: Context) -> str | None:
        """Return None for a model of one graph, or else the reason why this transform cannot calibrate it."""
        return "it has several graphs, which only quantize calibrates" if len(model.graphs) > 1 else None

    def apply(self, model: Model, context: Context) -> Model:
        """Return the model in INT8, calibrated on the run's calibration samples."""
        model = model.with_bundle(context.bundle_of(model))
        if context.recipe.rewrites:
            graph = self._quantize_rewritten(model, context)
        elif model.stored.bundle is context.session.source:
            backend = context.once(source_backend)
            graph = backend.calibrate(self._adjusted(backend.config)).build()
        else:
            graph = self._quantize_trained(model, context)
        return model.with_bundle(context.session.save(graph, like=model.stored.bundle))

    def _quantize_rewritten(self, model: Model, context: Context) -> ov.Model:
        """Calibrate a rewritten model on samples in the form that it takes, with settings chosen from its own graph."""
        scope = context.scope
        if model.float_patterns:
            scope = dataclasses.replace(scope, ignore=[*scope.patterns, *model.float_patterns])
        evaluator = context.session.evaluator_from(model.stored.bundle)
        context.supervisor.check_in_float(evaluator)
        with journal.muted():
            backend = _backend(model, evaluator, scope, context)
        if not self.settings:
            return context.supervisor.calibrate(backend, evaluator)
        return backend.calibrate(self._adjusted(backend.config)).build()

    def _quantize_trained(self, model: Model, context: Context) -> ov.Model:
        """Calibrate a model that differs from the source only in its weights and widths, with the source's settings."""
        ignored = context.scope.float_nodes(model.graph, model.manifest)
        config = dataclasses.replace(context.once(source_backend).config, ignored=ignored)
        with journal.muted():
            backend = _backend(model, context.session.evaluator, context.scope, context)
        return backend.calibrate(self._adjusted(config)).build()

    def _adjusted(self, usual: QuantizationConfig) -> QuantizationConfig:
        """Return the calibration settings `usual`, overridden by this transform's own settings."""
        return dataclasses.replace(
            usual,
            ranges=_CONFIG_RANGES.get(self.ranges or _AUTO, usual.ranges),
            asymmetric=usual.asymmetric if self.activations in (None, _AUTO) else self.activations == "asymmetric",
            full_bias_correction=self.bias_correction == "full",
            smoothing=usual.smoothing if self.smoothing is None else self.smoothing,
        )


def source_backend(context: Context) -> IrBackend:
    """Return a back end for the run's float model. Get it through `context.once`, so that its statistics are shared."""
    return _backend(Model.of(context.session.source), context.session.evaluator, context.scope, context)


def _backend(model: Model, evaluator: Evaluator, scope: QuantizationScope, context: Context) -> IrBackend:
    return IrBackend(model.graph, evaluator.signature, model.manifest, evaluator, scope, context.session.settings)
