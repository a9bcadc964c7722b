"""Drops residual blocks, x + f(x), from a graph."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.graph.nodes import reroute
from ovdeploy.graph.residuals import find_residuals


def without_blocks(model: ov.Model, dropped: Collection[int]) -> ov.Model:
    """A copy in which these of `find_residuals` pass x on as it is."""
    model = model.clone()
    for number, block in enumerate(find_residuals(model)):
        if number in dropped:
            # The sum stays in place if it is an output, whose name it carries.
            if any(port.get_node().get_type_name() == "Result" for port in block.add.output(0).get_target_inputs()):
                zero = opset13.constant(0, block.add.get_element_type())
                block.add.input(1 - block.skip_port).replace_source_output(zero.output(0))
            else:
                reroute(block.add.output(0).get_target_inputs(), block.skip)
    model.validate_nodes_and_infer_types()
    return model


def with_gates(model: ov.Model) -> ov.Model:
    """A copy with one more input: a factor for each block's f. So one compiled model can leave out any of them."""
    model = model.clone()
    blocks = find_residuals(model)
    gates = opset13.parameter([len(blocks)], np.float32, name="ovdeploy gates")
    for number, block in enumerate(blocks):
        port = block.add.input(1 - block.skip_port)
        gate = opset13.convert(opset13.gather(gates, number, 0), port.get_element_type())
        port.replace_source_output(opset13.multiply(port.get_source_output(), gate).output(0))
    model.add_parameters([gates])
    model.validate_nodes_and_infer_types()
    return model
