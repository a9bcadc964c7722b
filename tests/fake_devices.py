"""Stands in for what neither a test machine nor `make test-gpu` has: several GPUs, an NPU, and other CPUs.

What they are given to compile runs on the real CPU. The NPU follows the source of OpenVINO's NPU plugin.
"""

from dataclasses import dataclass

import numpy as np
import openvino as ov

from ovdeploy.graph.layers import weighted_layers
from ovdeploy.runtime import devices

Type = ov.properties.device.Type


@dataclass
class Device:
    name: str
    type: Type = Type.INTEGRATED
    capabilities: tuple = ("FP32", "BIN", "FP16", "INT8", "EXPORT_IMPORT")

    @property
    def properties(self):
        return {
            "FULL_DEVICE_NAME": self.name,
            "DEVICE_TYPE": self.type,
            "OPTIMIZATION_CAPABILITIES": list(self.capabilities),
            "RANGE_FOR_STREAMS": (1, 2),
        }


IRIS, ARC = Device("Intel Iris Xe (iGPU)"), Device("Intel Arc A770 (dGPU)", Type.DISCRETE)
NPU = Device("Intel AI Boost", capabilities=("FP16", "INT8", "EXPORT_IMPORT"))


class OnNpu:
    """A compiled model that says f16, and whose runtime model has no layers."""

    def __init__(self, compiled):
        self._compiled = compiled

    def __getattr__(self, name):
        return getattr(self._compiled, name)

    def get_property(self, name):
        return ov.Type.f16 if name == "INFERENCE_PRECISION_HINT" else self._compiled.get_property(name)

    def get_runtime_model(self):
        return ov.Model([ov.opset13.constant(0.0)], [])


class FakeCore:
    def __init__(self, monkeypatch, others):
        self._real, self._others, self.compiled = devices.core(), others, []
        self.available_devices = list(dict.fromkeys(["CPU", *others]))
        monkeypatch.setattr(devices, "core", lambda: self)

    def get_property(self, device, name):
        if device not in self._others:
            return self._real.get_property(device, name)
        facts = self._others[device].properties
        return dict.fromkeys(facts, "RO") if name == "SUPPORTED_PROPERTIES" else facts[name]

    def compile_model(self, model, device, properties):
        self.compiled.append((device, properties))
        if device == "NPU" and model.is_dynamic():
            raise RuntimeError("to_shape was called on a dynamic shape")
        return self._on_cpu(self._real.compile_model, model, device, properties)

    def import_model(self, blob, device, properties):
        return self._on_cpu(self._real.import_model, blob, device, properties)

    def _on_cpu(self, load, model, device, properties):
        if device == "NPU" and ("NUM_STREAMS" in properties or properties.get("INFERENCE_PRECISION_HINT") == "f32"):
            raise RuntimeError("Wrong value for property key")
        compiled = load(model, "CPU", properties | {"INFERENCE_PRECISION_HINT": "f32"})
        return OnNpu(compiled) if device == "NPU" else compiled


class InBf16(OnNpu):
    """A compiled model that says bf16."""

    def get_property(self, name):
        return ov.Type.bf16 if name == "INFERENCE_PRECISION_HINT" else self._compiled.get_property(name)

    def get_runtime_model(self):
        return self._compiled.get_runtime_model()


class Bf16Core(FakeCore):
    """A CPU that computes in BF16 unless it is told otherwise. It rounds the weights of float layers as one would."""

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch, {"CPU": Device("Xeon", capabilities=("FP32", "BF16", "INT8"))})

    def __getattr__(self, name):
        return getattr(self._real, name)

    def compile_model(self, model, device, properties):
        if properties.get("INFERENCE_PRECISION_HINT", "bf16") != "bf16":
            return super().compile_model(model, device, properties)
        rounded = model.clone()
        for layer in weighted_layers(rounded):
            weights = layer.input_value(1).get_node()
            if weights.get_type_name() == "Constant":
                values = ((weights.data.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
                layer.input(1).replace_source_output(ov.opset13.constant(values).output(0))
        return InBf16(super().compile_model(rounded, device, properties))
