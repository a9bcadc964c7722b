import json
import shutil

import numpy as np
import pytest
from openvino import opset13

import graphs
from fake_devices import Device, FakeCore
from ovdeploy import InputError, Predictor
from ovdeploy.runtime import devices

FP32_ONLY, WITH_BF16 = Device("Old", capabilities=("FP32",)), Device("Xeon", capabilities=("FP32", "BF16"))


@pytest.fixture
def model():
    return graphs.save_bundle(graphs.linear())


def test_threads_streams_and_pinning_reach_the_device_whatever_openmp_is_told(model, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    settings = Predictor(model, mode="Throughput", threads=1, streams=1, pinning=False).settings
    wanted = {"mode": "throughput", "threads": 1, "streams": 1, "pinning": False, "inference_precision": "f32"}
    assert wanted.items() <= settings.items()


def test_other_properties_pass_through_and_have_the_last_word(model):
    assert Predictor(model, threads=2, properties={"INFERENCE_NUM_THREADS": 1}).settings["threads"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 0}, "threads must be a whole number"),
        ({"streams": 1.5}, "streams must be a whole number"),
        ({"batch": -1}, "batch must be a whole number"),
        ({"pinning": "no"}, "pinning must be"),
        ({"mode": "fast"}, "choose from latency, throughput"),
        ({"inference_precision": "int8"}, "Unknown inference precision"),
        ({"properties": {"NO_SUCH_THING": 1}}, "NO_SUCH_THING"),
        ({"properties": {"CACHE_DIR": "c"}}, "Use cache=FOLDER"),
    ],
)
def test_a_wrong_option_is_explained(model, options, message):
    with pytest.raises(InputError, match=message):
        Predictor(model, **options)


@pytest.mark.parametrize(
    ("shape", "dtype", "streams", "kept"),
    [
        ((-1, -1), "int64", 1, 2048),
        ((-1, -1), "int64", 4, 512),
        ((-1, -1), "int64", 64, 256),
        ((-1, -1, 8), "float32", 1, 2048),
        ((-1, -1), "float32", 1, 256),
        ((-1, -1, -1, 3), "uint8", 1, 256),
    ],
)
def test_only_a_model_of_tokens_keeps_kernels_for_many_lengths(shape, dtype, streams, kept, monkeypatch):
    monkeypatch.setattr(devices, "is_arm", lambda: False)
    compiling = []
    compile_model = devices.core().compile_model
    monkeypatch.setattr(
        devices.core(), "compile_model", lambda *given: compiling.append(given[2]) or compile_model(*given[:2])
    )
    Predictor(graphs.save_ir(graphs.graph(opset13.abs, shape, np.dtype(dtype))), streams=streams, cache=False)
    assert [properties["CPU_RUNTIME_CACHE_CAPACITY"] for properties in compiling] == [str(kept)]


def test_the_judged_precision_is_named_and_kernels_are_not_hoarded(model, monkeypatch):
    fake = FakeCore(monkeypatch, {"CPU": WITH_BF16})
    Predictor(model)
    Predictor(graphs.save_bundle(graphs.linear(), "narrow.ov", inference_precision="bf16"))
    Predictor(model, inference_precision="BF16")
    Predictor(model, inference_precision="auto")
    assert [properties.get("INFERENCE_PRECISION_HINT") for _, properties in fake.compiled] == [
        "f32",
        "bf16",
        "bf16",
        None,
    ]
    assert all(int(properties["CPU_RUNTIME_CACHE_CAPACITY"]) <= 256 for _, properties in fake.compiled)


def test_a_precision_that_the_device_lacks_is_never_ignored_in_silence(model, monkeypatch, caplog):
    FakeCore(monkeypatch, {"CPU": FP32_ONLY})
    with pytest.raises(InputError, match=r"no bf16 arithmetic\. Set the inference precision to f32"):
        Predictor(model, inference_precision="bf16")
    widened = Predictor(graphs.save_bundle(graphs.linear(), "narrow.ov", inference_precision="bf16"))
    assert widened.settings["inference_precision"] == "f32"
    assert "no bf16 arithmetic, so narrow.ov runs at f32" in caplog.text


@pytest.fixture
def stored_tuning(cache_folder, monkeypatch):
    """A version 1 file under the name that it was given, on a machine like the one that it describes."""
    (cache_folder / "tuning").mkdir(parents=True)
    file = cache_folder / "tuning" / "b302d9c320285027dbb8ddea92c07b8fe6a2e0c3.json"
    shutil.copy(graphs.FIXTURES / "tuning-v1.json", file)
    monkeypatch.setattr(devices, "hardware_of", lambda _: {"name": "Some CPU", "capabilities": "FP32 INT8"})
    return file


def test_a_stored_tuning_is_used_only_where_it_was_made(stored_tuning, model, monkeypatch):
    settings = Predictor(graphs.COLOURS, mode="throughput").settings
    assert {"tuned": True, "streams": 1, "threads": 1, "pinning": False}.items() <= settings.items()
    assert not Predictor(graphs.COLOURS, mode="latency").settings["tuned"]
    assert not Predictor(graphs.COLOURS, mode="throughput", threads=2).settings["tuned"]
    assert not Predictor(model, mode="throughput").settings["tuned"]
    monkeypatch.setattr(devices, "hardware_of", lambda _: {"name": "Another CPU", "capabilities": "FP32 INT8"})
    assert not Predictor(graphs.COLOURS, mode="throughput").settings["tuned"]


@pytest.mark.parametrize("change", [{"format_version": 2}, {"settings": {"streams": -4, "threads": 1, "pinning": 0}}])
def test_a_newer_or_damaged_tuning_is_passed_over_with_a_warning(stored_tuning, change, caplog):
    stored_tuning.write_text(json.dumps(json.loads(stored_tuning.read_text()) | change))
    assert not Predictor(graphs.COLOURS, mode="throughput").settings["tuned"]
    assert "Not using the tuning" in caplog.text
