"""The verbs on devices that only fakes stand in for."""

import pytest

import ovdeploy
from fake_devices import NPU, FakeCore
from ovdeploy.runtime import devices


def test_an_npu_evaluates_at_f16_and_says_what_it_cannot_do(monkeypatch, cli, quantized, bundle, images):
    FakeCore(monkeypatch, {"NPU": NPU})
    evaluate = ("evaluate", quantized.bundle, "--device", "NPU", "--json")
    assert "Set the inference precision to f16" in cli(*evaluate).json["error"]
    result = cli(*evaluate, "--inference-precision", "f16").json
    assert (result["device"], result["value"]) == ("NPU", ovdeploy.evaluate(quantized.bundle).value)
    for verb, *data in (("quantize", "--data", images), ("sensitivity", "--data", images), ("inspect",)):
        assert "--target-device npu" in cli(verb, bundle, *data, "--device", "NPU", "--json").json["error"]
    advice = [finding.advice or "" for finding in ovdeploy.doctor().findings if finding.topic == "NPU"]
    assert any("evaluate --device NPU" in one for one in advice) and not any("quantize" in one for one in advice)


def test_a_cpu_that_runs_quantized_layers_in_float_is_named_as_the_cause(monkeypatch, bundle, images):
    """As OpenVINO may on Arm."""
    devices.saturates("CPU")
    fake = FakeCore(monkeypatch, {})
    compile_model = fake.compile_model
    fake.compile_model = lambda *given: compile_model(*given[:2], given[2] | {"LP_TRANSFORMS_MODE": False})
    with pytest.raises(ovdeploy.BudgetError, match="This CPU runs quantized layers in float"):
        ovdeploy.quantize(bundle, images, output="int8.ov")
    doctor = ovdeploy.doctor()
    assert "INT8" not in doctor.devices[0].precisions
    assert any("run in float" in finding.detail for finding in doctor.findings)
