"""Makes a bundle of a model that is a graph already, such as an ONNX file or an IR."""

from __future__ import annotations

import dataclasses
import time
from pathlib import Path

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle, is_bundle
from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.checkpoints.ultralytics_metadata import metadata_from, recorded_in
from ovdeploy.errors import InputError
from ovdeploy.exporting.attempts import FLOAT64_ADVICE, Attempt, Stage, summarise, warn_of_float64
from ovdeploy.exporting.box_decoding import (
    as_plain_numbers,
    for_one_image,
    lists_all_images,
    own_decoder,
    settle_decoder,
    with_family,
)
from ovdeploy.exporting.cases import make_cases, realistic_example, with_pixel_ranges
from ovdeploy.exporting.checking import check, warn_of_limits
from ovdeploy.exporting.describing import check_samples, draft_manifest
from ovdeploy.exporting.example_files import read_example
from ovdeploy.exporting.graph_sources import open_graph, read_source
from ovdeploy.exporting.image_input import wanted_size
from ovdeploy.exporting.job import Conversion, Exported, Job
from ovdeploy.exporting.options import ConversionOptions
from ovdeploy.exporting.padding import with_padding
from ovdeploy.exporting.probabilities import append_to_graph
from ovdeploy.exporting.probing import Run, probe_signature, run_example
from ovdeploy.exporting.reference import Reference
from ovdeploy.exporting.running_example import running_example
from ovdeploy.exporting.shapes import pair_with_inputs, parse_shapes
from ovdeploy.exporting.size_inputs import SizeInputs, only_the_image
from ovdeploy.exporting.strides import find_strides, limited_to, rounding_to
from ovdeploy.exporting.text_lines import recogniser_metadata
from ovdeploy.exporting.verification import conform, save_and_check
from ovdeploy.modalities.base import Modality
from ovdeploy.runtime.examples import made_up, sized
from ovdeploy.runtime.inputs import by_position
from ovdeploy.signature import Signature, Tensors, format_shape, to_array
from ovdeploy.tasks.choosing import task_named
from ovdeploy.tasks.detection import Detection
from ovdeploy.tasks.heads import require_order

_TORCH_ONLY = ("arch", "arch_args", "key", "route", "float_weights")


def export_graph(path: Path, job: Job) -> Exported:
    """Convert an ONNX file, an IR or a bundle to IR in a new work folder, and check its outputs against the source's.

    Return the conversion with its manifest. Raise ParityError if the outputs differ, and InputError for an option that
    only suits torch models.
    """
    options = job.options
    started = time.perf_counter()
    folder = job.new_folder()
    misplaced = [name for name in _TORCH_ONLY if options.get(name)]
    if misplaced:
        raise InputError(f"--{misplaced[0].replace('_', '-')} is for torch models, and {path} is a graph already.")
    if job.onnx_only:
        raise InputError(f"--format onnx is for torch models, and {path} is a graph already.")
    source = read_source(path, job)
    source.require_one_graph("export")
    if source.manifest.towers:
        raise InputError(f"{source} is exported already, with two towers. For other options, export its torch model.")
    graph = open_graph(source, folder)
    model, reference = graph.model, graph.run
    metadata = with_family(_metadata(source), options)
    taken = source.signature
    sizes = None if source.is_folder else size_inputs(taken, reference, job.example, options, metadata.preprocessing)
    if sizes:
        journal.assume(f"the model takes only the image: {sizes} (keep its inputs with --task other)")
        sizes.build_into(model)
        reference = sizes.feeding(reference)
        taken = only_the_image(taken) or taken
    example, free = graph_example(taken, job.example, options, metadata.preprocessing)
    if job.example is None:
        example = running_example(reference, example, free)
    if options.get("softmax"):
        run_example(reference, example)
        reference = append_to_graph(model, reference, example)
    decoder = own_decoder(options)
    if decoder:
        from ovdeploy.exporting.own_decoder import append_decoder

        reference = append_decoder(decoder, model, reference, run_example(reference, example))
    if decoder or sizes or options.get("softmax"):
        # The ONNX file would answer differently.
        for stale in folder.iterdir():
            stale.unlink()
    with journal.progress("Running the original"):
        outputs = run_example(reference, example)
        signature, _ = probe_signature(reference, example, outputs, free)
        signature = dataclasses.replace(source.signature, inputs=signature.inputs, outputs=signature.outputs)
        strides = find_strides(reference, signature, example)
        signature = limited_to(strides, signature, example)
        metadata = settle_decoder(signature, outputs, metadata, options)
        if sizes and not (metadata.task or options.get("task")):
            metadata = as_plain_numbers(metadata)
        if lists_all_images(metadata, outputs):
            signature = for_one_image(signature)
        manifest = rounding_to(strides, draft_manifest(signature, metadata, options, reference))
        samples, manifest = check_samples(job.data, Encoder(manifest, metadata.files), options)
        save_options = dataclasses.replace(job.save_options(manifest, source.manifest.precision), draws=graph.draws)
        original = Reference(reference, save_options.embedded, graph.nudged if reference is graph.run else None)
        better = realistic_example(example, manifest, samples, any_size=True) if job.example is None else None
        cases = make_cases(original, signature, better or example, samples, None if better else outputs)
        if manifest.decoder:
            for case in cases.usual:
                require_order(manifest.decoder, case.expected)
        images = job.unknown_range(manifest, metadata, save_options)
        if images and not samples:
            cases = with_pixel_ranges(cases, original, images)
    as_saved, parity = save_and_check(conform(model, signature), signature, cases, save_options, folder)
    seconds = round(time.perf_counter() - started, 2)
    attempt = Attempt(graph.route, seconds, free_batch=signature.inputs[0].shape[:1] == (None,))
    has_float64 = any(spec.dtype == "float64" for spec in (*signature.inputs, *signature.outputs))
    if not parity.passed:
        stage = Stage.ONNX_TO_IR if graph.route == "onnx" else Stage.IR_TO_IR
        failure = dataclasses.replace(attempt, stage=stage, problem=str(parity.worst))
        if not check(reference, cases.usual[:1], save_options.tolerance).passed:
            advice = (
                "The model itself gives different outputs on each run. The check can fix only normal and uniform "
                "random numbers, outside loops and branches. Make the file again with its noise as an input."
            )
        elif save_options.fp16:
            advice = "Export with --weights-dtype fp32."
        elif has_float64:
            advice = FLOAT64_ADVICE
        elif job.example is None and not samples:
            advice = (
                "The inputs were made up, and the model may not suit them: give real ones with --example or --data. "
                "Or export from the torch model, if you have it."
            )
        else:
            advice = "Export from the torch model, if you have it."
        raise summarise([failure], parity, advice)
    warn_of_limits(as_saved.signature, signature)
    if has_float64:
        warn_of_float64(parity)
    signature = with_padding(as_saved.signature, reference, Encoder(manifest, metadata.files))
    conversion = Conversion(folder=folder, saved=as_saved, parity=parity, modules=graph.modules, attempts=(attempt,))
    return Exported(conversion.with_signature(signature), manifest, metadata.files)


def _metadata(source: Bundle) -> ModelMetadata:
    folder = source.path.parent
    if not source.is_folder and is_bundle(folder) and Bundle(folder).model_files() == source.model_files():
        source = Bundle(folder)
    if not source.is_folder and (recorded := recorded_in(source)):
        return metadata_from(recorded)
    if not source.is_folder and (recogniser := recogniser_metadata(source)):
        return recogniser
    known = source.manifest
    images = known.modality.image_steps
    if images and images.embedded:
        raise InputError(f"{source} has its preprocessing embedded, so it cannot be exported again.")
    task = known.task if source.is_folder and known.task_known else None
    return ModelMetadata(
        preprocessing=known.preprocessing,
        guessed=False,
        labels=known.labels,
        label_ids=known.label_ids,
        task=task,
        files=source.modality_files(),
        output_range=known.output_range if task else None,
        decoder=known.decoder,
        similarity=known.similarity,
        guessed_options=known.guessed,
    )


def size_inputs(
    signature: Signature, run: Run, given: object, options: ConversionOptions, known: Modality | None = None
) -> SizeInputs | None:
    """Return a detector's inputs that take the image's size or scale, or None if there are none to feed.

    A model keeps its inputs if another task is named, or if the `given` example or the shapes are for all of them.
    """
    image = only_the_image(signature)
    if image is None or task_named(options.get("task") or Detection.name) is not Detection:
        return None
    try:
        example, _ = graph_example(image, given, options, known)
    except InputError:
        return None
    return SizeInputs.of(signature, run, example)


def graph_example(
    signature: Signature, given: object, options: ConversionOptions, known: Modality | None = None
) -> tuple[Tensors, dict[str, tuple[int, ...]]]:
    """Return example inputs for a graph, either the `given` ones or random ones, and each input's free axes."""
    names = [spec.name for spec in signature.inputs]
    rng = np.random.default_rng(0)
    wanted = pair_with_inputs(parse_shapes(options.get("input_shape")), names)
    values = None if given is None else by_position(signature, read_example(given))
    example = {}
    free = {}
    for position, spec in enumerate(signature.inputs):
        shape = wanted[spec.name].shape if spec.name in wanted else spec.shape
        if spec.shape and not spec.fits([-1 if size is None else size for size in shape]):
            raise InputError(
                f"Input '{spec.name}' is {format_shape(spec.shape)} in the graph, so it cannot be "
                f"{format_shape(shape)}. Export from the torch model to change a fixed axis."
            )
        usual = sized(shape, wanted_size(options) or (known.size if known else None))
        sizes = spec.example_shape if spec.name not in wanted and spec.example_shape else usual
        example[spec.name] = (
            made_up(spec, sizes, rng) if values is None else to_array(values[position]).astype(spec.dtype)
        )
        axes = {axis for axis, size in enumerate(shape) if size is None}
        if options.get("fixed_batch"):
            axes.discard(0)
        elif spec.shape[:1] == (None,):
            axes.add(0)
        free[spec.name] = tuple(sorted(axes))
    return example, free
