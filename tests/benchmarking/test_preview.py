"""`benchmark --preview` times a float model in each precision, and leaves nothing behind."""

from pathlib import Path

import pytest

import ovdeploy
import tiny
from ovdeploy.errors import InputError
from ovdeploy.runtime.builds import default_precision
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.loading import Loader

pytestmark = pytest.mark.usefixtures("own_default")
BRIEF = 0.02


def test_a_checkpoint_is_timed_in_each_precision_and_nothing_is_written(checkpoint, monkeypatch):
    monkeypatch.setenv("OVDEPLOY_CACHE_DIR", str(Path("cache").absolute()))
    monkeypatch.setenv("OVDEPLOY_REUSE_GB", "1")
    beside = set(checkpoint.parent.iterdir())
    result = ovdeploy.benchmark(checkpoint, preview=True, arch=tiny.ARCH, input_shape=tiny.SHAPE, seconds=BRIEF)
    rows = {row.model: row for row in result.results}
    first = result.results[0]
    assert first.model.endswith("(OpenVINO's default)") and first.speedup == 1
    assert first.inference_precision == default_precision("CPU")
    assert (rows["INT8"].kernel_precision, rows["INT8 weights"].kernel_precision) == ("int8", "fp32")
    assert rows["INT8"].size_bytes < first.size_bytes
    # Every export leaves a small record of where its checkpoint is.
    assert {path.parent.name for path in Path().rglob("*") if path.is_file()} <= {"records"}
    assert set(checkpoint.parent.iterdir()) == beside


def test_labelled_data_gives_a_preview_no_accuracy_and_the_default_is_not_tuned(cli, bundle, images, monkeypatch):
    monkeypatch.setenv("OVDEPLOY_CACHE_DIR", str(Path("cache").absolute()))
    Loader(bundle).tuning_file("CPU", Settings()).save(Settings(threads=1))
    assert ovdeploy.Predictor(bundle).settings["tuned"]
    shown = cli("benchmark", bundle, "--preview", "--data", images, "--seconds", BRIEF)
    assert shown.status == 0 and "INT8 weights" in shown.out
    assert "Accuracy was not measured" in shown.out and "top1" not in shown.out
    assert "tuned" not in shown.out


def test_what_cannot_be_previewed_is_refused(bundle, quantized):
    with pytest.raises(InputError, match="quantized already"):
        ovdeploy.benchmark(quantized.bundle, preview=True)
    with pytest.raises(InputError, match="one float model"):
        ovdeploy.benchmark(bundle, bundle, preview=True)
    with pytest.raises(InputError, match="Leave out --tune"):
        ovdeploy.benchmark(bundle, preview=True, tune=True)
