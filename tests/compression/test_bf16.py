"""The float parts of a result run in BF16 only where that was judged, and speed-ups count from OpenVINO's default."""

import copy
import json
import warnings
from pathlib import Path

import pytest

import ovdeploy
import tiny
from fake_devices import Bf16Core, Device, FakeCore
from ovdeploy.runtime.builds import default_precision
from ovdeploy.runtime.startup import Startup, StartupJob
from ovdeploy.search.study.fixed import in_float_arithmetic

pytestmark = pytest.mark.usefixtures("own_default")


def runs_in(model, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return ovdeploy.Predictor(model, cache=False, **options).settings["inference_precision"]


def test_one_verdict_covers_both_and_each_cpu_takes_its_own(cli, bundle, images, scripted_speeds, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        Bf16Core(patch)
        scripted_speeds(lambda timed: [{"f32": 100, "bf16": 200}[timed.manifest.inference_precisions[-1]]] * 3)
        shown = cli("quantize", bundle, "--data", images, "--ignore", "blocks", "--confidence", 0.5, "-o", "out.ov")
        assert (runs_in("out.ov"), runs_in("out.ov", inference_precision="f32")) == ("bf16", "f32")
    assert shown.out.startswith("No faster than the float model in BF16 (1.00×)")
    assert "the verdict covers both" in " ".join(shown.out.split())
    assert "speed-up over BF16" in Path("out.html").read_text("utf-8")
    stored = json.loads(Path("out.ov/manifest.json").read_bytes())
    # A runtime that knows only the first of these still runs an arithmetic that was judged.
    assert (stored["inference_precision"], stored["faster_precision"]) == ("f32", "bf16")
    step = stored["steps"][-1]
    assert (step["met"], step["looks"], step["inference_precisions"]) == (True, 1, ["f32", "bf16"])
    # Some CPUs list BF16, and are no faster in it.
    FakeCore(monkeypatch, {"CPU": Device("Laptop", capabilities=("FP32", "BF16", "INT8"))})
    assert runs_in("out.ov") == "f32"
    assert "was measured on" not in caplog.text


def test_a_miss_in_bf16_leaves_the_float_parts_in_fp32(cli, model, images, monkeypatch):
    # This adds the same to every class's score, and leaves BF16 no digits for their differences.
    offset = copy.deepcopy(model)
    offset.head.weight.data += 1024
    source = ovdeploy.export(offset, input_shape=tiny.SHAPE, labels=tiny.CLASSES, task="classification", output="in.ov")
    Bf16Core(monkeypatch)
    options = ("--ignore", "blocks", "--ignore", "head", "--confidence", 0.5, "-o", "out.ov", "--json")
    shown = cli("quantize", source, "--data", images, *options)
    assert "The float parts stay in FP32, since in BF16" in shown.err
    assert (shown.status, shown.json["looks"], shown.json["inference_precisions"]) == (0, 1, ["f32"])
    assert (shown.json["float_precision"], runs_in("out.ov")) == ("BF16", "f32")


def test_bf16_is_a_candidate_only_on_a_cpu_that_is_faster_in_it(monkeypatch):
    with monkeypatch.context() as patch:
        Bf16Core(patch)
        assert "BF16" in in_float_arithmetic("CPU")
        patch.setattr("ovdeploy.search.study.fixed.default_precision", lambda _: "f32")
        assert "BF16" not in in_float_arithmetic("CPU")


def test_without_data_bf16_is_not_used(bundle, monkeypatch):
    Bf16Core(monkeypatch)
    result = ovdeploy.quantize(bundle, weights_only=True, output="out.ov")
    assert (result.inference_precisions, runs_in("out.ov")) == (("f32",), "f32")


def test_benchmark_counts_from_the_default_and_tells_how_to_get_bf16_judged(cli, bundle, images, monkeypatch):
    with monkeypatch.context() as patch:
        FakeCore(patch, {"CPU": Device("Older", capabilities=("FP32", "INT8"))})
        made_elsewhere = ovdeploy.quantize(bundle, images, weights_only=True, confidence=0.5, output="out.ov").bundle
    Bf16Core(monkeypatch)
    monkeypatch.setattr(StartupJob, "in_new_process", lambda _: Startup())
    shown = cli("benchmark", bundle, made_elsewhere, "--seconds", 0.02, "--json")
    rows = shown.json["results"]
    assert [row["inference_precision"] for row in rows] == ["bf16", "f32", "f32"]
    assert rows[0]["model"].endswith("(OpenVINO's default)") and rows[0]["speedup"] == 1
    assert "run the command that made it on this one" in " ".join(shown.err.split())


@pytest.mark.skipif(default_precision("CPU") != "bf16", reason="needs a CPU with BF16")
def test_on_a_real_cpu_the_float_layers_run_in_bf16_and_keep_the_score(bundle, images):
    result = ovdeploy.quantize(bundle, images, ignore="blocks", drop=0.02, confidence=0.5, output="out.ov")
    assert (result.float_precision, result.inference_precisions) == ("BF16", ("f32", "bf16"))
    (row,) = ovdeploy.benchmark("out.ov", data=images, seconds=0.02).results
    assert set(row.kernel_precision.split("+")) >= {"bf16", "int8"}
    assert row.accuracy.value >= ovdeploy.evaluate(bundle, images).value - 0.02
