"""Running a model one block at a time."""

import tracemalloc

import numpy as np
import openvino as ov
import pytest
import torch
from openvino import opset13
from torch import nn
from torchvision.models.resnet import BasicBlock

import graphs
from ovdeploy.errors import InputError
from ovdeploy.graph.block_runner import BlockRunner
from ovdeploy.graph.blocks import split_into_blocks
from ovdeploy.graph.layers import weighted_layers
from ovdeploy.graph.nodes import constant_values
from ovdeploy.runtime.devices import core

# Tracing warns of its own end, and of loops over a tensor.
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::torch.jit.TracerWarning")


class Transformer(nn.Module):
    """Every block reads the mask, and the shape of the input."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 8)
        self.projections = nn.ModuleList(nn.Linear(8, 24) for _ in range(2))
        self.mlps = nn.ModuleList(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)) for _ in range(2))
        self.head = nn.Linear(8, 3)

    def forward(self, ids, mask):
        batch, length = ids.shape
        embedded = self.words(ids)
        x = embedded
        allowed = mask[:, None, None, :].bool()
        for projection, mlp in zip(self.projections, self.mlps, strict=True):
            queries, keys, values = projection(x).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
            mixed = nn.functional.scaled_dot_product_attention(queries, keys, values, allowed)
            x = nn.functional.layer_norm(x + mixed.transpose(1, 2).reshape(batch, length, 8), [8])
            x = x + mlp(x)
        return self.head(x), embedded


def texts(count):
    random = np.random.default_rng(0)
    for number in range(count):
        length = 3 + number % 7
        mask = np.arange(length) < [[length], [2]]
        yield {"ids": random.integers(0, 20, (2, length)), "mask": mask.astype(np.int64)}


def pictures(count):
    random = np.random.default_rng(0)
    for number in range(count):
        yield {"x": random.standard_normal((1, 3, 32, 32 + number % 3), np.float32)}


@pytest.fixture(scope="module")
def transformer():
    torch.manual_seed(0)
    example = tuple(map(torch.tensor, next(texts(1)).values()))
    return ov.convert_model(Transformer().eval(), example_input=example, input=[[-1, -1], [-1, -1]])


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    blocks = [BasicBlock(8, 8), BasicBlock(8, 16, 2, nn.Conv2d(8, 16, 1, 2)), BasicBlock(16, 16)]
    module = nn.Sequential(nn.Conv2d(3, 8, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3))
    return ov.convert_model(module.eval(), example_input=torch.zeros(1, 3, 32, 32), input=[[-1, 3, -1, -1]])


def compile_model(model):
    return core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def assert_gives_the_outputs_of(model, runner, feeds):
    whole = compile_model(model)
    for outputs, feed in zip(runner.outputs(), feeds, strict=True):
        for found, wanted in zip(outputs, whole(list(feed.values())).to_tuple(), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)


def with_doubled_weights(model, name):
    copy = model.clone()
    (layer,) = (layer for layer in weighted_layers(copy) if layer.get_friendly_name() == name)
    doubled = opset13.constant(2 * constant_values(layer.input_value(1).get_node()))
    layer.input(1).replace_source_output(doubled.output(0))
    return copy


@pytest.mark.parametrize("memory_bytes", [0, 3000, 2**30])
@pytest.mark.parametrize(("name", "feeds", "count"), [("transformer", texts, 5), ("resnet", pictures, 3)])
def test_block_by_block_equals_the_whole_model(request, tmp_path, name, feeds, count, memory_bytes):
    model = request.getfixturevalue(name)
    runner = BlockRunner(model, feeds(8), compile_model, tmp_path, memory_bytes=memory_bytes)
    assert len(runner.blocks) == count
    assert any(tmp_path.rglob("*.npy")) == (memory_bytes < 2**30)
    assert_gives_the_outputs_of(model, runner, feeds(8))


def test_each_layer_is_in_exactly_one_block(transformer):
    in_blocks = [layer for block in split_into_blocks(transformer) for layer in weighted_layers(block.model)]
    whole = weighted_layers(transformer)
    assert [layer.get_friendly_name() for layer in in_blocks] == [layer.get_friendly_name() for layer in whole]


def test_a_model_can_be_cut_after_any_node(transformer, tmp_path):
    runner = BlockRunner(transformer, texts(3), compile_model, tmp_path, ends=transformer.get_ordered_ops())
    assert len(runner.blocks) > 20
    assert_gives_the_outputs_of(transformer, runner, texts(3))


def test_later_blocks_see_what_a_replaced_block_gives(transformer, tmp_path):
    runner = BlockRunner(transformer, texts(4), compile_model, tmp_path)
    runner.advance()
    name = weighted_layers(runner.current.model)[0].get_friendly_name()
    runner.advance(with_doubled_weights(runner.current.model, name))
    assert_gives_the_outputs_of(with_doubled_weights(transformer, name), runner, texts(4))


def test_observing_gives_a_layers_inputs_and_changes_nothing(transformer, tmp_path):
    runner = BlockRunner(transformer, texts(4), compile_model, tmp_path)
    runner.advance()
    layer = weighted_layers(runner.current.model)[-1]
    matrix = constant_values(layer.input_value(1).get_node())
    observed = list(runner.observe([layer.input_value(0), layer.output(0)]))
    assert [inputs.shape for inputs, _ in observed] == [(2, length, 16) for length in (3, 4, 5, 6)]
    for inputs, outputs in observed:
        np.testing.assert_allclose(inputs @ matrix.T, outputs, atol=1e-5)
    assert_gives_the_outputs_of(transformer, runner, texts(4))


def test_a_replacement_that_fails_leaves_the_runner_where_it_was(resnet, tmp_path):
    runner = BlockRunner(resnet, pictures(3), compile_model, tmp_path)
    only_for_the_first = with_doubled_weights(runner.current.model, weighted_layers(resnet)[0].get_friendly_name())
    only_for_the_first.reshape([1, 3, 32, 32])
    with pytest.raises(RuntimeError):
        runner.advance(only_for_the_first)
    with pytest.raises(ValueError, match="its replacement has 1 and 2"):
        runner.advance(graphs.graph(lambda x: [opset13.relu(x), opset13.abs(x)]))
    assert_gives_the_outputs_of(resnet, runner, pictures(3))


def test_memory_does_not_grow_with_the_samples(resnet, tmp_path):
    def peak_bytes(count, memory_bytes):
        folder = tmp_path / f"{count}-{memory_bytes}"
        folder.mkdir()
        tracemalloc.start()
        try:
            runner = BlockRunner(resnet, pictures(count), compile_model, folder, memory_bytes=memory_bytes)
            assert sum(1 for _ in runner.outputs()) == count
            # No more than the outputs is left on the disk.
            assert len(list(folder.rglob("*.npy"))) <= count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few = peak_bytes(20, 500_000)
    assert peak_bytes(200, 500_000) < 1.5 * few
    assert peak_bytes(200, 2**30) > 5 * few


def test_a_model_with_a_state_is_refused():
    x = opset13.parameter([1, 8], np.float32)
    total = opset13.add(opset13.read_value(x, "sum"), x)
    model = ov.Model([opset13.result(total)], [opset13.assign(total, "sum")], [x])
    with pytest.raises(InputError, match="keeps a state"):
        split_into_blocks(model)
