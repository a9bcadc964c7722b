"""The transform that merges a vision transformer's tokens. `merged_graph.py` builds the graph that does so."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import openvino as ov

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.evaluation.scoring import outputs_in_order
from ovdeploy.graph.tokens import VisionTransformer, has_attention_blocks
from ovdeploy.runtime.engine import Engine
from ovdeploy.settings.fields import setting
from ovdeploy.signature import Tensors
from ovdeploy.tasks.divergence import Divergence
from ovdeploy.transforms import token_schedule
from ovdeploy.transforms.base import Context, Rewrite
from ovdeploy.transforms.merged_graph import MERGING, mergeable, with_kept_tokens, with_merged_tokens
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.token_schedule import NO_SCHEDULE

_PROBE_SAMPLES = 8


@dataclass(frozen=True)
class TokenMerging(Rewrite):
    """Averages tokens with others like them after a block's attention, so that later blocks have fewer to work on."""

    name = "token-merging"
    plural = "merged tokens"
    # Rounding would change which tokens are merged.
    float_patterns = (f"{MERGING}/*",)

    merged_tokens: int = setting(0, "The number of pairs of tokens to merge in every block.", searchable=True)
    kept_tokens: str = setting(
        NO_SCHEDULE,
        "The percentages of the patches that are left after some blocks, such as 70@4-50@7.",
        check=token_schedule.checked_schedule,
        searchable=True,
    )

    @classmethod
    def applies_to(cls, model: Model, context: Context) -> str | None:
        """Return None if the model is one graph with attention on an image, or else why tokens cannot be merged."""
        if len(model.graphs) > 1:
            return "it has several graphs"
        takes_images = [len(spec.shape) for spec in model.manifest.signature.inputs] == [4]
        return None if takes_images and has_attention_blocks(model.graph) else "it is not a vision transformer"

    @classmethod
    def levels(cls, model: Model, context: Context) -> Iterator[Self]:
        """Yield the transform with schedules that leave less and less work, planned from probes of a few blocks.

        Yield nothing unless the model is a vision transformer with a fixed image size and no per-token outputs.
        """
        if model.manifest.modality.size is None:
            return
        try:
            transformer = mergeable(model.graph)
        except InputError as error:
            journal.note(f"Skipping token merging: {error}")
            return
        work = token_schedule.work_after_blocks(transformer)
        if not work.any():
            return
        with journal.progress("Finding the blocks that can spare tokens"):
            sensitivities = token_schedule.probe_sensitivities(work, _error_meter(model, context))
        width = transformer.shape_of(transformer.entry)[-1]
        numbers = _block_numbers(transformer, context)
        for schedule in token_schedule.plan_schedules(work, sensitivities, transformer.count, width):
            steps = {numbers[block - 1]: percentage for block, percentage in schedule.items()}
            yield cls(kept_tokens=token_schedule.format_schedule(steps))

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
        numbers = _block_numbers(mergeable(graph), context)
        return with_kept_tokens(graph, token_schedule.shares_after(schedule, numbers))


def _source_blocks(context: Context) -> list[str]:
    """Return the name of each attention block of the float model that the run started from."""
    return [block.add.get_friendly_name() for block in VisionTransformer(context.source.graph).blocks]


def _block_numbers(transformer: VisionTransformer, context: Context) -> list[int]:
    """Return the number from 1 that each block has in the run's float model, since pruning may have removed some."""
    source = context.once(_source_blocks)
    names = [block.add.get_friendly_name() for block in transformer.blocks]
    # A model that was trained and exported again has all its blocks, perhaps under other names.
    return [source.index(name) + 1 for name in names] if set(names) <= set(source) else [*range(1, len(names) + 1)]


def _error_meter(model: Model, context: Context) -> Callable[[list[float]], float]:
    """Return a function that measures the error in the outputs, given the share of patches left after each block."""
    evaluator = context.session.evaluator
    samples = list(evaluator.calibration.subset(range(min(len(evaluator.calibration), _PROBE_SAMPLES))))

    def outputs_of(graph: ov.Model) -> list[Tensors]:
        return outputs_in_order(Engine(graph, model.manifest.signature, context.session.settings), samples)

    reference = outputs_of(model.graph)
    divergence = Divergence(evaluator.task, reference)

    def error_of(shares: list[float]) -> float:
        pairs = zip(reference, outputs_of(with_kept_tokens(model.graph, shares)), strict=True)
        # The roots are averaged, since on so few samples one close call would decide a plain mean.
        return statistics.fmean(math.sqrt(abs(divergence.between([old], [new]))) for old, new in pairs) ** 2

    return error_of
