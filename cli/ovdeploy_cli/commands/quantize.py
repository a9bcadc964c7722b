"""The `quantize` command: its flags, its call of the SDK, and what it prints."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from rich.console import Group

import ovdeploy
from ovdeploy.settings.budget import LimitSettings
from ovdeploy.settings.quantization import QuantizeSettings
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, option, options_of
from ovdeploy_cli.rendering import Rendered, plain, render_verdict
from ovdeploy_cli.running import command, run_with_report

if TYPE_CHECKING:
    from ovdeploy.compression.results import QuantizeResult

_OPTIONS: Groups = {
    shared.COMMON: [shared.DATA, shared.DROP, shared.METRIC, shared.OUTPUT],
    **shared.BUDGET,
    "Quantization": [
        *options_of(QuantizeSettings, "precision", "weights_only", "format"),
        *shared.QUANTIZATION,
        option(LimitSettings, "max_trials"),
        option(QuantizeSettings, "finetune"),
    ],
    **shared.COMPRESSION,
}


@command(_OPTIONS)
def quantize(model: shared.Model = None, **options: Any) -> Rendered:
    """Quantize to INT8 within an accuracy budget. No model is written if the budget is missed.

    ovdeploy quantize model.ov --data val/ --drop 1%
    ovdeploy quantize model.pth --data val/ --metric f1 -o small.ov
    ovdeploy quantize model.ov --data val/ --finetune --train-data train/
    """
    from ovdeploy.calibration.quantizer import skip_other_frameworks

    if not options.get("finetune"):
        skip_other_frameworks()
    return run_with_report(ovdeploy.quantize, model, options, _render)


def _render(result: QuantizeResult) -> Rendered:
    """Show the verdict, and end with what `optimize` would try on this model, if anything."""
    verdict = render_verdict(result)
    if not result.untried:
        return verdict
    next_step = f"For more speed, 'ovdeploy optimize' would also try: {', '.join(result.untried)}"
    return dataclasses.replace(verdict, view=Group(verdict.view, plain(next_step)))
