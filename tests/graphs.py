"""Tiny OpenVINO graphs and bundles, made without torch."""

import dataclasses
from pathlib import Path

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.bundle.describing import describe_graph
from ovdeploy.bundle.publishing import write_manifest

FIXTURES = Path(__file__).parent / "fixtures"
# Says whether an image is red, green or blue.
COLOURS = FIXTURES / "bundle-v1.ov"
ROWS = np.random.default_rng(9).standard_normal((12, 8), np.float32)


def weights(seed=0):
    return np.random.default_rng(seed).standard_normal((8, 3), np.float32)


def answers(rows, seed=0):
    return rows @ weights(seed)


def graph(make_outputs, shape=(-1, 8), dtype=np.float32):
    x = opset13.parameter(list(shape), dtype)
    x.output(0).set_names({"x"})
    outputs = make_outputs(x)
    return ov.Model(outputs if isinstance(outputs, list) else [outputs], [x])


def product(x, seed=0):
    return opset13.matmul(x, weights(seed), False, False)


def linear(seed=0, batch=-1):
    return graph(lambda x: product(x, seed), (batch, 8))


def save_ir(model, path="model.xml"):
    ov.save_model(model, path, compress_to_fp16=False)
    return Path(path)


def save_bundle(model, folder="model.ov", **manifest):
    Path(folder).mkdir()
    save_ir(model, Path(folder, "model.xml"))
    return write_manifest(Path(folder), dataclasses.replace(describe_graph(model), **manifest)).path


def plain_colour(index, size=(20, 30)):
    """RGB pixels of the class with that index in COLOURS."""
    pixels = np.zeros((*size, 3), np.uint8)
    pixels[..., index] = 255
    return pixels
