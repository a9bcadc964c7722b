"""`evaluate`: a model's metric on labelled data."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack, cast

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import StrPath
from ovdeploy.config.defaults import as_bundle, display_name, find_data
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.sources import open_data, some_of
from ovdeploy.data.splits import check_scale
from ovdeploy.data.tower_choice import tower_for
from ovdeploy.errors import InputError
from ovdeploy.evaluation.confusion import Confusion, ConfusionCounter
from ovdeploy.evaluation.exits import ExitCounter, ExitScore
from ovdeploy.evaluation.layout_guesses import check_guessed_target
from ovdeploy.evaluation.metric_choice import SAMPLES_TO_SEE, accuracy_metric
from ovdeploy.evaluation.preprocessing_check import require_right_preprocessing
from ovdeploy.evaluation.scoring import Scores, run_over, with_target
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.reports.destinations import check_destinations
from ovdeploy.reports.tables import confusion_table, write_csv
from ovdeploy.results import Result
from ovdeploy.runtime.arithmetic import judged_precision
from ovdeploy.runtime.devices import Settings, precision_named
from ovdeploy.runtime.loading import Loader, warn_if_saturating
from ovdeploy.runtime.onnx_session import OnnxSession, OnnxSettings
from ovdeploy.runtime.read_ahead import ThreadQuota
from ovdeploy.runtime.several_graphs import CascadeEngine, ModelEngine, stage_shares
from ovdeploy.settings.runtime import BackendSettings, RuntimeSettings
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.baselines import LEAST_FOR_BASELINE


@dataclass(frozen=True)
class EvaluateResult(Result):
    """A model's score on labelled data.

    Attributes:
        model: The model's path, or its class if it was given in memory.
        metric: The metric's name.
        value: The metric's value.
        samples: How many samples were scored.
        device: The device that the model ran on.
        is_share: Whether the metric runs from 0 to 1, so that it is shown as a percentage.
        assumptions: The guesses that were made, such as the preprocessing.
        warnings: The warnings that were given.
        confusion: The confusion matrix, if it was asked for.
        exits: For a model with early exits, how many samples took each exit, and their score there.
        backend: The runtime that ran the model: "openvino" or "onnxruntime".
        stages: For a cascade, the share of the rows that each stage answered, by the stage's name.
    """

    model: str
    metric: str
    value: float
    samples: int
    device: str
    is_share: bool
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]
    confusion: Confusion | None = None
    exits: tuple[ExitScore, ...] | None = None
    backend: str = "openvino"
    stages: Mapping[str, float] | None = None


def evaluate(  # type: ignore[misc]  # exit_thresholds is an option of export too.
    model: Any = None,
    data: Any = None,
    *,
    metric: Any = None,
    device: str = RuntimeSettings.device,
    samples: int | None = None,
    exit_thresholds: float | Sequence[float] | None = None,
    confusion: bool = False,
    csv: StrPath | None = None,
    plot: StrPath | None = None,
    backend: str = BackendSettings.backend,
    providers: str | Sequence[str] | None = None,
    graph_optimization: str | None = None,
    backend_options: Mapping[str, Any] | None = None,
    threads: int | None = None,
    inference_precision: str | None = None,
    **options: Unpack[ModelOptions],
) -> EvaluateResult:
    """Score a model on labelled data, at the precision that it runs in. Any other form is exported first.

    Args:
        model: A bundle, or any model that `export` takes. By default, the only float bundle in the working folder.
        data: Labelled samples, as a path or in memory. By default, the data that the bundle recorded, or ./data.
        metric: A metric's name, a function, or "file.py:function". By default, the usual one for the task.
        device: The OpenVINO device to run on.
        samples: Use only this many samples. By default, all.
        exit_thresholds: For a model with early exits. A sample is scored at the first output whose top probability
            reaches its threshold.
        confusion: Add the confusion matrix to the result.
        csv: A file to write the confusion matrix to.
        plot: A PNG file to draw the confusion matrix in.
        backend: "openvino", or "onnxruntime" to run the ONNX form of a model.
        providers: ONNX Runtime's execution providers, in order.
        graph_optimization: ONNX Runtime's optimization level: "none", "basic", "extended" or "all".
        backend_options: Options for ONNX Runtime's session or providers.
        threads: The number of CPU threads.
        inference_precision: The float arithmetic: "f32", "f16", "bf16" or "auto". By default, the one that the bundle
            was judged at.
        **options: The flags for exporting the model and reading the data, such as `arch`, `input_shape` and
            `label_column`. See docs/export.md and docs/data.md.

    Returns:
        The metric's value, with the confusion matrix and the scores of early exits where they apply.
    """
    session = OnnxSettings.for_backend(backend, providers, graph_optimization, backend_options)
    if session:
        session.refuse_device(device)
        if inference_precision:
            raise InputError("--inference-precision is for --backend openvino.")
    precision = None if inference_precision is None else precision_named(inference_precision)
    given = cast(ModelOptions, {**options, "exit_thresholds": exit_thresholds})
    with journal.recording() as messages, as_bundle(model, given) as whole, contextlib.ExitStack() as scope:
        data = find_data(whole) if data is None else data
        if data is None:
            raise InputError("There is no data to evaluate on. Name it with --data, or put it in ./data.")
        check_destinations(csv, plot, data)
        bundle = tower_for(whole, data, given)
        exits = ExitCounter(bundle.manifest) if bundle.manifest.exits else None
        manifest = exits.manifest if exits else bundle.manifest
        counter = ConfusionCounter(manifest) if confusion or csv or plot else None
        dataset = open_data(data, Encoder.of(bundle), given)
        check_guessed_target(bundle, data, given)
        dataset = dataset if samples is None else some_of(dataset, samples, scope)
        quota = ThreadQuota(threads)
        remaining = iter(dataset.within(quota))
        some = list(itertools.islice(remaining, SAMPLES_TO_SEE))
        check_scale(some, manifest)
        chosen = accuracy_metric(metric, manifest, some)
        if chosen is None:
            raise InputError(f"evaluate needs labels, and the data has none. {Task.of(manifest).label_type.advice}")
        settings = Settings(device, "throughput", precision or judged_precision(bundle.manifest, device), threads)
        # Each of a network's own exits is scored on all the samples, so none is skipped.
        loader = Loader(bundle, batch=None, use_tuning=False, checks_ranges=False, skips_layers=False)
        engine = OnnxSession.of(bundle, threads=threads, settings=session) if session else loader.model_engine(settings)
        if isinstance(engine, ModelEngine):
            engine.quota = quota
        warn_if_saturating(bundle, engine.device if isinstance(engine, ModelEngine) else "CPU")
        if not session and bundle.backend == "onnxruntime":
            journal.note(f"{bundle} is QDQ ONNX, and runs under OpenVINO here; --backend onnxruntime uses ONNX Runtime")
        samples_to_try = dataset if isinstance(dataset, Indexed) else some
        require_right_preprocessing(bundle, samples_to_try, engine, None if exits else chosen)
        if isinstance(engine, CascadeEngine):
            engine = engine.counting_anew()
        scored = run_over(engine, itertools.chain(some, remaining))
        scores = Scores(chosen)
        for position, sample, outputs in journal.track(scored, "Scoring", operator.length_hint(dataset)):
            answer = exits.take(outputs, with_target(sample), chosen) if exits else outputs
            scores.add(position, answer, sample)
            if counter:
                counter.add(answer, sample)
        if messages.assumptions and len(scores.records) >= LEAST_FOR_BASELINE and (problem := scores.problem()):
            raise InputError(f"{problem} One of these guesses may be wrong: {'; '.join(messages.assumptions)}.")
        scores.warn_of_problems()
        value = scores.value
        if math.isnan(value):
            cause = "the outputs" if any(scores.not_finite.values()) else "the labels, or for a class that is missing"
            raise InputError(f"The {chosen.name} is NaN, so there is no score. Look for NaN in {cause}.")
        matrix = counter.matrix(dataset.class_names) if counter else None
    name = display_name(bundle if model is None else model)
    if matrix:
        _write(matrix, name, csv, plot)
    return EvaluateResult(
        model=name,
        metric=chosen.name,
        value=value,
        samples=len(scores.records),
        device=engine.device,
        is_share=chosen.is_share,
        assumptions=tuple(messages.assumptions),
        warnings=tuple(messages.warnings),
        confusion=matrix,
        exits=exits.scores(chosen) if exits else None,
        backend="onnxruntime" if session else "openvino",
        stages=stage_shares(engine.answered) if isinstance(engine, CascadeEngine) else None,
    )


def _write(matrix: Confusion, model: str, csv: StrPath | None, plot: StrPath | None) -> None:
    """Write the confusion matrix to the CSV and PNG files that were asked for."""
    if csv is not None:
        write_csv(csv, confusion_table(matrix))
    if plot is not None:
        from ovdeploy.reports.confusion_figure import confusion_figure
        from ovdeploy.reports.figures import write_png

        write_png(plot, confusion_figure(matrix, model))
