"""The `inspect` command: its flags, its call of the SDK, and what it prints."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Group, RenderableType

import ovdeploy
from ovdeploy.errors import first_few
from ovdeploy.settings.analysis import InspectSettings
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, option, switch
from ovdeploy_cli.rendering import Rendered, facts, file_size, parity_line, plain, precision_counts, table, tensor_rows
from ovdeploy_cli.running import command

if TYPE_CHECKING:
    from ovdeploy.analysis.activations import Activations
    from ovdeploy.analysis.bundle_summary import BundleSummary
    from ovdeploy.analysis.checkpoint_findings import CheckpointFindings
    from ovdeploy.analysis.findings import Findings, ModuleRow, Totals
    from ovdeploy.analysis.tally import Statistics
    from ovdeploy.signature import Shape

_ROWS_SHOWN = 20
_MODULES_SHOWN = 40
_COLUMNS = ("module", "kind", "output", "weights", "parameters", "mult-adds", "zeros", "precision")
_OPTIONS: Groups = {
    shared.COMMON: [
        switch("--layers", "List every module, layer or tensor."),
        shared.CSV.with_help("Write the table of modules as CSV."),
    ],
    "Activation statistics": [
        shared.DATA.with_help("Measure activations on these samples."),
        option(InspectSettings, "samples"),
        shared.PLOT.with_help("Plot the activation histograms as PNG."),
        shared.DEVICE,
    ],
    **shared.READING,
    **shared.EXPORT,
}


@command(_OPTIONS)
def inspect(
    model: Annotated[str | None, typer.Argument(help="A bundle, an IR, an ONNX file or a checkpoint.")] = None,
    *,
    layers: bool = False,
    **options: Any,
) -> Rendered:
    """Show a model's inputs, outputs and history, and the size, cost and precision of its modules.

    ovdeploy inspect model.int8.ov
    ovdeploy inspect model.pth --layers
    ovdeploy inspect model.ov --data val/ --plot activations.png
    """
    from ovdeploy.analysis.bundle_summary import BundleSummary

    summary = ovdeploy.inspect(model, **options)
    if isinstance(summary, BundleSummary):
        return _bundle(summary, layers=layers)
    return _checkpoint(summary, layers=layers)


def _checkpoint(summary: CheckpointFindings, *, layers: bool) -> Rendered:
    """Return the view of what a checkpoint holds. Long lists of tensors and modules are cut short, unless `layers`."""
    apis = {None: "no", 2: "yes, by NNCF 2's removed API; export it with --float-weights", 3: "yes"}
    limit = None if layers else _ROWS_SHOWN
    under_key = f", under '{summary.key}'" if summary.key else ""
    rows = [
        ("format", f"{summary.format}, {file_size(summary.size_bytes)}"),
        ("weights", f"{len(summary.tensors):,} tensors, {summary.values:,} values{under_key}"),
        *_total_rows(summary.totals),
        ("other weights", first_few(key for key in summary.keys if key != summary.key) or None),
        ("pickled class", summary.pickled_class),
        ("NNCF-compressed", apis[summary.nncf_api]),
        ("NNCF config", summary.nncf_config if summary.nncf_api == 2 else None),
        *((name, str(value)[:200]) for name, value in list(summary.metadata.items())[:limit]),
    ]
    tensors = [(tensor.name, list(tensor.shape), tensor.dtype) for tensor in summary.tensors]
    parts = [facts(f"{summary.model} (checkpoint)", rows), *_module_tables(summary, everything=layers)]
    has_run = any(row.output_shape for row in summary.modules)
    if layers or not has_run:
        parts += [plain(""), table(("tensor", "shape", "type"), tensors[:limit], text_columns=3)]
    if limit and max(0 if has_run else len(tensors), len(summary.metadata)) > limit:
        parts.append(plain("The list is truncated; --layers shows all of it.", "dim"))
    if not has_run:
        needed = "--input-shape" if summary.format in ("torchscript", "pt2") else "--arch and --input-shape"
        parts.append(plain(f"For output shapes and multiply-adds, give {needed}.", "dim"))
    return Rendered(summary.to_dict(), Group(*parts))


def _bundle(summary: BundleSummary, *, layers: bool) -> Rendered:
    """Return the view of a bundle's facts, history and modules. Long lists are cut short, unless `layers`."""
    from ovdeploy.runtime.kernels import float_layer_names

    is_mixed = any(layer.precision == "int8" for layer in summary.layers)
    rows = [
        ("architecture", summary.source.get("architecture")),
        ("source", summary.source.get("path")),
        ("task", summary.task),
        *tensor_rows(summary.signature),
        ("preprocessing", summary.preprocessing),
        ("labels", summary.labels and first_few(summary.labels)),
        ("size", f"{file_size(summary.size_bytes)}, {summary.precision.upper()}"),
        ("layers", f"{precision_counts(summary.layers)}, as compiled for {summary.device}"),
        *_total_rows(summary.totals),
        ("in float", first_few(float_layer_names(list(summary.layers))) or "none" if is_mixed else None),
        *(row for step in summary.steps for row in _step(step)),
        ("versions", ", ".join(f"{name} {version}" for name, version in summary.versions.items()) or None),
    ]
    parts = [facts(f"{summary.model} ({summary.kind})", rows), *_module_tables(summary, everything=layers)]
    # In a plain file, --ignore goes by the nodes' own names.
    if layers and {layer.name for layer in summary.layers} - {row.name for row in summary.modules}:
        listed = [(layer.name, layer.kind, layer.precision.upper(), layer.weights.upper()) for layer in summary.layers]
        parts += [plain(""), table(("layer", "kind", "runs in", "weights"), listed, text_columns=4)]
    return Rendered(summary.to_dict(), Group(*parts))


def _step(step: Mapping[str, Any]) -> list[tuple[str, object]]:
    """Return the rows for one step of a bundle's history: its outcome, its guesses and its warnings."""
    from ovdeploy.evaluation.formatting import format_value

    if step["name"] == "export":
        outcome = parity_line(step)
    elif step["metric"] is None:
        outcome = f"{step['method']}, accuracy not measured"
    else:
        before, after = (format_value(step[key], step["is_share"]) for key in ("baseline", "achieved"))
        speed = f", {step['speedup']:.2f}× as fast" if step.get("speedup") else ""
        outcome = f"{step['metric']} {before} to {after} on {step['samples']:,} samples{speed}"
        if step["met"] is None and step["allowed_drop"] is not None:
            outcome += "; the budget is not confirmed"
    messages = [("assumed", guess) for guess in step["assumptions"]] + [("warning", text) for text in step["warnings"]]
    if step.get("warning_count") and not step["warnings"]:
        messages.append(("warning", f"{step['warning_count']} warning(s), kept only on the machine that made it"))
    return [(step["name"], outcome), *messages]


def _total_rows(totals: Totals) -> list[tuple[str, object]]:
    """Return the rows for a whole model's parameters, multiply-adds and quantized layers."""
    counts = ", ".join(f"{count.quantized} of {count.layers} {kind}" for kind, count in totals.kinds.items())
    zeros = "" if totals.sparsity is None else f"; {totals.sparsity:.1%} of the weights are zero"
    return [
        ("parameters", f"{totals.parameters:,}{zeros}"),
        ("multiply-adds", None if totals.multiply_adds is None else f"{totals.multiply_adds:,} per sample"),
        ("quantized", counts or None),
    ]


def _module_tables(found: Findings, *, everything: bool) -> list[RenderableType]:
    """Show the table of modules without its empty columns, and then any activation statistics."""
    rows = [_cells(row) for row in found.modules[: None if everything else _MODULES_SHOWN]]
    parts: list[RenderableType] = []
    if rows:
        known = [index for index in range(len(_COLUMNS)) if any(row[index] for row in rows)]
        cells = [[row[index] for index in known] for row in rows]
        parts += [plain(""), table([_COLUMNS[index] for index in known], cells, text_columns=2)]
    if len(rows) < len(found.modules):
        parts.append(plain(f"And {len(found.modules) - len(rows)} more; --layers shows them all.", "dim"))
    return parts + (_activations(found.activations) if found.activations else [])


def _cells(row: ModuleRow) -> tuple[str, ...]:
    """Return the cells of one module's row, in the order of the table's columns."""
    precision = (row.precision or row.weights or "").upper()
    differs = row.precision and row.weights and row.weights != row.precision
    return (
        row.name,
        row.kind,
        _shape(row.output_shape),
        _shape(row.weight_shape),
        f"{row.parameters:,}",
        f"{row.multiply_adds:,}" if row.multiply_adds else "",
        "" if row.sparsity is None else f"{row.sparsity:.1%}",
        f"{precision}, stored {str(row.weights).upper()}" if differs else precision,
    )


def _shape(shape: Shape | None) -> str:
    return "×".join("?" if size is None else str(size) for size in shape or ())


def _activations(activations: Activations) -> list[RenderableType]:
    """Show a table of the statistics of each layer's input and output."""
    rows = [
        row
        for layer in activations.layers
        for row in ((layer.name, "in", *_statistics_cells(layer.input)), ("", "out", *_statistics_cells(layer.output)))
    ]
    headers = ("layer", "", "min", "max", "mean", "std", "zeros", "outlier channels")
    heading = plain(f"Activations on {activations.samples:,} samples", "bold")
    return [plain(""), heading, table(headers, rows, text_columns=2)]


def _statistics_cells(statistics: Statistics) -> list[str]:
    """Return the cells for one tensor: its range, mean, deviation, share of zeros and outlier channels."""
    outliers = first_few((f"{found.channel} ({found.ratio:.0f}×)" for found in statistics.outlier_channels), 2)
    broken = f"{statistics.not_finite:,} not finite" if statistics.not_finite else ""
    values = (statistics.min, statistics.max, statistics.mean, statistics.std)
    shown = (f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.3g}" for value in values)
    return [*shown, f"{statistics.sparsity:.1%}", "; ".join(filter(None, (outliers, broken)))]
