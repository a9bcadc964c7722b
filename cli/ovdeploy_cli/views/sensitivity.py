"""How the layers' sensitivities are shown."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.console import Group

from ovdeploy_cli.rendering import Report, plain, table

if TYPE_CHECKING:
    from ovdeploy.analysis.sensitivity import SensitivityResult

_DONE = {"bits": "in fixed point", "int8": "in INT8"}


def ranked(result: SensitivityResult) -> Report:
    from ovdeploy.evaluation.budget import format_value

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
        "The most sensitive come first. Output error is a share of the outputs' variance"
        + (", averaged over the levels." if len(result.levels) > 2 else "."),
        *["* Quantized together with the layers that read the same tensor."]
        * any(layer.together_with for layer in result.layers),
    ]
    view = Group(
        plain(f"{result.model}: {result.metric} on {result.samples:,} samples, one layer at a time {done}", "bold"),
        table(("layer", *result.level_names, "output error"), rows),
        plain("\n".join(notes), "dim"),
    )
    return Report(result.to_dict(), view)


def _percent(share: float) -> str:
    return f"{share:.3%}" if share < 0.1 else f"{share:,.0%}"
