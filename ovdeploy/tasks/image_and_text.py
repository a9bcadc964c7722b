"""Image and text models, such as CLIP and SigLIP, whose two towers put images and texts in one space of vectors."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.signature import Array, Signature, Tensors, TensorSpec
from ovdeploy.tasks import ranking
from ovdeploy.tasks.abilities import (
    ChecksParts,
    ChoosesLabelFreeMetric,
    CountsConfusion,
    FeedsOwnMetrics,
    MatchesTexts,
    ReviewsLabels,
)
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes
from ovdeploy.tasks.classification import Classification
from ovdeploy.tasks.embedding import Embedding
from ovdeploy.tasks.judging import outputs_and_target
from ovdeploy.tasks.metrics import Check, Metric
from ovdeploy.tasks.model_facts import Matching
from ovdeploy.tasks.output_error import OutputError
from ovdeploy.tasks.outputs import softmax
from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.samples import Judgements, MatchingTexts, NamedClass, Sample

# The outputs of the two towers.
IMAGE_VECTOR = "image_embeds"
TEXT_VECTOR = "text_embeds"
_LOGITS = "logits"
_CLASS_METRICS = ("top1", "top5", "f1", "balanced-accuracy")


def _zero_shot(name: str) -> Callable[[ImageAndText], Metric]:
    return lambda task: task.zero_shot_metric(name)


class ImageAndText(
    Embedding, ReviewsLabels, MatchesTexts, ChecksParts, ChoosesLabelFreeMetric, FeedsOwnMetrics, CountsConfusion
):
    """Gives each image a vector, which is near the text tower's vectors of the texts that describe it.

    A labelled sample is an image, and its corpus holds the texts: a prompt for each class, or all the captions.
    """

    name = "image-and-text"
    needs = "an image tower and a text tower, as transformers' CLIP and SigLIP have"
    label_type = MatchingTexts  # type: ignore[assignment]
    confusion_unit = "samples"
    metrics: ClassVar = {
        **{name: _zero_shot(name) for name in _CLASS_METRICS},
        "recall1": lambda task: ranking.any_found(task.similarities, 1),
        "recall5": lambda task: ranking.any_found(task.similarities, 5),
        "recall": lambda task: ranking.any_found(task.similarities, 10),
        "ndcg": lambda task: ranking.ndcg(task.similarities),
        "mrr": lambda task: ranking.mrr(task.similarities),
    }

    @classmethod
    def recognises(cls, outputs: Sequence[TensorSpec]) -> bool:
        return False

    def for_labels(self, targets: Sequence[Any]) -> Task:
        if isinstance(targets[0], NamedClass):
            return type(self)(dataclasses.replace(self.manifest, labels=targets[0].names))
        return self

    def default_metric(self, targets: Sequence[Any]) -> str:
        return "recall5" if isinstance(targets[0], Judgements) else "top1"

    def match(self, outputs: Tensors, candidates: Sequence[str], vectors: Array, top_k: int) -> Prediction:
        logits = self._matching.logits(vectors @ self.compared_vector(outputs))
        # A model with a bias was trained on each pair by itself, and one without on all candidates against each other.
        scores = softmax(logits) if self._matching.bias is None else np.exp(-np.logaddexp(0, -logits))
        best = np.argsort(-logits, kind="stable")[:top_k].tolist()
        return Prediction(tuple(candidates[index] for index in best), tuple(scores[best].tolist()), tuple(best))

    def zero_shot_metric(self, name: str) -> Metric:
        """Return a classifier's metric, for the classifier that picks the class whose prompt is nearest the image."""
        metric = Classification.metrics[name](self._classifier)
        top_classes = metric.top_classes and self._on_classes(metric.top_classes)
        return dataclasses.replace(metric, record=self._on_classes(metric.record), top_classes=top_classes)

    def checks(self, metric: Metric, targets: Sequence[Any]) -> tuple[Check, ...]:
        if not isinstance(targets[0], NamedClass):
            return ()
        checks = self._classifier.checks(metric, [target.index for target in targets])
        return tuple(dataclasses.replace(check, record=self._on_classes(check.record)) for check in checks)

    def class_pairs(self, outputs: Tensors, sample: Sample) -> tuple[Array, Array, int] | None:
        pairs: tuple[Array, Array, int] | None = self._on_classes(self._classifier.class_pairs)(outputs, sample)
        return pairs

    def label_free_metric(self) -> Metric:
        # Vectors that all moved alike would keep their neighbours, and no longer fit the text tower's.
        return self.with_float_index(self.agreement_metric())

    def with_float_index(self, metric: Metric) -> Metric:
        return self.with_neighbours_in_float_index(metric)

    def for_own_metric(self, outputs: Tensors, sample: Sample) -> tuple[Any, Any]:
        """Return an image's logit for each text, and its class or a mask of its captions; or else its vector."""
        if sample.corpus is None:
            return outputs_and_target(self.outputs, outputs, sample)
        logits = self._matching.logits(self.similarities(outputs, sample))
        if isinstance(sample.target, NamedClass):
            return logits, sample.target.index
        return logits, np.isin(np.arange(len(logits)), sample.documents)

    def distance(self, reference: Sequence[Tensors], outputs: Sequence[Tensors]) -> float:
        """Return the error in the images' vectors, plus that in their captions' if both sides have those."""
        error = super().distance(reference, outputs)
        if all(TEXT_VECTOR in one for one in (*reference, *outputs)):
            spec = dataclasses.replace(self.embedding_output, name=TEXT_VECTOR)
            error += OutputError([spec], [TEXT_VECTOR]).between(reference, outputs)[TEXT_VECTOR]
        return error

    def answer(self, outputs: Tensors, sample: Sample, metric: Metric) -> Answer:
        if not isinstance(sample.target, NamedClass):
            return super().answer(outputs, sample, metric)
        answer: Answer = self._on_classes(self._classifier.answer)(outputs, sample, metric)
        return answer

    def changes(self, pairs: AnswerPairs) -> Changes:
        are_vectors = pairs[0][0].values.dtype.kind == "f"
        return super().changes(pairs) if are_vectors else self._classifier.changes(pairs)

    @property
    def _matching(self) -> Matching:
        if self.manifest.matching is None:
            raise InputError(f"The task '{self.name}' needs {self.needs}. For this model, use --task embedding.")
        return self.manifest.matching

    @functools.cached_property
    def _classifier(self) -> Classification:
        """The task of a classifier whose one output is an image's logit for each class's prompt."""
        logits = TensorSpec(_LOGITS, (None, None), "float32", 0)
        signature = Signature(self.manifest.signature.inputs, (logits,))
        return Classification(
            dataclasses.replace(self.manifest, signature=signature, task=Classification.name, task_known=True)
        )

    def _on_classes(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Adapt a function of a classifier's outputs and sample, so that it takes this model's in their place."""

        def adapted(outputs: Tensors, sample: Sample, *more: Any) -> Any:
            if not isinstance(sample.target, NamedClass):
                raise InputError(
                    "Zero-shot scores need images with classes, such as a folder for each class. For captions, use "
                    "--metric recall5."
                )
            logits = self._matching.logits(self.similarities(outputs, sample))
            return function({_LOGITS: logits[None]}, dataclasses.replace(sample, target=sample.target.index), *more)

        return adapted
