"""The exact rewrites give the original's outputs, at other sizes than those that they were found or checked at."""

import io
import warnings
from functools import cache

import numpy as np
import openvino as ov
import pytest
import torch
from openvino import opset13
from torch import nn

import ovdeploy
import tiny_text
from ovdeploy.calibration.placement import quantize_at_linear_layers
from ovdeploy.calibration.planning import normalised
from ovdeploy.calibration.quantizer import QuantizationConfig, place_quantizers
from ovdeploy.calibration.wiring import wirings
from ovdeploy.data.dataset import Indexed
from ovdeploy.graph.layers import weighted_layers
from ovdeploy.graph.linear_weights import weights_of
from ovdeploy.graph.nodes import last_operator, operator_kinds
from ovdeploy.graph.shapes import with_input_shapes
from ovdeploy.graph.units import find_unit_layers, keep_units
from ovdeploy.runtime.devices import core
from ovdeploy.signature import Signature, TensorSpec
from ovdeploy.simplifying import rewrites
from ovdeploy.simplifying.last_block import tokens_read
from ovdeploy.simplifying.rewrites import rewrites_in, simplified, simplified_and_checked
from ovdeploy.symbolic import Symbol, concatenate
from ovdeploy.tasks.samples import Sample
from tiny_transformers import FAMILIES, graph_of, texts


def run(graph, feed):
    return list(core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(feed).values())


def assert_same_outputs(graph, rewritten, feed):
    for expected, actual in zip(run(graph, feed), run(rewritten, feed), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())


def read_by(family, *heads):
    """Return the family's graph with an output for each function of its last tokens."""
    graph = graph_of(family).clone()
    tokens = Symbol(graph.get_results()[0].input_value(0))
    return ov.Model([head(tokens).port for head in heads], graph.get_parameters())


def first(tokens):
    return tokens[:, 0]


def layers_on(graph, feed, count):
    """Return how many of the graph's layers run on exactly `count` tokens of each item."""
    sized = with_input_shapes(graph, [array.shape for array in feed.values()])
    return sum(list(layer.get_output_shape(0))[1:-1] == [count] for layer in weighted_layers(sized))


@pytest.mark.parametrize(
    ("family", "shortened"),
    # The query, the output layer and the MLP. A product that also gives the keys stays whole.
    [("bert", 4), ("bert-eager", 4), ("mpnet", 4), ("t5", 5), ("vit", 4), ("modernbert", 3), ("deberta", 3)],
)
def test_the_last_block_runs_only_for_the_token_that_is_read(family, shortened):
    graph = read_by(family, first)
    rewritten = simplified(graph)
    feed = FAMILIES[family].inputs(4, 13)
    assert tokens_read(graph) == (0,)
    assert (layers_on(graph, feed, 1), layers_on(rewritten, feed, 1)) == (0, shortened)
    assert_same_outputs(graph, rewritten, feed)
    names = [{layer.get_friendly_name() for layer in weighted_layers(one)} for one in (graph, rewritten)]
    assert names[0] == names[1]


@pytest.mark.parametrize(
    ("family", "heads", "positions"),
    [
        ("bert", [lambda x: x[:, 2], first], (0, 2)),
        ("vit", [lambda x: x[:, 1:4:2], lambda x: x.take([3, 0], 1)], (0, 1, 3)),
        ("llama", [lambda x: x[:, -1]], (-1,)),
        ("bert", [first, lambda x: x.sum(1)], None),
        ("bert", [first, lambda x: x], None),
        ("bert", [lambda x: x[:, 1:]], None),
        ("bert", [lambda x: x[:, :, 0]], None),
    ],
)
def test_every_token_that_any_head_reads_is_kept(family, heads, positions):
    graph = read_by(family, *heads)
    assert tokens_read(graph) == positions
    if positions:
        assert_same_outputs(graph, simplified(graph), FAMILIES[family].inputs(3, 7))


def test_a_head_that_asks_for_the_number_of_tokens_still_gets_it():
    graph = read_by("bert", lambda x: x[:, 0] * x.size(1))
    assert_same_outputs(graph, simplified(graph), texts(2, 7))


def test_a_slice_that_is_longer_than_the_text_gives_what_there_is():
    graph = read_by("bert", lambda x: x[:, :6])
    assert_same_outputs(graph, simplified(graph), texts(2, 4))


@pytest.mark.parametrize("kept", [([1, 3], [0, 5, 9], [2], range(16)), ([0], [], [], [3, 4])])
def test_blocks_without_some_heads_neurons_or_branches_are_rewritten(kept):
    graph = read_by("bert", first)
    for layer, units in zip(find_unit_layers(graph), kept, strict=True):
        weights, bias = weights_of(layer.down)
        rows = weights.reshape(layer.count, layer.width, -1)[list(units)]
        keep_units(layer, list(units), rows.reshape(-1, weights.shape[1]), bias)
    graph.validate_nodes_and_infer_types()
    rewritten = simplified(graph)
    assert {"unread-tokens", "no-nan-guards"} <= set(rewrites_in(rewritten))
    assert_same_outputs(graph, rewritten, texts(3, 7))


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_a_query_whose_keys_are_all_masked_gets_zeros_without_a_guard(family):
    graph = graph_of(family)
    rewritten = simplified(graph)
    feed = texts(3, 16)
    # One text is all padding. In another, the last tokens' windows hold only padding.
    feed["attention_mask"][1] = 0
    feed["attention_mask"][2, 4:] = 0
    assert "IsNaN" in operator_kinds(graph.get_ops()) - operator_kinds(rewritten.get_ops())
    assert_same_outputs(graph, rewritten, feed)


def test_a_padding_mask_is_neither_copied_nor_repeated_for_each_query():
    rewritten = simplified(graph_of("distilbert"), ["narrow-masks"])
    masks = [node for node in rewritten.get_ops() if node.get_friendly_name().endswith("/narrow")]
    assert [str(mask.get_output_partial_shape(0)) for mask in masks] == ["[?,1,1,?]"]
    assert "Range" not in operator_kinds(rewritten.get_ops())


class Focus(nn.Module):
    def __init__(self, corners, step, **options):
        super().__init__()
        self.corners, self.step = corners, step
        self.convolution = nn.Conv2d(3 * len(corners), 4, **options)

    def forward(self, x):
        return self.convolution(torch.cat([x[..., y :: self.step, z :: self.step] for y, z in self.corners], 1))


@cache
def focus(corners, step, kernel, stride, padding):
    file = io.BytesIO()
    module = Focus(corners, step, kernel_size=kernel, stride=stride, padding=padding)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.zeros(1, 3, 12, 18),), file, dynamo=False)
    return ov.convert_model(file)


@pytest.mark.parametrize(
    ("graph", "is_folded"),
    [
        ((((0, 0), (1, 0), (0, 1), (1, 1)), 2, 3, 1, 1), True),
        ((tuple((y, x) for x in (2, 0, 1) for y in range(3)), 3, (1, 2), 2, (0, 1)), True),
        ((((0, 0), (1, 0), (0, 1), (0, 1)), 2, 3, 1, 1), False),
    ],
)
def test_a_convolution_of_interleaved_slices_reads_the_image_itself(graph, is_folded):
    graph = focus(*graph)
    rewritten = simplified(graph)
    assert ("Concat" not in operator_kinds(rewritten.get_ops())) == is_folded
    assert_same_outputs(graph, rewritten, [np.random.default_rng(0).random((1, 3, 12, 18), np.float32)])


def test_a_detectors_maps_are_transposed_before_they_are_joined():
    image = opset13.parameter([-1, 3, -1, -1], np.float32)
    maps = [Symbol(image), Symbol(image)[:, :, ::2, 1:] * 2]
    rows = concatenate([one.reshape(0, 3, -1) for one in maps], 2).transpose(0, 2, 1)
    graph = ov.Model([rows.port], [image])
    rewritten = simplified(graph)
    assert last_operator(rewritten) == "Concat"
    assert_same_outputs(graph, rewritten, [np.random.default_rng(0).random((2, 3, 4, 6), np.float32)])


def test_a_graph_that_is_reshaped_when_it_loads_keeps_its_sizes_free():
    image = opset13.parameter([1, 3, 4, 6], np.float32, name="image")
    graph = ov.Model([(Symbol(image) * Symbol(image).size(2)).port], [image])
    taken = TensorSpec("image", (1, 3, 4, 6), "float32", other_shapes=((3, 2, 6),))
    signature = Signature((taken,), (TensorSpec("scaled", (1, 3, 4, 6), "float32"),))
    rewritten = simplified_and_checked(graph, signature, [{"image": np.ones((1, 3, 4, 6), np.float32)}])
    rewritten.reshape([1, 3, 2, 6])
    assert rewrites_in(simplified(graph)) == ["fixed-sizes"]
    assert (run(rewritten, [np.ones((1, 3, 2, 6), np.float32)])[0] == 2).all()


def test_a_rewrite_that_changes_the_outputs_is_left_out(text_bundle, monkeypatch):
    def slightly_wrong(graph):
        port = graph.get_results()[0].input(0)
        port.replace_source_output(opset13.multiply(port.get_source_output(), np.float32(1.01)).output(0))
        return True

    graph = text_bundle.read_model()
    right = rewrites_in(simplified(graph))
    monkeypatch.setitem(rewrites.REWRITES, "wrong", slightly_wrong)
    feed = {"input_ids": np.array([[2, 11, 6, 3]]), "attention_mask": np.ones((1, 4), np.int64)}
    checked = simplified_and_checked(graph, text_bundle.signature, [feed])
    assert rewrites_in(simplified(graph)) == [*right, "wrong"]
    assert rewrites_in(checked) == right
    assert_same_outputs(graph, checked, feed)


@pytest.mark.parametrize(("shift", "expected"), [(5e-5, ["shifting"]), (5e-3, [])])
def test_a_rewrite_may_move_outputs_near_zero_by_a_rounding_error(monkeypatch, shift, expected):
    def shifting(graph):
        port = graph.get_results()[0].input(0)
        port.replace_source_output(opset13.add(port.get_source_output(), np.float32(shift)).output(0))
        return True

    values = opset13.parameter([1, 8], np.float32, name="x")
    graph = ov.Model([opset13.abs(values)], [values])
    monkeypatch.setitem(rewrites.REWRITES, "shifting", shifting)
    feed = {"x": np.array([[3, *[1e-5] * 7]], np.float32)}
    assert rewrites_in(simplified_and_checked(graph, Signature.of(graph), [feed])) == expected


@pytest.mark.parametrize("options", [{}, {"weights_only": True}])
def test_quantize_rewrites_and_says_so_and_ignore_still_finds_its_layer(text_bundle, options):
    rows = list(zip(tiny_text.TEXTS, tiny_text.LABELS, strict=True))
    result = ovdeploy.quantize(text_bundle, rows, ignore="*.q_lin", confidence=0.5, output="out.ov", **options)
    recorded, _ = result.bundle.manifest.steps[-1]["transforms"]
    assert recorded["name"] == "exact-rewrites"
    assert "unread-tokens" in recorded["settings"]["applied"]
    assert result.met
    assert [name.rpartition(".")[2] for name in result.float_layers] == ["q_lin"]
    assert rewrites_in(text_bundle.read_model()) == []


def test_the_class_tokens_query_does_not_keep_the_keys_and_values_from_being_smoothed():
    graph = normalised(simplified(read_by("vit", first)))
    signature = Signature((TensorSpec("pixel_values", (None, 3, 32, 32), "float32"),), ())
    samples = Indexed(1, lambda _: Sample(FAMILIES["vit"].inputs(1, 0)))
    placed = place_quantizers(graph, signature, samples, QuantizationConfig(transformer=True))
    quantize_at_linear_layers(placed)
    *_, query, keys_and_values, _, _, _ = (wiring for wiring in wirings(placed) if wiring.layers)
    assert sorted(len(wiring.layers) for wiring in (query, keys_and_values)) == [1, 2]
    assert query.is_token_wise and keys_and_values.is_token_wise
