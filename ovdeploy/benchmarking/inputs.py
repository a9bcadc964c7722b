"""What a model is timed on: synthetic inputs in a given shape, or real samples, which also give its accuracy."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.benchmarking.results import Accuracy
from ovdeploy.bundle.folder import Bundle
from ovdeploy.data.dataset import Indexed, shuffled, stack
from ovdeploy.errors import InputError
from ovdeploy.evaluation.metric_choice import SAMPLES_TO_SEE, accuracy_metric
from ovdeploy.evaluation.scoring import Scores, run_over
from ovdeploy.exporting.shapes import MAX_ELEMENTS, WantedShape, pair_with_inputs, parse_shapes
from ovdeploy.runtime.examples import example_inputs, sized
from ovdeploy.runtime.sequences import Runner
from ovdeploy.signature import Signature, Tensors, TensorSpec, format_shape
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.samples import Sample

_ELEMENTS_HELD, _SAMPLES_TIMED = 20_000_000, 16


@dataclass(frozen=True)
class Inputs:
    signature: Signature
    # One made-up example, or a few real samples.
    examples: list[Sample]
    default_batch: int
    labelled: tuple[Indexed, Metric] | None = None

    @classmethod
    def made_up(cls, signature: Signature, input_shape: Any) -> Inputs:
        wanted = pair_with_inputs(parse_shapes(input_shape), [spec.name for spec in signature.inputs])
        specs = tuple(_in_shape(spec, wanted[spec.name]) if spec.name in wanted else spec for spec in signature.inputs)
        given = [shape.shape[0] for shape in wanted.values() if shape.shape[0]] if signature.batched else []
        example = Sample(example_inputs(Signature(specs, signature.outputs)))
        return cls(signature, [example], given[0] if given else signature.fixed_batch or 1)

    @classmethod
    def real(cls, bundle: Bundle, samples: Indexed, metric: Any) -> Inputs:
        some = list(samples.subset(shuffled(len(samples))[:SAMPLES_TO_SEE]))
        if (chosen := accuracy_metric(metric, bundle.manifest, some)) is None:
            journal.note("The data has no labels, so it is used for timing only")
        return cls(
            bundle.signature,
            some[:_SAMPLES_TIMED],
            bundle.signature.fixed_batch or 1,
            (samples, chosen) if chosen else None,
        )

    def feeds(self, batch: int) -> list[Tensors]:
        """A batch for each example. Samples of different shapes cannot share one, so each is repeated."""
        if not self.signature.batched:
            if batch != 1:
                raise InputError(f"--batch is {batch}, but the model has no batch axis. Leave it out.")
            return [sample.inputs for sample in self.examples]
        elements = batch * max(sum(math.prod(a.shape[1:]) for a in sample.inputs.values()) for sample in self.examples)
        if elements > MAX_ELEMENTS:
            raise InputError(f"A batch of {batch} has more than {MAX_ELEMENTS:,} elements. Choose a smaller --batch.")
        some = self.examples[: max(_ELEMENTS_HELD // max(elements, 1), 1)]
        return [stack([Sample({name: rows[:1] for name, rows in one.inputs.items()})], batch) for one in some]

    def accuracy(self, runner: Runner, title: str) -> Accuracy | None:
        if self.labelled is None:
            return None
        samples, metric = self.labelled
        scored = journal.track(run_over(runner, samples), f"Scoring {title}", len(samples))
        scores = Scores(metric)
        for position, sample, outputs in scored:
            scores.add(position, outputs, sample)
        scores.warn_of_problems()
        return Accuracy(metric.name, scores.value, len(samples), metric.is_share, metric.higher_is_better)


def typical(feeds: list[Tensors]) -> Tensors:
    """The feed of middling size."""
    return sorted(feeds, key=lambda feed: sum(map(np.size, feed.values())))[len(feeds) // 2]


def _in_shape(spec: TensorSpec, wanted: WantedShape) -> TensorSpec:
    usual = spec.example_shape or sized(spec.shape)
    sizes = [size or own for size, own in zip(wanted.shape, usual, strict=False)]
    if spec.batch_axis == 0:
        # Any batch size can be run.
        sizes[0] = usual[0]
    if len(wanted.shape) != len(usual) or not spec.fits(sizes) or wanted.dtype not in (None, spec.dtype):
        given = f"{format_shape(wanted.shape)} {wanted.dtype or ''}".strip()
        raise InputError(
            f"The model takes {spec}, so --input-shape cannot be {given}. Export it again to change a fixed axis."
        )
    return dataclasses.replace(spec, example_shape=tuple(sizes))
