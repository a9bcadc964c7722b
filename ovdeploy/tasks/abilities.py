"""What only some tasks can do. A task inherits the protocols that it has, and other code asks with `isinstance`.

Where the other tasks have a default, a function applies it: see `choosing`, `label_reading`, `answers`, `judging` and
`reporting`. `isinstance` on a protocol takes microseconds, so code that runs for every call asks once, beforehand.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Protocol, runtime_checkable

from ovdeploy.modalities.image import Geometry
from ovdeploy.modalities.image_graph import Axes
from ovdeploy.signature import Array, Tensors, TensorSpec
from ovdeploy.symbolic import Symbols
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.boxes import Detections
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes
from ovdeploy.tasks.decisions import Decisions
from ovdeploy.tasks.graph_decoding import Decoded
from ovdeploy.tasks.metrics import Check, Metric
from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.samples import Sample

# Being chosen


@runtime_checkable
class RecognisesOutputs(Protocol):
    """A task that can be guessed from a model's outputs alone."""

    @classmethod
    def recognises(cls, outputs: Sequence[TensorSpec]) -> bool:
        """Return whether these outputs are reason enough to guess this task."""


@runtime_checkable
class InferredFromLabels(Protocol):
    """A task that the data's labels can select, in place of one that was only guessed."""

    def fits(self, targets: Sequence[Any]) -> bool:
        """Return whether labels like these are this task's."""


@runtime_checkable
class ReviewsLabels(Protocol):
    """A task that decides by itself whether the labels confirm it or show another task."""

    def for_labels(self, targets: Sequence[Any]) -> Task:
        """Return the task to use for data with these labels: this one if they confirm it, or another that fits them.

        `targets` holds at least one label.
        """


# Reading labels


@runtime_checkable
class PreparesTargets(Protocol):
    """A task whose labels need work before they can be scored, such as the crop that their image had."""

    def target_from(self, label: Any, context: Any) -> Any:
        """Return one sample's label as the metrics take it. `context` says what the modality did to its input."""


@runtime_checkable
class ConvertsLabels(Protocol):
    """A task whose labels come in several forms, which only a look at many of them tells apart."""

    def label_reader(self, targets: Iterable[Any]) -> Callable[[Any], Any] | None:
        """Look at the data's labels, and return a function that converts one of them to the form that this task scores.

        For example, it may turn a list of tag names into zeros and ones. Return None if no conversion is needed.
        """


@runtime_checkable
class MayTakeMasks(Protocol):
    """A task whose data may hold a mask for each image."""

    def for_masks(self) -> Task | None:
        """Return the segmentation task to use if the labels are masks, or None if masks cannot score this model."""


# Giving answers


@runtime_checkable
class Embeds(Protocol):
    """A task that gives a vector for each item."""

    @property
    def embedding_output(self) -> TensorSpec:
        """The output that holds each item's vector."""

    @property
    def compares_by_cosine(self) -> bool:
        """Whether only a vector's direction counts, and not its length."""

    def embedding(self, outputs: Tensors) -> Array:
        """Return one sample's vector, in float32."""

    def with_float_index(self, metric: Metric) -> Metric:
        """Return `metric` with a second one that the budget holds for: new vectors as queries of the float model's."""

    def embedding_size(self) -> int | None:
        """Return the length of the vectors, where the outputs' shapes show it."""


@runtime_checkable
class MatchesTexts(Protocol):
    """A task that scores an item against any texts, by the vectors that its text tower gives them."""

    def match(self, outputs: Tensors, candidates: Sequence[str], vectors: Array, top_k: int) -> Prediction:
        """Return the `top_k` candidates that fit one sample best. `vectors` has a row for each candidate."""


@runtime_checkable
class Ranks(Protocol):
    """A task that scores how relevant a passage is to a query."""

    def relevance(self, outputs: Tensors) -> Array:
        """Return a score for each row of the outputs. A higher one is more relevant."""


@runtime_checkable
class ListsObjects(Protocol):
    """A task whose outputs together are one list of objects.

    Every output is then judged, the list's order means nothing, and the arithmetic that makes it stays in float.
    """

    def detections(self, outputs: Tensors, geometry: Geometry | None, threshold: float) -> Detections:
        """Return the objects that reach the threshold, best first, in the original image's pixels if known."""

    def object_distance(
        self, reference: Sequence[tuple[Tensors, Geometry | None]], outputs: Sequence[tuple[Tensors, Geometry | None]]
    ) -> float | None:
        """Return how far the objects in `outputs` are from the float model's, or None if that cannot be told.

        Each sample's outputs come with its geometry, so that models of different input sizes can be compared.
        """

    def has_instance_masks(self) -> bool:
        """Return whether the model gives a mask with each object."""


@runtime_checkable
class MakesMasks(Protocol):
    """A task whose answer is a class for each pixel."""

    def class_map(self, outputs: Tensors) -> Array:
        """Return one sample's class at each pixel."""


@runtime_checkable
class MakesImages(Protocol):
    """A task whose answer is an image."""

    def image(self, outputs: Tensors) -> Array:
        """Return one sample's image as [channels, height, width]."""


@runtime_checkable
class HasExits(Protocol):
    """A task in which several outputs could each be the answer, as in an early-exit network."""

    def exit_outputs(self) -> list[str]:
        """Return the names of the outputs that could each be the answer, the earliest first."""


@runtime_checkable
class Decides(Protocol):
    """A task whose answers are decisions among a few scores, so that a cascade can tell when it is sure of them."""

    def decisions(self) -> Decisions | None:
        """Return how the first output's scores decide the answers, or None if they are not known to be such scores."""


# Being judged


@runtime_checkable
class ChecksParts(Protocol):
    """A task that scores each class or column by itself, beside the metric."""

    def checks(self, metric: Metric, targets: Sequence[Any]) -> tuple[Check, ...]:
        """Return the checks to run beside `metric`, such as each class's F1. `targets` are some of the labels."""


@runtime_checkable
class FindsItsOutputs(Protocol):
    """A task that knows which outputs its metrics read. Other tasks are scored on the first output."""

    def unscored_metric(self, metric: Metric) -> Metric | None:
        """Return a label-free metric of the outputs that `metric` does not read, if there are any."""


@runtime_checkable
class ChoosesLabelFreeMetric(Protocol):
    """A task that has a better metric than plain agreement for data without labels."""

    def label_free_metric(self) -> Metric:
        """Return the metric that a budget is on where the data has no labels."""


@runtime_checkable
class ScoresAgainstFloat(Protocol):
    """A task whose own metrics can take the float model's answers as their labels."""

    def without_labels(self, metric: Metric) -> Metric | None:
        """Return the same measure with the float model's answers as the labels, if it has such a form."""


@runtime_checkable
class MeasuresDisagreement(Protocol):
    """A task that compares two models by their answers, such as class probabilities, and not by their raw outputs.

    After training or with a smaller input, raw outputs can move far while the answers stay the same.
    """

    def disagreement(self, reference: Sequence[Tensors], outputs: Sequence[Tensors]) -> float:
        """Return how far the answers are from the float model's on the same samples; 0 is equal."""


@runtime_checkable
class ChoosesAmongScores(Protocol):
    """A task whose answer is the highest of several scores, such as those of classes or of a text's positions."""

    def competing_outputs(self) -> list[str]:
        """Return the names of the outputs whose last axis holds such scores."""


@runtime_checkable
class FeedsOwnMetrics(Protocol):
    """A task that may give a user's own metric something other than the raw outputs and labels."""

    def for_own_metric(self, outputs: Tensors, sample: Sample) -> tuple[Any, Any]:
        """Return one sample's prediction and target, as a user's own metric gets them."""


@runtime_checkable
class CountsConfusion(Protocol):
    """A task that has a confusion matrix. `confusion_unit` is what the matrix counts, such as "pixels"."""

    confusion_unit: ClassVar[str]

    def class_pairs(self, outputs: Tensors, sample: Sample) -> tuple[Array, Array, int] | None:
        """Return one sample's true classes, its predicted ones and the number of classes; None for NaN scores."""


# Training, reports and packages


@runtime_checkable
class ChoosesLoss(Protocol):
    """A task that has a training loss of its own."""

    def loss(self, metric: Metric, targets: Sequence[Array]) -> str:
        """Return the loss for labels like these: a built-in one's name, or module:function as `--loss` takes it."""


@runtime_checkable
class ReportsChanges(Protocol):
    """A task that can describe, for a report, which answers differ between two models."""

    def answer(self, outputs: Tensors, sample: Sample, metric: Metric) -> Answer:
        """Return a small summary of one sample's outputs, which is kept for `changes`."""

    def changes(self, pairs: AnswerPairs) -> Changes:
        """Return the classes and the samples whose answers changed most."""


@runtime_checkable
class SeesHiddenChanges(Protocol):
    """A task whose answers can change harmfully in a way that its metrics hardly show."""

    def hidden_change(self, pairs: AnswerPairs) -> str | None:
        """Describe a harmful change between two models' answers that the metrics hardly show, if there is one."""


@runtime_checkable
class DecodesInGraph(Protocol):
    """A task whose decoding can go into a package's graph."""

    def decode_in_graph(self, outputs: Symbols, axes: Axes | None) -> Decoded | None:
        """Build the nodes that do what `decode` does, or return None if that cannot be done for this model.

        `axes` say where the model's input lies in the original image, if the graph takes whole images.
        """


@runtime_checkable
class ExplainsOutputs(Protocol):
    """A task that leaves decoding to a package's caller. `output_meaning` tells that caller how to do it."""

    output_meaning: ClassVar[str]
