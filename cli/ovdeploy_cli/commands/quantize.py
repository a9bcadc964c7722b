from __future__ import annotations

from typing import Any

import ovdeploy
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, switch
from ovdeploy_cli.rendering import (
    Rendered,
    render_verdict,
)
from ovdeploy_cli.running import command, run_with_report

_OPTIONS: Groups = {
    shared.COMMON: [shared.DATA, shared.DROP, shared.METRIC, shared.OUTPUT],
    **shared.BUDGET,
    "Quantization": [
        shared.PRECISION,
        switch("--weights-only", "Compress only the weights, which needs no data."),
        shared.FORMAT.with_help("ir, or onnx for a QDQ ONNX model validated in ONNX Runtime."),
        *shared.QUANTIZATION,
        shared.MAX_TRIALS,
        switch("--finetune", "Train if calibration misses the budget or leaves slow layers in float."),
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
    return run_with_report(ovdeploy.quantize, model, options, render_verdict)
