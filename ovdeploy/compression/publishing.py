"""Publishes the result of a verb with a budget: its bundle, any new torch weights, and the cached note of its paths."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

from ovdeploy.bundle.hashes import file_hash
from ovdeploy.bundle.local_record import LocalRecord
from ovdeploy.bundle.manifest import ONNX_FILE, library_versions
from ovdeploy.bundle.publishing import publish_bundle, write_with_tower
from ovdeploy.compression.advice import explain_miss, explain_nothing_quantized
from ovdeploy.compression.results import QuantizeResult, TrainedResult
from ovdeploy.compression.select import EvaluatedModel, Outcome
from ovdeploy.compression.session import CompressionSession
from ovdeploy.errors import BudgetError
from ovdeploy.exporting.default_outputs import checkpoint_behind, hub_name_behind, require_same_model
from ovdeploy.simplifying.rewrites import rewrites_in
from ovdeploy.transforms.base import Stage

R = TypeVar("R", bound=QuantizeResult)


def publish(session: CompressionSession, outcome: Outcome, result: R, remedies: Sequence[str] = ()) -> R:
    """Publish the best model and any new torch weights, and return `result` with its bundle.

    If the budget was missed, write nothing and raise BudgetError, whose message suggests the `remedies`.
    """
    best = outcome.best
    if result.met is False:
        has_model = best.is_compressed or isinstance(result, TrainedResult)
        raise BudgetError(
            explain_miss(result, outcome.stopped, remedies) if has_model else explain_nothing_quantized(result),
            result,
        )
    return _write(session, best, result)


def _transforms_of(best: EvaluatedModel) -> list[dict[str, Any]]:
    """Return the steps that made a model, as its manifest records them, with the exact rewrites that passed."""
    steps = best.recipe.to_json()
    graphs = best.bundle.read_graphs().values() if best.bundle.backend == "openvino" else ()
    applied = list(dict.fromkeys(name for graph in graphs for name in rewrites_in(graph)))
    if applied:
        # They are made just before the graphs get their precision.
        place = sum(step.stage < Stage.PRECISION for step in best.recipe)
        steps.insert(place, {"name": "exact-rewrites", "settings": {"applied": applied}})
    return steps


def _write(session: CompressionSession, best: EvaluatedModel, result: R) -> R:
    """Write the model to its destination, and return the result with its bundle and its checkpoint."""
    source = session.whole or session.source
    made = best.bundle
    if session.whole and session.source.tower:
        made = write_with_tower(session.stage.new_folder(), session.whole, session.source.tower, made)
    request = session.request
    destination = session.destination
    if request.has_default_output:
        # Another run may have taken the name since this one began.
        require_same_model(request.model, destination)
    if best.bundle.backend == "onnxruntime":
        from ovdeploy.exporting.onnx_metadata import strip_file_metadata

        strip_file_metadata(best.bundle.path / ONNX_FILE)
    step = {"name": request.verb, **result.to_dict(), "transforms": _transforms_of(best)}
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
        made.manifest,
        # An image and text model takes any classes, so it learns nothing of its task from the data.
        **({} if made.manifest.towers else {**session.task_fields, "labels": session.labels}),
        source=origin,
        original=session.mark_of_original(),
        versions={**source.manifest.versions, **libraries},
        steps=(*source.manifest.steps, step),
    )
    bundle = publish_bundle(session.stage, made.path, manifest, record)
    if best.save_weights:
        weights.replace(checkpoint)
        record.save(origin["sha256"], checkpoint)
    return dataclasses.replace(result, bundle=bundle)
