"""`ovdeploy quantize` against NNCF's accuracy control: wall time, accuracy on unseen data, and speed of the result.

python benchmarks/against_nncf.py DATA_FOLDER [CASE ...]
"""

from __future__ import annotations

import argparse
import contextlib
import json
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import ovdeploy
from cases import RESNET20, resnet20_weights, unpacked, with_outliers
from ovdeploy.data.dataset import shuffled
from ovdeploy.data.sources import open_data
from ovdeploy.evaluation.scoring import PairedScorer, resolve_metric
from ovdeploy.modalities.base import Encoder
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.kernels import float_layer_names, layer_precisions
from ovdeploy.runtime.timing import one_at_a_time, time_in_turns
from running import COMMAND, timed

DROP = "0.01"
GIVEN_SHARE = 0.7


@dataclass(frozen=True)
class Case:
    """What to export, the data that both sides get, and a third set, for testing, that neither sees."""

    export: tuple[Any, ...]
    given: Path
    third: Path


def _divided(images: Path, folder: Path) -> tuple[Path, Path]:
    files = sorted(images.glob("*/*"))
    for rank, index in enumerate(shuffled(len(files))):
        target = folder / ("given" if rank < GIVEN_SHARE * len(files) else "third") / files[index].relative_to(images)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(files[index], target)
    return folder / "given", folder / "third"


def resnet20(factor: int) -> Callable[[Path, Path], Case]:
    def make(data: Path, folder: Path) -> Case:
        torch.save(with_outliers(resnet20_weights(data), factor), folder / "model.pth")
        return Case(
            (folder / "model.pth", *RESNET20), *_divided(unpacked(data, "cifar10-test") / "cifar10/test", folder)
        )

    return make


def resnet18(factor: int) -> Callable[[Path, Path], Case]:
    def make(data: Path, folder: Path) -> Case:
        import timm

        weights = timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
        torch.save(with_outliers(weights, factor, ("layer1.1", "layer2.1", "layer3.0")), folder / "model.pth")
        images = unpacked(data, "imagenet-1000") / "imagenet-1000"
        return Case((folder / "model.pth", "--arch=timm:resnet18.a1_in1k"), *_divided(images, folder))

    return make


def distilbert(data: Path, folder: Path) -> Case:
    lines = (data / "sst2-train.tsv").read_text(encoding="utf-8").splitlines()
    (folder / "third.tsv").write_text("\n".join(lines[:1001]), encoding="utf-8")
    model = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return Case((model,), data / "sst2-validation.tsv", folder / "third.tsv")


def detr(data: Path, folder: Path) -> Case:
    root = unpacked(data, "coco-128") / "coco-128"
    stored = json.loads((root / "instances.json").read_bytes())
    shutil.copytree(root / "images", folder / "images")
    images = [stored["images"][index] for index in shuffled(len(stored["images"]))]
    cut = round(GIVEN_SHARE * len(images))
    for name, part in (("given", images[:cut]), ("third", images[cut:])):
        (folder / f"{name}.json").write_text(json.dumps(stored | {"images": part}), encoding="utf-8")
    return Case(("hf:facebook/detr-resnet-50", "--resize=256"), folder / "given.json", folder / "third.json")


CASES = {
    "resnet20-mild": resnet20(128),
    "resnet20-severe": resnet20(512),
    "resnet18-outliers": resnet18(512),
    "resnet18": resnet18(1),
    "distilbert": distilbert,
    "detr": detr,
}


def on_third_set(bundle: ovdeploy.Bundle, third: Path, results: list[Path]) -> list[tuple[float, float, int]]:
    """For each result: the drop in points, the latency in ms, and the layers in float."""
    with contextlib.ExitStack() as scope:
        data = open_data(third, Encoder.of(bundle), {}).stored(scope)
        reference = Engine(bundle.read_model(), bundle.signature, Settings(mode="throughput"))
        referee = PairedScorer(reference, data, resolve_metric(None, bundle.manifest, [data[0]]))
        graphs = [ovdeploy.Bundle(path).read_model() for path in results]
        engines = [Engine(graph, bundle.signature, Settings()) for graph in graphs]
        drops = [referee.compare(engine, range(len(data)), {}, "").drop * 100 for engine in engines]
        feed = data[0].inputs
    timings = time_in_turns([one_at_a_time(lambda engine=engine: engine(feed)) for engine in engines], 3, rounds=20)
    counts = [len(float_layer_names(layer_precisions(g, e.compiled, {}))) for g, e in zip(graphs, engines, strict=True)]
    return list(zip(drops, (timing.latency_ms.p50 for timing in timings), counts, strict=True))


def run_case(name: str, data: Path, folder: Path, peer_limit: float) -> tuple[bool, float]:
    """Print the case's row; return whether NNCF's plain INT8 missed, and NNCF's time over ours."""
    case, source = CASES[name](data, folder), folder / "model.ov"
    timed([COMMAND, "export", *case.export, "-o", source])
    ours, printed = timed([COMMAND, "quantize", source, "--data", case.given, "--drop", DROP, "--json"])
    result = json.loads(printed or "")
    peer = [sys.executable, Path(__file__).with_name("nncf_peer.py"), source, case.given, DROP, folder / "peer.xml"]
    theirs, printed = timed(peer, peer_limit)
    call = json.loads(printed.splitlines()[-1]) if printed else None
    files = [path for path in (folder / "model.int8.ov", folder / "peer.xml") if path.exists()]
    measured = dict(zip(files, on_third_set(ovdeploy.Bundle(source), case.third, files), strict=True))
    sides = [measured.get(folder / file) for file in ("model.int8.ov", "peer.xml")]
    quality = [
        " / ".join("–" if side is None else format(side[column], spec) for side in sides)
        for column, spec in enumerate((".2f", ".3g", "d"))
    ]
    stopped = "" if call else "over "
    times = f"{ours:.0f} / {stopped}{theirs:.0f}" + (f" ({call['seconds']:.0f})" if call else "")
    method = result["method"] if result["met"] else "missed"
    print(f"| {name} | {method} | {times} | {stopped}{theirs / ours:.1f}× | {' | '.join(quality)} |", flush=True)
    return call is None or call["plain_drop"] > float(DROP), theirs / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--peer-limit", type=float, default=3600, help="seconds after which NNCF is stopped")
    arguments = parser.parse_args()
    print(
        "| Case | Our result | Seconds (NNCF's call alone) | Ratio | Drop on the third set | Latency, ms | In float |"
    )
    print("|---|---|---|---|---|---|---|")
    ratios: dict[bool, list[float]] = {True: [], False: []}
    for name in arguments.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            missed, ratio = run_case(name, arguments.data.resolve(), Path(folder), arguments.peer_limit)
        ratios[missed].append(ratio)
    print("\nPairs are ovdeploy / NNCF.")
    if ratios[True]:
        print(f"Where plain INT8 misses: {statistics.geometric_mean(ratios[True]):.1f}× less time (target: 3×)")
    if ratios[False]:
        print(f"Where plain INT8 is enough: at least {min(ratios[False]):.2f}× less time (target: 1×)")


if __name__ == "__main__":
    main()
