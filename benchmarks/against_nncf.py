"""`ovdeploy quantize` against NNCF's accuracy control, on unmodified models that NNCF's default INT8 may damage.

pip download --no-deps mediapipe==0.10.21 --dest .cache    # for the selfie segmenter
python benchmarks/against_nncf.py DATA_FOLDER [CASE ...] --keep FOLDER

`prepare` exports a model and scores NNCF's default INT8, which tells whether the model is hard. `race` times both
programs, and their results. `score` runs those results on a third set that neither saw. With --keep, the stages can be
run apart, and only `race` needs an idle machine.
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

import numpy as np
import openvino as ov

import ovdeploy
from cases import ROOT, unpacked
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.dataset import shuffled
from ovdeploy.data.sources import open_data
from ovdeploy.evaluation.metric_choice import resolve_metric
from ovdeploy.evaluation.scoring import PairedScorer
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.kernels import float_layer_names, layer_precisions
from ovdeploy.runtime.loading import Loader
from ovdeploy.runtime.timing import one_at_a_time, time_in_turns
from ovdeploy.tasks.base import Task
from running import COMMAND, timed

DROP, GIVEN_SHARE = 0.01, 0.7
PEER = Path(__file__).with_name("nncf_peer.py")
RESULTS = {"ours": "model.int8.ov", "peer": "peer.xml", "default": "default.xml", "float": "model.ov"}

# The data that both sides get, and the third set.
Parts = tuple[Path, Path]


def _cut(items: list[Any]) -> dict[str, list[Any]]:
    items = [items[index] for index in shuffled(len(items))]
    return {"given": items[: (cut := round(GIVEN_SHARE * len(items)))], "third": items[cut:]}


def imagenet(data: Path) -> Parts:
    root = unpacked(data, "imagenet-1000") / "imagenet-1000"
    for part, files in _cut(sorted(root.glob("*/*"))).items():
        for file in files:
            (part / file.parent.relative_to(root)).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, part / file.relative_to(root))
    return Path("given"), Path("third")


def coco(data: Path) -> Parts:
    root = unpacked(data, "coco-128") / "coco-128"
    stored = json.loads((root / "instances.json").read_bytes())
    shutil.copytree(root / "images", "images", dirs_exist_ok=True)
    for part, images in _cut(stored["images"]).items():
        Path(f"{part}.json").write_text(json.dumps(stored | {"images": images}), encoding="utf-8")
    return Path("given.json"), Path("third.json")


def people(data: Path) -> Parts:
    """The photos with a person in them, without labels."""
    root = unpacked(data, "coco-128") / "coco-128"
    labels = sorted(root.glob("labels/*.txt"))
    shown = [file.stem for file in labels if any(line.split()[0] == "0" for line in file.read_text().splitlines())]
    for part, names in _cut(shown).items():
        Path(part).mkdir(exist_ok=True)
        for name in names:
            shutil.copy(root / "images" / f"{name}.jpg", part)
    return Path("given"), Path("third")


def speech(data: Path) -> Parts:
    root = unpacked(data, "speech") / "speech"
    header, *rows = (root / "transcripts.tsv").read_text(encoding="utf-8").splitlines()
    for part, some in _cut(rows).items():
        Path(part).mkdir(exist_ok=True)
        Path(part, "transcripts.tsv").write_text("\n".join([header, *some]), encoding="utf-8")
        for row in some:
            shutil.copy(root / row.split("\t")[0], part)
    return Path("given"), Path("third")


def selfie_segmenter(data: Path) -> tuple[str, ...]:
    from image_tasks import from_wheel, save_segmenter

    save_segmenter(from_wheel(ROOT / ".cache", "mediapipe", "/selfie_segmentation.tflite"))
    return "selfie.xml", "--task=segmentation"


def unfused_yolox(data: Path) -> tuple[str, ...]:
    """`read_model` leaves each SiLU as a sigmoid and a product."""
    ov.save_model(ov.Core().read_model(data / "yolox_nano.onnx"), "yolox.xml", compress_to_fp16=False)
    return "yolox.xml", "--decoder=yolox"


@dataclass(frozen=True)
class Case:
    model: str | Callable[[Path], tuple[str, ...]]
    parts: Callable[[Path], Parts]
    # Whether the search was developed on it. The others are run only to report.
    is_developed_on: bool = False


CASES = {
    "mobilenetv3-small": Case("timm:mobilenetv3_small_100.lamb_in1k", imagenet, is_developed_on=True),
    "yolox-nano": Case(unfused_yolox, coco, is_developed_on=True),
    "deit-tiny": Case("timm:deit_tiny_patch16_224.fb_in1k", imagenet, is_developed_on=True),
    "mobilenetv3-large": Case("timm:mobilenetv3_large_100.ra_in1k", imagenet),
    "efficientnet-b0": Case("timm:efficientnet_b0.ra_in1k", imagenet),
    "vit-tiny": Case("timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k", imagenet),
    "swin-tiny": Case("hf:microsoft/swin-tiny-patch4-window7-224", imagenet),
    "selfie-segmenter": Case(selfie_segmenter, people, is_developed_on=True),
    "wav2vec2": Case("hf:facebook/wav2vec2-base-960h", speech, is_developed_on=True),
}


def made() -> dict[str, ovdeploy.Bundle]:
    return {side: ovdeploy.Bundle(path) for side, path in RESULTS.items() if Path(path).exists()}


def scored(data: str, sides: list[str]) -> dict[str, dict[str, float]]:
    """Each side's drop in points, the share of samples with the float model's answer, and its layers in float."""
    bundles, found = made(), {}
    source = bundles["float"]
    with contextlib.ExitStack() as scope:
        samples = open_data(data, Encoder.of(source), {}).stored(scope)
        reference = Engine(source.read_model(), source.signature, Settings(mode="throughput"))
        metric = resolve_metric(None, source.manifest, [samples[0]])
        scorer = PairedScorer(reference, samples, metric, Task.of(source.manifest))
        for side in (side for side in sides if side in bundles):
            graph = bundles[side].read_model()
            engine = Engine(graph, source.signature, Settings(mode="throughput"))
            scores = scorer.compare(engine, range(len(samples)), "")
            found[side] = {
                "drop": scores.drop * 100,
                "same": float(np.mean([np.array_equal(old.values, new.values) for old, new in scores.answers])),
                "in_float": len(float_layer_names(layer_precisions(graph, engine.compiled, {}))),
            }
    return found


def prepare(case: Case, data: Path) -> dict[str, Any]:
    given, third = map(str, case.parts(data))
    if not Path("model.ov").exists():
        timed(
            [COMMAND, "export", *([case.model] if isinstance(case.model, str) else case.model(data)), "-o", "model.ov"]
        )
    timed([sys.executable, PEER, "model.ov", given, RESULTS["default"]])
    return {"given": given, "third": third, "default_drop": scored(given, ["default"])["default"]["drop"]}


def latencies(bundles: dict[str, ovdeploy.Bundle], data: str | Path) -> dict[str, float]:
    feed = next(iter(open_data(data, Encoder.of(bundles["float"]), {}))).inputs
    # All are compiled alike, for a batch of one.
    loader = Loader(bundles["float"], checks_ranges=False)
    graphs = [bundle.read_model() for bundle in bundles.values()]
    for graph in graphs:
        graph.reshape({index: port.partial_shape for index, port in enumerate(loader.graph().inputs)})
    engines = [Engine(graph, bundles["float"].signature, Settings()) for graph in graphs]
    timings = time_in_turns([one_at_a_time(lambda engine=engine: engine(feed)) for engine in engines], 1.5, rounds=15)
    return {side: timing.latency_ms.p50 for side, timing in zip(bundles, timings, strict=True)}


def race(known: dict[str, Any], cap: float, limit: float) -> dict[str, Any]:
    Path(RESULTS["peer"]).unlink(missing_ok=True)
    shutil.rmtree(RESULTS["ours"], ignore_errors=True)
    ours, printed = timed([COMMAND, "quantize", "model.ov", "--data", known["given"], "--drop", DROP, "--json"])
    result = json.loads(printed or "")
    peer = [sys.executable, PEER, "model.ov", known["given"], RESULTS["peer"], DROP]
    theirs, printed = timed(peer, min(cap * ours, limit)) if cap else (0, None)
    ms = latencies(made(), known["third"])
    return {
        "method": "missed" if result["met"] is False else result["method"],
        "trials": len(result["trials"]),
        "seconds": [ours, theirs],
        "is_capped": printed is None,
        "ms": ms,
    }


def row(name: str, known: dict[str, Any]) -> str:
    def sides(values: dict[str, float], spec: str) -> str:
        return " / ".join(format(values[side], spec) if side in values else "–" for side in RESULTS)

    cells = [name, f"{known['default_drop']:.1f}"]
    if "seconds" in known:
        (ours, theirs), over = known["seconds"], "over " * known["is_capped"]
        cells += [f"{known['method']} ({known['trials']})", f"{ours:.0f} / {over}{theirs:.0f}"]
        cells += [f"{over}{theirs / ours:.1f}×", sides(known["ms"], ".3g")]
    for key, spec in (("drop", ".1f"), ("same", ".1%"), ("in_float", "d")) if "scores" in known else ():
        cells.append(sides({side: own[key] for side, own in known["scores"].items()}, spec).removesuffix(" / –"))
    return f"| {' | '.join(cells)} |"


def summarise(results: dict[str, dict[str, Any]]) -> None:
    print("| Model | Default's drop | Our result (trials) | Seconds | Ratio | ms | Drop | Same answer | In float |")
    print("|---" * 9 + "|")
    print(*(row(name, known) for name, known in results.items()), sep="\n")
    print("\nIn each cell: ovdeploy / NNCF's accuracy control / NNCF's default INT8 / float.")
    hard = {
        name: one for name, one in results.items() if one["default_drop"] > DROP * 100 and one.get("seconds", [0, 0])[1]
    }
    for title, halves in (("developed on", [True]), ("only reported", [False]), ("all", [True, False])):
        half = {name: known for name, known in hard.items() if CASES[name].is_developed_on in halves}
        missed = [name for name, known in half.items() if known["method"] == "missed"]
        if some := [known for name, known in half.items() if name not in missed]:
            mean = statistics.geometric_mean(known["seconds"][1] / known["seconds"][0] for known in some)
            bound = "at least " * any(known["is_capped"] for known in some)
            print(f"Hard models, {title} ({len(some)}): {bound}{mean:.1f}× sooner (target: 5×); missed: {missed}")
    # Where NNCF was stopped, its default INT8 is as fast as its result could have been.
    for name, known in hard.items():
        ms, drop = known["ms"], known.get("scores", {}).get("ours", {}).get("drop", 0)
        if (ratio := ms.get("ours", 0) / ms.get("peer", ms["default"])) > 1:
            print(f"{name}: {ratio:.2f}× the latency of NNCF's {'result' if 'peer' in ms else 'default INT8'}")
        if drop > DROP * 100:
            print(f"{name}: a drop of {drop:.1f} on the third set")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--keep", type=Path, help="a folder for the models and the figures so far")
    parser.add_argument("--stages", nargs="*", default=["prepare", "race", "score"])
    parser.add_argument("--cap", type=float, default=20, help="NNCF is stopped at this multiple of our time")
    parser.add_argument("--peer-limit", type=float, default=3600, help="or after so many seconds")
    arguments, results = parser.parse_args(), {}
    data = arguments.data.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.cases or CASES:
            (folder := (arguments.keep or Path(scratch)) / name).mkdir(parents=True, exist_ok=True)
            with contextlib.chdir(folder):
                file = Path("figures.json")
                known = results[name] = json.loads(file.read_bytes()) if file.exists() else {}
                if "prepare" in arguments.stages:
                    known |= prepare(CASES[name], data)
                if "race" in arguments.stages:
                    known |= race(known, arguments.cap, arguments.peer_limit)
                if "score" in arguments.stages:
                    known["scores"] = scored(known["third"], ["ours", "peer", "default"])
                file.write_text(json.dumps(known), encoding="utf-8")
    summarise(results)


if __name__ == "__main__":
    main()
