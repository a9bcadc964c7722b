"""Fills a template and writes it as one HTML file, never over a file that is not such a page."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ovdeploy.bundle.folder import is_bundle
from ovdeploy.bundle.publishing import staging, write_file
from ovdeploy.errors import InputError
from ovdeploy.evaluation.budget import format_drop, format_metric, format_value

_OPENING = b"<!DOCTYPE html>\n<!-- Written by ovdeploy. -->\n"
# Control characters, and those that turn the direction of text.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def check_page(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A report is an .html file; got '{path}'. Give a name such as report.html.")
    if is_bundle(path.parent):
        raise InputError(f"The report {path} would be inside the bundle {path.parent}. Put it beside the bundle.")
    with staging(path, single_file=True):
        if path.exists() and not _is_ours(path):
            raise InputError(f"{path} exists, and ovdeploy did not write it. Move it, or give the report another name.")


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
    environment.filters["metric"] = format_metric
    try:
        return environment.get_template(template).render(values)
    except jinja2.UndefinedError as error:
        raise ValueError(error.message) from error


def write_page(path: Path, page: str) -> None:
    check_page(path)
    write_file(path, _OPENING + page.encode(errors="backslashreplace"))


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_OPENING)) == _OPENING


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
