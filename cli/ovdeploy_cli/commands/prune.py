from typing import Annotated, Any

import ovdeploy
from ovdeploy_cli.html_report import Page, reporting
from ovdeploy_cli.options import EXPORTING, Data, Model, Output, in_panel, reading
from ovdeploy_cli.parsing import parsed
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command
from ovdeploy_cli.training_options import judging, training
from ovdeploy_cli.views.prune import pruned

_TARGET, _HOW = "Target (with none, as far as --drop allows)", "Greedy steps"


def _pruning(
    ratio: Annotated[str | None, in_panel(_TARGET, "Remove this share of the channels.", metavar="SHARE")] = None,
    macs: Annotated[str | None, in_panel(_TARGET, "Remove this share of the multiply-adds.", metavar="SHARE")] = None,
    speedup: Annotated[
        float | None, in_panel(_TARGET, "Prune until the IR is this many times as fast.", metavar="N")
    ] = None,
    sparsity: Annotated[
        str | None, in_panel(_TARGET, "Only mask this share of the weights, gradually.", metavar="SHARE")
    ] = None,
    granularity: Annotated[
        str | None, in_panel(_TARGET, "What --sparsity masks: element, filter or channel.", metavar="NAME")
    ] = None,
    thin: Annotated[bool, in_panel(_TARGET, "Remove the channels that are masked; same outputs.", "--thin")] = False,
    step: Annotated[
        str | None, in_panel(_HOW, "The share that one step removes; 0.1, or 1 for all at once.", metavar="SHARE")
    ] = None,
    step_epochs: Annotated[int | None, in_panel(_HOW, "Epochs of training between steps; 1.", metavar="N")] = None,
    align: Annotated[
        int | None, in_panel(_HOW, "Leave widths in multiples of this; 8, or 16 above 64.", metavar="N")
    ] = None,
    ignore: Annotated[
        list[str] | None, in_panel(_HOW, "Keep the width of a module or glob.", metavar="PATTERN")
    ] = None,
    rewind: Annotated[
        str | None, in_panel(_HOW, "Train what survives from these weights, or from 'untrained'.", metavar="FILE")
    ] = None,
) -> None: ...


@command(_pruning, judging, training, reading, *EXPORTING, reporting)
def prune(model: Model = None, data: Data = None, output: Output = None, **options: Any) -> Report:
    """Remove channels for real, and train what is left. With a target, --drop is optional."""
    page = Page.take_from(options, output)
    return page.around(lambda: ovdeploy.prune(model, data, output=output, **parsed(options)), pruned)
