"""A training step's cost, and the commands that train on real models, through the installed command.

python benchmarks/training_jobs.py DATA_FOLDER [--rows step finetune prune optimize recipe]

`prune`, `optimize` and `recipe` take up to half an hour each on two cores. Results stay in .cache/training-jobs.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch

import ovdeploy
from board.store import write_files
from cases import RESNET20, ROOT, resnet20_weights, unpacked
from ovdeploy import training
from ovdeploy.data.dataset import shuffled
from ovdeploy.runtime.timing import one_at_a_time, time_in_turns
from running import COMMAND, timed


def run(*arguments: Any) -> dict[str, Any]:
    seconds, printed = timed([COMMAND, *arguments, "--json"])
    result: dict[str, Any] = json.loads(printed or "")
    low, high = (bound * 100 for bound in result["drop_interval"])
    outcome = "MISSED" if result["met"] is False else "done"
    print(
        f"  {arguments[0]}: {outcome} in {seconds:.0f} s by {result['method']}; "
        f"drop {result['drop'] * 100:.2f} points ({low:.2f} to {high:.2f}) on {result['samples']}; "
        f"{len(result['float_layers'])} layers in float; {result['speedup']:.2f}×",
        flush=True,
    )
    return result


def side_by_side(first: str, second: str) -> None:
    reference, *_, row = ovdeploy.benchmark(first, second, seconds=8).results
    low, high = row.speedup_interval
    print(f"  {second} is {row.speedup:.2f}× {reference.model} ({low:.2f} to {high:.2f})")


class Jobs:
    def __init__(self, data: Path, timeout: float) -> None:
        self.timeout = timeout
        self.data, self.weights = data, resnet20_weights(data)
        self.test, self.train = (unpacked(data, f"cifar10-{name}") / "cifar10" / name for name in ("test", "train"))
        self.judged, self.taught = ("--data", self.test), ("--data", self.test, "--train-data", self.train)

    def exported(self, name: str, weights: dict[str, torch.Tensor]) -> list[str]:
        torch.save(weights, f"{name}.pth")
        timed([COMMAND, "export", f"{name}.pth", *RESNET20])
        return [f"{name}.ov", RESNET20[0]]

    def step(self) -> None:
        sys.path.append(str(ROOT / "samples"))
        import torchvision

        from resnet20 import resnet20

        for name, model, shape in (
            ("ResNet-20", resnet20(), (32, 3, 32, 32)),
            ("ResNet-18", torchvision.models.resnet18(), (8, 3, 224, 224)),
        ):
            x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
            both = (model.eval(), training.wrap(model, [x[:2]]))
            turns = [one_at_a_time(lambda side=side, x=x: side(x).sum().backward()) for side in both]
            plain, quantized = (timing.latency_ms.p50 for timing in time_in_turns(turns, 4, rounds=5))
            print(f"  {name}, batch {shape[0]}: float {plain:.0f} ms, QAT {quantized:.0f} ms, {quantized / plain:.2f}×")

    def finetune(self) -> None:
        """MobileNetV3-Small is judged on 700 ImageNet images, and trains without labels on the rest and on COCO's."""
        images = sorted((unpacked(self.data, "imagenet-1000") / "imagenet-1000").glob("*/*"))
        images = [images[index] for index in shuffled(len(images))]
        photos = [*images[700:], *(unpacked(self.data, "coco-128") / "coco-128" / "images").iterdir()]
        given = {f"{file.parent.name}/{file.name}": file for file in images[:700]}
        write_files(Path("given"), given)
        write_files(Path("photos"), {file.name: file for file in photos})
        # With one trial, calibration cannot meet the budget by leaving layers in float.
        job = ("quantize", "timm:mobilenetv3_small_100.lamb_in1k", "--data", "given", "--max-trials", 1)
        run(*job, "--drop", 0.99, "-o", "calibrated.ov")
        run(*job, "--drop", 0.01, "--train-data", "photos", "--finetune", "--epoch-size", 1600, "-o", "trained.ov")
        side_by_side("calibrated.ov", "trained.ov")

    def prune(self) -> None:
        result = run(
            "prune", *self.exported("plain", self.weights), *self.taught, "--macs", 0.3, "--drop", 1, "--min-epochs", 10
        )
        before, after = (ovdeploy.evaluate(name, self.test).value for name in ("plain.ov", result["bundle"]))
        print(f"  {result['macs_removed']:.1%} of the multiply-adds gone; all test images: {before:.2%} to {after:.2%}")
        print(f"  {result['size_bytes']:,} bytes, from {result['float_size_bytes']:,}")
        side_by_side("plain.ov", result["bundle"])

    def optimize(self) -> None:
        model = self.exported("plain", self.weights)
        result = run("optimize", *model, *self.taught, "--timeout", self.timeout)
        for row in result["candidates"]:
            print(f"    {row['title']}: {row['state']}, drop {row['drop']}, {row['speedup']}×, {row['seconds']} s")
        side_by_side(run("quantize", model[0], *self.judged)["bundle"], result["bundle"])

    def recipe(self) -> None:
        run("optimize", "--config", "plain.optimized.toml", "-o", "again.ov")


def main() -> None:
    rows = ["step", "finetune", "prune", "optimize", "recipe"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--timeout", type=float, default=1800, help="of the optimize row")
    arguments = parser.parse_args()
    jobs, folder = Jobs(arguments.data.resolve(), arguments.timeout), ROOT / ".cache" / "training-jobs"
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    for row in arguments.rows:
        print(row, flush=True)
        getattr(jobs, row)()


if __name__ == "__main__":
    main()
