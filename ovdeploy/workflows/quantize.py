"""`quantize`: the fastest model that keeps the accuracy asked for, or a refusal."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import openvino as ov

from ovdeploy.bundle.folder import Bundle, StrPath
from ovdeploy.calibration.judging import Judged, Shipped
from ovdeploy.calibration.planning import first_recipe, ignored_nodes, postprocessing_nodes
from ovdeploy.calibration.precisions import Precision, convert_without_calibration
from ovdeploy.calibration.search import Search
from ovdeploy.errors import BudgetError, InputError, choose
from ovdeploy.evaluation.budget import LOOK_SHARES, Budget
from ovdeploy.runtime.onnx_session import checked_onnx_file, onnxruntime
from ovdeploy.workflows.assignment import Assignment, destination_for
from ovdeploy.workflows.defaults import find_data, is_compressed
from ovdeploy.workflows.models import as_bundle, display_name, is_graph
from ovdeploy.workflows.options import Placement, TrainingModelOptions
from ovdeploy.workflows.quantize_result import NOTHING_QUANTIZED, QuantizeResult, explain_miss
from ovdeploy.workflows.request import Request


def quantize(
    model: Any = None,
    data: Any = None,
    *,
    drop: float = 0.01,
    relative: bool = False,
    confidence: float | None = None,
    metric: Any = None,
    lower_is_better: bool = False,
    calibration_data: Any = None,
    precision: str = "int8",
    weights_only: bool = False,
    format: str = "ir",
    ignore: str | Sequence[str] = (),
    quantize_postprocessing: bool = False,
    target_device: str | None = None,
    timeout: float | None = None,
    max_trials: int | None = None,
    finetune: bool = False,
    train_data: Any = None,
    device: str = "CPU",
    output: StrPath | None = None,
    **options: Unpack[TrainingModelOptions],
) -> QuantizeResult:
    """Quantize, losing at most `drop` of the metric: 0.01 is one point.

    The verdict is measured on the saved file, on samples that neither calibration nor the search used.
    With `finetune`, it trains on `train_data` where calibration misses, or leaves costly layers in float.
    With `format="onnx"` the result is QDQ ONNX, judged and timed under ONNX Runtime.
    On a miss this raises BudgetError, whose `result` has the best numbers reached, and writes nothing.
    The arguments are the flags of `ovdeploy quantize`, described in docs/quantization.md.
    """
    request = Request.of(quantize, locals(), Budget(drop, relative, confidence), max_trials)
    model, placement, wanted = request.model, request.placement, Precision.of(precision, weights_only=weights_only)
    _check_for_training(request, wanted, finetune=finetune)
    as_onnx = choose("format", format, ("ir", "onnx")) == "onnx"
    if as_onnx:
        _check_for_onnx(wanted, device, finetune=finetune)
    destination = destination_for(model, output, "int8-onnx" if as_onnx else wanted.name)
    with Assignment(request.terms, destination) as assignment:
        wanted.require_support(assignment.settings.device)
        assignment.settings = dataclasses.replace(assignment.settings, inference_precision=wanted.arithmetic)
        trained = None
        if finetune:
            from ovdeploy.workflows.rescuing import open_school, rescue

            school = open_school(assignment, request)
            judged, stopped, plain = _calibrate(assignment, wanted, placement, looks=len(LOOK_SHARES) // 2)
            trained = rescue(school, placement, judged, plain)
        else:
            data = _found_data(model, wanted) if data is None else data
            _open_float_model(assignment, request, as_onnx=as_onnx)
            if data is not None:
                assignment.take_evidence(data, calibration_data, options, calibrates=wanted.calibrates)
            if as_onnx:
                from ovdeploy.workflows.onnx_target import search_onnx

                judged, stopped = search_onnx(assignment, placement)
            else:
                judged, stopped, _ = _calibrate(assignment, wanted, placement, looks=len(LOOK_SHARES))
        result, stopped = trained or (assignment.conclude(judged, QuantizeResult), stopped)
        if result.met is False:
            raise BudgetError(
                explain_miss(result, stopped) if trained or judged.is_compressed else NOTHING_QUANTIZED, result
            )
        return result if trained else assignment.publish(judged, result, "quantize")


def _check_for_training(request: Request, wanted: Precision, *, finetune: bool) -> None:
    given = list(request.training) if request.material.train_data is None else ["train_data"]
    if given and not finetune:
        raise InputError(f"--{given[0].replace('_', '-')} is for training; add --finetune.")
    if finetune and not wanted.calibrates:
        raise InputError(
            "--finetune trains for INT8 weights and activations. Leave out --precision and --weights-only."
        )


def _open_float_model(assignment: Assignment, request: Request, *, as_onnx: bool) -> None:
    """Refuses what it can before the data is read, such as a mistyped pattern."""
    source = assignment.source = assignment.enter_context(as_bundle(request.model, request.options))
    if is_compressed(source):
        raise InputError(f"{display_name(request.model)} is quantized already. Start from its float model.")
    if as_onnx:
        checked_onnx_file(source)
    if request.placement.patterns:
        left_in_float(source.read_model(), source, request.placement, calibrates=False)


def _check_for_onnx(wanted: Precision, device: str, *, finetune: bool) -> None:
    if finetune or not wanted.calibrates or device.strip().upper() != "CPU":
        raise InputError(
            "--format onnx calibrates INT8 weights and activations for ONNX Runtime on the CPU. "
            "Leave out --finetune, --precision, --weights-only and --device."
        )
    onnxruntime()


def left_in_float(graph: ov.Model, source: Bundle, placement: Placement, *, calibrates: bool) -> frozenset[str]:
    spares_tail = calibrates and not placement.quantize_postprocessing
    tail = postprocessing_nodes(graph, source.manifest) if spares_tail else set()
    return frozenset(ignored_nodes(graph, source.manifest, placement.patterns) | tail)


def _calibrate(
    assignment: Assignment, wanted: Precision, placement: Placement, *, looks: int
) -> tuple[Judged, str | None, Shipped | None]:
    """The best candidate, why the search stopped short if it did, and the first one."""
    source, settings, evidence = assignment.source, assignment.settings, assignment.evidence
    graph, save = source.read_model(), functools.partial(assignment.save, precision=wanted)
    ignored = left_in_float(graph, source, placement, calibrates=wanted.calibrates)
    if not wanted.calibrates:
        referee = evidence.referee if evidence else None
        judged = convert_without_calibration(graph, wanted, ignored, save, settings, referee, assignment.terms.budget)
        return dataclasses.replace(judged, scores=referee.latest if referee else None), None, None
    search = Search(assignment.trials, save, looks)
    judged = search.run(graph, first_recipe(graph, ignored, settings.device, placement.target_device))
    return judged, search.stopped, search.first


def _found_data(model: Any, wanted: Precision) -> Path | None:
    found = find_data(Bundle(model) if is_graph(model) else None)
    if found is None and wanted.calibrates:
        raise InputError(
            "quantize needs real samples to calibrate on and to judge by, and never calibrates on noise. Pass --data "
            "with a folder of images, a table or an .npz, or put them in ./data. --weights-only needs none."
        )
    return found
