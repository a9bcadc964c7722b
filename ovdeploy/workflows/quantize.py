"""`quantize`: the fastest model that keeps the accuracy asked for, or a refusal."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.folder import XML_FILE, Bundle, StrPath
from ovdeploy.bundle.manifest import library_versions
from ovdeploy.bundle.preprocessing import TOKENIZER_FILE
from ovdeploy.bundle.publishing import Staging, seal, staging
from ovdeploy.calibration.planning import first_recipe, ignored_nodes, postprocessing_nodes
from ovdeploy.calibration.precisions import Precision, convert_without_calibration
from ovdeploy.calibration.search import Search
from ovdeploy.calibration.trials import Limits, Trials
from ovdeploy.errors import BudgetError, InputError
from ovdeploy.evaluation.budget import Budget
from ovdeploy.runtime.devices import resolve_device
from ovdeploy.runtime.engine import Engine, Settings
from ovdeploy.runtime.examples import example_inputs
from ovdeploy.workflows.defaults import find_data, is_compressed, is_data_path, only_float_bundle, output_for
from ovdeploy.workflows.evidence import Evidence, open_evidence
from ovdeploy.workflows.models import ModelOptions, as_bundle, display_name, is_graph
from ovdeploy.workflows.quantize_result import NOTHING_QUANTIZED, QuantizeResult, explain_miss, measure_speed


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
    ignore: str | Sequence[str] = (),
    quantize_postprocessing: bool = False,
    target_device: str | None = None,
    timeout: float | None = None,
    max_trials: int | None = None,
    device: str = "CPU",
    output: StrPath | None = None,
    **options: Unpack[ModelOptions],
) -> QuantizeResult:
    """Quantize, losing at most `drop` of the metric: 0.01 is one point.

    The verdict is measured on the saved file, on samples that neither calibration nor the search used.
    On a miss this raises BudgetError, whose `result` has the best numbers reached, and writes nothing.
    The arguments are the flags of `ovdeploy quantize`, described in docs/quantization.md.
    """
    budget, limits = Budget(drop, relative, confidence), Limits(timeout, max_trials)
    wanted = Precision.of(precision, weights_only=weights_only)
    settings = Settings(resolve_device(device), "throughput", wanted.arithmetic)
    wanted.require_support(settings.device)
    model = only_float_bundle() if model is None else model
    destination = _destination(model, output, wanted)
    data = _found_data(model, wanted) if data is None else data
    with contextlib.ExitStack() as scope:
        remarks = scope.enter_context(journal.recording())
        stage = scope.enter_context(staging(destination))
        source = scope.enter_context(as_bundle(model, options))
        if is_compressed(source):
            raise InputError(f"{display_name(model)} is quantized already. Start from its float model.")
        graph, save = source.read_model(), functools.partial(_save, source, stage, wanted)
        ignored = ignored_nodes(graph, source.manifest, [ignore] if isinstance(ignore, str) else ignore)
        if wanted.calibrates and not quantize_postprocessing:
            ignored |= postprocessing_nodes(graph, source.manifest)
        evidence = None
        if data is not None:
            reference = Engine(graph, source.signature, Settings(settings.device, "throughput"))
            samples, split = open_evidence(data, calibration_data, source, options, scope, calibrates=wanted.calibrates)
            evidence = Evidence.of(reference, source, samples, split, metric, lower_is_better=lower_is_better)
        history, stopped = [], None
        if evidence and wanted.calibrates:
            trials = Trials(evidence.referee, evidence.split, budget, limits, settings)
            search = Search(trials, save)
            judged = search.run(graph, first_recipe(graph, frozenset(ignored), settings.device, target_device))
            history, stopped = trials.history, search.stopped
        else:
            referee = evidence.referee if evidence else None
            judged = convert_without_calibration(graph, wanted, frozenset(ignored), save, settings, referee, budget)
        if evidence and judged.verdict.met:
            evidence.remark_on(judged, settings)
        feed = evidence.typical_feed() if evidence else example_inputs(source.signature)
        speed = measure_speed(source, judged.bundle, feed, settings)
        result = QuantizeResult(
            **vars(judged.verdict if judged.is_compressed else dataclasses.replace(judged.verdict, met=False)),
            **vars(speed),
            bundle=None,
            precision=wanted.name,
            method=judged.title,
            float_layers=judged.float_layers,
            layers=tuple(judged.layers),
            size_bytes=judged.bundle.size_bytes,
            float_size_bytes=source.size_bytes,
            device=settings.device,
            budget=budget,
            calibration_samples=len(evidence.split.calibration) if evidence else 0,
            trials=tuple(history),
            seconds=round(time.monotonic() - limits.started, 2),
            assumptions=tuple(remarks.assumptions),
            warnings=tuple(remarks.warnings),
        )
        if result.met is False:
            raise BudgetError(explain_miss(result, stopped) if judged.is_compressed else NOTHING_QUANTIZED, result)
        class_names = evidence.referee.data.class_names if evidence else None
        return dataclasses.replace(result, bundle=_publish(judged.bundle, source, stage, result, data, class_names))


def _destination(model: Any, output: StrPath | None, wanted: Precision) -> Path:
    destination = output_for(model, f".{wanted.name}.ov") if output is None else Path(output)
    if is_graph(model) and destination.resolve() in (Path(model).resolve(), Path(model).resolve().parent):
        raise InputError(f"The output would replace the float model, {model}. Choose another with -o.")
    return destination


def _found_data(model: Any, wanted: Precision) -> Path | None:
    found = find_data(Bundle(model) if is_graph(model) else None)
    if found is None and wanted.calibrates:
        raise InputError(
            "quantize needs real samples to calibrate on and to judge by, and never calibrates on noise. Pass --data "
            "with a folder of images, a table or an .npz, or put them in ./data. --weights-only needs none."
        )
    return found


def _save(source: Bundle, stage: Staging, wanted: Precision, model: ov.Model) -> Bundle:
    folder = stage.new_folder()
    ov.save_model(model, folder / XML_FILE, compress_to_fp16=wanted.name == "fp16")
    if TOKENIZER_FILE in source.manifest.hashes:
        (folder / TOKENIZER_FILE).write_bytes(source.read_file(TOKENIZER_FILE))
    manifest = dataclasses.replace(source.manifest, precision=wanted.name, inference_precision=wanted.arithmetic)
    return seal(folder, manifest)


def _publish(
    draft: Bundle,
    source: Bundle,
    stage: Staging,
    result: QuantizeResult,
    data: Any,
    class_names: tuple[str, ...] | None,
) -> Bundle:
    origin = dict(source.manifest.source)
    if origin.get("path"):
        origin["path"] = stage.relative(source.path.resolve() / origin["path"])
    step = {"name": "quantize", **{k: v for k, v in result.to_dict().items() if k not in ("bundle", "layers")}}
    manifest = dataclasses.replace(
        draft.manifest,
        labels=source.manifest.labels or class_names,
        source=origin,
        data=stage.relative(data) if is_data_path(data) else None,
        versions={**source.manifest.versions, **library_versions(["openvino", "nncf"])},
        steps=(*source.manifest.steps, step),
    )
    seal(draft.path, manifest)
    return stage.publish(draft.path)
