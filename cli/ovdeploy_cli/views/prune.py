"""How a pruned model is shown."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

from ovdeploy.errors import first_few
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.views.quantize import quantized

if TYPE_CHECKING:
    from ovdeploy.compression.results import PruneResult


def pruned(result: PruneResult) -> Report:
    reasons = defaultdict(list)
    for name, why in result.left_alone.items():
        reasons[why].append(name)
    widths = (f"{name} {before}→{after}" for name, (before, after) in result.widths.items())
    rows: list[tuple[str, object]] = [
        ("removed", f"{result.macs_removed:.1%} of the multiply-adds; {result.ratio:.1%} of the channels that can go"),
        ("multiply-adds", f"{result.macs:,}, from {result.float_macs:,}"),
        ("parameters", f"{result.parameters:,}, from {result.float_parameters:,}"),
        ("zeros", f"{result.sparsity:.1%} of the weights" if result.sparsity >= 0.01 else None),
        ("widths", first_few(widths, 12) or "unchanged"),
        *(("left alone", f"{first_few(names, 4)}: {why}") for why, names in reasons.items()),
    ]
    return quantized(result, "Pruned", rows)
