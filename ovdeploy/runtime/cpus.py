"""Counts the processors that this process can keep busy, which a container's CPU quota may make fewer than it sees."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# Where Linux describes this process.
PROCESS = Path("/proc/self")


def cpu_quota() -> int | None:
    """Return the CPU quota in whole processors, rounded up; or None unless that is fewer than the process may run on.

    OpenVINO and ONNX Runtime do not look at it. With more threads than this, they use up each period's quota early,
    and then stand still.
    """
    quota = _least_quota(PROCESS)
    return quota if quota is not None and quota < allowed_cpus() else None


def allowed_cpus() -> int:
    """Return the number of processors that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _least_quota(process: Path) -> int | None:
    """Return the tightest quota among the process's control groups and their parents, or None if there is none."""
    quotas = []
    # Other systems have no such files.
    with contextlib.suppress(OSError, ValueError):
        for folder in _group_folders(process):
            # A group may lack the files, and has "max" or -1 in them where it sets no quota.
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, _quota_and_period(folder))
                if quota > 0 and period > 0:
                    quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def _quota_and_period(folder: Path) -> list[bytes]:
    """Return the two numbers as cgroup v2 stores them, in one file, or as v1 does, in two."""
    if (folder / "cpu.max").exists():
        return (folder / "cpu.max").read_bytes().split()
    return [(folder / name).read_bytes() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]


def _group_folders(process: Path) -> Iterator[Path]:
    """Yield the folder of each control group that could limit the process's CPU time."""
    # Each group's path by its controller. That of cgroup v2 has no name.
    groups: dict[str, PurePosixPath] = {}
    for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for line in os.fsdecode((process / "mountinfo").read_bytes()).splitlines():
        mount, _, system = line.partition(" - ")
        is_v1 = system.startswith("cgroup ") and "cpu" in system.split()[-1].split(",")
        group = groups.get("cpu" if is_v1 else "") if is_v1 or system.startswith("cgroup2 ") else None
        if group is None:
            continue
        # A container has only its own part of the tree mounted.
        root, mount_point = map(_unescaped, mount.split()[3:5])
        if group.is_relative_to(root) and ".." not in group.parts:
            below = group.relative_to(root)
            yield from (Path(mount_point, folder) for folder in (below, *below.parents))


def _unescaped(path: str) -> str:
    """Return a path from mountinfo, which writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
