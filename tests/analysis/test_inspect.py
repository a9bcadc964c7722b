import copy
import csv
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.utils import prune

import ovdeploy
import tiny
from ovdeploy.analysis.tally import Tally
from ovdeploy.checkpoints.nncf_internals import reference_kernels

MULTIPLY_ADDS = {
    "stem": 8 * 8 * 16 * 3 * 9,
    **{f"blocks.{block}.conv{index}": 8 * 8 * 16 * 16 * 9 for block in (0, 1) for index in (1, 2)},
    "head": 16 * 3,
}


def costs(summary):
    return {row.name: row.multiply_adds for row in summary.modules if row.multiply_adds}


@pytest.mark.parametrize("form", ["checkpoint", "bundle", "model.xml", "model.onnx", "int8"])
def test_every_form_gives_the_same_shapes_and_multiply_adds(form, checkpoint, bundle, quantized):
    if form == "checkpoint":
        summary = ovdeploy.inspect(checkpoint, arch=tiny.ARCH, input_shape=(4, 3, 16, 16))
    else:
        summary = ovdeploy.inspect({"bundle": bundle, "int8": quantized.bundle}.get(form) or bundle.path / form)
    assert costs(summary) == MULTIPLY_ADDS
    assert summary.totals.multiply_adds == sum(MULTIPLY_ADDS.values())
    stem = summary.modules[0]
    assert (stem.input_shape[1:], stem.output_shape[1:], stem.weight_shape) == ((3, 16, 16), (16, 8, 8), (16, 3, 3, 3))
    assert (stem.parameters, stem.precision) == (16 * 27 + 16, "int8" if form == "int8" else "fp32")
    counts = {kind: (count.quantized, count.layers) for kind, count in summary.totals.kinds.items()}
    assert counts == {"convolution": (5 * (form == "int8"), 5), "linear": (form == "int8", 1)}


def test_a_checkpoint_without_an_architecture_shows_parameters_and_masks(model, cli):
    masked = copy.deepcopy(model)
    prune.l1_unstructured(masked.stem, "weight", 0.75)
    torch.save(masked.state_dict(), "masked.pth")
    assert "give --arch and --input-shape" in cli("inspect", "masked.pth", "--csv", "table.csv").out
    rows = {row["module"]: row for row in csv.DictReader(Path("table.csv").read_text().splitlines())}
    assert (rows["stem"]["sparsity"], rows["stem"]["multiply_adds"], rows["head"]["sparsity"]) == ("0.75", "", "0.0")
    assert sum(int(row["parameters"]) for row in rows.values()) == sum(p.numel() for p in model.parameters())


def test_an_architecture_without_a_shape_still_gives_the_table(checkpoint):
    summary = ovdeploy.inspect(checkpoint, arch=tiny.ARCH)
    assert "--input-shape" in summary.warnings[0]
    assert (summary.modules[0].name, summary.totals.multiply_adds) == ("stem", None)


def test_an_nncf_checkpoint_counts_its_quantized_layers(model):
    import nncf.torch

    with reference_kernels():
        samples = nncf.Dataset([torch.rand(tiny.SHAPE)])
        wrapped = nncf.quantize(copy.deepcopy(model), samples, ignored_scope=nncf.IgnoredScope(patterns=["stem.*"]))
    torch.save({"state_dict": wrapped.state_dict(), "nncf_config": nncf.torch.get_config(wrapped)}, "qat.pth")
    for options in ({}, {"arch": tiny.ARCH, "input_shape": tiny.SHAPE}):
        summary = ovdeploy.inspect("qat.pth", **options)
        assert [row.name for row in summary.modules if row.precision == "int8"] == list(MULTIPLY_ADDS)[1:]
        assert summary.totals.parameters == sum(parameter.numel() for parameter in model.parameters())


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.grouped, self.up = nn.Conv1d(4, 8, 3, groups=2), nn.ConvTranspose1d(8, 6, 2, stride=2)
        self.memory, self.twice = nn.GRU(6, 10, batch_first=True), nn.Linear(10, 10)

    def forward(self, x):
        return self.twice(self.twice(self.memory(self.up(self.grouped(x)).transpose(1, 2))[0][:, -1]).relu())


def test_grouped_transposed_recurrent_and_repeated_layers_are_counted():
    wanted = {"grouped": 5 * 8 * 2 * 3, "up": 5 * 8 * 6 * 2, "memory": 10 * 3 * 10 * (6 + 10), "twice": 2 * 100}
    torch.save(Assorted().state_dict(), "assorted.pth")
    assert costs(ovdeploy.inspect("assorted.pth", arch=f"{__file__}:Assorted", input_shape="1,4,7")) == wanted
    assert costs(ovdeploy.inspect(Assorted(), input_shape="1,4,7")) == wanted


def test_a_module_with_two_weights_is_two_layers():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    rows = ovdeploy.inspect(layer, input_shape="1,5,8").modules
    assert {row.name: row.weight_count for row in rows if row.name.startswith("self_attn")} == {
        "self_attn": 3 * 8 * 8,
        "self_attn#2": 8 * 8,
    }


def test_a_transformer_shows_its_embeddings_and_attention(text_bundle):
    rows = {row.name.removeprefix("distilbert."): row for row in ovdeploy.inspect(text_bundle).modules}
    assert rows["embeddings.word_embeddings"].kind == "embedding"
    assert (rows["embeddings.LayerNorm"].kind, rows["embeddings.LayerNorm"].parameters) == ("normalisation", 64)
    tokens = rows["embeddings.word_embeddings"].output_shape[1]
    assert rows["transformer.layer.0.attention"].multiply_adds == 2 * tokens * tokens * 32


def test_activation_statistics_are_those_of_the_torch_model(model, bundle):
    inputs = tiny.tensors(tiny.pictures(50, seed=2)[0])
    found = ovdeploy.inspect(bundle, inputs).activations
    stem = tiny.run_torch(model.stem, inputs)
    for statistics, values in ((found.layers[0].output, stem), (found.layers[1].input, stem.clip(0))):
        got = (statistics.min, statistics.max, statistics.mean, statistics.std, statistics.sparsity)
        wanted = (values.min(), values.max(), values.mean(), values.std(), np.mean(values == 0))
        assert got == pytest.approx(wanted, abs=1e-4)
        assert sum(statistics.histogram.counts) == values.size
    assert found.samples == 50


def test_the_planted_channel_is_the_outlier(model, outlier_bundle, images, cli):
    shown = cli("inspect", outlier_bundle, "--data", images, "--samples", 30, "--plot", "plots/a.png", "--json").json
    outliers = {layer["name"]: layer["output"]["outlier_channels"] for layer in shown["activations"]["layers"]}
    assert outliers["blocks.1.conv1"][0]["channel"] == model.blocks[1].bn1.weight.abs().argmax()
    assert (outliers["stem"], shown["activations"]["samples"]) == ([], 30)
    with Image.open("plots/a.png") as picture:
        assert (np.array(picture.convert("RGB")) == (0xC2, 0x3B, 0x32)).all(-1).any()


def test_a_histogram_stays_exact_while_its_range_grows():
    rng, tally = np.random.default_rng(0), Tally(1)
    parts = [rng.normal(0, scale, (40, 3)).astype(np.float32) for scale in (0, 1e-3, 1, 300, 2)]
    for part in (*parts, np.full((1, 3), np.nan)):
        tally.add(part)
    found, values = tally.statistics(), np.concatenate(parts)
    wanted = [((low <= values) & (values < high)).sum() for low, high in itertools.pairwise(found.histogram.edges)]
    assert (list(found.histogram.counts), sum(wanted), found.not_finite) == (wanted, values.size, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("--plot", "a.png"), "--data"), (("--csv", "model.pth"), "a .csv file"), (("--csv", "copy.ov/a.csv"), "inside")],
)
def test_a_report_that_cannot_be_made_is_refused(bundle_copy, cli, flags, message):
    outcome = cli("inspect", bundle_copy, *flags)
    assert (outcome.status, message in outcome.err, Path(flags[1]).exists()) == (2, True, False)
