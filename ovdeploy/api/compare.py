"""`compare`: whether two models give the same outputs, or whether the second keeps the first's accuracy."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from ovdeploy.analysis.comparison import CompareResult, compare_forms
from ovdeploy.config.defaults import check_options
from ovdeploy.errors import InputError
from ovdeploy.evaluation.budget import Budget
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.runtime.onnx_session import OnnxSettings
from ovdeploy.settings.budget import BudgetSettings, Scoring
from ovdeploy.settings.runtime import BackendSettings, RuntimeSettings

if TYPE_CHECKING:
    from ovdeploy.compression.gate import GateResult


def compare(
    first: Any,
    second: Any,
    *,
    data: Any = None,
    drop: float | None = None,
    relative: bool = False,
    confidence: float = BudgetSettings.confidence,
    metric: Any = None,
    lower_is_better: bool = False,
    device: str = RuntimeSettings.device,
    layers: bool = False,
    tolerance: float | None = None,
    backend: str = BackendSettings.backend,
    providers: str | Sequence[str] | None = None,
    graph_optimization: str | None = None,
    backend_options: Mapping[str, Any] | None = None,
    threads: int | None = None,
    **options: Unpack[ModelOptions],
) -> CompareResult | GateResult:
    """Say whether two models give the same outputs; or with `drop`, whether `second` keeps `first`'s accuracy.

    For a verdict, they may be any two models of one task. Each uses its own preprocessing, and all samples are held
    out. See docs/ci.md.

    Args:
        first: The reference: a torch module, a checkpoint, a hub name, ONNX, IR or a bundle.
        second: The model to check against it, in any of those forms.
        data: Real samples. A verdict needs them, with labels or without.
        drop: The most that the metric may drop from `first` to `second`; 0.01 is one point. None compares the outputs.
        relative: Take `drop` as a share of the first model's score.
        confidence: How sure "met" must be. At 0.5, the measured drop alone decides.
        metric: A metric's name, a function, or "file.py:function". By default, the usual one for the task.
        lower_is_better: Whether lower values of your own metric are better.
        device: The OpenVINO device that a verdict is measured on.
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
        Whether the models match, the error of each output, and how their answers differ. With `drop`, the verdict and
        the ratio of their speeds: `met` is False for a miss, and None if the samples cannot confirm the budget.
    """
    check_options(options)
    if drop is not None:
        from ovdeploy.compression.gate import hold_to

        _refuse(
            "is for comparing outputs; a verdict with --drop does not take it",
            layers=layers,
            tolerance=tolerance is not None,
            backend=backend != BackendSettings.backend or providers or graph_optimization or backend_options,
            threads=threads,
        )
        budget = Budget(drop=drop, relative=relative, confidence=confidence)
        scoring = Scoring(metric=metric, lower_is_better=lower_is_better)
        return hold_to(first, second, data, budget=budget, scoring=scoring, device=device, options=options)
    _refuse(
        "is for a verdict on accuracy; add --drop",
        relative=relative,
        confidence=confidence != BudgetSettings.confidence,
        metric=metric is not None,
        lower_is_better=lower_is_better,
        device=device != RuntimeSettings.device,
    )
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance is {tolerance}; it must be zero or more.")
    session = OnnxSettings.for_backend(backend, providers, graph_optimization, backend_options)
    return compare_forms(first, second, data, options, session, threads=threads, layers=layers, tolerance=tolerance)


def _refuse(why: str, **is_given: object) -> None:
    """Raise InputError for the first of these flags that was given."""
    given = [name for name, value in is_given.items() if value]
    if given:
        raise InputError(f"--{given[0].replace('_', '-')} {why}.")
