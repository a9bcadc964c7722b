"""A package in plain OpenVINO fails where its bundle's Predictor would, and only there."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import openvino as ov
import pytest
import torch
from openvino import opset13 as ops
from torch import nn

import graphs
import ovdeploy
from ovdeploy.modalities.audio import AudioPreprocessing
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.modalities.table import TablePreprocessing
from ovdeploy.signature import Limit, Signature, TensorSpec


def compiled(bundle, target="standalone", **properties):
    (graph,) = ovdeploy.package(bundle, target, output=f"out-{target}").path.rglob("model.xml")
    request = ov.Core().compile_model(graph, "CPU", properties).create_infer_request()

    def run(inputs):
        # On one core, `infer` would swallow the error.
        request.start_async(inputs)
        request.wait()
        return request.results

    return run


def assert_fails(model, inputs, rule):
    """Twice, since some of OpenVINO's own checks let a repeated input pass."""
    for _ in range(2):
        with pytest.raises(RuntimeError, match=rule):
            model(inputs)


def summing(shape, dtype=np.float32):
    x = ops.parameter(shape, dtype, name="x")
    return ov.Model([ops.reduce_sum(ops.convert(x, np.float32), [len(shape) - 1], True)], [x])


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(10, 4), nn.Embedding(6, 4)

    def forward(self, ids, weights):
        return ((self.words(ids) + self.places(torch.arange(ids.shape[1]))) * weights[:, None]).sum(1)


@pytest.fixture(scope="module")
def lookup(store):
    example = torch.randint(10, (2, 4)), torch.rand(2, 4)
    return ovdeploy.export(Lookup(), example, input_shape=["?,?", "?,4"], task="other", output=store / "lookup.ov")


@pytest.mark.parametrize("target", ["standalone", "ovms", "triton"])
def test_a_package_and_its_bundle_refuse_the_same_inputs_in_any_order(lookup, target):
    model, predictor = compiled(lookup, target, INFERENCE_PRECISION_HINT="f32"), ovdeploy.Predictor(lookup)
    rng, refused = np.random.default_rng(0), 0
    for _ in range(300):
        ids = rng.integers(0, 10, (rng.integers(1, 3), rng.choice([2, 3, 6, 7], p=[0.3, 0.3, 0.3, 0.1])))
        ids[0, 0] = rng.choice([-1, 10, 2**32 + 1, -(2**32), 2**31]) if rng.random() < 0.3 else 9
        weights = rng.random((len(ids) if rng.random() < 0.9 else 3 - len(ids), 4), np.float32)
        try:
            wanted = predictor(ids, weights)
        except ovdeploy.InputError:
            refused += 1
            with pytest.raises(RuntimeError, match="Broken rule"):
                model([ids, weights])
        else:
            np.testing.assert_allclose(model([ids, weights])[0], wanted, atol=1e-5)
    assert 75 < refused < 225


def test_the_error_and_the_readme_name_the_rule(lookup):
    rule = "each index from 'ids' must lie within the table"
    assert_fails(compiled(lookup), [np.array([[1, 10]]), np.ones((1, 4), np.float32)], rule)
    assert rule in Path("out-standalone/README.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.uint32])
def test_integers_are_taken_up_to_the_last_that_fits_in_32_bits(dtype):
    model = compiled(graphs.save_bundle(summing([1, 1], dtype), "m.ov", task="other"))
    is_signed = dtype is np.int64
    for value in (0, 2**31 - 1, -(2**31) * is_signed):
        assert model(np.array([[value]], dtype))[0] == np.float32(value)
    for value in (2**31, -(2**31) - 1 if is_signed else 2**32 - 1, np.iinfo(dtype).max):
        assert_fails(model, np.array([[value]], dtype), "must fit in 32 bits")


def test_an_empty_input_is_not_answered_from_the_call_before():
    x = ops.parameter([1, -1, 2], np.float32, name="x")
    model = compiled(graphs.save_bundle(ov.Model([ops.gather(x, 0, 1)], [x]), "m.ov", task="other"))
    assert model(np.full((1, 3, 2), 7, np.float32))[0].tolist() == [[7, 7]]
    assert_fails(model, np.zeros((1, 0, 2), np.float32), "no input may be empty")


def test_arithmetic_that_would_overflow_fails():
    x = ops.parameter([1, 1], np.int64, name="x")
    model = compiled(graphs.save_bundle(ov.Model([ops.multiply(x, np.int64(1000))], [x]), "m.ov"))
    assert model(np.array([[2000]]))[0] == 2_000_000
    assert_fails(model, np.array([[3_000_000]]), "Multiply computes from 'x' must fit")


def test_the_limits_of_an_export_hold():
    graph = summing([-1, -1], np.int32)
    limits = Limit("x", 1, 4, 12, "it was traced", step=4), Limit("x", None, 1, 5, "it was traced")
    spec = TensorSpec("x", (None, None), "int32", 0, example_shape=(1, 8), value_range=(1, 5))
    signature = dataclasses.replace(Signature.of(graph), inputs=(spec,), limits=limits)
    model = compiled(graphs.save_bundle(graph, "m.ov", signature=signature, task="other"))
    for length in (4, 8, 12):
        assert model(np.full((1, length), 5, np.int32))[0] == 5 * length
    for length in (3, 6, 16):
        assert_fails(model, np.ones((1, length), np.int32), "axis 1 of 'x' must be at least 4")
    for value in (0, 6):
        assert_fails(model, np.full((1, 4), value, np.int32), "the values of 'x' must be")


@pytest.mark.parametrize("modality", [TablePreprocessing(), AudioPreprocessing(1000)], ids=["table", "audio"])
def test_a_row_or_a_clip_must_be_finite(modality):
    model = compiled(graphs.save_bundle(summing([-1, 3]), "m.ov", preprocessing=modality, task="other"))
    assert model(np.float32([[1, 2, 3]]))[0] == 6
    for value in (np.nan, np.inf, -np.inf):
        assert_fails(model, np.float32([[1, 2, value]]), "no NaN or infinity")


def test_an_image_needs_pixels_that_are_finite_and_not_too_many():
    spec = ImagePreprocessing(200, crop=(4, 4), color="L", pixel_range=(0, 4095))
    model = compiled(graphs.save_bundle(summing([1, 1, 4, 4]), "m.ov", preprocessing=spec, task="other"))
    white = np.full((1, 5, 7, 1), 4095, np.float32)
    assert_fails(model, white * np.nan, "no NaN")
    assert_fails(model, np.ones((1, 1, 4000, 1), np.float32), "when resized")
    assert_fails(model, white * 16, "on the scale from 0 to 4095")
    assert_fails(model, white[:, :0], None)
    np.testing.assert_allclose(model(white)[0], 4, atol=0.05)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs x86")
def test_full_range_weights_fail_on_a_cpu_that_would_saturate():
    inputs = np.random.default_rng(0).random((40, 32, 4, 4), np.float32)
    source = ovdeploy.export(nn.Conv2d(32, 16, 1), inputs[:1], output="m.ov", task="other")
    older = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "OV_CPU_MAX_ISA": "AVX2"}
    for target in (None, "vnni"):
        bundle = ovdeploy.quantize(source, inputs, drop=0.5, target_device=target, output=f"{target}.ov").bundle
        graph = ovdeploy.package(bundle).path / "model.xml"
        code = (
            "import sys, numpy, openvino; request = openvino.compile_model(sys.argv[1], 'CPU').create_infer_request();"
            "request.start_async(numpy.ones((1, 32, 4, 4), 'f')); request.wait()"
        )
        done = subprocess.run([sys.executable, "-c", code, graph], env=older, capture_output=True, text=True)
        assert (done.returncode, "must have VNNI" in done.stderr) == ((1, True) if target else (0, False))
