"""A transform from outside the package, in a module that worker processes can import."""

from dataclasses import dataclass

import numpy as np
from openvino import opset13

from ovdeploy.graph.nodes import constant_values
from ovdeploy.settings.fields import setting
from ovdeploy.transforms.base import Rewrite


@dataclass(frozen=True)
class TrimmedKernels(Rewrite):
    """Cuts the outer rings off every 9×9 kernel."""

    name = "trimmed-kernels"

    rings: int = setting(0, "The number of rings to cut off.", search=(1, 2, 3))

    def rewrite(self, graph, model, context):
        for node in graph.get_ops():
            if node.get_type_name() == "Convolution" and node.input_value(1).get_shape()[-1] == 9:
                kept = slice(self.rings, 9 - self.rings)
                weights = np.ascontiguousarray(constant_values(node.input_value(1).get_node())[..., kept, kept])
                pads = [4 - self.rings] * 2
                trimmed = opset13.convolution(node.input_value(0), weights, [1, 1], pads, pads, [1, 1])
                trimmed.set_friendly_name(node.get_friendly_name())
                node.output(0).replace(trimmed.output(0))
        return graph
