"""The Predictor against its baselines, each pair interleaved in the same run. Exits 1 if a target is missed.

python benchmarks/runtime_targets.py DATA_FOLDER [--rows overhead,files] [--quick]

The first run also makes the models, in .cache/runtime-models; --rows models does only that.
"""

from __future__ import annotations

import argparse
import compileall
import functools
import itertools
import json
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

import ovdeploy
from ovdeploy.runtime.devices import core, device_name, usable_cpus
from ovdeploy.runtime.onnx_session import OnnxSession
from ovdeploy.runtime.timing import one_at_a_time, settled, time_in_turns
from running import timed
from runtime_models import HUB_NAMES, Models

BENCHMARK_APP = shutil.which("benchmark_app", path=Path(sys.executable).parent)
IMAGE = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)


@dataclass(frozen=True)
class Row:
    measure: str
    figures: str
    target: str
    met: bool


def in_turns(sides: list[Callable[[], float]], rounds: int) -> list[list[float]]:
    """Each side's figure in each round, with the order reversed every other round."""
    figures: list[list[float]] = [[] for _ in sides]
    for number in range(rounds):
        for side, own in list(zip(sides, figures, strict=True))[:: -1 if number % 2 else 1]:
            own.append(side())
    return figures


def compared(ours: list[float], theirs: list[float], unit: str) -> tuple[float, str]:
    """The median of the ratios within rounds, and the figures as text."""
    ratios = np.divide(ours, theirs)
    ratio, medians = float(np.median(ratios)), [statistics.median(side) for side in (ours, theirs)]
    return (
        ratio,
        f"{medians[0]:.4g} against {medians[1]:.4g} {unit}: {ratio:.3f}× ({min(ratios):.2f}–{max(ratios):.2f})",
    )


def seconds_of(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def soak(row: str) -> dict[str, float]:
    return json.loads(timed([sys.executable, Path(__file__).with_name("runtime_soak.py"), row])[1] or "")


def overhead(models: Models, rounds: int) -> Iterator[Row]:
    ours, theirs = soak("overhead").values()
    figures = f"{ours:.1f} against {theirs:.1f} µs: {ours / theirs:.2f}×"
    yield Row("a call on a tiny model, against compiled_model(x)", figures, "at most 0.7×", ours / theirs <= 0.7)


def benchmark_app(mode: str, models: Models, rounds: int) -> Iterator[Row]:
    """It gets a fixed shape and the Predictor's precision, which is its best case. Each side runs for 2 s a round."""
    for name in HUB_NAMES:
        predictor = ovdeploy.Predictor(models.int8(name), mode=mode, cache=False)
        command = [BENCHMARK_APP, "-m", models.int8(name) / "model.xml", "-shape", "[1,3,224,224]", "-hint", mode]
        pattern = r"Median: +([\d.]+) ms" if mode == "latency" else r"Throughput: +([\d.]+) FPS"

        def theirs(command=command, pattern=pattern) -> float:
            return float(re.findall(pattern, timed([*command, "-infer_precision", "f32", "-t", "2"])[1] or "")[-1])

        def ours(predictor=predictor, mode=mode) -> float:
            list(predictor.map([IMAGE] * 2 * predictor.settings["streams"]))
            if mode == "latency":
                return statistics.median(one_at_a_time(lambda: predictor(IMAGE))(2)[0]) * 1000
            started = time.perf_counter()
            feeds = itertools.takewhile(lambda _: time.perf_counter() - started < 2, itertools.repeat(IMAGE))
            return sum(1 for _ in predictor.map(feeds)) / (time.perf_counter() - started)

        ratio, figures = compared(*in_turns([ours, theirs], rounds), "ms" if mode == "latency" else "a second")
        target, met = ("at most 1.03×", ratio <= 1.03) if mode == "latency" else ("at least 0.97×", ratio >= 0.97)
        yield Row(f"{name} INT8 {mode}, against benchmark_app", figures, target, met)


def same_call(models: Models, rounds: int) -> Iterator[Row]:
    """benchmark_app reports a request's own clock. Read on the very call that is timed, the machine's drift cancels."""
    for name in HUB_NAMES:
        predictor = ovdeploy.Predictor(models.int8(name), cache=False)
        predictor(IMAGE)
        request = predictor._engine._pool.idle[0]._request
        calls = [(seconds_of(lambda own=predictor: own(IMAGE)) * 1000, request.latency) for _ in range(50 * rounds)]
        ratio, figures = compared(*map(list, zip(*calls, strict=True)), "ms")
        measure = f"{name} INT8 latency, against OpenVINO's clock on the same call"
        yield Row(measure, figures, "at most 1.03×", ratio <= 1.03)


def onnxruntime(models: Models, rounds: int) -> Iterator[Row]:
    for name in HUB_NAMES:
        predictor = ovdeploy.Predictor(models.int8(name), cache=False)
        session = OnnxSession(models.onnx_int8(name), predictor.signature)
        turns = [settled(one_at_a_time(lambda side=side: side(IMAGE))) for side in (predictor, session)]
        timings = time_in_turns(turns, rounds * 0.75, rounds=2 * rounds)
        medians = ([statistics.median(calls) * 1000 for calls, _ in timing.rounds] for timing in timings)
        ratio, figures = compared(*medians, "ms")
        yield Row(f"{name} INT8 latency, against ONNX Runtime INT8", figures, "under 1×", ratio < 1)


def files(models: Models, rounds: int) -> Iterator[Row]:
    """The loops are what one writes by hand: timm's own transform, then one call for each image."""
    import timm
    import torch

    torch.set_num_threads(usable_cpus())
    bundle, paths = models.int8("ResNet-18"), models.images[:960:8]
    module = timm.create_model(HUB_NAMES["ResNet-18"], pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=module))
    graph = core().read_model(bundle / "model.xml")
    graph.reshape(list(IMAGE.shape))
    compiled = core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    single, batched = (ovdeploy.Predictor(bundle, mode="throughput", batch=size, cache=False) for size in (1, 4))

    def loop(run: Callable[[torch.Tensor], object], some: list[Path], threads: int) -> list[int]:
        # Beside OpenVINO, torch only transforms; its idle threads would spin and slow the baseline down.
        torch.set_num_threads(threads)
        with torch.inference_mode():
            return [int(run(transform(Image.open(path).convert("RGB"))[None]).argmax()) for path in some]

    sides = [
        lambda: [prediction.indices[0] for prediction in single.predict_many(paths)],
        lambda: [prediction.indices[0] for prediction in batched.predict_many(paths)],
        lambda: loop(lambda x: compiled(x.numpy())[0], paths, 1),
        lambda: loop(module, paths[:30], usable_cpus()),
    ]
    labels = [side() for side in sides]
    if not labels[0] == labels[1] == labels[2]:
        raise SystemExit("predict_many and the plain loop give different labels, so their speeds mean nothing.")
    rates = [lambda side=side, own=own: len(own) / seconds_of(side) for side, own in zip(sides, labels, strict=True)]
    by_one, by_four, plain, eager = in_turns(rates, rounds)
    peers = (("a plain OpenVINO INT8 loop", plain, 1.4), ("a torch loop", eager, 3.5))
    for (peer, theirs, target), (batch, ours) in itertools.product(peers, ((1, by_one), (4, by_four))):
        ratio, figures = compared(ours, theirs, "a second")
        yield Row(
            f"JPEG files to labels at batch {batch}, against {peer}", figures, f"at least {target}×", ratio >= target
        )


def cores(models: Models, rounds: int) -> Iterator[Row]:
    """One core's rate is the better of a plain loop and `predict_many`, both with one thread."""
    bundle, paths = models.fp32("MobileNetV3-small"), models.photos
    single, many = ovdeploy.Predictor(bundle, threads=1), ovdeploy.Predictor(bundle, mode="throughput")
    sides = [lambda: many.predict_many(paths), lambda: single.predict_many(paths), lambda: map(single.predict, paths)]
    if len({tuple(prediction.indices[0] for prediction in side()) for side in sides}) > 1:
        raise SystemExit("One thread and several give different labels, so their speeds mean nothing.")
    rates = [lambda side=side: len(paths) / seconds_of(lambda: list(side())) for side in sides]
    ours, *alone = in_turns(rates, rounds)
    ratio, figures = compared(ours, [usable_cpus() * rate for rate in max(alone, key=np.median)], "a second")
    measure = "MobileNetV3-small on 640-pixel JPEGs, against one core's rate times the cores"
    yield Row(measure, figures, "at least 0.85×", ratio >= 0.85)


def cache(models: Models, rounds: int) -> Iterator[Row]:
    bundle = models.int8("ResNet-50")
    with tempfile.TemporaryDirectory() as folder:

        def build(cache: str | bool) -> float:
            started = time.perf_counter()
            with ovdeploy.Predictor(bundle, cache=cache) as predictor:
                elapsed = time.perf_counter() - started
                assert predictor.settings["cached"] == bool(cache)
            return elapsed * 1000

        ovdeploy.Predictor(bundle, cache=folder).close()
        ratio, figures = compared(*in_turns([lambda: build(False), lambda: build(folder)], rounds), "ms")
    yield Row("building a ResNet-50 INT8 Predictor, uncached against cached", figures, "at least 3×", ratio >= 3)


def imports(models: Models, rounds: int) -> Iterator[Row]:
    # Compile to bytecode, as pip has done for OpenVINO, so that the import times are comparable.
    compileall.compile_dir(Path(ovdeploy.__file__).parent, quiet=1)

    def cost(module: str) -> float:
        program = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
        return float(timed([sys.executable, "-c", program])[1] or "") * 1000

    ratio, figures = compared(*in_turns([lambda: cost("ovdeploy.runtime"), lambda: cost("openvino")], 2 * rounds), "ms")
    yield Row("import ovdeploy.runtime, against import openvino", figures, "at most 1.5×", ratio <= 1.5)


def endurance(models: Models, rounds: int) -> Iterator[Row]:
    wrong = soak("threads")["wrong"]
    yield Row("8 threads × 10,000 calls", f"{wrong} wrong answers", "none", wrong == 0)
    for row, measure, limit in (("calls", "100,000 calls", 1), ("shapes", "3,000 shapes", 100)):
        growth = soak(row)["growth"]
        yield Row(measure, f"{growth:+.1f} MB", f"under {limit} MB", growth < limit)


def make_models(models: Models, rounds: int) -> Iterator[Row]:
    for name in HUB_NAMES:
        print(f"{models.int8(name)}\n{models.onnx_int8(name)}", file=sys.stderr)
    yield from ()


ROWS = {
    **{mode: functools.partial(benchmark_app, mode) for mode in ("latency", "throughput")},
    **{row.__name__: row for row in (overhead, same_call, onnxruntime, files, cores, cache, imports, endurance)},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", default=",".join(ROWS), help=f"some of {','.join(ROWS)}")
    parser.add_argument("--quick", action="store_true", help="2 rounds instead of 8")
    arguments = parser.parse_args()
    known = ROWS | {"models": make_models}
    if unknown := set(arguments.rows.split(",")) - known.keys():
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    print(f"{device_name('CPU')}, {usable_cpus()} processors. Ratios are medians over rounds, with their range.\n")
    print("| Measure | Measured | Target | |\n|---|---|---|---|")
    missed = False
    for name in arguments.rows.split(","):
        for row in known[name](Models(arguments.data), 2 if arguments.quick else 8):
            print(f"| {row.measure} | {row.figures} | {row.target} | {'met' if row.met else 'MISSED'} |", flush=True)
            missed |= not row.met
    sys.exit(missed)


if __name__ == "__main__":
    main()
