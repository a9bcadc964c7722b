"""ONNX Runtime as a target: QDQ ONNX from an assignment's source, searched for or plain."""

from __future__ import annotations

import functools

from ovdeploy import journal
from ovdeploy.bundle.folder import ONNX_FILE, Bundle
from ovdeploy.bundle.publishing import seal_like
from ovdeploy.calibration.judging import Judged
from ovdeploy.calibration.onnx_search import OnnxSearch
from ovdeploy.calibration.planning import target_rules
from ovdeploy.calibration.qdq import QdqGraph
from ovdeploy.calibration.quantizer import Recipe
from ovdeploy.evaluation.scoring import Runner
from ovdeploy.runtime.onnx_session import OnnxSession, onnxruntime
from ovdeploy.workflows.assignment import Assignment
from ovdeploy.workflows.options import Placement
from ovdeploy.workflows.quantize import left_in_float


def onnx_candidate(assignment: Assignment, placement: Placement) -> tuple[Bundle, Runner]:
    """Plain QDQ INT8 in the work folder, made from the calibration samples alone, and its session.

    Raises InputError where ONNX Runtime is not installed, or the source has no ONNX form.
    """
    graph, _ = _calibrated(assignment, placement)
    bundle = _save(assignment, graph, graph.build())
    return bundle, OnnxSession.of(bundle)


def search_onnx(assignment: Assignment, placement: Placement) -> tuple[Judged, str | None]:
    """The best candidate, and why the search stopped short if it did."""
    graph, recipe = _calibrated(assignment, placement)
    search = OnnxSearch(assignment.trials, functools.partial(_save, assignment, graph))
    return search.run(graph, recipe), search.stopped


def _calibrated(assignment: Assignment, placement: Placement) -> tuple[QdqGraph, Recipe]:
    onnxruntime()
    source, target = assignment.source, placement.target_device
    # Saturation comes from the processor's instructions, so OpenVINO's test of it holds for ONNX Runtime too.
    half_range, _ = target_rules(target, "CPU")
    recipe = Recipe(
        half_range=half_range, ignored=left_in_float(source.read_model(), source, placement, calibrates=True)
    )
    journal.note("Calibrating for ONNX Runtime" + ", with 7-bit weights, as INT8 sums can saturate" * half_range)
    return QdqGraph(source, assignment.trials.split.calibration, recipe), recipe


def _save(assignment: Assignment, graph: QdqGraph, content: bytes) -> Bundle:
    folder, source = assignment.stage.new_folder(), assignment.source
    (folder / ONNX_FILE).write_bytes(content)
    return seal_like(folder, source, precision="int8", modules=graph.modules | dict(source.manifest.modules))
