"""`compare`: whether two forms of a model give the same outputs, and where they first diverge."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from ovdeploy.analysis.comparison import CompareResult, compare_forms
from ovdeploy.config.defaults import check_options
from ovdeploy.errors import InputError
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.runtime.onnx_session import OnnxSettings
from ovdeploy.settings.runtime import BackendSettings


def compare(
    first: Any,
    second: Any,
    *,
    data: Any = None,
    layers: bool = False,
    tolerance: float | None = None,
    backend: str = BackendSettings.backend,
    providers: str | Sequence[str] | None = None,
    graph_optimization: str | None = None,
    backend_options: Mapping[str, Any] | None = None,
    threads: int | None = None,
    **options: Unpack[ModelOptions],
) -> CompareResult:
    """Run two forms of a model on the same inputs, and say whether their outputs agree.

    A float and an INT8 model are compared on real samples alone, where `data` or the bundle names some.

    Args:
        first: The reference: a torch module, a checkpoint, ONNX, IR or a bundle.
        second: The model to check against it, in any of those forms.
        data: Real samples to compare on as well.
        layers: Also compare module by module, to find where the two first diverge.
        tolerance: The error allowed, relative to the largest output value.
        backend: "openvino", or "onnxruntime" for each side that has an ONNX form.
        providers: ONNX Runtime's execution providers, in order.
        graph_optimization: ONNX Runtime's optimization level: "none", "basic", "extended" or "all".
        backend_options: Options for ONNX Runtime's session or providers.
        threads: The number of CPU threads.
        **options: The flags for exporting the model and reading the data, such as `arch`, `input_shape` and
            `label_column`. See docs/export.md and docs/data.md.

    Returns:
        Whether the models match, the error of each output, and how their answers differ.
    """
    check_options(options)
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance is {tolerance}; it must be zero or more.")
    session = OnnxSettings.for_backend(backend, providers, graph_optimization, backend_options)
    return compare_forms(first, second, data, options, session, threads=threads, layers=layers, tolerance=tolerance)
