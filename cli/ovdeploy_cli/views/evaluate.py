"""How a score is shown."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ovdeploy_cli.rendering import Report, plain

if TYPE_CHECKING:
    from ovdeploy.workflows.evaluate import EvaluateResult


def evaluated(result: EvaluateResult) -> Report:
    from ovdeploy.evaluation.budget import format_value

    value = format_value(result.value, result.is_share)
    return Report(result.to_dict(), plain(f"{result.model}: {result.metric} {value} on {result.samples:,} samples"))
