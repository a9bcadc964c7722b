"""The cheap candidates that every search begins with, the most promising first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from ovdeploy.calibration.precisions import Precision
from ovdeploy.calibration.quantizer import compress_weights
from ovdeploy.calibration.search import Search
from ovdeploy.calibration.trials import Candidate
from ovdeploy.errors import InputError
from ovdeploy.runtime.devices import capabilities
from ovdeploy.workflows.onnx_target import onnx_candidate
from ovdeploy.workflows.optimizing.workshop import INT8, Made, Workshop
from ovdeploy.workflows.quantize import left_in_float

FLOAT, PLAIN_INT8, REPAIRED_INT8 = "FP32", "plain INT8", "repaired INT8"
PEER = "INT8 under ONNX Runtime, for comparison only"


def fixed_candidates(
    shop: Workshop, is_comfortable: Callable[[str], bool], *, peer: bool
) -> Iterator[tuple[str, Callable[[], Made]]]:
    """Each one's name and its maker. `is_comfortable` tells whether an earlier one is well inside the budget."""
    assignment, source = shop.assignment, shop.assignment.source
    search = Search(assignment.trials, functools.partial(assignment.save, precision=INT8))

    def converted(precision: Precision, title: str) -> Made:
        graph = source.read_model()
        if precision.weights_only:
            graph = compress_weights(graph, "int8", left_in_float(graph, source, shop.placement, calibrates=False))
        return Made(assignment.save(graph, precision), title)

    @functools.cache
    def plain() -> Candidate:
        return search.begin(source.read_model(), shop.recipe)

    def repaired() -> Made:
        if (pick := search.propose(plain(), shop.recipe)) is None:
            raise InputError(search.stopped or "no repair came inside the budget, even with layers in float")
        return Made(assignment.save(pick.build(), INT8), pick.title)

    yield FLOAT, lambda: converted(Precision("fp32", weights_only=False), FLOAT)
    yield PLAIN_INT8, lambda: Made(assignment.save(plain().build(), INT8), PLAIN_INT8)
    if not is_comfortable(PLAIN_INT8):
        yield REPAIRED_INT8, repaired
    for name in ("bf16", "fp16"):
        if name.upper() in capabilities(assignment.settings.device):
            yield name.upper(), functools.partial(converted, Precision(name, weights_only=False), name.upper())
    yield "INT8 weights", lambda: converted(Precision("int8", weights_only=True), "INT8 weights")
    if peer:
        yield PEER, lambda: Made(onnx_candidate(assignment, shop.placement)[0], PEER)
