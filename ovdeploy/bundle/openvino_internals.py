"""Wraps the private parts of OpenVINO that ovdeploy relies on."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

import openvino as ov
from openvino._offline_transformations import apply_moc_transformations, compress_quantize_weights_transformation
from openvino._pyopenvino import InferRequest

# Called with (request, inputs, share_outputs, decode_strings), it gives a plain dict of the outputs in order.
# The public method wraps this in conversions that take a third of a small model's time.
native_infer = InferRequest.infer


def keep_in_f32(nodes: Iterable[ov.Node]) -> None:
    """Mark the nodes, in place, so that devices run them in FP32 and not in BF16 or FP16.

    The mark takes effect once the graph has been saved and read again. A node that gets fused with another may lose it.
    """
    # It goes in OpenVINO 2027.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        for node in nodes:
            node.get_rt_info()["precise_0"] = ""


def store_weights_as_integers(model: ov.Model) -> None:
    """Fold each weight quantizer into INT8 constants. Without this the file stays as large as in FP32."""
    compress_quantize_weights_transformation(model)


def fuse_operators(model: ov.Model) -> None:
    """Fuse a graph's operators in place, with the rewrites that `convert_model` applies and `read_model` does not."""
    apply_moc_transformations(model, cf=False)
