"""What a report tells beyond the verdict. It is measured once and kept in the bundle, with no absolute path."""

from __future__ import annotations

import dataclasses
import os
import platform
from collections.abc import Callable
from pathlib import Path

from ovdeploy.bundle.folder import file_hash
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.calibration.judging import Judged
from ovdeploy.runtime.devices import device_name, usable_cpus
from ovdeploy.runtime.profiling import KernelTime, ModuleTime, time_by_module
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import Changes, SampleChange


def this_machine(device: str = "CPU") -> dict[str, str]:
    """Nothing here names the computer or its user."""
    return {
        "processor": device_name("CPU"),
        **({} if device == "CPU" else {"device": device_name(device)}),
        "usable cores": str(usable_cpus()),
        "system": f"{platform.system()} {platform.machine()}",
        "Python": platform.python_version(),
    }


def changes_of(judged: Judged, manifest: Manifest, relative: Callable[[str], str | None]) -> Changes | None:
    """From the verdict's own pass over the data. It warns of a change that a detector's verdict hides."""
    if judged.scores is None or not judged.scores.answers:
        return None
    task = Task.of(manifest)
    if judged.verdict.met is not False:
        task.check_changes(judged.scores.answers)
    changes = task.changes(judged.scores.answers)
    return dataclasses.replace(changes, samples=tuple(_located(sample, relative) for sample in changes.samples))


def float_costs(judged: Judged, times: list[KernelTime]) -> tuple[ModuleTime, ...]:
    modules = time_by_module(times, judged.bundle.manifest.modules)
    return tuple(row for row in modules if row.module in judged.float_layers)


def _located(sample: SampleChange, relative: Callable[[str], str | None]) -> SampleChange:
    path = Path(sample.name)
    if os.path.isfile(path):  # noqa: PTH113
        return dataclasses.replace(sample, name=path.name, path=relative(sample.name), sha256=file_hash(path))
    # Such as "line 3 of /data/texts.csv".
    place, of, file = sample.name.partition(" of ")
    return dataclasses.replace(sample, name=place + of + Path(file).name if of else path.name)
