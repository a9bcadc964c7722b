"""The text recogniser's row below the scoreboard: ovdeploy against Intel's INT8 and the float model, in one run.

pip install --target peer rapidocr
PYTHONPATH=peer python benchmarks/text_recognition.py WORK_FOLDER [--verb optimize]

The model is the one in the `rapidocr` package. The lines are rendered: one set for ovdeploy and NNCF, and a second that
neither sees, on which all three models are scored and timed. The float bundle must give rapidocr's own texts on those.
"""

from __future__ import annotations

import argparse
import csv
import math
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jiwer
import numpy as np
import rapidocr

import ovdeploy
from board import peers
from rendered_lines import write_lines

MODEL = next(Path(rapidocr.__file__).with_name("models").glob("*_rec_*.onnx"))
# Each side reads so many lines in a turn.
_TURN = 5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--verb", choices=("quantize", "optimize"), default="quantize")
    parser.add_argument("--given", type=int, default=600, help="The lines that ovdeploy and NNCF get.")
    parser.add_argument("--unseen", type=int, default=500, help="The lines that the models are scored and timed on.")
    parser.add_argument("--one-thread", action="store_true", help="Compare CPU time on one thread, on a busy machine.")
    options = parser.parse_args()
    folder = options.folder

    given = _table(folder / f"given-{options.given}", options.given, seed=0)
    unseen = _table(folder / f"unseen-{options.unseen}", options.unseen, seed=1)
    exported = ovdeploy.export(MODEL, output=folder / "float.ov").path
    intel = folder / f"intel-{options.given}.ov"
    if not intel.exists():
        peers.make_intel_int8(exported, given, intel)
    started = time.perf_counter()
    result = getattr(ovdeploy, options.verb)(exported, given, output=folder / f"{options.verb}.ov")
    seconds = time.perf_counter() - started

    with unseen.open(encoding="utf-8", newline="") as file:
        names, truths = zip(*list(csv.reader(file))[1:], strict=True)
    paths = [unseen.with_name(name) for name in names]
    threads = 1 if options.one_thread else None
    predictors = {
        "ours": ovdeploy.Predictor(result.bundle, threads=threads, cache=False),
        "intel": peers.with_default_settings(intel, threads=threads),
        "float": peers.with_default_settings(exported, threads=threads),
    }
    texts, ms = _read_in_turns(predictors, paths, time.process_time if options.one_thread else time.perf_counter)

    print("| | Result | Verdict | Drop, points | Against Intel's INT8 | Against float | Seconds |")
    verdict = "met" if result.met else "not confirmed"
    drop = _drop(truths, texts["float"], texts["ours"])
    print(
        f"| PP-OCR recogniser, rendered lines | {result.method} | {verdict} | {drop}"
        f" | {ms['intel'] / ms['ours']:.2f}× | {ms['float'] / ms['ours']:.2f}× | {seconds:.0f} |\n"
    )
    for side, own in texts.items():
        print(f"{side}: CER {jiwer.cer(list(truths), own):.2%}, {ms[side]:.1f} ms a line")
    print(f"Intel's INT8 drops {_drop(truths, texts['float'], texts['intel'])} points.")
    exact = texts["float"]
    if predictors["float"].settings["inference_precision"] != "f32":
        exact = [one.text or "" for one in ovdeploy.Predictor(exported).predict_many(paths)]
    same = sum(ours == theirs for ours, theirs in zip(exact, _rapidocrs_texts(paths, threads), strict=True))
    print(f"The float bundle gives rapidocr's text on {same} of {len(paths)} lines.")
    return int(same < len(paths))


def _table(folder: Path, count: int, seed: int) -> Path:
    return folder / "lines.csv" if (folder / "lines.csv").exists() else write_lines(folder, count, seed)


def _read_in_turns(
    predictors: Mapping[str, ovdeploy.Predictor], paths: Sequence[Path], clock: Callable[[], float]
) -> tuple[dict[str, list[str]], dict[str, float]]:
    """Return each side's texts, and its mean milliseconds from a file to its text.

    Nearly every line has a new width, as in an application, so the time of preparing its kernels counts.
    """
    sides = list(predictors)
    texts: dict[str, list[str]] = {side: [] for side in sides}
    seconds = dict.fromkeys(sides, 0.0)
    for predictor in predictors.values():
        predictor.predict(np.zeros((48, 48, 3), np.uint8))
    for start in range(0, len(paths), _TURN):
        sides.append(sides.pop(0))
        for side in sides:
            started = clock()
            texts[side] += [predictors[side].predict(path).text or "" for path in paths[start : start + _TURN]]
            seconds[side] += clock() - started
    return texts, {side: 1000 * total / len(paths) for side, total in seconds.items()}


def _drop(truths: Sequence[str], before: Sequence[str], after: Sequence[str]) -> str:
    """Return how many points the CER has risen, with the standard error."""
    length = statistics.fmean(map(len, truths))
    rises = [
        100 * (jiwer.cer(truth, new) - jiwer.cer(truth, old)) * len(truth) / length
        for truth, old, new in zip(truths, before, after, strict=True)
    ]
    return f"{statistics.fmean(rises):.2f} ± {statistics.stdev(rises) / math.sqrt(len(rises)):.2f}"


def _rapidocrs_texts(paths: Sequence[Path], threads: int | None) -> list[str]:
    """Return what rapidocr's recogniser reads in each line alone, without the resizing that it gives a whole page."""
    settings = {
        "Rec.model_path": str(MODEL),
        "Global.use_preprocess_img": False,
        "Global.log_level": "error",
        "EngineConfig.onnxruntime.intra_op_num_threads": threads or -1,
    }
    engine = rapidocr.RapidOCR(params=settings)
    return [(engine(path, use_det=False, use_cls=False).txts or [""])[0] for path in paths]


if __name__ == "__main__":
    sys.exit(main())
