"""Builds a vision transformer's graph with token merging (Bolya et al., 2023).

After each block's attention, the most similar tokens are averaged. Each block merges a fixed number, so every shape
stays static, and only the choice of tokens depends on the image.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovdeploy.errors import InputError
from ovdeploy.graph.nodes import reroute
from ovdeploy.graph.operators import ATTENTION
from ovdeploy.graph.tokens import Block, VisionTransformer, key_of

# How the names of the added nodes begin. They stay in float: rounding would change which tokens are merged.
MERGING = "token_merging"


def mergeable(model: ov.Model) -> VisionTransformer:
    """Return the graph as a vision transformer whose tokens can be merged, or raise InputError with why they cannot."""
    transformer = VisionTransformer(model)
    if not transformer.has_pooled_outputs:
        raise InputError("its outputs are per token")
    return transformer


def with_merged_tokens(model: ov.Model, per_block: int) -> ov.Model:
    """Return a copy of the graph in which each block merges `per_block` tokens, or half of its patches if fewer."""
    model = model.clone()
    transformer = mergeable(model)
    known = {node.get_name() for node in model.get_ops()}
    special = transformer.special
    blocks = transformer.blocks
    ends_early = transformer.reads_only_special_tokens
    counts = [transformer.count]
    for _ in blocks:
        counts.append(counts[-1] - min(per_block, (counts[-1] - special) // 2))
    if ends_early:
        # After the last attention, nothing reads the patches.
        counts[-1] = special
    transformer.set_counts(counts.__getitem__, in_head=ends_early)
    head = list(transformer.exit.output(0).get_target_inputs())
    # How many patches each token stands for.
    sizes: ov.Node | None = None
    # For each patch, the token that it has become.
    places: ov.Node | None = None
    last = transformer.exit
    nodes = iter(model.get_ordered_ops())
    for block, count, left in zip(blocks, counts, counts[1:], strict=False):
        _infer_shapes(nodes, up_to=block.attention)
        if sizes is not None:
            _weigh_attention(transformer, block, sizes, count)
        block.attention.validate_and_infer_types()
        _infer_shapes(nodes, up_to=block.add)
        block.add.validate_and_infer_types()
        readers = list(block.add.output(0).get_target_inputs())
        if left == count:
            continue
        if left == special:
            tokens = _part(block.add, 0, special)
        else:
            matching = _match(_mean_keys(transformer, block, count), special, count, count - left)
            tokens, sizes = _merge(block.add, sizes, matching)
            places = matching.places if places is None else _pick_numbers(matching.places, places)
        reroute(readers, tokens.output(0))
        if block.add.get_name() == transformer.exit.get_name():
            last = tokens
    if places is not None and not ends_early:
        # Pooling gets every patch back, and so weighs each token by its size.
        reroute(head, _pick(last, places).output(0))
    model.validate_nodes_and_infer_types()
    for number, node in enumerate(node for node in model.get_ordered_ops() if node.get_name() not in known):
        node.set_friendly_name(f"{MERGING}/{node.get_type_name()}_{number}")
    return model


def _infer_shapes(nodes: Iterator[ov.Node], up_to: ov.Node) -> None:
    """Infer the output shapes of the nodes that the iterator yields next, and stop at the node `up_to`.

    This goes a block at a time, since the reshapes further on expect merges that are not there yet.
    """
    for node in itertools.takewhile(lambda node: node.get_name() != up_to.get_name(), nodes):
        node.validate_and_infer_types()


@dataclass(frozen=True)
class _Matching:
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


def _match(keys: ov.Node, special: int, count: int, merged: int) -> _Matching:
    """Build the nodes that choose `merged` of a block's `count` tokens to merge, by the similarity of their `keys`.

    The first `special` tokens, such as the class token, always stay. Every second patch proposes the most similar of
    the other patches, and the best proposals are taken.
    """
    proposing = range(special, count, 2)
    others = np.arange(special + 1, count, 2)
    keys = ops.normalize_l2(keys, np.array([2]), 1e-12, "add")
    similarity = ops.matmul(_part(keys, special, count, 2), _part(keys, special + 1, count, 2), False, True)
    best = ops.topk(similarity, 1, 2, "max", "none")
    scores, choices = (ops.squeeze(value, 2) for value in best.outputs())
    order = ops.topk(scores, len(proposing), 1, "max", "value").output(1)
    tokens = ops.add(ops.multiply(order, np.int32(2)), np.int32(special))
    staying = len(proposing) - merged
    return _Matching(
        kept=_between(np.arange(special), _part(tokens, merged, len(proposing)), others, staying),
        merged=_part(tokens, 0, merged),
        partners=ops.add(_pick_numbers(choices, _part(order, 0, merged)), np.int32(special + staying)),
        left=count - merged,
        count=count,
    )


def _merge(tokens: ov.Node, sizes: ov.Node | None, matching: _Matching) -> tuple[ov.Node, ov.Node]:
    """Build the nodes that average the matched tokens by size, and return the new tokens and their sizes.

    A small matrix product adds them up, since scattering is slow.
    """
    rows = np.arange(matching.left, dtype=np.int32)[None, :, None]
    joins = ops.convert(ops.equal(rows, ops.unsqueeze(matching.partners, 1)), np.float32)
    own = ops.constant(np.float32(1))
    if sizes is not None:
        own = ops.unsqueeze(_pick_numbers(sizes, matching.kept), 2)
        joins = ops.multiply(joins, ops.unsqueeze(_pick_numbers(sizes, matching.merged), 1))
    sizes = ops.add(own, ops.reduce_sum(joins, 2, keep_dims=True))
    kept = ops.multiply(_pick(tokens, matching.kept), ops.divide(own, sizes))
    joined = ops.matmul(ops.divide(joins, sizes), _pick(tokens, matching.merged), False, False)
    return ops.add(kept, joined), ops.squeeze(sizes, 2)


def _mean_keys(transformer: VisionTransformer, block: Block, count: int) -> ov.Node:
    """Return a block's keys, averaged over the heads, in the shape [batch, tokens, a head's width]."""
    (tokens,) = transformer.axes[key_of(block.keys)]
    shape = list(transformer.shape_of(block.keys))
    shape[tokens.axis] = count
    heads = int(np.prod(shape[:-2])) // transformer.batch
    mean = ops.reduce_mean(ops.reshape(block.keys, np.array([-1, heads, *shape[-2:]]), special_zero=False), 1)
    return mean if tokens.axis == -2 else ops.transpose(mean, np.array([0, 2, 1]))


def _weigh_attention(transformer: VisionTransformer, block: Block, sizes: ov.Node, count: int) -> None:
    """Add log(`sizes`) to a block's attention scores, so that a token merged from n patches weighs as much as n."""
    node = block.attention
    shape = transformer.shape_of(block.attention.output(0))
    bias = ops.reshape(ops.log(sizes), np.array([-1, 1, 1, count]), special_zero=False)
    if len(shape) != 4:
        # The heads share an axis with the batch.
        bias = ops.tile(bias, np.array([1, shape[0] // transformer.batch, 1, 1]))
        bias = ops.reshape(bias, np.array([-1, 1, count]), special_zero=False)
    values = node.input_values()
    if node.get_type_name() == ATTENTION:
        node.set_arguments([*values[:3], bias.output(0), *values[4:]])
    else:
        node.input(0).replace_source_output(ops.add(values[0], bias).output(0))


def _pick(rows: ov.Node, indices: ov.Node) -> ov.Node:
    """Return the tokens at these indices, for each image."""
    return ops.gather(rows, indices, 1, batch_dims=1)


def _pick_numbers(rows: ov.Node, indices: ov.Node) -> ov.Node:
    """Return the single numbers at these indices, for each row.

    It avoids Gather, whose CPU kernel for single numbers has crashed the process on short rows of a static shape.
    """
    return ops.gather_elements(rows, indices, 1)


def _part(rows: ov.Node | ov.Output, start: int, stop: int, step: int = 1) -> ov.Node:
    """Return the slice `start:stop:step` of each row."""
    return ops.slice(rows, *(np.array([number]) for number in (start, stop, step, 1)))


def _between(before: np.ndarray, indices: ov.Node, after: np.ndarray, length: int) -> ov.Node:
    """Build the node that puts the constants `before` and `after` around each row of `indices`, of this `length`."""
    padded = ops.pad(indices, np.array([0, len(before)]), np.array([0, len(after)]), "constant")
    return ops.add(padded, np.concatenate([before, np.zeros(length), after]).astype(np.int32)[None])
