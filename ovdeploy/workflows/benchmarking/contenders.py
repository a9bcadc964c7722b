"""The rows of a benchmark, ready to take turns: a model on OpenVINO, or on a peer."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.evaluation.scoring import Runner
from ovdeploy.runtime.devices import device_name
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.kernels import kernels_of
from ovdeploy.runtime.loading import Loader
from ovdeploy.runtime.onnx_session import OnnxSession, checked_onnx_file, onnx_file
from ovdeploy.runtime.profiling import ModuleTime, profile, time_by_module
from ovdeploy.runtime.settings import Settings
from ovdeploy.runtime.startup import StartupJob
from ovdeploy.runtime.timing import Turn, one_at_a_time, turn_for
from ovdeploy.signature import Tensors
from ovdeploy.workflows.benchmarking.entrants import Entrant
from ovdeploy.workflows.benchmarking.inputs import typical
from ovdeploy.workflows.benchmarking.onnx_startup import OnnxStartupJob
from ovdeploy.workflows.benchmarking.plan import Plan
from ovdeploy.workflows.benchmarking.results import Setup

if TYPE_CHECKING:
    from ovdeploy.runtime.other_runtime import OtherRuntime

_PROFILED_RUNS = 30


@dataclass(frozen=True)
class Contender:
    entrant: Entrant
    setup: Setup
    runner: Runner
    feed: Tensors
    turn: Turn
    startup: StartupJob | None = None
    profile: Callable[[], tuple[ModuleTime, ...]] = tuple


def batches_for(entrant: Entrant, plan: Plan) -> list[int]:
    return [batch or entrant.inputs.default_batch for batch in plan.batches]


def on_openvino(entrant: Entrant, settings: Settings, batch: int) -> Contender:
    """The Engine that a Predictor with these settings would run, compiled afresh so that its kernels can be read."""
    bundle, feeds = entrant.bundle, entrant.inputs.feeds(batch)
    loader, feed = Loader(bundle, batch), typical(feeds)
    engine = loader.engine(settings)
    build = engine.build
    setup = Setup(
        model=entrant.title,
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
        own_size = entrant.inputs.feeds(bundle.signature.fixed_batch or batch)
        times = profile(loader.graph(), bundle.signature, typical(own_size), settings, _PROFILED_RUNS)
        return time_by_module(times, bundle.manifest.modules)

    startup = StartupJob(bundle.path.absolute(), settings, batch, feed)
    return Contender(entrant, setup, engine, feed, turn_for(engine, feeds, settings.mode), startup, by_module)


def onnxruntime_peers(entrants: list[Entrant], plan: Plan) -> Iterator[Contender]:
    able = [entrant for entrant in entrants if onnx_file(entrant.bundle)]
    if not able:
        raise InputError(
            "--baseline onnxruntime needs a model in ONNX form, and an IR, or a bundle with only that, has none. "
            "Name the float bundle, or an .onnx file, as well."
        )
    for entrant in able:
        yield from on_onnxruntime(entrant, plan)


def on_onnxruntime(entrant: Entrant, plan: Plan) -> Iterator[Contender]:
    bundle, file = entrant.bundle, checked_onnx_file(entrant.bundle)
    size = sum(part.stat().st_size for part in (file, file.with_name(f"{file.name}.data")) if part.exists())
    # FP16 weights are made after the ONNX file.
    precision = "fp32" if bundle.manifest.precision == "fp16" and bundle.is_folder else bundle.manifest.precision
    for threads in plan.threads:
        session = OnnxSession.of(bundle, threads=threads, settings=plan.session)
        for batch in batches_for(entrant, plan):
            setup = peer_setup(entrant, "onnxruntime", precision, batch=batch, threads=threads, size_bytes=size)
            if session.device != "CPU":
                setup = dataclasses.replace(setup, device=session.device, device_name=session.device)
            row = on_peer(entrant, setup, session)
            startup = OnnxStartupJob(
                bundle.path.absolute(), Settings(threads=threads), 1, row.feed, session=plan.session
            )
            # As a peer it is only a yardstick, and has no profile.
            by_module = functools.partial(_onnx_profile, session, entrant, batch) if plan.session else tuple
            yield dataclasses.replace(row, startup=startup, profile=by_module)


def _onnx_profile(session: OnnxSession, entrant: Entrant, batch: int) -> tuple[ModuleTime, ...]:
    from ovdeploy.calibration.onnx_layers import kernel_times, module_behind, wiring_of

    bundle, wiring = entrant.bundle, wiring_of(entrant.bundle)
    feed = typical(entrant.inputs.feeds(bundle.signature.fixed_batch or batch))
    modules = {node.name: name for node in wiring.nodes if (name := module_behind(node, bundle.manifest.modules))}
    return time_by_module(kernel_times(session, wiring, feed, _PROFILED_RUNS), modules)


def peer_setup(
    entrant: Entrant, backend: str, precision: str, *, batch: int, threads: int | None, size_bytes: int
) -> Setup:
    """Peers have no streams: they run one call at a time, whatever the mode."""
    return Setup(
        model=entrant.title,
        backend=backend,
        device="CPU",
        device_name=device_name("CPU"),
        mode="latency",
        precision=precision,
        batch=batch,
        threads=threads,
        size_bytes=size_bytes,
    )


def on_peer(entrant: Entrant, setup: Setup, runner: OtherRuntime) -> Contender:
    feeds = entrant.inputs.feeds(setup.batch)
    endless = itertools.cycle(feeds)
    return Contender(entrant, setup, runner, typical(feeds), one_at_a_time(lambda: runner(next(endless))))


def _kernel_precision(engine: Engine) -> str | None:
    """Such as "int8+fp32", the most frequent first."""
    try:
        used = [kernel.precision for kernel in kernels_of(engine.compiled) if kernel.computes]
    except RuntimeError as error:
        journal.log.info("%s does not show its kernels: %s", engine.device, error)
        return None
    return "+".join(sorted(set(used), key=lambda name: (-used.count(name), name))) or None
