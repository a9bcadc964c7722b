import dataclasses
import types
from pathlib import Path

import numpy as np
import openvino as ov
import pytest

import ovdeploy
import tiny_vits
from ovdeploy import InputError
from ovdeploy.data.dataset import Indexed, stack
from ovdeploy.graph.multiply_adds import multiply_adds_by_node
from ovdeploy.graph.units import find_unit_layers, keep_units
from ovdeploy.runtime.devices import Settings
from ovdeploy.signature import Signature
from ovdeploy.simplifying.rewrites import simplified
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import Sample
from ovdeploy.transforms.base import Context, Recipe
from ovdeploy.transforms.merged_graph import mergeable, with_kept_tokens
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.token_merging import TokenMerging
from ovdeploy.transforms.token_schedule import checked_schedule, format_schedule, parse_schedule, plan_schedules

BUILDERS = {"transformers": tiny_vits.from_transformers, "pooled": tiny_vits.Pooled}


@pytest.fixture(scope="module", params=BUILDERS)
def bundle(request, tmp_path_factory):
    model = tiny_vits.without_positions(BUILDERS[request.param]()).eval()
    output = tmp_path_factory.mktemp(request.param) / "model.ov"
    return ovdeploy.export(model, input_shape=tiny_vits.SHAPE, mean=0.5, std=0.5, output=output)


def run(graph, x):
    return ov.Core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]


def work(graph):
    return sum(multiply_adds_by_node(graph, [tiny_vits.SHAPE]).values())


def few_kinds_of_patch():
    """Two images that have three kinds of patch each, of which one occurs only once."""
    x = np.tile(np.random.default_rng(0).standard_normal((2, 3, 4, 4), np.float32), (1, 1, 8, 8))
    x[0, :, :8], x[1, :, 12:] = 1, -1
    x[0, :, 20:24, 4:8], x[1, :, :4, :4] = -2, 2
    return x


def context_of(bundle):
    (spec,) = bundle.signature.inputs
    images = np.random.default_rng(0).standard_normal((2, *tiny_vits.SHAPE), np.float32)
    samples = Indexed(2, lambda index: Sample({spec.name: images[index]}))
    evaluator = types.SimpleNamespace(calibration=samples, task=Task.of(bundle.manifest))
    return Context(
        types.SimpleNamespace(source=bundle, evaluator=evaluator, settings=Settings(), feed=samples[0].inputs),
        None,
        None,
        may_specialize=True,
    )


def test_one_token_of_each_kind_stays_and_the_outputs_do_not_change(bundle):
    """Attention alone would keep many copies of the most attended kind, and lose the others."""
    graph, x = bundle.read_model(), few_kinds_of_patch()
    merged = with_kept_tokens(graph, [0.25, 3 / 64, 3 / 64])
    np.testing.assert_allclose(run(merged, x), run(graph, x), atol=1e-4)
    np.testing.assert_allclose(run(simplified(merged), x), run(graph, x), atol=1e-4)
    assert work(merged) < 0.6 * work(graph)
    too_few = with_kept_tokens(graph, [2 / 64] * 3)
    assert np.abs(run(too_few, x) - run(graph, x)).max() > 1e-4
    np.testing.assert_allclose(run(too_few, x)[1:], run(too_few, x[1:]), atol=1e-4)


def test_no_short_rows_are_gathered_by_batch(bundle):
    """With AVX-512, that kernel reads past its indices, and crashes only if no memory follows them."""
    merged = with_kept_tokens(bundle.read_model(), [0.75, 0.25, 3 / 64])
    picks = [n for n in merged.get_ops() if n.get_type_name() == "Gather" and n.get_attributes()["batch_dims"]]
    assert picks and min(node.get_input_partial_shape(0)[2].get_length() for node in picks) > 16


def test_a_schedule_keeps_its_block_numbers_in_a_pruned_model(bundle):
    graph = bundle.read_model()
    first, second, _ = (layer for layer in find_unit_layers(graph) if layer.count == 2)
    width = 2 * first.width
    keep_units(first, [], np.zeros((0, width), np.float32), np.zeros(width, np.float32))
    keep_units(second, [1], np.eye(second.width, width, dtype=np.float32), np.zeros(width, np.float32))
    graph.validate_nodes_and_infer_types()
    source = Model.of(bundle)
    pruned = Model(source.manifest, {"model": graph}, source.stored)
    merged = Recipe((TokenMerging(kept_tokens="25@2"),)).apply(pruned, context_of(bundle)).graph
    special = mergeable(graph).special
    last = [
        node for node in merged.get_ordered_ops() if node.get_type_name() in ("Softmax", "ScaledDotProductAttention")
    ]
    assert last[-1].get_output_partial_shape(0)[-2] == special + 16
    np.testing.assert_allclose(run(merged, few_kinds_of_patch()), run(graph, few_kinds_of_patch()), atol=1e-4)
    with pytest.raises(InputError, match="block 4, and the model has 3"):
        TokenMerging(kept_tokens="25@4").apply(pruned, context_of(bundle))


def test_each_level_leaves_less_work_than_the_one_before(bundle):
    context = context_of(bundle)
    levels = list(TokenMerging.levels(context.source, context))
    left = [work(level.apply(context.source, context).graph) for level in levels]
    assert len(left) > 1
    assert left == sorted(set(left), reverse=True)


@pytest.mark.parametrize("bundle", ["pooled"], indirect=True)
def test_a_model_with_a_fixed_batch_has_levels_too(bundle):
    graph = bundle.read_model()
    graph.reshape({0: ov.PartialShape([2, *tiny_vits.SHAPE[1:]])})
    manifest = dataclasses.replace(bundle.manifest, signature=Signature.of(graph))
    Path("fixed.ov").mkdir()
    fixed = dataclasses.replace(Model.of(bundle), graphs={"model": graph}, manifest=manifest).save(Path("fixed.ov"))
    assert fixed.signature.fixed_batch == 2
    context = context_of(fixed)
    context.session.feed = stack(list(context.session.evaluator.calibration))
    assert list(TokenMerging.levels(context.source, context))


def test_merges_are_planned_where_they_harm_least_and_are_few_where_they_cost_much():
    sensitivities = np.array([1, 1, 1e-3, 1, 1, 1])
    schedules = plan_schedules(np.full(6, 1e9), sensitivities, 197, 768)
    assert list(schedules[0]) == list(schedules[2]) == [3]
    steady = 0.5 ** np.arange(12)
    cheap, costly = (plan_schedules(np.full(12, work), steady, 197, 768) for work in (1e12, 1e9))
    assert sum(map(len, cheap)) > 1.5 * sum(map(len, costly))
    assert all(parse_schedule(checked_schedule("x", format_schedule(one))) == one for one in cheap)


@pytest.mark.parametrize("text", ["", "70", "0@4", "100@4", "70@0", "70@4-", "70%@4"])
def test_a_malformed_schedule_is_refused(text):
    with pytest.raises(InputError, match="as in 70@4-50@7"):
        checked_schedule("--kept-tokens", text)
