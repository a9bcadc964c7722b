"""Writes the HTML report of a bundle or a result.

A page is made to be passed on, so it is given only what a manifest may hold, and samples only on request.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovdeploy.benchmarking.results import BenchmarkResult
from ovdeploy.bundle.folder import Bundle, is_bundle
from ovdeploy.bundle.manifest import library_versions
from ovdeploy.bundle.output_files import mark_as_ours, require_replaceable
from ovdeploy.bundle.publishing import staging, write_file
from ovdeploy.bundle.shareable import shareable_recipe, shareable_step
from ovdeploy.config.recipes import recipe_text
from ovdeploy.errors import InputError, gist
from ovdeploy.evaluation.formatting import format_change, format_drop, format_metric, format_value
from ovdeploy.imports import HUBS
from ovdeploy.reports.charts import Step, benchmark_chart, trade_off, training_curves

if TYPE_CHECKING:
    from ovdeploy.compression.results import QuantizeResult
    from ovdeploy.reports.samples import ChangedSamples

_DOCTYPE = b"<!DOCTYPE html>\n"
# Up to 0.3.0, a report had this in place of a receipt. It may hold samples, so a new one must be able to replace it.
_OLD_OPENING = _DOCTYPE + b"<!-- Written by ovdeploy. -->\n"
# Control characters, and those that turn the direction of text.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def check_page(path: Path) -> None:
    """Raise InputError unless `path` is an HTML file outside any bundle, which may be written or replaced."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A report is an .html file; got '{path}'. Give a name such as report.html.")
    if is_bundle(path.parent):
        raise InputError(f"The report {path} would be inside the bundle {path.parent}. Put it beside the bundle.")
    with staging(path, single_file=True):
        if not _is_old_report(path):
            require_replaceable(path)


def render(template: str, values: Mapping[str, Any]) -> str:
    """Fill in an HTML template, with all of the users' text escaped."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ovdeploy.reports", "templates"),
        autoescape=True,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update({name: _or_dash(show) for name, show in _FORMATS.items()})
    environment.filters.update(metric=format_metric, change=format_change)
    try:
        return environment.get_template(template).render(values)
    except jinja2.UndefinedError as error:
        raise ValueError(error.message) from error


def write_page(path: Path, page: str) -> None:
    """Write a page to a file, and mark the file as one that a later report may replace."""
    check_page(path)
    write_file(path, _DOCTYPE + page.encode(errors="backslashreplace"))
    mark_as_ours(path)


def _is_old_report(path: Path) -> bool:
    """Return whether a file is a report from a release that did not yet mark its files."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_OLD_OPENING)) == _OLD_OPENING


def _visible(value: object) -> object:
    """Return a text with its invisible characters spelled out as escapes, and any other value as it is."""
    # Not its subclass Markup, which is a macro's finished HTML.
    return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], value) if type(value) is str else value


def _or_dash(show: Callable[..., str]) -> Callable[..., str]:
    """Wrap a function that formats a number, so that it gives a dash for a missing value."""
    return lambda value, *more: show(value, *more) if isinstance(value, int | float) else "–"


_FORMATS: dict[str, Callable[..., str]] = {
    "value": format_value,
    "drop": format_drop,
    "number": format,
    "bytes": lambda size: f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB",
    "ms": lambda time: f"{time:,.{3 if time < 1 else 2 if time < 100 else 0}f} ms",
}


def bundle_page(bundle: Bundle, samples: ChangedSamples | None = None) -> str:
    """Return the HTML report of the last step that a bundle's manifest records."""
    steps = bundle.manifest.steps
    versions = bundle.manifest.versions
    title = bundle.path.resolve().name
    if not steps:
        raise InputError(f"{bundle} records no steps to report. Name a bundle, such as the model.int8.ov of quantize.")
    try:
        shared = [shareable_step(step) for step in steps]
        values = {"title": title, "versions": versions}
        if shared[-1]["name"] == "export":
            return render("export.html", {**values, "step": shared[-1], "size": bundle.size_bytes})
        return _verdict_page(shared, {**values, "samples": samples})
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(
            f"The steps in the manifest of {bundle} are damaged ({gist(error)}). Copy or make the bundle again."
        ) from error


def result_page(result: QuantizeResult, samples: ChangedSamples | None = None) -> str:
    """Return the HTML report of a compression's result, whether or not it wrote a bundle."""
    step = result.to_dict()
    if result.bundle:
        *earlier, last = result.bundle.manifest.steps
        steps = [*earlier, {**last, **step}]
        versions = result.bundle.manifest.versions
    else:
        steps = [{"name": result.verb, **step}]
        versions = library_versions(dict.fromkeys(["openvino", "nncf", "torch", result.backend]))
    values = {"title": result.destination.resolve().name, "versions": versions, "samples": samples}
    return _verdict_page([shareable_step(one) for one in steps], values)


def _verdict_page(steps: Sequence[Step], values: Mapping[str, Any]) -> str:
    """Return the HTML report of the last step's verdict, with the earlier steps as its history."""
    *earlier, step = steps
    shown = {
        "step": step,
        "outcome": _outcome_of(step),
        "earlier": earlier,
        "chart": trade_off(step),
        "curves": training_curves(step),
        "machine": step.get("machine"),
        "recipe": "recipe" in step and recipe_text(step["name"], step["recipe"], Path(), Path()),
    }
    return render("verdict.html", {**values, **shown})


def _outcome_of(step: Step) -> str:
    """Return the outcome of a step: "met", "missed", "unconfirmed", "unbudgeted" or "unmeasured"."""
    if step["met"] is not None:
        return "met" if step["met"] else "missed"
    if not step["metric"]:
        return "unmeasured"
    return "unbudgeted" if step["allowed_drop"] is None else "unconfirmed"


def benchmark_page(result: BenchmarkResult) -> str:
    """Return the HTML report of a benchmark, with the models' names stripped of their folders."""
    plain: dict[str, Any] = result.to_dict()
    rows = [{**row, "model": _without_folders(row["model"])} for row in plain["results"]]
    failures = list(result.failures)
    # Each begins with the name of its model.
    for model in {row.model for row in result.results}:
        failures = [re.sub(f"^{re.escape(model)}", lambda match: _without_folders(match[0]), one) for one in failures]
    values = {
        "title": "benchmark",
        "result": {"results": rows, "met": result.met, "failures": failures},
        "warning_count": len(result.warnings),
        "assumption_count": len(result.assumptions),
        "chart": benchmark_chart(rows),
        "machine": result.machine,
        "versions": library_versions(dict.fromkeys(["openvino", *(row.backend for row in result.results)])),
        "recipe": result.recipe and recipe_text("benchmark", shareable_recipe(result.recipe), Path(), Path()),
    }
    return render("benchmark.html", values)


def _without_folders(model: str) -> str:
    return model if model.startswith(HUBS) else Path(model).name or model
