"""A verdict must hold on x86 CPUs with and without VNNI."""

import json
import logging
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import ovdeploy
from ovdeploy import journal
from ovdeploy.graph.precision import has_full_range_weights
from ovdeploy.runtime import devices
from ovdeploy.runtime.kernels import layer_precisions
from ovdeploy.runtime.loading import LoadedModel
from ovdeploy.runtime.onnx_session import OnnxSession, OnnxSettings

# Large inputs and weights of one sign, whose sums saturate in 16 bits.
INPUTS = np.random.default_rng(0).uniform(0.5, 1, (80, 32, 4, 4)).astype("f")

ON_AVX2 = """
import json, sys, numpy, openvino, ovdeploy
from ovdeploy import journal
inputs, found = numpy.load("inputs.npy"), []
for name in sys.argv[1:]:
    with journal.recording() as messages, ovdeploy.Predictor(name, cache="cache") as predictor:
        found.append({"outputs": predictor(inputs).tolist(), "warnings": messages.warnings})
found.append({"outputs": openvino.Core().compile_model("vnni.ov/model.xml", "CPU")(inputs)[0].tolist()})
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    torch.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("cpus"), nn.Conv2d(32, 16, 1)
    model.weight.data.uniform_(0.8, 1)
    source = ovdeploy.export(model, INPUTS[:1], output=folder / "float.ov", task="other")
    for target in (None, "vnni"):
        ovdeploy.quantize(source, INPUTS, drop=0.5, target_device=target, output=folder / f"{target or 'default'}.ov")
    return folder, model(torch.tensor(INPUTS)).detach().numpy()


def test_on_an_older_cpu_full_range_weights_answer_rightly_and_the_lost_speed_is_told(made):
    folder, wanted = made
    if "avx2" not in torch.backends.cpu.get_cpu_capability().lower().replace("avx512", "avx2"):
        pytest.skip("needs x86")
    np.save(folder / "inputs.npy", INPUTS)
    older = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "OV_CPU_MAX_ISA": "AVX2"}
    command = [sys.executable, "-c", ON_AVX2, "default.ov", "vnni.ov", "vnni.ov/model.xml", "vnni.ov"]
    default, full, plain, cached, unguarded = json.loads(subprocess.check_output(command, cwd=folder, env=older))
    assert np.abs(default["outputs"] - wanted).max() < 0.1
    assert not default["warnings"]
    assert all(np.abs(one["outputs"] - wanted).max() < 0.1 for one in (full, plain, cached))
    assert np.abs(unguarded["outputs"] - wanted).max() > 1
    assert all("saturate on this CPU" in " ".join(one["warnings"]) for one in (full, plain))


def test_the_range_of_the_weights_is_recorded_and_found_in_bundles_that_do_not_record_it(made):
    for name, is_full in [("float.ov", False), ("default.ov", False), ("vnni.ov", True)]:
        assert ovdeploy.Bundle(made[0] / name).manifest.full_range_weights is is_full
        assert has_full_range_weights(ovdeploy.Bundle(made[0] / name).read_model()) is is_full


def test_full_range_weights_are_judged_as_their_target_would_answer(made, monkeypatch):
    monkeypatch.setattr(devices, "saturates", lambda _: True)
    bundle = ovdeploy.Bundle(made[0] / "vnni.ov")
    engine = LoadedModel.load(bundle, devices.Settings()).engine
    assert {layer.precision for layer in layer_precisions(bundle.read_model(), engine.compiled, {})} == {"fp32"}
    (outputs,) = engine({bundle.signature.inputs[0].name: INPUTS}).values()
    assert 0 < np.abs(outputs - made[1]).max() < 0.1


def test_a_program_that_sets_up_no_logging_is_warned_too(made, monkeypatch):
    monkeypatch.setattr(devices, "saturates", lambda _: True)
    monkeypatch.setattr(journal.log, "handlers", [logging.NullHandler()])
    monkeypatch.setattr(journal.log, "propagate", False)
    with pytest.warns(RuntimeWarning, match="saturate on this CPU"):
        ovdeploy.Predictor(made[0] / "vnni.ov").close()


def test_a_cpu_with_vnni_gets_no_warning(made, monkeypatch):
    monkeypatch.setattr(devices, "saturates", lambda _: False)
    with journal.recording() as messages, ovdeploy.Predictor(made[0] / "vnni.ov"):
        assert not messages.warnings


def test_integer_weights_leave_the_activations_in_float_on_every_cpu():
    torch.manual_seed(0)
    layer, inputs = nn.Linear(128, 64, bias=False), torch.randn(8, 128)
    # Weights that INT8 holds exactly, and one input so large that quantizing its neighbours would erase them.
    layer.weight.data = torch.randint(-127, 128, (64, 128)).float()
    layer.weight.data[:, :3], inputs[:, 0] = torch.tensor([0.0, -128, 127]), 1e3
    bundle = ovdeploy.quantize(ovdeploy.export(layer, inputs, output="m.ov"), weights_only=True).bundle
    wanted = layer(inputs).detach().numpy()
    for _ in ("compiled", "cached"):
        with ovdeploy.Predictor(bundle, batch=8) as predictor:
            np.testing.assert_allclose(predictor(inputs.numpy()), wanted, atol=0.02 * wanted.std())


@pytest.mark.parametrize("kind", ["pointwise", "convolution", "linear", "emulated"])
def test_several_streams_scale_integer_weights_once(kind, monkeypatch):
    torch.manual_seed(0)
    layers = [nn.Conv2d(32, 32, 3 if kind == "convolution" else 1, padding="same") for _ in range(2)]
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 8)) if kind == "linear" else nn.Sequential(*layers)
    monkeypatch.setattr(devices, "saturates", lambda _: True)
    options = {"target_device": "vnni", "data": INPUTS, "drop": 0.5} if kind == "emulated" else {"weights_only": True}
    bundle = ovdeploy.quantize(ovdeploy.export(model, INPUTS[:1], output="m.ov", task="other"), **options).bundle
    wanted = model(torch.tensor(INPUTS[:1])).detach().numpy()
    # Without the guard, about every second compilation is wrong.
    for _ in range(12):
        engine = LoadedModel.load(bundle, devices.Settings(mode="throughput", streams=2)).engine
        for outputs in engine.map([INPUTS[:1]] * 4):
            np.testing.assert_allclose(next(iter(outputs.values())), wanted, atol=0.1)


def test_full_range_weights_answer_rightly_under_onnx_runtime(made):
    folder, _ = made
    options = {"format": "onnx", "target_device": "vnni", "drop": 0.5, "output": "q.ov"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ovdeploy.calibration.onnx_backend.saturates", lambda _: False)
        bundle = ovdeploy.quantize(folder / "float.ov", INPUTS, **options).bundle
    (outputs,) = OnnxSession.of(bundle)(INPUTS).values()
    # Without optimisations there are no INT8 kernels, and so no saturation.
    (exact,) = OnnxSession.of(bundle, settings=OnnxSettings(graph_optimization="none"))(INPUTS).values()
    assert bundle.has_full_range_weights and np.abs(outputs - exact).max() < 0.1
