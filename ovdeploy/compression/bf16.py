"""Judges a run's chosen model once more with its float parts in BF16, on a CPU where that is faster."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from ovdeploy import journal
from ovdeploy.errors import InputError, gist
from ovdeploy.evaluation.cost import bundle_cost
from ovdeploy.evaluation.formatting import format_drop

if TYPE_CHECKING:
    from ovdeploy.compression.select import EvaluatedModel
    from ovdeploy.compression.session import CompressionSession

# A smaller estimated gain is not worth a second arithmetic.
_LEAST_GAIN = 1.01


def with_bf16_if_it_holds(best: EvaluatedModel, session: CompressionSession) -> EvaluatedModel:
    """Return `best`, marked to run its float parts in BF16 if that is faster here and keeps its verdict.

    The verdict is then the worse of the two arithmetics'. This uses up no held-out test: BF16 is tried once, and only
    on a model that has passed in FP32, so it gives no model a further chance to pass by luck.
    """
    in_fp32 = dataclasses.replace(best, bundle=best.bundle.with_faster_precision(None))
    if not _is_worth_a_test(in_fp32, session):
        return in_fp32
    try:
        model = session.load(best.bundle.with_inference_precision("bf16"))
        with journal.muted():
            verdict, scores = session.evaluator_for(best.bundle).test(
                model.engine, f"{best.title} in BF16", is_unsearched=best.is_unsearched, is_repeat=True
            )
    except (InputError, RuntimeError) as error:
        journal.note(f"The float parts stay in FP32, since they cannot run in BF16: {gist(error)}")
        return in_fp32
    if verdict.met is False or (verdict.is_unconfirmed and best.is_confirmed):
        reason = "; ".join(verdict.faults or verdict.doubts)
        reason = reason or f"the drop could be {format_drop(verdict.drop_bound, verdict.is_share)}"
        journal.note(f"The float parts stay in FP32, since in BF16 {reason}")
        return in_fp32
    in_both = dataclasses.replace(best, bundle=best.bundle.with_faster_precision("bf16"))
    if (verdict.is_unconfirmed, verdict.drop_bound) > (best.verdict.is_unconfirmed, best.verdict.drop_bound):
        return dataclasses.replace(in_both, verdict=verdict, scores=scores)
    return in_both


def _is_worth_a_test(best: EvaluatedModel, session: CompressionSession) -> bool:
    """Return whether `best` has passed in FP32 on a CPU that prefers BF16, and is estimated to be faster in that."""
    bundle = best.bundle
    has_passed_in_fp32 = session.has_data and best.passed and bundle.manifest.inference_precision == "f32"
    if not (has_passed_in_fp32 and bundle.backend == "openvino" and session.prefers_bf16):
        return False
    feed = session.feed_for(bundle)
    in_bf16 = bundle_cost(bundle.with_inference_precision("bf16"), feed, "CPU")
    return bundle_cost(bundle, feed, "CPU") > _LEAST_GAIN * in_bf16
