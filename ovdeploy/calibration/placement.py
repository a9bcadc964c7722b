"""Moves, merges and removes some of the quantizers that NNCF placed, to suit OpenVINO's kernels."""

from __future__ import annotations

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.graph.gates import is_channel_factor
from ovdeploy.graph.layers import weighted_layers
from ovdeploy.graph.nodes import constant_nodes, consumers
from ovdeploy.graph.operators import INDEXING


def quantize_at_linear_layers(model: ov.Model) -> None:
    """Move each quantizer that reaches linear layers only through reshapes or indexing to just before those layers.

    Its channels are then the layers' input channels. A layer that reads a quantized embedding table gets a new
    quantizer, since NNCF gives it none and OpenVINO would run it in float. `model` is changed in place.
    """
    constant = constant_nodes(model)
    for layer in weighted_layers(model):
        source = layer.input_value(0)
        if not _is_linear(layer, constant) or source.get_node().get_type_name() not in INDEXING:
            continue
        readers = consumers(source.get_node())
        node = source.get_node()
        is_private = all(_is_linear(reader, constant) for reader in readers)
        while (before := node.input_value(0).get_node()).get_type_name() in INDEXING:
            node = before
            is_private = is_private and len(consumers(node)) == 1
        if before.get_type_name() != "FakeQuantize" or not (is_private or before.get_name() in constant):
            continue
        if before.get_name() not in constant:
            # Other readers keep the quantizer, such as the keys and values beside the class token's query.
            if len(consumers(before)) == 1:
                bypass(before)
            else:
                node.input(0).replace_source_output(before.input_value(0))
        quantizer = opset13.fake_quantize(source, *np.array([0, 1, 0, 1], np.float32), 256)
        quantizer.set_friendly_name(f"{layer.get_friendly_name()}/fq_input")
        for reader in (reader for reader in readers if _is_linear(reader, constant)):
            reader.input(0).replace_source_output(quantizer.output(0))
    model.validate_nodes_and_infer_types()


def share_quantizers(model: ov.Model) -> None:
    """Merge the quantizers of linear layers that read the same tensor into one.

    NNCF gives each layer its own where their input also goes on in float, as in BERT.
    """
    constant = constant_nodes(model)
    first = dict[ov.Output, ov.Node]()
    for node in model.get_ordered_ops():
        is_activation = node.get_type_name() == "FakeQuantize" and node.get_name() not in constant
        if is_activation and all(_is_linear(reader, constant) for reader in consumers(node)):
            shared = first.setdefault(node.input_value(0), node)
            for target in node.output(0).get_target_inputs():
                target.replace_source_output(shared.output(0))


def leave_gates_in_float(model: ov.Model) -> None:
    """Remove the quantizers on gates, which have one number for each channel, as in squeeze-and-excitation.

    Quantizing a gate saves no time, and a small value in it may scale a large map.
    """
    for node in model.get_ops():
        if node.get_type_name() == "FakeQuantize" and is_channel_factor(node):
            bypass(node)


def leave_single_rows_in_float(model: ov.Model) -> None:
    """Remove the quantizers on lookup tables that have one row, such as RoBERTa's token types.

    With one scale for a whole table, the CPU plugin may fail to compile.
    """
    constant = constant_nodes(model)
    for table in (node.input_value(0).get_node() for node in model.get_ops() if node.get_type_name() == "Gather"):
        if (
            table.get_type_name() == "FakeQuantize"
            and table.get_name() in constant
            and table.get_input_shape(0)[0] == 1
        ):
            bypass(table)


def _is_linear(node: ov.Node, constant: set[str]) -> bool:
    """Return whether `node` is a matrix product with quantized constant weights."""
    weights = node.input_value(1).get_node() if node.get_type_name() == "MatMul" else None
    return weights is not None and weights.get_name() in constant and weights.get_type_name() == "FakeQuantize"


def bypass(node: ov.Node) -> None:
    """Take a node out of the graph, by connecting its readers to its first input."""
    for target in node.output(0).get_target_inputs():
        target.replace_source_output(node.input_value(0))
