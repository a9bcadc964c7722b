"""Exports a torch model into a work folder."""

from __future__ import annotations

import dataclasses
import functools

import torch

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.checkpoints.model import TorchModel, precision_of
from ovdeploy.checkpoints.nncf_internals import runnable
from ovdeploy.errors import choose
from ovdeploy.exporting import float64
from ovdeploy.exporting.attempts import warn_of_float64
from ovdeploy.exporting.box_decoding import for_one_image, lists_all_images, own_decoder, settle_decoder, with_family
from ovdeploy.exporting.cases import Observations, make_cases, realistic_example, with_pixel_ranges
from ovdeploy.exporting.conversion import Converter
from ovdeploy.exporting.describing import check_samples, draft_manifest
from ovdeploy.exporting.detectors import without_postprocessing
from ovdeploy.exporting.examples import make_example, program_limits
from ovdeploy.exporting.flattening import FlatModule
from ovdeploy.exporting.job import Exported, Job
from ovdeploy.exporting.noise import NOISE_NOTE
from ovdeploy.exporting.object_cases import with_objects
from ovdeploy.exporting.observing import ForwardObserver
from ovdeploy.exporting.padding import with_padding
from ovdeploy.exporting.probabilities import require_logits
from ovdeploy.exporting.probing import attempt, probe_signature, run_example, with_free_batch
from ovdeploy.exporting.quantized import with_qdq_pairs
from ovdeploy.exporting.reference import Reference
from ovdeploy.exporting.routes import ROUTES, TO_ONNX, plain_attention
from ovdeploy.exporting.running_example import running_example
from ovdeploy.exporting.size_log import SizeLog
from ovdeploy.exporting.strides import find_strides, limited_to, rounding_to
from ovdeploy.exporting.torch_reference import first_outputs, with_nudged_weights
from ovdeploy.signature import Tensors


def export_torch(model: TorchModel, job: Job) -> Exported:
    """Convert a loaded torch model to IR in a new work folder, and check its outputs against the model's on many
    inputs.

    Return the conversion with its manifest. Raise ExportError if no exporter can convert it, and ParityError if the
    outputs differ.
    """
    if not job.options.get("postprocess", True):
        model = without_postprocessing(model)
    model = dataclasses.replace(model, metadata=with_family(model.metadata, job.options))
    with torch.random.fork_rng(devices=[]), runnable(model.module), plain_attention():
        return _export(model, job, is_quantized=precision_of(model.module) == "int8")


def _export(model: TorchModel, job: Job, *, is_quantized: bool) -> Exported:
    options = job.options
    metadata = model.metadata
    with journal.progress("Running the torch model"), journal.quiet():
        example = make_example(model, job.example, options)
        flat = FlatModule(
            model.module, example.call, metadata.outputs, options.get("softmax", False), own_decoder(options)
        )
        if example.is_made_up:
            tensors = running_example(flat.run, example.tensors, example.free_axes)
            example = dataclasses.replace(example, tensors=tensors)
        exact = None if is_quantized else float64.Float64Model.of(flat, model.in_float64, example.tensors)
        if exact and attempt(flat.run, example.tensors) is None:
            flat = exact.taking_float32()
        if flat.softmax:
            plain = flat.with_inner(flat.inner)
            plain.softmax = False
            plain.decoder = None
            require_logits(run_example(plain.run, example.tensors))
        outputs = first_outputs(flat, example.tensors)
        observer = ForwardObserver.watch(flat, example.tensors)
        signature, is_flexible = probe_signature(flat.run, example.tensors, outputs, example.free_axes)
    if flat.fixes_noise:
        journal.note(NOISE_NOTE)
    limits = (*observer.limits.values(), *program_limits(model.module, example.tensors))
    signature = dataclasses.replace(signature, limits=limits, embedding_rows=tuple(sorted(observer.embedding_rows)))
    with journal.quiet():
        strides = find_strides(flat.run, signature, example.tensors)
    signature = limited_to(strides, signature, example.tensors)
    free_batch = is_flexible and not options.get("fixed_batch") and not metadata.shapes_are_final
    widest = with_free_batch(signature) if free_batch else signature
    metadata = settle_decoder(widest, outputs, metadata, options)
    if lists_all_images(metadata, outputs):
        signature = widest = for_one_image(signature)
        free_batch = False
    manifest = rounding_to(strides, draft_manifest(widest, metadata, options, flat.run))
    samples, manifest = check_samples(job.data, Encoder(manifest, metadata.files), options)
    save_options = job.save_options(manifest, "int8" if is_quantized else "fp32")
    with journal.progress("Making test inputs"), journal.quiet():
        reference = Reference(flat.run, save_options.embedded, functools.partial(with_nudged_weights, flat))
        observed = Observations(
            observer.sizes, functools.partial(_watch, flat), observer.thresholds if observer.reads else None
        )
        # Only in place of random values does a real sample tell more.
        real = samples if example.is_made_up else ()
        better = realistic_example(example.tensors, manifest, real, any_size=False) if job.example is None else None
        cases = make_cases(reference, widest, better or example.tensors, samples, None if better else outputs, observed)
        images = job.unknown_range(manifest, metadata, save_options)
        if images and not samples and metadata.example is None:
            cases = with_pixel_ranges(cases, reference, images)
        cases = with_objects(cases, reference, manifest.preprocessing)
        if exact and not save_options.embedded:
            in_float64 = exact.cases(cases.usual[: 2 + len(samples)])
            float64.require_little_loss(flat.run, in_float64, save_options.tolerance)
            cases = dataclasses.replace(cases, usual=[*cases.usual, *in_float64])
    exportable = with_qdq_pairs(flat, example.tensors)
    converter = Converter(
        flat=exportable,
        example=example.tensors,
        cases=cases,
        observer=observer,
        save_options=save_options,
        new_folder=job.new_folder,
    )
    conversion = converter.convert(
        signature, _routes(job, observer, is_program=metadata.shapes_are_final), free_batch=free_batch
    )
    if exact:
        warn_of_float64(conversion.parity)
    signature = with_padding(conversion.saved.signature, flat.run, Encoder(manifest, metadata.files))
    return Exported(conversion.with_signature(signature), manifest, metadata.files)


def _watch(flat: FlatModule, inputs: Tensors) -> tuple[Tensors, SizeLog] | None:
    observer = ForwardObserver.watch(flat, inputs)
    return None if observer.outputs is None else (observer.outputs, observer.sizes)


def _routes(job: Job, observer: ForwardObserver, *, is_program: bool) -> list[str]:
    """Return the names of the exporters to try, in order: the one that --route names, or else all that may help.

    `is_program` says that the model was saved by torch.export, which puts the "dynamo" exporter first.
    """
    possible = list(TO_ONNX if job.onnx_only else ROUTES)
    if forced := job.options.get("route"):
        return [choose("route", forced, possible)]
    if is_program:
        # A .pt2 program was made for the newer exporter.
        possible.sort(key=lambda route: route != "dynamo")
    # Scripting only helps where Python branches.
    return [route for route in possible if route != "script" or observer.reads or observer.sizes.has_own_branches]
