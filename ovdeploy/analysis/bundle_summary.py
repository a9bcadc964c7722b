"""Describes a bundle, an IR or an ONNX file for `inspect`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdeploy.analysis.findings import Findings, ModuleRow, Totals
from ovdeploy.analysis.graph_table import graph_rows
from ovdeploy.bundle.folder import Bundle, is_graph
from ovdeploy.bundle.local_record import LocalRecord
from ovdeploy.bundle.other_formats import OTHER_FORMATS
from ovdeploy.config.defaults import display_name
from ovdeploy.modalities.base import Modality
from ovdeploy.results import Result
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.kernels import Layer, layer_precisions
from ovdeploy.signature import Signature


@dataclass(frozen=True)
class BundleSummary(Findings, Result):
    """What `inspect` finds in a bundle, an IR or an ONNX file, beside the fields of `Findings`.

    Attributes:
        model: The model's path or name.
        kind: "bundle", "ir" or "onnx"; or "exported" for a model that had to be converted first.
        task: What the model's outputs mean, such as "classification".
        precision: The precision that the model was made for.
        size_bytes: The size of the model's files.
        signature: The names, shapes and types of its inputs and outputs.
        preprocessing: How an item becomes its inputs, if that is known.
        labels: The names of its classes, if they are known.
        device: The device that it was compiled for.
        layers: The precision that each layer runs in on that device.
        source: What the model was made from.
        versions: The versions of the libraries that made it.
        steps: The record of each step that made it, such as the export.
    """

    model: str
    kind: str
    task: str
    precision: str
    size_bytes: int
    signature: Signature
    preprocessing: Modality | None
    labels: tuple[str, ...] | None
    device: str
    layers: tuple[Layer, ...]
    source: Mapping[str, Any]
    versions: Mapping[str, str]
    steps: tuple[Mapping[str, Any], ...]


def summarise_graph(model: Any, bundle: Bundle, device: str) -> BundleSummary:
    """Compile `bundle` for the device, and return its summary. `model` is what the user named it by."""
    manifest = bundle.manifest
    settings = Settings(device, inference_precision=manifest.inference_precision)
    rows: list[ModuleRow] = []
    layers: list[Layer] = []
    for name, graph in bundle.read_graphs().items():
        part = bundle.part(name)
        prefix = manifest.node_prefix(name)
        engine = Engine(graph, part.signature, settings)
        rows += [dataclasses.replace(row, name=prefix + row.name) for row in graph_rows(part, graph, engine.compiled)]
        layers += layer_precisions(graph, engine.compiled, manifest.modules, prefix)
    checkpoint = LocalRecord.of(bundle).checkpoint
    return BundleSummary(
        model=str(Path(model)) if is_graph(model) else display_name(model),
        kind=_kind_of(model, bundle),
        task=manifest.task,
        precision=manifest.precision,
        size_bytes=bundle.size_bytes,
        signature=manifest.signature,
        preprocessing=manifest.preprocessing,
        labels=manifest.labels,
        device=engine.device,
        layers=tuple(layers),
        source={**manifest.source, **({"path": str(checkpoint)} if checkpoint else {})},
        versions=manifest.versions,
        steps=manifest.steps,
        modules=tuple(rows),
        totals=Totals.of(rows),
    )


def _kind_of(model: Any, bundle: Bundle) -> str:
    """Return the kind of file that the user named, or "exported" if `bundle` had to be made from it."""
    if not is_graph(model) or Path(model) != bundle.path:
        return "exported"
    if bundle.is_folder:
        return "bundle"
    return {".onnx": "onnx", **OTHER_FORMATS}.get(bundle.path.suffix.lower(), "ir").lower()
