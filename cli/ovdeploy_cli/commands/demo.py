import dataclasses
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Group

import ovdeploy
from ovdeploy_cli.html_report import Page
from ovdeploy_cli.rendering import Report, plain
from ovdeploy_cli.running import command
from ovdeploy_cli.views.benchmark import benchmarked
from ovdeploy_cli.views.export import exported
from ovdeploy_cli.views.predict import predicted
from ovdeploy_cli.views.quantize import quantized


@command()
def demo(
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="DIR", help="Where to leave the files.")
    ] = "ovdeploy-demo",
) -> Report:
    """Train a small CNN on handwritten digits, then export, quantize, time and run it. Needs no download."""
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
        "export": exported(bundle),
        "quantize": quantized(result),
        "benchmark": Report(timed.to_dict(), benchmarked(dataclasses.replace(timed, results=rows)).view),
        "predict": predicted(ovdeploy.predict(result.bundle, images, top_k=2)),
    }
    views = [part for report in steps.values() for part in (report.view, plain(""))]
    closing = plain(f"The files are in {folder}; its README.txt has the commands that repeat these steps.")
    data = {"folder": str(folder), **{name: step.data for name, step in steps.items()}}
    return Page().added_to(Report(data, Group(*views, closing)), result)
