import os
from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy_cli.html_report import Page, reporting
from ovdeploy_cli.options import EXPORTING, Data, Launcher, Model, Output, reading
from ovdeploy_cli.parsing import parsed
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command
from ovdeploy_cli.training_options import judging, placing, training
from ovdeploy_cli.views.quantize import quantized


@command(judging, training, placing, reading, *EXPORTING, reporting)
def finetune(
    model: Model = None,
    data: Data = None,
    precision: Annotated[str, typer.Option(metavar="TYPE", help="int8, or fp32 to train without quantizers.")] = "int8",
    resume: Annotated[
        str | None, typer.Option(metavar="[PATH]", help="Continue this command's last run, or the one at PATH.")
    ] = None,
    processes: Annotated[int, typer.Option(metavar="N", help="Train in this many processes, with DDP.")] = 1,
    cores: Annotated[
        str | None,
        typer.Option(metavar="RANGES", help="Each process's cores, such as 0-3,4-7; by default even shares."),
    ] = None,
    launcher: Launcher = "local",
    output: Output = None,
    **options: Any,
) -> Report:
    """Train with quantizers in place until the exported model meets the budget."""
    resumed = {"true": True, "false": False}.get(str(resume or False).lower(), resume)
    own = {"precision": precision, "resume": resumed, "processes": processes, "cores": cores, "launcher": launcher}
    report = Page.take_from(options, output).around(
        lambda: ovdeploy.finetune(model, data, output=output, **own | parsed(options)),
        lambda result: quantized(result, "Fine-tuned"),
    )
    # Under torchrun, one process speaks for all.
    return report if os.environ.get("RANK", "0") == "0" else Report(report.data, "")
