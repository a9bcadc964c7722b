"""The compile cache, and models that change on disk."""

import os
import shutil
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import graphs
from graphs import ROWS, answers
from ovdeploy import Bundle, InputError, Predictor
from ovdeploy.runtime import compile_cache
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine


@pytest.fixture
def model():
    return graphs.save_bundle(graphs.linear())


def is_cached_and_right(path, seed=0, **options):
    predictor = Predictor(path, **options)
    assert_allclose(predictor(ROWS[:1]), answers(ROWS[:1], seed), atol=1e-4)
    return predictor.settings["cached"]


def test_the_cache_is_on_by_default_and_follows_content_and_settings(model):
    assert [is_cached_and_right(model), is_cached_and_right(model)] == [False, True]
    assert is_cached_and_right(shutil.copytree(model, "moved.ov"))
    assert not is_cached_and_right(model, mode="throughput")
    assert not is_cached_and_right(model, cache=False)


def test_only_a_predictor_that_may_writes_to_the_cache(model, cache_folder):
    Engine(graphs.linear(), Bundle(model).signature, Settings())
    Predictor(model, cache=False)
    assert [is_cached_and_right(model, cache="own") for _ in range(2)] == [False, True]
    assert not cache_folder.exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda blob: blob[: len(blob) // 2] + bytes([blob[len(blob) // 2] ^ 1]) + blob[len(blob) // 2 + 1 :],
        lambda blob: blob[:-10],
        lambda blob: b"",
        lambda blob: blob.replace(b"compiled 3", b"compiled 4"),
    ],
    ids=["a flipped bit", "cut short", "empty", "a newer format"],
)
def test_a_damaged_cache_is_rebuilt(model, cache_folder, damage):
    Predictor(model)
    (entry,) = (cache_folder / "compiled").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [is_cached_and_right(model), is_cached_and_right(model)] == [False, True]


def test_a_cache_that_cannot_be_written_does_not_stop_the_model(model):
    Path("file").touch()
    assert not is_cached_and_right(model, cache="file/cache")


def test_the_cache_drops_what_was_used_longest_ago_and_nothing_foreign(model, monkeypatch):
    Path("own").mkdir()
    Path("own/notes.compiled").write_bytes(bytes(100_000))
    others = [graphs.save_bundle(graphs.linear(seed), f"{seed}.ov") for seed in (1, 2)]
    for path in (model, others[0]):
        Predictor(path, cache="own")
    for entry, size in compile_cache.entries_in(Path("own")):
        os.utime(entry, (0, 0))
        monkeypatch.setattr(compile_cache, "MAX_BYTES", size * 2.5)
    Predictor(model, cache="own")
    Predictor(others[1], cache="own")
    assert is_cached_and_right(model, cache="own")
    assert not is_cached_and_right(others[0], 1, cache="own")
    assert Path("own/notes.compiled").exists()


def test_new_weights_under_an_old_name_are_not_answered_from_the_cache():
    path = graphs.save_ir(graphs.linear())
    assert [is_cached_and_right(path), is_cached_and_right(path)] == [False, True]
    shutil.copy(graphs.save_ir(graphs.linear(1), "other.xml").with_suffix(".bin"), "model.bin")
    assert not is_cached_and_right(path, 1)


@pytest.mark.parametrize("is_warm", [False, True])
def test_another_models_weights_are_refused_by_name(model, is_warm):
    Predictor(model, cache=is_warm)
    shutil.copy(graphs.save_bundle(graphs.linear(1), "other.ov") / "model.bin", model)
    with pytest.raises(InputError, match=r"model\.bin is not the file that this bundle was made with"):
        Predictor(model)


def test_rewriting_the_files_in_place_does_not_disturb_a_running_process(model, cache_folder, script):
    program = """
        import gc, pathlib, sys, numpy as np, ovdeploy
        predictors = [ovdeploy.Predictor(path) for path in ("model.ov", "model.ov", "model.ov/model.xml")]
        assert predictors[1].settings["cached"]
        for file in [*pathlib.Path("model.ov").iterdir(), *pathlib.Path(sys.argv[1]).glob("*/*")]:
            file.write_bytes(b"")
        gc.collect()
        for predictor in predictors:
            print(*predictor(np.ones((1, 8), np.float32))[0], *predictor(np.ones((3, 8), np.float32))[2])
    """
    printed = [[float(word) for word in line.split()] for line in script(program, cache_folder)]
    assert_allclose(printed, [[*graphs.weights().sum(0)] * 2] * 3, atol=1e-4)


def test_a_replaced_bundle_serves_new_predictors_and_leaves_the_old_alone(model):
    old, opened = Predictor(model), Bundle(model)
    shutil.rmtree(model)
    graphs.save_bundle(graphs.linear(1))
    assert_allclose(old(ROWS), answers(ROWS), atol=1e-4)
    assert_allclose(Predictor(opened)(ROWS), answers(ROWS, 1), atol=1e-4)


def test_a_bundle_replaced_in_the_middle_of_loading_is_read_again(model, monkeypatch):
    newer, read_model = graphs.save_bundle(graphs.linear(1), "newer.ov"), Bundle.read_model

    def replacing_first(bundle):
        if newer.exists():
            shutil.rmtree(model)
            newer.rename(model)
        return read_model(bundle)

    monkeypatch.setattr(Bundle, "read_model", replacing_first)
    assert_allclose(Predictor(model)(ROWS), answers(ROWS, 1), atol=1e-4)
