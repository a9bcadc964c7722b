"""The private part of OpenVINO that ovdeploy relies on."""

from __future__ import annotations

import openvino as ov
from openvino._offline_transformations import compress_quantize_weights_transformation


def store_weights_as_integers(model: ov.Model) -> None:
    """Fold each weight quantizer into INT8 constants. Without this the file stays as large as in FP32."""
    compress_quantize_weights_transformation(model)
