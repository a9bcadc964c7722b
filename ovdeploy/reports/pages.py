"""The HTML report of a bundle or a result: one file, never written over a file that is not such a page."""

from __future__ import annotations

import base64
import io
import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from ovdeploy.benchmarking.results import BenchmarkResult
from ovdeploy.bundle.folder import Bundle, file_hash, is_bundle, library_versions
from ovdeploy.bundle.output_files import mark_as_ours, require_replaceable
from ovdeploy.bundle.publishing import staging, write_file
from ovdeploy.config.recipes import recipe_text
from ovdeploy.errors import InputError, gist
from ovdeploy.evaluation.formatting import format_change, format_drop, format_metric, format_value
from ovdeploy.modalities.image import image_to_show
from ovdeploy.reports.charts import Step, benchmark_chart, trade_off, training_curves
from ovdeploy.tasks.changes import SHOWN_SIDE_BY_SIDE, AnswerImages

if TYPE_CHECKING:
    from ovdeploy.compression.results import QuantizeResult

_DOCTYPE = b"<!DOCTYPE html>\n"
# Up to 0.3.0, a report had this in place of a receipt. It may hold samples, so a new one must be able to replace it.
_OLD_OPENING = _DOCTYPE + b"<!-- Written by ovdeploy. -->\n"
# Control characters, and those that turn the direction of text.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_THUMBNAIL, _SHARP_UP_TO = 192, 64


def check_page(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A report is an .html file; got '{path}'. Give a name such as report.html.")
    if is_bundle(path.parent):
        raise InputError(f"The report {path} would be inside the bundle {path.parent}. Put it beside the bundle.")
    with staging(path, single_file=True):
        if not _is_old_report(path):
            require_replaceable(path)


def render(template: str, values: Mapping[str, Any]) -> str:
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
    check_page(path)
    write_file(path, _DOCTYPE + page.encode(errors="backslashreplace"))
    mark_as_ours(path)


def _is_old_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_OLD_OPENING)) == _OLD_OPENING


def _visible(value: object) -> object:
    # Not its subclass Markup, which is a macro's finished HTML.
    return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], value) if type(value) is str else value


def _or_dash(show: Callable[..., str]) -> Callable[..., str]:
    return lambda value, *more: show(value, *more) if isinstance(value, int | float) else "–"


_FORMATS: dict[str, Callable[..., str]] = {
    "value": format_value,
    "drop": format_drop,
    "number": format,
    "bytes": lambda size: f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB",
    "ms": lambda time: f"{time:,.{3 if time < 1 else 2 if time < 100 else 0}f} ms",
}


def bundle_page(bundle: Bundle, path: Path) -> str:
    steps, versions = bundle.manifest.steps, bundle.manifest.versions
    if not steps:
        raise InputError(f"{bundle} records no steps to report. Name a bundle, such as the model.int8.ov of quantize.")
    try:
        if steps[-1]["name"] != "export":
            return _verdict_page(steps, versions, bundle.path, path, _answers_of(steps[-1], bundle))
        title = bundle.path.resolve().name
        return render(
            "export.html", {"title": title, "step": steps[-1], "size": bundle.size_bytes, "versions": versions}
        )
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(
            f"The steps in the manifest of {bundle} are damaged ({gist(error)}). Copy or make the bundle again."
        ) from error


def result_page(result: QuantizeResult, path: Path) -> str:
    step = result.to_dict()
    if result.bundle:
        *earlier, last = result.bundle.manifest.steps
        steps, versions = [*earlier, {**last, **step}], result.bundle.manifest.versions
        return _verdict_page(steps, versions, result.destination, path, ())
    trained = "history" in step and not result.recipe.get("finetune")
    verb = (
        "optimize" if "candidates" in step else "prune" if "widths" in step else "finetune" if trained else "quantize"
    )
    versions = library_versions(dict.fromkeys(["openvino", "nncf", "torch", result.backend]))
    return _verdict_page([{"name": verb, **step}], versions, result.destination, path, ())


def _verdict_page(
    steps: Sequence[Step], versions: Mapping[str, str], bundle: Path, path: Path, answers: Sequence[AnswerImages | None]
) -> str:
    *earlier, step = steps
    samples = (step.get("changes") or {}).get("samples", ())
    rows = [{**sample, "pictures": _pictures(one)} for sample, one in zip(samples, answers, strict=False) if one]
    others = [sample for sample, one in itertools.zip_longest(samples, answers[: len(samples)]) if not one]
    values = {
        "title": bundle.resolve().name,
        "step": step,
        "earlier": earlier,
        "chart": trade_off(step),
        "curves": training_curves(step),
        "samples": [{**sample, "image": thumbnail(sample, bundle)} for sample in others],
        "rows": rows,
        "machine": step.get("machine"),
        "versions": versions,
        "recipe": "recipe" in step and recipe_text(step["name"], step["recipe"], bundle, path.parent),
    }
    return render("verdict.html", values)


def benchmark_page(result: BenchmarkResult, path: Path) -> str:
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


def _answers_of(step: Step, bundle: Bundle) -> Sequence[AnswerImages | None]:
    if not (step.get("changes") or {}).get("float_fingerprint"):
        return ()
    from ovdeploy.reports.side_by_side import answered_again

    samples = step["changes"]["samples"][:SHOWN_SIDE_BY_SIDE]
    return answered_again(step, bundle, [evaluated_file(sample, bundle.path) for sample in samples])


def _pictures(answers: AnswerImages) -> dict[str, str]:
    from ovdeploy.reports.side_by_side import pictures

    # Output images go without loss, since JPEG's own noise is as large as INT8's.
    return {caption: data_url(one, is_exact=answers.before.is_image) for caption, one in pictures(answers).items()}


def evaluated_file(sample: Mapping[str, Any], bundle: Path) -> Path | None:
    """Only the exact file that was evaluated is taken: a bundle from elsewhere could name any picture."""
    if not sample.get("path"):
        return None
    try:
        file = Path(os.path.normpath(bundle.resolve() / sample["path"]))
        return file if file.is_file() and file_hash(file) == sample.get("sha256") else None
    except OSError:
        return None


def thumbnail(sample: Mapping[str, Any], bundle: Path) -> str | None:
    if (file := evaluated_file(sample, bundle)) is None:
        return None
    try:
        image = image_to_show(file)
    except InputError:
        return None
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return data_url(image, is_exact=max(image.size) <= _SHARP_UP_TO)


def data_url(image: Image.Image, *, is_exact: bool) -> str:
    # Comments and profiles are the user's, and are not passed on with the page.
    image.info.clear()
    kind, content = "png" if is_exact else "jpeg", io.BytesIO()
    image.save(content, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
