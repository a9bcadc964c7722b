"""The passes that train: quantization-aware training, by itself or where calibration is not enough."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path

from ovdeploy import journal
from ovdeploy.calibration.planning import QuantizationScope
from ovdeploy.checkpoints.nncf_internals import is_wrapped, use_plain_kernels
from ovdeploy.checkpoints.own_format import write_checkpoint
from ovdeploy.checkpoints.reading import Checkpoint
from ovdeploy.checkpoints.restoring import fill
from ovdeploy.compression.fair_baseline import require_fair_baseline
from ovdeploy.compression.select import Candidate, Candidates, EvaluatedModel, is_settled
from ovdeploy.compression.session import CompressionSession
from ovdeploy.errors import InputError
from ovdeploy.evaluation.cost import bundle_cost
from ovdeploy.search.ptq import PostTrainingQuantization
from ovdeploy.settings.data import DataSources
from ovdeploy.training.config import TrainingConfig
from ovdeploy.training.data import split_training_data
from ovdeploy.training.magnitude import MagnitudePruning
from ovdeploy.training.process_group import ProcessGroup
from ovdeploy.training.resuming import identity_of, require_same
from ovdeploy.training.run_folder import Epoch, RunFolder, archive_run, check_outputs, lock_run, run_path
from ovdeploy.training.seeding import seeded
from ovdeploy.training.setup import TrainingSetup
from ovdeploy.training.trainable import TrainableModel
from ovdeploy.training.trainer import Trainer
from ovdeploy.training.wrapping import unwrap
from ovdeploy.transforms.base import Recipe
from ovdeploy.transforms.float_training import FloatTraining
from ovdeploy.transforms.quantized_training import QuantizedTraining

# Layers in float are worth training for if they make the model this much slower.
_COSTLY = 1.03


def open_training(
    session: CompressionSession,
    trainable: TrainableModel,
    config: TrainingConfig,
    group: ProcessGroup,
    sources: DataSources | None = None,
) -> TrainingSetup:
    """Open the session's data and the training data, and return the set-up for training on them.

    Calibration draws on the training data, unless the user gave calibration data.
    """
    request = session.request
    session.source = trainable.source
    sources = sources or request.sources
    check_outputs(session.destination, config, trainable.model.path)
    # A loader that shuffles must give every process, and a resumed run, the same order.
    with seeded(config.seed):
        data, samples = split_training_data(trainable.source, sources, config, request.options, session)
        session.open_data(data, samples if sources.calibration_data is None else sources.calibration_data)
    if is_wrapped(trainable.module):
        require_fair_baseline(session, trainable)
    return TrainingSetup.of(trainable, config, group, samples, session.evaluator, request.limits, session.export)


def open_float_training(session: CompressionSession, config: TrainingConfig) -> TrainingSetup:
    """Open the session's torch model, which must not be quantized, and return the set-up to train it in one process."""
    trainable = session.open_trainable()
    if is_wrapped(trainable.module):
        raise InputError("The model is quantized already. Start from its float model, or train it with finetune.")
    return open_training(session, trainable, config, ProcessGroup())


def while_training(session: CompressionSession, trainer: Trainer, offer: Callable[[], Candidate]) -> Candidates:
    """Run the trainer's epochs, yield `offer()` whenever the best weights are safely in budget, and at the end.

    `offer` makes a candidate of the best weights. Training ends early once a candidate's verdict is good enough. Every
    process of a distributed run calls this, and only the main one yields. It returns why training stopped.
    """
    group = trainer.setup.group
    evaluator = trainer.setup.evaluator
    result = None
    for _ in trainer.epochs():
        # The last test is kept for the end.
        is_worth_a_test = trainer.may_stop and trainer.best_epoch != trainer.tested_epoch and evaluator.tests_left > 1
        if group.broadcast(is_worth_a_test):
            trainer.tested_epoch = trainer.best_epoch
            result = (yield offer()) if group.is_main else None
            if group.broadcast(result is not None and _ends_training(result, session)):
                return trainer.stopped
            trainer.reject_best()
    if not group.is_main or (result and trainer.best_epoch == trainer.tested_epoch):
        return trainer.stopped
    if trainer.best_epoch < 0:
        yield dataclasses.replace(offer(), title="an unfinished model", objection=lambda _: "training stopped early")
        text = f"{trainer.stopped} before the target sparsity or precision was reached"
        return dataclasses.replace(trainer.stopped, text=text)
    # Only a resumed run comes here with weights that were tested already.
    yield dataclasses.replace(offer(), is_repeat=trainer.best_epoch == trainer.tested_epoch)
    return trainer.stopped


def _ends_training(tested: EvaluatedModel, session: CompressionSession) -> bool:
    """Return whether a tested model leaves nothing that further training could gain."""
    # No training gives a model the INT8 layers that it lacks.
    if not tested.is_compressed:
        return tested.verdict.met is not False
    return is_settled(tested, session)


def trained_title(method: str, trainer: Trainer) -> str:
    """Return a candidate's title with its best epoch, such as "INT8, 3 epochs of training"."""
    if trainer.best_epoch <= 0:
        return f"{method}, no epoch of training"
    epochs = "1 epoch" if trainer.best_epoch == 1 else f"{trainer.best_epoch} epochs"
    return f"{method}, {epochs} of training"


class Training:
    """The pass of `finetune`: quantization-aware training, or training in float.

    Args:
        session: The run, whose data is open.
        setup: The model, the training data and the options.
        scope: Which layers get quantizers, or None to train in float.
        resumed: The checkpoint to continue from, if any.
    """

    def __init__(
        self,
        session: CompressionSession,
        setup: TrainingSetup,
        scope: QuantizationScope | None,
        resumed: Checkpoint | None = None,
    ) -> None:
        self.setup = setup
        self._scope = scope
        self._resumed = resumed
        self.history: list[Epoch] = []
        how = {"verb": "finetune", "precision": "int8" if scope else "fp32", "processes": setup.group.size}
        self._identity = identity_of(session.evaluator, setup, **how, **vars(scope or QuantizationScope()))
        if resumed and resumed.own:
            require_same(resumed.path, resumed.own.recipe, self._identity)
        self._student = (
            _restored(setup.for_device(setup.trainable, scope), resumed)
            if resumed
            else setup.student(setup.trainable, scope)
        )

    def candidates(self, session: CompressionSession, best: EvaluatedModel | None) -> Candidates:
        """Train, with checkpoints in the run's folder, and yield the best weights whenever they are worth a test."""
        setup = self.setup
        resumed = self._resumed
        folder = run_path(session.destination, self.setup.config)
        policies = setup.named_policies()
        is_pruned = any(isinstance(policy, MagnitudePruning) for policy in policies)
        trainer = Trainer(setup, self._student, policies, RunFolder(folder, self._identity), recovering=is_pruned)
        if resumed and resumed.own:
            trainer.load_state_dict(resumed.own.training)
            journal.note(f"Resuming after epoch {trainer.history[-1].epoch}, from {resumed.path}")
        if setup.group.is_main:
            if not resumed or resumed.path.parent.resolve() != folder.resolve():
                archive_run(folder)
            if setup.config.save_initial and not resumed:
                write_checkpoint(setup.config.save_initial, setup.trainable.model, self._identity)
            journal.note(f"Checkpoints and history go to {folder}")

        def offer() -> Candidate:
            # A copy, since training may go on, and this candidate be published after all.
            weights = trainer.best_model().model

            def save_weights(path: Path) -> None:
                write_checkpoint(path, weights, self._identity | {"verb": session.request.verb})

            title = trained_title("INT8" if self._scope else "FP32", trainer)
            options = {"epochs": max(trainer.best_epoch, 0)}
            training = QuantizedTraining(options=options) if self._scope else FloatTraining(options=options)
            return Candidate(title, trainer.best_loaded(), Recipe((training,)), save_weights=save_weights)

        self.history = trainer.history
        stopped = yield from while_training(session, trainer, offer)
        setup.warn_of_duplicates()
        return stopped


class QatFallback:
    """The pass that tries quantization-aware training after post-training quantization.

    It trains only if that did not confirm the budget, or left layers in float that make the model notably slower.
    """

    def __init__(self, setup: TrainingSetup, calibration: PostTrainingQuantization) -> None:
        self._setup = setup
        self._calibration = calibration
        self.history: list[Epoch] = []

    def candidates(self, session: CompressionSession, best: EvaluatedModel | None) -> Candidates:
        """Yield the candidates of quantization-aware training; or none, if calibration's result is good enough."""
        if not (best and best.passed):
            journal.note("Calibration missed the budget, so the model is trained")
        elif not is_settled(best, session):
            journal.note("The samples do not confirm the budget after calibration, so the model is trained")
        elif not self._has_costly_float_layers(session, best):
            return None
        session.enter_context(lock_run(run_path(session.destination, self._setup.config)))
        training = Training(session, self._setup, session.request.scope)
        stopped = yield from training.candidates(session, best)
        self.history = training.history
        return stopped

    def _has_costly_float_layers(self, session: CompressionSession, calibrated: EvaluatedModel) -> bool:
        """Return whether the calibrated model's float layers slow it enough to train for, and tell the user."""
        plain = self._calibration.first
        if plain is None:
            return False
        mixed_cost = bundle_cost(calibrated.bundle, session.feed, session.settings.device)
        slowdown = mixed_cost / bundle_cost(plain.bundle, session.feed, session.settings.device)
        if slowdown <= 1:
            return False
        is_costly = slowdown >= _COSTLY
        decision = "so it is trained with all of them in INT8" if is_costly else "which is not worth training for"
        journal.note(f"Layers in float make the calibrated model an estimated {slowdown - 1:.0%} slower, {decision}")
        return is_costly


def _restored(trainable: TrainableModel, resumed: Checkpoint) -> TrainableModel:
    """Return the model with the weights, and any quantizers, of the checkpoint that is resumed."""
    assert resumed.own is not None
    module = unwrap(trainable.module)
    fill(module, resumed.own, resumed.choose()[1], trainable.model.architecture)
    if is_wrapped(module):
        use_plain_kernels()
    return trainable.with_module(module.eval())
