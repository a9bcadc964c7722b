import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import ovdeploy
import tiny
import tiny_text
from cases import with_outliers
from ovdeploy.compression.session import CompressionSession
from ovdeploy.runtime.builds import default_precision
from ovdeploy_cli.main import run
from planted import with_cancelling_weights
from timings import at_rates, steadied


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OVDEPLOY_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        # No test may pass on what another has computed. Those of reuse turn it on, each in a folder of its own.
        patch.setenv("OVDEPLOY_REUSE_GB", "0")
        yield


@pytest.fixture(scope="session", autouse=True)
def _brief_timings():
    """No test rests on a measured speed, and the usual timings would outlast a tiny model's whole job."""
    timings = CompressionSession.timings

    def brief(self, bundles, _, *mode):
        # So short a timing is always noisy, and would be taken again.
        return [steadied(timing) for timing in timings(self, bundles, 0.01, *mode)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CompressionSession, "timings", brief)
        patch.setattr("ovdeploy.search.study.selection.FINAL_SECONDS", 0.01)
        yield


def _answer_default_precision(patch, answer):
    modules = ("benchmarking.measuring", "benchmarking.preview", "compression.inputs", "runtime.arithmetic")
    for module in (*modules, "search.study.fixed"):
        patch.setattr(f"ovdeploy.{module}.default_precision", answer)


@pytest.fixture(scope="session", autouse=True)
def _fp32_by_default():
    """A CPU that prefers BF16 changes rows, messages and last digits. Tests see that only with `own_default`."""

    def never_bf16(device):
        precision = default_precision(device)
        return "f32" if precision == "bf16" else precision

    with pytest.MonkeyPatch.context() as patch:
        _answer_default_precision(patch, never_bf16)
        yield


@pytest.fixture
def own_default(monkeypatch):
    """Lets the CPU, real or fake, prefer BF16, as it does in any other process."""
    _answer_default_precision(monkeypatch, default_precision)


@pytest.fixture
def scripted_speeds(monkeypatch):
    """Takes a function from a bundle to its calls a second in each round, which then stands in for the clock."""

    def script(rates_of):
        monkeypatch.setattr(
            CompressionSession, "timings", lambda _, bundles, *rest: [at_rates(*rates_of(b)) for b in bundles]
        )

    return script


@pytest.fixture
def slow_multiplying(monkeypatch):
    """As in a real model. A tiny one spends its time on starting kernels, so a mild reduction is not worth a trial."""
    monkeypatch.setattr("ovdeploy.graph.cost._FLOAT_MULTIPLY_ADDS", 1000)


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """Holds what several tests read and none changes."""
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="session")
def model():
    return tiny.trained()


@pytest.fixture(scope="session")
def checkpoint(store, model):
    torch.save(model.state_dict(), store / "tiny.pth")
    return store / "tiny.pth"


@pytest.fixture(scope="session")
def images(store):
    return tiny.write_folder(store / "images", *tiny.pictures(240, seed=1))


@pytest.fixture(scope="session")
def train_images(store):
    return tiny.write_folder(store / "train", *tiny.pictures(96, seed=2))


@pytest.fixture(scope="session")
def bundle(store, checkpoint):
    return ovdeploy.export(
        checkpoint,
        arch=tiny.ARCH,
        input_shape=tiny.SHAPE,
        labels=tiny.CLASSES,
        task="classification",
        output=store / "tiny.ov",
    )


@pytest.fixture(scope="session")
def outlier_bundle(store, model):
    """The same function as `bundle`, with a channel in blocks.1 that ruins INT8 with one range for all channels."""
    planted = tiny.TinyNet().eval()
    planted.load_state_dict(with_outliers(model.state_dict(), 4096, ("blocks.1",)))
    return ovdeploy.export(
        planted, input_shape=tiny.SHAPE, labels=tiny.CLASSES, task="classification", output=store / "outlier.ov"
    )


@pytest.fixture(scope="session")
def stubborn_bundle(store, model):
    """Calibration can meet a budget on this only by leaving its blocks in float."""
    torch.save(with_cancelling_weights(model.state_dict(), 20000, ("blocks.0", "blocks.1")), store / "stubborn.pth")
    return ovdeploy.export(
        store / "stubborn.pth",
        arch=tiny.ARCH,
        input_shape=tiny.SHAPE,
        labels=tiny.CLASSES,
        task="classification",
        output=store / "stubborn.ov",
    )


@pytest.fixture(scope="session")
def quantized(store, bundle, images):
    return ovdeploy.quantize(bundle, images, confidence=0.5, output=store / "tiny.int8.ov")


@pytest.fixture
def bundle_copy(bundle):
    return Path(shutil.copytree(bundle.path, "copy.ov"))


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capfd):
    """Runs the command line in this process, which saves importing torch each time."""

    def call(*arguments):
        capfd.readouterr()
        status = run([str(argument) for argument in arguments])
        return Outcome(status, *capfd.readouterr())

    return call


@pytest.fixture(scope="session")
def command():
    """The installed command."""
    return shutil.which("ovdeploy", path=Path(sys.executable).parent)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("OVDEPLOY_DATA"):
        pytest.skip("needs real data: set OVDEPLOY_DATA, as CONTRIBUTING.md describes")
    return REAL_DATA


REAL_DATA = Path(os.environ.get("OVDEPLOY_DATA", "")).resolve()


@pytest.fixture(scope="session")
def hub(real_data):
    """Skips unless a model can be had from the hub. Without real data, tests do not touch the network."""
    from huggingface_hub import hf_hub_download

    def require(name):
        try:
            hf_hub_download(name, "model.safetensors")
        except Exception as error:
            pytest.skip(f"needs the hub model {name}: {type(error).__name__}")
        return name

    return require


@pytest.fixture(scope="session")
def text_folder(store):
    return tiny_text.save(store / "text")


@pytest.fixture(scope="session")
def text_bundle(store, text_folder):
    return ovdeploy.export(text_folder, output=store / "text.ov")


@pytest.fixture(scope="session")
def detector(store):
    options = {"input_shape": (1, 3, 32, 32), "interpolation": "nearest", "labels": ["none", "red", "green"]}
    return ovdeploy.export(tiny.PatchDetector(), output=store / "detector.ov", **options)


@pytest.fixture(scope="session")
def segmenter(store):
    options = {"input_shape": (1, 3, 32, 32), "interpolation": "nearest", "labels": ["red", "green", "blue"]}
    return ovdeploy.export(tiny.colour_segmenter(), output=store / "segmenter.ov", task="segmentation", **options)


@pytest.fixture(scope="session")
def enlarger(store):
    return ovdeploy.export(tiny.upscaler(), input_shape="1,3,?,?", output=store / "enlarger.ov")


def pytest_configure(config):
    """pytest-xdist's processes inherit this. Tiny models gain nothing from threads, whose spinning slows the others."""
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture
def all_threads(monkeypatch):
    """For a test of how threads are shared out, which would pass by itself where torch has only one."""
    before = torch.get_num_threads()
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    torch.set_num_threads(os.cpu_count())
    yield
    torch.set_num_threads(before)
