from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import ovdeploy
from ovdeploy.errors import first_few
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, Option, fraction, switch
from ovdeploy_cli.rendering import (
    Rendered,
    render_verdict,
)
from ovdeploy_cli.running import command, run_with_report

if TYPE_CHECKING:
    from ovdeploy.compression.results import PruneResult

_MACS = Option("--macs", "FRACTION", "Remove this fraction of the multiply-adds.", parse=fraction)
_DROP = shared.DROP.with_help(
    "The accuracy drop allowed. Default: 1%. With no target like --macs, prune as far as it allows."
)
_OPTIONS: Groups = {
    shared.COMMON: [shared.DATA, shared.TRAIN_DATA, _MACS, _DROP, shared.OUTPUT],
    "Other pruning targets": [
        Option("--ratio", "FRACTION", "Remove this fraction of the channels.", parse=fraction),
        Option("--speedup", "N", "Prune until the exported model is this many times as fast.", float),
        Option(
            "--sparsity", "FRACTION", "Gradually zero this fraction of the weights, keeping all shapes.", parse=fraction
        ),
        Option("--granularity", "NAME", "What --sparsity zeroes: element, filter or channel."),
        switch("--thin", "Remove the channels that are already masked; the outputs do not change."),
    ],
    "Pruning schedule": [
        Option(
            "--step", "FRACTION", "The fraction removed per step; 1 prunes in one shot. Default: 0.1.", parse=fraction
        ),
        Option("--step-epochs", "N", "Epochs of training between steps. Default: 1.", int),
        Option("--align", "N", "Keep channel counts at multiples of this. Default: 8, or 16 above 64 channels.", int),
        shared.IGNORE.with_help("Do not prune this module or glob; repeatable."),
        Option("--rewind", "FILE", "Reset the remaining weights to this checkpoint, or to 'untrained', and retrain."),
    ],
    **shared.BUDGET,
    **shared.COMPRESSION,
}


@command(_OPTIONS)
def prune(model: shared.Model = None, **options: Any) -> Rendered:
    """Remove channels to make a model smaller and faster, then fine-tune it.

    ovdeploy prune model.pth --data val/ --train-data train/ --macs 30%
    ovdeploy prune model.pth --data val/ --train-data train/ --drop 1%
    """
    return run_with_report(ovdeploy.prune, model, options, _render)


def _render(result: PruneResult) -> Rendered:
    reasons = defaultdict(list)
    for name, why in result.left_alone.items():
        reasons[why].append(name)
    widths = (f"{name} {before}→{after}" for name, (before, after) in result.widths.items())
    rows: list[tuple[str, object]] = [
        ("removed", f"{result.macs_removed:.1%} of the multiply-adds; {result.ratio:.1%} of the prunable channels"),
        ("multiply-adds", f"{result.macs:,}, from {result.float_macs:,}"),
        ("parameters", f"{result.parameters:,}, from {result.float_parameters:,}"),
        ("zeros", f"{result.sparsity:.1%} of the weights" if result.sparsity >= 0.01 else None),
        ("widths", first_few(widths, 12) or "unchanged"),
        *(("not pruned", f"{first_few(names, 4)}: {why}") for why, names in reasons.items()),
    ]
    return render_verdict(result, "Pruned", rows)
