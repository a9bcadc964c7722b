"""Builds and saves a package's graph: the bundle's own, or a standalone one that also preprocesses and decodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.openvino_internals import keep_in_f32
from ovdeploy.bundle.publishing import DYNAMIC_QUANTIZATION, save_ir
from ovdeploy.graph.names import all_nodes
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.modalities.image_graph import IMAGE, preprocess
from ovdeploy.packaging.bounds import unbind_inputs, unbounded
from ovdeploy.packaging.branches import as_one_graph
from ovdeploy.packaging.guards import bundle_guards, guarded, image_guards
from ovdeploy.signature import Signature, TensorSpec
from ovdeploy.symbolic import Symbol, Symbols, concatenate
from ovdeploy.tasks.abilities import DecodesInGraph
from ovdeploy.tasks.base import Task

# A node's name, and which of its outputs. A tensor's name would not do: compiling can pass it on to a model's output.
Port = tuple[str, int]


@dataclass(frozen=True)
class PackagedGraph:
    """A package's saved graph, and how it relates to the bundle's.

    Attributes:
        path: Its .xml file.
        signature: Its inputs and outputs.
        bundle_outputs: Where the bundle's outputs are in it. One that nothing needs is gone.
        bundle_input: Where the bundle's input is in it, if the graph makes that from pixels.
        answers: What each output that decoding added holds, in words.
        least_score: The lowest score that it lists, where it leaves some out.
        threshold: The score that its output `count` counts from.
        rules: The rules for its inputs. It fails on an input that breaks one.
    """

    path: Path
    signature: Signature
    bundle_outputs: dict[str, Port]
    bundle_input: Port | None = None
    answers: dict[str, str] = field(default_factory=dict)
    least_score: float | None = None
    threshold: float | None = None
    rules: tuple[str, ...] = ()

    def read(self) -> ov.Model:
        return ov.Core().read_model(self.path, config={"ENABLE_MMAP": False})


def save_graph(bundle: Bundle, folder: Path, *, standalone: bool, keeps_bounds: bool = True) -> PackagedGraph:
    """Save a bundle's graph as IR in `folder`, with added nodes that fail on invalid inputs, and return its
    description.

    A `standalone` graph also resizes and normalises raw images, and decodes the outputs into answers such as labels or
    boxes, as far as its modality and task allow. Without `keeps_bounds`, no free axis of its inputs and outputs has an
    upper bound.
    """
    manifest = bundle.manifest
    model = as_one_graph(bundle)
    signature = manifest.signature
    own_nodes = {node.get_name() for node in all_nodes(model)}
    inputs = [spec.name for spec in signature.inputs]
    tensor = None
    axes = None
    guards = [] if keeps_bounds else unbind_inputs(model, inputs)
    guards += bundle_guards(bundle, model)
    images = manifest.modality.image_steps
    if standalone and images:
        image, tensor, axes = preprocess(images, signature.inputs[0])
        _replace_input(model, image, tensor, images, signature.inputs[0])
        guards += image_guards(image, axes, images)
        inputs = [IMAGE]
    outputs: Symbols = {}
    for spec, result in zip(signature.outputs, model.get_results(), strict=True):
        output = Symbol(result.input_value(0))
        if axes and spec.batch_axis is not None and output.fixed_size(spec.batch_axis) not in (1, None):
            output = output.take([0], spec.batch_axis)
        outputs[spec.name] = output
    task = Task.of(manifest)
    decoded = task.decode_in_graph(outputs, axes) if standalone and isinstance(task, DecodesInGraph) else None
    answers = {name: answer for name, (answer, _) in decoded.outputs.items()} if decoded else {}
    kept = {name: output for name, output in outputs.items() if not (decoded and name in decoded.read)}
    given = answers | {f"model_{name}" if name in answers else name: output for name, output in kept.items()}
    if not keeps_bounds:
        given = {name: unbounded(output) for name, output in given.items()}
    first = next(iter(given))
    if tensor:
        given[first] = _depending_on(tensor, given[first])
    given[first] = guarded(given[first], guards)
    _set_ports(model, inputs, given)
    # For callers that name no precision: OpenVINO would then choose BF16 on newer CPUs, and FP16 on GPUs.
    is_f32 = manifest.inference_precision == "f32"
    keep_in_f32(node for node in all_nodes(model) if is_f32 or node.get_name() not in own_nodes)
    left = {node.get_name() for node in model.get_ops()}
    made = _port_of(tensor) if tensor else None
    ports = {name: _port_of(output) for name, output in outputs.items() if output.port.get_node().get_name() in left}
    is_dynamic = model.has_rt_info(DYNAMIC_QUANTIZATION) and model.get_rt_info(DYNAMIC_QUANTIZATION).astype(str) != "0"
    graph = PackagedGraph(save_ir(model, folder, dynamic_quantization=is_dynamic), signature, ports, made)
    rules = tuple(dict.fromkeys(guard.rule for guard in guards))
    graph = dataclasses.replace(graph, signature=_unbatched_signature(graph.read()), rules=rules)
    if not decoded:
        return graph
    meanings = {name: meaning for name, (_, meaning) in decoded.outputs.items()}
    return dataclasses.replace(graph, answers=meanings, least_score=decoded.least_score, threshold=decoded.threshold)


def _unbatched_signature(model: ov.Model) -> Signature:
    """Return a model's signature with no axis marked as a batch, so that an Engine passes tensors on as they are."""
    found = Signature.of(model)
    inputs, outputs = (
        tuple(dataclasses.replace(spec, batch_axis=None) for spec in side) for side in (found.inputs, found.outputs)
    )
    return Signature(inputs, outputs)


def _replace_input(
    model: ov.Model, image: Symbol, tensor: Symbol, images: ImagePreprocessing, target: TensorSpec
) -> None:
    """Change the model in place, so that its input is `image`, the raw pixels, and its old input is fed with `tensor`.

    `tensor` is the result of preprocessing `image` in the graph. It is repeated if `target`, the old input, has a fixed
    batch size above 1.
    """
    batch = (target.shape[0] or 1) if len(target.shape) == 4 else 1
    fed = concatenate([tensor] * batch) if batch > 1 else tensor
    if fed.port.get_partial_shape().is_dynamic and images.size:
        sides = (*images.size, images.channels) if images.layout == "NHWC" else (images.channels, *images.size)
        fed = fed.apply(ops.reshape, np.array((batch, *sides)[-len(target.shape) :]), False)
    (old,) = model.get_parameters()
    for consumer in old.output(0).get_target_inputs():
        consumer.replace_source_output(fed.port)
    model.remove_parameter(old)
    model.add_parameters([image.port.get_node()])
    model.validate_nodes_and_infer_types()


def _depending_on(tensor: Symbol, output: Symbol) -> Symbol:
    """Return a node with the values of `output` that also depends on `tensor`, the preprocessed image.

    This keeps the preprocessing in f32 when the model runs in BF16: the CPU plugin keeps in f32 whatever reaches an
    output without passing a convolution or a matrix product.
    """
    zero = tensor[(0,) * tensor.ndim].astype(np.float32) > np.finfo(np.float32).max / 2
    return output[None].take(zero)


def _set_ports(model: ov.Model, inputs: Sequence[str], outputs: Symbols) -> None:
    """Replace the model's outputs with `outputs`, under their keys, and name its inputs as `inputs` lists, in place.

    All other tensor names are removed, since a server may pick any name of a tensor that has several.
    """
    for result in model.get_results():
        model.remove_result(result)
    results = [ops.result(output.port) for output in outputs.values()]
    model.add_results(results)
    for port in (port for node in model.get_ops() for port in node.outputs()):
        port.get_tensor().set_names(set())
    for port, name in zip(model.inputs, inputs, strict=True):
        port.get_tensor().set_names({name})
    for result, name in zip(results, outputs, strict=True):
        # Two results of one tensor would share their names.
        if (source := result.input_value(0)).names:
            result.input(0).replace_source_output(ops.convert(source, source.get_element_type()).output(0))
        result.input_value(0).get_tensor().set_names({name})
    model.validate_nodes_and_infer_types()


def _port_of(tensor: Symbol) -> Port:
    """Give the node that makes `tensor` a unique name, and return that name with the index of its output.

    The pair finds the tensor again in the saved graph. Saving would change a name that several nodes share.
    """
    node = tensor.port.get_node()
    node.set_friendly_name(f"bundle/{node.get_name()}")
    return node.get_friendly_name(), tensor.port.get_index()
