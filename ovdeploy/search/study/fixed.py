"""The fixed candidates that every search begins with, the most promising first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from ovdeploy.calibration.quantizer import Precision
from ovdeploy.errors import InputError
from ovdeploy.evaluation.limits import LimitReached, Limits
from ovdeploy.runtime.devices import capabilities
from ovdeploy.search.onnx_ptq import OnnxQuantization
from ovdeploy.search.precision.quantized_graph import QuantizedGraph
from ovdeploy.search.ptq import PrecisionConversion
from ovdeploy.search.study.trial_runner import TrialModel, TrialRunner

FLOAT, PLAIN_INT8, REPAIRED_INT8 = "FP32", "plain INT8", "repaired INT8"
ONNX_BASELINE = "INT8 under ONNX Runtime, for comparison only"


def fixed_candidates(
    runner: TrialRunner,
    is_well_inside: Callable[[str], bool],
    is_far_ahead: Callable[[str], bool],
    seconds_to_repair: Callable[[], float],
    *,
    baseline: bool,
) -> Iterator[tuple[str, Callable[[], TrialModel]]]:
    """Each one's name and its maker.

    `is_well_inside` tells whether an earlier one is well inside the budget, and `is_far_ahead` whether it is also
    too fast for any that computes in float.
    """
    session = runner.session

    def converted(precision: Precision) -> tuple[str, Callable[[], TrialModel]]:
        conversion = PrecisionConversion(precision)
        return conversion.title, lambda: TrialModel(
            conversion.convert(session), conversion.title, is_source=conversion.title == FLOAT
        )

    @functools.cache
    def plain() -> QuantizedGraph:
        return runner.search.first()

    def repaired() -> TrialModel:
        search = runner.search
        search.judge.limits = Limits(max(seconds_to_repair(), 1e-3))
        session.trials = search.judge.trials
        search.judge.run(plain(), ignore_limits=True)
        try:
            graph = next(search.improve(plain()), None)
        except LimitReached:
            raise InputError("the time ran out") from None
        if graph is None:
            raise InputError("no calibration fix met the budget, even with layers in float")
        return TrialModel(session.save(graph.build()), graph.title)

    def under_onnxruntime() -> TrialModel:
        quantization = OnnxQuantization()
        return TrialModel(quantization.save(session, quantization.search(session).first()), ONNX_BASELINE)

    yield converted(Precision("fp32"))
    yield PLAIN_INT8, lambda: TrialModel(session.save(plain().build()), PLAIN_INT8)
    if not is_well_inside(PLAIN_INT8):
        yield REPAIRED_INT8, repaired
    if not is_far_ahead(PLAIN_INT8):
        offered = capabilities(session.settings.device)
        yield from (converted(Precision(name)) for name in ("bf16", "fp16") if name.upper() in offered)
        yield converted(Precision("int8", weights_only=True))
    if baseline:
        yield ONNX_BASELINE, under_onnxruntime
