"""The transform that merges a transformer's tokens: an image's by `merged_graph.py`, a text's by `merged_text.py`."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import openvino as ov

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.evaluation.parity import TOLERANCES, compare_outputs
from ovdeploy.graph.shapes import least_shape
from ovdeploy.graph.tokens import has_attention_blocks
from ovdeploy.modalities.abilities import Tokenizing
from ovdeploy.parity import Parity
from ovdeploy.runtime.engine import Engine
from ovdeploy.settings.fields import setting
from ovdeploy.signature import Tensors
from ovdeploy.tasks.divergence import Divergence
from ovdeploy.transforms import merged_text, token_schedule
from ovdeploy.transforms.base import Context, Rewrite
from ovdeploy.transforms.coverage import may_try
from ovdeploy.transforms.merged_graph import MERGING, mergeable, with_kept_tokens, with_merged_tokens
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.token_schedule import NO_SCHEDULE

_PROBE_SAMPLES = 8
# Of a sample that takes many calls, as a query's passages do.
_PROBE_CALLS = 3


@dataclass(frozen=True)
class TokenMerging(Rewrite):
    """Averages tokens with others like them after a block's attention, so that later blocks have fewer to work on."""

    name = "token-merging"
    plural = "merged tokens"
    specializes = True
    # Rounding would change which tokens are merged.
    float_patterns = (f"{MERGING}/*",)

    merged_tokens: int = setting(0, "The number of pairs of tokens to merge in every block.", searchable=True)
    kept_tokens: str = setting(
        NO_SCHEDULE,
        "The percentages of the tokens that are left after some blocks, such as 70@4-50@7.",
        check=token_schedule.checked_schedule,
        searchable=True,
    )

    @classmethod
    def applies_to(cls, model: Model, context: Context) -> str | None:
        """Return None if the model is one graph with attention on an image or a text, or else why it cannot merge."""
        if len(model.graphs) > 1:
            return "it has several graphs"
        if _takes_texts(model):
            try:
                merged_text.text_blocks(model.graph)
            except InputError as error:
                return str(error)
            return None
        takes_images = [len(spec.shape) for spec in model.manifest.signature.inputs] == [4]
        return None if takes_images and has_attention_blocks(model.graph) else "it is not a vision transformer"

    @classmethod
    def levels(cls, model: Model, context: Context) -> Iterator[Self]:
        """Yield the transform with schedules that leave less and less work, planned from probes of a few blocks.

        Yield nothing for images without a fixed size, for short texts, and where the tokens cannot be merged.
        """
        if model.manifest.modality.size is None and not _takes_texts(model):
            return
        try:
            schedules = _plan(model, context)
        except InputError as error:
            journal.note(f"Skipping token merging: {error}")
            return
        for schedule in schedules:
            yield cls(kept_tokens=token_schedule.format_schedule(schedule))

    @property
    def title(self) -> str:
        """The merging in words, such as "tokens merged to 32% in blocks 4 to 9" or "8 tokens merged per block"."""
        if self.kept_tokens == NO_SCHEDULE:
            tokens = "1 token" if self.merged_tokens == 1 else f"{self.merged_tokens} tokens"
            return f"{tokens} merged per block"
        schedule = token_schedule.parse_schedule(self.kept_tokens)
        blocks = f"blocks {min(schedule)} to {max(schedule)}" if len(schedule) > 1 else f"block {min(schedule)}"
        return f"tokens merged to {min(schedule.values())}% in {blocks}"

    def rewrite(self, graph: ov.Model, model: Model, context: Context) -> ov.Model:
        """Return the graph with the nodes that merge tokens."""
        if self.kept_tokens == NO_SCHEDULE:
            return with_merged_tokens(graph, self.merged_tokens)
        if self.merged_tokens:
            raise InputError("merged-tokens and kept-tokens are two ways to merge tokens; give one of them")
        schedule = token_schedule.parse_schedule(self.kept_tokens)
        if max(schedule) > len(names := context.once(_source_blocks)):
            raise InputError(f"kept-tokens names block {max(schedule)}, and the model has {len(names)} with attention")
        return _merged(model, token_schedule.shares_after(schedule, _block_numbers(model, context)), context)


def _takes_texts(model: Model) -> bool:
    return isinstance(model.manifest.modality, Tokenizing)


def _merged(model: Model, shares: Sequence[float], context: Context) -> ov.Model:
    """Return a copy of the model's graph that has these shares of its tokens left after each block."""
    if not _takes_texts(model):
        return with_kept_tokens(model.graph, shares)
    if not context.once(_is_blind_to_order):
        raise InputError("its blocks depend on where each token lies, as with windows, or relative or rotary positions")
    return merged_text.with_kept_text_tokens(model.graph, shares)


def _is_blind_to_order(context: Context) -> bool:
    """Return whether the run's text model keeps its answer to its longest probe when its tokens are reordered."""
    source = context.source
    longest = [max(context.once(_probe_calls), key=lambda call: sum(array.size for array in call.values()))]
    graphs = source.graph, merged_text.with_reordered_tokens(source.graph)
    (before,), (after,) = (_outputs(graph, source, longest, context) for graph in graphs)
    return Parity.of([compare_outputs(before, after, "a sample", TOLERANCES["fp32"])]).passed


def _block_ends(model: Model) -> list[ov.Node]:
    """Return the node at which each block's attention is added to the tokens."""
    blocks = merged_text.text_blocks(model.graph) if _takes_texts(model) else mergeable(model.graph).blocks
    return [block.add for block in blocks]


def _source_blocks(context: Context) -> list[str]:
    """Return the name of each attention block of the float model that the run started from."""
    return [end.get_friendly_name() for end in _block_ends(context.source)]


def _block_numbers(model: Model, context: Context) -> list[int]:
    """Return the number from 1 that each block has in the run's float model, since pruning may have removed some."""
    source = context.once(_source_blocks)
    names = [end.get_friendly_name() for end in _block_ends(model)]
    # A model that was trained and exported again has all its blocks, perhaps under other names.
    return [source.index(name) + 1 for name in names] if set(names) <= set(source) else [*range(1, len(names) + 1)]


def _plan(model: Model, context: Context) -> list[token_schedule.Schedule]:
    """Probe the model's blocks, and return its schedules from mild to strong. Raise InputError if it cannot merge."""
    feed = context.session.feed
    ends = _block_ends(model)
    if _takes_texts(model):
        tokens = max(array.shape[-1] for array in feed.values())
        reads_all_tokens = False
        if tokens < 2 * merged_text.LEAST_TOKENS:
            return []
    else:
        transformer = mergeable(model.graph)
        tokens = transformer.count
        reads_all_tokens = not transformer.reads_only_special_tokens
    work = token_schedule.work_after_blocks(model.graph, ends, feed, reads_all_tokens=reads_all_tokens)
    if not work.any() or not may_try(TokenMerging.plural, context):
        return []
    with journal.progress("Finding the blocks that can spare tokens"):
        sensitivities = token_schedule.probe_sensitivities(work, _error_meter(model, context))
    width = least_shape(ends[0].output(0))[-1]
    numbers = _block_numbers(model, context)
    return [
        {numbers[block - 1]: percentage for block, percentage in schedule.items()}
        for schedule in token_schedule.plan_schedules(work, sensitivities, tokens, width)
    ]


def _error_meter(model: Model, context: Context) -> Callable[[list[float]], float]:
    """Return a function that measures the error in the outputs, given the share of tokens left after each block."""
    calls = context.once(_probe_calls)
    reference = _outputs(model.graph, model, calls, context)
    divergence = Divergence(context.session.evaluator.task, reference)

    def error_of(shares: list[float]) -> float:
        pairs = zip(reference, _outputs(_merged(model, shares, context), model, calls, context), strict=True)
        # The roots are averaged, since on so few samples one close call would decide a plain mean.
        return statistics.fmean(math.sqrt(abs(divergence.between([old], [new]))) for old, new in pairs) ** 2

    return error_of


def _probe_calls(context: Context) -> list[Tensors]:
    """Return the inputs of a few calls on the calibration samples."""
    samples = context.session.evaluator.calibration
    some = samples.subset(range(min(len(samples), _PROBE_SAMPLES)))
    return [call for sample in some for call in (sample.inputs, *sample.more)[:_PROBE_CALLS]]


def _outputs(graph: ov.Model, model: Model, calls: Sequence[Tensors], context: Context) -> list[Tensors]:
    """Return the outputs of `graph`, a form of the model's own, on each call."""
    return list(Engine(graph, model.manifest.signature, context.session.settings).map_samples(calls))
