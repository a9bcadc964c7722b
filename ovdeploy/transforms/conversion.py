"""The transforms that give a model a precision without calibration: compressed weights, 16-bit arithmetic, or FP32."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from ovdeploy.calibration.quantizer import Precision, compress_weights
from ovdeploy.simplifying.rewrites import rewrites_in, simplified_graphs
from ovdeploy.transforms.base import IN_FLOAT, Context, Stage, Transform
from ovdeploy.transforms.model import Model


@dataclass(frozen=True)
class Conversion(Transform):
    """Compresses only the weights to integers, or has the device compute in another float type. It uses no samples.

    Attributes:
        precision: int8 or int4 for the weights; or bf16, fp16 or fp32 for the arithmetic.
        weights_only: Whether the activations stay in float.
    """

    name = "conversion"
    stage = Stage.PRECISION

    precision: str
    weights_only: bool = False

    @property
    def title(self) -> str:
        """The precision in words, such as "INT4 weights" or "BF16"."""
        return f"{self.precision.upper()} weights" if self.weights_only else self.precision.upper()

    def apply(self, model: Model, context: Context) -> Model:
        """Return the model with each of its graphs at this precision."""
        bundle = context.bundle_of(model)
        exported = bundle.read_graphs()
        # FP32 stands for the float model itself.
        graphs = (
            exported if self.precision == "fp32" else simplified_graphs(exported, bundle.manifest, context.session.feed)
        )
        if self.precision != "fp32":
            towers = {name: bundle.part(name).read_model() for name in context.session.towers_to_compress}
            exported = exported | towers
            graphs = graphs | towers
        if self.weights_only:
            for name, scope in context.scope.by_graph(exported, bundle.manifest).items():
                ignored = scope.float_nodes(exported[name], bundle.part(name).manifest, calibrates=False)
                graphs[name] = compress_weights(graphs[name], self.precision, ignored)
        return model.with_bundle(context.session.save(graphs, Precision(self.precision, self.weights_only), bundle))


@dataclass(frozen=True)
class KeepFloat(Transform):
    """Ends a recipe that is to stay in FP32, as `--search quantization=none` asks."""

    name = "keep-float"
    stage = Stage.PRECISION
    quantization = IN_FLOAT

    @property
    def title(self) -> str:
        """The word FP32."""
        return "FP32"

    def apply(self, model: Model, context: Context) -> Model:
        """Return the model with the exact rewrites, and still in FP32."""
        bundle = context.bundle_of(model)
        feed = context.session.evaluator_from(bundle).typical_feed()
        graphs = simplified_graphs(bundle.read_graphs(), bundle.manifest, feed)
        if not any(map(rewrites_in, graphs.values())):
            return model.with_bundle(bundle)
        return dataclasses.replace(model.with_bundle(bundle), graphs=graphs)
