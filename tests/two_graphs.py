"""A classifier of two graphs, made without torch. The second reads the first's output and the model's input."""

import dataclasses
from pathlib import Path

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.bundle.describing import describe_graphs_in_order
from ovdeploy.bundle.publishing import save_graphs, write_manifest
from ovdeploy.modalities.table import TablePreprocessing

LABELS = ("a", "b", "c")
_rng = np.random.default_rng(3)
# The features are far larger than the inputs, so ranges that were fitted to the wrong one would show.
FIRST = _rng.standard_normal((8, 16), np.float32) * 20
SECOND = _rng.standard_normal((16, 3), np.float32) / 20
SKIP = _rng.standard_normal((8, 3), np.float32)


def rows(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 8), np.float32)


def features(x, first=FIRST):
    return np.maximum(x @ first, 0)


def logits(x, first=FIRST, second=SECOND):
    return features(x, first) @ second + x @ SKIP


def named(node, name):
    node.output(0).set_names({name})
    return node


def linear(x, weights, name):
    return opset13.matmul(x, weights, False, False, name=name)


def graphs(first=FIRST, second=SECOND, batch=-1):
    """Both graphs have a layer called fc."""
    x = named(opset13.parameter([batch, 8], np.float32), "x")
    encoder = ov.Model([named(opset13.relu(linear(x, first, "fc")), "features")], [x])
    x = named(opset13.parameter([batch, 8], np.float32), "x")
    hidden = named(opset13.parameter([batch, 16], np.float32), "features")
    total = opset13.add(linear(hidden, second, "fc"), linear(x, SKIP, "skip"))
    return {"encoder": encoder, "head": ov.Model([named(total, "logits")], [hidden, x])}


def save_bundle(folder="two.ov", **options):
    parts = graphs(**options)
    Path(folder).mkdir()
    save_graphs(parts, Path(folder))
    manifest = dataclasses.replace(
        describe_graphs_in_order(parts), labels=LABELS, task_known=True, preprocessing=TablePreprocessing()
    )
    return write_manifest(Path(folder), manifest).path
