"""The protocols by which other packages calibrate a model and build its INT8 graphs, whatever the file format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ovdeploy.calibration.plan import ALL_INT8, PrecisionPlan, QuantizerGroup
from ovdeploy.calibration.quantizer import QuantizationConfig
from ovdeploy.data.dataset import Indexed
from ovdeploy.graph.cost import GraphCost
from ovdeploy.signature import Tensors


class CalibrationData(Protocol):
    """The samples that a back end may read. An `Evaluator` has them."""

    @property
    def calibration(self) -> Indexed:
        """The samples that set the quantizers' ranges."""

    @property
    def rare_samples(self) -> Indexed:
        """Further samples of the rare classes, which join the calibration samples if `rare_classes` is set."""

    @property
    def feeds(self) -> Sequence[Tensors]:
        """A few batches of the model's inputs, on which noise is measured and time is estimated."""


@dataclass(frozen=True)
class NoiseCauses:
    """Where a calibrated graph's noise comes from. Each number is a share of the signal, summed over the groups.

    Attributes:
        clipping: The noise from activations that lie outside their range.
        rounding: The noise from rounding the activations.
        weights: The noise from rounding the weights.
        total: The noise from all three.
        has_heavy_tails: Whether a few spikes make most values of some activation round to zero.
        uses_gptq: Whether the weights were rounded so that their errors cancel.
    """

    clipping: float
    rounding: float
    weights: float
    total: float
    has_heavy_tails: bool
    uses_gptq: bool


class CalibratedGraph(Protocol):
    """A model with fitted quantizers, from which a runnable graph can be built for any precision plan."""

    @property
    def groups(self) -> Sequence[QuantizerGroup]:
        """The groups of layers that a precision plan can each put in INT8 or float, roughly in the order they run."""

    @property
    def dynamic_gains(self) -> Mapping[str, float]:
        """By group name, the share of its quantization error that dynamic INT8 would remove.

        A group with no gain cannot run in dynamic INT8.
        """

    @property
    def noise_causes(self) -> NoiseCauses | None:
        """The quantization error split into clipping, rounding and weights; None if that is not estimated."""

    def noise(self) -> Mapping[str, float]:
        """Return, by group name, the squared error that quantizing the group is expected to add.

        Each is a share of the signal, from 0 (harmless) to 1 (all lost).
        """

    def build(self, plan: PrecisionPlan = ALL_INT8) -> Any:
        """Return the graph that computes as `plan` says, in the form that its back end compiles."""


Calibrated = TypeVar("Calibrated", bound=CalibratedGraph)


class Backend(Protocol[Calibrated]):
    """Calibrates one float model for one file format, and runs the graphs that are built from it."""

    @property
    def config(self) -> QuantizationConfig:
        """The settings of plain INT8, as chosen from the graph and the target device."""

    def calibrate(self, config: QuantizationConfig) -> Calibrated:
        """Return the model with its quantizers fitted under `config`. Statistics are reused between calls."""

    def compile(self, graph: Any) -> Any:
        """Return an engine that an `Evaluator` can score, for a graph that `build` gave."""

    def cost(self, calibrated: Calibrated, *, in_float: bool) -> GraphCost:
        """Estimate the time of each layer, with every group in float or with every group in INT8."""
