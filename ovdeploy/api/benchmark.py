"""`benchmark`: latency and throughput of several models on several devices, measured in turns."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from ovdeploy import journal, reuse
from ovdeploy.benchmarking.config import BenchmarkConfig, baseline_list, device_list, require_positive, sweep
from ovdeploy.benchmarking.measuring import (
    baseline_cases,
    default_float_cases,
    measure_cases,
    missed_limits,
    note_unjudged_bf16,
    own_cases,
    tune_each,
)
from ovdeploy.benchmarking.models import ModelOpener
from ovdeploy.benchmarking.results import BenchmarkResult
from ovdeploy.bundle.folder import StrPath
from ovdeploy.config.defaults import check_options
from ovdeploy.config.recipes import arguments_of, as_recipe
from ovdeploy.errors import InputError
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.reports.destinations import check_result_file, write_result_file
from ovdeploy.runtime.devices import device_choices, precision_named, this_machine
from ovdeploy.runtime.onnx_session import OnnxSettings
from ovdeploy.settings.benchmarking import BenchmarkSettings, Sweep
from ovdeploy.settings.fields import values_of
from ovdeploy.settings.runtime import BackendSettings


def benchmark(
    *models: Any,
    device: str | Sequence[str] = BenchmarkSettings.device,
    mode: str = BenchmarkSettings.mode,
    seconds: float = BenchmarkSettings.seconds,
    batch: Sweep = None,
    streams: Sweep = None,
    threads: Sweep = None,
    inference_precision: str | None = None,
    data: Any = None,
    metric: Any = None,
    baseline: str | Sequence[str] = (),
    preview: bool = False,
    profile: bool = False,
    tune: bool = False,
    max_latency: float | None = None,
    min_throughput: float | None = None,
    backend: str = BackendSettings.backend,
    providers: str | Sequence[str] | None = None,
    graph_optimization: str | None = None,
    backend_options: Mapping[str, Any] | None = None,
    output: StrPath | None = None,
    **options: Unpack[ModelOptions],
) -> BenchmarkResult:
    """Time each model on each device, through the code that a Predictor runs.

    Every combination of `batch`, `streams` and `threads` is timed. See docs/benchmarking.md.

    Args:
        *models: Bundles, or any models that `export` takes. By default, the only float bundle in the working folder.
        device: One OpenVINO device, or several.
        mode: Whether to compile and time for "latency" or "throughput".
        seconds: How long to time each configuration.
        batch: One batch size, or several.
        streams: One number of parallel inference streams, or several.
        threads: One number of CPU threads, or several.
        inference_precision: The float arithmetic: "f32", "f16", "bf16" or "auto". By default, the one that the bundle
            was judged at.
        data: Samples to time on, and to measure accuracy on.
        metric: A metric's name, a function, or "file.py:function". By default, the usual one for the task.
        baseline: Other runtimes to time the model in: "torch", "onnxruntime" or both.
        preview: Time one float model in each precision that `quantize` offers. It needs no data, and keeps no model.
        profile: Also measure the time spent in each torch module.
        tune: Find the fastest settings for this machine, and save them for Predictor.
        max_latency: The highest median latency, in milliseconds, at which the result is `met`.
        min_throughput: The fewest samples a second at which the result is `met`.
        backend: "openvino", or "onnxruntime" to run the ONNX form of a model.
        providers: ONNX Runtime's execution providers, in order.
        graph_optimization: ONNX Runtime's optimization level: "none", "basic", "extended" or "all".
        backend_options: Options for ONNX Runtime's session or providers.
        output: A .json or .csv file to write the results to.
        **options: The flags for exporting the model and reading the data, such as `arch`, `input_shape` and
            `label_column`. See docs/export.md and docs/data.md.

    Returns:
        A measurement of each model in each configuration, and whether they keep the limits.
    """
    asked = BenchmarkSettings(
        device=device,
        mode=mode,
        seconds=seconds,
        batch=batch,
        streams=streams,
        threads=threads,
        baseline=baseline,
        preview=preview,
        profile=profile,
        tune=tune,
        max_latency=max_latency,
        min_throughput=min_throughput,
    )
    runtime = BackendSettings(
        backend=backend, providers=providers, graph_optimization=graph_optimization, backend_options=backend_options
    )
    check_options(options)
    config = BenchmarkConfig(
        devices=device_list(device),
        mode=asked.mode,
        seconds=seconds,
        batches=sweep("--batch", batch),
        streams=sweep("--streams", streams),
        threads=sweep("--threads", threads),
        inference_precision=None if inference_precision is None else precision_named(inference_precision),
        baselines=baseline_list(baseline),
        tune=tune,
        session=OnnxSettings.for_backend(backend, providers, graph_optimization, backend_options),
        preview=preview,
    )
    require_positive("--max-latency", max_latency)
    require_positive("--min-throughput", min_throughput)
    if metric is not None and data is None:
        raise InputError("--metric needs labelled samples; name them with --data.")
    check_result_file(output, data)
    for name in config.devices:
        device_choices(name)
    named = [one for model in models for one in (model if isinstance(model, list | tuple) else [model])]
    if preview and (len(named) > 1 or metric is not None):
        raise InputError("--preview takes one float model, and no --metric, since it measures only speed.")
    with journal.recording() as messages, contextlib.ExitStack() as scope:
        if preview:
            scope.enter_context(reuse.keeping_nothing())
        opener = ModelOpener(scope, options, loads_torch="torch" in config.baselines)
        entries = opener.for_cascades([opener.open(model, data, metric) for model in named or [None]], data, metric)
        # Before the long work, since a baseline's model may be missing.
        baselines = list(baseline_cases(entries, config, options, scope))
        sources = [entry.source for entry in entries]
        if preview:
            from ovdeploy.benchmarking.preview import in_each_precision

            entries = in_each_precision(entries[0], config.devices[0], scope)
        else:
            note_unjudged_bf16(entries, config)
        tunings = tuple(tune_each(entries, config))
        reference = list(default_float_cases(entries, config))
        rows = measure_cases([*reference, *own_cases(entries, config), *baselines], config, profile=profile)
    failures = tuple(missed_limits(rows[len(reference) :], max_latency, min_throughput))
    others = {"inference_precision": inference_precision, "data": data, "metric": metric, "output": output}
    given = arguments_of(benchmark, values_of(asked) | values_of(runtime) | others) | dict(options)
    result = BenchmarkResult(
        results=rows,
        met=not failures,
        failures=failures,
        tunings=tunings,
        assumptions=tuple(messages.assumptions),
        warnings=tuple(messages.warnings),
        machine=this_machine(),
        recipe=_recipe(sources, given),
    )
    if output is not None:
        write_result_file(output, result)
    return result


def _recipe(models: Sequence[Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that repeat a benchmark, as a settings file spells them."""
    arguments = {"model": models, **given}
    if backend_options := arguments.pop("backend_options", None):
        arguments["backend_options"] = [f"{key}={value}" for key, value in backend_options.items()]
    return as_recipe(arguments, str)
