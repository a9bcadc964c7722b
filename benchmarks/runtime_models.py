"""The models that runtime_targets.py measures, made once and kept in .cache."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import ovdeploy
from cases import ROOT, unpacked
from ovdeploy.bundle.encoder import Encoder

HUB_NAMES = {"ResNet-18": "resnet18.a1_in1k", "ResNet-50": "resnet50.a1_in1k"}
_ALL_NAMES = {**HUB_NAMES, "MobileNetV3-small": "mobilenetv3_small_100.lamb_in1k"}
FOLDER = ROOT / ".cache" / "runtime-models"
_CALIBRATION_IMAGES = 100


@dataclass(frozen=True)
class Models:
    data: Path

    @property
    def images(self) -> list[Path]:
        return sorted((unpacked(self.data, "imagenet-1000") / "imagenet-1000").glob("*/*.JPEG"))

    @property
    def photos(self) -> list[Path]:
        return sorted((unpacked(self.data, "coco-128") / "coco-128" / "images").iterdir())

    def fp32(self, name: str) -> Path:
        path = FOLDER / f"{_ALL_NAMES[name]}.ov"
        return path if path.exists() else ovdeploy.export(f"timm:{_ALL_NAMES[name]}", output=path).path

    def int8(self, name: str) -> Path:
        """Plain INT8, as ONNX Runtime's is. Only speed is measured, so a few images and a wide budget are enough."""
        path = FOLDER / f"{HUB_NAMES[name]}.int8.ov"
        if not path.exists():
            tensors = self._tensors(name, 2 * _CALIBRATION_IMAGES)
            ovdeploy.quantize(self.fp32(name), tensors, drop=0.5, max_trials=1, output=path)
        return path

    def onnx_int8(self, name: str) -> Path:
        """By ONNX Runtime's own recipe for x86: QDQ, unsigned activations, signed weights for each channel."""
        from onnxruntime.quantization import CalibrationDataReader, QuantType, quant_pre_process, quantize_static

        path = FOLDER / f"{HUB_NAMES[name]}.int8.onnx"
        if not path.exists():
            feeds = ({"x": row[None]} for row in self._tensors(name, _CALIBRATION_IMAGES // 4))

            class Reader(CalibrationDataReader):
                def get_next(self):
                    return next(feeds, None)

            prepared, draft = path.with_name("prepared.onnx"), path.with_name("draft.onnx")
            quant_pre_process(self.fp32(name) / "model.onnx", prepared, skip_symbolic_shape=True)
            quantize_static(prepared, draft, Reader(), per_channel=True, activation_type=QuantType.QUInt8)
            prepared.unlink()
            draft.rename(path)
        return path

    def _tensors(self, name: str, count: int) -> np.ndarray:
        encode, images = Encoder.of(ovdeploy.Bundle(self.fp32(name))), self.images
        return np.concatenate([encode(image).inputs["x"] for image in images[:: len(images) // count][:count]])
