"""These tests run OpenVINO's GPU plugin: on an Intel GPU, or over PoCL through `make test-gpu`."""

import os

import pytest

from ovdeploy.runtime.devices import device_choices


@pytest.fixture(scope="session", autouse=True)
def gpu():
    device = device_choices("AUTO")[0]
    if device == "CPU":
        assert not os.environ.get("OVDEPLOY_NEEDS_GPU"), "OpenVINO does not see PoCL as a GPU"
        pytest.skip("needs an Intel GPU, or `make test-gpu`")
    return device


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OVDEPLOY_CACHE_DIR", str(tmp_path / "cache"))
