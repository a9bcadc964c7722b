"""Standalone packages against their bundles, run by plain OpenVINO. Exits 1 if one loses over 0.3 points.

python benchmarks/standalone.py DATA_FOLDER [--images 1000]

Both sides are scored here from their answers: top-1 by counting, and mAP by pycocotools.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import openvino as ov
from PIL import Image, ImageOps
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import ovdeploy
from cases import unpacked
from runtime_models import Models

# An image's class indices, scores and boxes.
Answer = Callable[[np.ndarray], tuple]


def pixels(path: Path) -> np.ndarray:
    return np.array(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))


def top1(answer: Answer, images: Iterable[tuple[int, Path]]) -> float:
    return float(np.mean([answer(pixels(path))[0][0] == label for label, path in images]))


def coco_map(answer: Answer, folder: Path) -> float:
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(folder / "instances.json")
        categories, found = sorted(truth.cats), []
        for number, image in truth.imgs.items():
            photo = pixels(folder / "images" / Path(image["file_name"]).name)
            for label, score, (left, top, right, bottom) in zip(*answer(photo), strict=True):
                box = [float(side) for side in (left, top, right - left, bottom - top)]
                found.append({"image_id": number, "category_id": categories[label], "score": float(score), "bbox": box})
        evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0])


def of_bundle(bundle: Path) -> Answer:
    predictor = ovdeploy.Predictor(bundle, threads=1, cache=False)

    def answer(image: np.ndarray) -> tuple:
        prediction = predictor.predict(image, threshold=0.001)
        return prediction.indices, prediction.scores, prediction.boxes

    return answer


def of_package(folder: Path, properties: dict[str, str]) -> Answer:
    model = ov.Core().compile_model(folder / "model.xml", "CPU", {"INFERENCE_NUM_THREADS": 1, **properties})

    def answer(image: np.ndarray) -> tuple:
        outputs = {port.any_name: array for port, array in model(image[None]).items()}
        return outputs["labels"].ravel(), outputs["scores"].ravel(), outputs.get("boxes")

    return answer


def measured(score: Callable[[Answer], float], answer: Answer) -> tuple[float, float]:
    """The score in points, and the median CPU time of an answer in milliseconds."""
    times = []

    def clocked(image: np.ndarray) -> tuple:
        started = time.process_time()
        given = answer(image)
        times.append(time.process_time() - started)
        return given

    return 100 * score(clocked), 1000 * float(np.median(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=1000, help="how many of imagenet-1000's images to use")
    arguments = parser.parse_args()
    models, coco = Models(arguments.data), unpacked(arguments.data, "coco-128") / "coco-128"
    images, missed = list(enumerate(models.images))[: arguments.images], False
    print("| Model | Bundle | Package | With no precision set | CPU ms, bundle | CPU ms, package |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as work:
        yolox = ovdeploy.export(arguments.data / "yolox_nano.onnx", decoder="yolox", output=Path(work, "yolox.ov"))
        int8 = ovdeploy.quantize(yolox, coco / "images", drop=0.5, max_trials=1, output=Path(work, "yolox.int8.ov"))
        cases = {
            "ResNet-18, top-1": (models.fp32("ResNet-18"), lambda answer: top1(answer, images)),
            "ResNet-18 INT8": (models.int8("ResNet-18"), lambda answer: top1(answer, images)),
            "YOLOX-nano, mAP": (yolox.path, lambda answer: coco_map(answer, coco)),
            "YOLOX-nano INT8": (int8.bundle, lambda answer: coco_map(answer, coco)),
        }
        for name, (bundle, score) in cases.items():
            folder = ovdeploy.package(bundle, output=Path(work, "package")).path
            sides = of_bundle(bundle), of_package(folder, {"INFERENCE_PRECISION_HINT": "f32"}), of_package(folder, {})
            (old, old_ms), (new, new_ms), (free, _) = (measured(score, side) for side in sides)
            print(f"| {name} | {old:.2f} | {new:.2f} | {free:.2f} | {old_ms:.1f} | {new_ms:.1f} |", flush=True)
            missed |= round(abs(old - new), 6) > 0.3
    sys.exit(missed)


if __name__ == "__main__":
    main()
