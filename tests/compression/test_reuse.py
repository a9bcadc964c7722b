"""A second run reuses what the first computed, gives the same result, and is never served anything stale."""

import dataclasses
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from openvino import opset13
from PIL import Image
from safetensors.torch import load_file, save_file

import ovdeploy
import tiny
from ovdeploy import reuse
from ovdeploy.calibration import fitting, statistics
from ovdeploy.calibration.planning import initial_config, normalised
from ovdeploy.config.defaults import as_bundle
from ovdeploy.data.dataset import Indexed
from ovdeploy.errors import InputError
from ovdeploy.evaluation import kept_outputs
from ovdeploy.exporting import from_torch
from ovdeploy.graph.skeleton import graph_content
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.tasks.samples import Sample


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("OVDEPLOY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("OVDEPLOY_REUSE_GB")
    return tmp_path / "cache" / "reuse"


@pytest.fixture
def work(monkeypatch):
    """The names of the slow steps that were really done."""
    done = set()

    def watch(owner, name):
        step = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **more: done.add(name) or step(*args, **more))

    for name in ("place_quantizers", "collect", "choose_ranges", "_fit_layer"):
        watch(fitting, name)
    watch(kept_outputs._Reusing, "_computed")
    watch(from_torch, "export_torch")
    return done


def outcome(result):
    return result.bundle.fingerprint, result.baseline, result.achieved, result.drop_bound, result.changes


def test_a_second_run_repeats_no_slow_step_and_gives_the_result_of_a_run_without_the_cache(
    bundle, images, quantized, work
):
    first = ovdeploy.quantize(bundle, images, confidence=0.5, output="first.ov")
    assert work == {"place_quantizers", "collect", "choose_ranges", "_fit_layer", "_computed"}
    work.clear()
    second = ovdeploy.quantize(bundle, images, confidence=0.5, drop=0.05, output="second.ov")
    assert not work
    assert outcome(first) == outcome(second) == outcome(quantized)


def test_changed_labels_images_and_settings_are_never_served_stale(bundle, images, work):
    shutil.copytree(images, "own")
    first = ovdeploy.quantize(bundle, "own", confidence=0.5, output="out.ov")
    for file in sorted(Path("own/blue").iterdir())[:8]:
        Image.fromarray(np.asarray(Image.open(file))[:, :, ::-1]).save(file)
    for file in sorted(Path("own/red").iterdir())[-8:]:
        file.rename(Path("own/green", file.name))
    changed = ovdeploy.quantize(bundle, "own", confidence=0.5, drop=0.2, output="out.ov")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OVDEPLOY_REUSE_GB", "0")
        assert outcome(changed) == outcome(ovdeploy.quantize(bundle, "own", confidence=0.5, drop=0.2, output="off.ov"))
    assert changed.baseline < first.baseline - 0.04
    wider = ovdeploy.quantize(bundle, "own", confidence=0.5, drop=0.2, target_device="vnni", output="out.ov")
    assert wider.bundle.manifest.full_range_weights and not changed.bundle.manifest.full_range_weights


def for_calibration(bundle):
    inputs = tiny.tensors(tiny.pictures(8, seed=3)[0])
    data = Indexed(8, lambda index: Sample({bundle.signature.inputs[0].name: inputs[index : index + 1]}))
    model = normalised(bundle.read_model())
    config = initial_config(model, frozenset(), "CPU", None)
    return model, data, config


def test_a_calibration_is_made_again_for_another_weight_and_shares_its_statistics_between_settings(bundle, work):
    model, data, config = for_calibration(bundle)
    fitting.Calibration(model, bundle.signature, data, config).fitted(config)
    work.clear()
    fitting.Calibration(model, bundle.signature, data, config).fitted(dataclasses.replace(config, ranges="MINMAX"))
    assert work == {"choose_ranges", "_fit_layer"}
    constants = [node for node in model.get_ops() if node.get_type_name() == "Constant"]
    largest = max(constants, key=lambda node: node.get_byte_size())
    changed = opset13.constant(np.nextafter(largest.data, np.float32(1)))
    changed.set_friendly_name(largest.get_friendly_name())
    largest.output(0).replace(changed.output(0))
    fitting.Calibration(model, bundle.signature, data, config).fitted(config)
    assert "collect" in work


@pytest.mark.parametrize("held_bytes", [0, 40_000])
def test_weights_are_rounded_alike_from_activations_that_were_held_or_computed_again(bundle, monkeypatch, held_bytes):
    monkeypatch.setenv("OVDEPLOY_REUSE_GB", "0")
    model, data, config = for_calibration(bundle)
    config = dataclasses.replace(config, gptq=True)

    def content():
        graph = fitting.Calibration(model, bundle.signature, data, config).fitted(config).build()
        return reuse.content_key(graph_content(graph))

    all_held = content()
    monkeypatch.setattr(statistics, "_MOST_HELD_BYTES", held_bytes)
    assert content() == all_held


def test_an_export_is_reused_until_a_weight_or_an_option_changes(text_folder, work):
    shutil.copytree(text_folder, "own")

    def exported(**options):
        work.clear()
        with as_bundle("own", options) as found:
            return found.manifest.hashes, found.manifest.labels, bool(work)

    hashes, labels, _ = exported()
    assert exported() == (hashes, labels, False)
    weights = load_file("own/model.safetensors")
    weights["classifier.bias"] += 1
    save_file(weights, "own/model.safetensors", {"format": "pt"})
    assert exported()[0]["model.bin"] != hashes["model.bin"]
    assert exported(labels=["no", "yes"])[1:] == (("no", "yes"), True)


def test_files_are_kept_in_parts_and_come_back_whole_or_not_at_all(cache, monkeypatch):
    monkeypatch.setattr(reuse, "_PART_BYTES", 1000)
    contents = {"large": os.urandom(2500), "empty": b"", "even": os.urandom(2000)}
    for name, content in contents.items():
        Path(name).write_bytes(content)
    reuse.keep_files(b"key", list(map(Path, contents)), "café")
    whole, broken = Path("whole"), Path("broken")
    whole.mkdir()
    broken.mkdir()
    assert reuse.restore_files(b"key", whole) == "café"
    assert {file.name: file.read_bytes() for file in whole.iterdir()} == contents
    reuse._file_for(reuse.content_key(b"key", "even", 1000)).unlink()
    assert reuse.restore_files(b"key", broken) is None and not list(broken.iterdir())


def test_the_export_of_the_users_own_code_is_not_kept(cache):
    Path("net.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(4, 2)\n")
    torch.save(torch.nn.Linear(4, 2).state_dict(), "net.pth")
    with as_bundle("net.pth", {"arch": "net.py:build", "input_shape": (1, 4)}):
        assert not cache.exists()


def test_outputs_are_reused_only_for_the_same_inputs_and_settings_and_not_if_they_are_large(bundle, work, monkeypatch):
    inputs = tiny.tensors(tiny.pictures(70, seed=3)[0])

    def is_computed(**settings):
        work.clear()
        engine = Engine(bundle.read_model(), bundle.signature, Settings(**settings))
        kept_outputs.keep_outputs_of_bundle(engine, bundle)
        feeds = [{bundle.signature.inputs[0].name: row[None]} for row in inputs]
        np.testing.assert_equal(list(kept_outputs.with_kept_outputs(engine).map(feeds)), list(engine.map(feeds)))
        return bool(work)

    assert [is_computed(), is_computed(), is_computed(mode="throughput")] == [True, False, True]
    inputs[69, 0, 0, 0] += 1
    monkeypatch.setattr(kept_outputs, "_MOST_BYTES_OF_A_CALL", 1)
    assert [is_computed(), is_computed()] == [True, True]


def test_different_facts_have_different_keys():
    zeros = np.zeros(4, np.int32)
    facts = [1, 1.0, True, "1", b"1", None, [1], [[1]], {1}, {1: None}, ("ab", "c"), ("a", "bc"), ([1], 2), ([1, 2],)]
    facts += [zeros, zeros.reshape(2, 2), zeros.view(np.float32), np.array(["a"]), np.array(["b"], object)]
    assert len({reuse.content_key(fact) for fact in facts}) == len(facts)
    assert reuse.content_key({"a": 1, "b": {2, 3}}) == reuse.content_key({"b": {3, 2}, "a": 1})
    with pytest.raises(TypeError, match="not known"):
        reuse.content_key(object())


def test_an_entry_shows_nothing_of_its_content_or_its_key(cache):
    key = reuse.content_key("a sample")
    reuse.keep(key, {"transcript": np.frombuffer(b"my secret words " * 50, np.uint8), "zeros": np.zeros(1000)})
    (file,) = cache.iterdir()
    stored = file.read_bytes()
    assert not any(part in stored for part in (b"secret", b"transcript", bytes(8), key))
    assert file.stem not in key.hex()
    assert reuse.load(key)["transcript"].tobytes().startswith(b"my secret")


def test_a_damaged_or_swapped_entry_is_made_again(cache):
    key, other = reuse.content_key(1), reuse.content_key(2)
    reuse.keep(other, {"a": np.arange(3)})
    (others,) = cache.iterdir()
    reuse.keep(key, {"a": np.arange(100)})
    (file,) = set(cache.iterdir()) - {others}
    whole = file.read_bytes()
    places = np.random.default_rng(0).integers(len(whole), size=20)
    flipped = [whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :] for place in places]
    for damaged in (b"", whole + b"x", others.read_bytes(), *(whole[:place] for place in places), *flipped):
        file.write_bytes(damaged)
        assert reuse.load(key) is None
    assert reuse.reused(key, lambda: {"a": np.arange(2)})["a"].tolist() == reuse.load(key)["a"].tolist() == [0, 1]


def test_the_entries_used_longest_ago_go_when_the_cache_is_full(cache, monkeypatch):
    monkeypatch.setenv("OVDEPLOY_REUSE_GB", "0.000035")
    keys = [reuse.content_key(number) for number in range(5)]
    for key in keys[:3]:
        reuse.keep(key, {"a": np.zeros(10_000, np.uint8)})
        for file in cache.iterdir():
            os.utime(file, (0, file.stat().st_mtime - 10))
    reuse.load(keys[0])
    reuse.keep(keys[3], {"a": np.zeros(10_000, np.uint8)})
    reuse.keep(keys[4], {"a": np.zeros(30_000, np.uint8)})
    assert [reuse.load(key) is not None for key in keys] == [True, False, True, True, False]
    assert reuse.kept_bytes() <= 35_000


def test_runs_at_the_same_time_get_the_right_arrays_while_entries_come_and_go(monkeypatch):
    monkeypatch.setenv("OVDEPLOY_REUSE_GB", "0.00003")

    def is_right(number):
        return (reuse.reused(reuse.content_key(number), lambda: {"a": np.full(1000, number)})["a"] == number).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, [number % 5 for number in range(200)]))


def test_it_can_be_turned_off_and_needs_no_writable_folder(cache, monkeypatch):
    key = reuse.content_key(1)
    reuse.keep(key, {"a": np.arange(3)})
    monkeypatch.setenv("OVDEPLOY_REUSE_GB", "0")
    reuse.keep(reuse.content_key(2), {})
    assert reuse.load(key) is None and len(list(cache.iterdir())) == 1
    monkeypatch.setenv("OVDEPLOY_REUSE_GB", "lots")
    with pytest.raises(InputError, match="number of gigabytes"):
        reuse.load(key)
    monkeypatch.delenv("OVDEPLOY_REUSE_GB")
    Path("file").touch()
    monkeypatch.setenv("OVDEPLOY_CACHE_DIR", "file/cache")
    assert reuse.reused(key, lambda: {"a": np.arange(2)})["a"].tolist() == [0, 1]
