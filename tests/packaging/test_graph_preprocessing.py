"""Resizing, cropping and padding in a graph give the pixels that Pillow gives."""

import numpy as np
import openvino as ov
import psutil
import pytest
from PIL import Image

from ovdeploy.modalities.image import INTERPOLATIONS, ImagePreprocessing, geometry_for, preprocess_image
from ovdeploy.modalities.image_graph import preprocess
from ovdeploy.modalities.line_image import LinePreprocessing
from ovdeploy.runtime.devices import core
from ovdeploy.signature import TensorSpec
from ovdeploy.symbolic import vector

TARGET = TensorSpec("x", (1, None, None, None), "float32")
LEVELS = {"std": (1 / 255,)}


def compiled(output, image):
    model = ov.Model([output.port], [image.port.get_node()])
    return core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


@pytest.mark.parametrize(
    "spec",
    [
        *(ImagePreprocessing(23, crop=(19, 16), interpolation=name, **LEVELS) for name in INTERPOLATIONS),
        ImagePreprocessing((24, 32), letterbox="centre", color="BGR", layout="NHWC", **LEVELS),
        ImagePreprocessing(crop=(40, 40), color="L", mean=(0.5,), **LEVELS),
        ImagePreprocessing(20, longest_side=31, **LEVELS),
        LinePreprocessing(height=16, least_width=20, color="BGR", **LEVELS),
        LinePreprocessing(height=16, least_width=20, is_fixed=True, antialias=True, color="L", **LEVELS),
    ],
    ids=str,
)
def test_the_pixels_are_pillows(spec):
    image, tensor, _ = preprocess(spec, TARGET)
    run, rng = compiled(tensor, image), np.random.default_rng(0)
    for size in [(97, 211), (71, 53), (7, 11), (1, 1)]:
        pixels = rng.integers(0, 256, (*size, spec.channels), np.uint8)
        wanted, _ = preprocess_image(Image.fromarray(pixels[..., 0] if spec.color == "L" else pixels), spec)
        errors = np.abs(run(pixels[None])[0][0] - wanted)
        # A place exactly between two pixels may go to either, which only these filters show.
        assert np.mean(errors > 0.01) < 0.12 if spec.interpolation in ("nearest", "box") else errors.max() < 1.01
        assert np.median(errors) < 0.001


@pytest.mark.parametrize(
    "spec",
    [
        ImagePreprocessing(235, crop=(224, 224)),
        ImagePreprocessing(200, crop=(224, 221), rounding="transformers"),
        ImagePreprocessing((416, 416), letterbox="corner"),
        ImagePreprocessing((384, 640), letterbox="centre"),
        ImagePreprocessing(800, longest_side=1333),
    ],
    ids=str,
)
def test_the_geometry_is_the_bundles(spec):
    image, _, axes = preprocess(spec, TARGET)
    run = compiled(vector(*(axis.resized for axis in axes), *(axis.offset for axis in axes)), image)
    sizes = [(480, 640), (3000, 4000), (1280, 721), *np.random.default_rng(0).integers(50, 900, (150, 2)).tolist()]
    for size in sizes:
        wanted = geometry_for(spec, *size)
        got = run(np.zeros((1, *size, 3), np.uint8), share_inputs=True)[0].tolist()
        # With a longest side, the libraries' own arithmetic in floats falls a pixel short now and then.
        assert got == pytest.approx([*wanted.resized, wanted.top, wanted.left], abs=bool(spec.longest_side))


def test_a_photo_is_resized_in_a_few_times_its_own_memory():
    image, tensor, _ = preprocess(ImagePreprocessing((64, 64), interpolation="bicubic"), TARGET)
    request, photo = compiled(tensor, image).create_infer_request(), np.ones((1, 2000, 3000, 3), np.uint8)
    request.infer(photo[:, :99, :99].copy())
    before = psutil.Process().memory_info().rss
    # The request keeps its buffers. Without strips they come to 75 bytes a pixel.
    request.infer(photo, share_inputs=True)
    assert psutil.Process().memory_info().rss - before < 25 * 2000 * 3000
