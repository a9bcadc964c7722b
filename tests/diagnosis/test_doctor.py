from pathlib import Path

import pytest

import ovdeploy
from fake_devices import ARC, IRIS, FakeCore
from ovdeploy.diagnosis import machine
from ovdeploy.runtime.devices import saturates


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package's metadata ahead of the real ones on the path."""

    def metadata_only(name, version):
        folder = tmp_path / "site" / f"{name.replace('-', '_')}-{version}.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(folder.parent)

    return metadata_only


def findings(topic):
    return [finding for finding in ovdeploy.doctor().findings if finding.topic == topic]


def test_this_installation_is_well_and_every_remark_has_advice(cli):
    import openvino

    outcome = cli("doctor", "--json")
    assert (outcome.status, outcome.json["ok"]) == (0, True)
    assert openvino.get_version().startswith(outcome.json["versions"]["openvino"])
    cpu = outcome.json["devices"][0]
    assert (cpu["device"], "FP32" in cpu["precisions"], cpu["int8_saturates"]) == ("CPU", True, saturates("CPU"))
    assert all(finding["advice"] for finding in outcome.json["findings"] if finding["status"] != "ok")


def test_versions_that_do_not_fit_are_problems_with_their_cure(cli, install):
    for name, version in (("openvino", "2024.6.0"), ("openvino-dev", "2024.6.0"), ("torch", "2.1.0"), ("timm", "0.6")):
        install(name, version)
    outcome = cli("doctor")
    assert outcome.status == 3
    for text in ("and 2024.6.0 is installed", 'pip install "openvino<', "pip uninstall openvino-dev"):
        assert text in outcome.out
    assert "torchvision needs torch" in outcome.out
    assert "ovdeploy needs timm" in outcome.out


def test_gpus_are_listed_with_their_kind_and_precisions(monkeypatch):
    saturates("CPU")
    FakeCore(monkeypatch, {"GPU.0": ARC, "GPU.1": IRIS})
    assert [(one.device, one.integrated) for one in ovdeploy.doctor().devices[1:]] == [
        ("GPU.0", False),
        ("GPU.1", True),
    ]
    assert "--precision fp16 --device GPU.1" in findings("GPU.1")[1].advice


@pytest.mark.parametrize(("has_node", "advice"), [(False, "pass --device"), (True, "intel-opencl-icd")])
def test_an_intel_gpu_that_openvino_cannot_see_is_explained(monkeypatch, has_node, advice):
    FakeCore(monkeypatch, {})
    Path("drm/renderD128/device").mkdir(parents=True)
    Path("drm/renderD128/device/vendor").write_text("0x8086\n")
    if has_node:
        Path("renderD128").touch()
    monkeypatch.setattr(machine, "CARDS", Path("drm"))
    monkeypatch.setattr(machine, "CARD_NODES", Path())
    (finding,) = findings("GPU")
    assert "there is an Intel GPU" in finding.detail
    assert advice in finding.advice


def test_a_cache_that_cannot_be_written_is_noted(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("OVDEPLOY_CACHE_DIR", "file/cache")
    assert "cannot be written" in findings("cache")[0].detail
