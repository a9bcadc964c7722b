"""YOLOX-nano under a budget, the cost of decoding, and JPEG files to boxes against Ultralytics' own OpenVINO export.

python benchmarks/detection_targets.py DATA_FOLDER    # peer_detectors.py says what to install
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ovdeploy
from cases import unpacked
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.tasks.base import Task
from peer_detectors import ultralytics_checkpoint

_GRID = torch.tensor([(x, y, s) for s in (8, 16, 32) for y in range(416 // s) for x in range(416 // s)]).float()


def decode_yolox(head: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    centres, halves = (head[..., :2] + _GRID[:, :2]) * _GRID[:, 2:], head[..., 2:4].exp() * _GRID[:, 2:] / 2
    return torch.cat([centres - halves, centres + halves], -1), head[..., 4:5] * head[..., 5:]


def in_turns(calls: Mapping[str, Callable[[Any], Any]], items: Sequence[Any], rounds: int = 7) -> dict[str, float]:
    """The median over rounds of each call's mean milliseconds for an item. The first round warms up."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            started = time.perf_counter()
            for item in items:
                call(item)
            times[name].append((time.perf_counter() - started) / len(items) * 1000)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def yolox(model: Path, coco: Path, photos: Sequence[Path]) -> None:
    source = ovdeploy.export(model, decoder="yolox", output="yolox.ov")
    print(f"Float mAP: {ovdeploy.evaluate(source, coco / 'images').value:.2%}")
    result = ovdeploy.quantize(source, coco, drop=0.015, output="yolox.int8.ov")
    print(
        f"--drop 0.015: {result.method}, {len(result.trials)} trial(s), {len(result.float_layers)} layer(s) in float, "
        f"a drop of {result.drop * 100:.2f} points ({result.drop_interval[0] * 100:.2f} to "
        f"{result.drop_interval[1] * 100:.2f}) on {result.samples} images, {result.speedup:.2f}× float"
    )
    own = ovdeploy.export(
        model, decoder=decode_yolox, letterbox=True, channel_order="BGR", std=1 / 255, output="own.ov"
    )
    sides = [[p.boxes for p in ovdeploy.Predictor(b).predict_many(photos, threshold=0.3)] for b in (source, own)]
    gap = max(np.abs(np.subtract(*pair)).max(initial=0) for pair in zip(*sides, strict=True))
    print(f"Own decoder: the same {sum(map(len, sides[0]))} boxes, to {gap:.1g} pixels")
    for bundle in (source, result.bundle):
        predictor, task = ovdeploy.Predictor(bundle), Task.of(bundle.manifest)
        items = [(one, predictor.run(one.inputs)) for one in map(Encoder.of(bundle), photos)]
        calls = {
            "model": lambda item, run=predictor.run: run(item[0].inputs),
            "decoding": lambda item, decode=task.decode: decode(item[1], item[0].context, threshold=0.25),
        }
        ms = in_turns(calls, items)
        share = ms["decoding"] / ms["model"]
        print(f"{bundle}: decoding and NMS {ms['decoding']:.3f} ms, {share:.1%} of the model's {ms['model']:.2f} ms")


def against_ultralytics(photos: Sequence[Path]) -> None:
    import ultralytics

    folder = ultralytics.YOLO(ultralytics_checkpoint("yolov8n", photos, 640)).export(format="openvino", imgsz=640)
    theirs, bundle = ultralytics.YOLO(folder, task="detect"), ovdeploy.export(folder, output="yolov8n.ov")
    ours, automatic = ovdeploy.Predictor(bundle), ovdeploy.Predictor(bundle, inference_precision="auto")
    calls = {
        "Ultralytics": lambda photo: theirs(photo, conf=0.25, iou=0.7),
        "ovdeploy, f32": lambda photo: ours.predict(photo, threshold=0.25, nms_threshold=0.7),
        f"ovdeploy, {automatic.settings['inference_precision']}, OpenVINO's choice": lambda photo: automatic.predict(
            photo, threshold=0.25, nms_threshold=0.7
        ),
    }
    ms = in_turns(calls, photos[:16])
    for name, own in ms.items():
        print(f"YOLOv8n from JPEG to boxes, {name}: {own:.1f} ms, {ms['Ultralytics'] / own:.2f}× Ultralytics' speed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data.resolve()
    coco = unpacked(data, "coco-128") / "coco-128"
    photos = sorted((coco / "images").iterdir())[:32]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yolox(data / "yolox_nano.onnx", coco, photos)
        against_ultralytics(photos)


if __name__ == "__main__":
    main()
