"""ResNet-18 through the installed command: INT8 against its FP32 IR and torch eager, at batch 1, interleaved.

python benchmarks/main_job.py DATA_FOLDER
"""

from __future__ import annotations

import argparse
import functools
import json
import tempfile
from pathlib import Path

import numpy as np
import openvino as ov
import timm
import torch
from openvino import opset13

import ovdeploy
from cases import unpacked
from ovdeploy.runtime.devices import quantized
from ovdeploy.runtime.timing import one_at_a_time, time_in_turns
from running import COMMAND, timed


def bare_gain() -> float:
    """What this CPU gains from INT8 on a stack of convolutions that ovdeploy did not make."""
    rng, shape, turns = np.random.default_rng(0), (1, 128, 28, 28), []
    for rounded in (lambda node, low, high: node, quantized):
        node = pixels = opset13.parameter(shape, np.float32)
        for _ in range(8):
            filters = opset13.constant(rng.uniform(-0.05, 0.05, (128, 128, 3, 3)).astype(np.float32))
            sides = rounded(node, 0, 255), rounded(filters, -127, 127)
            node = opset13.relu(opset13.convolution(*sides, [1, 1], [1, 1], [1, 1], [1, 1]))
        compiled = ov.compile_model(ov.Model([node], [pixels]), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        turns.append(one_at_a_time(functools.partial(compiled, rng.random(shape, np.float32))))
    plain, quick = (timing.latency_ms.p50 for timing in time_in_turns(turns, 2, rounds=8))
    return plain / quick


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    images = unpacked(parser.parse_args().data, "imagenet-1000") / "imagenet-1000"
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "model.ov")
        exporting, _ = timed([COMMAND, "export", "timm:resnet18.a1_in1k", "-o", source])
        quantizing, printed = timed([COMMAND, "quantize", source, "--data", images, "--json"])
        result = json.loads(printed or "")
        fp32, int8 = ovdeploy.Predictor(source), ovdeploy.Predictor(result["bundle"])
    module, batch = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.randn(1, 3, 224, 224)
    with torch.inference_mode():
        turns = [one_at_a_time(lambda model=model: model(batch)) for model in (module, fp32, int8)]
        eager, plain, quick = (timing.latency_ms.p50 for timing in time_in_turns(turns, 6, rounds=12))
    low, high = (bound * 100 for bound in result["drop_interval"])
    print(f"export {exporting:.0f} s, quantize {quantizing:.0f} s; layers in float: {len(result['float_layers'])}")
    print(f"drop {result['drop'] * 100:.2f} points ({low:.2f} to {high:.2f}) on {result['samples']} samples")
    print(f"torch {eager:.1f} ms, FP32 IR {plain:.1f} ms, INT8 {quick:.1f} ms")
    print(f"INT8 is {plain / quick:.2f}× the FP32 IR (target: 1.7×) and {eager / quick:.2f}× torch (target: 2.8×)")
    print(f"bare convolutions gain {bare_gain():.2f}× from INT8 on this CPU")


if __name__ == "__main__":
    main()
