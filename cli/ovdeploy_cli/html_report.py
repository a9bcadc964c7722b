"""The HTML page that a command leaves beside its result."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from rich.console import Group

import ovdeploy
from ovdeploy.errors import BudgetError, InputError
from ovdeploy_cli.options import in_panel
from ovdeploy_cli.rendering import Report, plain
from ovdeploy_cli.running import OUTPUT_PANEL, Missed


def reporting(
    report: Annotated[
        str | None, in_panel(OUTPUT_PANEL, "The HTML report; by default beside the bundle.", metavar="FILE")
    ] = None,
    no_report: Annotated[bool, in_panel(OUTPUT_PANEL, "Write no HTML report.", "--no-report")] = False,
) -> None: ...


@dataclass(frozen=True)
class Page:
    file: str | None = None
    wanted: bool = True

    @classmethod
    def take_from(cls, options: dict[str, Any], bundle: str | None = None, *, by_default: bool = True) -> Page:
        """Removes the flags from `options`, and checks a named file before the work."""
        file, refused = options.pop("report", None), options.pop("no_report", False)
        if refused and file is not None:
            raise InputError("--report and --no-report contradict each other; give one.")
        # Under torchrun, one process speaks for all.
        if refused or os.environ.get("RANK", "0") != "0":
            return cls(wanted=False)
        if file is not None:
            from ovdeploy.api.report import check_report

            check_report(file, bundle)
        return cls(file, by_default or file is not None)

    def around(self, work: Callable[[], Any], show: Callable[[Any], Report]) -> Report:
        try:
            result = work()
        except BudgetError as miss:
            page = dataclasses.replace(self, wanted=self.file is not None)
            raise Missed(str(miss), page.added_to(show(miss.result), miss.result)) from miss
        return self.added_to(show(result), result)

    def added_to(self, shown: Report, result: Any) -> Report:
        from ovdeploy import journal

        path = None
        try:
            path = str(ovdeploy.report(result, output=self.file)) if self.wanted else None
        except (InputError, OSError) as error:
            journal.warn(f"The result stands, but its report was not written: {error}")
        view = Group(shown.view, plain(f"Report: {path}")) if path else shown.view
        return Report(shown.data | {"report": path}, view, shown.missed)
