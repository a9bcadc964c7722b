"""`quantize`: the fastest model that keeps the accuracy asked for, or a refusal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

from ovdeploy.bundle.folder import Bundle, StrPath, is_graph
from ovdeploy.calibration.planning import QuantizationScope
from ovdeploy.calibration.quantizer import Precision
from ovdeploy.compression.conclusion import conclude
from ovdeploy.compression.publishing import publish
from ovdeploy.compression.request import Request
from ovdeploy.compression.results import QuantizeResult, TrainedResult
from ovdeploy.compression.select import Pass, select
from ovdeploy.compression.session import CompressionSession
from ovdeploy.config.defaults import destination_for, find_data
from ovdeploy.config.options import TrainingModelOptions
from ovdeploy.errors import InputError
from ovdeploy.evaluation.budget import Budget
from ovdeploy.evaluation.limits import Limits
from ovdeploy.runtime.onnx_session import checked_onnx_file, onnxruntime
from ovdeploy.search.ptq import PostTrainingQuantization, PrecisionConversion
from ovdeploy.settings.budget import BudgetSettings, Scoring
from ovdeploy.settings.data import DataSources
from ovdeploy.settings.quantization import QuantizeSettings
from ovdeploy.settings.runtime import RuntimeSettings
from ovdeploy.transforms.base import Context
from ovdeploy.transforms.prospects import prospects


def quantize(
    model: Any = None,
    data: Any = None,
    *,
    drop: float = BudgetSettings.drop,
    relative: bool = False,
    confidence: float = BudgetSettings.confidence,
    metric: Any = None,
    lower_is_better: bool = False,
    calibration_data: Any = None,
    precision: str = QuantizeSettings.precision,
    weights_only: bool = False,
    format: str = QuantizeSettings.format,
    ignore: str | Sequence[str] = (),
    quantize_postprocessing: bool = False,
    target_device: str | None = None,
    timeout: float | None = None,
    max_trials: int | None = None,
    finetune: bool = False,
    train_data: Any = None,
    device: str = RuntimeSettings.device,
    output: StrPath | None = None,
    **options: Unpack[TrainingModelOptions],
) -> QuantizeResult:
    """Quantize a model so that it loses at most `drop` of its metric, and publish it as a bundle.

    The verdict is measured on the saved file, on samples that neither calibration nor the search used. See
    docs/quantization.md.

    Args:
        model: A bundle, or any model that `export` takes. By default, the only float bundle in the working folder.
        data: Validation samples, as a path or in memory. By default, the data that the bundle recorded, or ./data.
        drop: The most that the metric may drop. The default, 0.01, is one point.
        relative: Take `drop` as a share of the original model's score.
        confidence: How sure "met" must be. At 0.5, the measured drop alone decides.
        metric: A metric's name, a function, or "file.py:function". By default, the usual one for the task.
        lower_is_better: Whether lower values of your own metric are better.
        calibration_data: Samples to calibrate on, so that all of `data` is kept for validation.
        precision: "int8", "fp16" or "bf16"; or "int4", with `weights_only`.
        weights_only: Compress only the weights, which needs no data.
        format: "ir", or "onnx" for a QDQ ONNX model that is judged and timed under ONNX Runtime.
        ignore: Modules, globs or operator types to keep in float.
        quantize_postprocessing: Also quantize a detector's box decoding and NMS.
        target_device: Where the model will run. "any" (the default), "cpu" and "avx2" get 7-bit weights, which are safe
            on every x86 CPU; "vnni", "gpu" and "npu" get all 8 bits.
        timeout: The seconds after which to stop, and use the best result so far.
        max_trials: The most candidates to try.
        finetune: Train where calibration misses the budget, or leaves slow layers in float.
        train_data: Training samples for `finetune`. They need no labels.
        device: The OpenVINO device to run on.
        output: Where to write the bundle. By default it is named after the model.
        **options: The flags for training, such as `epochs` and `lr` (docs/fine-tuning.md), for exporting the model
            (docs/export.md) and for reading the data (docs/data.md). `original` names the model that the budget counts
            from.

    Returns:
        The verdict, the speed-up and the bundle. `met` is None if the samples cannot confirm the budget.

    Raises:
        BudgetError: No model met the budget, and nothing was published. Its `result` has the best numbers reached.
    """
    asked = QuantizeSettings(precision=precision, weights_only=weights_only, format=format, finetune=finetune)
    request = Request.of(
        quantize,
        model,
        sources=DataSources(data=data, train_data=train_data, calibration_data=calibration_data),
        budget=Budget(drop=drop, relative=relative, confidence=confidence),
        scoring=Scoring(metric=metric, lower_is_better=lower_is_better),
        limits=Limits(timeout=timeout, max_trials=max_trials),
        scope=QuantizationScope(
            ignore=ignore, quantize_postprocessing=quantize_postprocessing, target_device=target_device
        ),
        device=device,
        output=output,
        own=[asked],
        options=options,
    )
    wanted = Precision.of(asked.precision, weights_only=asked.weights_only)
    as_onnx = asked.format == "onnx"
    _check_for_training(request, wanted, finetune=finetune)
    if as_onnx:
        _check_for_onnx(wanted, device, finetune=finetune)
    destination = destination_for(request.model, output, "int8-onnx" if as_onnx else wanted.name)
    with CompressionSession(request, destination) as session:
        wanted.require_support(session.settings.device)
        if finetune:
            return _with_training(session)
        outcome = select([_open(session, wanted, as_onnx=as_onnx)], session)
        could_be_optimized = wanted.calibrates and not as_onnx and outcome.best.passed
        untried = prospects(Context(session, request.scope, request.limits)) if could_be_optimized else ()
        return publish(session, outcome, conclude(session, outcome.best, QuantizeResult, untried=untried))


def _open(session: CompressionSession, wanted: Precision, *, as_onnx: bool) -> Pass:
    """Open the model and the data, and return the search to run. Bad arguments are refused before the data is read."""
    request = session.request
    data = request.sources.data
    if data is None:
        data = find_data(Bundle(request.model) if is_graph(request.model) else None)
    if data is None and wanted.calibrates:
        raise InputError(
            "quantize needs real samples to calibrate and evaluate on, and never calibrates on noise. Pass --data "
            "with a folder of images, a table or an .npz, or put them in ./data. --weights-only needs none."
        )
    session.open_source()
    if as_onnx:
        checked_onnx_file(session.source)
    if request.scope.patterns:
        source = session.source
        towers = {tower.name: source.part(tower.name).read_model() for tower in source.manifest.towers}
        request.scope.by_graph(source.read_graphs() | towers, source.manifest)
    if data is not None:
        session.open_data(data, request.sources.calibration_data, calibrates=wanted.calibrates)
    if as_onnx:
        from ovdeploy.search.onnx_ptq import OnnxQuantization

        return OnnxQuantization()
    return PostTrainingQuantization() if wanted.calibrates else PrecisionConversion(wanted)


def _with_training(session: CompressionSession) -> QuantizeResult:
    """Quantize by calibration, then by training where that falls short, and publish the better model."""
    from ovdeploy.search.qat import QatFallback, open_float_training
    from ovdeploy.training.config import TrainingConfig

    # All that training needs is checked before calibration takes its time.
    setup = open_float_training(session, TrainingConfig(**session.request.training))
    calibration = PostTrainingQuantization(share=1 / 3)
    training = QatFallback(setup, calibration)
    outcome = select([calibration, training], session)
    if outcome.best.passed and not outcome.best.save_weights:
        return publish(session, outcome, conclude(session, outcome.best, QuantizeResult))
    return publish(
        session,
        outcome,
        conclude(session, outcome.best, TrainedResult, checkpoint=None, history=tuple(training.history)),
    )


def _check_for_training(request: Request, wanted: Precision, *, finetune: bool) -> None:
    """Refuse training options without --finetune, and --finetune with a precision that it cannot train."""
    given = list(request.training) if request.sources.train_data is None else ["train_data"]
    if given and not finetune:
        raise InputError(f"--{given[0].replace('_', '-')} is for training; add --finetune.")
    if finetune and not wanted.calibrates:
        raise InputError(
            "--finetune trains for INT8 weights and activations. Leave out --precision and --weights-only."
        )


def _check_for_onnx(wanted: Precision, device: str, *, finetune: bool) -> None:
    """Refuse the options that --format onnx cannot honour, and make sure that ONNX Runtime is installed."""
    if finetune or not wanted.calibrates or device.strip().upper() != "CPU":
        raise InputError(
            "--format onnx calibrates INT8 weights and activations for ONNX Runtime on the CPU. "
            "Leave out --finetune, --precision, --weights-only and --device."
        )
    onnxruntime()
