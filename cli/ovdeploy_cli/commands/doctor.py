"""The `doctor` command: its flags, its call of the SDK, and what it prints."""

from __future__ import annotations

from rich.console import Group
from rich.table import Table

import ovdeploy
from ovdeploy_cli.rendering import Rendered, facts, plain
from ovdeploy_cli.running import command

_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}


@command({})
def doctor() -> Rendered:
    """Check the installation and the devices, and suggest fixes. Exits with status 3 if there is a problem.

    ovdeploy doctor
    ovdeploy doctor --json
    """
    result = ovdeploy.doctor()
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True, overflow="ellipsis")
    grid.add_column(no_wrap=True, overflow="ellipsis")
    grid.add_column(overflow="fold")
    for finding in result.findings:
        grid.add_row(plain(f"  {finding.status}", _STYLES[finding.status]), plain(finding.topic), plain(finding.detail))
        if finding.advice:
            grid.add_row("", "", plain(finding.advice, "dim"))
    problems = sum(finding.status == "problem" for finding in result.findings)
    verdict = plain(f"{problems} problem(s) to fix.", "bold red") if problems else plain("No problems found.", "bold")
    versions = facts(f"Versions, on {result.system}", result.versions.items())
    return Rendered(result.to_dict(), Group(versions, plain("Checks", "bold"), grid, verdict), missed=not result.ok)
