"""`doctor`: whether this installation works, what this machine can do, and what to do about each."""

from __future__ import annotations

import platform
from dataclasses import dataclass

from ovdeploy.diagnosis.machine import DeviceFacts, check_devices, check_environment
from ovdeploy.diagnosis.packages import OPTIONAL, REPORTED, Finding, check_packages, installed_version
from ovdeploy.results import Result
from ovdeploy.version import __version__


@dataclass(frozen=True)
class DoctorResult(Result):
    """What `doctor` found out about this installation and this machine.

    Attributes:
        ok: Whether none of the findings is a problem.
        system: The operating system and the processor's architecture.
        versions: The version of Python and of each package, or None for one that is not installed.
        devices: The devices that OpenVINO sees, with what each can do.
        findings: The outcome of each check, with advice where there is something to do.
    """

    ok: bool
    system: str
    versions: dict[str, str | None]
    devices: tuple[DeviceFacts, ...]
    findings: tuple[Finding, ...]


def doctor() -> DoctorResult:
    """Check the versions, the devices and their precisions, and the cache. It changes nothing."""
    versions: dict[str, str | None] = {"python": platform.python_version(), "ovdeploy": __version__}
    versions |= {name: installed_version(name) for name in (*REPORTED, *OPTIONAL)}
    devices, about_devices = check_devices()
    findings = (*check_packages(), *about_devices, *(check_environment() if devices else ()))
    is_well = all(finding.status != "problem" for finding in findings)
    system = f"{platform.system()} {platform.machine()}"
    return DoctorResult(ok=is_well, system=system, versions=versions, devices=devices, findings=findings)
