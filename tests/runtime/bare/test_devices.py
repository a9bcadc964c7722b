import pytest
from numpy.testing import assert_allclose

import graphs
from fake_devices import ARC, BROKEN, IRIS, NPU, Device, FakeCore, Type
from graphs import ROWS, answers
from ovdeploy import InputError, Predictor
from ovdeploy.runtime.devices import device_choices, present_devices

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


@pytest.mark.parametrize("machine", [{}, {"GPU": BROKEN}], ids=["missing", "refusing"])
def test_fallback_happens_only_when_asked_for(model, monkeypatch, machine):
    FakeCore(monkeypatch, machine)
    with pytest.raises(InputError, match="GPU"):
        Predictor(model, device="GPU")
    predictor = Predictor(model, device="GPU", fallback=True, threads=1)
    assert (predictor.device, predictor.settings["threads"]) == ("CPU", 1)
    assert_allclose(predictor(ROWS), answers(ROWS), atol=1e-4)


def test_a_gpu_gets_the_judged_precision_and_none_of_the_cpus_properties(model, monkeypatch):
    fake = FakeCore(monkeypatch, LAPTOP)
    Predictor(model, device="igpu", fallback=True, mode="throughput", streams=2, threads=1)
    wanted = {"PERFORMANCE_HINT": "THROUGHPUT", "PERF_COUNT": False, "INFERENCE_PRECISION_HINT": "f32"}
    assert fake.compiled == [("GPU", wanted | {"NUM_STREAMS": "2"})]
    with pytest.raises(InputError, match="threads and pinning are for the CPU"):
        Predictor(model, device="GPU", threads=1)


def test_an_npu_runs_narrower_than_was_judged_only_when_told_to(model, monkeypatch):
    FakeCore(monkeypatch, LAPTOP)
    with pytest.raises(InputError, match=r"no f32 arithmetic, at which .* was evaluated.*to f16"):
        Predictor(model, device="NPU")
    assert Predictor(model, device="NPU", inference_precision="fp16").device == "NPU"


def test_one_devices_compiled_model_is_not_given_to_another(model, monkeypatch):
    FakeCore(monkeypatch, DESKTOP)
    cached = [Predictor(model, device=name).settings["cached"] for name in ("GPU.0", "GPU.1", "CPU", "igpu")]
    assert cached == [False, False, False, True]


@pytest.fixture
def gpu():
    if not (found := [device for device in present_devices() if device.startswith("GPU")]):
        pytest.skip("needs an Intel GPU")
    return found[0]


@pytest.mark.parametrize("mode", ["latency", "throughput"])
def test_a_real_gpu_answers_rightly_compiled_and_from_the_cache(gpu, model, mode):
    for cached in (False, True):
        predictor = Predictor(model, device=gpu.lower(), mode=mode)
        assert {"device": gpu, "cached": cached, "inference_precision": "f32"}.items() <= predictor.settings.items()
        assert_allclose(predictor(ROWS), answers(ROWS), atol=1e-3)
        assert_allclose([row[0] for row in predictor.map(ROWS[:, None])], answers(ROWS), atol=1e-3)


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_real_gpu_runs_an_int8_bundle(gpu, precision):
    predictor = Predictor(graphs.COLOURS, device=gpu, inference_precision=precision)
    assert predictor.settings["inference_precision"] == precision
    assert [p.label for p in predictor.predict_many(map(graphs.plain_colour, range(3)))] == ["red", "green", "blue"]


def test_auto_passes_over_another_makers_card(monkeypatch):
    FakeCore(monkeypatch, {"GPU.0": IRIS, "GPU.1": Device("NVIDIA GeForce RTX 4060 (dGPU)", Type.DISCRETE)})
    assert device_choices("auto") == ["GPU.0", "CPU"]
