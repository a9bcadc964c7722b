"""Finds the layers of an ONNX graph, and the precision that ONNX Runtime really runs each of them in."""

from __future__ import annotations

import importlib
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ovdeploy.bundle.folder import Bundle
from ovdeploy.graph.names import module_of
from ovdeploy.runtime.examples import example_inputs
from ovdeploy.runtime.kernels import Kernel, KernelTime, Layer
from ovdeploy.runtime.onnx_session import OnnxSession, checked_onnx_file
from ovdeploy.signature import Tensors

ACTIVATIONS = ("Relu", "Clip")
_KINDS = {
    **dict.fromkeys(("Conv", "ConvTranspose"), "convolution"),
    **dict.fromkeys(("Gemm", "MatMul"), "linear"),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), "recurrent"),
}
_INTEGER_OPERATOR = re.compile("^QLinear|^QGemm|Integer|^DynamicQuantize(MatMul|LSTM)")
# What ONNX Runtime appends to the name of a node, or of a tensor, when it rewrites the graph.
_REWRITTEN = re.compile(r"(_token_\d+|_nchwc|_quant)+$")


class OnnxGraphIndex:
    """Looks up the node that makes each tensor of an onnx.GraphProto, and the nodes that read it."""

    def __init__(self, graph: Any) -> None:
        self.nodes = list(graph.node)
        self.maker = {name: node for node in self.nodes for name in node.output}
        self.readers: dict[str, list[Any]] = defaultdict(list)
        self.constants = {tensor.name for tensor in graph.initializer} | {""}
        for node in self.nodes:
            for name in node.input if node.op_type != "Shape" else ():
                self.readers[name].append(node)
            if self.constants.issuperset(node.input):
                self.constants.update(node.output)
        self.layers = [
            node
            for node in self.nodes
            if node.op_type in _KINDS and node.input[1] in self.constants and node.input[0] not in self.constants
        ]

    def activated(self, node: Any) -> str:
        """Return the name of a node's output, or of its ReLU's output if one is fused into it."""
        readers = self.readers[node.output[0]]
        return str((readers[0] if len(readers) == 1 and readers[0].op_type in ACTIVATIONS else node).output[0])

    def fused_names(self, layer: Any) -> list[str]:
        """Return the names that ONNX Runtime may give to a layer's kernel."""
        return [layer.name, layer.output[0], self.activated(layer)]


def names_in_openvino(node: Any) -> list[str]:
    """Return the names that an ONNX node may have in OpenVINO: its own or its output's, with or without its bias."""
    return [name + part for name in (node.name, *node.output[:1]) for part in ("/WithoutBiases", "")]


def module_behind(node: Any, modules: Mapping[str, str]) -> str | None:
    """Return the torch module that an ONNX node came from, or None if that is unknown."""
    return next(filter(None, (module_of(name, modules) for name in names_in_openvino(node))), None)


def wiring_of(bundle: Bundle) -> OnnxGraphIndex:
    """Read a bundle's ONNX graph, and return an `OnnxGraphIndex` that tells which nodes make and read each tensor."""
    # By name, since onnx is not a dependency of the slim wheel.
    onnx = importlib.import_module("onnx")
    return OnnxGraphIndex(onnx.load(checked_onnx_file(bundle), load_external_data=False).graph)


def kernel_times(session: OnnxSession, wiring: OnnxGraphIndex, feed: Tensors, runs: int = 8) -> list[KernelTime]:
    """Profile `runs` calls of an ONNX Runtime session on the inputs `feed`, and return each kernel with its median
    time.

    `wiring` is the index of the session's graph. It is used to put the name of the original node in each kernel's
    `sources`.
    """
    own_names = {name: layer.name for layer in wiring.layers for name in wiring.fused_names(layer) if name}
    times = []
    for name, operator, seconds in session.profile(feed, runs):
        plain = _REWRITTEN.sub("", name).removeprefix("fused ")
        kind = re.sub("Conv$", "Convolution", operator.replace("ConvTranspose", "TransposedConv"))
        precision = "int8" if _INTEGER_OPERATOR.search(operator) else "fp32"
        made_by = wiring.maker[plain].name if plain in wiring.maker else plain
        times.append(KernelTime(Kernel(name, kind, precision, (module_of(plain, own_names) or made_by,)), seconds))
    return times


def layers_under(session: OnnxSession, bundle: Bundle) -> list[Layer]:
    """Return the model's weighted layers, with the precision that ONNX Runtime runs each of them in."""
    wiring = wiring_of(bundle)
    kernels = (time.kernel for time in kernel_times(session, wiring, example_inputs(bundle.signature), runs=1))
    ran_in = {kernel.sources[0]: kernel.precision for kernel in kernels if kernel.computes}
    layers = []
    for node in wiring.layers:
        weights = wiring.maker.get(node.input[1])
        stored = "int8" if weights is not None and weights.op_type == "DequantizeLinear" else "fp32"
        name = module_behind(node, bundle.manifest.modules) or node.name
        # Where a kernel has lost its layer's name, the graph tells what it was given.
        layers.append(Layer(name, _KINDS[node.op_type], ran_in.get(node.name, stored), stored))
    return layers
