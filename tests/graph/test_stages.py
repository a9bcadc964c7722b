"""Cutting real architectures into stages, between which rows leave the batch."""

import numpy as np
import openvino as ov
import pytest
from numpy.testing import assert_allclose
from openvino import opset13

import tiny_transformers
from ovdeploy import InputError
from ovdeploy.graph.layers import weighted_layers
from ovdeploy.graph.residuals import find_residuals
from ovdeploy.graph.stages import cut_into_stages
from ovdeploy.signature import Signature


def run(graph, arrays):
    return list(ov.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(arrays).values())


@pytest.mark.parametrize("family", ["distilbert", "modernbert", "deberta", "vit"])
def test_the_second_stage_goes_on_with_any_of_the_rows(family):
    graph = tiny_transformers.graph_of(family).clone()
    feed = tiny_transformers.FAMILIES[family].inputs(5, 11)
    outputs = [{"early": find_residuals(graph)[1].add.output(0)}, {"late": graph.get_results()[0].input_value(0)}]
    first, second = cut_into_stages(graph, Signature.of(graph), outputs)

    given = run(first.graph, [feed[spec.name] for spec in first.signature.inputs])
    known = feed | {spec.name: array for spec, array in zip(first.signature.outputs, given, strict=True)}
    (late,) = run(second.graph, [known[spec.name][[3, 0]] for spec in second.signature.inputs])
    assert_allclose(late, run(graph, list(feed.values()))[0][[3, 0]], atol=1e-4)
    assert len(weighted_layers(first.graph)) + len(weighted_layers(second.graph)) == len(weighted_layers(graph))
    assert not {"input_ids", "pixel_values"} & {spec.name for spec in second.signature.inputs}


def test_a_quantizer_stays_with_the_layer_that_reads_it():
    x = opset13.parameter([-1, 4], np.float32)
    weights = np.eye(4, dtype=np.float32)
    rounded = opset13.fake_quantize(opset13.matmul(x, weights, False, False), *np.float32([-1, 1, -1, 1]), 256)
    graph = ov.Model([opset13.matmul(rounded, weights * scale, False, False) for scale in (2, 3)], [x])
    outputs = [{"answer": result.input_value(0)} for result in graph.get_results()]
    for stage in cut_into_stages(graph, Signature.of(graph), outputs):
        assert weighted_layers(stage.graph)[-1].input_value(0).get_node().get_type_name() == "FakeQuantize"


def test_a_tensor_whose_rows_are_not_items_is_not_handed_on():
    x = opset13.parameter([-1, 4], np.float32)
    turned = opset13.transpose(opset13.matmul(x, np.eye(4, dtype=np.float32), False, False), np.array([1, 0]))
    graph = ov.Model([opset13.reduce_sum(turned, 0), opset13.reduce_max(turned, 0)], [x])
    with pytest.raises(InputError, match="no row for each item"):
        cut_into_stages(graph, Signature.of(graph), [{"answer": one.input_value(0)} for one in graph.get_results()])


def test_an_int8_layer_that_is_handed_on_is_still_read_rightly_in_its_own_stage():
    rng = np.random.default_rng(0)

    def convolution(x):
        rounded = opset13.fake_quantize(x, *np.float32([-8, 8 * 127 / 128] * 2), 256)
        weights = opset13.convert(rng.integers(-60, 60, (16, 16, 1, 1), np.int8), np.float32)
        scaled = opset13.multiply(weights, np.full((16, 1, 1, 1), 0.005, np.float32))
        return opset13.convolution(rounded, scaled, [1, 1], [0, 0], [0, 0], [1, 1])

    x = opset13.parameter([-1, 16, 4, 4], np.float32)
    hidden = convolution(x)
    graph = ov.Model([convolution(hidden), convolution(hidden)], [x])
    first, _ = cut_into_stages(graph, Signature.of(graph), [{"y": one.input_value(0)} for one in graph.get_results()])
    feed = rng.normal(size=(3, 16, 4, 4)).astype("f")
    assert_allclose(run(first.graph, feed)[0], run(graph, feed)[0], atol=0.1)
