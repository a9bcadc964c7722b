"""`package`: a bundle as a folder for plain OpenVINO, OpenVINO Model Server or Triton."""

from __future__ import annotations

import contextlib
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle, StrPath, is_bundle
from ovdeploy.bundle.manifest import XML_FILE, library_versions
from ovdeploy.bundle.publishing import staging
from ovdeploy.bundle.shareable import shareable
from ovdeploy.config.defaults import check_options, output_for
from ovdeploy.data.options import DataOptions
from ovdeploy.errors import BudgetError, InputError, choose
from ovdeploy.evaluation.budget import Verdict
from ovdeploy.evaluation.formatting import format_drop, format_metric
from ovdeploy.packaging import describing
from ovdeploy.packaging.checking import check
from ovdeploy.packaging.graphs import PackagedGraph, save_graph
from ovdeploy.packaging.judging import Accuracy, Terms, judge, verdict_of_bundle
from ovdeploy.packaging.servers import SERVERS, VERSION_FOLDER
from ovdeploy.packaging.towers import tower_notes, write_towers
from ovdeploy.parity import Parity
from ovdeploy.results import Result
from ovdeploy.settings.deployment import PackageSettings
from ovdeploy.signature import Signature
from ovdeploy.tasks.choosing import choose_task

_STANDALONE = "standalone"
_FROM_MANIFEST = ("task", "precision", "inference_precision", "preprocessing", "labels")


@dataclass(frozen=True)
class PackageResult(Verdict, Result):
    """A package, with the verdict on it against the original model. `Verdict` describes the verdict's fields.

    Attributes:
        path: Where the package went, or would have gone.
        target: What it is for: "standalone", "ovms" or "triton".
        name: What a server calls the model.
        files: The files in the package.
        signature: The inputs and outputs of the packaged graph.
        inference_precision: The float arithmetic that the graph must be compiled with.
        parity: How closely the package's outputs match the bundle's.
        pixel_error: Where the graph resizes images, its pixels' mean difference from the bundle's, in levels of 255.
        accuracy: The package's and the bundle's scores on `data`, where they were measured.
        command: The command that starts the server.
        notes: What the package leaves to its caller, such as tokenizing.
        assumptions: The guesses that were made, such as the preprocessing.
        warnings: The warnings that were given.
    """

    path: Path
    target: str
    name: str
    files: tuple[str, ...]
    signature: Signature
    inference_precision: str
    parity: Parity
    pixel_error: float | None
    accuracy: Accuracy | None
    command: str | None
    notes: tuple[str, ...]
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def package(
    model: StrPath,
    target: str = PackageSettings.target,
    *,
    output: StrPath | None = None,
    data: Any = None,
    drop: float | None = None,
    relative: bool = False,
    confidence: float | None = None,
    metric: Any = None,
    lower_is_better: bool = False,
    original: StrPath | None = None,
    samples: int | None = None,
    standalone_graph: bool = False,
    **options: Unpack[DataOptions],
) -> PackageResult:
    """Write a bundle as a folder for plain OpenVINO or for a model server, and check that against the bundle.

    Args:
        model: The bundle to package.
        target: "standalone", whose graph takes an image's pixels and gives answers; or "ovms" or "triton", which get
            the bundle's own graph.
        output: Where to write the package. By default, beside the bundle.
        data: Real samples for the check. A graph that resizes is judged on them.
        drop: The most that the metric may drop from the original model's. By default, the bundle's budget.
        relative: Take `drop` as a share of the original model's score.
        confidence: How sure "met" must be. By default, as for the bundle.
        metric: A metric's name, a function, or "file.py:function". By default, the usual one for the task.
        lower_is_better: Whether lower values of your own metric are better.
        original: The float bundle that the budget counts from, if it has moved.
        samples: Use only this many samples. By default, all.
        standalone_graph: Give a server the graph that takes pixels and gives answers.
        **options: The flags for reading the data, such as `label_column` and `skip_bad`. See docs/data.md.

    Returns:
        The package's files, its checks and its verdict.

    Raises:
        ParityError: The package's outputs differ from the bundle's. Nothing was written.
        BudgetError: The package misses the budget. Nothing was written.
    """
    check_options(options, DataOptions.__annotations__)
    target = choose("target", target, (_STANDALONE, *SERVERS))
    bundle = Bundle(model)
    if not bundle.manifest.is_cascade:
        bundle.require_one_graph("package")
    server = SERVERS.get(target)
    if server and bundle.manifest.towers:
        raise InputError(
            f"A package for {server.title} holds one graph, and {bundle} has two towers. A standalone package holds "
            "both, and 'ovdeploy serve' serves both."
        )
    precision = bundle.manifest.inference_precision
    destination = output_for(bundle, f".{target}") if output is None else Path(output)
    terms = Terms(
        drop=drop,
        relative=relative,
        confidence=confidence,
        metric=metric,
        lower_is_better=lower_is_better,
        original=original,
    )
    if data is None and (terms.is_set or samples is not None):
        raise InputError("A budget, --metric and --samples are for the check on real samples. Name those with --data.")
    changes_runtime = bundle.backend != "openvino"
    if data is None and changes_runtime:
        raise InputError(
            f"{bundle} was judged under ONNX Runtime, and a package runs under OpenVINO. Name samples with --data to "
            "judge it there, or package an IR from 'ovdeploy quantize' without --format onnx."
        )
    if any(map(is_bundle, (destination, destination.resolve().parent))):
        raise InputError(f"{destination} is a bundle or lies in one, and a package needs its own folder. Change -o.")
    name = _model_name(bundle)
    other = describing.name_in(destination) if server else None
    if other not in (None, name):
        raise InputError(
            f"{destination} holds the model '{other}', and a package holds one model. Choose another -o, or delete "
            "that folder."
        )
    with (
        staging(destination, listing=describing.PACKAGE) as stage,
        journal.recording() as messages,
        contextlib.ExitStack() as scope,
    ):
        if not bundle.is_folder:
            choose_task(bundle.signature, None)
        is_trimmed = bool(bundle.signature.other_shapes)
        if is_trimmed:
            bundle = bundle.at_full_size()
            journal.warn(
                "A package has one input shape, so it pads every image in full. It is slower than the bundle, which "
                "trims the padding, and does not take over its verdict. To keep that speed, use Predictor or serve."
            )
        folder = stage.new_folder()
        model_folder = folder / name / VERSION_FOLDER if server else folder
        model_folder.mkdir(parents=True, exist_ok=True)
        graph = save_graph(
            bundle,
            model_folder,
            standalone=standalone_graph or not server,
            keeps_bounds=not server or server.takes_bounds,
        )
        if server:
            place, config = server.config(name, graph.signature, precision)
            describing.write_utf8(folder / place, config)
            start = "In this folder: " + " ".join(server.command('"$PWD"'))
        else:
            start = f"Compile {XML_FILE} in OpenVINO with INFERENCE_PRECISION_HINT set to {precision}."
        is_judged = data is not None and (bool(graph.bundle_input) or changes_runtime or is_trimmed or terms.is_set)
        checked = check(bundle, graph, data, options, scope, count=samples, is_judged=is_judged)
        if checked.samples:
            verdict, accuracy = judge(bundle, checked.samples, terms)
        else:
            verdict = Verdict() if is_trimmed else _inherited_verdict(bundle, graph)
            accuracy = None
        notes = (*describing.left_to_the_caller(bundle, graph), *tower_notes(bundle))
        write_towers(folder, bundle)
        describing.write_side_files(folder, bundle)
        describing.write_readme(folder, f"{name}, for {server.title if server else 'OpenVINO'}", start, graph, notes)
        facts = {
            "target": target,
            "name": name,
            "signature": graph.signature,
            "threshold": graph.threshold,
            **{key: getattr(shareable(bundle.manifest), key) for key in _FROM_MANIFEST},
            "parity": checked.parity,
            "pixel_error": checked.pixel_error,
            "accuracy": accuracy,
            "verdict": verdict if verdict.metric else None,
            "bundle_hashes": bundle.manifest.hashes,
            "versions": library_versions(["openvino"]),
        }
        files = describing.write_listing(folder, facts)
        if verdict.met is not False:
            stage.publish_folder(folder)
    result = PackageResult(
        **vars(verdict),
        path=destination,
        target=target,
        name=name,
        files=files,
        signature=graph.signature,
        inference_precision=precision,
        parity=checked.parity,
        pixel_error=checked.pixel_error,
        accuracy=accuracy,
        command=shlex.join(server.command(destination.resolve().as_posix())) if server else None,
        notes=notes,
        assumptions=tuple(messages.assumptions),
        warnings=tuple(messages.warnings),
    )
    if result.met is False:
        raise BudgetError(_explain_miss(result), result)
    return result


def _model_name(bundle: Bundle) -> str:
    """Return the name of the bundle's folder in characters that suit a URL.

    A dot at either end is dropped, since it would hide the model's folder or lead out of it.
    """
    return re.sub(r"[^\w.-]", "_", output_for(bundle, "").name, flags=re.ASCII).strip(".") or "model"


def _inherited_verdict(bundle: Bundle, graph: PackagedGraph) -> Verdict:
    """Return the verdict that a package takes over from its bundle, without being tested itself.

    If the bundle met its budget but the package prepares images in its own way, that result may not hold, so an empty
    verdict is returned.
    """
    verdict = verdict_of_bundle(bundle)
    return Verdict() if verdict.met and graph.bundle_input else verdict


def _explain_miss(result: PackageResult) -> str:
    """Return the message for a package that misses its budget, with what to try."""
    drop, allowed = (format_drop(value, result.is_share) for value in (result.drop, result.allowed_drop))
    reason = f"its {format_metric(result.metric or '')} is worse than the original model's by {drop}"
    advice = ["a larger --drop"]
    if result.accuracy:
        reason += f", of which resizing in the graph costs {format_drop(result.accuracy.drop, result.is_share)}"
        advice.append("--for ovms or triton, whose graph takes the bundle's own tensors")
    if result.accuracy is None or result.accuracy.drop < result.drop:
        advice.append("a bundle that is quantized to a smaller --drop")
    return (
        f"The package misses the budget of {allowed}, so nothing was written: {'; '.join(result.faults) or reason}. "
        f"Try {'; '.join(advice)}."
    )
