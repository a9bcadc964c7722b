"""Builds Whisper's encoder and decoder as OpenVINO graphs, from the weights of a transformers model.

They are built and not traced, since transformers' encoder takes only 30 seconds, and its decoder's masks would hide
that the attention is causal.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovdeploy.graph.names import renumber_new_nodes
from ovdeploy.runtime.token_decoders import LOGITS, POSITIONS, READ_TOKENS
from ovdeploy.runtime.transcribing import DECODER, ENCODED, ENCODER, FEATURES
from ovdeploy.signature import Array
from ovdeploy.symbolic import Symbol, symbol


def whisper_graphs(model: Any) -> tuple[dict[str, ov.Model], dict[str, str]]:
    """Return the encoder and the decoder by name, and the torch module behind each of their layers."""
    graphs = {}
    modules: dict[str, str] = {}
    for name, build in ((ENCODER, _encoder), (DECODER, _decoder)):
        layers = _Layers(model)
        graphs[name] = build(model, layers)
        renumber_new_nodes(graphs[name])
        modules |= {f"{name}/{node}": module for node, module in layers.modules.items()}
    return graphs, modules


def _encoder(model: Any, layers: _Layers) -> ov.Model:
    """Return the graph from a log-mel spectrogram of any length up to the window to a vector for every second frame."""
    encoder = model.model.encoder
    features = _input(FEATURES, [1, model.config.num_mel_bins, -1], np.float32)
    hidden = layers.convolution(encoder.conv2, layers.convolution(encoder.conv1, features)).transpose(0, 2, 1)
    length = hidden.apply(ops.shape_of).take(1)
    hidden = hidden + symbol(_array(encoder.embed_positions.weight)[None])[:, :length]
    for block in encoder.layers:
        hidden = hidden + layers.attention(block.self_attn, layers.norm(block.self_attn_layer_norm, hidden))
        hidden = hidden + layers.mlp(block, layers.norm(block.final_layer_norm, hidden))
    return _graph([features], layers.norm(encoder.layer_norm, hidden), ENCODED)


def _decoder(model: Any, layers: _Layers) -> ov.Model:
    """Return the graph from some tokens and the encoder's output to the scores of the token that follows each."""
    decoder = model.model.decoder
    tokens = _input(READ_TOKENS, [1, -1], np.int32)
    positions = _input(POSITIONS, [1, -1], np.int32)
    encoded = _input(ENCODED, [1, -1, model.config.d_model], np.float32)
    hidden = layers.lookup(decoder.embed_tokens, tokens) + layers.lookup(decoder.embed_positions, positions)
    for block in decoder.layers:
        normed = layers.norm(block.self_attn_layer_norm, hidden)
        hidden = hidden + layers.attention(block.self_attn, normed, is_causal=True)
        normed = layers.norm(block.encoder_attn_layer_norm, hidden)
        hidden = hidden + layers.attention(block.encoder_attn, normed, encoded)
        hidden = hidden + layers.mlp(block, layers.norm(block.final_layer_norm, hidden))
    logits = layers.linear(model.proj_out, layers.norm(decoder.layer_norm, hidden))
    return _graph([tokens, positions, encoded], logits, LOGITS)


class _Layers:
    """Adds the nodes that compute what a torch layer does, and names them after it.

    Attributes:
        modules: The torch module behind each named node.
    """

    def __init__(self, model: Any) -> None:
        self._names = {id(part): name for name, part in model.named_modules()}
        self.modules: dict[str, str] = {}

    def lookup(self, table: Any, indices: Symbol) -> Symbol:
        return self._named(table, symbol(_array(table.weight)).apply(ops.gather, indices, np.int64(0)))

    def convolution(self, layer: Any, values: Symbol) -> Symbol:
        """Return a one-dimensional convolution of `values`, with its GELU."""
        geometry = (layer.stride, layer.padding, layer.padding, layer.dilation)
        result = self._named(layer, values.apply(ops.convolution, symbol(_array(layer.weight)), *map(list, geometry)))
        return self._named(layer, result + _array(layer.bias)[None, :, None], "bias").apply(ops.gelu, "erf")

    def linear(self, layer: Any, values: Symbol) -> Symbol:
        result = self._named(layer, values.apply(ops.matmul, symbol(_array(layer.weight)), False, True))
        return result if layer.bias is None else self._named(layer, result + _array(layer.bias)[None, None], "bias")

    def norm(self, layer: Any, values: Symbol) -> Symbol:
        normed = self._named(layer, values.apply(ops.mvn, symbol([-1], np.int64), True, layer.eps, "inside_sqrt"))
        result: Symbol = normed * _array(layer.weight)[None, None] + _array(layer.bias)[None, None]
        return result

    def mlp(self, block: Any, values: Symbol) -> Symbol:
        return self.linear(block.fc2, self.linear(block.fc1, values).apply(ops.gelu, "erf"))

    def attention(self, layer: Any, values: Symbol, other: Symbol | None = None, *, is_causal: bool = False) -> Symbol:
        """Return the attention of `values` to `other`, or to themselves."""

        def heads(projection: Any, source: Symbol) -> Symbol:
            return self.linear(projection, source).reshape(0, 0, layer.num_heads, layer.head_dim).transpose(0, 2, 1, 3)

        source = values if other is None else other
        mixed = heads(layer.q_proj, values).apply(
            ops.scaled_dot_product_attention, heads(layer.k_proj, source), heads(layer.v_proj, source), causal=is_causal
        )
        joined = self._named(layer, mixed).transpose(0, 2, 1, 3).reshape(0, 0, layer.embed_dim)
        return self.linear(layer.out_proj, joined)

    def _named(self, layer: Any, result: Symbol, suffix: str = "") -> Symbol:
        module = self._names[id(layer)]
        result.port.get_node().set_friendly_name(f"{module}/{suffix}" if suffix else module)
        self.modules[module] = module
        return result


def _array(tensor: Any) -> Array:
    return np.asarray(tensor.detach().numpy())


def _input(name: str, shape: list[int], dtype: Any) -> Symbol:
    parameter = ops.parameter(shape, dtype, name=name)
    parameter.output(0).set_names({name})
    return Symbol(parameter)


def _graph(inputs: list[Symbol], output: Symbol, name: str) -> ov.Model:
    output.port.set_names({name})
    return ov.Model([output.port], [one.port.get_node() for one in inputs], "model")
