"""`quantize`: the fastest INT8 model that keeps the accuracy asked for, or a refusal."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from pathlib import Path
from typing import Any, Unpack

import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.folder import XML_FILE, Bundle, StrPath
from ovdeploy.bundle.graph import graph_precision
from ovdeploy.bundle.manifest import library_versions
from ovdeploy.bundle.preprocessing import TOKENIZER_FILE
from ovdeploy.bundle.publishing import Staging, seal, staging
from ovdeploy.calibration.planning import first_recipe
from ovdeploy.calibration.search import Search
from ovdeploy.calibration.trials import Limits, Trials
from ovdeploy.data.batching import stack
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.options import DataOptions
from ovdeploy.data.sources import open_data
from ovdeploy.data.splits import CALIBRATION_SAMPLES, Split, split_data
from ovdeploy.errors import BudgetError, InputError
from ovdeploy.evaluation.budget import Budget
from ovdeploy.evaluation.metrics import resolve_metric
from ovdeploy.evaluation.referee import Referee
from ovdeploy.evaluation.sanity import doubt_about
from ovdeploy.runtime.devices import resolve_device
from ovdeploy.runtime.encoding import Encoder
from ovdeploy.runtime.engine import Engine, Settings
from ovdeploy.runtime.kernels import float_layer_names
from ovdeploy.workflows.defaults import find_data, is_compressed, is_data_path, only_float_bundle, output_for
from ovdeploy.workflows.models import ModelOptions, as_bundle, display_name, is_graph
from ovdeploy.workflows.quantize_result import QuantizeResult, explain_miss, measure_speed

_SANITY_SAMPLES = 64


def quantize(
    model: Any = None,
    data: Any = None,
    *,
    drop: float = 0.01,
    relative: bool = False,
    confidence: float | None = None,
    metric: Any = None,
    calibration_data: Any = None,
    ignore: str | list[str] | tuple[str, ...] = (),
    timeout: float | None = None,
    max_trials: int | None = None,
    device: str = "CPU",
    output: StrPath | None = None,
    **options: Unpack[ModelOptions],
) -> QuantizeResult:
    """Quantize to INT8, losing at most `drop` of the metric: 0.01 is one point.

    The verdict is measured on the saved file, on samples that neither calibration nor the search used.
    On a miss this raises BudgetError, whose `result` has the best numbers reached, and writes nothing.
    The arguments are the flags of `ovdeploy quantize`, described in docs/quantization.md.
    """
    budget, limits = Budget(drop, relative, confidence), Limits(timeout, max_trials)
    model = only_float_bundle() if model is None else model
    destination = output_for(model, ".int8.ov") if output is None else Path(output)
    if is_graph(model) and destination.resolve() == Path(model).resolve():
        raise InputError(f"The output would replace the float model, {model}. Choose another with -o.")
    data = _required(data, calibration_data, model)
    with contextlib.ExitStack() as scope:
        remarks = scope.enter_context(journal.recording())
        stage = scope.enter_context(staging(destination))
        source = scope.enter_context(as_bundle(model, options))
        graph = source.read_model()
        if is_compressed(source) or graph_precision(graph) == "int8":
            raise InputError(f"{display_name(model)} is quantized already. Start from its float model.")
        recipe = first_recipe(graph, source.manifest, [ignore] if isinstance(ignore, str) else ignore)
        samples, split = _open(data, calibration_data, source, options, scope)
        settings = Settings(device, "throughput")
        referee = _referee(Engine(graph, source.signature, settings), source, samples, split, metric)
        trials = Trials(referee, split, budget, limits, settings)
        search = Search(trials, functools.partial(_save, source, stage))
        judged = search.run(graph, recipe)
        met = judged.verdict.met and judged.has_int8
        feed = stack([samples[split.held_out[0]]], source.signature.fixed_batch)
        speed = measure_speed(source, judged.bundle, feed, settings)
        result = QuantizeResult(
            **vars(dataclasses.replace(judged.verdict, met=met)),
            **vars(speed),
            bundle=None,
            method=judged.title,
            float_layers=float_layer_names(judged.layers),
            layers=tuple(judged.layers),
            size_bytes=judged.bundle.size_bytes,
            float_size_bytes=source.size_bytes,
            device=resolve_device(device),
            budget=budget,
            calibration_samples=len(split.calibration),
            trials=tuple(trials.history),
            seconds=round(time.monotonic() - limits.started, 2),
            assumptions=tuple(remarks.assumptions),
            warnings=tuple(remarks.warnings),
        )
        if not met:
            raise BudgetError(explain_miss(result, search.stopped), result)
        step = {"name": "quantize", **{k: v for k, v in result.to_dict().items() if k not in ("bundle", "layers")}}
        manifest = dataclasses.replace(
            judged.bundle.manifest,
            labels=source.manifest.labels or samples.class_names,
            source=_rebased_source(source, stage),
            data=stage.relative(data) if is_data_path(data) else None,
            versions={**source.manifest.versions, **library_versions(["openvino", "nncf"])},
            steps=(*source.manifest.steps, step),
        )
        seal(judged.bundle.path, manifest)
        return dataclasses.replace(result, bundle=stage.publish(judged.bundle.path))


def _required(data: Any, calibration_data: Any, model: Any) -> Any:
    if data is None:
        data = find_data(Bundle(model) if is_graph(model) else None)
    if data is None:
        lack = "--calibration-data does not judge the result" if calibration_data is not None else "none was found"
        raise InputError(
            f"quantize needs real samples, and never calibrates on noise; {lack}. Pass --data with a folder of "
            "images or an .npz, or put them in ./data."
        )
    return data


def _open(
    data: Any, calibration_data: Any, source: Bundle, options: DataOptions, scope: contextlib.ExitStack
) -> tuple[Indexed, Split]:
    encoder = Encoder.of(source)
    samples = open_data(data, encoder, options).stored(scope)
    calibration = None
    if calibration_data is not None:
        calibration = open_data(calibration_data, encoder, options, labelled=False).stored(scope, CALIBRATION_SAMPLES)
    return samples, split_data(samples, calibration)


def _referee(engine: Engine, source: Bundle, samples: Indexed, split: Split, metric: Any) -> Referee:
    chosen = resolve_metric(metric, source.manifest, samples[split.search[0]])
    if chosen.imitate and metric is None:
        journal.note("The data has no labels, so the metric is agreement with the float model")
    referee = Referee(engine, samples, chosen)
    indices = split.outside_calibration
    # The first samples are enough to clear a sound model; an accusation rests on all of them.
    if doubt_about(chosen, referee.baseline(indices[:_SANITY_SAMPLES])) and (
        doubt := doubt_about(chosen, referee.baseline(indices))
    ):
        raise InputError(f"{doubt} A budget on such a score means nothing; --metric agreement needs no labels.")
    return referee


def _save(source: Bundle, stage: Staging, model: ov.Model) -> Bundle:
    folder = stage.new_folder()
    ov.save_model(model, folder / XML_FILE, compress_to_fp16=False)
    if TOKENIZER_FILE in source.manifest.hashes:
        (folder / TOKENIZER_FILE).write_bytes(source.read_file(TOKENIZER_FILE))
    return seal(folder, dataclasses.replace(source.manifest, precision="int8"))


def _rebased_source(source: Bundle, stage: Staging) -> dict[str, Any]:
    origin = dict(source.manifest.source)
    if origin.get("path"):
        origin["path"] = stage.relative(source.path.resolve() / origin["path"])
    return origin
