"""The fixed candidates that every search begins with, before any trial is drawn."""

from __future__ import annotations

from ovdeploy.runtime.builds import default_precision
from ovdeploy.runtime.devices import capabilities
from ovdeploy.search.onnx_ptq import OnnxQuantization
from ovdeploy.search.study.trial_runner import TrialModel, TrialRunner
from ovdeploy.transforms.base import Recipe
from ovdeploy.transforms.conversion import Conversion
from ovdeploy.transforms.int8 import Int8
from ovdeploy.transforms.model import Model

# The names by which a study stores its fixed candidates. They must not change, or stored studies would repeat them.
FLOAT = "FP32"
PLAIN_INT8 = "plain INT8"
REPAIRED_INT8 = "repaired INT8"
BF16 = "BF16"
FP16 = "FP16"
INT8_WEIGHTS = "INT8 weights"
ONNX_BASELINE = "INT8 under ONNX Runtime, for comparison only"

# The recipe of each one that can win.
FIXED_RECIPES = {
    FLOAT: Recipe((Conversion("fp32"),)),
    PLAIN_INT8: Recipe((Int8(),)),
    REPAIRED_INT8: Recipe((Int8(),)),
    BF16: Recipe((Conversion("bf16"),)),
    FP16: Recipe((Conversion("fp16"),)),
    INT8_WEIGHTS: Recipe((Conversion("int8", weights_only=True),)),
}


def in_float_arithmetic(device: str) -> list[str]:
    """Return the names of the fixed candidates BF16 and FP16, if the device supports them, and of INT8 weights."""
    offered = set(capabilities(device))
    if device == "CPU" and default_precision(device) != "bf16":
        # Some CPUs list BF16 and are no faster in it, so it would win on an estimate that is wrong for them.
        offered.discard(BF16)
    return [*(name for name in (BF16, FP16) if name in offered), INT8_WEIGHTS]


def make_fixed(name: str, runner: TrialRunner) -> TrialModel:
    """Make the fixed candidate of this name, and save it in the work folder. `securing` makes those in INT8."""
    session = runner.session
    if name == ONNX_BASELINE:
        quantization = OnnxQuantization()
        return TrialModel(quantization.save(session, quantization.search(session).first()), name)
    model = FIXED_RECIPES[name].apply(Model.of(session.source), runner.context)
    return TrialModel(runner.context.bundle_of(model), name, is_source=name == FLOAT)
