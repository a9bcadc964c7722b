"""Opens a bundle, IR or ONNX file as one of the two models of a comparison."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle, StrPath, is_bundle
from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.checkpoints.ultralytics_metadata import metadata_from, recorded_in
from ovdeploy.errors import InputError, gist
from ovdeploy.exporting.box_decoding import own_decoder, with_family
from ovdeploy.exporting.describing import draft_manifest
from ovdeploy.exporting.from_graph import graph_example
from ovdeploy.exporting.module_names import graph_modules, onnx_modules
from ovdeploy.exporting.onnx_files import onnx_runner, onnx_to_ir
from ovdeploy.exporting.pixels import to_pixels
from ovdeploy.exporting.probing import Run, describe_input
from ovdeploy.exporting.size_inputs import SizeInputs, only_the_image
from ovdeploy.graph.names import module_of
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.onnx_session import OnnxSession, OnnxSettings, onnx_file
from ovdeploy.signature import Array, Signature, Tensors, TensorSpec, format_shape
from ovdeploy.tasks.decoders import TRACED_OUTPUTS

# What each module gave, in the order the modules finished.
Activations = dict[str, list[Array]]


@dataclass(frozen=True)
class ComparedModel:
    """One of the two models that `compare` compares. `run` gives its outputs, and `activations` those of each module.

    It matches inputs by their order and not by name. It takes normalised tensors as the torch model would, and turns
    them back into pixels if the graph has its preprocessing embedded.
    """

    signature: Signature
    example: Tensors
    precision: str
    encoder: Callable[[], Encoder]
    forward: Run
    modules_forward: Callable[[Tensors], Activations]
    embedded: ImagePreprocessing | None = None
    has_manifest: bool = False
    is_graph: bool = True
    # Whether it runs under ONNX Runtime because that was asked for.
    in_onnxruntime: bool = False

    def run(self, inputs: Tensors) -> Tensors:
        return self.forward(self._own(inputs))

    def activations(self, inputs: Tensors) -> Activations:
        return self.modules_forward(self._own(inputs))

    def shared_signature(self, other: ComparedModel) -> Signature:
        """Return the signature that both models accept: this one's, with every axis fixed that `other` has fixed.

        Raise InputError if their shapes conflict. If `other` is a torch model, this one's signature is returned as it
        is.
        """
        if not other.is_graph:
            return self.signature
        inputs = []
        for own, theirs in zip(self.signature.inputs, other.signature.inputs, strict=True):
            pairs = list(zip(own.shape, theirs.shape, strict=False))
            if len(own.shape) != len(theirs.shape) or any(a and b and a != b for a, b in pairs):
                raise InputError(
                    f"One model takes {format_shape(own.shape)}, and the other {format_shape(theirs.shape)}."
                )
            inputs.append(dataclasses.replace(own, shape=tuple(a or b for a, b in pairs)))
        return dataclasses.replace(self.signature, inputs=tuple(inputs))

    def with_sizes_fed(self) -> ComparedModel:
        """Return a detector with its size inputs fed as an export feeds them, and any other model as it is."""
        signature = only_the_image(self.signature)
        if signature is None:
            return self
        example = {spec.name: self.example[spec.name] for spec in signature.inputs}
        sizes = SizeInputs.of(self.signature, self.forward, example)
        if sizes is None:
            return self
        return dataclasses.replace(
            self,
            signature=signature,
            example=example,
            forward=sizes.feeding(self.forward),
            modules_forward=lambda inputs: self.modules_forward(sizes.added_to(inputs)),
        )

    def example_for(self, signature: Signature) -> Tensors:
        return {
            spec.name: np.resize(array, [size or own for size, own in zip(spec.shape, array.shape, strict=True)])
            for spec, array in zip(signature.inputs, self.example.values(), strict=True)
        }

    def _own(self, inputs: Tensors) -> Tensors:
        named: dict[str, Array] = {}
        for spec, array in zip(self.signature.inputs, inputs.values(), strict=True):
            named[spec.name] = (
                to_pixels(array, self.embedded) if self.embedded else array.astype(spec.dtype, copy=False)
            )
        return named


def compared_graph(
    path: StrPath, options: Any, session: OnnxSettings | None = None, threads: int | None = None
) -> ComparedModel:
    """Open a bundle, IR or ONNX file for a comparison. With `session`, an ONNX file runs under ONNX Runtime."""
    bundle = Bundle(path)
    bundle.require_one_graph("compare")
    if bundle.manifest.towers:
        journal.note(f"Only the image tower of {bundle} is compared. With --drop and --data, both are judged together")
    file = bundle.model_files()[0]
    # A file inside a bundle still has that bundle's module names.
    modules: Mapping[str, str] = Bundle(file.parent).manifest.modules if is_bundle(file.parent) else {}
    forward: Run | None = None
    in_onnxruntime = bool(session and onnx_file(bundle))
    if in_onnxruntime:
        journal.note(f"Running {bundle} under ONNX Runtime")
        forward = OnnxSession.of(bundle, threads=threads, settings=session)
    if file.suffix.lower() == ".onnx":
        proto = onnx.load(file, load_external_data=False)
        model = onnx_to_ir(file, proto)
        modules = modules or graph_modules(model, onnx_modules(proto, None))
        try:
            forward = forward or onnx_runner(file)
        except Exception as error:
            raise InputError(f"{file} cannot be run as ONNX: {gist(error)}.") from error
    else:
        model = bundle.read_model()
        modules = modules or graph_modules(model, None)
        forward = forward or Engine(model, bundle.signature, Settings(threads=threads))
    decoder = own_decoder(options)
    if decoder and all(spec.name not in TRACED_OUTPUTS for spec in bundle.signature.outputs):
        forward = _followed_by(forward, decoder.added_to)
    manifest = bundle.manifest
    embedded = None
    images = manifest.modality.image_steps
    if images and images.embedded:
        embedded = dataclasses.replace(images, embedded=False, layout="NCHW")
        signature = Signature((_before_embedding(bundle.signature.inputs[0]),), bundle.signature.outputs)
        manifest = dataclasses.replace(manifest, signature=signature, preprocessing=embedded)
    example, free = graph_example(manifest.signature, options.get("example"), options)
    inputs = (describe_input(s.name, example[s.name], free[s.name], s.batch_axis) for s in manifest.signature.inputs)

    def encoder() -> Encoder:
        if not bundle.is_folder:
            recorded = recorded_in(bundle)
            metadata = metadata_from(recorded) if recorded else ModelMetadata()
            metadata = dataclasses.replace(with_family(metadata, options), task=None, decoder=None)
            return Encoder(draft_manifest(manifest.signature, metadata, options))
        return Encoder(manifest) if embedded else Encoder.of(bundle)

    return ComparedModel(
        signature=Signature(tuple(inputs), manifest.signature.outputs),
        example=example,
        precision=manifest.precision,
        encoder=encoder,
        forward=forward,
        modules_forward=lambda feed: _graph_activations(model.clone(), modules, bundle.signature, feed),
        embedded=embedded,
        has_manifest=bundle.is_folder,
        in_onnxruntime=in_onnxruntime,
    )


def _followed_by(first: Run, second: Run) -> Run:
    return lambda inputs: second(first(inputs))


def _before_embedding(spec: TensorSpec) -> TensorSpec:
    def channels_first(shape: Any) -> Any:
        return (*shape[:-3], shape[-1], *shape[-3:-1])

    shapes = {"shape": channels_first(spec.shape), "example_shape": channels_first(spec.example_shape)}
    return dataclasses.replace(spec, dtype="float32", **shapes)


def _graph_activations(model: ov.Model, modules: Mapping[str, str], signature: Signature, feed: Tensors) -> Activations:
    """Run the graph on `feed`, and return the float tensors that each torch module passes on, by the module's name.

    `modules` maps the graph's node names to the torch modules that they came from.
    """

    def is_inside(node: ov.Node, module: str) -> bool:
        return f"{module_of(node.get_friendly_name(), modules)}.".startswith(f"{module}.")

    exits: list[tuple[ov.Output, list[str]]] = []
    for node in model.get_ordered_ops():
        is_own = node.get_type_name() not in ("Result", "Constant", "FakeQuantize")
        parts = (module_of(node.get_friendly_name(), modules) or "").split(".") if is_own else [""]
        owners = [".".join(parts[:depth]) for depth in range(len(parts), 0, -1) if parts[0]]
        for port in (port for port in node.outputs() if port.get_element_type().is_real()):
            users = [_past_quantizer(target.get_node()) for target in port.get_target_inputs()]
            left = [owner for owner in owners if any(u is None or not is_inside(u, owner) for u in users)]
            if left:
                exits.append((port, left))
    if not exits:
        return {}
    graph = ov.Model([port for port, _ in exits], model.get_parameters(), "activations")
    values = Engine.of_any_outputs(graph, signature, Settings())(feed).values()
    activations: Activations = defaultdict(list)
    for (_, owners), value in zip(exits, values, strict=True):
        for owner in owners:
            activations[owner].append(value)
    return activations


def _past_quantizer(node: ov.Node) -> ov.Node | None:
    """Return the first node from `node` on that is not a quantizer, or None if that is an output of the model."""
    while node.get_type_name() == "FakeQuantize" and (targets := node.output(0).get_target_inputs()):
        node = next(iter(targets)).get_node()
    return None if node.get_type_name() == "Result" else node
