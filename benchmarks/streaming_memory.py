"""Peak memory of the installed command on some images, and on ten times as many. Needs Linux or macOS.

python benchmarks/streaming_memory.py
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from running import COMMAND

NETWORK = """
import torch
from torch import nn
def build():
    return nn.Sequential(nn.Conv2d(3, 8, 7, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
if __name__ == "__main__":
    torch.save(build().state_dict(), "model.pth")
"""


def peak(folder: Path, *arguments: Any) -> float:
    process = subprocess.Popen([COMMAND, *arguments], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"ovdeploy {arguments[0]} failed")
    return usage.ru_maxrss


def main() -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "net.py").write_text(NETWORK)
        subprocess.run([sys.executable, "net.py"], cwd=folder, check=True)
        peak(folder, "export", "model.pth", "--arch", "net.py:build", "--input-shape", "1,3,224,224")
        for count in (300, 3000):
            for number in range(count):
                path = folder / str(count) / str(number % 2) / f"{number}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(path)
        for verb in (["evaluate"], ["quantize", "--metric", "agreement", "--drop", "0.5"]):
            few, many = (peak(folder, *verb, "--data", count) for count in ("300", "3000"))
            print(f"{verb[0]}: ten times the samples takes {many / few:.2f}× the memory (target: at most 1.3×)")


if __name__ == "__main__":
    main()
