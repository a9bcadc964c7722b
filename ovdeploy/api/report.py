"""`report`: a bundle or a result as one HTML page that needs nothing else."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ovdeploy.benchmarking.results import BenchmarkResult
from ovdeploy.bundle.folder import Bundle, StrPath
from ovdeploy.config.defaults import beside
from ovdeploy.errors import InputError
from ovdeploy.reports.pages import benchmark_page, bundle_page, check_page, result_page, write_page

if TYPE_CHECKING:
    from ovdeploy.compression.results import QuantizeResult


def report(source: StrPath | QuantizeResult | BenchmarkResult, *, output: StrPath | None = None) -> Path:
    """Write the page of a bundle, or of a result of quantize, finetune, prune, optimize or benchmark; return its path.

    A BudgetError's `result` will do too. By default model.int8.ov gives model.int8.html beside it. Only an earlier
    report is ever replaced. See docs/report.md.
    """
    if output is not None:
        check_page(Path(output))
    if isinstance(source, BenchmarkResult):
        path = Path("benchmark.html" if output is None else output)
        page = benchmark_page(source, path)
    elif isinstance(source, str | os.PathLike):
        bundle = Bundle(source)
        path = beside(bundle.path, ".html") if output is None else Path(output)
        page = bundle_page(bundle, path)
    else:
        from ovdeploy.compression.results import QuantizeResult

        if not isinstance(source, QuantizeResult):
            raise InputError(
                f"There is no report of a {type(source).__name__}. Give a bundle, or the result of quantize, "
                "finetune, prune, optimize or benchmark."
            )
        # A miss leaves the earlier bundle in place, and so its report too.
        suffix = ".html" if source.bundle else ".missed.html"
        path = beside(source.destination, suffix) if output is None else Path(output)
        page = result_page(source, path)
    write_page(path, page)
    return path


def check_report(path: StrPath, bundle: StrPath | None) -> None:
    """Refuse a report's name before the work. `bundle` is where that work is to go."""
    if bundle is not None and Path(path).resolve().is_relative_to(Path(bundle).resolve()):
        raise InputError(f"The report {path} would be inside the output {bundle}. Put it beside that.")
    check_page(Path(path))
