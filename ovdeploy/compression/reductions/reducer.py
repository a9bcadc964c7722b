"""Applies reductions to a session's model, and measures what each would save and cost."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.bundle.publishing import save_ir, write_manifest_like
from ovdeploy.compression.reductions import resizing
from ovdeploy.compression.reductions.residuals import with_gates, without_blocks
from ovdeploy.compression.reductions.samples import resampled
from ovdeploy.compression.reductions.token_merging import mergeable, with_merged_tokens
from ovdeploy.compression.session import CompressionSession
from ovdeploy.data.dataset import Indexed, stack, unstack
from ovdeploy.errors import InputError
from ovdeploy.evaluation.scoring import outputs_in_order
from ovdeploy.graph.multiply_adds import multiply_adds_by_node
from ovdeploy.graph.names import node_names, renumber_new_nodes
from ovdeploy.graph.residuals import find_residuals
from ovdeploy.graph.tokens import has_attention_blocks
from ovdeploy.runtime.engine import Engine
from ovdeploy.signature import Signature, Tensors

# Distances need far fewer samples than a metric does. Every block is tried, so each gets fewer still.
_SAMPLES, _SAMPLES_FOR_BLOCKS = 24, 6
# Shares of the patches that all the blocks together merge.
_MERGED_SHARES = (0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1.0, 1.25)


@dataclass(frozen=True)
class Reduction:
    """Its fields are search parameters, and 0 leaves the model as it is."""

    # The shorter side.
    input_size: int = 0
    # In each block.
    merged_tokens: int = 0
    dropped_blocks: int = 0

    @classmethod
    def of(cls, parameters: Mapping[str, Any]) -> Reduction:
        return cls(**{name: int(parameters.get(name, 0)) for name in REDUCTIONS})

    @property
    def parameters(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if value}

    @property
    def titles(self) -> list[str]:
        words = {
            "input_size": f"{self.input_size}-pixel input",
            "merged_tokens": f"{self.merged_tokens} token{'s' * (self.merged_tokens > 1)} merged per block",
            "dropped_blocks": f"{self.dropped_blocks} block{'s' * (self.dropped_blocks > 1)} dropped",
        }
        return [words[name] for name in self.parameters]

    def __bool__(self) -> bool:
        return bool(self.parameters)


REDUCTIONS = tuple(Reduction.__dataclass_fields__)


@dataclass(frozen=True)
class Level:
    """One value of one reduction, on the float model with no other."""

    value: int
    # The share of the multiply-adds that is left.
    work: float
    distance: float


class Reducer:
    def __init__(self, session: CompressionSession) -> None:
        self._session, self._manifest = session, session.source.manifest

    def reduced(self, bundle: Bundle, reduction: Reduction) -> Bundle:
        """`bundle` is the session's model, or that model after training."""
        if not reduction:
            return bundle
        whole = bundle.read_model()
        given_names = node_names(whole)
        graph, manifest = self._rewritten(whole, reduction)
        renumber_new_nodes(graph, given_names)
        return self._saved(graph, manifest, like=bundle)

    def work(self, reduction: Reduction) -> float:
        """The share of the float model's multiply-adds that is left."""
        return self._share(*self._rewritten(self._model, reduction)) if reduction else 1.0

    def size_of(self, reduction: Reduction) -> resizing.Size:
        return resizing.size_for(reduction.input_size, self._model, self._manifest)

    def sizes(self) -> Iterator[Level]:
        """Yield the smaller sizes that the model takes, largest first."""
        try:
            sides = resizing.smaller_sides(self._model, self._manifest)
            self._require_one_of(sides)
        except InputError as error:
            journal.warn(f"--allow-resize does nothing for this model: {error}.")
            return
        for reduction in (Reduction(input_size=side) for side in sides):
            try:
                self._rewritten(self._model, reduction)
            except InputError as error:
                journal.note(f"Skipping {reduction.titles[0]}: {error}")
                continue
            yield self._level(reduction)

    def _require_one_of(self, sides: list[int]) -> None:
        """A feature pyramid takes only the multiples of its largest stride."""
        for side in sides:
            try:
                self._rewritten(self._model, Reduction(input_size=side))
                return
            except InputError:
                if side == sides[-1]:
                    raise

    def token_counts(self) -> Iterator[Level]:
        if not has_attention_blocks(self._model) or self._manifest.modality.size is None:
            return
        try:
            transformer = mergeable(self._model)
        except InputError as error:
            journal.note(f"Skipping token merging: {error}")
            return
        even = (transformer.count - transformer.special) / len(transformer.blocks)
        for count in sorted({max(round(even * share), 1) for share in _MERGED_SHARES}):
            yield self._level(Reduction(merged_tokens=count))

    def block_counts(self) -> Iterator[Level]:
        for count in range(1, len(self._block_order) // 2 + 1):
            yield self._level(Reduction(dropped_blocks=count))

    def _rewritten(self, graph: ov.Model, reduction: Reduction) -> tuple[ov.Model, Manifest]:
        manifest = self._manifest
        if reduction.dropped_blocks:
            if reduction.dropped_blocks > len(self._block_order):
                raise InputError(f"it has only {len(self._block_order)} residual block(s) that can be dropped")
            graph = without_blocks(graph, self._block_order[: reduction.dropped_blocks])
        if reduction.input_size:
            size = self.size_of(reduction)
            graph = resizing.resized_graph(graph, manifest, size)
            manifest = resizing.resized_manifest(manifest, size, graph)
        return with_merged_tokens(graph, reduction.merged_tokens) if reduction.merged_tokens else graph, manifest

    def _saved(self, graph: ov.Model, manifest: Manifest, like: Bundle) -> Bundle:
        folder = self._session.stage.new_folder()
        save_ir(graph, folder)
        return write_manifest_like(
            folder,
            like,
            signature=manifest.signature,
            preprocessing=manifest.preprocessing,
            full_range_weights=like.manifest.full_range_weights,
        )

    def _level(self, reduction: Reduction) -> Level:
        graph, manifest = self._rewritten(self._model, reduction)
        (value,), work = reduction.parameters.values(), self._share(graph, manifest)
        if manifest.signature.outputs != self._manifest.signature.outputs or (
            reduction.input_size and self._session.evaluator.task.lists_objects
        ):
            # Its outputs cannot be compared across sizes, so those are ranked by the work that they save.
            return Level(value, work, 1 - work)
        samples = resampled(self._samples, manifest) if reduction.input_size else self._samples
        with journal.progress(f"Measuring {reduction.titles[0]}"):
            outputs = outputs_in_order(Engine(graph, manifest.signature, self._session.settings), samples)
        return Level(value, work, self._distance(outputs))

    def _distance(self, outputs: list[Tensors]) -> float:
        distance = self._session.evaluator.task.disagreement(self._float_outputs[: len(outputs)], outputs)
        return distance if math.isfinite(distance) else math.inf

    def _share(self, graph: ov.Model, manifest: Manifest) -> float:
        return sum(self._counts(graph, manifest).values()) / (sum(self._float_counts.values()) or 1) or 1.0

    def _counts(self, graph: ov.Model, manifest: Manifest) -> dict[str, int]:
        feed = self._session.feed
        if manifest.preprocessing != self._manifest.preprocessing:
            feed = resizing.resampled_inputs(feed, manifest)
        return multiply_adds_by_node(graph, [array.shape for array in feed.values()])

    @functools.cached_property
    def _model(self) -> ov.Model:
        return self._session.source.read_model()

    @functools.cached_property
    def _float_counts(self) -> dict[str, int]:
        return self._counts(self._model, self._manifest)

    @functools.cached_property
    def _samples(self) -> Indexed:
        samples = self._session.evaluator.search_samples
        return samples.subset(range(min(len(samples), _SAMPLES)))

    @functools.cached_property
    def _float_outputs(self) -> list[Tensors]:
        return outputs_in_order(self._session.evaluator.reference, self._samples)

    @functools.cached_property
    def _block_order(self) -> list[int]:
        """By the distance that dropping each one causes, for the work that it saves. Ignored layers stay."""
        session, signature = self._session, self._manifest.signature
        ignored = session.request.scope.float_nodes(self._model, self._manifest, calibrates=False)
        branches = [[node.get_friendly_name() for node in block.branch] for block in find_residuals(self._model)]
        saved = {
            number: work
            for number, names in enumerate(branches)
            if ignored.isdisjoint(names) and (work := sum(self._float_counts.get(name, 0) for name in names))
        }
        if not saved:
            return []
        gated = with_gates(self._model)
        gates = Signature.of(gated).inputs[-1]
        engine = Engine(gated, Signature((*signature.inputs, gates), signature.outputs), session.settings)
        feeds = [stack([one], signature.fixed_batch) for one in itertools.islice(self._samples, _SAMPLES_FOR_BLOCKS)]

        def cost(number: int) -> float:
            factors = (np.arange(len(branches)) != number).astype(np.float32)
            batches = engine.map(feed | {gates.name: factors} for feed in feeds)
            return self._distance([unstack(one, signature, signature.fixed_batch or 1)[0] for one in batches])

        costs = {number: cost(number) / saved[number] for number in journal.track(saved, "Ranking the blocks")}
        return sorted(costs, key=costs.__getitem__)
