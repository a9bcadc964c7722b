"""How `inspect` shows a bundle or a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rich.console import Group

from ovdeploy.errors import first_few
from ovdeploy_cli.rendering import Report, facts, file_size, plain, table
from ovdeploy_cli.views.export import parity_line, tensor_rows
from ovdeploy_cli.views.findings import inner_tables, total_rows
from ovdeploy_cli.views.quantize import precision_counts

if TYPE_CHECKING:
    from ovdeploy.analysis.checkpoint_findings import CheckpointFindings
    from ovdeploy.api.inspect import BundleSummary

_ROWS_SHOWN = 20


def describe(summary: BundleSummary | CheckpointFindings, *, layers: bool) -> Report:
    from ovdeploy.api.inspect import BundleSummary

    return (
        _bundle(summary, layers=layers) if isinstance(summary, BundleSummary) else _checkpoint(summary, layers=layers)
    )


def _checkpoint(summary: CheckpointFindings, *, layers: bool) -> Report:
    apis = {None: "no", 2: "yes, by NNCF 2's removed API; export it with --float-weights", 3: "yes"}
    limit = None if layers else _ROWS_SHOWN
    rows = [
        ("format", f"{summary.format}, {file_size(summary.size_bytes)}"),
        (
            "weights",
            f"{len(summary.tensors):,} tensors, {summary.values:,} values"
            + f", under '{summary.key}'" * bool(summary.key),
        ),
        *total_rows(summary.totals),
        ("other weights", first_few(key for key in summary.keys if key != summary.key) or None),
        ("pickled class", summary.pickled_class),
        ("NNCF-compressed", apis[summary.nncf_api]),
        ("NNCF config", summary.nncf_config if summary.nncf_api == 2 else None),
        *((name, str(value)[:200]) for name, value in list(summary.metadata.items())[:limit]),
    ]
    tensors = [(tensor.name, list(tensor.shape), tensor.dtype) for tensor in summary.tensors]
    parts = [facts(f"{summary.model} (checkpoint)", rows), *inner_tables(summary, everything=layers)]
    has_run = any(row.output_shape for row in summary.modules)
    if layers or not has_run:
        parts += [plain(""), table(("tensor", "shape", "type"), tensors[:limit], text_columns=3)]
    if limit and max(0 if has_run else len(tensors), len(summary.metadata)) > limit:
        parts.append(plain("There is more; --layers shows it all.", "dim"))
    if not has_run:
        needed = "--input-shape" if summary.format in ("torchscript", "pt2") else "--arch and --input-shape"
        parts.append(plain(f"For output shapes and multiply-adds, give {needed}.", "dim"))
    return Report(summary.to_dict(), Group(*parts))


def _bundle(summary: BundleSummary, *, layers: bool) -> Report:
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
        *total_rows(summary.totals),
        ("in float", first_few(float_layer_names(list(summary.layers)), 30) or "none" if is_mixed else None),
        *(row for step in summary.steps for row in _step(step)),
        ("versions", ", ".join(f"{name} {version}" for name, version in summary.versions.items()) or None),
    ]
    parts = [facts(f"{summary.model} ({summary.kind})", rows), *inner_tables(summary, everything=layers)]
    # In a plain file, --ignore goes by the nodes' own names.
    if layers and {layer.name for layer in summary.layers} - {row.name for row in summary.modules}:
        listed = [(layer.name, layer.kind, layer.precision.upper(), layer.weights.upper()) for layer in summary.layers]
        parts += [plain(""), table(("layer", "kind", "runs in", "weights"), listed, text_columns=4)]
    return Report(summary.to_dict(), Group(*parts))


def _step(step: Mapping[str, Any]) -> list[tuple[str, object]]:
    from ovdeploy.evaluation.budget import format_value

    if step["name"] == "export":
        outcome = parity_line(step)
    elif step["metric"] is None:
        outcome = f"{step['method']}, accuracy not measured"
    else:
        before, after = (format_value(step[key], step["is_share"]) for key in ("baseline", "achieved"))
        speed = f", {step['speedup']:.2f}× as fast" if step.get("speedup") else ""
        outcome = f"{step['metric']} {before} to {after} on {step['samples']:,} samples{speed}"
    remarks = [("assumed", guess) for guess in step["assumptions"]] + [("warning", text) for text in step["warnings"]]
    return [(step["name"], outcome), *remarks]
