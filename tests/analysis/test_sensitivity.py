import copy
import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import ovdeploy
import tiny
from ovdeploy.training.fixed_point import fixed_point
from ovdeploy.training.magnitude import magnitude_mask


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.up = nn.Conv1d(4, 8, 3), nn.ConvTranspose1d(8, 6, 2)
        self.tokens, self.head = nn.Linear(6, 12), nn.Linear(12, 4)

    def forward(self, x):
        return self.head(self.tokens(self.up(self.conv(x).relu()).transpose(1, 2)).relu().mean(1))


@pytest.fixture(scope="module")
def regression(store):
    torch.manual_seed(0)
    model, inputs = Regressor().eval(), np.random.default_rng(0).standard_normal((20, 4, 9), np.float32)
    targets = tiny.run_torch(model, inputs)
    np.savez(store / "regression.npz", inputs=inputs, labels=targets)
    return model, inputs, targets, ovdeploy.export(model, inputs, output=store / "regressor.ov")


@pytest.mark.parametrize("by", ["element", "filter", "channel", "bits"])
def test_each_value_is_that_of_the_torch_model_with_that_layer_changed(regression, store, by):
    model, inputs, targets, bundle = regression
    levels = [3 if by == "bits" else 0.5]
    result = ovdeploy.sensitivity(bundle, store / "regression.npz", by=by, levels=levels, metric="mse")
    assert {layer.name for layer in result.layers} == {"conv", "up", "tokens", "head"}
    drops = [layer.drops[1] for layer in result.layers]
    assert drops == sorted(drops, reverse=True)
    for layer in result.layers:
        if by == "bits":
            with fixed_point(model, {f"{layer.name}.weight": 3}):
                outputs = tiny.run_torch(model, inputs)
        else:
            changed = copy.deepcopy(model)
            weight = changed.get_submodule(layer.name).weight.data
            # A transposed convolution has its inputs first.
            weight = weight.transpose(0, 1) if layer.name == "up" else weight
            weight *= magnitude_mask(weight, 0.5, by)
            outputs = tiny.run_torch(changed, inputs)
        assert layer.values[1] == pytest.approx(np.mean((outputs - targets) ** 2), rel=1e-3)
        assert layer.drops[1] > 0


@pytest.mark.parametrize("samples", [None, 50])
def test_the_unpruned_column_equals_evaluate(bundle, samples):
    pixels, labels = tiny.pictures(90, seed=4)
    labels[::4] = 0
    folder = tiny.write_folder(Path("noisy"), pixels, labels)
    scored = ovdeploy.evaluate(bundle, folder, samples=samples)
    result = ovdeploy.sensitivity(bundle, folder, levels=[0, 1], only="blocks.1", samples=samples, csv="table.csv")
    rows = list(csv.DictReader(Path("table.csv").read_text().splitlines()))
    assert {row["layer"] for row in rows} == {"blocks.1.conv1", "blocks.1.conv2"}
    assert 0.5 < scored.value < 1
    assert {float(row["top1 0%"]) for row in rows} == {scored.value}
    assert all(float(row["top1 100%"]) < scored.value for row in rows)
    assert result.samples == scored.samples == (samples or 90)


def test_int8_puts_the_planted_layers_first(stubborn_bundle, images, cli):
    shown = cli("sensitivity", stubborn_bundle, "--data", images, "--by", "int8", "--plot", "int8.png", "--json").json
    first, second, *others = shown["layers"]
    assert {first["name"], second["name"]} == {"blocks.0.conv2", "blocks.1.conv2"}
    assert (len(others), shown["levels"]) == (4, ["float", "int8"])
    assert second["output_errors"][1] > 10 * others[0]["output_errors"][1]
    with Image.open("int8.png") as picture:
        assert picture.format == "PNG"


def test_a_plain_onnx_file_needs_no_labels(bundle, cli):
    np.save("inputs.npy", tiny.tensors(tiny.pictures(30, seed=2)[0]))
    flags = ("--data", "inputs.npy", "--by", "bits", "--levels", "2,16", "--only", "head", "--plot", "bits.png")
    lines = cli("sensitivity", bundle.path / "model.onnx", *flags).out.splitlines()
    assert "agreement on 30 samples" in lines[0]
    assert lines[1].split()[:6] == ["layer", "float", "16", "bits", "2", "bits"]
    assert lines[2].split()[:3] == ["head", "100.00%", "100.00%"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "filters"}, "Did you mean 'filter'"),
        ({"levels": [50]}, "sparsities up to 1"),
        ({"by": "bits", "levels": [0.5]}, "whole bit widths"),
        ({"by": "int8", "levels": [4]}, "no --levels"),
        ({"only": "haed"}, "Did you mean 'head'"),
        ({"samples": 0}, "1 or more"),
        ({"plot": "plot.jpg"}, r"\.png"),
    ],
)
def test_bad_arguments(bundle, images, arguments, message):
    with pytest.raises(ovdeploy.InputError, match=message):
        ovdeploy.sensitivity(bundle, images, **arguments)


def test_a_quantized_model_is_refused(quantized, images):
    with pytest.raises(ovdeploy.InputError, match="float model"):
        ovdeploy.sensitivity(quantized.bundle, images)
