"""Makes a benchmark's cases, times them side by side, and checks the limits."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import statistics
from collections.abc import Iterator, Sequence

from ovdeploy import journal
from ovdeploy.benchmarking.cases import BenchmarkCase, batches_for, on_onnxruntime, on_openvino, onnxruntime_baselines
from ovdeploy.benchmarking.config import BenchmarkConfig
from ovdeploy.benchmarking.models import BenchmarkModel
from ovdeploy.benchmarking.results import Accuracy, Measurement, Tuning
from ovdeploy.benchmarking.tuning import tune as tune_model
from ovdeploy.evaluation.speed import speedup_of
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.runtime.builds import default_precision
from ovdeploy.runtime.cascade_speed import CascadeSpeed
from ovdeploy.runtime.devices import resolve_device
from ovdeploy.runtime.several_graphs import CascadeEngine
from ovdeploy.runtime.startup import Startup
from ovdeploy.runtime.timing import check_steady, settled, time_in_turns
from ovdeploy.runtime.verdict_notice import judged_step


def own_cases(entries: list[BenchmarkModel], config: BenchmarkConfig) -> Iterator[BenchmarkCase]:
    """Yield the benchmark's rows other than the baselines: each model, compiled with each combination of settings.

    They run on OpenVINO, or on ONNX Runtime if `--backend` says so.
    """
    for entry in journal.track(entries, "Compiling"):
        if config.session:
            yield from on_onnxruntime(entry, config)
            continue
        variants = config.variants(entry.bundle.manifest)
        for settings, batch in itertools.product(variants, batches_for(entry, config)):
            # Of a preview's rows only the float model can have been tuned, and it stands for OpenVINO's default.
            yield on_openvino(entry, settings, batch, use_tuning=not config.preview)


def default_float_cases(entries: list[BenchmarkModel], config: BenchmarkConfig) -> Iterator[BenchmarkCase]:
    """Yield the row that speed-ups count from, where other models are compared with a float one that is named first.

    It is that model as OpenVINO runs it by default. There is none if its own row is the same, or if the user chose the
    arithmetic.
    """
    first = entries[0]
    manifest = first.bundle.manifest
    if len(entries) == 1 or config.session or config.inference_precision or manifest.precision not in ("fp32", "fp16"):
        return
    precision = default_precision(resolve_device(config.devices[0]))
    own = config.variants(manifest)[0]
    if precision != own.inference_precision:
        entry = dataclasses.replace(first, title=f"{first.title} (OpenVINO's default)")
        settings = dataclasses.replace(own, inference_precision=precision)
        yield on_openvino(entry, settings, batches_for(first, config)[0], use_tuning=False)


def note_unjudged_bf16(entries: list[BenchmarkModel], config: BenchmarkConfig) -> None:
    """Tell how to get BF16 judged, for each model with a verdict that runs in FP32 on a CPU that prefers BF16."""
    in_fp32 = [
        entry
        for entry in entries
        if judged_step(entry.bundle.manifest) and entry.bundle.manifest.inference_precisions == ("f32",)
    ]
    is_on_cpu = not config.session and "CPU" in map(resolve_device, config.devices)
    if in_fp32 and is_on_cpu and default_precision("CPU") == "bf16":
        for entry in in_fp32:
            journal.note(
                f"The verdict of {entry.title} does not cover BF16, so its float parts stay in FP32. If it was made on "
                "a CPU without BF16, run the command that made it on this one; the result still runs on both"
            )


def baseline_cases(
    entries: list[BenchmarkModel], config: BenchmarkConfig, options: ModelOptions, scope: contextlib.ExitStack
) -> Iterator[BenchmarkCase]:
    """Yield the cases of the runtimes that `--baseline` names."""
    for baseline in config.baselines:
        if baseline == "torch":
            from ovdeploy.benchmarking.torch_baseline import on_torch

            yield from on_torch(entries, config, options, scope)
        else:
            yield from onnxruntime_baselines(entries, config)


def tune_each(entries: list[BenchmarkModel], config: BenchmarkConfig) -> Iterator[Tuning]:
    """Tune each model for each device and batch size if `--tune` was given, and yield what was found."""
    if not config.tune:
        return
    for entry in entries:
        variants = config.variants(entry.bundle.manifest)
        for settings, batch in itertools.product(variants, batches_for(entry, config)):
            tuning = tune_model(entry.bundle, settings, entry.inputs.feeds(batch), seconds=config.seconds)
            yield dataclasses.replace(tuning, model=entry.title)


def measure_cases(cases: list[BenchmarkCase], config: BenchmarkConfig, *, profile: bool) -> tuple[Measurement, ...]:
    """Time the cases in turns, measure their accuracy, load time and memory, and return one row for each."""
    timings = time_in_turns([settled(case.turn) for case in cases], config.seconds)
    has_one_input = all(len(case.entry.inputs.examples) == 1 for case in cases)
    # A cascade's rounds differ with the samples that fall into them.
    even = [timing for case, timing in zip(cases, timings, strict=True) if not isinstance(case.runner, CascadeEngine)]
    check_steady(even, calls_are_alike=config.mode == "latency" and has_one_input)
    accuracies: dict[object, Accuracy | None] = {}
    rows = []
    for case, timing in zip(journal.track(cases, "Load time and memory"), timings, strict=True):
        setup = case.setup
        entry = case.entry
        # Batch, streams and threads do not change the answers.
        arithmetic = (id(entry), setup.backend, setup.device)
        if arithmetic not in accuracies:
            accuracies[arithmetic] = entry.inputs.accuracy(case.runner, entry.title)
        speedup, interval = speedup_of(timing, timings[0], setup.batch / cases[0].setup.batch)
        startup = case.startup.in_new_process() if case.startup and not config.preview else Startup()
        rows.append(
            Measurement(
                **dataclasses.asdict(setup),
                **dataclasses.asdict(startup),
                input_shapes={name: array.shape for name, array in case.feed.items()},
                latency_ms=timing.latency_ms,
                mean_ms=1000 * statistics.fmean(timing.durations),
                cascade=_cascade_speed(case),
                spread=timing.spread,
                throughput=timing.calls_per_second * setup.batch,
                speedup=speedup,
                speedup_interval=interval,
                accuracy=accuracies[arithmetic],
                profile=case.profile() if profile else (),
            )
        )
    return tuple(rows)


def _cascade_speed(case: BenchmarkCase) -> CascadeSpeed | None:
    if case.single_calls is None or not isinstance(case.runner, CascadeEngine):
        return None
    return CascadeSpeed.measure(case.single_calls, case.entry.inputs.feeds(case.setup.batch))


def missed_limits(
    rows: Sequence[Measurement], max_latency: float | None, min_throughput: float | None
) -> Iterator[str]:
    """Yield a sentence for each row that is slower than `--max-latency` or `--min-throughput`, baselines aside."""
    for row in (row for row in rows if row.backend == rows[0].backend):
        case = f"{row.model} on {row.device} at batch {row.batch}"
        if max_latency is not None and row.latency_ms.p50 > max_latency:
            yield f"{case} takes {row.latency_ms.p50:.4g} ms; --max-latency is {max_latency:g} ms."
        if min_throughput is not None and row.throughput < min_throughput:
            yield f"{case} does {row.throughput:,.1f} samples per second; --min-throughput is {min_throughput:,g}."
