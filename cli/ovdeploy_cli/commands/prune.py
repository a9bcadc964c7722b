"""The `prune` command: its flags, its call of the SDK, and what it prints."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import ovdeploy
from ovdeploy.errors import first_few
from ovdeploy.settings.pruning import ChannelSettings, PruningSchedule, Target
from ovdeploy.settings.quantization import ScopeSettings
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, option, options_of
from ovdeploy_cli.rendering import Rendered, render_verdict
from ovdeploy_cli.running import command, run_with_report

if TYPE_CHECKING:
    from ovdeploy.compression.results import PruneResult

_DROP = shared.DROP.with_help("The accuracy drop allowed. With no target like --macs, prune as far as it allows.")
_OPTIONS: Groups = {
    shared.COMMON: [shared.DATA, shared.TRAIN_DATA, option(Target, "macs"), _DROP, shared.OUTPUT],
    "Other pruning targets": options_of(Target, "ratio", "speedup", "blocks", "sparsity", "granularity", "thin"),
    "Pruning schedule": [
        *options_of(PruningSchedule),
        *options_of(ChannelSettings),
        option(ScopeSettings, "ignore").with_help("Do not prune this module or glob; repeatable."),
        option(Target, "rewind"),
    ],
    **shared.BUDGET,
    **shared.COMPRESSION,
}


@command(_OPTIONS)
def prune(model: shared.Model = None, **options: Any) -> Rendered:
    """Remove channels, heads or blocks to make a model smaller and faster, then fine-tune it.

    ovdeploy prune model.pth --data val/ --train-data train/ --macs 30%
    ovdeploy prune model.pth --data val/ --train-data train/ --drop 1%
    """
    return run_with_report(ovdeploy.prune, model, options, _render)


def _render(result: PruneResult) -> Rendered:
    """Show the verdict, with what was removed and which layers could not be pruned."""
    reasons = defaultdict(list)
    for name, why in result.left_alone.items():
        reasons[why].append(name)
    widths = (f"{name} {before}→{after}" for name, (before, after) in result.widths.items())
    rows: list[tuple[str, object]] = [
        ("removed", f"{result.macs_removed:.1%} of the multiply-adds; {result.ratio:.1%} of the prunable channels"),
        ("multiply-adds", f"{result.macs:,}, from {result.float_macs:,}"),
        ("parameters", f"{result.parameters:,}, from {result.float_parameters:,}"),
        ("zeros", f"{result.sparsity:.1%} of the weights" if result.sparsity >= 0.01 else None),
        ("blocks removed", first_few(result.removed_blocks, 12) or None),
        ("widths", first_few(widths, 12) or "unchanged"),
        *(("not pruned", f"{first_few(names, 4)}: {why}") for why, names in reasons.items()),
    ]
    return render_verdict(result, "Pruned", rows)
