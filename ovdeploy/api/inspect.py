"""`inspect`: what a model is, how it was made, and what is inside it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from ovdeploy import journal
from ovdeploy.analysis.activations import Activations, measure_activations
from ovdeploy.analysis.bundle_summary import BundleSummary, summarise_graph
from ovdeploy.analysis.findings import Totals
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import StrPath, is_graph
from ovdeploy.config.defaults import as_bundle, check_options, only_float_bundle
from ovdeploy.data.sources import open_data, some_of
from ovdeploy.errors import InputError
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.imports import HUBS
from ovdeploy.reports.destinations import check_destinations
from ovdeploy.reports.tables import module_table, write_csv
from ovdeploy.settings.analysis import InspectSettings
from ovdeploy.settings.runtime import RuntimeSettings

if TYPE_CHECKING:
    from ovdeploy.analysis.checkpoint_findings import CheckpointFindings


def inspect(
    model: Any = None,
    data: Any = None,
    *,
    device: str = RuntimeSettings.device,
    samples: int = InspectSettings.samples,
    csv: StrPath | None = None,
    plot: StrPath | None = None,
    **options: Unpack[ModelOptions],
) -> BundleSummary | CheckpointFindings:
    """Describe a model: its inputs, outputs and history, and the size, cost and precision of each module.

    A checkpoint needs no architecture. With export's options, its table gains shapes and multiply-adds.

    Args:
        model: A bundle, an IR, an ONNX file or a checkpoint. By default, the only float bundle in the working folder.
        data: Samples to measure each layer's activations on.
        device: The OpenVINO device to run on.
        samples: How many of those samples to run.
        csv: A file to write the table of modules to.
        plot: A PNG file to draw the histograms of the activations in.
        **options: The flags for exporting the model and reading the data, such as `arch`, `input_shape` and
            `label_column`. See docs/export.md and docs/data.md.

    Returns:
        The findings on a checkpoint, or the summary of any other model.
    """
    check_options(options)
    check_destinations(csv, plot, data)
    if plot is not None and data is None:
        raise InputError("--plot draws histograms of activations, which need real samples. Name them with --data.")
    model = only_float_bundle() if model is None else model
    if is_graph(model):
        # A graph has one set of weights.
        options.pop("key", None)
    with contextlib.ExitStack() as scope:
        messages = scope.enter_context(journal.recording())
        summary = _checkpoint(Path(model), options) if _is_checkpoint(model) else None
        bundle = (
            scope.enter_context(as_bundle(model, options, as_it_is=data is None))
            if summary is None or data is not None
            else None
        )
        activations: Activations | None = None
        if bundle and data is not None:
            bundle.require_one_graph("inspect --data")
            some = some_of(open_data(data, Encoder.of(bundle), options, labelled=False), samples, scope)
            activations = measure_activations(bundle, some, device)
        described = summarise_graph(model, bundle, device) if bundle and summary is None else summary
        assert described is not None
    if csv is not None:
        write_csv(csv, module_table(described.modules))
    if plot is not None and activations:
        from ovdeploy.reports.activations_figure import activations_figure
        from ovdeploy.reports.figures import write_png

        write_png(plot, activations_figure(activations, described.model))
    return dataclasses.replace(
        described, activations=activations, assumptions=tuple(messages.assumptions), warnings=tuple(messages.warnings)
    )


def _is_checkpoint(model: Any) -> bool:
    """Return whether `model` is the path of a torch checkpoint, and not a module, a graph, or a hub model or its
    folder.
    """
    if not isinstance(model, str | os.PathLike) or is_graph(model):
        return False
    return not str(model).startswith(HUBS) and not any(Path(model).glob("*config.json"))


def _checkpoint(path: Path, options: ModelOptions) -> CheckpointFindings:
    """Describe a checkpoint. A TorchScript or .pt2 program is exported for its shapes, if its input is known."""
    from ovdeploy.analysis.checkpoint_findings import checkpoint_findings, is_program

    found = checkpoint_findings(path, options.get("example"), options)
    if is_program(found) and (options.get("input_shape") or options.get("example") is not None):
        # A program calls no modules that could be watched; its graph has the shapes.
        with as_bundle(path, options, as_it_is=True) as bundle:
            rows = summarise_graph(path, bundle, "CPU").modules
        return dataclasses.replace(found, modules=rows, totals=Totals.of(rows))
    return found
