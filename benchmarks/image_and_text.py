"""Measures SigLIP: its float vectors against transformers', and its INT8 bundle against Intel's, in one run.

python benchmarks/image_and_text.py FLOWERS WORK [--samples N] [--unseen N] [--confidence C] [--verb optimize]

FLOWERS has val/, on which the bundles are made, and train/, on which they are then scored. Models that are in WORK
already are used again, so a second run only scores and times them.
"""

from __future__ import annotations

import argparse
import json
import shutil
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import ovdeploy
from board import peers
from ovdeploy import Bundle, Predictor
from ovdeploy.data.dataset import shuffled
from ovdeploy.data.formats.image_texts import CLASS_PROMPT

MODEL = "google/siglip-base-patch16-224"
_COMPARED_IMAGES = 4


def some_of(folder: Path, count: int | None) -> list[Path]:
    """Return a fixed random choice of the images in class folders, or all of them."""
    files = sorted(folder.glob("*/*.jpg"))
    return [files[index] for index in shuffled(len(files))[:count]]


def copied(files: Sequence[Path], folder: Path) -> Path:
    """Copy images into `folder`, each in its class's subfolder, in the place of any that are there."""
    shutil.rmtree(folder, ignore_errors=True)
    for file in files:
        (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / file.parent.name)
    return folder


def largest_errors(bundle: Path, files: Sequence[Path], texts: list[str]) -> dict[str, float]:
    """Return the largest difference from transformers in an image's vector and in a text's."""
    import torch
    import transformers

    images = [Image.open(file).convert("RGB") for file in files]
    # The hub's tokenizer.json needs no sentencepiece, and ovdeploy does not read it.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(MODEL)
    pixels = transformers.AutoImageProcessor.from_pretrained(MODEL, backend="pil")(images, return_tensors="pt")
    with torch.no_grad():
        tokens = tokenizer(texts, padding="max_length", return_tensors="pt")
        wanted = transformers.AutoModel.from_pretrained(MODEL)(**tokens, **pixels)
    with Predictor(bundle, cache=False) as predictor:
        return {
            "image": float(np.abs(predictor.embed(files) - wanted.image_embeds.numpy()).max()),
            "text": float(np.abs(predictor.embed(texts, modality="text") - wanted.text_embeds.numpy()).max()),
        }


def image_vectors(bundle: Path, predictor: Predictor, files: Sequence[Path]) -> np.ndarray:
    """Return the images' vectors, which are kept beside the bundle for a later run on as many images."""
    kept = bundle.with_suffix(f".{len(files)}.npy")
    if not kept.exists() or kept.stat().st_mtime < (bundle / "manifest.json").stat().st_mtime:
        np.save(kept, predictor.embed(files))
    return np.asarray(np.load(kept))


def milliseconds(predictors: Mapping[str, Predictor], files: Sequence[Path]) -> dict[str, float]:
    """Return each model's median time from an image's file to its vector. They take turns on each image."""
    times: dict[str, list[float]] = {side: [] for side in predictors}
    for number, file in enumerate([files[0], *files]):
        for side in list(predictors)[:: -1 if number % 2 else 1]:
            started = time.perf_counter()
            predictors[side].predict(file)
            times[side].append(time.perf_counter() - started)
    return {side: 1000 * statistics.median(own[1:]) for side, own in times.items()}


def make_bundles(arguments: argparse.Namespace) -> dict[str, Path]:
    """Make the float bundle, ours and Intel's INT8, except those that exist, and return their paths."""
    work = arguments.work
    bundles = {"float": work / "float.ov", "intel": work / "intel.ov", "ours": work / f"{arguments.verb}.ov"}
    data = copied(some_of(arguments.flowers / "val", arguments.samples), work / "data")
    if not bundles["float"].exists():
        ovdeploy.export(f"hf:{MODEL}", output=bundles["float"])
    if not bundles["ours"].exists():
        verb = getattr(ovdeploy, arguments.verb)
        verb(bundles["float"], data, output=bundles["ours"], confidence=arguments.confidence)
    if not bundles["intel"].exists():
        peers.make_intel_int8(bundles["float"], data, bundles["intel"])
    return bundles


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the figures of one run."""
    bundles = make_bundles(arguments)
    files = some_of(arguments.flowers / "train", arguments.unseen)
    names = sorted({file.parent.name for file in files})
    prompts = [CLASS_PROMPT.format(name) for name in names]
    truth = np.array([names.index(file.parent.name) for file in files])
    errors = largest_errors(bundles["float"], files[:_COMPARED_IMAGES], prompts)
    predictors = {side: peers.with_default_settings(bundles[side]) for side in ("float", "intel")}
    predictors["ours"] = Predictor(bundles["ours"], cache=False)
    # The float model is timed as OpenVINO runs it by default, but drops count from its answers in FP32.
    scored = predictors | {"float": Predictor(bundles["float"], cache=False)}
    vectors = {side: image_vectors(bundles[side], predictor, files) for side, predictor in scored.items()}
    # All three have the same text tower, in float.
    texts = predictors["ours"].embed(prompts, modality="text")
    step = Bundle(bundles["ours"]).manifest.steps[-1]
    return {
        "largest_error_against_transformers": errors,
        "verdict": {name: step[name] for name in ("method", "met", "drop", "drop_bound", "samples", "seconds")},
        "unseen_images": len(files),
        "top1": {side: float(np.mean((own @ texts.T).argmax(1) == truth)) for side, own in vectors.items()},
        "cosine_to_float": {side: float((own * vectors["float"]).sum(1).mean()) for side, own in vectors.items()},
        "float_parts": {side: predictor.settings["inference_precision"] for side, predictor in predictors.items()},
        "milliseconds": milliseconds(predictors, files[: arguments.timed]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("flowers", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--samples", type=int, help="the images of val/ to make the bundles on; by default all")
    parser.add_argument("--unseen", type=int, help="the images of train/ to score them on; by default all")
    parser.add_argument("--timed", type=int, default=40, help="the images to time them on")
    parser.add_argument("--confidence", type=float, default=0.95)
    parser.add_argument("--verb", choices=("quantize", "optimize"), default="quantize")
    figures = measure(parser.parse_args())
    print(json.dumps(figures, indent=1))
    top1, taken = figures["top1"], figures["milliseconds"]
    targets = {
        "float vectors within 1e-3": max(figures["largest_error_against_transformers"].values()) <= 1e-3,
        f"drop of {100 * (top1['float'] - top1['ours']):.2f} points, within 1": top1["float"] - top1["ours"] <= 0.01,
        f"{taken['intel'] / taken['ours']:.2f}× Intel's INT8, at least 1×": taken["ours"] <= taken["intel"],
    }
    for target, is_met in targets.items():
        print("met:" if is_met else "MISSED:", target)


if __name__ == "__main__":
    main()
