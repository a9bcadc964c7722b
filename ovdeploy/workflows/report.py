"""`report`: a bundle or a result as one HTML page that needs nothing else."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovdeploy.bundle.folder import Bundle, StrPath
from ovdeploy.bundle.manifest import library_versions
from ovdeploy.errors import InputError, gist
from ovdeploy.reports.benchmark_chart import benchmark_chart
from ovdeploy.reports.pages import check_page, render, write_page
from ovdeploy.reports.step_charts import Step, trade_off, training_curves
from ovdeploy.reports.thumbnails import thumbnail
from ovdeploy.workflows.benchmarking.results import BenchmarkResult
from ovdeploy.workflows.defaults import beside
from ovdeploy.workflows.reproducing import recipe_text

if TYPE_CHECKING:
    from ovdeploy.workflows.quantize_result import QuantizeResult


def report(source: StrPath | QuantizeResult | BenchmarkResult, *, output: StrPath | None = None) -> Path:
    """Write the page of a bundle, or of a result of quantize, finetune, prune, optimize or benchmark; return its path.

    A BudgetError's `result` will do too. By default model.int8.ov gives model.int8.html beside it. Only an earlier
    report is ever replaced. See docs/report.md.
    """
    if isinstance(source, BenchmarkResult):
        path = Path("benchmark.html" if output is None else output)
        page = _benchmark_page(source, path)
    elif isinstance(source, str | os.PathLike):
        bundle = Bundle(source)
        path = beside(bundle.path, ".html") if output is None else Path(output)
        page = _bundle_page(bundle, path)
    else:
        from ovdeploy.workflows.quantize_result import QuantizeResult

        if not isinstance(source, QuantizeResult):
            raise InputError(
                f"There is no report of a {type(source).__name__}. Give a bundle, or the result of quantize, "
                "finetune, prune, optimize or benchmark."
            )
        # A miss leaves the earlier bundle in place, and so its report too.
        suffix = ".html" if source.bundle else ".missed.html"
        path = beside(source.destination, suffix) if output is None else Path(output)
        page = _result_page(source, path)
    write_page(path, page)
    return path


def check_report(path: StrPath, bundle: StrPath | None) -> None:
    """Refuse a report's name before the work. `bundle` is where that work is to go."""
    if bundle is not None and Path(path).resolve().is_relative_to(Path(bundle).resolve()):
        raise InputError(f"The report {path} would be inside the output {bundle}. Put it beside that.")
    check_page(Path(path))


def _bundle_page(bundle: Bundle, path: Path) -> str:
    steps, versions = bundle.manifest.steps, bundle.manifest.versions
    if not steps:
        raise InputError(f"{bundle} records no steps to report. Name a bundle, such as the model.int8.ov of quantize.")
    try:
        if steps[-1]["name"] != "export":
            return _judged_page(steps, versions, bundle.path, path)
        title = bundle.path.resolve().name
        return render(
            "export.html", {"title": title, "step": steps[-1], "size": bundle.size_bytes, "versions": versions}
        )
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(
            f"The steps in the manifest of {bundle} are damaged ({gist(error)}). Copy or make the bundle again."
        ) from error


def _result_page(result: QuantizeResult, path: Path) -> str:
    step = result.to_dict()
    if result.bundle:
        *earlier, last = result.bundle.manifest.steps
        steps, versions = [*earlier, {**last, **step}], result.bundle.manifest.versions
        return _judged_page(steps, versions, result.destination, path)
    trained = "history" in step and not result.recipe.get("finetune")
    verb = (
        "optimize" if "candidates" in step else "prune" if "widths" in step else "finetune" if trained else "quantize"
    )
    versions = library_versions(dict.fromkeys(["openvino", "nncf", "torch", result.backend]))
    return _judged_page([{"name": verb, **step}], versions, result.destination, path)


def _judged_page(steps: Sequence[Step], versions: Mapping[str, str], bundle: Path, path: Path) -> str:
    *earlier, step = steps
    samples = (step.get("changes") or {}).get("samples", ())
    values = {
        "title": bundle.resolve().name,
        "step": step,
        "earlier": earlier,
        "chart": trade_off(step),
        "curves": training_curves(step),
        "samples": [{**sample, "image": thumbnail(sample, bundle)} for sample in samples],
        "machine": step.get("machine"),
        "versions": versions,
        "recipe": "recipe" in step and recipe_text(step["name"], step["recipe"], bundle, path.parent),
    }
    return render("judged.html", values)


def _benchmark_page(result: BenchmarkResult, path: Path) -> str:
    plain: dict[str, Any] = result.to_dict()
    values = {
        "title": "benchmark",
        "result": plain,
        "chart": benchmark_chart(plain["results"]),
        "machine": result.machine,
        "versions": library_versions(dict.fromkeys(["openvino", *(row.backend for row in result.results)])),
        "recipe": result.recipe and recipe_text("benchmark", result.recipe, Path(), path.parent),
    }
    return render("benchmark.html", values)
