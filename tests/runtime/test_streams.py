"""Integer weights must give the same answers in several streams as in one."""

import numpy as np
import openvino as ov
import pytest
import torch
from openvino import opset13 as ops
from torch import nn

import ovdeploy
from ovdeploy.bundle.stream_safety import safe_for_streams
from ovdeploy.runtime.devices import core

# The input's shape, the weights' shape, the layer, and the same in NumPy.
LAYERS = {
    "1×1 convolution": (
        (1, 64, 2, 2),
        (64, 64, 1, 1),
        lambda x, w: ops.convolution(x, w, [1, 1], [0, 0], [0, 0], [1, 1]),
        lambda x, w: np.einsum("nchw,oc->nohw", x, w[..., 0, 0]),
    ),
    "three inputs": ((2, 3), (640, 3), lambda x, w: ops.matmul(x, w, False, True), lambda x, w: x @ w.T),
    "one output": ((2, 640), (1, 640), lambda x, w: ops.matmul(x, w, False, True), lambda x, w: x @ w.T),
    "a vector": ((64,), (64, 64), lambda x, w: ops.matmul(x, w, False, True), lambda x, w: x @ w.T),
    "weights first": ((1, 64, 9), (64, 64), lambda x, w: ops.matmul(w, x, False, False), lambda x, w: w @ x),
    "several matrices": ((4, 9, 64), (4, 64, 64), lambda x, w: ops.matmul(x, w, False, False), lambda x, w: x @ w),
}


def with_integer_weights(shape, weight_shape, layer):
    """Return a graph of one layer, an input for it, and the values of its weights."""
    rng = np.random.default_rng(0)
    integers = rng.integers(0, 255, weight_shape, np.uint8)
    by_row = (weight_shape[0], *[1] * (len(weight_shape) - 1))
    zeros, scales = rng.integers(120, 135, by_row, np.uint8), rng.uniform(0.01, 0.02, by_row).astype(np.float32)
    centred = ops.subtract(ops.convert(integers, np.float32), ops.convert(zeros, np.float32))
    x = ops.parameter(shape, np.float32)
    model = ov.Model([layer(x, ops.multiply(centred, scales))], [x])
    model.set_rt_info("0", ["runtime_options", "DYNAMIC_QUANTIZATION_GROUP_SIZE"])
    return model, rng.random(shape, np.float32), (integers.astype(np.float32) - zeros) * scales


def stored_types(compiled):
    constants = [node for node in compiled.get_runtime_model().get_ops() if not node.get_input_size()]
    return {node.get_output_element_type(0).get_type_name() for node in constants}


@pytest.mark.parametrize("kind", LAYERS)
def test_weights_that_no_kernel_unpacks_are_unpacked_while_compiling(kind):
    *parts, in_numpy = LAYERS[kind]
    model, x, weights = with_integer_weights(*parts)
    safe, wanted = safe_for_streams(model), in_numpy(x, weights)
    assert safe_for_streams(safe) is safe
    for _ in range(4):
        compiled = core().compile_model(safe, "CPU", {"NUM_STREAMS": "2", "INFERENCE_PRECISION_HINT": "f32"})
        np.testing.assert_allclose(compiled(x)[0], wanted, atol=1e-3)
        assert "u8" not in stored_types(compiled)


def test_an_ordinary_linear_layer_keeps_its_weights_small_in_memory():
    model, *_ = with_integer_weights((2, 64), (128, 64), lambda x, w: ops.matmul(x, w, False, True))
    assert safe_for_streams(model) is model


def test_a_predictor_is_safe_with_a_file_from_elsewhere():
    *parts, in_numpy = LAYERS["three inputs"]
    model, x, weights = with_integer_weights(*parts)
    ov.save_model(model, "m.xml", compress_to_fp16=False)
    for _ in range(8):
        for outputs in ovdeploy.Predictor("m.xml", streams=2, cache=False).map([x] * 4):
            np.testing.assert_allclose(outputs, in_numpy(x, weights), atol=1e-3)


def test_a_weights_only_bundle_and_its_package_are_safe_in_plain_openvino():
    model = nn.Sequential(nn.Conv2d(32, 32, 1), nn.ReLU(), nn.Flatten(2), nn.Linear(3, 640), nn.Linear(640, 1))
    x = torch.rand(1, 32, 1, 3)
    source = ovdeploy.export(model, x, output="m.ov", task="other")
    bundle, wanted = ovdeploy.quantize(source, weights_only=True).bundle, model(x).detach().numpy()
    for folder in (bundle.path, ovdeploy.package(bundle, "ovms").path / "m.int8-weights" / "1"):
        assert (folder / "model.bin").stat().st_size < 0.8 * (source.path / "model.bin").stat().st_size
        for _ in range(8):
            compiled = core().compile_model(folder / "model.xml", "CPU", {"NUM_STREAMS": "2"})
            np.testing.assert_allclose(compiled(x.numpy())[0], wanted, atol=0.02)
