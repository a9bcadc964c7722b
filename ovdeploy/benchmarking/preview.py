"""Makes a float model's forms in each precision for `benchmark --preview`. They are good only for timing."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import openvino as ov

from ovdeploy import journal
from ovdeploy.benchmarking.models import BenchmarkModel
from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.publishing import save_graphs, write_manifest_like
from ovdeploy.bundle.work_folders import scratch_folder
from ovdeploy.calibration.planning import QuantizationScope
from ovdeploy.calibration.quantizer import compress_weights
from ovdeploy.calibration.several_graphs import model_backend
from ovdeploy.config.defaults import is_compressed
from ovdeploy.data.dataset import Indexed, stack
from ovdeploy.errors import InputError
from ovdeploy.runtime.builds import default_precision
from ovdeploy.runtime.devices import Settings, precision_title, resolve_device
from ovdeploy.signature import Tensors
from ovdeploy.simplifying.rewrites import simplified_graphs

_Graphs = Mapping[str, ov.Model]


@dataclass(frozen=True)
class _OneSample:
    """Calibration data of a single sample. The quantizers' ranges do not change how long a model takes."""

    calibration: Indexed
    rare_samples: Indexed
    feeds: Sequence[Tensors]


def in_each_precision(entry: BenchmarkModel, device: str, scope: contextlib.ExitStack) -> list[BenchmarkModel]:
    """Return a float model as OpenVINO runs it by default on `device`, and then in each precision of `quantize`.

    Their files are temporary, and last until `scope` closes.
    """
    if is_compressed(entry.bundle):
        raise InputError(f"--preview starts from a float model, and {entry.title} is quantized already.")
    # Models that were never calibrated have no accuracy worth showing.
    inputs = dataclasses.replace(entry.inputs, labelled=None)
    forms = _forms(entry, resolve_device(device), scope)
    return [dataclasses.replace(entry, title=title, bundle=bundle, inputs=inputs) for title, bundle in forms]


def _forms(entry: BenchmarkModel, device: str, scope: contextlib.ExitStack) -> Iterator[tuple[str, Bundle]]:
    """Yield the title and the bundle of each form. One that this model cannot take is left out, with a note."""
    source = entry.bundle
    default = default_precision(device)
    yield f"{precision_title(default)} (OpenVINO's default)", source.with_inference_precision(default)
    if default != "f32":
        yield "FP32", source.with_inference_precision("f32")
    for title, precision in {"INT8": "int8", "INT8 weights": "int8-weights", "INT4 weights": "int4-weights"}.items():
        try:
            graphs = _calibrated(entry, device) if precision == "int8" else _compressed(entry, precision)
        except InputError as error:
            journal.note(f"This model cannot take {title}, so that has no row")
            journal.log.info("%s: %s", title, error)
            continue
        folder = scope.enter_context(scratch_folder())
        save_graphs(graphs, folder)
        bundle = write_manifest_like(folder, source, precision=precision, inference_precision="f32")
        yield title, bundle
        if (device, default) == ("CPU", "bf16"):
            yield f"{title}, float parts in BF16", bundle.with_inference_precision("bf16")


def _calibrated(entry: BenchmarkModel, device: str) -> _Graphs:
    """Return the model's graphs as plain INT8 builds them, calibrated on the first input that is to be timed."""
    bundle = entry.bundle
    sample = entry.inputs.examples[0]
    samples = Indexed(1, lambda _: sample)
    data = _OneSample(samples, samples.subset([]), [stack([sample], bundle.signature.fixed_batch)])
    settings = Settings(device, "throughput")
    with journal.muted():
        backend = model_backend(
            bundle.read_graphs(), bundle.signature, bundle.manifest, data, QuantizationScope(), settings
        )
        built = backend.calibrate(backend.config).build()
    return built if isinstance(built, Mapping) else dict.fromkeys(bundle.manifest.signatures, built)


def _compressed(entry: BenchmarkModel, precision: str) -> _Graphs:
    """Return the model's graphs with the exact rewrites and compressed weights, as `--weights-only` builds them."""
    bundle = entry.bundle
    feed = stack(entry.inputs.examples[:1], bundle.signature.fixed_batch)
    with journal.muted():
        graphs = simplified_graphs(bundle.read_graphs(), bundle.manifest, feed)
    kind = precision.removesuffix("-weights")
    return {name: compress_weights(graph, kind, frozenset()) for name, graph in graphs.items()}
