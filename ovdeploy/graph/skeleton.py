"""Takes a graph apart into its large constants and the rest, so that it is quick to hash and small to keep."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.signature import Array

# Shapes are worked out from the values of small constants, so those stay.
_LARGE_BYTES = 4096
_WEIGHT_TYPES = (ov.Type.f32, ov.Type.f16, ov.Type.i8, ov.Type.u8)


def graph_content(model: ov.Model) -> tuple[dict[str, Array], list[Array]]:
    """Return arrays that hold all that a graph is made of, to be hashed. They are valid while the graph lives."""
    return skeleton_of(model, model), [node.data for node in _large_constants(model).values()]


def skeleton_of(model: ov.Model, source: ov.Model) -> dict[str, Array]:
    """Return the two files of a graph's IR, as bytes, without the large constants that `source` has too.

    Each of those becomes an input of the same name.
    """
    skeleton = model.clone()
    shared = _large_constants(source)
    for name, node in _large_constants(skeleton).items():
        if name in shared and _are_equal(node, shared[name]):
            stand_in = opset13.parameter(node.get_output_shape(0), node.get_element_type())
            stand_in.set_friendly_name(name)
            _give_readers(node, stand_in)
            skeleton.add_parameters([stand_in])
    with tempfile.TemporaryDirectory() as folder:
        files = {"xml": Path(folder, "graph.xml"), "bin": Path(folder, "graph.bin")}
        ov.serialize(skeleton, files["xml"], files["bin"])
        return {name: np.fromfile(file, np.uint8) for name, file in files.items()}


def from_skeleton(skeleton: Mapping[str, Array], source: ov.Model) -> ov.Model:
    """Return the graph that `skeleton_of` took apart. It must have had as many inputs as `source` has."""
    weights = ov.Tensor(ov.Type.u8, [skeleton["bin"].size])
    weights.data[:] = skeleton["bin"]
    model = ov.Core().read_model(skeleton["xml"].tobytes(), weights)
    # These share their values with the source's. The rest of the clone is gone at once, so nothing else reads them.
    shared = _large_constants(source.clone())
    for stand_in in model.get_parameters()[len(source.inputs) :]:
        _give_readers(stand_in, shared[stand_in.get_friendly_name()])
        model.remove_parameter(stand_in)
    model.validate_nodes_and_infer_types()
    return model


def _large_constants(model: ov.Model) -> dict[str, ov.Node]:
    """Return the graph's large constants by name. Of several with one name, it is the last to be used."""
    return {
        node.get_friendly_name(): node
        for node in model.get_ordered_ops()
        if node.get_type_name() == "Constant"
        and node.get_element_type() in _WEIGHT_TYPES
        and node.get_byte_size() > _LARGE_BYTES
    }


def _are_equal(first: ov.Node, second: ov.Node) -> bool:
    """Return whether two constants have the same values. A clone shares its memory, which tells that at once."""
    one, other = first.data, second.data
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return bool(one.ctypes.data == other.ctypes.data or np.array_equal(one, other))


def _give_readers(old: ov.Node, new: ov.Node) -> None:
    for port in old.output(0).get_target_inputs():
        port.replace_source_output(new.output(0))
