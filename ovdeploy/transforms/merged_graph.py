"""Builds a vision transformer's graph with token merging. `token_matching.py` chooses which tokens are merged.

After a block's attention, some tokens are averaged with others. Each block merges a fixed number, so every shape stays
static, and only the choice of tokens depends on the image.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovdeploy.errors import InputError
from ovdeploy.graph.nodes import reroute
from ovdeploy.graph.operators import ATTENTION
from ovdeploy.graph.tokens import Block, VisionTransformer
from ovdeploy.transforms.token_matching import Matching, match_by_attention, match_pairs, part, pick, pick_numbers

# How the names of the added nodes begin. They stay in float: rounding would change which tokens are merged.
MERGING = "token_merging"


def mergeable(model: ov.Model) -> VisionTransformer:
    """Return the graph as a vision transformer whose tokens can be merged, or raise InputError with why they cannot."""
    transformer = VisionTransformer(model)
    if not transformer.has_pooled_outputs:
        raise InputError("its outputs are per token")
    return transformer


def with_merged_tokens(model: ov.Model, per_block: int) -> ov.Model:
    """Return a copy of the graph in which each block merges `per_block` pairs, or half of its patches if fewer."""
    transformer = mergeable(model.clone())
    special = transformer.special
    counts = [transformer.count]
    for _ in transformer.blocks:
        counts.append(counts[-1] - min(per_block, (counts[-1] - special) // 2))
    if transformer.reads_only_special_tokens:
        # After the last attention, nothing reads the patches.
        counts[-1] = special
    return _with_counts(transformer, counts, by_attention=False)


def with_kept_tokens(model: ov.Model, shares: Sequence[float]) -> ov.Model:
    """Return a copy of the graph that keeps only the patches that are worth the most, and merges the rest into them.

    `shares` gives the share of the image's patches that is left after each block's attention.
    """
    transformer = mergeable(model.clone())
    special = transformer.special
    patches = transformer.count - special
    counts = [transformer.count, *(special + max(round(patches * share), 1) for share in shares)]
    if counts[-1] == counts[0]:
        raise InputError("that schedule merges none of its tokens")
    return _with_counts(transformer, counts, by_attention=True)


def _with_counts(transformer: VisionTransformer, counts: Sequence[int], *, by_attention: bool) -> ov.Model:
    """Make the transformer's graph merge tokens, in place, so that `counts[n]` are left after n blocks' attention."""
    model = transformer.model
    known = {node.get_name() for node in model.get_ops()}
    special = transformer.special
    blocks = transformer.blocks
    ends_early = transformer.reads_only_special_tokens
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
        matching = None
        if special < left < count:
            matching = (
                match_by_attention(transformer, block, count, left, sizes)
                if by_attention
                else match_pairs(transformer, block, count, left)
            )
        if sizes is not None:
            _weigh_attention(transformer, block, sizes, count)
        block.attention.validate_and_infer_types()
        _infer_shapes(nodes, up_to=block.add)
        block.add.validate_and_infer_types()
        readers = list(block.add.output(0).get_target_inputs())
        if left == count:
            continue
        if matching is None:
            tokens = part(block.add, 0, special)
        else:
            tokens, sizes = _merge(block.add, sizes, matching)
            places = matching.places if places is None else pick_numbers(matching.places, places)
        reroute(readers, tokens.output(0))
        if block.add.get_name() == transformer.exit.get_name():
            last = tokens
    if places is not None and not ends_early:
        # Pooling gets every patch back, and so weighs each token by its size.
        reroute(head, pick(last, places).output(0))
    model.validate_nodes_and_infer_types()
    name_added_nodes(model, known)
    return model


def name_added_nodes(model: ov.Model, known: Collection[str]) -> None:
    """Give each node whose unique name is not among `known` a friendly name that begins with `MERGING`."""
    for number, node in enumerate(node for node in model.get_ordered_ops() if node.get_name() not in known):
        node.set_friendly_name(f"{MERGING}/{node.get_type_name()}_{number}")


def _infer_shapes(nodes: Iterator[ov.Node], up_to: ov.Node) -> None:
    """Infer the output shapes of the nodes that the iterator yields next, and stop at the node `up_to`.

    This goes a block at a time, since the reshapes further on expect merges that are not there yet.
    """
    for node in itertools.takewhile(lambda node: node.get_name() != up_to.get_name(), nodes):
        node.validate_and_infer_types()


def _merge(tokens: ov.Node, sizes: ov.Node | None, matching: Matching) -> tuple[ov.Node, ov.Node]:
    """Build the nodes that average the matched tokens by size, and return the new tokens and their sizes.

    A small matrix product adds them up, since scattering is slow.
    """
    rows = np.arange(matching.left, dtype=np.int32)[None, :, None]
    joins = ops.convert(ops.equal(rows, ops.unsqueeze(matching.partners, 1)), np.float32)
    own = ops.constant(np.float32(1))
    if sizes is not None:
        own = ops.unsqueeze(pick_numbers(sizes, matching.kept), 2)
        joins = ops.multiply(joins, ops.unsqueeze(pick_numbers(sizes, matching.merged), 1))
    sizes = ops.add(own, ops.reduce_sum(joins, 2, keep_dims=True))
    kept = ops.multiply(pick(tokens, matching.kept), ops.divide(own, sizes))
    joined = ops.matmul(ops.divide(joins, sizes), pick(tokens, matching.merged), False, False)
    return ops.add(kept, joined), ops.squeeze(sizes, 2)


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
