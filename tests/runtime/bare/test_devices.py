import platform
import re

import pytest
from numpy.testing import assert_allclose
from openvino import opset13

import graphs
from fake_devices import ARC, IRIS, NPU, Device, FakeCore, Type
from graphs import ROWS, answers
from ovdeploy import InputError, Predictor
from ovdeploy.runtime.devices import Settings, device_choices

LAPTOP = {"GPU": IRIS, "NPU": NPU}
DESKTOP = {"GPU.0": ARC, "GPU.1": IRIS}


@pytest.fixture
def model():
    return graphs.save_bundle(graphs.linear())


@pytest.mark.parametrize(
    ("machine", "name", "used"),
    [
        ({}, " cpu ", "CPU"),
        ({}, "auto", "CPU"),
        ({}, "AUTO:GPU,CPU", "CPU"),
        (LAPTOP, "gpu", "GPU"),
        (LAPTOP, "GPU.0", "GPU"),
        (LAPTOP, "iGPU", "GPU"),
        (LAPTOP, "Auto", "GPU"),
        (DESKTOP, "gpu", "GPU.0"),
        (DESKTOP, "gpu.1", "GPU.1"),
        (DESKTOP, "igpu", "GPU.1"),
        (DESKTOP, "auto:npu, igpu, cpu", "GPU.1"),
        ({"GPU.0": IRIS, "GPU.1": ARC}, "AUTO", "GPU.1"),
    ],
)
def test_a_name_selects_a_device_and_that_one_is_reported(model, monkeypatch, machine, name, used):
    fake = FakeCore(monkeypatch, machine)
    assert Predictor(model, device=name, cache=False).device == used
    assert [device for device, _ in fake.compiled] == [used]


@pytest.mark.parametrize(
    ("machine", "name", "message"),
    [
        ({}, "GPU", r"no device 'GPU' here; OpenVINO sees CPU \(.*intel-opencl-icd"),
        ({}, "npu", "intel-level-zero-npu"),
        ({}, "AUTO:GPU,NPU", "intel-opencl-icd"),
        ({"GPU": ARC}, "igpu", r"no integrated GPU.*GPU \(Intel Arc"),
        (DESKTOP, "GPU.2", r"GPU\.0 \(Intel Arc.*GPU\.1 \(Intel Iris Xe \(iGPU\)\)\.$"),
        ({}, "cuda", "The names are CPU, GPU"),
        ({}, "AUTO:GUP,CPU", "The names are CPU, GPU"),
    ],
)
def test_a_missing_device_is_an_error_with_those_present_and_a_hint(model, monkeypatch, machine, name, message):
    FakeCore(monkeypatch, machine)
    with pytest.raises(InputError, match=message):
        Predictor(model, device=name)


def test_fallback_happens_only_when_asked_for(model, monkeypatch):
    FakeCore(monkeypatch, {})
    with pytest.raises(InputError, match="GPU"):
        Predictor(model, device="GPU")
    predictor = Predictor(model, device="GPU", fallback=True, threads=1)
    assert (predictor.device, predictor.settings["threads"]) == ("CPU", 1)
    assert_allclose(predictor(ROWS), answers(ROWS), atol=1e-4)


def test_an_npu_runs_narrower_than_was_judged_only_when_told_to(model, monkeypatch):
    FakeCore(monkeypatch, LAPTOP)
    with pytest.raises(InputError, match=r"no f32 arithmetic, at which .* was evaluated.*to f16"):
        Predictor(model, device="NPU")
    assert Predictor(model, device="NPU", inference_precision="fp16").device == "NPU"


def test_one_devices_compiled_model_is_not_given_to_another(model, monkeypatch):
    FakeCore(monkeypatch, DESKTOP)
    cached = [Predictor(model, device=name).settings["cached"] for name in ("GPU.0", "GPU.1", "CPU", "igpu")]
    assert cached == [False, False, False, True]


def test_an_npu_is_given_fixed_shapes_only(model, monkeypatch):
    fake = FakeCore(monkeypatch, LAPTOP)
    for batch in (None, 4):
        predictor = Predictor(model, device="NPU", inference_precision="f16", batch=batch)
        assert_allclose(predictor(ROWS[:7]), answers(ROWS[:7]), atol=1e-4)
    any_length = graphs.save_bundle(graphs.graph(opset13.relu, (-1, -1)), "any.ov")
    with pytest.raises(InputError, match=r"needs fixed shapes.*--input-shape"):
        Predictor(any_length, device="NPU", inference_precision="f16")
    assert len(fake.compiled) == 2


def test_an_npus_streams_cannot_be_set(model, monkeypatch):
    FakeCore(monkeypatch, LAPTOP)
    with pytest.raises(InputError, match="streams cannot be set"):
        Predictor(model, device="NPU", inference_precision="f16", streams=2)
    assert Predictor(model, device="NPU", fallback=True, inference_precision="f16", streams=2).device == "NPU"


@pytest.mark.parametrize(("machine", "is_set"), [("AMD64", True), ("aarch64", False), ("arm64", False)])
def test_the_kernel_cache_stays_off_on_arm(monkeypatch, machine, is_set):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert ("CPU_RUNTIME_CACHE_CAPACITY" in Settings().properties("CPU")) == is_set


VERDICT = {"name": "quantize", "met": True, "device": "CPU", "machine": {"system": "Linux x86_64"}}


@pytest.mark.filterwarnings("ignore:The accuracy of")
@pytest.mark.parametrize(
    ("step", "judged_at", "options", "notice"),
    [
        (VERDICT, "f32", {}, None),
        (VERDICT | {"device": "GPU.1"}, "f32", {"device": "GPU"}, None),
        (VERDICT | {"met": None}, "f32", {"device": "GPU"}, None),
        ({"name": "export"}, "f32", {"device": "GPU"}, None),
        (VERDICT | {"device": "GPU"}, "f16", {"device": "GPU", "inference_precision": "f32"}, "GPU at f16, .* at f32"),
        (VERDICT | {"machine": {"system": "Darwin arm64"}}, "f32", {}, "an Arm CPU at f32, .* an x86 CPU at f32"),
        (
            VERDICT,
            "f32",
            {"device": "NPU", "inference_precision": "auto"},
            "with: ovdeploy evaluate 'my model.ov' --device NPU --inference-precision f16 --data LABELLED_DATA$",
        ),
    ],
)
def test_running_elsewhere_than_the_verdict_is_said_once(monkeypatch, caplog, step, judged_at, options, notice):
    FakeCore(monkeypatch, LAPTOP)
    monkeypatch.setattr(platform, "machine", lambda: "AMD64")
    model = graphs.save_bundle(graphs.linear(), "my model.ov", steps=(step,), inference_precision=judged_at)
    for _ in range(2):
        Predictor(model, **options)
    assert [bool(re.search(notice, message)) for message in caplog.messages] == [True] * bool(notice)


def test_auto_passes_over_another_makers_card(monkeypatch):
    FakeCore(monkeypatch, {"GPU.0": IRIS, "GPU.1": Device("NVIDIA GeForce RTX 4060 (dGPU)", Type.DISCRETE)})
    assert device_choices("auto") == ["GPU.0", "CPU"]
