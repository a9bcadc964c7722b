"""Tries each export route in turn, until one saves an IR that gives the torch model's outputs."""

from __future__ import annotations

import dataclasses
import shutil
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from ovdeploy import journal
from ovdeploy.bundle.manifest import ONNX_FILE, Manifest
from ovdeploy.errors import gist
from ovdeploy.exporting.attempts import Attempt, Stage, root_cause, summarise, without_paths
from ovdeploy.exporting.cases import Cases
from ovdeploy.exporting.checking import IntegerRangeFailure, check, check_within_limits, warn_of_limits
from ovdeploy.exporting.flattening import FlatModule
from ovdeploy.exporting.frozen_values import harmful_read
from ovdeploy.exporting.job import Conversion
from ovdeploy.exporting.mismatch_advice import INTEGER_ADVICE, advice_on_a_read, why_it_differs
from ovdeploy.exporting.noise import draws_in
from ovdeploy.exporting.observing import ForwardObserver
from ovdeploy.exporting.onnx_files import onnx_runner
from ovdeploy.exporting.probing import with_free_batch
from ovdeploy.exporting.reference import Case
from ovdeploy.exporting.routes import TRACING, StageFailure, stage
from ovdeploy.exporting.size_log import Place
from ovdeploy.exporting.tracing import Tracer
from ovdeploy.exporting.verification import SaveOptions, save_and_check
from ovdeploy.parity import Parity
from ovdeploy.signature import Signature, Tensors


@dataclass
class Converter:
    """Converts one torch model to OpenVINO IR, trying one route (exporter) after another until a result passes the
    check.

    It remembers each failure, in order to explain them if no route works.
    """

    flat: FlatModule
    example: Tensors
    cases: Cases
    observer: ForwardObserver
    save_options: SaveOptions
    new_folder: Callable[[], Path]
    _attempts: list[Attempt] = dataclasses.field(default_factory=list)
    _mismatch: Parity | None = None
    _mismatched_cases: list[Case] = dataclasses.field(default_factory=list)
    # Whether an attempt failed on an integer that OpenVINO cannot compute exactly.
    _exceeded_integers: bool = False
    # Where the tracer warned that it froze something, in any attempt.
    _warned_lines: set[tuple[str, int]] = dataclasses.field(default_factory=set)
    # The value for which a trace was refused, although it agreed on every check input.
    _frozen_read: Place | None = None

    def convert(self, signature: Signature, routes: Sequence[str], *, free_batch: bool) -> Conversion:
        """Try the named `routes` (exporters) in turn, and return the first conversion whose outputs match the torch
        model's.

        With `free_batch`, it first tries to let the batch have any size, and falls back, with a warning, on the fixed
        size in `signature`. If nothing works, raise an ExportError or a ParityError that lists every attempt.
        """
        freed = with_free_batch(signature) if free_batch else signature
        hopeless: set[str] = set()
        for route, wanted in _order(routes, freed, signature):
            if route in hopeless:
                continue
            with journal.progress(f"Converting by the {route} route"):
                conversion = self._try(route, wanted, self.example)
                if not conversion and route == "legacy" and len(routes) > 1:
                    other = self._other_example(wanted)
                    if other:
                        journal.note(f"Did not work: {self._attempts[-1]}")
                        conversion = self._try(route, wanted, other)
            if conversion:
                warn_of_limits(conversion.saved.signature, wanted)
                if wanted != freed:
                    _warn_of_fixed_batch(conversion)
                return conversion
            last = self._attempts[-1]
            journal.note(f"Did not work: {last}")
            if last.stage == Stage.FP16_WEIGHTS:
                break
            if last.stage == Stage.TRACING:
                hopeless.update(TRACING)
            if last.operator:
                hopeless.add(route)
        raise summarise(self._attempts, self._mismatch, self._advice())

    def _other_example(self, signature: Signature) -> Tensors | None:
        """Return inputs of another size to trace the model with, if the last mismatch came from a branch on a size;
        else None.

        For example, a model that pads only when needed may not pad the example. A trace of an input that it does pad
        may then be right for every size.
        """
        differences = self._mismatched_cases[-1].differences if self._mismatched_cases else ()
        if not any(difference.kind == "branch" for difference in differences):
            return None
        with journal.quiet():
            case = self.cases.other_example()
        return case.inputs if case and Cases([case]).within(signature).usual else None

    def _try(self, route: str, signature: Signature, example: Tensors) -> Conversion | None:
        """Convert by one route, and save and check the result. Record the attempt, and return None if it failed."""
        folder = self.new_folder()
        started = time.perf_counter()
        cases = self.cases.within(signature)
        if route == "script":
            # Scripting keeps every branch.
            cases = dataclasses.replace(cases, unchecked=())
        shapes = None if example is self.example else tuple(array.shape for array in example.values())

        def record(**failure: str | None) -> None:
            is_free = signature.inputs[0].shape[:1] == (None,)
            seconds = round(time.perf_counter() - started, 2)
            self._attempts.append(Attempt(route, seconds, is_free, traced_shapes=shapes, **failure))

        tracer = Tracer(self.flat, example, self.observer)
        try:
            with journal.quiet(), warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                model, modules = tracer.by_route(route, signature, folder, onnx_only=self.save_options.onnx_only)
            self._warned_lines |= {(w.filename, w.lineno) for w in caught if w.category.__name__ == "TracerWarning"}
            with stage(Stage.RUNNING), journal.quiet():
                if model is None:
                    outputs = (dataclasses.replace(s, shape=(None,) * len(s.shape)) for s in signature.outputs)
                    unshaped = dataclasses.replace(signature, outputs=tuple(outputs))
                    run = onnx_runner(folder / ONNX_FILE)
                    parity, limited = check_within_limits(run, unshaped, cases, self.save_options.tolerance)
                    as_saved = Manifest(limited)
                else:
                    as_saved, parity = save_and_check(model.clone(), signature, cases, self._saving(folder), folder)
            if not parity.passed:
                self._mismatch = parity
                self._exceeded_integers |= isinstance(parity.worst, IntegerRangeFailure)
                worst = [case for case in cases if case.name == parity.worst.case]
                self._mismatched_cases += worst
                at_fault = self._stage_at_fault(folder, worst)
                if self.save_options.fp16 and model:
                    exact = dataclasses.replace(self._saving(folder), fp16=False)
                    _, parity_in_fp32 = save_and_check(model, signature, cases, exact, folder)
                    if parity_in_fp32.passed:
                        at_fault = Stage.FP16_WEIGHTS
                record(stage=at_fault, problem=without_paths(str(parity.worst)))
            elif frozen := self._harmful_read(tracer, cases):
                self._frozen_read = frozen
                record(stage=Stage.TRACING, problem=f"it would keep the value that Python reads in {frozen}")
            else:
                record()
                return Conversion(
                    folder=folder, saved=as_saved, parity=parity, modules=modules, attempts=tuple(self._attempts)
                )
        except StageFailure as failure:
            journal.log.info("The %s route failed", route, exc_info=failure.cause)
            problem, operator = root_cause(failure.cause)
            module = self.observer.caller_of(operator) if operator else None
            record(stage=failure.stage, problem=problem, operator=operator, module=module)
        shutil.rmtree(folder, ignore_errors=True)
        return None

    def _saving(self, folder: Path) -> SaveOptions:
        """Return the options for saving the attempt in `folder`, with the random numbers that its ONNX file draws."""
        if not (self.flat.fixes_noise and (folder / ONNX_FILE).exists()):
            return self.save_options
        draws = draws_in(onnx.load(folder / ONNX_FILE, load_external_data=False))
        return dataclasses.replace(self.save_options, draws=draws)

    def _harmful_read(self, tracer: Tracer, cases: Cases) -> Place | None:
        # An extreme case may have failed, and led to a limit.
        agreed = [case for case in cases if not case.extreme]
        with journal.quiet():
            return harmful_read(self.flat, self.example, self.observer.values, tracer.reads.lines, agreed)

    def _stage_at_fault(self, folder: Path, cases: Sequence[Case]) -> Stage:
        if not (folder / ONNX_FILE).exists():
            return Stage.TORCH_TO_IR
        try:
            run = onnx_runner(folder / ONNX_FILE)
        except Exception as error:
            journal.log.info("The ONNX model cannot be run on its own: %s", gist(error))
            return Stage.EITHER_ONNX_STAGE
        onnx_is_right = check(run, cases, self.save_options.tolerance).passed
        return Stage.ONNX_TO_IR if onnx_is_right else Stage.TORCH_TO_ONNX

    def _advice(self) -> str:
        if self._attempts[-1].stage == Stage.FP16_WEIGHTS:
            return "The weights overflow or lose too much in FP16. Export with --weights-dtype fp32."
        if not check(self.flat.run, self.cases.usual[:1], self.save_options.tolerance).passed:
            return (
                "The torch model itself gives different outputs on each run. Look for F.dropout without "
                "training=self.training, or random numbers or state in forward."
            )
        if self._frozen_read:
            return advice_on_a_read(self._frozen_read)
        if self._mismatch is None:
            return (
                "Rewrite that part of forward, or export a wrapper that stops before it and finish outside the model."
            )
        if self._exceeded_integers and not any(case.differences for case in self._mismatched_cases):
            return INTEGER_ADVICE
        return why_it_differs(self.observer, self.example, self._mismatched_cases, self._warned_lines)


def _warn_of_fixed_batch(conversion: Conversion) -> None:
    journal.warn(
        f"The batch size is fixed at {conversion.saved.signature.inputs[0].shape[0]}, because no route kept it free. "
        "Predictor splits larger batches."
    )


def _order(routes: Sequence[str], freed: Signature, fixed: Signature) -> Iterator[tuple[str, Signature]]:
    """Yield each (route, signature) pair to try, in order.

    The routes through ONNX come first with `freed`, whose batch may have any size, and then with `fixed`. The route
    "direct", which skips ONNX, comes last.
    """
    signatures = [freed] if freed == fixed else [freed, fixed]
    yield from ((route, signature) for signature in signatures for route in routes if route != "direct")
    yield from (("direct", signature) for signature in signatures if "direct" in routes)
