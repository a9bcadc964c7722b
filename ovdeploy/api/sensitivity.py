"""`sensitivity`: what the metric loses when one layer at a time is pruned, rounded or quantized."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, Unpack

from ovdeploy import journal
from ovdeploy.analysis.graph_layers import layers_by_module, layers_matching, module_names
from ovdeploy.analysis.sensitivity import Scorer, SensitivityResult, most_sensitive_first
from ovdeploy.analysis.variants import Sweep, int8_variants, weight_variants
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle, StrPath
from ovdeploy.config.defaults import FLOAT_PRECISIONS, as_bundle, display_name, find_data
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.sources import open_data, some_of
from ovdeploy.data.splits import require_finite
from ovdeploy.errors import InputError, first_few
from ovdeploy.evaluation.metric_choice import SAMPLES_TO_SEE, resolve_metric
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.reports.destinations import check_destinations
from ovdeploy.reports.tables import sensitivity_table, write_csv
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.loading import with_towers
from ovdeploy.settings.analysis import SensitivitySettings
from ovdeploy.settings.runtime import RuntimeSettings
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.metrics import Metric


def sensitivity(
    model: Any = None,
    data: Any = None,
    *,
    by: str = SensitivitySettings.by,
    levels: Sequence[float] | None = None,
    only: str | Sequence[str] = (),
    samples: int | None = None,
    metric: Any = None,
    lower_is_better: bool = False,
    device: str = RuntimeSettings.device,
    csv: StrPath | None = None,
    plot: StrPath | None = None,
    **options: Unpack[ModelOptions],
) -> SensitivityResult:
    """Score a model with one layer compressed at a time, to find the layers that matter most.

    See docs/benchmarking.md.

    Args:
        model: A bundle, or any model that `export` takes. By default, the only float bundle in the working folder.
        data: Validation samples, as a path or in memory. By default, the data that the bundle recorded, or ./data.
        by: What is done to a layer: pruning by "element", "filter" or "channel", fixed point of some "bits", or "int8".
        levels: The sparsities, or the bit widths, to try.
        only: Modules or globs to test. By default, all layers.
        samples: Use only this many samples. By default, all.
        metric: A metric's name, a function, or "file.py:function". By default, the usual one for the task.
        lower_is_better: Whether lower values of your own metric are better.
        device: The OpenVINO device to run on.
        csv: A file to write the table to.
        plot: A PNG file to plot the table in.
        **options: The flags for exporting the model and reading the data, such as `arch`, `input_shape` and
            `label_column`. See docs/export.md and docs/data.md.

    Returns:
        Each layer's scores, with the most sensitive layers first.
    """
    sweep = Sweep.of(by, levels)
    check_destinations(csv, plot, data)
    with contextlib.ExitStack() as scope:
        messages = scope.enter_context(journal.recording())
        bundle = scope.enter_context(as_bundle(model, options))
        bundle.require_one_graph("sensitivity")
        name = display_name(bundle if model is None else model)
        if bundle.manifest.precision not in (*FLOAT_PRECISIONS, "bf16"):
            raise InputError(f"{name} is quantized already. Start from its float model.")
        data = find_data(bundle) if data is None else data
        if data is None:
            raise InputError("There is no data to score the layers on. Name it with --data, or put it in ./data.")
        graph = bundle.read_model()
        every_layer = layers_by_module(graph, module_names(graph, bundle.manifest))
        layers = layers_matching(every_layer, [only] if isinstance(only, str) else only)
        scored = some_of(open_data(data, Encoder.of(bundle), options), samples, scope).mapped(require_finite)
        chosen = _metric(metric, bundle, scored, lower_is_better=lower_is_better)
        settings = Settings(device, "throughput", bundle.manifest.inference_precision)
        reference = Engine(graph, bundle.signature, settings)
        with_towers(reference, bundle, settings)
        scorer = Scorer(reference, scored, chosen, Task.of(bundle.manifest), settings)
        scorer.float_scores.warn_of_problems()
        if sweep.by == "int8":
            variants = int8_variants(graph, layers, bundle.manifest, scored, reference.device)
        else:
            variants = weight_variants(graph, layers, sweep.by)
        tried = {layer.name for variant in variants for layer in variant.layers}
        if not tried:
            raise InputError(f"--by {sweep.by} applies to none of the layers {first_few(n.name for n in layers)}.")
        if left_out := [layer.name for layer in layers if layer.name not in tried]:
            journal.note(f"Leaving out {first_few(left_out)}, to which --by {sweep.by} does not apply")
        found = scorer.score(variants, sweep.levels, [layer.name for layer in every_layer])
    result = SensitivityResult(
        model=name,
        metric=chosen.name,
        baseline=scorer.baseline,
        samples=len(scored),
        device=reference.device,
        is_share=chosen.is_share,
        by=sweep.by,
        levels=(sweep.untouched, *sweep.levels),
        layers=most_sensitive_first(found, sweep.by, Task.of(bundle.manifest)),
        assumptions=tuple(messages.assumptions),
        warnings=tuple(messages.warnings),
    )
    _write(result, csv, plot)
    return result


def _metric(wanted: Any, bundle: Bundle, data: Indexed, *, lower_is_better: bool) -> Metric:
    """Return the metric to score layers by. Without labels, it is agreement with the untouched model."""
    some = list(data.subset(range(min(len(data), SAMPLES_TO_SEE))))
    chosen = resolve_metric(wanted, bundle.manifest, some, lower_is_better=lower_is_better)
    if chosen.imitate and wanted is None:
        journal.note("The data has no labels, so the metric is agreement with the untouched model")
    return chosen


def _write(result: SensitivityResult, csv: StrPath | None, plot: StrPath | None) -> None:
    """Write the result to the CSV and PNG files that were asked for."""
    if csv is not None:
        write_csv(csv, sensitivity_table(result))
    if plot is not None:
        from ovdeploy.reports.figures import write_png
        from ovdeploy.reports.sensitivity_figure import sensitivity_figure

        write_png(plot, sensitivity_figure(result))
