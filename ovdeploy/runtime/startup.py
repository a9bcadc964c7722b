"""Measures what starting a model costs. It uses a new process, since this one's memory and caches are shared."""

from __future__ import annotations

import dataclasses
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.runtime import devices
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.lengths import FewLengths, for_single_calls
from ovdeploy.runtime.loading import Loader
from ovdeploy.runtime.onnx_session import OnnxSession, OnnxSettings, onnxruntime
from ovdeploy.signature import Tensors

_CHILD = "import sys; from ovdeploy.runtime.startup import run_child; run_child(sys.argv[1])"
_CALLS_FOR_MEMORY = 4


@dataclass(frozen=True)
class Startup:
    """What it costs to start a model. A value is None if it could not be measured.

    Attributes:
        load_cold_ms: The time to read and compile the model, without Python's imports.
        load_cached_ms: The same with the compile cache filled.
        first_inference_ms: The time of the first call.
        peak_memory_bytes: The most memory that the process had resident.
    """

    load_cold_ms: float | None = None
    load_cached_ms: float | None = None
    first_inference_ms: float | None = None
    peak_memory_bytes: int | None = None


@dataclass(frozen=True)
class StartupJob:
    """A job that measures one model's load time, first call and peak memory. It can be pickled for another process."""

    model: Path
    settings: Settings
    batch: int
    feed: Tensors
    backend: str = "openvino"

    def in_new_process(self) -> Startup:
        """Measure the model's load time, first call and peak memory in a new process, and return them.

        If that process fails, warn and return a `Startup` whose values are all None.
        """
        with tempfile.TemporaryDirectory(prefix="ovdeploy-") as folder:
            exchange = Path(folder, "exchange")
            exchange.write_bytes(pickle.dumps(self))
            # Not multiprocessing, which would run the caller's script again.
            paths = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
            command = [sys.executable, "-P", "-c", _CHILD, str(exchange)]
            child = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True)
            if child.returncode:
                journal.log.info("%s", child.stderr.decode(errors="replace"))
                journal.warn(f"Load time and memory are left out: their process ended with status {child.returncode}.")
                return Startup()
            startup: Startup = pickle.loads(exchange.read_bytes())
        return startup

    def here(self, cache: Path) -> Startup:
        """Measure the model's load time, first call and peak memory in this process, and return them.

        Under OpenVINO it also times a load from the compile cache, for which it uses the folder `cache`.
        """
        load = self._loading()
        cold, runner = _timed(lambda: load(None))
        first, _ = _timed(lambda: runner(self.feed))
        for _ in runner.map([self.feed] * max(_CALLS_FOR_MEMORY, 2 * getattr(runner, "parallel_requests", 1))):
            pass
        startup = Startup(load_cold_ms=cold, first_inference_ms=first, peak_memory_bytes=peak_memory())
        if self.backend != "openvino":
            return startup
        runner = None
        load(cache)
        cached, runner = _timed(lambda: load(cache))
        return dataclasses.replace(startup, load_cached_ms=cached if runner.engine.build.cached else None)

    def _loading(self) -> Callable[[Path | None], Any]:
        """Load the runtime's libraries now, so that they are not timed, and return a function that loads the model.

        That function takes the folder of the compile cache, or None for no cache.
        """
        devices.device_name(devices.resolve_device(self.settings.device))

        def load(cache: Path | None) -> FewLengths:
            loader = Loader(Bundle(self.model), self.batch, cache)
            return for_single_calls(loader.model_engine(self.settings), loader, self.settings)

        return load


def run_child(exchange: str) -> None:
    """Run the job that is pickled in the file `exchange`, and write its result over it."""
    file = Path(exchange)
    file.write_bytes(pickle.dumps(pickle.loads(file.read_bytes()).here(file.parent)))


def peak_memory() -> int | None:
    """Return the most bytes that this process has had resident, or None if the system does not say."""
    if sys.platform == "linux":
        # Not ru_maxrss, which a child inherits from its parent.
        found = re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())
        return int(found[1]) * 1024 if found else None
    elif sys.platform == "win32":  # noqa: RET505
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    else:
        import resource

        return int(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = call()
    return (time.perf_counter() - started) * 1000, result


@dataclass(frozen=True)
class OnnxStartupJob(StartupJob):
    """A job that measures a model's load time, first call and peak memory under ONNX Runtime instead of OpenVINO."""

    backend: str = "onnxruntime"
    session: OnnxSettings | None = None

    def _loading(self) -> Callable[[Path | None], Any]:
        onnxruntime()
        bundle = Bundle(self.model)
        return lambda _: OnnxSession.of(bundle, threads=self.settings.threads, settings=self.session)
