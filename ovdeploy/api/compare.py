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


def compare(
    first: Any,
    second: Any,
    *,
    data: Any = None,
    layers: bool = False,
    tolerance: float | None = None,
    backend: str = "openvino",
    providers: str | Sequence[str] | None = None,
    graph_optimization: str | None = None,
    backend_options: Mapping[str, Any] | None = None,
    threads: int | None = None,
    **options: Unpack[ModelOptions],
) -> CompareResult:
    """Run any two of a module, a checkpoint, ONNX, IR and a bundle on the same inputs.

    `layers` also compares them module by module. The options say how to load a checkpoint.
    A float and an INT8 model are compared on real samples alone, where `data` or the bundle names some.
    With `backend="onnxruntime"`, each side that has an ONNX form runs under ONNX Runtime, with its options.
    """
    check_options(options)
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance is {tolerance}; it must be zero or more.")
    session = OnnxSettings.for_backend(backend, providers, graph_optimization, backend_options)
    return compare_forms(first, second, data, options, session, threads=threads, layers=layers, tolerance=tolerance)
