"""Builds the nodes that choose which tokens a block merges into which. Tokens such as the class token always stay."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovdeploy.graph.attention import scoring_product
from ovdeploy.graph.operators import ATTENTION
from ovdeploy.graph.tokens import Block, VisionTransformer, key_of

# Added to a cosine, this rules a pair out.
_RULED_OUT = -2.0


@dataclass(frozen=True)
class Matching:
    """Which tokens one block merges into which, as nodes that give a row of indices for each image.

    Attributes:
        kept: The tokens that stay.
        merged: The tokens that join another.
        partners: For each of `merged`, the place in `kept` of the token that it joins.
        left: The number of tokens after the merge.
        count: The number of tokens before it.
    """

    kept: ov.Node
    merged: ov.Node
    partners: ov.Node
    left: int
    count: int

    @property
    def places(self) -> ov.Node:
        """The node that gives each token's place after the merge."""
        order = ops.concat([self.kept, self.merged], 1)
        new = _between(np.arange(self.left), self.partners, np.arange(0), self.count - self.left)
        return ops.scatter_elements_update(order, order, new, np.int32(1))


def match_pairs(transformer: VisionTransformer, block: Block, count: int, left: int) -> Matching:
    """Build the nodes that merge a block's `count` tokens into `left`, by the likeness of their keys alone.

    Every second patch proposes the most similar of the other patches, and the best proposals are taken (Bolya et al.,
    2023). So at most half of the patches can go.
    """
    special = transformer.special
    merged = count - left
    keys = ops.reduce_mean(_by_head(transformer, block.keys, count), 1)
    proposing = range(special, count, 2)
    others = np.arange(special + 1, count, 2)
    keys = ops.normalize_l2(keys, np.array([2]), 1e-12, "add")
    similarity = ops.matmul(part(keys, special, count, 2), part(keys, special + 1, count, 2), False, True)
    best = ops.topk(similarity, 1, 2, "max", "none")
    scores, choices = (ops.squeeze(value, 2) for value in best.outputs())
    order = ops.topk(scores, len(proposing), 1, "max", "value").output(1)
    tokens = ops.add(ops.multiply(order, np.int32(2)), np.int32(special))
    staying = len(proposing) - merged
    return Matching(
        kept=_between(np.arange(special), part(tokens, merged, len(proposing)), others, staying),
        merged=part(tokens, 0, merged),
        partners=ops.add(pick_numbers(choices, part(order, 0, merged)), np.int32(special + staying)),
        left=left,
        count=count,
    )


def match_by_attention(
    transformer: VisionTransformer, block: Block, count: int, left: int, sizes: ov.Node | None
) -> Matching:
    """Build the nodes that keep the `left` of a block's `count` tokens that are worth the most.

    A patch's worth is the attention that it gets, times how unlike it is to all the patches that get more. So of
    several alike, one stays. Each of the others joins the kept patch whose keys are most like its own.
    `sizes` gives the number of patches that each token stands for, unless that is one.
    """
    special = transformer.special
    patches = count - special
    staying = left - special
    keys = _by_head(transformer, block.keys, count)
    attention = part(_attention_paid(transformer, block, keys, count, sizes), special, count)
    attention, order = ops.topk(attention, patches, 1, "max", "value").outputs()
    tokens = ops.add(order, np.int32(special))
    # From here on, patches are numbered from the most attended to the least.
    keys = ops.reshape(ops.transpose(keys, np.array([0, 2, 1, 3])), np.array([0, 0, -1]), special_zero=True)
    keys = ops.normalize_l2(pick(keys, tokens), np.array([2]), 1e-12, "add")
    likeness = ops.matmul(keys, keys, False, True)
    to_earlier = ops.add(likeness, np.triu(np.full((1, patches, patches), _RULED_OUT, np.float32)))
    worth = ops.multiply(attention, ops.subtract(np.float32(1), ops.reduce_max(to_earlier, 2)))
    ranked = ops.topk(worth, patches, 1, "max", "value").output(1)
    kept = part(ranked, 0, staying)
    merged = part(ranked, staying, patches)
    # Not picked from `likeness`: the CPU's Gather can crash the process on rows of up to 16 numbers.
    to_kept = ops.matmul(pick(keys, kept), pick(keys, merged), False, True)
    partners = ops.squeeze(ops.topk(to_kept, 1, 1, "max", "none").output(1), 1)
    return Matching(
        kept=_between(np.arange(special), pick_numbers(tokens, kept), np.arange(0), staying),
        merged=pick_numbers(tokens, merged),
        partners=ops.add(partners, np.int32(special)),
        left=left,
        count=count,
    )


def _attention_paid(
    transformer: VisionTransformer, block: Block, keys: ov.Node, count: int, sizes: ov.Node | None
) -> ov.Node:
    """Build the node that gives the share of attention that each token gets, as the mean over the heads.

    It is the attention of the first token where the model's head reads no patch. Otherwise it is that of the mean
    query, and each token's own share of the patches is added, since pooling reads them all.
    """
    product = scoring_product(block.attention)
    assert product is not None
    queries = _by_head(transformer, product.input_value(0), count)
    is_pooled = not transformer.reads_only_special_tokens
    query = ops.reduce_mean(queries, 2, keep_dims=True) if is_pooled else part(queries, 0, 1, axis=2)
    scores = scaled_like(ops.matmul(query, keys, False, True), block.attention, transformer.shape_of(block.keys)[-1])
    if sizes is not None:
        scores = ops.add(scores, ops.unsqueeze(ops.log(sizes), np.array([1, 2])))
    attention = ops.reduce_mean(ops.softmax(scores, 3), np.array([1, 2]))
    if not is_pooled:
        return attention
    share = ops.divide(np.ones((1, count), np.float32) if sizes is None else sizes, np.float32(transformer.count))
    return ops.add(attention, share)


def scaled_like(scores: ov.Node, attention: ov.Node, head_width: float) -> ov.Node:
    """Return products of queries and keys, scaled as this fused attention or this softmax has its own scaled."""
    if attention.get_type_name() == ATTENTION:
        has_scale = attention.get_input_size() > 4
        return ops.multiply(scores, attention.input_value(4) if has_scale else np.float32(head_width**-0.5))
    node = attention
    while node.get_type_name() != "MatMul":
        scale = {"Multiply": ops.multiply, "Divide": ops.divide}.get(node.get_type_name())
        sources = node.input_values()
        if scale and (factors := list(filter(_is_one_number, sources))):
            scores = scale(scores, factors[0])
        node = next(source for source in sources if not _is_one_number(source)).get_node()
    return scores


def _is_one_number(tensor: ov.Output) -> bool:
    return bool(tensor.partial_shape.is_static and math.prod(tensor.shape) == 1)


def _by_head(transformer: VisionTransformer, tensor: ov.Output, count: int) -> ov.Node:
    """Return a block's queries or keys in the shape [batch, heads, tokens, a head's width]."""
    (tokens,) = transformer.axes[key_of(tensor)]
    shape = list(transformer.shape_of(tensor))
    shape[tokens.axis] = count
    heads = math.prod(shape[:-2]) // transformer.batch
    by_head = ops.reshape(tensor, np.array([-1, heads, *shape[-2:]]), special_zero=False)
    return by_head if tokens.axis == -2 else ops.transpose(by_head, np.array([0, 1, 3, 2]))


def pick(rows: ov.Node, indices: ov.Node) -> ov.Node:
    """Return the tokens at these indices, for each image."""
    return ops.gather(rows, indices, 1, batch_dims=1)


def pick_numbers(rows: ov.Node, indices: ov.Node) -> ov.Node:
    """Return the single numbers at these indices, for each row.

    It avoids Gather, whose CPU kernel for single numbers has crashed the process on short rows of a static shape.
    """
    return ops.gather_elements(rows, indices, 1)


def part(rows: ov.Node | ov.Output, start: int, stop: int, step: int = 1, axis: int = 1) -> ov.Node:
    """Return the slice `start:stop:step` along an axis."""
    return ops.slice(rows, *(np.array([number]) for number in (start, stop, step, axis)))


def _between(before: np.ndarray, indices: ov.Node, after: np.ndarray, length: int) -> ov.Node:
    """Build the node that puts the constants `before` and `after` around each row of `indices`, of this `length`."""
    padded = ops.pad(indices, np.array([0, len(before)]), np.array([0, len(after)]), "constant")
    return ops.add(padded, np.concatenate([before, np.zeros(length), after]).astype(np.int32)[None])
