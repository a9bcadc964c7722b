"""The `package` command: its flags, its call of the SDK, and what it prints."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from rich.console import Group

import ovdeploy
from ovdeploy.errors import BudgetError
from ovdeploy.settings.deployment import PackageSettings
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, option
from ovdeploy_cli.rendering import Rendered, facts, plain, tensor_rows, why_not_met
from ovdeploy_cli.running import BudgetMissed, command

if TYPE_CHECKING:
    from ovdeploy.api.package import PackageResult

_OPTIONS: Groups = {
    shared.COMMON: [
        option(PackageSettings, "target"),
        shared.OUTPUT.with_help("Where to write the package. Default: beside the bundle."),
        option(PackageSettings, "standalone_graph"),
        shared.DATA.with_help("Check on these samples too, and judge a graph that resizes."),
    ],
    "Accuracy budget": [
        shared.DROP.with_help("The drop allowed from the original model. Default: the bundle's budget.", default=None),
        shared.METRIC,
        shared.RELATIVE,
        shared.CONFIDENCE.with_help("How sure 'met' must be. Default: as for the bundle.", default=None),
        shared.LOWER_IS_BETTER,
        shared.ORIGINAL.with_help("The float model that the budget counts from, if it has moved.", metavar="BUNDLE"),
        shared.SAMPLES,
    ],
    **shared.READING,
}


@command(_OPTIONS)
def package(bundle: Annotated[str, typer.Argument(help="The bundle to package.")], **options: Any) -> Rendered:
    """Package a bundle for C++, Model Server or Triton.

    ovdeploy package model.int8.ov --for standalone -o shipped --data val/
    ovdeploy package model.int8.ov --for ovms -o models
    """
    try:
        return _render(ovdeploy.package(bundle, **options))
    except BudgetError as miss:
        raise BudgetMissed(str(miss), _render(cast("PackageResult", miss.result))) from miss


def _render(result: PackageResult) -> Rendered:
    """Show a package's files, its checks and its verdict, and the command that starts its server."""
    from ovdeploy.evaluation.formatting import format_metric, format_value

    resizing = None
    scores = None
    if result.pixel_error is not None:
        resizing = f"pixels differ from the bundle's by {result.pixel_error:.2g} of 255 levels on average"
        scores = "not measured; name images with --data"
    if accuracy := result.accuracy:
        new, old = (format_value(value, accuracy.is_share) for value in (accuracy.package, accuracy.bundle))
        both = f"{format_metric(accuracy.metric)} {new}, and the bundle's {old},"
        scores = f"{new} agreement with the bundle" if accuracy.metric == "agreement" else both
        scores += f" on {accuracy.samples:,} samples"
    pinned = "set in the config" if result.command else "set it as INFERENCE_PRECISION_HINT"
    rows = [
        ("files", None if result.met is False else ", ".join(result.files)),
        *tensor_rows(result.signature),
        ("precision", f"{result.inference_precision} ({pinned})"),
        ("parity", f"agrees with the bundle on {result.parity.inputs_checked} input(s)"),
        ("resizing", resizing),
        ("accuracy", scores),
        ("drop", _drop_line(result)),
        *(("left to you", note) for note in result.notes),
    ]
    title, style = _heading(result)
    parts = [facts(title, rows, style)]
    if result.command and result.met is not False:
        start = plain(f"Start the server with:\n{result.command}")
        # A line break in it would spoil a paste.
        start.no_wrap = True
        start.overflow = "ignore"
        parts.append(start)
    return Rendered(result.to_dict(), Group(*parts), unconfirmed=result.is_unconfirmed)


def _heading(result: PackageResult) -> tuple[str, str]:
    """Return the line that states the package's verdict, and its style."""
    title = f"Packaged {result.path} for {result.target}"
    if result.met is False:
        return "The budget is missed by this package:", "bold red"
    if result.met:
        verdict = "the budget is met" if result.confidence > 0.5 else "the measured drop is within the budget"
        return f"{title}: {verdict}", "bold green"
    if result.is_unconfirmed:
        return f"{title}: {why_not_met(result)}", "bold yellow"
    return title, "bold green"


def _drop_line(result: PackageResult) -> str | None:
    """Describe the package's drop against its budget, or return None if it was not judged."""
    from ovdeploy.evaluation.formatting import format_drop, format_metric

    if result.metric is None:
        return None
    drop, bound, allowed = (
        format_drop(value, result.is_share) for value in (result.drop, result.drop_bound, result.allowed_drop)
    )
    line = f"{drop} of {format_metric(result.metric)} from the original model, on {result.samples:,} samples"
    if result.confidence > 0.5 and math.isfinite(result.drop_bound):
        line += f"; at most {bound} at {result.confidence:.0%}"
    if math.isfinite(result.allowed_drop):
        line += f"; the budget is {allowed}"
    return line
