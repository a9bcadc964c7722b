import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import graphs
import ovdeploy
import tiny
from fake_devices import NPU, FakeCore
from ovdeploy import journal
from ovdeploy.benchmarking import tuning
from ovdeploy.evaluation.speed import speedup_of
from ovdeploy.runtime import timing
from ovdeploy.runtime.kernels import Kernel, KernelTime, time_by_module
from ovdeploy.runtime.startup import Startup, StartupJob
from ovdeploy.runtime.timing import Timing, time_in_turns
from timings import at_rates

BRIEF = 0.02


@pytest.fixture
def no_startup(monkeypatch):
    """Leaves out the process for each row, which one test covers."""
    monkeypatch.setattr(StartupJob, "in_new_process", lambda _: Startup())


def test_a_model_and_its_peers_with_every_figure(cli, quantized, bundle, images):
    peers = ("--baseline", "Torch,onnxruntime", "--arch", tiny.ARCH)
    outcome = cli("benchmark", quantized.bundle, bundle, *peers, "--data", images, "--seconds", BRIEF, "-o", "b.json")
    assert outcome.status == 0
    assert all(word in outcome.out for word in ("p99", "spread", "cached", "memory", "top1", "100.00%", "onnxruntime"))
    int8, fp32, eager, onnx = rows = json.loads(Path("b.json").read_text())["results"]
    assert [row["backend"] for row in rows] == ["openvino", "openvino", "torch", "onnxruntime"]
    assert (int8["kernel_precision"][:4], fp32["kernel_precision"], fp32["inference_precision"]) == (
        "int8",
        "fp32",
        "f32",
    )
    assert (int8["speedup"], int8["speedup_interval"]) == (1, [1, 1])
    for row in rows:
        assert row["accuracy"].items() >= {"metric": "top1", "value": 1.0, "samples": 240, "is_share": True}.items()
        assert row["speedup"] == pytest.approx(row["throughput"] / int8["throughput"])
        assert row["speedup_interval"][0] <= row["speedup"] <= row["speedup_interval"][1]
    for row in (int8, fp32, onnx):
        assert min(row["load_cold_ms"], row["first_inference_ms"]) > 0
        assert row["peak_memory_bytes"] > 20e6
    assert (fp32["load_cached_ms"] > 0, onnx["load_cached_ms"], eager["peak_memory_bytes"]) == (True, None, None)


def test_the_torch_peer_of_a_module_takes_what_torch_took(model, images, no_startup):
    options = {"input_shape": tiny.SHAPE, "labels": tiny.CLASSES, "embed_preprocessing": True, "softmax": True}
    rows = ovdeploy.benchmark(model, baseline="torch", data=images, seconds=BRIEF, threads=1, **options).results
    assert [(row.backend, row.accuracy.value, row.threads) for row in rows] == [("openvino", 1, 1), ("torch", 1, 1)]


def test_a_sweep_has_a_row_for_each_combination_and_a_csv_keeps_names_as_text(cli, no_startup):
    graphs.save_bundle(graphs.linear(), "=sum.ov")
    sweep = ("--batch", "1,4", "--streams", "1", "--threads", "1,1", "--mode", "throughput")
    assert cli("benchmark", "=sum.ov", *sweep, "--seconds", BRIEF, "-o", "b.csv").status == 0
    with Path("b.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    cells = [[row[key] for key in ("model", "batch", "streams", "threads", "input_shapes")] for row in rows]
    assert cells == [["'=sum.ov", "1", "1", "1", "1x8"], ["'=sum.ov", "4", "1", "1", "4x8"]]
    assert all(float(row["p50_ms"]) <= float(row["p99_ms"]) for row in rows)


def test_several_devices_share_one_table_and_an_npu_has_no_profile(monkeypatch, no_startup):
    FakeCore(monkeypatch, {"NPU": NPU})
    options = {"inference_precision": "auto", "profile": True, "seconds": BRIEF}
    result = ovdeploy.benchmark(graphs.COLOURS, device="cpu, npu,AUTO:GPU,CPU", **options)
    assert [(row.device, bool(row.kernel_precision)) for row in result.results] == [
        ("CPU", True),
        ("NPU", False),
        ("CPU", True),
    ]
    assert (result.results[1].device_name, result.results[1].profile) == (NPU.name, ())
    assert any("NPU does not show its layers" in warning for warning in result.warnings)


def test_free_axes_take_the_examples_shape_or_the_one_given(text_bundle, no_startup):
    length = text_bundle.signature.inputs[0].example_shape[1]
    for given, wanted in ((None, (1, length)), ("3,7", (3, 7)), ("?,9", (1, 9))):
        (row,) = ovdeploy.benchmark(text_bundle, input_shape=given, seconds=BRIEF).results
        assert (set(row.input_shapes.values()), row.batch) == ({wanted}, wanted[0])


def test_the_profile_names_torch_modules_with_their_kernels_precision(quantized, model, no_startup):
    (row,) = ovdeploy.benchmark(quantized.bundle, profile=True, batch=64, seconds=BRIEF).results
    convolutions = {name for name, module in model.named_modules() if type(module).__name__ == "Conv2d"}
    assert {entry.module: entry.precision for entry in row.profile}.items() >= dict.fromkeys(
        convolutions, "int8"
    ).items()
    assert sum(entry.share for entry in row.profile) == pytest.approx(1)


@pytest.mark.parametrize(("other", "rows"), [(0, [("small", 0)]), (2e-6, [("(Eltwise)", 1), ("small", 0)])])
def test_a_layer_of_under_a_microsecond_stays_in_the_profile(other, rows):
    seconds = {"FullyConnected": 0, "Reshape": 0, "Eltwise": other}
    times = [KernelTime(Kernel(kind, kind, "fp32", ()), time) for kind, time in seconds.items()]
    assert [(row.module, row.share) for row in time_by_module(times, {"FullyConnected": "small"})] == rows


@pytest.mark.parametrize(
    ("limits", "status"),
    [
        (("--max-latency", 1e6, "--min-throughput", 1e-3), 0),
        (("--max-latency", 1e-6), 3),
        (("--min-throughput", 1e12), 3),
    ],
)
def test_limits_make_it_a_gate(cli, no_startup, limits, status):
    outcome = cli("benchmark", graphs.COLOURS, "--seconds", BRIEF, *limits, "--json")
    assert (outcome.status, outcome.json["met"], len(outcome.json["results"])) == (status, not status, 1)
    assert [limits[0] in failure for failure in outcome.json["failures"]] == [True] * bool(status)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--batch", "1,two"), "--batch takes whole numbers"),
        (("--threads", "0"), "--threads must be"),
        (("--batch", "999999999"), "Choose a smaller --batch"),
        (("--tune", "--streams", "2"), "--tune chooses"),
        (("--baseline", "tensorrt"), "choose from torch, onnxruntime"),
        (("--baseline", "onnxruntime"), "Name the float bundle"),
        (("--baseline", "torch"), "needs the torch model"),
        (("--input-shape", "1,9"), r"takes x [?, 8] float32, so --input-shape cannot be [1, 9]"),
        (("--max-latency", "nan"), "must be above zero"),
        (("--metric", "top1"), "name them with --data"),
        (("--device", "CPU,GPU.9"), "no device 'GPU.9'"),
        (("-o", "b.txt"), "writes a .json or .csv file"),
    ],
)
def test_a_wrong_flag_is_explained(cli, flags, message):
    outcome = cli("benchmark", graphs.save_bundle(graphs.linear()), *flags)
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err


def test_rounds_alternate_and_the_first_is_only_warm_up():
    calls = []

    def turn(name):
        return lambda _: (calls.append(name), ([len(calls)], 1.0))[1]

    first, _ = time_in_turns([turn("a"), turn("b")], 1, rounds=3)
    assert "".join(calls) == "baabbaab"
    assert [durations for durations, _ in first.rounds] == [[3], [6], [7]]


STEADY, UNEVEN = at_rates(100, 104, 98), at_rates(100, 40, 110)
# Every round is as slow as the others, and most of its calls wait for another program.
STALLED = Timing((([0.001] * 3 + [0.007] * 7, 0.052),) * 3)


@pytest.mark.parametrize(
    ("tries", "mode", "is_trusted"),
    [
        ([STEADY], "latency", True),
        ([UNEVEN, STEADY], "latency", True),
        ([UNEVEN, UNEVEN], "throughput", False),
        ([STALLED, STALLED], "latency", False),
        ([STALLED], "throughput", True),
    ],
)
def test_a_noisy_timing_is_taken_again_and_then_distrusted(tries, mode, is_trusted):
    remaining = iter(tries)
    with journal.recording() as remarks:
        found = timing.time_for_a_choice(lambda: [STEADY, next(remaining)], mode)
    assert found == ([STEADY, tries[-1]], is_trusted) and remarks.warnings == [timing.NOISY] * (not is_trusted)


def test_the_torch_peer_is_loaded_as_its_bundle_was(model, images, no_startup):
    torch.save({"state_dict": tiny.TinyNet(width=8).state_dict(), "ema": model.state_dict()}, "both.pth")
    bundle = ovdeploy.export("both.pth", arch=tiny.ARCH, key="ema", input_shape=tiny.SHAPE, labels=tiny.CLASSES)
    rows = ovdeploy.benchmark(bundle, baseline="torch", arch=tiny.ARCH, data=images, seconds=BRIEF).results
    assert [(row.backend, row.accuracy.value) for row in rows] == [("openvino", 1), ("torch", 1)]


def test_the_interval_pairs_rounds_so_that_shared_load_cancels():
    assert speedup_of(at_rates(200, 100, 300), at_rates(100, 50, 150)) == (2, pytest.approx((2, 2)))
    # Log ratios of -ln 2, 0 and ln 2: Student's t for two degrees of freedom is 4.303.
    margin = np.exp(4.3027 * np.log(2) / np.sqrt(3))
    assert speedup_of(at_rates(50, 100, 200), at_rates(100, 100, 100))[1] == pytest.approx((1 / margin, margin), 1e-3)


@pytest.mark.parametrize("stays_ahead", [True, False])
def test_tuning_keeps_a_winner_only_if_it_wins_again_and_the_predictor_uses_it(
    cli, monkeypatch, no_startup, stays_ahead
):
    """The clock is scripted, since which settings are faster differs from machine to machine."""
    path = graphs.save_bundle(graphs.linear())
    monkeypatch.setenv("OVDEPLOY_CACHE_DIR", str(Path("cache").absolute()))
    meetings = []

    def scripted(turns, seconds, rounds):
        timing.time_in_turns(turns, seconds, 1)
        meetings.append(turns)
        last = at_rates(150, 151, 149) if stays_ahead or len(meetings) == 1 else at_rates(60, 101, 170)
        return [*[at_rates(100, 100, 100)] * (len(turns) - 1), last]

    monkeypatch.setattr(tuning, "time_in_turns", scripted)
    outcome = cli("benchmark", path, "--tune", "--seconds", BRIEF, "-o", "b.json")
    assert ("Predictor now uses it" if stays_ahead else "Predictor keeps it") in outcome.out
    result = json.loads(Path("b.json").read_text())
    (found,), settings = result["tunings"], ovdeploy.Predictor(path).settings
    assert (settings["tuned"], result["results"][0]["tuned"], bool(found["chosen"])) == (stays_ahead,) * 3
    wanted = found["candidates"][-1 if stays_ahead else 0]
    assert all(settings[name] == wanted[name] for name in ("streams", "threads", "pinning"))
