"""YOLOX-nano with its SiLUs spelled out, under a budget, against plain INT8 of the graph in which they are fused.

python benchmarks/unfused_detector.py DATA_FOLDER
"""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

import ovdeploy
from against_nncf import PEER, latencies, unfused_yolox
from cases import unpacked
from running import COMMAND, timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data.resolve()
    coco = unpacked(data, "coco-128") / "coco-128"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        timed([COMMAND, "export", *unfused_yolox(data), "-o", "unfused.ov"])
        seconds, printed = timed([COMMAND, "quantize", "unfused.ov", "--data", coco, "--drop", "0.015", "--json"])
        result = json.loads(printed or "")
        if result["met"] is False:
            raise SystemExit(f"The budget was missed, with a drop of {result['drop'] * 100:.2f} points.")
        timed([COMMAND, "export", data / "yolox_nano.onnx", "--decoder=yolox", "-o", "fused.ov"])
        timed([sys.executable, PEER, "fused.ov", coco, "plain.xml"])
        paths = {"float": "unfused.ov", "ours": "unfused.int8.ov", "plain": "plain.xml"}
        ms = latencies({side: ovdeploy.Bundle(path) for side, path in paths.items()}, coco)
    print(
        f"{result['method']} in {seconds:.0f} s: {len(result['trials'])} trial(s), {len(result['float_layers'])} "
        f"layer(s) in float (target: at most 8), a drop of {result['drop'] * 100:.2f} on {result['samples']} images"
    )
    shares = {side: ms[side] / ms["ours"] for side in ms}
    print(f"{shares['plain']:.0%} of the speed of NNCF's plain INT8 (target: 90%), {shares['float']:.2f}× float")


if __name__ == "__main__":
    main()
