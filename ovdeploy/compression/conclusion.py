"""Puts together a run's result, from the model that `select` chose."""

from __future__ import annotations

import dataclasses
import functools
import time
from typing import Any, TypeVar

from ovdeploy.bundle.folder import Bundle
from ovdeploy.compression.advice import explain_if_slow
from ovdeploy.compression.changed_samples import changes_of
from ovdeploy.compression.results import QuantizeResult, Speed
from ovdeploy.compression.select import EvaluatedModel
from ovdeploy.compression.session import CompressionSession
from ovdeploy.compression.timing import cascade_speed, profile_bundle
from ovdeploy.runtime.arithmetic import judged_precision
from ovdeploy.runtime.cascade_speed import CascadeSpeed
from ovdeploy.runtime.devices import this_machine
from ovdeploy.runtime.kernels import time_by_module
from ovdeploy.tasks.changes import Changes
from ovdeploy.tasks.choosing import with_task_of

R = TypeVar("R", bound=QuantizeResult)
_TIMING_SECONDS = 1.0


def conclude(
    session: CompressionSession, best: EvaluatedModel, kind: type[R], speed: Speed | None = None, **more: Any
) -> R:
    """Return a result of the class `kind`, with the verdict, speed and layers of `best`.

    The model is timed unless `speed` is given. `more` adds fields, or replaces them.
    """
    request = session.request
    evaluator = session.evaluator if session.has_data else None
    manifest = best.bundle.manifest
    arithmetic = judged_precision(manifest, session.settings.device)
    settings = dataclasses.replace(session.settings, inference_precision=arithmetic)
    if evaluator and best.scores and best.passed:
        evaluator.warn_of_limits(best.scores)
    if speed is None:
        speed, _, _ = session.speed_of(best.bundle, _TIMING_SECONDS)
    times = functools.cache(lambda: profile_bundle(best.bundle, session.feed_for(best.bundle), settings))
    not_faster = explain_if_slow(speed, best, request.verb, settings.device, times) if best.passed else None
    costs = time_by_module(times(), manifest.modules) if manifest.precision == "int8" and best.float_layers else ()
    # Where the run was on one tower alone, the other ships beside it as it is.
    beside = session.whole.size_bytes - session.source.size_bytes if session.whole else 0
    fields = {
        **vars(best.verdict if best.is_compressed else dataclasses.replace(best.verdict, met=False)),
        **vars(speed),
        "bundle": None,
        "precision": manifest.precision,
        "inference_precisions": manifest.inference_precisions,
        "method": best.title,
        "float_layers": best.float_layers,
        "float_towers": _float_towers(session, best.bundle),
        "layers": tuple(best.layers),
        "size_bytes": best.bundle.size_bytes + beside,
        "float_size_bytes": session.source.size_bytes + beside,
        "device": settings.device,
        "budget": request.budget,
        "calibration_samples": len(evaluator.calibration) if evaluator else 0,
        "trials": tuple(session.trials),
        "seconds": round(time.monotonic() - request.limits.started, 2),
        "recipe": session.recipe(),
        "assumptions": tuple(session.messages.assumptions),
        "warnings": tuple(session.messages.warnings),
        "backend": best.bundle.backend,
        "higher_is_better": evaluator.metric.higher_is_better if evaluator else True,
        "destination": session.destination,
        "changes": _changes(session, best) if evaluator else None,
        "float_costs": tuple(row for row in costs if row.module in best.float_layers),
        "not_faster": not_faster,
        "faster_unconfirmed": best.faster_unconfirmed,
        "machine": this_machine(settings.device),
        "cascade": _cascade_speed(session, best.bundle) if evaluator else None,
        "verb": request.verb,
    }
    return kind(**fields | more)


def _float_towers(session: CompressionSession, bundle: Bundle) -> tuple[str, ...]:
    """Return the kinds of item, such as "text", whose towers were left as they were exported, for want of data."""
    if session.whole:
        return (session.whole.manifest.modality.kind,)
    is_compressed = bundle.manifest.precision != "fp32"
    return tuple(tower.name for tower in bundle.manifest.towers if is_compressed and not tower.precision)


def _cascade_speed(session: CompressionSession, bundle: Bundle) -> CascadeSpeed | None:
    feeds = (session.resized_for(feed, bundle) for feed in session.timed_feeds)
    return cascade_speed(bundle, feeds, session.settings.device)


def _changes(session: CompressionSession, best: EvaluatedModel) -> Changes | None:
    """Return how the model's answers differ from the float model's, using class names in place of class numbers."""
    manifest = with_task_of(session.evaluator.task, session.source.manifest)
    labels = session.labels or session.evaluator.task.manifest.labels
    return changes_of(best.scores, dataclasses.replace(manifest, labels=labels))
