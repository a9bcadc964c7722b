import numpy as np
import openvino as ov
import pytest

import tiny_transformers
from ovdeploy import InputError
from ovdeploy.graph.multiply_adds import multiply_adds_by_node
from ovdeploy.simplifying.rewrites import simplified
from ovdeploy.transforms.merged_text import text_blocks, with_kept_text_tokens, with_reordered_tokens


def reading_the_first_token(family):
    graph = tiny_transformers.graph_of(family).clone()
    first = ov.opset13.gather(graph.get_results()[0].input_value(0), np.int64(0), np.int64(1))
    return ov.Model([first], graph.get_parameters())


def compiled(graph):
    model = ov.Core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda ids: model({"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)})[0]


def padded_texts(lengths):
    ids = np.random.default_rng(0).integers(3, 50, (len(lengths), max(lengths)))
    return ids * (np.arange(max(lengths)) < np.array(lengths)[:, None])


@pytest.mark.parametrize("family", ["bert", "bert-eager", "distilbert"])
def test_a_text_has_one_answer_whatever_its_batch_and_a_short_one_is_not_merged(family):
    graph = reading_the_first_token(family)
    merged = with_kept_text_tokens(graph, [0.4, 0.4])
    whole, run = compiled(graph), compiled(simplified(merged))
    lengths = [1, 20, 32, 50, 101, 160]
    ids = padded_texts(lengths)
    together = run(ids)
    alone = np.concatenate([run(row[None, :length]) for row, length in zip(ids, lengths, strict=True)])
    np.testing.assert_allclose(together, alone, atol=1e-4)
    errors = np.abs(together - whole(ids)).max(1)
    assert errors[:3].max() < 1e-4 < errors[3:].min()
    work = [sum(multiply_adds_by_node(one, [(1, 160)] * 2).values()) for one in (graph, merged)]
    assert work[1] < 0.9 * work[0]


def test_merging_copies_of_a_token_changes_no_answer():
    """Which holds only if one of each kind stays, and attention weighs it by its size."""
    graph = reading_the_first_token("bert")
    for node in graph.get_ops():
        if node.get_type_name() == "Constant" and list(node.shape) == [512, 32]:
            node.output(0).replace(ov.opset13.constant(np.zeros((512, 32), np.float32)).output(0))
    ids = padded_texts([150, 90]) % 9 + (padded_texts([150, 90]) > 0)
    ids[:, 0] = 20
    np.testing.assert_allclose(compiled(with_kept_text_tokens(graph, [0.1, 0.1]))(ids), compiled(graph)(ids), atol=1e-4)


@pytest.mark.parametrize(("family", "is_blind"), [("bert", True), ("mpnet", False), ("modernbert", False)])
def test_reordering_shows_which_models_depend_on_places(family, is_blind):
    graph = reading_the_first_token(family)
    ids = padded_texts([40])
    assert np.allclose(compiled(with_reordered_tokens(graph))(ids), compiled(graph)(ids), atol=1e-4) == is_blind


def test_a_model_that_reads_every_token_is_refused():
    with pytest.raises(InputError, match="more than the first token"):
        text_blocks(tiny_transformers.graph_of("bert"))
