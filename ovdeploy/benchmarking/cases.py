"""Prepares the rows of a benchmark for timing: each is a model on OpenVINO, or on another runtime."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ovdeploy import journal
from ovdeploy.benchmarking.config import BenchmarkConfig
from ovdeploy.benchmarking.inputs import typical
from ovdeploy.benchmarking.models import BenchmarkModel
from ovdeploy.benchmarking.results import Setup
from ovdeploy.errors import InputError
from ovdeploy.runtime.devices import Settings, device_name, kind_of
from ovdeploy.runtime.kernels import ModuleTime, kernels_of, profile_graphs, time_by_module
from ovdeploy.runtime.lengths import FewLengths, for_single_calls
from ovdeploy.runtime.loading import Loader, warn_if_saturating
from ovdeploy.runtime.onnx_session import OnnxSession, OtherRuntime, checked_onnx_file, onnx_file
from ovdeploy.runtime.sequences import Runner
from ovdeploy.runtime.several_graphs import ModelEngine, engines_in
from ovdeploy.runtime.startup import OnnxStartupJob, StartupJob
from ovdeploy.runtime.timing import Turn, one_at_a_time, turn_for
from ovdeploy.signature import Tensors

_PROFILED_RUNS = 30


@dataclass(frozen=True)
class BenchmarkCase:
    """One row of a benchmark, loaded and ready to be timed.

    Attributes:
        entry: The model.
        setup: How it is run, as the result will tell.
        runner: The loaded model, for scoring its accuracy.
        feed: An input of typical size.
        turn: Runs the model for one turn of the timing.
        startup: Measures its load time and memory in a new process, where that can be done.
        profile: Measures the time of each of its modules.
        single_calls: What runs one call at a time on `runner`, where that is an engine of OpenVINO's.
    """

    entry: BenchmarkModel
    setup: Setup
    runner: Runner
    feed: Tensors
    turn: Turn
    startup: StartupJob | None = None
    profile: Callable[[], tuple[ModuleTime, ...]] = tuple
    single_calls: FewLengths | None = None


def batches_for(entry: BenchmarkModel, config: BenchmarkConfig) -> list[int]:
    """Return the batch sizes to time a model at, with its own default where none was given."""
    return [batch or entry.inputs.default_batch for batch in config.batches]


def on_openvino(entry: BenchmarkModel, settings: Settings, batch: int, *, use_tuning: bool) -> BenchmarkCase:
    """Return the case of a model on OpenVINO, compiled as a Predictor with these settings would compile it.

    The compile cache is not used, so that the kernels can be read. Without `use_tuning`, no stored tuning is either.
    """
    bundle = entry.bundle
    feeds = entry.inputs.feeds(batch)
    loader = Loader(bundle, batch, use_tuning=use_tuning, skips_layers=entry.inputs.is_mixed)
    engine = loader.model_engine(settings)
    single_calls = for_single_calls(engine, loader, settings)
    feed = typical(feeds)
    warn_if_saturating(bundle, engine.device)
    build = engine.build
    setup = Setup(
        model=entry.title,
        device=engine.device,
        device_name=device_name(engine.device),
        mode=settings.mode,
        precision=bundle.manifest.precision,
        kernel_precision=_kernel_precision(engine),
        inference_precision=build.inference_precision,
        batch=batch,
        streams=build.streams,
        threads=build.threads,
        tuned=build.tuned,
        size_bytes=bundle.size_bytes,
    )

    def by_module() -> tuple[ModuleTime, ...]:
        if kind_of(engine.device) == "NPU":
            journal.warn("An NPU does not show its layers, so its rows have no profile.")
            return ()
        own_size = entry.inputs.feeds(bundle.signature.fixed_batch or batch)
        # As the row ran: AUTO may have passed over a device, and a device may lack the bundle's precision.
        as_run = dataclasses.replace(settings, inference_precision=build.inference_precision).settled_on(engine.device)
        graphs = {name: Loader(bundle.part(name), build.batch).graph() for name in bundle.manifest.signatures}
        times = profile_graphs(graphs, bundle.manifest, typical(own_size), as_run, _PROFILED_RUNS)
        return time_by_module(times, bundle.manifest.modules)

    startup = StartupJob(bundle.path.absolute(), settings, batch, feed)
    turn = turn_for(engine, feeds, settings.mode, single_calls)
    return BenchmarkCase(
        entry, setup, runner=engine, feed=feed, turn=turn, startup=startup, profile=by_module, single_calls=single_calls
    )


def onnxruntime_baselines(entries: list[BenchmarkModel], config: BenchmarkConfig) -> Iterator[BenchmarkCase]:
    """Yield the ONNX Runtime cases of each model that has an ONNX form, and raise InputError if none has."""
    able = [entry for entry in entries if onnx_file(entry.bundle)]
    if not able:
        raise InputError(
            "--baseline onnxruntime needs a model in ONNX form, and an IR, or a bundle with only that, has none. "
            "Name the float bundle, or an .onnx file, as well."
        )
    for entry in able:
        yield from on_onnxruntime(entry, config)


def on_onnxruntime(entry: BenchmarkModel, config: BenchmarkConfig) -> Iterator[BenchmarkCase]:
    """Yield a case of the model under ONNX Runtime for each number of threads and each batch size."""
    bundle = entry.bundle
    file = checked_onnx_file(entry.bundle)
    size = sum(part.stat().st_size for part in (file, file.with_name(f"{file.name}.data")) if part.exists())
    # FP16 weights are made after the ONNX file.
    precision = "fp32" if bundle.manifest.precision == "fp16" and bundle.is_folder else bundle.manifest.precision
    for threads in config.threads:
        session = OnnxSession.of(bundle, threads=threads, settings=config.session)
        for batch in batches_for(entry, config):
            setup = baseline_setup(entry, "onnxruntime", precision, batch=batch, threads=threads, size_bytes=size)
            if session.device != "CPU":
                setup = dataclasses.replace(setup, device=session.device, device_name=session.device)
            row = on_baseline(entry, setup, session)
            startup = OnnxStartupJob(
                bundle.path.absolute(), Settings(threads=threads), 1, row.feed, session=config.session
            )
            # As a baseline it has no profile.
            by_module = functools.partial(_onnx_profile, session, entry, batch) if config.session else tuple
            yield dataclasses.replace(row, startup=startup, profile=by_module)


def _onnx_profile(session: OnnxSession, entry: BenchmarkModel, batch: int) -> tuple[ModuleTime, ...]:
    from ovdeploy.runtime.onnx_layers import kernel_times, module_behind, wiring_of

    bundle = entry.bundle
    wiring = wiring_of(entry.bundle)
    feed = typical(entry.inputs.feeds(bundle.signature.fixed_batch or batch))
    owners = {node.name: module_behind(node, bundle.manifest.modules) for node in wiring.nodes}
    modules = {name: module for name, module in owners.items() if module}
    return time_by_module(kernel_times(session, wiring, feed, _PROFILED_RUNS), modules)


def baseline_setup(
    entry: BenchmarkModel, backend: str, precision: str, *, batch: int, threads: int | None, size_bytes: int
) -> Setup:
    """Return the setup of a row on another runtime. Those run one call at a time on the CPU, whatever the mode."""
    return Setup(
        model=entry.title,
        backend=backend,
        device="CPU",
        device_name=device_name("CPU"),
        mode="latency",
        precision=precision,
        batch=batch,
        threads=threads,
        size_bytes=size_bytes,
    )


def on_baseline(entry: BenchmarkModel, setup: Setup, runner: OtherRuntime) -> BenchmarkCase:
    """Return the benchmark row, ready to be timed, for a model that `runner` runs in torch or ONNX Runtime."""
    feeds = entry.inputs.feeds(setup.batch)
    endless = itertools.cycle(feeds)
    turn = one_at_a_time(lambda: runner(next(endless)))
    return BenchmarkCase(entry, setup, runner=runner, feed=typical(feeds), turn=turn)


def _kernel_precision(engine: ModelEngine) -> str | None:
    """Return the precisions that a compiled model's layers compute in, most frequent first, as in "int8+fp32"."""
    try:
        kernels = [kernel for one in engines_in(engine).values() for kernel in kernels_of(one.compiled)]
        used = [kernel.precision for kernel in kernels if kernel.computes]
    except RuntimeError as error:
        journal.log.info("%s does not show its kernels: %s", engine.device, error)
        return None
    return "+".join(sorted(set(used), key=lambda name: (-used.count(name), name))) or None
