"""The private parts of OpenVINO that ovdeploy relies on."""

from __future__ import annotations

import openvino as ov
from openvino._offline_transformations import compress_quantize_weights_transformation
from openvino._pyopenvino import InferRequest

# Called with (request, inputs, share_outputs, decode_strings), it gives a plain dict of the outputs in order.
# The public method wraps this in conversions that take a third of a small model's time.
native_infer = InferRequest.infer


def store_weights_as_integers(model: ov.Model) -> None:
    """Fold each weight quantizer into INT8 constants. Without this the file stays as large as in FP32."""
    compress_quantize_weights_transformation(model)
