"""What `optimize` gains over plain INT8 with no training, and what `quantize --finetune` gains over calibration.

python benchmarks/beyond_int8.py DATA_FOLDER [--rows resnet50 vit finetune] [--stages search score time]

Each search gets 70% of imagenet-1000. `score` uses the rest, which no command has seen. `finetune` trains on that
rest and on coco-128, without labels, so it is judged on its held-out images alone. Only `time`, and the search of
resnet50, which has a time limit, need a quiet machine. Results stay in .cache/beyond-int8.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np

import ovdeploy
from cases import ROOT, unpacked
from ovdeploy.data.dataset import shuffled
from ovdeploy.evaluation.speed import speedup_of
from ovdeploy.runtime.examples import example_inputs
from ovdeploy.runtime.timing import one_at_a_time, settled, time_in_turns
from running import COMMAND, timed

# The model, and the command that is to beat plain INT8 in speed, or to match it in speed and beat it in accuracy.
ROWS = {
    "resnet50": ("timm:resnet50.a1_in1k", "optimize --data given --drop 0.02 --allow-resize --timeout 600"),
    "vit": ("hf:google/vit-base-patch16-224", "optimize --data given --drop 0.02"),
    "finetune": (
        "timm:mobilenetv3_small_100.lamb_in1k",
        # With one trial, calibration cannot meet the budget by leaving layers in float.
        "quantize --data given --train-data photos --drop 0.01 --max-trials 1 --finetune --epoch-size 1600",
    ),
}
# Parts of the shuffled images.
PARTS = {"given": slice(700), "third": slice(700, None), "val": slice(350, 700)}


def divide(images: Path) -> None:
    files = sorted(images.glob("*/*"))
    for part, rows in PARTS.items():
        for folder in images.iterdir() if not Path(part).exists() else ():
            (part / folder.relative_to(images)).mkdir(parents=True)
        for index in shuffled(len(files))[rows]:
            shutil.copyfile(files[index], part / files[index].relative_to(images))


def gather_photos(data: Path) -> None:
    Path("photos").mkdir(exist_ok=True)
    for file in (*Path("third").glob("*/*"), *(unpacked(data, "coco-128") / "coco-128" / "images").iterdir()):
        shutil.copy(file, "photos")


def search(row: str) -> None:
    model, command = ROWS[row]
    if not Path(f"{row}.ov").exists():
        timed([COMMAND, "export", model, "-o", f"{row}.ov"])
    verb, *flags = command.split()
    seconds, printed = timed([COMMAND, verb, f"{row}.ov", *flags, "-o", f"{row}.best.ov", "--json"])
    Path(f"{row}.json").write_text(printed or "")
    result: dict[str, Any] = json.loads(printed or "")
    for trial in (*result.get("candidates", ()), *result["trials"], *result.get("history", ())):
        print(f"    {trial.get('title') or 'epoch ' + str(trial['epoch'])}: drop {trial['drop']}")
    low, high = (bound * 100 for bound in result["drop_interval"])
    print(
        f"  {'met' if result['met'] else 'MISSED'} in {seconds:.0f} s by {result['method']}: drop "
        f"{result['drop'] * 100:.2f} points ({low:.2f} to {high:.2f}) on {result['samples']} held-out images"
    )


def plain_int8(row: str) -> Path:
    """The search's own, if it was kept; else made with a budget that any model meets."""
    candidates = json.loads(Path(f"{row}.json").read_text()).get("candidates", ())
    kept = (
        Path(f"{row}.best.study/candidates/{c['number']}/model.ov") for c in candidates if c["title"] == "plain INT8"
    )
    path = next((path for path in kept if path.exists()), Path(f"{row}.plain.ov"))
    if not path.exists():
        timed([COMMAND, "quantize", f"{row}.ov", "--data", "val", "--drop", 0.99, "--max-trials", 1, "-o", path])
    return path


def score(row: str) -> None:
    if "--train-data" in ROWS[row][1]:
        return
    sides = {"float": Path(f"{row}.ov"), "plain INT8": plain_int8(row), "result": Path(f"{row}.best.ov")}
    files, classes = sorted(Path("third").glob("*/*")), sorted(Path("third").iterdir())
    answers = {"truth": np.array([classes.index(file.parent) for file in files])}
    for name, path in ((name, path) for name, path in sides.items() if path.exists()):
        predictions = ovdeploy.Predictor(path, mode="throughput").predict_many(files)
        answers[name] = np.array([prediction.indices[0] for prediction in predictions])
        right, same = ((answers[name] == answers[other]).mean() for other in ("truth", "float"))
        print(f"  {name} on the third set: {right:.2%}, and float's class on {same:.1%}", flush=True)


def time(row: str) -> None:
    """Each takes its own size, so `ovdeploy benchmark`, which gives every model one input, does not fit."""
    if not Path(f"{row}.best.ov").exists():
        return
    bundles = [ovdeploy.Bundle(path) for path in (plain_int8(row), f"{row}.best.ov")]
    # Any setting of our own keeps the winner from using the tuning that the search saved.
    calls = [(ovdeploy.Predictor(bundle, streams=1), example_inputs(bundle.signature)) for bundle in bundles]
    turns = [settled(one_at_a_time(lambda run=predictor.run, feed=feed: run(feed))) for predictor, feed in calls]
    plain, result = time_in_turns(turns, 6, rounds=12)
    speedup, (low, high) = speedup_of(result, plain)
    print(
        f"  {result.latency_ms.p50:.2f} ms against plain INT8's {plain.latency_ms.p50:.2f}: "
        f"{speedup:.2f}× ({low:.2f} to {high:.2f})"
    )


def main() -> None:
    stages = {"search": search, "score": score, "time": time}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--stages", nargs="+", choices=stages, default=list(stages))
    arguments = parser.parse_args()
    data = arguments.data.resolve()
    images, folder = unpacked(data, "imagenet-1000"), ROOT / ".cache" / "beyond-int8"
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    divide(images / "imagenet-1000")
    gather_photos(data)
    for row in arguments.rows:
        print(row, flush=True)
        for stage in arguments.stages:
            stages[stage](row)


if __name__ == "__main__":
    main()
