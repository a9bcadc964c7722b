import itertools

import numpy as np
import openvino as ov
import pytest
from openvino import opset13

from ovdeploy.graph.layers import find_linear_layers
from ovdeploy.graph.linear_weights import matrix_size
from ovdeploy.graph.units import find_unit_layers, keep_units, set_linear, weights_of
from tiny_transformers import FAMILIES, graph_of

CORE = ov.Core()
KINDS = {
    "bart": ["heads", "heads", "neurons", "heads", "neurons"],
    "convnext": ["neurons", "neurons"],
    "whisper": ["heads", "neurons"],
}


def answers(model, feeds):
    compiled = CORE.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1})
    return [compiled(feed)[0] for feed in feeds]


def feeds_of(family):
    return [FAMILIES[family].inputs(1, 7), FAMILIES[family].inputs(4, 12)]


def cut_and_zeroed(model, choose):
    """Return a copy that keeps the units `choose(place, count)`, and one in which the others' weights are zero."""
    cut, zeroed = model.clone(), model.clone()
    pairs = list(enumerate(zip(find_unit_layers(cut), find_unit_layers(zeroed), strict=True)))
    for place, (layer, twin) in [*pairs[1::2], *pairs[::2]]:
        kept = choose(place, layer.count)
        weights, bias = weights_of(layer.down)
        bias = np.round(bias * 64 + 8) / 64
        rows = np.arange(len(weights)).reshape(layer.count, -1)[kept].ravel()
        keep_units(layer, kept, weights[rows], bias)
        set_linear(twin.down, weights * np.isin(np.arange(len(weights)), rows)[:, None], bias)
    cut.validate_nodes_and_infer_types()
    zeroed.validate_nodes_and_infer_types()
    return cut, zeroed


def some(place, count):
    """Keep one unit in the third layer, none in the fourth, and else most, out of order."""
    order = np.random.default_rng(place).permutation(count).tolist()
    return order[: {2: 1, 3: 0}.get(place, count * 3 // 4)]


def weight_count(model):
    return sum(np.prod(matrix_size(layer)) for layer in find_linear_layers(model))


@pytest.mark.parametrize("family", FAMILIES)
def test_removing_units_does_what_zeroing_them_does(family):
    model = graph_of(family)
    layers = find_unit_layers(model)
    assert [layer.kind for layer in layers] == KINDS.get(family, ["heads", "neurons"] * 2)
    assert {layer.count for layer in layers if layer.kind == "heads"} <= {4}
    cut, zeroed = cut_and_zeroed(model, some)
    for found, expected in zip(answers(cut, feeds_of(family)), answers(zeroed, feeds_of(family)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    removed = sum(
        np.prod(matrix_size(part)) * (1 - len(some(place, layer.count)) / layer.count)
        for place, layer in enumerate(layers)
        for part in (layer.down, *layer.up)
    )
    assert weight_count(model) - weight_count(cut) >= removed


@pytest.mark.parametrize("family", ["bert", "deberta", "modernbert", "timm"])
def test_queries_keys_and_values_all_shrink(family):
    heads = find_unit_layers(graph_of(family))[0]
    assert sum(matrix_size(layer)[1] for layer in heads.up) == 3 * 32


@pytest.mark.parametrize("family", ["bert", "dinov2", "swin"])
def test_with_nothing_kept_the_branches_are_gone(family):
    cut, zeroed = cut_and_zeroed(graph_of(family), lambda *_: [])
    assert not find_linear_layers(cut)
    np.testing.assert_allclose(answers(cut, feeds_of(family))[1], answers(zeroed, feeds_of(family))[1], atol=1e-4)


def test_compressed_and_shared_weights_survive_saving_and_the_original_is_untouched(tmp_path):
    ov.save_model(graph_of("albert"), tmp_path / "whole.xml", compress_to_fp16=True)
    model = CORE.read_model(tmp_path / "whole.xml")
    before = answers(model, feeds_of("albert"))
    cut, zeroed = cut_and_zeroed(model, some)
    ov.save_model(cut, tmp_path / "cut.xml", compress_to_fp16=False)
    loaded = CORE.read_model(tmp_path / "cut.xml")
    np.testing.assert_allclose(
        answers(loaded, feeds_of("albert"))[1], answers(zeroed, feeds_of("albert"))[1], atol=1e-4
    )
    np.testing.assert_array_equal(answers(model, feeds_of("albert"))[1], before[1])
    products = [layer.product for layer in find_linear_layers(loaded)]
    assert {product.get_friendly_name() for product in products} < {op.get_friendly_name() for op in model.get_ops()}
    assert all("decompression_0" in product.input_value(1).get_node().get_rt_info() for product in products)


def test_a_pruned_graph_can_be_pruned_again():
    once = cut_and_zeroed(graph_of("deberta"), lambda _, count: list(range(1, count)))[0].clone()
    assert [layer.count for layer in find_unit_layers(once)] == [3, 47, 3, 47]
    cut, zeroed = cut_and_zeroed(once, some)
    np.testing.assert_allclose(answers(cut, feeds_of("bert"))[1], answers(zeroed, feeds_of("bert"))[1], atol=1e-4)


def test_fused_attention_stays_fused():
    def kernels(model):
        running = CORE.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).get_runtime_model()
        return sorted(op.get_rt_info()["layerType"].astype(str) for op in running.get_ops())

    for family in ("bert-eager", "timm"):
        cut = cut_and_zeroed(graph_of(family), lambda _, count: list(range(count // 2)))[0]
        assert kernels(cut) == kernels(graph_of(family))


def chain(*widths):
    """Return linear layers without biases, with a ReLU between each two."""
    random = np.random.default_rng(0)
    node = x = opset13.parameter([-1, widths[0]], np.float32)
    for place, shape in enumerate(itertools.pairwise(widths)):
        node = opset13.matmul(
            opset13.relu(node) if place else node, random.normal(size=shape).astype("f4"), False, False
        )
    node.output(0).set_names({"scores"})
    return ov.Model([node], [x])


def test_an_output_keeps_its_name_when_its_layer_gains_a_bias():
    cut, zeroed = cut_and_zeroed(chain(3, 8, 2), some)
    feed = [np.ones((2, 3), "f4")]
    assert cut.output(0).get_names() == {"scores"}
    np.testing.assert_allclose(answers(cut, feed)[0], answers(zeroed, feed)[0], atol=1e-5)
    np.testing.assert_array_equal(weights_of(find_linear_layers(cut)[1])[1], [0.125, 0.125])


def test_no_layer_loses_both_rows_and_columns():
    assert [layer.count for layer in find_unit_layers(chain(3, 8, 7, 6, 2))] == [8, 6]


def test_heads_that_are_also_an_output_keep_giving_all_their_attention():
    model = graph_of("bert").clone()
    model.add_outputs(next(op for op in model.get_ordered_ops() if op.get_type_name() == "Softmax").output(0))
    cut = cut_and_zeroed(model, some)[0]
    feed = feeds_of("bert")[1]
    np.testing.assert_allclose(
        CORE.compile_model(cut, "CPU")(feed)[1], CORE.compile_model(model, "CPU")(feed)[1], atol=1e-2
    )
