"""Published checkpoints on real data, through the command line."""

import statistics

import nncf
import openvino
import pytest
import torch

import ovdeploy
from cases import OUTLIER_BLOCKS, RESNET20, resnet20_weights, unpacked, with_outliers
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.sources import open_data


@pytest.fixture(scope="module")
def cifar(real_data):
    return unpacked(real_data, "cifar10-test") / "cifar10" / "test"


def plain_int8_score(path, images):
    bundle = ovdeploy.Bundle(path)
    samples = list(open_data(images, Encoder.of(bundle), {}))[::25]
    plain = nncf.quantize(bundle.read_model(), nncf.Dataset(samples, lambda sample: sample.inputs))
    compiled = openvino.compile_model(plain, "CPU")
    return statistics.mean(int(compiled(sample.inputs)[0].argmax() == sample.target) for sample in samples)


def test_resnet20_scores_as_published_and_int8_stays_within_a_point(cli, real_data, cifar):
    assert cli("export", real_data / "resnet20-cifar10.th", *RESNET20, "--data", cifar).status == 0
    assert cli("evaluate", "--json").json["value"] == pytest.approx(0.9148)
    result = cli("quantize", "--drop", "0.01", "--json").json
    assert (result["met"], result["float_layers"]) == (True, [])
    assert cli("evaluate", result["bundle"], "--json").json["value"] >= 0.9048


def test_the_severe_outlier_case_ends_within_a_point(cli, real_data, cifar):
    torch.save(with_outliers(resnet20_weights(real_data), 512), "severe.pth")
    assert cli("export", "severe.pth", *RESNET20).status == 0
    assert plain_int8_score("severe.ov", cifar) < 0.7
    result = cli("quantize", "severe.ov", "--data", cifar, "--json").json
    assert result["trials"][0]["title"] == "plain INT8"
    assert set(result["float_layers"]) <= {f"{block}.conv2" for block in OUTLIER_BLOCKS}
    assert cli("evaluate", result["bundle"], "--json").json["value"] >= 0.9048


def test_timms_resnet18_runs_wholly_in_int8(cli, real_data, hub):
    hub("timm/resnet18.a1_in1k")
    images = unpacked(real_data, "imagenet-1000") / "imagenet-1000"
    result = cli("quantize", "timm:resnet18.a1_in1k", "--data", images, "--json").json
    # Whether 872 images confirm it depends on the CPU's rounding.
    assert result["met"] is not False and result["drop_bound"] < 0.015
    assert result["baseline"] == pytest.approx(0.796, abs=0.02)
    assert [layer["precision"] for layer in result["layers"]] == ["int8"] * 21
