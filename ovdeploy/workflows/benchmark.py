"""`benchmark`: latency and throughput of several models on several devices, measured in turns."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

from ovdeploy import journal
from ovdeploy.bundle.folder import StrPath
from ovdeploy.errors import InputError, choose
from ovdeploy.runtime.devices import device_choices
from ovdeploy.runtime.onnx_session import OnnxSettings
from ovdeploy.runtime.settings import MODES, precision_named
from ovdeploy.runtime.startup import Startup
from ovdeploy.runtime.timing import check_steady, settled, time_in_turns
from ovdeploy.workflows.benchmarking.contenders import (
    Contender,
    batches_for,
    on_onnxruntime,
    on_openvino,
    onnxruntime_peers,
)
from ovdeploy.workflows.benchmarking.entrants import Entrant, Entrants
from ovdeploy.workflows.benchmarking.plan import Plan, device_list, peer_list, require_positive, sweep
from ovdeploy.workflows.benchmarking.results import Accuracy, BenchmarkResult, Measurement, Tuning, speedup_of
from ovdeploy.workflows.benchmarking.tuning import tune as tune_model
from ovdeploy.workflows.models import ModelOptions, check_options
from ovdeploy.workflows.particulars import this_machine
from ovdeploy.workflows.reproducing import arguments_of, as_recipe
from ovdeploy.workflows.result_files import check_result_file, write_result_file

Sweep = int | str | Sequence[int] | None


def benchmark(
    *models: Any,
    device: str | Sequence[str] = "CPU",
    mode: str = "latency",
    seconds: float = 3.0,
    batch: Sweep = None,
    streams: Sweep = None,
    threads: Sweep = None,
    inference_precision: str | None = None,
    data: Any = None,
    metric: Any = None,
    baseline: str | Sequence[str] = (),
    profile: bool = False,
    tune: bool = False,
    max_latency: float | None = None,
    min_throughput: float | None = None,
    backend: str = "openvino",
    providers: str | Sequence[str] | None = None,
    graph_optimization: str | None = None,
    backend_options: Mapping[str, Any] | None = None,
    output: StrPath | None = None,
    **options: Unpack[ModelOptions],
) -> BenchmarkResult:
    """Time each model on each device for `seconds`, through the code that a Predictor runs.

    `batch`, `streams` and `threads` take several values for a sweep. `max_latency` (the median, in milliseconds)
    and `min_throughput` (samples a second) decide the result's `met`. docs/benchmarking.md has the rest.
    """
    asked = arguments_of(benchmark, locals())
    check_options(options)
    plan = Plan(
        devices=device_list(device),
        mode=choose("mode", mode, MODES),
        seconds=seconds,
        batches=sweep("--batch", batch),
        streams=sweep("--streams", streams),
        threads=sweep("--threads", threads),
        inference_precision=None if inference_precision is None else precision_named(inference_precision),
        peers=peer_list(baseline),
        tune=tune,
        session=OnnxSettings.for_backend(backend, providers, graph_optimization, backend_options),
    )
    require_positive("--max-latency", max_latency)
    require_positive("--min-throughput", min_throughput)
    if metric is not None and data is None:
        raise InputError("--metric needs labelled samples; name them with --data.")
    check_result_file(output, data)
    for name in plan.devices:
        device_choices(name)
    named = [one for model in models for one in (model if isinstance(model, list | tuple) else [model])]
    with journal.recording() as remarks, contextlib.ExitStack() as scope:
        opener = Entrants(scope, options, loads_torch="torch" in plan.peers)
        entrants = [opener.open(model, data, metric) for model in named or [None]]
        # Before the long work, since a peer's model may be missing.
        peers = list(_peers(entrants, plan, options, scope))
        tunings = tuple(_tunings(entrants, plan))
        rows = _measure([*_own(entrants, plan), *peers], plan, profile=profile)
    failures = tuple(_failures(rows, max_latency, min_throughput))
    assumptions, warnings = (tuple(dict.fromkeys(said)) for said in (remarks.assumptions, remarks.warnings))
    asked.pop("models", None)
    asked["backend_option"] = [f"{key}={value}" for key, value in asked.pop("backend_options", {}).items()] or None
    recipe = as_recipe({"model": [entrant.source for entrant in entrants], **asked}, str)
    result = BenchmarkResult(rows, not failures, failures, tunings, assumptions, warnings, this_machine(), recipe)
    if output is not None:
        write_result_file(output, result)
    return result


def _own(entrants: list[Entrant], plan: Plan) -> Iterator[Contender]:
    for entrant in journal.track(entrants, "Compiling"):
        if plan.session:
            yield from on_onnxruntime(entrant, plan)
            continue
        variants = plan.variants(entrant.bundle.manifest.inference_precision)
        for settings, batch in itertools.product(variants, batches_for(entrant, plan)):
            yield on_openvino(entrant, settings, batch)


def _peers(
    entrants: list[Entrant], plan: Plan, options: ModelOptions, scope: contextlib.ExitStack
) -> Iterator[Contender]:
    for peer in plan.peers:
        if peer == "torch":
            from ovdeploy.workflows.benchmarking.torch_peer import on_torch

            yield from on_torch(entrants, plan, options, scope)
        else:
            yield from onnxruntime_peers(entrants, plan)


def _tunings(entrants: list[Entrant], plan: Plan) -> Iterator[Tuning]:
    for entrant in entrants if plan.tune else ():
        variants = plan.variants(entrant.bundle.manifest.inference_precision)
        for settings, batch in itertools.product(variants, batches_for(entrant, plan)):
            tuning = tune_model(entrant.bundle, settings, entrant.inputs.feeds(batch), seconds=plan.seconds)
            yield dataclasses.replace(tuning, model=entrant.title)


def _measure(contenders: list[Contender], plan: Plan, *, profile: bool) -> tuple[Measurement, ...]:
    timings = time_in_turns([settled(contender.turn) for contender in contenders], plan.seconds)
    has_one_input = all(len(contender.entrant.inputs.examples) == 1 for contender in contenders)
    check_steady(timings, calls_are_alike=plan.mode == "latency" and has_one_input)
    accuracies: dict[object, Accuracy | None] = {}
    rows = []
    for contender, timing in zip(journal.track(contenders, "Load time and memory"), timings, strict=True):
        setup, entrant = contender.setup, contender.entrant
        # Batch, streams and threads do not change the answers.
        arithmetic = (id(entrant), setup.backend, setup.device)
        if arithmetic not in accuracies:
            accuracies[arithmetic] = entrant.inputs.accuracy(contender.runner, entrant.title)
        speedup, interval = speedup_of(timing, timings[0], setup.batch / contenders[0].setup.batch)
        rows.append(
            Measurement(
                **dataclasses.asdict(setup),
                **dataclasses.asdict(contender.startup.in_new_process() if contender.startup else Startup()),
                input_shapes={name: array.shape for name, array in contender.feed.items()},
                latency_ms=timing.latency_ms,
                spread=timing.spread,
                throughput=timing.calls_per_second * setup.batch,
                speedup=speedup,
                speedup_interval=interval,
                accuracy=accuracies[arithmetic],
                profile=contender.profile() if profile else (),
            )
        )
    return tuple(rows)


def _failures(rows: Sequence[Measurement], max_latency: float | None, min_throughput: float | None) -> Iterator[str]:
    for row in (row for row in rows if row.backend == rows[0].backend):
        subject = f"{row.model} on {row.device} at batch {row.batch}"
        if max_latency is not None and row.latency_ms.p50 > max_latency:
            yield f"{subject} takes {row.latency_ms.p50:.4g} ms; --max-latency is {max_latency:g} ms."
        if min_throughput is not None and row.throughput < min_throughput:
            yield f"{subject} does {row.throughput:,.1f} samples a second; --min-throughput is {min_throughput:,g}."
