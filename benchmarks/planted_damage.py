"""Whether a damaged model can pass in silence, and how often a sound one is refused or warned about.

python benchmarks/planted_damage.py --seeds 5
"""

from __future__ import annotations

import argparse
import contextlib
import logging
import os
import tempfile
from collections import Counter
from typing import Any

# An older CPU's arithmetic, so that full-range weights saturate on any machine. OpenVINO reads these as it loads.
os.environ.update(ONEDNN_MAX_CPU_ISA="AVX2", OV_CPU_MAX_ISA="AVX2")

import numpy as np
import torch

import ovdeploy
from ovdeploy import journal
from ovdeploy.compression import conclusion
from planted_cases import KINDS, TASKS, WITH_CLASSES, Case, label_order, near_copies, other_cpu

# Timing would take most of each run, and decides nothing here.
conclusion._TIMING_SECONDS = 0.005

OUTCOMES = ("refused", "repaired", "warned", "silent")
# These models are too small to gain speed, and the warnings that say so are not about accuracy.
_ABOUT_SPEED = ("The result is not faster", "Timings vary")
# Where the fault is in the data or the CPU, no model can be called repaired.
_BEYOND_REPAIR = (near_copies, label_order, other_cpu)


def as_data(case: Case) -> Any:
    x, y = case.draw(case.count)
    if not case.has_labels:
        return x
    if case.model.task == "image-to-image":
        return x, y[:, 1:]
    if case.model.task != "detection":
        return x, y.reshape(len(y), -1).squeeze() if y.shape[-1] == 1 else y
    boxes = case.model(torch.tensor(x[:1]))["boxes"][0].numpy()
    return [(image, {"boxes": boxes, "labels": classes.ravel()}) for image, classes in zip(x, y, strict=True)]


def is_damaged(case: Case, predictor: Any) -> bool:
    """On new samples, against torch: a class keeps under 75% of its answers, or a column under 90% of its variance."""
    x, task = case.draw(4000)[0], case.model.task
    with torch.no_grad():
        before, after = case.model(torch.tensor(x)), predictor(x)
    if not all(np.isfinite(part).all() for part in (after.values() if task == "detection" else [after])):
        return True
    if task not in WITH_CLASSES:
        old, new = (np.moveaxis(np.asarray(side), 1, 0).reshape(after.shape[1], -1) for side in (before, after))
        return bool((np.square(old - new).mean(1) > 0.1 * old.var(1)).any())
    if task == "detection":
        old, new = (np.eye(4, dtype=bool)[np.asarray(side["labels"]).ravel()] for side in (before, after))
    else:
        old, new = (np.moveaxis(np.asarray(side), 1, -1).reshape(-1, after.shape[1]) for side in (before, after))
        is_sigmoid = task == "multi-label" or old.shape[1] == 1
        old, new = (side > 0 if is_sigmoid else side == side.max(1, keepdims=True) for side in (old, new))
    return bool(((old & new).sum(0) < 0.75 * old.sum(0)).any())


def run(case: Case) -> tuple[str, bool]:
    """Whether it was refused, warned about or silent; and whether the published model is damaged."""
    task = {"task": case.model.task} if case.names_task else {}
    task |= {"output_range": (-3, 3)} if case.model.task == "image-to-image" else {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        source = ovdeploy.export(case.model, torch.tensor(case.draw(400)[0][:2]), output="float.ov", **task)
        with journal.recording() as messages:
            try:
                ovdeploy.quantize(source, as_data(case), output="int8.ov", **case.options)
            except (ovdeploy.BudgetError, ovdeploy.InputError) as error:
                logging.info("refused: %s", error)
                return "refused", False
            with ovdeploy.Predictor("int8.ov", cache=False) as predictor:
                damaged = is_damaged(case, predictor)
    warnings = [warning for warning in messages.warnings if not warning.startswith(_ABOUT_SPEED)]
    logging.info("damaged: %s; warnings: %s", damaged, warnings)
    return "warned" if warnings else "silent", damaged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", default="", help="the kinds or tasks whose name has this text")
    parser.add_argument("--verbose", action="store_true", help="print each run's warnings or refusal")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s", level=logging.INFO if arguments.verbose else logging.ERROR)
    logging.getLogger().handlers[0].addFilter(lambda record: record.name == "root")
    print("| Fault | Tasks | Runs | Refused | Repaired | Warned | Silent | Controls refused or warned |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    total = Counter[str]()
    for number, (kind, (make, tasks)) in enumerate(KINDS.items()):
        counts = Counter[str]()
        for task in (task for task in tasks if arguments.only in f"{kind} {task}"):
            for seed in range(arguments.seeds):
                logging.info("%s, %s, seed %d", kind, task, seed)
                outcome, damaged = run(make(task, np.random.default_rng([number, seed]), True))
                is_repaired = outcome != "refused" and not damaged and make not in _BEYOND_REPAIR
                control, is_harmed = run(make(task, np.random.default_rng([number, seed]), False))
                counts.update(["runs", "repaired" if is_repaired else outcome])
                counts["alarms"] += control != "silent"
                counts["silent"] += control == "silent" and is_harmed
        if counts:
            cells = [kind, ", ".join(tasks) if tasks != TASKS else "all seven"]
            print("|", " | ".join([*cells, *(str(counts[key]) for key in ("runs", *OUTCOMES, "alarms"))]), "|")
            total += counts
    print(f"\n{total['silent']} silent passes; {total['alarms'] / total['runs']:.1%} of the controls refused or warned")
    raise SystemExit(bool(total["silent"] or total["alarms"] > 0.05 * total["runs"]))


if __name__ == "__main__":
    main()
