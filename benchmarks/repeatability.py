"""Checks that MobileNetV3-Small's search gives the same files alone, and beside one and two busy processes.

python benchmarks/repeatability.py DATA_FOLDER
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from cases import unpacked
from ovdeploy.bundle.hashes import file_hash
from ovdeploy.bundle.manifest import BIN_FILE, XML_FILE
from running import COMMAND, timed

MODEL = "timm:mobilenetv3_small_100.lamb_in1k"
IMAGES = 200


def copy_some_images(source: Path, destination: Path) -> None:
    """Copy evenly spaced images with a table of their labels. A folder's place in the order is its class."""
    folders = sorted(path for path in source.iterdir() if path.is_dir())
    rows = ["path,label"]
    destination.parent.mkdir()
    for label in range(0, len(folders), len(folders) // IMAGES):
        image = min(folders[label].iterdir())
        shutil.copy(image, destination.parent)
        rows.append(f"{image.name},{label}")
    destination.write_text("\n".join(rows), encoding="utf-8")


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def search(source: Path, data: Path, output: Path, options: list[str], hash_seed: int) -> dict[str, object]:
    """Run `quantize`, and return all that must be the same in each run. After a miss there are no files."""
    command = [COMMAND, "quantize", str(source), "--data", str(data), "-o", str(output), "--json", "--no-report"]
    environment = {**os.environ, "PYTHONHASHSEED": str(hash_seed)}
    finished = subprocess.run([*command, *options], capture_output=True, text=True, env=environment)
    if finished.returncode not in (0, 3, 4):
        raise SystemExit(finished.stderr)
    printed = json.loads(finished.stdout)
    result = printed.get("result", printed)
    return {
        "status": finished.returncode,
        **{key: result[key] for key in ("method", "drop", "float_layers")},
        "trials": [trial["title"] for trial in result["trials"]],
        **{name: file_hash(output / name) for name in (XML_FILE, BIN_FILE) if output.exists()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--busy", type=int, nargs="+", default=[0, 1, 2], help="the busy processes beside each run")
    arguments, quantize_options = parser.parse_known_args()
    outcomes = []
    with tempfile.TemporaryDirectory() as folder:
        source, data = Path(folder, "model.ov"), Path(folder, "images", "labels.csv")
        copy_some_images(unpacked(arguments.data, "imagenet-1000") / "imagenet-1000", data)
        timed([COMMAND, "export", MODEL, "-o", source])
        for run, count in enumerate(arguments.busy):
            started = time.perf_counter()
            with busy_processes(count):
                outcomes.append(search(source, data, Path(folder, f"{run}.ov"), quantize_options, hash_seed=run))
            print(f"beside {count} busy process(es), {time.perf_counter() - started:.0f} s: {outcomes[-1]}")
    if any(outcome != outcomes[0] for outcome in outcomes):
        raise SystemExit("The runs differ.")
    print("All runs gave the same model and verdict.")


if __name__ == "__main__":
    main()
