import json
from pathlib import Path

import numpy as np
import pytest

import ovdeploy

FIXTURES = Path(__file__).parents[1] / "fixtures"


def change_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_kept(stored, written):
    """Later releases may add fields, at any depth."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_kept(value, written[key])
    elif isinstance(stored, list):
        for value, other in zip(stored, written, strict=True):
            assert_kept(value, other)
    else:
        assert written == stored


def test_a_stored_version_1_bundle_opens_whole():
    bundle = ovdeploy.Bundle(FIXTURES / "bundle-v1.ov")
    stored = json.loads((bundle.path / "manifest.json").read_text())
    assert_kept(stored | {"format_version": 2}, json.loads(bundle.manifest.to_text()))
    red = np.zeros((20, 30, 3), np.uint8)
    red[..., 0] = 255
    prediction = ovdeploy.Predictor(bundle).predict(red)
    assert prediction.labels[0] == "red"
    assert prediction.score == pytest.approx(0.965, abs=0.01)
    assert [step["name"] for step in ovdeploy.inspect(bundle).steps] == ["export", "quantize"]


def test_a_stored_version_2_bundle_opens_whole():
    bundle = ovdeploy.Bundle(FIXTURES / "bundle-v2.ov")
    assert_kept(json.loads((bundle.path / "manifest.json").read_text()), json.loads(bundle.manifest.to_text()))
    purple = np.full((9, 9, 3), (255, 0, 255), np.uint8)
    assert ovdeploy.Predictor(bundle).predict(purple).labels == ("red", "blue")


def test_a_stored_version_2_detector_opens_whole():
    bundle = ovdeploy.Bundle(FIXTURES / "bundle-v2-detector.ov")
    assert_kept(json.loads((bundle.path / "manifest.json").read_text()), json.loads(bundle.manifest.to_text()))
    pixels = np.zeros((64, 128, 3), np.uint8)
    pixels[:32, 32:64, 2] = 255
    prediction = ovdeploy.Predictor(bundle).predict(pixels)
    assert (prediction.labels, prediction.boxes) == (("blue",), ((32, 0, 64, 32),))


@pytest.mark.parametrize("name", ["model.bin", "model.xml"])
def test_a_swapped_file_of_the_same_size_is_refused_by_name(bundle_copy, name):
    content = bytearray((bundle_copy / name).read_bytes())
    content[len(content) // 2] ^= 1
    (bundle_copy / name).write_bytes(content)
    with pytest.raises(ovdeploy.InputError, match=f"{name} is not the file"):
        ovdeploy.Predictor(bundle_copy)


@pytest.mark.parametrize("root", ['net name="a" version="7"', "Net version='2' batch='1'"])
def test_an_old_ir_is_called_old_even_without_its_weights(root):
    Path("old.xml").write_text(f'<?xml version="1.0"?>\n<{root}><layers><layer type="Const"/></layers></{root[:3]}>')
    for verb in (ovdeploy.export, ovdeploy.Predictor, ovdeploy.inspect):
        with pytest.raises(ovdeploy.InputError, match=r"old IR, of version [27]\..*Export again"):
            verb("old.xml")
    assert [path.name for path in Path().iterdir()] == ["old.xml"]


def test_a_newer_format_asks_for_an_upgrade(bundle_copy):
    change_manifest(bundle_copy, format_version=99)
    with pytest.raises(ovdeploy.InputError, match=r"format version 99.*Upgrade"):
        ovdeploy.Bundle(bundle_copy)


@pytest.mark.parametrize(
    "change",
    [
        {"signature": 3},
        {"hashes": {"../secret": "0"}},
        {"format": "other"},
        {"preprocessing": {"kind": "image", "std": [0]}},
    ],
)
def test_a_damaged_manifest_is_named(bundle_copy, change):
    change_manifest(bundle_copy, **change)
    with pytest.raises(ovdeploy.InputError, match=r"manifest\.json cannot be read"):
        ovdeploy.Bundle(bundle_copy)


@pytest.mark.parametrize("name", ["model.xml", "model.onnx"])
def test_a_file_that_is_no_model_is_named(name):
    Path(name).write_text("hello")
    with pytest.raises(ovdeploy.InputError, match=f"cannot read {name}"):
        ovdeploy.Bundle(name)


def test_a_bundle_is_found_after_a_change_of_folder(bundle_copy, monkeypatch, tmp_path_factory):
    bundle = ovdeploy.Bundle(bundle_copy)
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    assert ovdeploy.Predictor(bundle).run(np.zeros((1, 3, 16, 16), "f"))
