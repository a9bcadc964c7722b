"""A bundle holds no sample, and no path or name from the data or the machine."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import openvino as ov
import pytest
import torch

import ovdeploy
import tiny
from ovdeploy.bundle.hashes import file_hash
from ovdeploy.bundle.shareable import NOT_STORED, shareable_recipe, shareable_step
from ovdeploy.config.recipes import IN_PYTHON, as_recipe

FIXTURES = Path(__file__).parents[1] / "fixtures"
SECRET = "okapi"
EASY = {"drop": 0.5, "confidence": 0.5}


def files_with_the_secret(*folders):
    files = [file for folder in folders for file in Path(folder).rglob("*") if file.is_file()]
    assert files
    return [file.name for file in files if SECRET.encode() in file.read_bytes()]


@pytest.fixture
def private_images():
    folder = tiny.write_folder(Path(f"{SECRET}_ward"), *tiny.pictures(90, seed=3))
    for file in list(folder.rglob("*.png")):
        file.rename(file.with_name(f"{SECRET}_{file.name}"))
    (folder / "red" / f"{SECRET}_broken.png").write_bytes(b"not a picture")
    return folder


@pytest.fixture
def private_bundle(checkpoint, private_images):
    Path(f"{SECRET}_run").mkdir()
    weights = shutil.copy(checkpoint, f"{SECRET}_run/{SECRET}.pth")
    options = {"arch": tiny.ARCH, "input_shape": tiny.SHAPE, "labels": tiny.CLASSES, "skip_bad": True}
    return ovdeploy.export(weights, data=private_images, output="out/m.ov", **options)


@pytest.fixture
def old_bundle(bundle_copy, images):
    """Names the secret wherever a bundle of 0.3.0 could."""
    shutil.copytree(images, f"{SECRET}_data")
    proto = onnx.load(bundle_copy / "model.onnx")
    onnx.helper.set_model_props(proto, {"description": f"trained on /home/{SECRET}/data.yaml"})
    onnx.save(proto, bundle_copy / "model.onnx")
    xml = bundle_copy / "model.xml"
    head, end, tail = xml.read_text().rpartition("</rt_info>")
    xml.write_text(f'{head}<framework><author value="{SECRET}" /></framework>{end}{tail}')
    stored = json.loads((bundle_copy / "manifest.json").read_text())
    del stored["id"], stored["original"]
    stored["data"], stored["source"]["path"] = f"../{SECRET}_data", f"../{SECRET}.pth"
    stored["steps"][0]["warnings"] = [f"Skipped 1 unreadable image(s): {SECRET}.png."]
    stored["hashes"] = {name: file_hash(bundle_copy / name) for name in stored["hashes"]}
    (bundle_copy / "manifest.json").write_text(json.dumps(stored))
    assert len(files_with_the_secret(bundle_copy)) == 3
    return bundle_copy


def test_export_and_quantize_store_no_names_and_this_machine_still_knows_them(private_bundle, private_images):
    result = ovdeploy.quantize(private_bundle, skip_bad=True, **EASY)
    assert result.samples and SECRET in " ".join(result.warnings)
    assert files_with_the_secret("out") == []
    step = ovdeploy.Bundle("out/m.int8.ov").manifest.steps[-1]
    assert step["warnings"] == list(result.warnings) and step["recipe"]["data"] == f"../../{private_images}"
    stored = json.loads(Path("out/m.int8.ov/manifest.json").read_text())["steps"][-1]
    assert stored["warning_count"] == len(result.warnings)
    assert (stored["recipe"]["drop"], stored["recipe"]["data"], stored["metric"]) == (0.5, NOT_STORED, "top1")


def test_a_pruned_bundle_and_its_checkpoint_store_no_names(private_bundle):
    result = ovdeploy.prune(private_bundle, ratio=0.25, arch=tiny.ARCH, skip_bad=True, drop=1.0, confidence=0.5)
    assert result.checkpoint.parent == Path("out") and files_with_the_secret("out") == []


def test_another_machine_is_told_what_to_name(private_bundle, monkeypatch, tmp_path):
    monkeypatch.setenv("OVDEPLOY_CACHE_DIR", str(tmp_path / "other cache"))
    with pytest.raises(ovdeploy.InputError, match="--data"):
        ovdeploy.evaluate(private_bundle.path)
    with pytest.raises(ovdeploy.InputError, match="Name it as MODEL"):
        ovdeploy.prune(private_bundle.path, ratio=0.25, arch=tiny.ARCH)


def test_the_data_is_found_after_the_bundle_or_the_whole_project_has_moved(checkpoint, images):
    shutil.copytree(images, "project/val")
    ovdeploy.export(checkpoint, arch=tiny.ARCH, input_shape=tiny.SHAPE, data="project/val", output="project/m.ov")
    shutil.copytree("project/m.ov", "far/away/m.ov")
    assert ovdeploy.evaluate("far/away/m.ov").samples == 240
    Path("project").rename("renamed")
    assert ovdeploy.evaluate("renamed/m.ov").samples == 240


def test_a_cache_that_cannot_be_written_does_not_stop_an_export(model, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("OVDEPLOY_CACHE_DIR", "file/cache")
    assert ovdeploy.export(model, input_shape=tiny.SHAPE).manifest.steps[0]["parity"]["passed"]


def test_the_notes_in_an_onnx_file_and_an_ir_are_not_passed_on(bundle):
    proto = onnx.load(bundle.path / "model.onnx")
    onnx.helper.set_model_props(proto, {"author": SECRET})
    for part in (proto, proto.graph, proto.graph.node[0], proto.graph.input[0], proto.graph.initializer[0]):
        part.doc_string = f"/home/{SECRET}/train.py"
    proto.graph.name = SECRET
    onnx.save(proto, f"{SECRET}.onnx")
    graph = bundle.read_model()
    graph.set_friendly_name(SECRET)
    graph.set_rt_info(f"/home/{SECRET}/m.onnx", ["conversion_parameters", "input_model"])
    ov.save_model(graph, f"{SECRET}.xml", compress_to_fp16=False)
    ovdeploy.export(f"{SECRET}.onnx", output="out/a.ov")
    ovdeploy.export(f"{SECRET}.xml", output="out/b.ov")
    ovdeploy.quantize(f"{SECRET}.onnx", weights_only=True, output="out/c.ov")
    assert files_with_the_secret("out") == []


@pytest.mark.parametrize("form", ["ir", "onnx"])
def test_what_is_made_from_an_old_bundle_does_not_inherit_its_names(old_bundle, form):
    assert ovdeploy.quantize(old_bundle, format=form, output="out/q.ov", **EASY).samples
    assert files_with_the_secret("out") == []


def test_clean_leaves_an_old_bundle_its_answers_and_its_default_data(old_bundle, cli):
    inputs = torch.rand(2, 3, 16, 16).numpy()
    weights, answers = file_hash(old_bundle / "model.bin"), ovdeploy.Predictor(old_bundle)(inputs)
    assert cli("clean", old_bundle, "--json").json["cleaned"] == [str(old_bundle)]
    assert files_with_the_secret(old_bundle) == [] and file_hash(old_bundle / "model.bin") == weights
    np.testing.assert_array_equal(ovdeploy.Predictor(old_bundle)(inputs), answers)
    assert ovdeploy.evaluate(old_bundle).samples == 240


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("*.ov")), ids=lambda path: path.name)
def test_clean_keeps_how_a_stored_bundle_is_used(fixture):
    before = ovdeploy.Bundle(fixture).manifest
    after = ovdeploy.Bundle(ovdeploy.clean(shutil.copytree(fixture, "old.ov")))
    for name in ("signature", "task", "preprocessing", "labels", "decoder", "exits", "precision", "modules"):
        assert getattr(after.manifest, name) == getattr(before, name)
    for name, graph in ovdeploy.Bundle(fixture).read_graphs().items():
        assert len(after.read_graphs()[name].get_ops()) == len(graph.get_ops())


def test_clean_refuses_a_damaged_bundle_and_other_folders(bundle_copy, images):
    (bundle_copy / "model.bin").write_bytes(b"swapped")
    with pytest.raises(ovdeploy.InputError, match="SHA-256"):
        ovdeploy.clean(bundle_copy)
    with pytest.raises(ovdeploy.InputError, match="not a bundle or a checkpoint"):
        ovdeploy.clean(images)


def test_a_text_is_stored_only_where_it_is_listed():
    step = {
        "name": "optimize",
        "drop": 0.25,
        "a_later_field": {"text": SECRET, "count": 3},
        "changes": {"changed": 1, "samples": [{"name": SECRET, "before": SECRET}]},
        "candidates": [{"title": "INT8", "error": SECRET, "parameters": {"lr": 0.1, "optimizer": f"{SECRET}.py:f"}}],
    }
    assert shareable_step(step) == {
        "name": "optimize",
        "drop": 0.25,
        "a_later_field": {"text": None, "count": 3},
        "changes": {"changed": 1, "samples": []},
        "candidates": [{"title": "INT8", "error": None, "parameters": {"lr": 0.1}}],
    }


def test_a_recipe_keeps_its_settings_and_no_samples_columns_or_paths():
    assert as_recipe({"data": [["a text", 1]], "example": [0.5]}, str) == {"data": IN_PYTHON, "example": IN_PYTHON}
    kept = {"drop": 0.02, "metric": "f1", "ignore": ["blocks.1/*"], "arch": "timm:resnet18", "mean": [0.5]}
    private = {"data": [[1.5]], "group-by": SECRET, "loss": f"{SECRET}.py:f", "arch-arg": {"config": "/a/b.yaml"}}
    assert shareable_recipe(kept | private) == kept | dict.fromkeys(private, NOT_STORED)


def test_the_range_of_a_few_integers_does_not_give_the_example_away():
    bundle = ovdeploy.export(torch.nn.Embedding(9000, 4), torch.tensor([4711, 8123]), task="other")
    assert bundle.signature.inputs[0].value_range == (4096, 4096)
