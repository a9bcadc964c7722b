"""`package`: a bundle as a folder for plain OpenVINO, OpenVINO Model Server or Triton."""

from __future__ import annotations

import dataclasses
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from ovdeploy import journal
from ovdeploy.bundle.folder import XML_FILE, Bundle, StrPath, is_bundle, library_versions
from ovdeploy.bundle.publishing import staging
from ovdeploy.config.defaults import check_options, output_for
from ovdeploy.data.options import DataOptions
from ovdeploy.errors import InputError, choose
from ovdeploy.evaluation.formatting import format_drop, format_metric
from ovdeploy.evaluation.parity import Parity
from ovdeploy.packaging import describing
from ovdeploy.packaging.checking import Accuracy, check
from ovdeploy.packaging.graphs import save_graph
from ovdeploy.packaging.servers import SERVERS, VERSION_FOLDER
from ovdeploy.results import Result
from ovdeploy.signature import Signature
from ovdeploy.tasks.base import choose_task

_STANDALONE = "standalone"
_NOTABLE_DROP = 0.003
_FROM_MANIFEST = ("task", "precision", "inference_precision", "preprocessing", "labels")


@dataclass(frozen=True)
class PackageResult(Result):
    path: Path
    target: str
    # What a server calls the model.
    name: str
    files: tuple[str, ...]
    signature: Signature
    inference_precision: str
    parity: Parity
    # Where the graph resizes: its pixels' mean difference from the bundle's in levels of 255, and the effect on `data`.
    pixel_error: float | None
    accuracy: Accuracy | None
    # Starts the server.
    command: str | None
    # What is left to the package's caller.
    notes: tuple[str, ...]
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def package(
    model: StrPath,
    target: str = _STANDALONE,
    *,
    output: StrPath | None = None,
    data: Any = None,
    metric: Any = None,
    samples: int | None = None,
    standalone_graph: bool = False,
    **options: Unpack[DataOptions],
) -> PackageResult:
    """Write a bundle as a folder for "standalone" OpenVINO, "ovms" or "triton", and check that against the bundle.

    A standalone graph takes an image's pixels and gives answers. A server gets the bundle's own graph, unless
    `standalone_graph` is set. With `data`, the check uses real samples, and a graph that resizes is scored on them.
    Raises ParityError, and writes nothing, where the package and the bundle differ.
    """
    check_options(options, DataOptions.__annotations__)
    target, bundle = choose("target", target, (_STANDALONE, *SERVERS)), Bundle(model)
    server, precision = SERVERS.get(target), bundle.manifest.inference_precision
    destination = output_for(bundle, f".{target}") if output is None else Path(output)
    if data is None and (metric, samples) != (None, None):
        raise InputError("--metric and --samples are for the check on real samples. Name those with --data.")
    if any(map(is_bundle, (destination, destination.resolve().parent))):
        raise InputError(f"{destination} is a bundle or lies in one, and a package needs its own folder. Change -o.")
    name = _model_name(bundle)
    if server and (other := describing.name_in(destination)) not in (None, name):
        raise InputError(
            f"{destination} holds the model '{other}', and a package holds one model. Choose another -o, or delete "
            "that folder."
        )
    with staging(destination, listing=describing.PACKAGE) as stage, journal.recording() as messages:
        if bundle.backend != "openvino":
            journal.warn(f"{bundle} was judged under ONNX Runtime, and the package runs under OpenVINO. Evaluate it.")
        if not bundle.is_folder:
            choose_task(bundle.signature, None)
        folder = stage.new_folder()
        (model_folder := folder / name / VERSION_FOLDER if server else folder).mkdir(parents=True, exist_ok=True)
        graph = save_graph(bundle, model_folder, standalone=standalone_graph or not server)
        if server:
            place, config = server.config(name, graph.signature, precision)
            describing.write_utf8(folder / place, config)
            start = "In this folder: " + " ".join(server.command('"$PWD"'))
        else:
            start = f"Compile {XML_FILE} in OpenVINO with INFERENCE_PRECISION_HINT set to {precision}."
        checked = check(bundle, graph, data, options, metric, samples)
        _warn_of_drop(checked.accuracy)
        notes = tuple(describing.left_to_the_caller(bundle, graph))
        describing.write_side_files(folder, bundle)
        describing.write_readme(folder, f"{name}, for {server.title if server else 'OpenVINO'}", start, graph, notes)
        facts = {
            "target": target,
            "name": name,
            "signature": graph.signature,
            "threshold": graph.threshold,
            **{key: getattr(bundle.manifest, key) for key in _FROM_MANIFEST},
            **dataclasses.asdict(checked),
            "bundle_hashes": bundle.manifest.hashes,
            "versions": library_versions(["openvino"]),
        }
        files = describing.write_listing(folder, facts)
        stage.publish_folder(folder)
    return PackageResult(
        path=destination,
        target=target,
        name=name,
        files=files,
        signature=graph.signature,
        inference_precision=precision,
        parity=checked.parity,
        pixel_error=checked.pixel_error,
        accuracy=checked.accuracy,
        command=shlex.join(server.command(destination.resolve().as_posix())) if server else None,
        notes=notes,
        assumptions=tuple(messages.assumptions),
        warnings=tuple(messages.warnings),
    )


def _model_name(bundle: Bundle) -> str:
    """Its folder's, in the characters that suit a URL. A dot at either end would hide the folder, or leave it."""
    return re.sub(r"[^\w.-]", "_", output_for(bundle, "").name, flags=re.ASCII).strip(".") or "model"


def _warn_of_drop(accuracy: Accuracy | None) -> None:
    if accuracy and accuracy.drop > _NOTABLE_DROP * (1 if accuracy.is_share else abs(accuracy.bundle)):
        journal.warn(
            f"The package's {format_metric(accuracy.metric)} is worse than the bundle's by "
            f"{format_drop(accuracy.drop, accuracy.is_share)}, on top of the drop that the bundle was judged at."
        )
