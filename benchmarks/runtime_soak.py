"""The rows of runtime_targets.py that need only a small graph. Each runs in its own process, to isolate its memory.

python benchmarks/runtime_soak.py overhead|threads|calls|shapes
"""

from __future__ import annotations

import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import ovdeploy
from ovdeploy.runtime.timing import one_at_a_time, time_in_turns

# isort: split
# After ovdeploy, which switches OpenVINO's analytics off.
import openvino as ov
from openvino import opset13

RNG = np.random.default_rng(0)
WEIGHTS = RNG.standard_normal((16, 4), np.float32)


def tiny_layer() -> ov.Model:
    x = opset13.parameter([1, 16], np.float32)
    return ov.Model([opset13.relu(opset13.matmul(x, WEIGHTS, False, False))], [x])


def small_cnn() -> ov.Model:
    node = x = opset13.parameter([1, 3, -1, -1], np.float32)
    for inputs, outputs in ((3, 16), (16, 16), (16, 8)):
        kernel = RNG.standard_normal((outputs, inputs, 3, 3), np.float32)
        node = opset13.relu(opset13.convolution(node, kernel, [1, 1], [1, 1], [1, 1], [1, 1]))
    return ov.Model([node], [x])


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6


def overhead(predictor: ovdeploy.Predictor) -> dict[str, float]:
    x = RNG.standard_normal((1, 16), np.float32)
    compiled = ov.Core().compile_model(tiny_layer(), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    timings = time_in_turns([one_at_a_time(lambda: predictor(x)), one_at_a_time(lambda: compiled(x))], 3, rounds=60)
    return {"ours": timings[0].latency_ms.p50 * 1000, "theirs": timings[1].latency_ms.p50 * 1000}


def threads(predictor: ovdeploy.Predictor) -> dict[str, float]:
    def wrong_answers(seed: int) -> int:
        rows = np.random.default_rng(seed).standard_normal((10_000, 16), np.float32)
        answers = np.concatenate([predictor(row[None]) for row in rows])
        return int((~np.isclose(answers, (rows @ WEIGHTS).clip(0), atol=1e-4).all(1)).sum())

    with ThreadPoolExecutor(8) as pool:
        return {"wrong": sum(pool.map(wrong_answers, range(8)))}


def calls(predictor: ovdeploy.Predictor) -> dict[str, float]:
    x, sizes = RNG.standard_normal((1, 16), np.float32), []
    for count in (1000, 100_000):
        for _ in range(count):
            predictor(x)
        sizes.append(resident_mb())
    return {"growth": sizes[1] - sizes[0]}


def shapes(predictor: ovdeploy.Predictor) -> dict[str, float]:
    predictor(np.zeros((1, 3, 16, 16), np.float32))
    before = resident_mb()
    for number in RNG.permutation(3000):
        predictor(np.zeros((1, 3, 16 + number // 50, 16 + number % 50), np.float32))
    return {"growth": resident_mb() - before}


if __name__ == "__main__":
    measure = {row.__name__: row for row in (overhead, threads, calls, shapes)}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.xml")
        ov.save_model(small_cnn() if measure is shapes else tiny_layer(), file, compress_to_fp16=False)
        print(json.dumps(measure(ovdeploy.Predictor(file, cache=False))))
