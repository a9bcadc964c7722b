"""Publishes the result of a verb with a budget: its bundle, any new torch weights, and this machine's record."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, TypeVar

from ovdeploy.bundle.hashes import file_hash
from ovdeploy.bundle.local_record import LocalRecord
from ovdeploy.bundle.manifest import ONNX_FILE, library_versions
from ovdeploy.bundle.publishing import publish_bundle
from ovdeploy.compression.results import QuantizeResult
from ovdeploy.compression.select import EvaluatedModel
from ovdeploy.exporting.default_outputs import checkpoint_behind, hub_name_behind, require_same_model

if TYPE_CHECKING:
    from ovdeploy.compression.session import CompressionSession

R = TypeVar("R", bound=QuantizeResult)


def publish_result(session: CompressionSession, best: EvaluatedModel, result: R) -> R:
    """Publish the model, and return the result with its bundle and its checkpoint."""
    source = session.source
    request = session.request
    destination = session.destination
    if request.has_default_output:
        # Another run may have taken the name since this one began.
        require_same_model(request.model, destination)
    if best.bundle.backend == "onnxruntime":
        from ovdeploy.exporting.onnx_metadata import strip_file_metadata

        strip_file_metadata(best.bundle.path / ONNX_FILE)
    step = {"name": request.verb, **result.to_dict(), "transforms": best.recipe.to_json()}
    started_from = checkpoint_behind(request.model)
    record = LocalRecord(session.data_path, started_from, started_from, hub_name_behind(request.model))
    origin = source.manifest.source
    weights = session.stage.root / "weights"
    if best.save_weights:
        from ovdeploy.training.run_folder import checkpoint_path

        checkpoint = checkpoint_path(destination)
        best.save_weights(weights)
        origin = {"architecture": origin.get("architecture"), "sha256": file_hash(weights)}
        record = dataclasses.replace(record, checkpoint=checkpoint.resolve(), made_from_hashes=source.manifest.source)
        result = dataclasses.replace(result, checkpoint=checkpoint)  # type: ignore[call-arg]
    libraries = library_versions(["openvino", "nncf" if result.backend == "openvino" else result.backend])
    manifest = dataclasses.replace(
        best.bundle.manifest,
        **session.task_fields,
        labels=session.labels,
        source=origin,
        original=session.mark_of_original(),
        versions={**source.manifest.versions, **libraries},
        steps=(*source.manifest.steps, step),
    )
    bundle = publish_bundle(session.stage, best.bundle.path, manifest, record)
    if best.save_weights:
        weights.replace(checkpoint)
        record.save(origin["sha256"], checkpoint)
    return dataclasses.replace(result, bundle=bundle)
