"""The `sensitivity` command: its flags, its call of the SDK, and what it prints."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rich.console import Group

import ovdeploy
from ovdeploy.settings.analysis import SensitivitySettings
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, options_of
from ovdeploy_cli.rendering import Rendered, plain, table
from ovdeploy_cli.running import command

if TYPE_CHECKING:
    from ovdeploy.analysis.sensitivity import SensitivityResult

_DONE = {"bits": "in fixed point", "int8": "in INT8"}
_OPTIONS: Groups = {
    shared.COMMON: [shared.DATA, *options_of(SensitivitySettings)],
    "Evaluation": [shared.SAMPLES, shared.METRIC, shared.LOWER_IS_BETTER, shared.DEVICE],
    **shared.READING,
    **shared.EXPORT,
    shared.OUTPUT_GROUP: [shared.CSV, shared.PLOT],
}


@command(_OPTIONS)
def sensitivity(model: shared.Model = None, **options: Any) -> Rendered:
    """Rank layers by the accuracy lost when each is pruned or quantized.

    ovdeploy sensitivity model.ov --data val/ --by int8 --samples 500
    ovdeploy sensitivity model.pth --data val/ --by filter --levels 0.25,0.5
    """
    from ovdeploy.calibration.quantizer import skip_other_frameworks

    skip_other_frameworks()
    return _render(ovdeploy.sensitivity(model, **options))


def _render(result: SensitivityResult) -> Rendered:
    """Show a table of the layers, with the metric at each level and the error in the model's outputs."""
    from ovdeploy.evaluation.formatting import format_value

    done = _DONE.get(result.by, f"pruned by {result.by}")
    rows = [
        (
            f"{layer.name} *" if layer.together_with else layer.name,
            *(format_value(value, result.is_share) for value in layer.values),
            _percent(sum(layer.output_errors) / (len(result.levels) - 1)),
        )
        for layer in result.layers
    ]
    ending = ", averaged over the levels." if len(result.levels) > 2 else "."
    notes = [f"The most sensitive come first. Output error is relative to the outputs' variance{ending}"]
    if any(layer.together_with for layer in result.layers):
        notes.append("* Quantized together with the layers that read the same tensor.")
    view = Group(
        plain(f"{result.model}: {result.metric} on {result.samples:,} samples, one layer at a time {done}", "bold"),
        table(("layer", *result.level_names, "output error"), rows),
        plain("\n".join(notes), "dim"),
    )
    return Rendered(result.to_dict(), view)


def _percent(share: float) -> str:
    return f"{share:.3%}" if share < 0.1 else f"{share:,.0%}"
