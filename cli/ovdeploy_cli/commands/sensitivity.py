from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rich.console import Group

import ovdeploy
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, Option, fractions
from ovdeploy_cli.rendering import (
    Rendered,
    plain,
    table,
)
from ovdeploy_cli.running import command

if TYPE_CHECKING:
    from ovdeploy.analysis.sensitivity import SensitivityResult

_DONE = {"bits": "in fixed point", "int8": "in INT8"}
_OPTIONS: Groups = {
    shared.COMMON: [
        shared.DATA,
        Option(
            "--by", "KIND", "element, filter or channel for sparsity; bits for fixed point; or int8.", default="element"
        ),
        Option("--levels", "N,N", "Sparsities, such as 0.5,0.9, or bit widths, such as 8,4.", parse=fractions),
        Option("--only", "PATTERN", "Test only this module or glob; repeatable.", list[str]),
    ],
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
    from ovdeploy.evaluation.formatting import format_value

    done = _DONE.get(result.by, f"pruned by {result.by}")
    rows = [
        (
            layer.name + " *" * bool(layer.together_with),
            *(format_value(value, result.is_share) for value in layer.values),
            _percent(sum(layer.output_errors) / (len(result.levels) - 1)),
        )
        for layer in result.layers
    ]
    notes = [
        "The most sensitive come first. Output error is relative to the outputs' variance"
        + (", averaged over the levels." if len(result.levels) > 2 else "."),
        *["* Quantized together with the layers that read the same tensor."]
        * any(layer.together_with for layer in result.layers),
    ]
    view = Group(
        plain(f"{result.model}: {result.metric} on {result.samples:,} samples, one layer at a time {done}", "bold"),
        table(("layer", *result.level_names, "output error"), rows),
        plain("\n".join(notes), "dim"),
    )
    return Rendered(result.to_dict(), view)


def _percent(share: float) -> str:
    return f"{share:.3%}" if share < 0.1 else f"{share:,.0%}"
