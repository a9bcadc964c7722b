"""The settings of `benchmark`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ovdeploy.settings.fields import Holds, setting
from ovdeploy.settings.runtime import ModeSettings, RuntimeSettings

# One number, or several to time in turn.
Sweep = int | str | Sequence[int] | None


@dataclass(frozen=True)
class BenchmarkSettings(ModeSettings):
    """What `benchmark` times, for how long, and the speeds that it must reach."""

    device: str | Sequence[str] = setting(
        RuntimeSettings.device, "OpenVINO devices, such as CPU,iGPU.", metavar="NAMES", holds=Holds.PUBLIC
    )
    baseline: str | Sequence[str] = setting(
        (), "Also time the model in these runtimes: torch, onnxruntime.", metavar="NAMES", holds=Holds.PUBLIC
    )
    seconds: float = setting(3.0, "How long to time each configuration.", metavar="S")
    preview: bool = setting(False, "Show what each precision would gain here. Needs no data, and writes no model.")
    profile: bool = setting(False, "Show the time spent in each torch module.")
    tune: bool = setting(False, "Find the fastest settings for this machine, and save them for Predictor.")
    batch: Sweep = setting(None, "Batch sizes.", metavar="N,N")
    streams: Sweep = setting(None, "Numbers of parallel inference streams.", metavar="N,N")
    threads: Sweep = setting(None, "Numbers of CPU threads.", metavar="N,N")
    max_latency: float | None = setting(
        None, "Exit with status 3 if a median latency is above this.", type=float, metavar="MS"
    )
    min_throughput: float | None = setting(
        None, "Exit with status 3 if a throughput is below this many samples per second.", type=float, metavar="N"
    )
