"""Stands in for the GPUs and NPUs that a test machine lacks. What they are given to compile runs on the real CPU."""

from dataclasses import dataclass

import openvino as ov

from ovdeploy.runtime import devices

Type = ov.properties.device.Type


@dataclass
class Device:
    name: str
    type: Type = Type.INTEGRATED
    capabilities: tuple = ("FP32", "FP16", "INT8", "EXPORT_IMPORT")
    refuses: bool = False


IRIS, ARC = Device("Intel Iris Xe (iGPU)"), Device("Intel Arc A770 (dGPU)", Type.DISCRETE)
BROKEN = Device("Intel UHD (iGPU)", refuses=True)
NPU = Device("Intel AI Boost", capabilities=("FP16", "INT8"))


class FakeCore:
    def __init__(self, monkeypatch, others):
        self._real, self._others, self.compiled = devices.core(), others, []
        self.available_devices = list(dict.fromkeys(["CPU", *others]))
        monkeypatch.setattr(devices, "core", lambda: self)

    def get_property(self, device, name):
        if device not in self._others:
            return self._real.get_property(device, name)
        fake = self._others[device]
        facts = {
            "FULL_DEVICE_NAME": fake.name,
            "DEVICE_TYPE": fake.type,
            "OPTIMIZATION_CAPABILITIES": fake.capabilities,
        }
        return facts if name == "SUPPORTED_PROPERTIES" else facts[name]

    def compile_model(self, model, device, properties):
        if device in self._others and self._others[device].refuses:
            raise RuntimeError("[GPU] clBuildProgram failed")
        self.compiled.append((device, properties))
        return self._real.compile_model(model, "CPU", properties | {"INFERENCE_PRECISION_HINT": "f32"})

    def import_model(self, blob, device, properties):
        return self._real.import_model(blob, "CPU", properties)
