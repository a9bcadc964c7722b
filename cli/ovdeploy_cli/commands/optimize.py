from typing import Annotated, Any

import ovdeploy
from ovdeploy_cli.html_report import Page, reporting
from ovdeploy_cli.options import EXPORTING, Data, Launcher, Mode, Model, Output, in_panel, reading
from ovdeploy_cli.parsing import parsed
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command
from ovdeploy_cli.training_options import judging, placing, training
from ovdeploy_cli.views.optimize import optimized

_SEARCH = "Search"


def _searching(
    mode: Mode = "latency",
    objective: Annotated[
        str | None, in_panel(_SEARCH, "What to seek inside the budget: speed, size or accuracy.", metavar="NAME")
    ] = None,
    max_trials: Annotated[int | None, in_panel(_SEARCH, "Trials after the cheap candidates.", metavar="N")] = None,
    sampler: Annotated[str | None, in_panel(_SEARCH, "Optuna's: tpe, random, gp or qmc.", metavar="NAME")] = None,
    search: Annotated[
        list[str] | None,
        in_panel(
            _SEARCH, "Your own range, such as macs=0.2..0.5, lr=1e-4..1e-2:log or epochs=4,8.", metavar="NAME=RANGE"
        ),
    ] = None,
    study: Annotated[
        str | None, in_panel(_SEARCH, "Where the study is kept; beside the output.", metavar="DIR")
    ] = None,
    resume: Annotated[bool, in_panel(_SEARCH, "Continue the study; no finished trial runs again.", "--resume")] = False,
    parallel: Annotated[int | None, in_panel(_SEARCH, "Run this many trials at a time.", metavar="N")] = None,
    launcher: Launcher = "local",
    baseline: Annotated[str | None, in_panel(_SEARCH, "onnxruntime: show its INT8 too.", metavar="NAME")] = None,
) -> None: ...


@command(judging, _searching, training, placing, reading, *EXPORTING, reporting)
def optimize(model: Model = None, data: Data = None, output: Output = None, **options: Any) -> Report:
    """Search for the fastest model within the budget: precision, pruning and training."""
    page = Page.take_from(options, output)
    return page.around(lambda: ovdeploy.optimize(model, data, output=output, **parsed(options)), optimized)
