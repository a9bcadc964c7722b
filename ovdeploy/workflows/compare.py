"""`compare`: whether two forms of a model give the same outputs, and where they first part."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.evaluation.parity import TOLERANCES, Parity
from ovdeploy.exporting.cases import CaseMaker
from ovdeploy.exporting.describing import check_samples
from ovdeploy.exporting.divergence import LayerDifference, compare_layers
from ovdeploy.exporting.probing import run_example
from ovdeploy.exporting.subjects import Subject, graph_subject
from ovdeploy.exporting.verification import check
from ovdeploy.results import Result
from ovdeploy.runtime.onnx_session import OnnxSettings
from ovdeploy.workflows.models import ModelOptions, check_options, display_name, is_graph


@dataclass(frozen=True)
class CompareResult(Result):
    first: str
    second: str
    match: bool
    # The error allowed, as a share of each output's largest value.
    tolerance: float
    parity: Parity
    layers: tuple[LayerDifference, ...]
    first_divergence: str | None
    backend: str = "openvino"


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
    With `backend="onnxruntime"`, each side that has an ONNX form runs under ONNX Runtime, with its options.
    """
    check_options(options)
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance is {tolerance}; it must be zero or more.")
    session = OnnxSettings.for_backend(backend, providers, graph_optimization, backend_options)
    with contextlib.ExitStack() as scope:
        graphs = [
            graph_subject(model, options, session, threads) if is_graph(model) else None for model in (first, second)
        ]
        if session and not any(graph and graph.in_session for graph in graphs):
            raise InputError("--backend onnxruntime needs an ONNX file, or a bundle that holds one; neither side is.")
        # A bundle knows its preprocessing, so it is the better guide to what the inputs are.
        guide = max(filter(None, graphs), key=lambda graph: graph.has_manifest, default=None)
        reference, other = (
            graph or _torch_subject(model, guide, options, scope)
            for model, graph in zip((first, second), graphs, strict=True)
        )
        guide = guide or reference
        if len(reference.example) != len(other.example):
            raise InputError(
                f"One model takes {', '.join(reference.example)}, and the other {', '.join(other.example)}."
            )
        if reference.has_manifest and other.has_manifest:
            steps = [side.encoder().manifest.preprocessing for side in (reference, other)]
            if steps[0] != steps[1]:
                journal.warn(
                    f"Tensors are compared, and the bundles prepare them differently: {steps[0]}, and {steps[1]}."
                )
        allowed = max(TOLERANCES.get(side.precision, TOLERANCES["int8"]) for side in (reference, other))
        allowed = allowed if tolerance is None else tolerance
        samples = check_samples(data, guide.encoder(), options)[0] if data is not None else ()
        signature = guide.shared_signature(other if guide is reference else reference)
        with journal.task("Comparing"):
            example = guide.example_for(signature)
            run_example(reference.run, example)
            cases = CaseMaker(reference.run, signature, example, reference.embedded or other.embedded).make(
                samples, stress=False
            )
            parity = check(other.run, cases, allowed)
            worst = next(case.inputs for case in cases if case.name == parity.worst.case)
            differences = compare_layers(reference, other, worst, allowed) if layers else ()
    diverging = (layer.module for layer in differences if not layer.match)
    return CompareResult(
        display_name(first),
        display_name(second),
        parity.passed,
        allowed,
        parity,
        differences,
        None if parity.passed else next(diverging, None),
        "onnxruntime" if session else "openvino",
    )


def _torch_subject(model: Any, guide: Subject | None, options: ModelOptions, scope: contextlib.ExitStack) -> Subject:
    from ovdeploy.exporting.torch_subject import torch_subject

    return torch_subject(model, guide, options.get("example"), options, scope)
