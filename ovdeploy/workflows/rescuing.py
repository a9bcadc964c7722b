"""`quantize --finetune`: training, for where calibration misses the budget or pays for it in speed."""

from __future__ import annotations

import dataclasses

from ovdeploy import journal
from ovdeploy.calibration.judging import Judged, Shipped
from ovdeploy.checkpoints.nncf_internals import is_wrapped
from ovdeploy.errors import InputError
from ovdeploy.training.plan import Plan
from ovdeploy.training.run_folder import claimed
from ovdeploy.training.team import Team
from ovdeploy.workflows.assignment import Assignment
from ovdeploy.workflows.finetune import Lesson
from ovdeploy.workflows.options import Placement
from ovdeploy.workflows.quantize_result import QuantizeResult, TrainedResult
from ovdeploy.workflows.request import Request
from ovdeploy.workflows.schooling import School, checkpoint_path, publish_trained
from ovdeploy.workflows.sources import open_trainee

# Layers in float are worth training for if they make the model this much slower.
_COSTLY = 1.03


def open_school(assignment: Assignment, request: Request) -> School:
    """All that training needs is checked before calibration takes its time."""
    plan = Plan(**request.training)
    checkpoint_path(assignment.destination)
    trainee = open_trainee(request.model, request.options, assignment)
    if is_wrapped(trainee.module):
        raise InputError("The model is quantized already. Start from its float model, or train it with finetune.")
    school = School.open(assignment, trainee, plan, request.material, request.options, Team())
    limits = assignment.terms.limits
    # Calibration must leave time to train.
    assignment.trials.limits = dataclasses.replace(limits, timeout=limits.timeout and limits.timeout / 3)
    return school


def rescue(
    school: School, placement: Placement, calibrated: Judged, plain: Shipped | None
) -> tuple[QuantizeResult, str] | None:
    """The trained result, published if it passes; None where the calibrated one is to be preferred."""
    assignment = school.assignment
    assignment.trials.limits = assignment.terms.limits
    if calibrated.verdict.met and calibrated.is_compressed:
        if plain is None or _int8_layers(calibrated) >= _int8_layers(plain):
            return None
        (with_floats, without), is_steady = assignment.latencies([calibrated.bundle, plain.bundle])
        slower = f"{with_floats / without - 1:.0%} slower" if is_steady else "slower, by how much is not known"
        cost = f"Its layers in float make the calibrated model {slower}"
        if is_steady and with_floats < _COSTLY * without:
            journal.note(f"{cost}, which is not worth training for")
            return None
        journal.note(f"{cost}, so it is trained with all of them in INT8")
    else:
        journal.note("Calibration missed the budget, so the model is trained")
    assignment.enter_context(claimed(school.run_path))
    lesson = Lesson(school, placement)
    run, trained = lesson.learn()
    assert trained is not None
    if calibrated.verdict.met and calibrated.is_compressed:
        if not trained.verdict.met:
            journal.note("Training missed the budget, so the calibrated model is kept")
            return None
        (before, after), is_steady = assignment.latencies([calibrated.bundle, trained.bundle])
        is_faster = after < before if is_steady else _int8_layers(trained) > _int8_layers(calibrated)
        if not is_faster:
            journal.note("The trained model is no faster, so the calibrated one is kept")
            return None
    # Where both miss, the figures to tell are those of the closer.
    is_set_back = (
        not trained.verdict.met and calibrated.is_compressed and calibrated.verdict.drop < trained.verdict.drop
    )
    result = assignment.conclude(
        calibrated if is_set_back else trained, TrainedResult, checkpoint=None, history=tuple(run.history)
    )
    if result.met:
        result = publish_trained(assignment, trained, result, run.best_trainee(), lesson.recipe | {"verb": "quantize"})
    return result, run.stopped


def _int8_layers(model: Judged | Shipped) -> int:
    return sum(layer.precision == "int8" for layer in model.layers)
