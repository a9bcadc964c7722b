"""`inspect`: what a model is, and how it was made."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovdeploy.bundle.folder import Bundle, StrPath
from ovdeploy.bundle.preprocessing import Preprocessing
from ovdeploy.bundle.signature import Signature
from ovdeploy.results import Result
from ovdeploy.runtime.engine import Engine, Settings
from ovdeploy.runtime.kernels import Layer, layer_precisions
from ovdeploy.workflows.defaults import only_float_bundle
from ovdeploy.workflows.models import is_graph

if TYPE_CHECKING:
    from ovdeploy.checkpoints.summary import CheckpointSummary


@dataclass(frozen=True)
class BundleSummary(Result):
    model: str
    kind: str
    task: str
    precision: str
    size_bytes: int
    signature: Signature
    preprocessing: Preprocessing | None
    labels: tuple[str, ...] | None
    # As compiled for `device`.
    device: str
    layers: tuple[Layer, ...]
    source: Mapping[str, Any]
    versions: Mapping[str, str]
    steps: tuple[Mapping[str, Any], ...]


def inspect(
    model: StrPath | None = None, *, device: str = "CPU", key: str | None = None
) -> BundleSummary | CheckpointSummary:
    """Describe a bundle, an IR or an ONNX file, with the precision that each layer really runs in.

    For a checkpoint, describe its tensors and metadata; no architecture is needed.
    """
    if model is not None and not is_graph(model):
        from ovdeploy.checkpoints.summary import summarise

        return summarise(Path(model), key)
    bundle = only_float_bundle() if model is None else Bundle(model)
    manifest, graph = bundle.manifest, bundle.read_model()
    engine = Engine(graph, bundle.signature, Settings(device, inference_precision=manifest.inference_precision))
    return BundleSummary(
        model=str(bundle),
        kind="bundle" if bundle.is_folder else "onnx" if bundle.path.suffix.lower() == ".onnx" else "ir",
        task=manifest.task,
        precision=manifest.precision,
        size_bytes=bundle.size_bytes,
        signature=manifest.signature,
        preprocessing=manifest.preprocessing,
        labels=manifest.labels,
        device=engine.device,
        layers=tuple(layer_precisions(graph, engine.compiled, manifest.modules)),
        source=manifest.source,
        versions=manifest.versions,
        steps=manifest.steps,
    )
