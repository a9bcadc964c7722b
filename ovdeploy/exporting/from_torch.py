"""Exports a torch model into a work folder."""

from __future__ import annotations

import dataclasses

import torch

from ovdeploy import journal
from ovdeploy.checkpoints.model import TorchModel, precision_of
from ovdeploy.checkpoints.nncf_internals import runnable
from ovdeploy.errors import choose
from ovdeploy.exporting.box_decoding import own_decoder, settle_decoder, with_family
from ovdeploy.exporting.cases import CaseMaker
from ovdeploy.exporting.conversion import Converter
from ovdeploy.exporting.describing import check_samples, draft_manifest
from ovdeploy.exporting.detectors import without_postprocessing
from ovdeploy.exporting.examples import make_example
from ovdeploy.exporting.flattening import FlatModule
from ovdeploy.exporting.job import Exported, Job
from ovdeploy.exporting.observing import ForwardObserver
from ovdeploy.exporting.probabilities import require_logits
from ovdeploy.exporting.probing import probe_signature, run_example, with_free_batch
from ovdeploy.exporting.quantized import with_qdq_pairs
from ovdeploy.exporting.routes import ROUTES, TO_ONNX, plain_attention
from ovdeploy.modalities.base import Encoder
from ovdeploy.tasks.base import Task


def export_torch(model: TorchModel, job: Job) -> Exported:
    if not job.options.get("postprocess", True):
        model = without_postprocessing(model)
    model = dataclasses.replace(model, metadata=with_family(model.metadata, job.options))
    with torch.random.fork_rng(devices=[]), runnable(model.module), plain_attention():
        return _export(model, job, is_quantized=precision_of(model.module) == "int8")


def _export(model: TorchModel, job: Job, *, is_quantized: bool) -> Exported:
    options, metadata = job.options, model.metadata
    with journal.progress("Running the torch model"), journal.quiet():
        example = make_example(model, job.example, options)
        flat = FlatModule(
            model.module, example.call, metadata.outputs, options.get("softmax", False), own_decoder(options)
        )
        if flat.softmax:
            require_logits(
                run_example(FlatModule(model.module, example.call, metadata.outputs, False).run, example.tensors)
            )
        outputs = run_example(flat.run, example.tensors)
        observer = ForwardObserver.watch(flat, example.tensors)
        signature, is_flexible = probe_signature(flat.run, example.tensors, outputs, example.free_axes)
    free_batch = is_flexible and not options.get("fixed_batch") and not metadata.shapes_are_final
    widest = with_free_batch(signature) if free_batch else signature
    metadata = settle_decoder(widest, outputs, metadata, options)
    manifest = draft_manifest(widest, metadata, options, flat.run)
    samples, manifest = check_samples(job.data, Encoder(manifest, metadata.files), options)
    save_options = job.save_options(manifest, "int8" if is_quantized else "fp32")
    with journal.progress("Making test inputs"), journal.quiet():
        maker = CaseMaker(flat.run, widest, example.tensors, save_options.embedded)
        cases = maker.make(samples, stress=bool(observer.reads), outputs=outputs)
    exportable = with_qdq_pairs(flat, example.tensors)
    converter = Converter(exportable, example.tensors, cases, observer, save_options, job.new_folder)
    conversion = converter.convert(
        signature, _routes(job, observer, is_program=metadata.shapes_are_final), free_batch=free_batch
    )
    Task.of(manifest).check_export([case.expected for case in cases])
    return Exported(conversion, manifest, metadata.files)


def _routes(job: Job, observer: ForwardObserver, *, is_program: bool) -> list[str]:
    possible = list(TO_ONNX if job.onnx_only else ROUTES)
    if forced := job.options.get("route"):
        return [choose("route", forced, possible)]
    if is_program:
        # A .pt2 program was made for the newer exporter.
        possible.sort(key=lambda route: route != "dynamo")
    # Scripting only helps where Python branches on a tensor's value.
    return [route for route in possible if route != "script" or observer.reads]
