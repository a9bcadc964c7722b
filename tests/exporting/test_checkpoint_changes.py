"""A default never stands for old weights, and a default name never replaces another checkpoint's output."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch

import ovdeploy
import tiny
from ovdeploy.compression import publishing

TINY = {"arch": tiny.ARCH, "input_shape": tiny.SHAPE}
CHANGED = "has changed since .* so the bundle has the old weights"


def train(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(tiny.TinyNet().state_dict(), path)
    return path


def lose_the_cache(monkeypatch):
    monkeypatch.setenv("OVDEPLOY_CACHE_DIR", str(Path("new cache").absolute()))


@pytest.mark.parametrize("has_record", [True, False])
def test_no_verb_takes_the_bundle_of_a_retrained_checkpoint_by_default(has_record, images, monkeypatch, cli):
    ovdeploy.export(train("model.pth"), **TINY)
    if not has_record:
        lose_the_cache(monkeypatch)
    assert ovdeploy.inspect().model == "model.ov"
    train("model.pth")
    for verb in ("quantize", "finetune", "prune", "optimize", "evaluate", "sensitivity", "benchmark", "inspect"):
        done = cli(verb, "--data", images)
        assert done.status == 2 and "model.pth has changed since model.ov" in done.err, verb
    with pytest.raises(ovdeploy.InputError, match="has changed since"):
        ovdeploy.prune("model.ov", ratio=0.25, arch=tiny.ARCH)
    assert ovdeploy.quantize("model.ov", weights_only=True).bundle


def test_a_bundle_that_only_the_settings_file_names_is_a_default_too(cli):
    ovdeploy.export(train("model.pth"), **TINY)
    Path("ovdeploy.toml").write_text('model = "model.ov"\n')
    assert cli("inspect").status == 0
    train("model.pth")
    assert "has changed since" in cli("quantize", "--weights-only").err
    assert cli("inspect", "model.ov").status == 0


def test_a_pruned_bundle_is_as_old_as_the_checkpoint_that_it_was_pruned_from():
    ovdeploy.prune(train("model.pth"), ratio=0.25, drop=1.0, **TINY)
    assert ovdeploy.inspect().model == "model.pruned.ov"
    train("model.pth")
    with pytest.raises(ovdeploy.InputError, match=CHANGED):
        ovdeploy.quantize(weights_only=True)


def test_new_weights_in_a_hugging_face_folder_are_noticed_and_a_new_log_is_not(text_folder):
    folder = Path(shutil.copytree(text_folder, "bert"))
    ovdeploy.export(folder)
    (folder / "trainer_state.json").write_text("{}")
    assert ovdeploy.inspect().model == "bert.ov"
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    safetensors.torch.save_file({name: tensor * 2 for name, tensor in weights.items()}, folder / "model.safetensors")
    with pytest.raises(ovdeploy.InputError, match=CHANGED):
        ovdeploy.inspect()
    with pytest.raises(ovdeploy.InputError, match="has changed since"):
        ovdeploy.prune("bert.ov", ratio=0.25)


@pytest.mark.parametrize(("graph", "weights"), [("net.onnx", "weights.data"), ("net.xml", "net.bin")])
def test_new_weights_beside_a_graph_are_noticed(bundle, graph, weights):
    onnx.save(onnx.load(bundle.path / "model.onnx"), "net.onnx", save_as_external_data=True, location="weights.data")
    for suffix in (".xml", ".bin"):
        shutil.copy(bundle.path / f"model{suffix}", f"net{suffix}")
    ovdeploy.export(graph)
    assert ovdeploy.inspect().model == "net.ov"
    (np.fromfile(weights, np.uint8) ^ 1).tofile(weights)
    with pytest.raises(ovdeploy.InputError, match=CHANGED):
        ovdeploy.inspect()


def test_export_replaces_only_its_own_checkpoint_s_bundle(monkeypatch, model):
    first = ovdeploy.export(train("runs/a/best.pth"), **TINY).fingerprint
    with pytest.raises(ovdeploy.InputError, match=r"best.ov was made from .*a.best.pth.* -o"):
        ovdeploy.export(train("runs/b/best.pth"), **TINY)
    assert ovdeploy.Bundle("best.ov").fingerprint == first
    assert ovdeploy.export(train("runs/a/best.pth"), **TINY).fingerprint != first
    lose_the_cache(monkeypatch)
    with pytest.raises(ovdeploy.InputError, match="another model"):
        ovdeploy.export("runs/b/best.pth", **TINY)
    ovdeploy.export("runs/a/best.pth", **TINY)
    ovdeploy.export("runs/b/best.pth", output="best.ov", **TINY)
    Path("best.ov").rename("model.ov")
    with pytest.raises(ovdeploy.InputError, match="was made from"):
        ovdeploy.export(model, input_shape=tiny.SHAPE)


def test_a_quantized_bundle_is_replaced_only_from_the_same_checkpoint():
    first = ovdeploy.quantize(train("runs/a/best.pth"), weights_only=True, **TINY).bundle
    with pytest.raises(ovdeploy.InputError, match="was made from"):
        ovdeploy.quantize(train("runs/b/best.pth"), weights_only=True, **TINY)
    with pytest.raises(ovdeploy.InputError, match="was made from"):
        ovdeploy.quantize(ovdeploy.export("runs/b/best.pth", **TINY), weights_only=True)
    retrained = ovdeploy.export(train("runs/a/best.pth"), output="best.ov", **TINY)
    second = ovdeploy.quantize(retrained, weights_only=True).bundle
    assert second.path == first.path and second.fingerprint != first.fingerprint


def test_pruned_weights_are_kept_even_after_their_bundle_has_gone():
    ovdeploy.prune(train("runs/a/best.pth"), ratio=0.25, drop=1.0, **TINY)
    result = ovdeploy.prune("runs/a/best.pth", ratio=0.5, drop=1.0, **TINY)
    shutil.rmtree(result.bundle.path)
    with pytest.raises(ovdeploy.InputError, match=r"best.pruned.safetensors was made from"):
        ovdeploy.prune(train("runs/b/best.pth"), ratio=0.25, drop=1.0, **TINY)


def test_a_default_name_that_another_run_takes_meanwhile_is_left_to_it(monkeypatch):
    write = publishing._write
    taken = []

    def after_another_run(session, *arguments):
        monkeypatch.setattr(publishing, "_write", write)
        taken.append(ovdeploy.quantize(train("runs/b/best.pth"), weights_only=True, **TINY).bundle)
        return write(session, *arguments)

    monkeypatch.setattr(publishing, "_write", after_another_run)
    with pytest.raises(ovdeploy.InputError, match="was made from"):
        ovdeploy.quantize(train("runs/a/best.pth"), weights_only=True, **TINY)
    assert ovdeploy.Bundle(taken[0].path).fingerprint == taken[0].fingerprint


def test_a_module_in_memory_replaces_its_own_pruned_output(model):
    sizes = [
        ovdeploy.prune(model, ratio=ratio, drop=1.0, input_shape=tiny.SHAPE).bundle.size_bytes for ratio in (0.1, 0.5)
    ]
    assert ovdeploy.Bundle("model.pruned.ov").size_bytes == sizes[1] < sizes[0]
