"""Ultralytics' files. benchmarks/decoders.py tries them with the package itself, which is no dependency."""

import sys
import types
from pathlib import Path

import onnx
import openvino as ov
import pytest
import torch
from torch import nn

import ovdeploy
import tiny_heads
from ovdeploy.checkpoints.ultralytics_metadata import metadata_from

NAMES = {0: "red", 1: "green", 2: "sky blue"}
PHOTO = tiny_heads.photo([(2, (16, 32, 96, 160))])


def as_onnx(family, **recorded):
    torch.onnx.export(tiny_heads.Head(family), torch.rand(1, 3, 64, 96), "best.onnx", dynamo=False)
    model = onnx.load("best.onnx")
    onnx.helper.set_model_props(
        model, {key: str(value) for key, value in {"names": NAMES, "stride": 32, **recorded}.items()}
    )
    onnx.save(model, "best.onnx")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "recorded"),
    [
        ("yolov8", {"task": "detect", "imgsz": [64, 96], "end2end": False}),
        ("end-to-end", {"task": "detect", "imgsz": [64, 96], "args": {"nms": True}}),
        ("yolov5", {}),
    ],
)
def test_an_onnx_export_is_used_as_it_is(family, recorded):
    as_onnx(family, **recorded)
    (prediction,) = ovdeploy.predict("best.onnx", PHOTO).predictions
    assert prediction.labels == ("sky blue",) and prediction.boxes[0] == pytest.approx((16, 32, 96, 160), abs=4)


@pytest.mark.filterwarnings("ignore")
def test_an_openvino_export_opens_by_its_folder():
    as_onnx("yolov8")
    ov.save_model(ov.convert_model("best.onnx"), "best_openvino_model/best.xml")
    metadata = "task: detect\nstride: 32\nimgsz:\n- 64\n- 96\n"
    metadata += "names:\n  0: red\n  1: 'no'\n  2: sky blue\nargs:\n  nms: false\n"
    Path("best_openvino_model/metadata.yaml").write_text(metadata, encoding="utf-8")
    manifest = ovdeploy.export("best_openvino_model").manifest
    assert (manifest.labels, manifest.decoder.name) == (("red", "no", "sky blue"), "yolov8")
    assert (manifest.preprocessing.size, manifest.preprocessing.letterbox) == ((64, 96), "centre")


def test_rt_detr_was_trained_on_stretched_images():
    metadata = metadata_from({"names": NAMES, "imgsz": [640, 640], "head": "RTDETRDecoder"})
    assert (metadata.decoder, metadata.preprocessing.letterbox) == ("rt-detr", None)


def test_a_checkpoint_without_the_package_names_it_and_the_other_way(monkeypatch):
    kind = type("DetectionModel", (nn.Linear,), {"__module__": "ultralytics.nn.tasks"})
    with monkeypatch.context() as saving:
        for name in ("ultralytics", "ultralytics.nn", "ultralytics.nn.tasks"):
            saving.setitem(sys.modules, name, types.SimpleNamespace(DetectionModel=kind))
        torch.save({"model": kind(2, 2), "epoch": -1}, "best.pt")
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    with pytest.raises(ovdeploy.InputError, match=r"pip install ultralytics .*AGPL.* ONNX or OpenVINO export"):
        ovdeploy.export("best.pt")
