"""The calls to NNCF: one calibration, or one compression of the weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.graph import graph_precision
from ovdeploy.calibration.nncf_loading import using_nncf
from ovdeploy.calibration.recurrent import fit_lstms_to_their_kernel
from ovdeploy.data.batching import batch_size, stack
from ovdeploy.data.dataset import Indexed
from ovdeploy.errors import InputError, OvdeployError, gist
from ovdeploy.signature import Signature, Tensors


@dataclass(frozen=True)
class Recipe:
    """The choices behind one calibration."""

    transformer: bool = False
    # Asymmetric activations, for values that are not centred on zero or clipped at it.
    asymmetric: bool = False
    # Seven-bit weights, whose sums cannot saturate.
    half_range: bool = False
    # Linear layers as 1×1 convolutions.
    pointwise: bool = False
    target: str = "ANY"
    ignored: frozenset[str] = frozenset()
    # One of NNCF's RangeEstimatorParametersSet.
    ranges: str = "MEAN_MINMAX"
    full_bias_correction: bool = False
    smoothing: float = 0.95
    # Whether NNCF may take a batch's statistics apart by sample, which needs the batch first in every tensor.
    batch_leads: bool = True

    @property
    def by_sample(self) -> bool:
        return self.batch_leads and not self.transformer and not self.full_bias_correction


class _Feeds:
    """The calibration batches, all of one size. NNCF reads them several times."""

    def __init__(self, data: Indexed, signature: Signature, recipe: Recipe) -> None:
        self._data, self.size = data, signature.fixed_batch or 1
        has_one_shape = all(None not in spec.shape[1:] for spec in signature.inputs)
        if has_one_shape and recipe.by_sample:
            self.size = batch_size(data[0], signature)

    def __len__(self) -> int:
        return -(-len(self._data) // self.size)

    def __iter__(self) -> Iterator[Tensors]:
        for start in range(0, len(self._data), self.size):
            yield stack([self._data[row % len(self._data)] for row in range(start, start + self.size)])


def calibrate(model: ov.Model, signature: Signature, data: Indexed, recipe: Recipe) -> ov.Model:
    """A quantized copy whose weights are still floats, so that any layer can go back to float."""
    feeds = _Feeds(data, signature, recipe)
    with calling_nncf(f"Calibrating on {len(data)} samples") as nncf:
        from nncf.quantization.range_estimator import RangeEstimatorParameters, RangeEstimatorParametersSet

        is_default = recipe.ranges == Recipe.ranges
        ranges = RangeEstimatorParameters() if is_default else getattr(RangeEstimatorParametersSet, recipe.ranges)
        quantized = nncf.quantize(
            model.clone(),
            nncf.Dataset(feeds),
            subset_size=len(feeds),
            preset=nncf.QuantizationPreset.MIXED if recipe.asymmetric else nncf.QuantizationPreset.PERFORMANCE,
            target_device=nncf.TargetDevice[recipe.target],
            model_type=nncf.ModelType.TRANSFORMER if recipe.transformer else None,
            fast_bias_correction=not recipe.full_bias_correction,
            ignored_scope=nncf.IgnoredScope(names=sorted(recipe.ignored), validate=False),
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                overflow_fix=nncf.OverflowFix.ENABLE if recipe.half_range else nncf.OverflowFix.DISABLE,
                # Ranges are means over samples, so a batch must not count as one sample.
                batchwise_statistics=feeds.size > 1 and recipe.by_sample,
                activations_range_estimator_params=ranges,
                smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=recipe.smoothing),
                backend_params={"compress_weights": False},
            ),
        )
    fit_lstms_to_their_kernel(quantized, half_range=recipe.half_range)
    return quantized


def compress_weights(model: ov.Model, precision: str, ignored: frozenset[str]) -> ov.Model:
    """A copy with INT8 or INT4 weights and float activations."""
    with calling_nncf("Compressing the weights") as nncf:
        scope = nncf.IgnoredScope(names=sorted(ignored), validate=False)
        if precision == "int8":
            return nncf.compress_weights(model.clone(), mode=nncf.CompressWeightsMode.INT8_ASYM, ignored_scope=scope)
        odd_widths = nncf.AdvancedCompressionParameters(group_size_fallback_mode=nncf.GroupSizeFallbackMode.ADJUST)
        compressed = nncf.compress_weights(
            model.clone(),
            mode=nncf.CompressWeightsMode.INT4_ASYM,
            group_size=64,
            ignored_scope=scope,
            advanced_parameters=odd_widths,
        )
    if graph_precision(compressed) != "int4-weights":
        raise InputError(
            "No layer of this model can take INT4 weights: that needs linear layers, other than the last, whose "
            "width is a multiple of 32. Use --precision int8."
        )
    return compressed


@contextlib.contextmanager
def calling_nncf(title: str) -> Iterator[Any]:
    with journal.task(title), using_nncf() as nncf:
        try:
            yield nncf
        except (OvdeployError, OSError):
            raise
        except Exception as error:
            journal.log.info("NNCF failed", exc_info=True)
            raise InputError(
                f"NNCF cannot quantize this model: {gist(error)}. Leave the layer at fault out with --ignore."
            ) from error
