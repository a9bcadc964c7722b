"""Makes the inputs that a model is timed on: synthetic ones, or real samples, which also give its accuracy."""

from __future__ import annotations

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.benchmarking.results import Accuracy
from ovdeploy.bundle.folder import Bundle
from ovdeploy.data.dataset import Indexed, mixed_calls, shuffled, stack
from ovdeploy.errors import InputError
from ovdeploy.evaluation.metric_choice import SAMPLES_TO_SEE, accuracy_metric
from ovdeploy.evaluation.scoring import Scores, run_over
from ovdeploy.exporting.shapes import MAX_ELEMENTS, WantedShape, pair_with_inputs, parse_shapes
from ovdeploy.runtime.examples import example_inputs, sized
from ovdeploy.runtime.sequences import Runner, padded
from ovdeploy.signature import Signature, Tensors, TensorSpec, format_shape
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.samples import Sample

# The batches that are timed in turn hold at most so many values together, unless one alone has more.
_ELEMENTS_HELD = 20_000_000
# Where the time depends on the inputs' values, so many real samples take turns.
_MIXED_SAMPLES = 128


@dataclass(frozen=True)
class Inputs:
    """The inputs that one model is timed and scored on.

    Attributes:
        signature: The model's inputs and outputs.
        examples: One made-up example, or a few real samples.
        default_batch: The batch size where `--batch` gives none.
        labelled: All the samples and their metric, if the data has labels.
        is_mixed: Whether a batch holds different samples, as a cascade's must if its time is to be true.
    """

    signature: Signature
    examples: list[Sample]
    default_batch: int
    labelled: tuple[Indexed, Metric] | None = None
    is_mixed: bool = False

    @classmethod
    def made_up(cls, signature: Signature, input_shape: Any) -> Inputs:
        """Return one synthetic example, in the shape of `--input-shape` if that is given."""
        wanted = pair_with_inputs(parse_shapes(input_shape), [spec.name for spec in signature.inputs])
        specs = tuple(_in_shape(spec, wanted[spec.name]) if spec.name in wanted else spec for spec in signature.inputs)
        given = [shape.shape[0] for shape in wanted.values() if shape.shape[0]] if signature.batched else []
        example = Sample(example_inputs(Signature(specs, signature.outputs)))
        return cls(signature, [example], given[0] if given else signature.fixed_batch or 1)

    @classmethod
    def real(cls, bundle: Bundle, samples: Indexed, metric: Any, *, is_mixed: bool = False) -> Inputs:
        """Return `Inputs` that time the model on a few `samples`, and score it on all of them if they have labels."""
        in_any_order = samples.subset(shuffled(len(samples)))
        some = list(in_any_order.subset(range(min(SAMPLES_TO_SEE, len(samples)))))
        chosen = accuracy_metric(metric, bundle.manifest, some)
        if chosen is None:
            journal.note("The data has no labels, so it is used for timing only")
        return cls(
            signature=bundle.signature,
            examples=list(mixed_calls(in_any_order, _MIXED_SAMPLES)) if is_mixed else some,
            default_batch=bundle.signature.fixed_batch or 1,
            labelled=(samples, chosen) if chosen else None,
            is_mixed=is_mixed,
        )

    def feeds(self, batch: int) -> list[Tensors]:
        """Return the input tensors to time: for each example, a batch of `batch` copies of it.

        Examples are mixed only where that matters, since their shapes may differ. Raise InputError if the model cannot
        take such a batch.
        """
        if not self.signature.batched:
            if batch != 1:
                raise InputError(f"--batch is {batch}, but the model has no batch axis. Leave it out.")
            return [sample.inputs for sample in self.examples]
        elements = batch * max(sum(math.prod(a.shape[1:]) for a in sample.inputs.values()) for sample in self.examples)
        if elements > MAX_ELEMENTS:
            raise InputError(f"A batch of {batch} has more than {MAX_ELEMENTS:,} elements. Choose a smaller --batch.")
        most = max(_ELEMENTS_HELD // max(elements, 1), 1)
        if self.is_mixed and batch > 1:
            return self._mixed(batch)[:most]
        some = self.examples[:most]
        return [stack([Sample({name: rows[:1] for name, rows in one.inputs.items()})], batch) for one in some]

    def _mixed(self, batch: int) -> list[Tensors]:
        """Return batches of different examples of similar size, as `predict_many` would make them."""
        calls = sorted((one.inputs for one in self.examples), key=lambda call: [a.shape for a in call.values()])
        # Without padding, only examples of one shape can share a batch.
        alike = itertools.groupby(calls, lambda call: self.signature.padding or [a.shape for a in call.values()])
        feeds = []
        for _, group in alike:
            own = list(group)
            for start in range(0, len(own), batch):
                rows = itertools.islice(itertools.cycle(own[start : start + batch]), batch)
                feeds.append(padded(list(rows), self.signature))
        return [feeds[index] for index in shuffled(len(feeds))]

    def accuracy(self, runner: Runner, title: str) -> Accuracy | None:
        """Score a loaded model on all the labelled samples. Return None if there are none."""
        if self.labelled is None:
            return None
        samples, metric = self.labelled
        scored = journal.track(run_over(runner, samples), f"Scoring {title}", len(samples))
        scores = Scores(metric)
        for position, sample, outputs in scored:
            scores.add(position, outputs, sample)
        scores.warn_of_problems()
        return Accuracy(
            metric=metric.name,
            value=scores.value,
            samples=len(samples),
            is_share=metric.is_share,
            higher_is_better=metric.higher_is_better,
        )


def typical(feeds: list[Tensors]) -> Tensors:
    """Return the one of these sets of input tensors whose total number of elements is the median."""
    return sorted(feeds, key=lambda feed: sum(map(np.size, feed.values())))[len(feeds) // 2]


def _in_shape(spec: TensorSpec, wanted: WantedShape) -> TensorSpec:
    """Return an input's spec with the example shape that the user asked for, or raise InputError if it does not fit."""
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
