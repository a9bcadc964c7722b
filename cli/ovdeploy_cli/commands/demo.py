"""The `demo` command: its flags, its call of the SDK, and what it prints."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from rich.console import Group

import ovdeploy
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.commands.benchmark import render_benchmark
from ovdeploy_cli.commands.export import render_export
from ovdeploy_cli.commands.predict import render_predictions
from ovdeploy_cli.rendering import HtmlReport, Rendered, plain, render_verdict
from ovdeploy_cli.running import command

_FOLDER = "ovdeploy-demo"


@command({shared.COMMON: [shared.OUTPUT.with_help("Where to write the files.", default=_FOLDER)]})
def demo(*, output: str = _FOLDER) -> Rendered:
    """Train a small CNN on handwritten digits, then export, quantize, benchmark and run it. Needs no download.

    ovdeploy demo
    ovdeploy demo -o digits/
    """
    from ovdeploy.demo.digits import prepare_demo

    folder = Path(output)
    files = prepare_demo(folder)
    bundle = ovdeploy.export(
        files.checkpoint, arch=files.arch, input_shape=files.input_shape, data=files.data, output=folder / "model.ov"
    )
    result = ovdeploy.quantize(bundle, files.data, drop=0.01)
    images = [min((files.data / digit).iterdir()) for digit in "379"]
    timed = ovdeploy.benchmark(bundle, result.bundle, seconds=1.5)
    # Without their folder, the names fit on a terminal's line.
    rows = tuple(dataclasses.replace(row, model=Path(row.model).name) for row in timed.results)
    steps = {
        "export": render_export(bundle),
        "quantize": render_verdict(result),
        "benchmark": Rendered(timed.to_dict(), render_benchmark(dataclasses.replace(timed, results=rows)).view),
        "predict": render_predictions(ovdeploy.predict(result.bundle, images, top_k=2)),
    }
    views = [part for step in steps.values() for part in (step.view, plain(""))]
    closing = plain(f"The files are in {folder}; its README.txt has the commands that repeat these steps.")
    data = {"folder": str(folder), **{name: step.data for name, step in steps.items()}}
    return HtmlReport().write(result, Rendered(data, Group(*views, closing), unconfirmed=result.is_unconfirmed))
