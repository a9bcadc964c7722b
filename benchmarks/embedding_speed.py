"""`embed` on 1,500 sentences, against one text at a time and against sentence-transformers' two back ends.

python benchmarks/embedding_speed.py DATA_FOLDER PEER_PYTHON

PEER_PYTHON is that of an environment of its own with "sentence-transformers[openvino]", which needs an older
transformers. Each side runs at its defaults, and the sides take turns.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

MODEL, ROUNDS = "sentence-transformers/all-MiniLM-L6-v2", 5


def peer() -> None:
    """Runs in the other environment: reads the texts, and then embeds them with each side that it is sent."""
    from sentence_transformers import SentenceTransformer

    texts, models = json.loads(input()), {}
    for line in sys.stdin:
        if line not in models:
            models[line] = SentenceTransformer(MODEL, device="cpu", **json.loads(line))
        models[line].encode(texts)
        print("done", flush=True)


def main() -> None:
    import ovdeploy
    from text_tasks import exported, sts_rows

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("python")
    arguments = parser.parse_args()
    texts, source = [row[0] for row in sts_rows(arguments.data)], exported(MODEL)
    int8 = source.with_suffix(".int8.ov")
    if not int8.exists():
        ovdeploy.quantize(source, arguments.data / "stsb-dev.csv", output=int8)
    other = subprocess.Popen(
        [arguments.python, __file__, "--peer"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    print(json.dumps(texts), file=other.stdin, flush=True)

    def theirs(**settings: object) -> Callable[[], object]:
        def run() -> None:
            print(json.dumps(settings), file=other.stdin, flush=True)
            if "done\n" not in other.stdout:
                raise SystemExit("sentence-transformers failed; see above.")

        return run

    fast, exact = ovdeploy.Predictor(int8), ovdeploy.Predictor(source)
    sides = {
        "ovdeploy INT8, embed": lambda: fast.embed(texts),
        "ovdeploy INT8, one at a time": lambda: list(map(fast.predict, texts)),
        "ovdeploy FP32, embed": lambda: exact.embed(texts),
        "ovdeploy FP32, one at a time": lambda: list(map(exact.predict, texts)),
        "sentence-transformers, torch": theirs(),
        "sentence-transformers, OpenVINO": theirs(backend="openvino"),
        "sentence-transformers, OpenVINO in FP32": theirs(
            backend="openvino", model_kwargs={"ov_config": {"INFERENCE_PRECISION_HINT": "f32"}}
        ),
    }
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    with other:
        # The first round warms up.
        for _ in range(ROUNDS + 1):
            for name, run in sides.items():
                started = time.perf_counter()
                run()
                seconds[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(taken[1:]) for name, taken in seconds.items()}
    for name, median in medians.items():
        ratio = median / next(iter(medians.values()))
        print(f"{name:42}{len(texts) / median:8,.0f} texts a second{ratio:7.2f}× the first's time")


if __name__ == "__main__":
    peer() if sys.argv[1:] == ["--peer"] else main()
