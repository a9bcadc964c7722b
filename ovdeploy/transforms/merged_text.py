"""Builds a text encoder's graph with token merging, for a model whose head reads only the first token.

It merges as `token_matching.match_by_attention` does, but each text keeps a share of its own real tokens. Padding, and
the rows that a shorter text does not fill, are tokens of size zero: nothing attends to them or merges into them. So a
text's answer does not depend on its padding, or on the other texts in its batch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovdeploy.errors import InputError, gist
from ovdeploy.graph.attention import attention_in, scoring_product
from ovdeploy.graph.nodes import descendants, reroute, value_nodes, value_readers
from ovdeploy.graph.operators import ATTENTION
from ovdeploy.graph.probe_shapes import ProbeShapes
from ovdeploy.graph.residuals import find_residuals
from ovdeploy.simplifying.last_block import tokens_read
from ovdeploy.simplifying.rewrites import simplified
from ovdeploy.symbolic import Symbol, symbol, vector, where
from ovdeploy.transforms.merged_graph import MERGING, name_added_nodes
from ovdeploy.transforms.token_matching import scaled_like

# No text is merged down to fewer tokens. A short one has none to spare, and merging would save it little time.
LEAST_TOKENS = 32
_MASK = "attention_mask"
# Added to attention's scores, this leaves a token no weight.
_IGNORED = -1e4
# Below any cosine, and below any token's worth.
_RULED_OUT = -2.0
# Of tokens that get the same attention, the earlier one counts as getting this share more.
_TIE_BREAK = 1e-6
# They leave each attention one mask, and no node that holds the length of the text.
_EXACT_REWRITES = ("fixed-sizes", "narrow-masks", "no-nan-guards")


@dataclass(frozen=True)
class TextBlock:
    """The attention block of a text encoder.

    Attributes:
        attention: The fused operator, or the softmax of attention that is written out.
        add: The sum of the tokens and their attention.
        tokens: The tokens that the next residual block takes, or None if there is none.
    """

    attention: ov.Node
    add: ov.Node
    tokens: ov.Output | None


def text_blocks(model: ov.Model) -> list[TextBlock]:
    """Return the attention blocks of a text encoder whose tokens can be merged, or raise InputError with why not."""
    mask = next((port for port in model.inputs if _MASK in port.names), None)
    if mask is None or mask.partial_shape.rank != 2 or mask.partial_shape[1].is_static:
        raise InputError("it does not take texts of any length with an attention mask")
    if tokens_read(model) != (0,):
        raise InputError("it reads more than the first token")
    residuals = find_residuals(model)
    following = [*(residual.skip for residual in residuals[1:]), None]
    blocks = [
        TextBlock(attention, residual.add, tokens)
        for residual, tokens in zip(residuals, following, strict=False)
        if (attention := attention_in(residual))
    ]
    if len(blocks) < 2 or any(block.attention.output(0).partial_shape.rank != 4 for block in blocks):
        raise InputError("it has no two blocks of plain attention")
    return blocks


def with_kept_text_tokens(model: ov.Model, shares: Sequence[float]) -> ov.Model:
    """Return a copy of the graph in which each text has `shares[n]` of its tokens left after block n's attention."""
    before = [1.0, *shares]
    # Nothing is saved after the last attention.
    steps = {index: share for index, share in enumerate(shares[:-1]) if share < before[index]}
    if not steps:
        raise InputError("that schedule merges none of its tokens")
    return _with_merges(model, steps)


def with_reordered_tokens(model: ov.Model) -> ov.Model:
    """Return a copy of the graph that sorts its tokens as a merge does, but keeps them all.

    If that changes its outputs, the model depends on the tokens' places, and cannot have them merged.
    """
    return _with_merges(model, {0: 1.0})


def token_sizes(tokens: ov.Output, model: ov.Model) -> ov.Output | None:
    """Return how many of a text's tokens each of `tokens` stands for, or None if no merge comes before them."""
    earlier = ov.Model([ops.result(tokens)], model.get_parameters()).get_ordered_ops()
    # The only sum of floats that `_merge` makes gives the new sizes.
    sums = [node for node in earlier if node.get_friendly_name().startswith(f"{MERGING}/ReduceSum")]
    return next((node.output(0) for node in reversed(sums) if node.get_element_type().is_real()), None)


def _with_merges(model: ov.Model, steps: dict[int, float]) -> ov.Model:
    """Return a copy of the graph that merges after the blocks with these indices, down to the shares given."""
    model = simplified(model, _EXACT_REWRITES)
    blocks = text_blocks(model)
    first = blocks[min(steps)].tokens
    assert first is not None
    _free_lengths(model, first.get_node())
    known = {node.get_name() for node in model.get_ops()}
    mask_ports = [_mask_port(block.attention, model) for block in blocks]
    is_real = Symbol(model.input(_MASK).get_node()).astype(np.float32) > 0
    sizes = is_real.astype(np.float32)
    bias = _bias_for(sizes)
    for index, (block, mask_port) in enumerate(zip(blocks, mask_ports, strict=True)):
        if index > min(steps):
            mask_port.replace_source_output(bias.port)
        if index in steps and block.tokens is not None:
            readers = value_readers(block.tokens)
            tokens, sizes = _merge(Symbol(block.tokens), sizes, *_rank(block, sizes, bias), is_real, steps[index])
            bias = _bias_for(sizes)
            reroute(readers, tokens.port)
    try:
        model.validate_nodes_and_infer_types()
    except RuntimeError as error:
        raise InputError(f"its graph cannot take fewer tokens: {gist(error)}") from error
    name_added_nodes(model, known)
    return model


def _free_lengths(model: ov.Model, start: ov.Node) -> None:
    """Let each reshape after `start` take the number of tokens from its input, and not from the text, in place."""
    shapes = ProbeShapes(model)
    later = descendants(model, start) & value_nodes(model)
    reshapes = [
        node for node in model.get_ordered_ops() if node.get_name() in later and node.get_type_name() == "Reshape"
    ]
    targets = [_free_target(node, shapes) for node in reshapes]
    for node, target in zip(reshapes, targets, strict=True):
        freed = ops.reshape(node.input_value(0), np.array(target), special_zero=True, name=node.get_friendly_name())
        node.output(0).replace(freed.output(0))


def _free_target(reshape: ov.Node, shapes: ProbeShapes) -> list[int]:
    """Return a constant target for a reshape, in which 0 copies one of the input's sizes and -1 takes the rest."""
    tensors = reshape.input_value(0), reshape.output(0)
    if not all(map(shapes.knows, tensors)):
        raise InputError("its shapes cannot be worked out")
    before, after = (list(zip(*shapes.both(tensor), strict=True)) for tensor in tensors)
    target = [
        sizes[0] if sizes[0] == sizes[1] else 0 if before[axis : axis + 1] == [sizes] else -1
        for axis, sizes in enumerate(after)
    ]
    if target.count(-1) > 1:
        raise InputError(f"its Reshape '{reshape.get_friendly_name()}' needs the length of the text")
    return target


def _mask_port(attention: ov.Node, model: ov.Model) -> ov.Input:
    """Return the input by which the mask reaches an attention's scores."""
    if attention.get_type_name() == ATTENTION and attention.get_input_size() > 3:
        return attention.input(3)
    scoring = scoring_product(attention)
    assert scoring is not None
    add = attention.input_value(0).get_node()
    scores = descendants(model, scoring) | {scoring.get_name()}
    ports = [port for port in add.inputs() if port.get_source_output().get_node().get_name() not in scores]
    if add.get_type_name() != "Add" or len(ports) != 1:
        raise InputError("its attention is not masked by a sum")
    return ports[0]


def _bias_for(sizes: Symbol) -> Symbol:
    """Return what makes attention weigh each token by its size, in the shape [batch, 1, 1, tokens]."""
    return where(sizes > 0, sizes.at_least(1).apply(ops.log), _IGNORED).reshape(0, 1, 1, -1)


def _rank(block: TextBlock, sizes: Symbol, bias: Symbol) -> tuple[Symbol, Symbol]:
    """Return each token's worth, and the likeness of each pair of tokens' keys.

    The worth is the attention from the first token, times how unlike a token is to all those that get more.
    """
    product = scoring_product(block.attention)
    assert product is not None
    queries, keys = (Symbol(product.input_value(index)) for index in (0, 1))
    if product.get_type_name() == "MatMul" and not product.get_attributes()["transpose_b"]:
        keys = keys.transpose(0, 1, 3, 2)
    scores = ops.matmul(queries[:, :, :1].port, keys.port, False, True)
    scores = Symbol(scaled_like(scores, block.attention, keys.fixed_size(3) or math.nan))
    attention = (scores + bias).apply(ops.softmax, 3).apply(ops.reduce_mean, np.array([1, 2]))
    attention = attention * (1 - _TIE_BREAK * _places(_length(sizes)).astype(np.float32))
    keys = keys.transpose(0, 2, 1, 3).reshape(0, 0, -1).apply(ops.normalize_l2, np.array([2]), 1e-12, "add")
    likeness = keys.apply(ops.matmul, keys, False, True)
    to_more_attended = where(attention[:, None] > attention[:, :, None], likeness, _RULED_OUT)
    worth = attention * (1 - to_more_attended.max(2))
    return where(sizes > 0, worth, _RULED_OUT), likeness


def _merge(
    tokens: Symbol, sizes: Symbol, worth: Symbol, likeness: Symbol, is_real: Symbol, share: float
) -> tuple[Symbol, Symbol]:
    """Average each text's tokens into the `share` of them that are worth the most. Return those, and their sizes.

    `is_real` marks the texts' tokens as the model took them. Counts are whole numbers, which BF16 would round.
    """
    percentage = round(100 * share)
    count = _length(sizes)
    left = (_length(is_real) * percentage + 99).apply(ops.divide, np.int32(100)).at_least(LEAST_TOKENS).at_most(count)
    places = _places(left)
    is_first = _places(count) < 1
    kept = where(is_first[None], -2 * _RULED_OUT, worth).top(left, 1)[1]
    own_length = is_real.astype(np.int32).sum(1, keepdims=True)
    is_wanted = (places[None] * 100 < own_length * percentage) | (places[None] < LEAST_TOKENS)
    is_used = is_wanted & (sizes.apply(ops.gather_elements, kept, 1) > 0)
    # The first token stays by itself.
    may_join = is_used[:, :, None] & (places < 1)[:, None].equals(is_first[None])[None]
    partners = where(may_join, _rows_at(likeness, kept), _RULED_OUT).top(1, 1)[1]
    joins = where(partners.astype(np.int32).equals(places[None, :, None]), sizes[:, None], 0)
    new_sizes = joins.sum(2)
    return (joins / new_sizes.at_least(1)[:, :, None]).apply(ops.matmul, tokens, False, False), new_sizes


def _rows_at(square: Symbol, places: Symbol) -> Symbol:
    """Return the rows at these places of each text's square matrix.

    The texts' rows are put in one list, since a Gather by batch can crash the CPU on short rows of a static shape.
    """
    texts = places.apply(ops.shape_of, "i32")[0]
    count = _length(square)
    rows = square.apply(ops.reshape, vector(-1, count, dtype=np.int32), False)
    return rows.take(places.astype(np.int32) + (_places(texts) * count)[:, None])


def _length(rows: Symbol) -> Symbol:
    return rows.apply(ops.shape_of, "i32")[1]


def _places(count: Symbol) -> Symbol:
    return Symbol(ops.range(symbol(0, np.int32).port, count.port, symbol(1, np.int32).port, "i32"))
