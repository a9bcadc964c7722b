"""The fixed candidates that every search begins with, before any trial is drawn."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ovdeploy.errors import InputError
from ovdeploy.evaluation.limits import LimitReached, Limits
from ovdeploy.runtime.devices import capabilities
from ovdeploy.search.onnx_ptq import OnnxQuantization
from ovdeploy.search.precision.quantized_graph import QuantizedGraph
from ovdeploy.search.precision.search import PrecisionSearch
from ovdeploy.search.study.trial_runner import LEAST_SECONDS, TrialModel, TrialRunner
from ovdeploy.transforms.base import Recipe
from ovdeploy.transforms.conversion import Conversion
from ovdeploy.transforms.int8 import Int8, source_backend
from ovdeploy.transforms.model import Model

# The names by which a study stores its fixed candidates. They must not change, or stored studies would repeat them.
FLOAT = "FP32"
PLAIN_INT8 = "plain INT8"
REPAIRED_INT8 = "repaired INT8"
BF16 = "BF16"
FP16 = "FP16"
INT8_WEIGHTS = "INT8 weights"
ONNX_BASELINE = "INT8 under ONNX Runtime, for comparison only"

# The recipe of each one that can win.
FIXED_RECIPES = {
    FLOAT: Recipe((Conversion("fp32"),)),
    PLAIN_INT8: Recipe((Int8(),)),
    REPAIRED_INT8: Recipe((Int8(),)),
    BF16: Recipe((Conversion("bf16"),)),
    FP16: Recipe((Conversion("fp16"),)),
    INT8_WEIGHTS: Recipe((Conversion("int8", weights_only=True),)),
}


def in_float_arithmetic(device: str) -> list[str]:
    """Return the names of the fixed candidates BF16 and FP16, if the device supports them, and of INT8 weights."""
    offered = capabilities(device)
    return [*(name for name in (BF16, FP16) if name in offered), INT8_WEIGHTS]


class FixedCandidates:
    """Makes the fixed candidates by their names.

    Args:
        runner: The study's model and data.
        seconds_to_repair: Tells how long the repair of INT8 may take, when that begins.
    """

    def __init__(self, runner: TrialRunner, seconds_to_repair: Callable[[], float]) -> None:
        self._session = runner.session
        self._context = runner.context
        self._seconds_to_repair = seconds_to_repair

    def make(self, name: str) -> TrialModel:
        """Make the fixed candidate of this name, and save it in the work folder."""
        if name == PLAIN_INT8:
            return TrialModel(self._session.save(self._plain.build()), name)
        if name == REPAIRED_INT8:
            return self._repaired()
        if name == ONNX_BASELINE:
            quantization = OnnxQuantization()
            return TrialModel(quantization.save(self._session, quantization.search(self._session).first()), name)
        model = FIXED_RECIPES[name].apply(Model.of(self._session.source), self._context)
        return TrialModel(self._context.bundle_of(model), name, is_source=name == FLOAT)

    @functools.cached_property
    def _plain(self) -> QuantizedGraph:
        """Plain INT8 with its calibration, which the repairs start from."""
        backend = self._context.once(source_backend)
        return QuantizedGraph(backend.calibrate(backend.config))

    def _repaired(self) -> TrialModel:
        """Run the precision search of `quantize` from plain INT8, and return the first model that it accepts.

        Raise InputError if it accepts none, or runs out of time.
        """
        limits = Limits(timeout=max(self._seconds_to_repair(), LEAST_SECONDS))
        search = PrecisionSearch(self._context.once(source_backend), self._session.evaluator, limits)
        self._session.trials = search.judge.trials
        search.judge.run(self._plain, ignore_limits=True)
        try:
            graph = next(search.improve(self._plain), None)
        except LimitReached:
            raise InputError("the time ran out") from None
        if graph is None:
            raise InputError("no calibration fix met the budget, even with layers in float")
        return TrialModel(self._session.save(graph.build()), graph.title)
