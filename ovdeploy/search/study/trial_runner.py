"""Makes candidates and scores them on the search samples. Each process of a search has one."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.calibration.fitting import Calibration
from ovdeploy.calibration.planning import normalised
from ovdeploy.checkpoints.own_format import SUFFIX, write_checkpoint
from ovdeploy.compression.reductions.reducer import Reducer, Reduction
from ovdeploy.compression.reductions.token_merging import MERGING
from ovdeploy.compression.request import Request
from ovdeploy.compression.session import CompressionSession
from ovdeploy.config.defaults import find_data
from ovdeploy.errors import InputError, OvdeployError, gist
from ovdeploy.evaluation.limits import LimitReached, Limits
from ovdeploy.exporting.attempts import without_paths
from ovdeploy.pruning.iterative import IterativePruner
from ovdeploy.pruning.pruner import Pruner
from ovdeploy.results import jsonable
from ovdeploy.runtime.kernels import float_layer_names
from ovdeploy.runtime.loading import LoadedModel
from ovdeploy.search.precision.quantized_graph import QuantizedGraph
from ovdeploy.search.precision.search import PrecisionSearch
from ovdeploy.search.ptq import PostTrainingQuantization, ir_backend
from ovdeploy.search.qat import open_float_training
from ovdeploy.search.study.records import StudyTrial
from ovdeploy.search.study.space import CALIBRATION
from ovdeploy.search.study.storage import record_of, save_record
from ovdeploy.settings.pruning import PruningSchedule
from ovdeploy.training.balancing import balance
from ovdeploy.training.config import TrainingConfig
from ovdeploy.training.run_folder import Epoch
from ovdeploy.training.setup import CALIBRATION_BATCH, TrainingSetup
from ovdeploy.training.smaller_input import SmallerInput
from ovdeploy.training.trainable import TrainableModel
from ovdeploy.training.trainer import Trainer

BUNDLE, WEIGHTS = "model.ov", f"weights{SUFFIX}"
_RANGES = {"minmax": "MINMAX", "quantile": "MEAN_QUANTILE"}
# Less than this is not worth a step of pruning.
LEAST_MACS = 0.02
# Trials of unequal length are compared at the same tenths of their training.
_REPORTS = 10
# A reduced model that needs more is slower than a milder reduction.
_REPAIR_TRIALS = 5


@dataclass(frozen=True)
class Job:
    request: Request
    config: TrainingConfig
    destination: Path
    # The user's own ranges.
    search: Mapping[str, Any]
    allow_resize: bool = False


@dataclass(frozen=True)
class TrialModel:
    bundle: Bundle
    title: str
    trainable: TrainableModel | None = None
    history: tuple[Epoch, ...] = ()
    # Whether it is the float model itself, whose scores are known.
    is_source: bool = False


class TrialRunner:
    def __init__(self, job: Job, session: CompressionSession) -> None:
        self.job, self.session, self.scope, sources = job, session, job.request.scope, job.request.sources
        self.setup = None if sources.train_data is None else open_float_training(session, job.config)
        if self.setup is None:
            session.open_source()
            if (data := find_data(session.source) if sources.data is None else sources.data) is None:
                raise InputError("optimize needs real samples to evaluate on. Pass --data, or put them in ./data.")
            session.open_data(data, sources.calibration_data)
        self.reducer = Reducer(session)

    @functools.cached_property
    def search(self) -> PrecisionSearch:
        """The calibration search of `quantize`."""
        return PostTrainingQuantization().search(self.session)

    @functools.cached_property
    def pruner(self) -> Pruner | None:
        assert self.setup is not None
        trainable = self.setup.trainable
        try:
            return Pruner(trainable.module, trainable.example_call)
        except InputError as error:
            journal.note(f"Skipping pruning: {error}")
            return None

    def iterative_pruner(self, setup: TrainingSetup) -> IterativePruner | None:
        if self.pruner is None:
            return None
        # A trial's time is best spent in one long run at the end.
        return IterativePruner(
            setup.trainable, self.pruner, PruningSchedule(step_epochs=0), setup.export, setup.evaluator, setup
        )

    def attempt(self, trial: optuna.Trial, folder: Path, make: Callable[[], TrialModel]) -> StudyTrial:
        """Whatever goes wrong becomes the candidate's record. Its files end up in `folder`."""
        started = time.monotonic()
        outcome: dict[str, Any]
        try:
            made = make()
            loaded, evaluator = self.session.load(made.bundle), self.session.evaluator_for(made.bundle)
            score = evaluator.validate(evaluator.reference if made.is_source else loaded.engine)
            # No search tuned a fixed candidate, so it may exceed the budget by the margin; the held-out test decides.
            allowed = evaluator.budget.allowed(score.baseline)
            lenient = 2 * allowed - score.aim
            is_inside = score.drop <= (lenient if record_of(trial).kind == "fixed" else score.aim)
            outcome = {
                "title": made.title,
                "state": "complete",
                "achieved": score.achieved,
                "drop": score.drop,
                "accepted": is_inside and not score.faults,
                "borderline": not is_inside and score.drop <= allowed and not score.faults,
                "error": "; ".join(score.faults) or None,
                "size_bytes": made.bundle.size_bytes,
                "float_layers": float_layer_names(loaded.layers),
                "history": jsonable(made.history),
                "work": round(self.reducer.work(Reduction.of(record_of(trial).parameters)), 3),
            }
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(made.bundle.path, folder / BUNDLE)
            if made.trainable:
                write_checkpoint(
                    folder / WEIGHTS, made.trainable.model, {"verb": "optimize", **record_of(trial).parameters}
                )
        except optuna.TrialPruned as reason:
            outcome = {"state": "stopped", "error": str(reason)}
        except Exception as error:
            # A full disk would fail every trial alike.
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EIO):
                raise
            journal.log.info("Candidate %d failed", trial.number, exc_info=True)
            told = gist(error) if isinstance(error, OvdeployError) else f"{type(error).__name__}: {gist(error)}"
            outcome = {"state": "failed", "error": without_paths(told)}
        return save_record(trial, record_of(trial, seconds=round(time.monotonic() - started, 1), **outcome))

    def calibrated(self, source: Bundle, parameters: Mapping[str, Any], limits: Limits) -> Bundle:
        """`source` is in float, and has had the parameters' reductions."""
        reduction, scope = Reduction.of(parameters), self.scope
        if reduction.merged_tokens:
            scope = dataclasses.replace(scope, ignore=[*scope.patterns, f"{MERGING}/*"])
        if reduction:
            evaluator = self.session.evaluator_from(source)
            if evaluator.is_clearly_lost(evaluator.reference, title_of(parameters)):
                raise optuna.TrialPruned("far over the budget even in float")
            with journal.muted():
                backend = ir_backend(evaluator, scope, self.session.settings)
            search = PrecisionSearch(backend, evaluator, dataclasses.replace(limits, max_trials=_REPAIR_TRIALS))
        else:
            search = self.search
        if reduction and not parameters.keys() & {"smoothing", *CALIBRATION}:
            return self.session.save(_plain_or_repaired(search).build(), like=source)
        usual = search.backend.config
        activations = parameters.get("activations", "auto")
        quantization = dataclasses.replace(
            usual,
            ranges=_RANGES.get(parameters.get("ranges", ""), usual.ranges),
            asymmetric=usual.asymmetric if activations == "auto" else activations == "asymmetric",
            full_bias_correction=parameters.get("bias_correction") == "full",
            smoothing=parameters.get("smoothing", usual.smoothing),
        )
        if source is search.evaluator.source:
            # The back end has the statistics of its own model already.
            return self.session.save(search.backend.calibrate(quantization).build(), like=source)
        graph = source.read_model()
        quantization = dataclasses.replace(quantization, ignored=scope.float_nodes(graph, source.manifest))
        evaluator = search.evaluator
        calibration = Calibration(normalised(graph), evaluator.signature, evaluator.calibration, quantization)
        return self.session.save(calibration.fitted(quantization).build(), like=source)

    def searched(self, trial: optuna.Trial, seconds: float) -> TrialModel:
        """Prune, train, reduce and quantize as the trial's parameters say; training must end within `seconds`."""
        parameters, limits = record_of(trial).parameters, Limits(max(seconds, 1e-3))
        how, title = parameters.get("quantization", "calibrate"), title_of(parameters)
        reduction = Reduction.of(parameters)
        if self.setup is None or is_only_reduced(parameters):
            source = self.reducer.reduced(self.session.source, reduction)
            return TrialModel(self.calibrated(source, parameters, limits), title)
        changes = {name: value for name, value in parameters.items() if name in TrainingConfig.__dataclass_fields__}
        config = dataclasses.replace(self.job.config, min_epochs=0, **changes)
        base, smaller = self._setup_for(reduction, limits)
        setup, history = base.with_config(config), list[Epoch]()
        trainable, iterative = setup.trainable.copy(), self.iterative_pruner(setup)
        if (is_pruned := parameters["macs"] >= LEAST_MACS) and not iterative:
            raise InputError("the model cannot be pruned")
        # The usual range of rates is for recovering from pruning, and far too high for anything else.
        rate = config.lr if "lr" in self.job.search and not is_pruned else self.job.config.lr
        if is_pruned or (smaller and how != "train"):
            if iterative and is_pruned:
                trainer = iterative.start(iterative.to_share(parameters["macs"]), more=smaller)
            else:
                gentle = base.with_config(dataclasses.replace(config, lr=rate))
                trainer = Trainer(gentle, trainable, [*gentle.named_policies(), *smaller], recovering=False)
                title = title.replace(reduction.titles[0], f"trained for {reduction.titles[0]}")
            trainable, history = self._train(trainer, trial, config.epochs), trainer.whole_history
            title += _cut_short(trainer)
        if how == "train":
            setup = base.with_config(
                dataclasses.replace(config, epochs=quantized_epochs(config.epochs, is_pruned=is_pruned), lr=rate)
            )
            policies = [*([] if is_pruned else setup.named_policies()), *smaller]
            trainer = Trainer(setup, setup.student(trainable, self.scope), policies, recovering=False, earlier=history)
            any(trainer.may_stop for _ in trainer.epochs())
            bundle = trainer.best_loaded().bundle
            return TrialModel(
                bundle if smaller else self.reducer.reduced(bundle, reduction),
                title + _cut_short(trainer),
                trainer.best_model(),
                tuple(trainer.whole_history),
            )
        if how == "calibrate":
            balance(trainable.module, list(trainable.calls(setup.evaluator.calibration, CALIBRATION_BATCH)))
        bundle = self.reducer.reduced(trainable.export(self.session.stage.new_folder()), reduction)
        return TrialModel(
            self.calibrated(bundle, parameters, limits) if how == "calibrate" else bundle,
            title,
            trainable,
            tuple(history),
        )

    def smaller_input(self, reduction: Reduction) -> list[SmallerInput]:
        """The policy that trains at this reduction's size, if the torch model can. A detector's heads would differ."""
        if self.setup is None or not reduction.input_size or self.session.evaluator.task.lists_objects:
            return []
        policy = SmallerInput(self.reducer.size_of(reduction))
        return [policy] if policy.suits(self.setup.trainable) else []

    def _setup_for(self, reduction: Reduction, limits: Limits) -> tuple[TrainingSetup, list[SmallerInput]]:
        """Training at a smaller size is scored at that size."""
        assert self.setup is not None
        session, setup = self.session, dataclasses.replace(self.setup, limits=limits)
        if not (smaller := self.smaller_input(reduction)):
            return setup, []

        def export(trainable: TrainableModel) -> LoadedModel:
            whole = trainable.export(session.stage.new_folder())
            reduced = self.reducer.reduced(whole, reduction)
            shutil.rmtree(whole.path)
            return session.load(reduced)

        evaluator = session.evaluator_from(self.reducer.reduced(session.source, reduction))
        return dataclasses.replace(setup, evaluator=evaluator, export=export), smaller

    def _train(self, trainer: Trainer, trial: optuna.Trial, epochs: int) -> TrainableModel:
        reported = 0
        for epoch in trainer.epochs():
            for tenth in range(reported + 1, _REPORTS * epoch.epoch // max(epochs, 1) + 1):
                trial.report(-epoch.drop, reported := tenth)
            # A trial inside the budget is never stopped: it may trail the others only because it is smaller.
            if trainer.best and not trainer.best.is_safe and 0 < reported < _REPORTS and trial.should_prune():
                raise optuna.TrialPruned(f"behind the earlier trials after {epoch.epoch} of {epochs} epochs")
        return trainer.best_model()


def _plain_or_repaired(search: PrecisionSearch) -> QuantizedGraph:
    """Plain INT8, unless the reduced model is inside the budget in float, and only INT8 takes it over."""
    plain, evaluator = search.first(), search.evaluator
    with contextlib.suppress(LimitReached), journal.muted():
        if not search.judge.run(plain).accepted and evaluator.validate(evaluator.reference).is_safe:
            return next(search.improve(plain), plain)
    return plain


def _cut_short(trainer: Trainer) -> str:
    """A title's suffix where the timeout ended training, since the recipe would then train for longer."""
    return ", cut short" if trainer.timed_out else ""


def quantized_epochs(epochs: int, *, is_pruned: bool) -> int:
    return -(-epochs // 4) if is_pruned else epochs


def is_only_reduced(parameters: Mapping[str, Any]) -> bool:
    """Whether a trial reduces the float model and calibrates it, with no pruning or training."""
    is_plain = parameters.get("macs", 0) < LEAST_MACS and parameters.get("quantization", "calibrate") == "calibrate"
    return bool(Reduction.of(parameters)) and is_plain and not parameters.get("epochs")


def title_of(parameters: Mapping[str, Any]) -> str:
    how = parameters.get("quantization", "calibrate")
    parts = [f"{parameters['macs']:.0%} pruned"] if parameters.get("macs", 0) >= LEAST_MACS else []
    parts += Reduction.of(parameters).titles
    parts.append({"calibrate": "INT8", "train": "INT8 by training", "none": "FP32"}[how])
    chosen = [
        name for name in ("ranges", "activations") if how == "calibrate" and parameters.get(name, "auto") != "auto"
    ]
    return ", ".join([*parts, *(f"{parameters[name]} {name}" for name in chosen)])
