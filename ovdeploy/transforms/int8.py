"""The transform that quantizes weights and activations to INT8 by calibration. `calibration/` has the mathematics."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from ovdeploy import journal
from ovdeploy.calibration.planning import QuantizationScope
from ovdeploy.calibration.quantizer import QuantizationConfig
from ovdeploy.calibration.several_graphs import ModelBackend
from ovdeploy.calibration.towers import backend_with_towers
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.settings.checks import one_of
from ovdeploy.settings.fields import setting
from ovdeploy.transforms.base import BY_CALIBRATION, Context, Graphs, Stage, Transform
from ovdeploy.transforms.checks import share_below_one
from ovdeploy.transforms.model import Model

_AUTO = "auto"
ALWAYS = "always"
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
        None, "Bias correction: fast or full.", check=one_of("bias correction", ("fast", "full")), search=("fast",)
    )
    smoothing: float | None = setting(
        None, "SmoothQuant's strength.", check=share_below_one, searchable=True, type=float
    )
    repair: str | None = setting(
        None,
        "auto, or always to repair a reduced model's INT8 even if the search samples accept it as it is.",
        check=one_of("repair", (_AUTO, ALWAYS)),
        searchable=True,
    )

    @property
    def title(self) -> str:
        """ "INT8" and any choice of ranges or activations, such as "INT8, minmax ranges", for a candidate's title."""
        choices = {"ranges": self.ranges, "activations": self.activations}
        named = [f"{choice} {what}" for what, choice in choices.items() if choice not in (None, _AUTO)]
        return ", ".join(["repaired INT8" if self.repair == ALWAYS else "INT8", *named])

    def apply(self, model: Model, context: Context) -> Model:
        """Return the model with each of its graphs in INT8, calibrated on the run's calibration samples."""
        model = model.with_bundle(context.bundle_of(model))
        if context.recipe.rewrites:
            graphs = self._quantize_rewritten(model, context)
        elif model.stored.bundle is context.session.source:
            graphs = context.once(source_backend).calibrate_adjusted(self._adjusted).build()
        else:
            graphs = self._quantize_changed(model, context)
        return model.with_bundle(context.session.save(graphs, like=model.stored.bundle))

    def _quantize_rewritten(self, model: Model, context: Context) -> Graphs:
        """Calibrate a rewritten model on samples in the form that it takes, with settings chosen from its graphs."""
        scope = context.scope
        if model.float_patterns:
            scope = dataclasses.replace(scope, ignore=[*scope.patterns, *model.float_patterns])
        # Calibration takes the most memory of any step, and needs neither float engine.
        context.session.evaluator.release_reference()
        evaluator = context.session.evaluator_from(model.stored.bundle)
        context.supervisor.check_in_float(evaluator)
        evaluator.release_reference()
        with journal.muted():
            backend = _backend(model, evaluator, scope, context)
        if self.settings.keys() <= {"repair"}:
            return context.supervisor.calibrate(backend, evaluator, repairs=self.repair == ALWAYS)
        return backend.calibrate_adjusted(self._adjusted).build()

    def _quantize_changed(self, model: Model, context: Context) -> Graphs:
        """Calibrate a model that differs from the source only in its weights and widths, as after training.

        A single graph takes the source's settings. Of several, each takes those that are chosen from it.
        """
        with journal.muted():
            backend = _backend(model, context.session.evaluator, context.scope, context)
        if model.manifest.graphs:
            return backend.calibrate_adjusted(self._adjusted).build()
        ignored = context.scope.float_nodes(model.graph, model.manifest)
        config = dataclasses.replace(context.once(source_backend).config, ignored=ignored)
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


def source_backend(context: Context) -> ModelBackend:
    """Return a back end for the run's float model. Get it through `context.once`, so that its statistics are shared."""
    return _backend(Model.of(context.session.source), context.session.evaluator, context.scope, context)


def _backend(model: Model, evaluator: Evaluator, scope: QuantizationScope, context: Context) -> ModelBackend:
    return backend_with_towers(model.graphs, model.manifest, evaluator, scope, context.session.settings)
