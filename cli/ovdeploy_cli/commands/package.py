from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Group

import ovdeploy
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, Option, switch
from ovdeploy_cli.rendering import Rendered, facts, plain, tensor_rows
from ovdeploy_cli.running import command

if TYPE_CHECKING:
    from ovdeploy.api.package import PackageResult

_OPTIONS: Groups = {
    shared.COMMON: [
        Option("--for", "TARGET", "standalone, ovms or triton.", default="standalone", keyword="target"),
        shared.OUTPUT.with_help("Where to write the package. Default: beside the bundle."),
        switch("--standalone-graph", "Give a server the graph that takes pixels and gives answers."),
        shared.DATA.with_help("Check on these samples too, and score a graph that resizes."),
    ],
    "Scoring": [shared.METRIC, shared.SAMPLES],
    **shared.READING,
}


@command(_OPTIONS)
def package(bundle: Annotated[str, typer.Argument(help="The bundle to package.")], **options: Any) -> Rendered:
    """Package a bundle for C++, Model Server or Triton.

    ovdeploy package model.int8.ov --for standalone -o shipped --data val/
    ovdeploy package model.int8.ov --for ovms -o models
    """
    return _render(ovdeploy.package(bundle, **options))


def _render(result: PackageResult) -> Rendered:
    from ovdeploy.evaluation.formatting import format_metric, format_value

    resizing, scores = None, None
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
        ("files", ", ".join(result.files)),
        *tensor_rows(result.signature),
        ("precision", f"{result.inference_precision} ({pinned})"),
        ("parity", f"agrees with the bundle on {result.parity.inputs_checked} input(s)"),
        ("resizing", resizing),
        ("accuracy", scores),
        *(("left to you", note) for note in result.notes),
    ]
    parts = [facts(f"Packaged {result.path} for {result.target}", rows, "bold green")]
    if result.command:
        start = plain(f"Start the server with:\n{result.command}")
        # A line break in it would spoil a paste.
        start.no_wrap, start.overflow = True, "ignore"
        parts.append(start)
    return Rendered(result.to_dict(), Group(*parts))
