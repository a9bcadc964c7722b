"""Compares two forms of a model on the same inputs, and finds the module where they first differ."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle, is_graph
from ovdeploy.bundle.local_record import LocalRecord
from ovdeploy.config.defaults import display_name, find_data
from ovdeploy.data.dataset import stack
from ovdeploy.data.sources import open_data
from ovdeploy.errors import InputError
from ovdeploy.evaluation.formatting import format_value
from ovdeploy.evaluation.parity import TOLERANCES
from ovdeploy.evaluation.scoring import PairedScorer
from ovdeploy.exporting.cases import make_cases
from ovdeploy.exporting.checking import check
from ovdeploy.exporting.compared_graph import ComparedModel, compared_graph
from ovdeploy.exporting.describing import check_samples
from ovdeploy.exporting.divergence import LayerDifference, compare_layers
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.exporting.probing import attempt, run_example
from ovdeploy.exporting.reference import Case, Reference
from ovdeploy.modalities.base import Modality
from ovdeploy.parity import Parity
from ovdeploy.results import Result
from ovdeploy.runtime.onnx_session import OnnxSettings
from ovdeploy.signature import Signature, Tensors
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import Changes
from ovdeploy.tasks.reporting import reporter_of
from ovdeploy.tasks.samples import Sample

_ANSWERS_COMPARED = 64


@dataclass(frozen=True)
class CompareResult(Result):
    """The result of comparing two forms of a model on the same inputs.

    Attributes:
        first: The name of the model that is taken as right.
        second: The name of the model that is compared with it.
        match: Whether all outputs are within the tolerance, and both models prepare their inputs alike.
        tolerance: The error allowed, as a share of each output's largest value.
        parity: How far each output of the second model was from the first's.
        layers: The difference at each module, if that was asked for.
        first_divergence: The first module whose outputs differ, if the models' outputs do and the modules were
            compared.
        backend: The runtime that ran the graphs: "openvino" or "onnxruntime".
        agreement: The task's label-free metric of the second model against the first, if there were real samples.
        changes: The classes and samples whose answers changed most, if there were real samples.
        preprocessing: Each bundle's preprocessing, where they differ. Such bundles do not match, even if their
            graphs do.
    """

    first: str
    second: str
    match: bool
    tolerance: float
    parity: Parity
    layers: tuple[LayerDifference, ...]
    first_divergence: str | None
    backend: str = "openvino"
    agreement: float | None = None
    changes: Changes | None = None
    preprocessing: tuple[str, str] | None = None


def compare_forms(
    first: Any,
    second: Any,
    data: Any,
    options: ModelOptions,
    session: OnnxSettings | None,
    *,
    threads: int | None,
    layers: bool,
    tolerance: float | None,
) -> CompareResult:
    """Run two forms of a model on the same inputs, and return how far their outputs differ.

    Args:
        first: The model that is taken as right: a torch model, a checkpoint, a graph or a bundle.
        second: The model that is compared with it.
        data: Real samples, or None for synthetic inputs.
        options: How to load the models and read the data.
        session: The settings of ONNX Runtime, if ONNX files are to run there.
        threads: The number of threads for the graphs, or None for the default.
        layers: Whether to compare each module's outputs too.
        tolerance: The error allowed, or None for the usual one of the less precise model.
    """
    with contextlib.ExitStack() as scope:
        graphs = [
            compared_graph(model, options, session, threads) if is_graph(model) else None for model in (first, second)
        ]
        if session and not any(graph and graph.in_onnxruntime for graph in graphs):
            raise InputError("--backend onnxruntime needs an ONNX file, or a bundle that holds one; neither side is.")
        # A bundle knows its preprocessing, so it is the better guide to what the inputs are.
        guide = max(filter(None, graphs), key=lambda graph: graph.has_manifest, default=None)
        reference, other = (
            graph or _compared_module(model, guide, options, scope)
            for model, graph in zip((first, second), graphs, strict=True)
        )
        if len(reference.example) != len(other.example):
            reference, other = reference.with_sizes_fed(), other.with_sizes_fed()
        guide = guide if guide and len(guide.example) == len(reference.example) else reference
        if len(reference.example) != len(other.example):
            raise InputError(
                f"One model takes {', '.join(reference.example)}, and the other {', '.join(other.example)}."
            )
        preparations = _different_preprocessing(reference, other)
        allowed = tolerance
        if allowed is None:
            allowed = max(TOLERANCES.get(side.precision, TOLERANCES["int8"]) for side in (reference, other))
        # Quantizers' ranges fit real inputs. On synthetic ones, even a good INT8 model differs from the float one.
        int8 = [model for model, side in ((first, reference), (second, other)) if side.precision == "int8"]
        needs_real = len(int8) == 1
        if data is None and needs_real:
            data, samples = _recorded_samples(int8[0], guide, options)
        else:
            samples = check_samples(data, guide.encoder(), options)[0] if data is not None else ()
        signature = guide.shared_signature(other if guide is reference else reference)
        with journal.progress("Comparing"):
            example = guide.example_for(signature)
            run_example(reference.run, example)
            if needs_real and samples:
                cases = _real_cases(reference, samples, signature)
            else:
                cases = _made_up_cases(reference, other, signature, example, samples)
            parity = check(other.run, cases, allowed)
            worst = next(case.inputs for case in cases if case.name == parity.worst.case)
            # A generator has given its samples to the check above.
            has_answers = samples and not isinstance(data, Iterator) and not any(o.problem for o in parity.outputs)
            agreement, changes = (
                _answers(reference, other, guide, signature, data, options) if has_answers else (None, None)
            )
            differences = compare_layers(reference, other, worst, allowed) if layers else ()
    if needs_real and not parity.passed:
        journal.warn(_why_int8_differs(int8[0], on_real_samples=bool(samples)))
    diverging = (layer.module for layer in differences if not layer.match)
    return CompareResult(
        first=display_name(first),
        second=display_name(second),
        match=parity.passed and preparations is None,
        tolerance=allowed,
        parity=parity,
        layers=differences,
        first_divergence=None if parity.passed else next(diverging, None),
        backend="onnxruntime" if session else "openvino",
        agreement=agreement,
        changes=changes,
        preprocessing=preparations,
    )


def _different_preprocessing(first: ComparedModel, second: ComparedModel) -> tuple[str, str] | None:
    """Return descriptions of the two models' preprocessing if these differ, or None if they agree or are unknown."""
    if not (first.has_manifest and second.has_manifest):
        return None
    one, other = (side.encoder().manifest.preprocessing for side in (first, second))
    # A bundle learns the names of a table's columns from the first one that it meets.
    if not one or not other or not (one.is_settled and other.is_settled) or _spelled_out(one) == _spelled_out(other):
        return None
    return str(one), str(other)


def _spelled_out(modality: Modality) -> Modality:
    """Return image preprocessing with a single mean or deviation repeated for each channel, so that two compare equal.

    Any other modality is returned unchanged.
    """
    steps = modality.image_steps
    if steps is None:
        return modality
    mean, std = (values * (steps.channels // len(values)) for values in (steps.mean, steps.std))
    return dataclasses.replace(steps, mean=mean, std=std)


@dataclass(eq=False)
class _Runner:
    """Runs one of the compared models for scoring, and gives its outputs the names that the task expects."""

    model: ComparedModel
    signature: Signature

    def map(self, stream: Iterable[Tensors]) -> Iterator[Tensors]:
        names = [spec.name for spec in self.signature.outputs]
        return (dict(zip(names, self.model.run(inputs).values(), strict=True)) for inputs in stream)


def _answers(
    first: ComparedModel,
    second: ComparedModel,
    guide: ComparedModel,
    shared: Signature,
    data: Any,
    options: ModelOptions,
) -> tuple[float | None, Changes | None]:
    """Run both models on samples of `data`, and return the score of their agreement and the answers that changed.

    `guide` is the model whose preprocessing and task are used. Return (None, None) if the task is unknown, or if the
    models' outputs or batch size do not allow the comparison.
    """
    with journal.muted():
        encoder = guide.encoder()
    signature = dataclasses.replace(shared, outputs=encoder.manifest.signature.outputs)
    counts = {len(side.signature.outputs) for side in (first, second)}
    if not encoder.manifest.task_known or counts != {len(signature.outputs)} or signature.fixed_batch not in (None, 1):
        return None, None
    task = Task.of(encoder.manifest)
    with contextlib.ExitStack() as scope:
        with journal.muted():
            some = open_data(data, encoder, options, labelled=False).stored(scope, _ANSWERS_COMPARED)
        # The answers alone are compared, so a query needs no corpus.
        some = some.mapped(lambda sample: dataclasses.replace(sample, corpus=None))
        scorer = PairedScorer(_Runner(first, signature), some, task.agreement_metric(), task)
        scores = scorer.compare(_Runner(second, signature), range(len(some)), "Comparing the answers")
    return scores.achieved, reporter_of(task).changes(scores.answers)


def _recorded_samples(model: Any, guide: ComparedModel, options: ModelOptions) -> tuple[Any, Sequence[Sample]]:
    """Return the data that a bundle was made with and a few of its samples, or (None, ()) if it cannot be read."""
    bundle = Bundle(model) if is_graph(model) else None
    data = find_data(bundle) if bundle and LocalRecord.of(bundle).data else None
    try:
        return data, () if data is None else check_samples(data, guide.encoder(), options)[0]
    except InputError as error:
        journal.note(f"That data cannot be read, so synthetic inputs are used: {error}")
        return None, ()


def _made_up_cases(
    reference: ComparedModel, other: ComparedModel, signature: Signature, example: Tensors, samples: Sequence[Sample]
) -> list[Case]:
    """Return the test inputs that `export` would check a model on, each with the `reference` model's outputs.

    Of the additional inputs beyond the usual ones, those that are extreme or that `other` cannot run are left out.
    """
    cases = make_cases(Reference(reference.run, reference.embedded or other.embedded), signature, example, samples)
    # Either side may have limits that the other lacks, and a graph runs on much that torch refuses.
    further = [case for case in cases.further if not case.extreme and attempt(other.run, case.inputs) is not None]
    return [*cases.usual, *further]


def _real_cases(reference: ComparedModel, samples: Sequence[Sample], signature: Signature) -> list[Case]:
    """Return one case for each real sample, with the reference model's outputs on it."""
    feeds = (stack([sample], signature.fixed_batch) for sample in samples)
    return [Case(f"sample {n} of the data", feed, run_example(reference.run, feed)) for n, feed in enumerate(feeds, 1)]


def _why_int8_differs(model: Any, *, on_real_samples: bool) -> str:
    """Return the warning that explains why a quantized model does not match a float one."""
    told = [f"Only {display_name(model)} is quantized, which changes the outputs by design."]
    if not on_real_samples:
        told.append("These inputs are synthetic, and may be outside its calibrated ranges. Pass --data for real ones.")
    steps = Bundle(model).manifest.steps if is_graph(model) else ()
    step = steps[-1] if steps else {}
    if None not in (step.get("baseline"), step.get("achieved")):
        before, after = (format_value(step[key], step["is_share"]) for key in ("baseline", "achieved"))
        told.append(f"When it was made, {step['metric']} went from {before} to {after} on {step['samples']:,} samples.")
    return " ".join([*told, "'ovdeploy evaluate' measures what the change costs."])


def _compared_module(
    model: Any, guide: ComparedModel | None, options: ModelOptions, scope: contextlib.ExitStack
) -> ComparedModel:
    from ovdeploy.exporting.compared_module import compared_module

    return compared_module(model, guide, options.get("example"), options, scope)
