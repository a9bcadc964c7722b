"""Reads a compiled graph's kernels, to tell the precision that each layer really runs in and the time it takes."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import openvino as ov

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.graph.layers import folded_followers, layer_kind, weight_source, weighted_layers
from ovdeploy.graph.names import module_of
from ovdeploy.graph.operators import RECURRENT
from ovdeploy.graph.steps import in_steps, step_of
from ovdeploy.runtime.builds import at_other_shape
from ovdeploy.runtime.devices import Settings, capabilities, int8_convolution
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.several_graphs import feeds_by_graph
from ovdeploy.signature import Signature, Tensors

_PRECISIONS = {"i8": "int8", "u8": "int8", "i4": "int4", "u4": "int4", "f32": "fp32", "f16": "fp16"}
_FACTS = ("layerType", "originalLayersNames", "execTimeMcs")
# The recurrent kernels of the CPU and of the GPU.
_SEQUENCES = ("RNNSeq", "LSTM_Seq")
_WEIGHTED = ("FullyConnected", "Convolution")
_COMPUTES = re.compile("convolution|fullyconnected|matmul|gemm|rnn|lstm|gru", re.IGNORECASE)


@dataclass(frozen=True)
class Layer:
    """A convolution, linear or recurrent layer of a compiled model.

    Attributes:
        name: Its torch module's name where that is known, or else its node's.
        kind: "convolution", "linear" or "recurrent".
        precision: What it computes in.
        weights: What its weights are stored in.
    """

    name: str
    kind: str
    precision: str
    weights: str

    def has_precision(self, wanted: str) -> bool:
        """Return whether the layer got the precision `wanted`. For "int8-weights", only its weights count."""
        return self.weights.startswith("int") if wanted.endswith("-weights") else self.precision == wanted


@dataclass(frozen=True)
class Kernel:
    """A node of the compiled graph.

    Attributes:
        name: The device's name for it.
        kind: The device's name for its operator.
        precision: The type of its first input.
        sources: The nodes of the saved graph that were fused into it.
        seconds: Its mean time so far, where the model was compiled for profiling.
    """

    name: str
    kind: str
    precision: str
    sources: tuple[str, ...]
    seconds: float = 0.0

    @property
    def computes(self) -> bool:
        """Whether the kernel is a convolution, a matrix product or a recurrent layer."""
        return bool(_COMPUTES.search(self.kind))


def kernels_of(compiled: ov.CompiledModel) -> list[Kernel]:
    """Return the kernels of a compiled model, in the order in which they run."""
    kernels = []
    for node in compiled.get_runtime_model().get_ordered_ops():
        facts = node.get_rt_info()
        kind, sources, microseconds = (str(facts[key].astype(str)) if key in facts else "" for key in _FACTS)
        # On a GPU, a result repeats the facts of the kernel before it.
        if kind == "Result":
            continue
        # Not runtimePrecision, which is that of the weights where they are stored narrower than they are used.
        precision = _named(node.get_input_element_type(0).get_type_name()) if node.get_input_size() else ""
        # Where a layer's dequantization takes over its name, the layer itself gets this suffix.
        names = tuple(name.removesuffix("_original") for name in sources.split(",") if name)
        seconds = int(microseconds) / 1e6 if microseconds.isdigit() else 0.0
        kernels.append(Kernel(node.get_friendly_name(), kind, precision, names, seconds))
    return kernels


def runs_int8(device: str) -> bool:
    """Return whether the device has INT8 kernels. Older GPUs lack them, and so may Arm CPUs that list INT8."""
    if device != "CPU":
        return "INT8" in capabilities(device)
    return any(kernel.computes and kernel.precision == "int8" for kernel in kernels_of(int8_convolution(device)))


def layer_precisions(
    model: ov.Model, compiled: ov.CompiledModel, modules: Mapping[str, str], prefix: str = ""
) -> list[Layer]:
    """Return a `Layer` for each weighted layer of `model`, with the precision that its kernel in `compiled` runs in.

    `modules` maps node names to the torch modules that the layers are named after. In a bundle of several graphs, its
    keys begin with `prefix`, such as "encoder/".
    """
    nodes = weighted_layers(model)
    # A kernel may go by the name of a scale or bias that was folded into the layer.
    own_names = {
        part.get_friendly_name(): node.get_friendly_name() for node in nodes for part in (*folded_followers(node), node)
    }
    # A neighbour can carry a layer's name too, so the kernels that compute have the last word.
    kernels = kernels_of(compiled)
    precisions = {
        module_of(source, own_names): kernel.precision
        for kernel in sorted(kernels, key=lambda kernel: kernel.computes)
        for source in kernel.sources
    }
    precisions.update(_of_renamed_layers(nodes, kernels, own_names))
    precisions.update(_of_two_way_layers(nodes, kernels, own_names))
    return [
        Layer(
            name=module_of(prefix + node.get_friendly_name(), modules) or prefix + node.get_friendly_name(),
            kind=layer_kind(node),
            precision=precisions.get(node.get_friendly_name(), "unknown"),
            weights=_named(weight_source(node).get_element_type().get_type_name()),
        )
        for node in nodes
    ]


def _of_renamed_layers(nodes: list[ov.Node], kernels: list[Kernel], known: Mapping[str, str]) -> dict[str | None, str]:
    """Return the precision of the layers whose kernels kept none of the names in `known`, by the layer's name.

    That happens to a linear layer after fused INT8 attention. The result is empty unless there are as many such
    kernels as layers, all in one precision.
    """
    owners = [(k, {module_of(name, known) for name in k.sources} - {None}) for k in kernels if k.computes]
    named = {name for _, names in owners for name in names}
    layers = [n for n in nodes if n.get_type_name() not in RECURRENT and n.get_friendly_name() not in named]
    found = [kernel.precision for kernel, names in owners if not names and kernel.kind in _WEIGHTED]
    if len(found) != len(layers) or len(set(found)) != 1:
        return {}
    return {layer.get_friendly_name(): found[0] for layer in layers}


def _of_two_way_layers(nodes: list[ov.Node], kernels: list[Kernel], known: Mapping[str, str]) -> dict[str | None, str]:
    """Return the precision that each bidirectional recurrent layer among `nodes` runs in, by the layer's name.

    Such a layer is compiled into two kernels that do not keep its name, so they are matched to it by their order.
    Kernels made from a node in `known` belong to other layers. If the counts do not match, the result is empty.
    """
    layers = [n for n in nodes if n.get_type_name() in RECURRENT and n.get_attributes()["direction"] == "bidirectional"]
    halves = [k for k in kernels if k.kind in _SEQUENCES and not any(module_of(name, known) for name in k.sources)]
    if len(halves) != 2 * len(layers):
        return {}
    return {layer.get_friendly_name(): half.precision for layer, half in zip(layers, halves[::2], strict=True)}


def float_layer_names(layers: Sequence[Layer], wanted: str = "int8") -> tuple[str, ...]:
    """Return the names of the layers that did not get the precision `wanted`. For "fp32" that is all of them."""
    return tuple(dict.fromkeys(layer.name for layer in layers if wanted == "fp32" or not layer.has_precision(wanted)))


def _named(element_type: str) -> str:
    return _PRECISIONS.get(element_type.lower(), element_type.lower())


@dataclass(frozen=True)
class KernelTime:
    """A kernel, with the seconds that it takes in one call of the model."""

    kernel: Kernel
    seconds: float


@dataclass(frozen=True)
class ModuleTime:
    """The time that one torch module's kernels take together.

    Attributes:
        module: The module's name. Where none is known, it is the kind of kernel in brackets.
        kernels: The kinds of its kernels, the main one first.
        precision: What its main kernel computes in.
        milliseconds: Its time in one call.
        share: Its part of the time of all kernels.
    """

    module: str
    kernels: tuple[str, ...]
    precision: str
    milliseconds: float
    share: float


def profile(
    model: ov.Model, signature: Signature, feed: Tensors, settings: Settings, runs: int = 8
) -> list[KernelTime]:
    """Compile one graph for profiling, run it `runs` times on `feed`, and return each kernel's time."""
    if signature.stepped:
        return _profile_in_steps(model, signature.stepped, feed, settings, runs)
    for array in feed.values():
        if array.shape[1:] in signature.other_shapes:
            model = at_other_shape(model, array.shape[1:])
    engine = Engine(model, signature, dataclasses.replace(settings, mode="latency", profile=True))
    request = engine.compiled.create_infer_request()
    for _ in range(runs):
        request.infer(list(feed.values()))
    seconds = {entry.node_name: entry.real_time.total_seconds() for entry in request.profiling_info}
    # A GPU's request names its times after the model's nodes, and the last kernels go by the names of the outputs.
    is_cpu = engine.device == "CPU"
    return [
        KernelTime(one, seconds.get(one.name, 0.0) if is_cpu else one.seconds) for one in kernels_of(engine.compiled)
    ]


def _profile_in_steps(
    model: ov.Model, stepped: Sequence[str], feed: Tensors, settings: Settings, runs: int
) -> list[KernelTime]:
    """Return each kernel's time for a whole sequence on a causal graph: its prelude once, and a step for each token."""
    prelude, step = in_steps(model, stepped)
    first = step_of(feed, stepped, 0)
    constant = {name: array for name, array in feed.items() if name not in stepped}
    handed = Engine(prelude, Signature.of(prelude).unbatched(), settings)(constant)
    of_step = profile(step, Signature.of(step), {name: first[name] for name in stepped} | handed, settings, runs)
    count = feed[stepped[0]].shape[1]
    of_prelude = profile(prelude, Signature.of(prelude), constant, settings, runs)
    return [*of_prelude, *(KernelTime(time.kernel, count * time.seconds) for time in of_step)]


def profile_graphs(
    graphs: Mapping[str, ov.Model], manifest: Manifest, feed: Tensors, settings: Settings, runs: int = 8
) -> list[KernelTime]:
    """Return the time that each kernel of each graph takes in one call of the model on `feed`.

    A stage of a cascade counts by the share of the inputs that reach it.
    """
    times = []
    for name, feeds in feeds_by_graph(graphs, manifest, feed, settings.device).items():
        if not feeds:
            continue
        prefix = manifest.node_prefix(name)
        for time in profile(graphs[name], manifest.signatures[name], feeds[0], settings, runs):
            sources = tuple(prefix + source for source in time.kernel.sources)
            kernel = dataclasses.replace(time.kernel, name=prefix + time.kernel.name, sources=sources)
            times.append(KernelTime(kernel, time.seconds * len(feeds) * manifest.share_of(name)))
    return times


def time_by_module(times: list[KernelTime], modules: Mapping[str, str]) -> tuple[ModuleTime, ...]:
    """Add up the kernels' times for each torch module, and return the slowest module first.

    A fused kernel counts for the first module in it: a convolution, and not its ReLU.
    """
    grouped: dict[str, list[KernelTime]] = {}
    # Devices count whole microseconds, so a small layer that ran can read 0.
    for time in (time for time in times if time.seconds > 0 or time.kernel.computes):
        kernel = time.kernel
        owners = (module_of(name, modules) for name in (*kernel.sources, kernel.name))
        unnamed = kernel.name if kernel.computes else f"({kernel.kind})"
        grouped.setdefault(next(filter(None, owners), unnamed), []).append(time)
    total = sum(time.seconds for time in times) or 1.0
    rows = []
    for module, own in grouped.items():
        own.sort(key=lambda time: (not time.kernel.computes, -time.seconds))
        seconds = sum(time.seconds for time in own)
        kinds = tuple(dict.fromkeys(time.kernel.kind for time in own))
        precision = own[0].kernel.precision
        rows.append(ModuleTime(module, kinds, precision, milliseconds=seconds * 1000, share=seconds / total))
    return tuple(sorted(rows, key=lambda row: -row.milliseconds))
