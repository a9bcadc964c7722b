"""Populations of samples with a float model's outputs, a candidate's, and a known drop, for false_verdicts.py."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import ovdeploy
from cases import ROOT, resnet20_weights, unpacked
from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.evaluation.metric_choice import resolve_metric
from ovdeploy.evaluation.paired_scores import PairedScores
from ovdeploy.signature import Signature, TensorSpec
from ovdeploy.tasks.decoders import Decoder
from ovdeploy.tasks.outputs import softmax
from ovdeploy.tasks.samples import Judgements, Objects, Sample, Similarity, Transcript

POPULATION = 30000
Case = Callable[[], tuple[PairedScores, float]]


def scored(task: str, before: Any, after: Any, targets: Any, metric: str | None = None, **more: Any) -> PairedScores:
    """Score both models' outputs as the evaluator does. Without targets, the metric is the label-free one."""
    output = TensorSpec("out", (None, *before[0].shape[1:]), "float32", 0)
    signature = Signature((TensorSpec("in", (None, 1), "float32", 0),), (output,))
    samples = [Sample({}, None if targets is None else targets[row]) for row in range(len(before))]
    with journal.muted():
        chosen = resolve_metric(metric, Manifest(signature, task, task_known=True, **more), samples[:64])
    if chosen.imitate:
        samples = [Sample({}, chosen.imitate({"out": own}, one)) for own, one in zip(before, samples, strict=True)]

    def each(function: Callable[..., Any], outputs: Any) -> list[Any]:
        return [function({"out": own}, sample) for own, sample in zip(outputs, samples, strict=True)]

    tops = []
    if chosen.top_classes:
        tops = list(zip(each(chosen.top_classes, before), each(chosen.top_classes, after), strict=True))
    return PairedScores(chosen, each(chosen.record, before), each(chosen.record, after), top_classes=tops)


def with_drop(scores: PairedScores) -> tuple[PairedScores, float]:
    return scores, scores.drop


def classified(before: np.ndarray, after: np.ndarray, labels: np.ndarray, *, has_labels: bool = True) -> Any:
    """The true drop is that of top-1, also where the verdict sees no labels."""
    drop = np.mean(before.argmax(1) == labels) - np.mean(after.argmax(1) == labels)
    return scored("classification", before[:, None], after[:, None], labels if has_labels else None), float(drop)


def classifier(
    noise: float,
    *,
    classes: int = 10,
    separation: float = 3.0,
    scale: float = 1.0,
    labels: str = "drawn",
    wrecked: float = 0.0,
    bias: float = 0.0,
    has_labels: bool = True,
) -> tuple[PairedScores, float]:
    """Simulate a calibrated classifier, with its logits times `scale`, and a candidate with noise in them."""
    random = np.random.default_rng(0)
    truth = random.integers(classes, size=POPULATION)
    if labels == "skewed":
        truth[random.random(POPULATION) < 0.9] = 0
    logits = separation * (random.normal(size=(POPULATION, classes)) + separation * np.eye(classes)[truth])
    if labels in ("own", "own with mistakes"):
        truth = logits.argmax(1)
    if labels == "own with mistakes":
        truth = np.where(random.random(POPULATION) < 0.1, random.integers(classes, size=POPULATION), truth)
    if labels == "mixed":
        is_clear_cut = random.random(POPULATION) < 0.6
        drawn = (softmax(logits / 4).cumsum(1) < random.random((POPULATION, 1))).sum(1).clip(max=classes - 1)
        truth = np.where(is_clear_cut, logits.argmax(1), drawn)
    changed = logits + noise * random.normal(size=logits.shape)
    changed[:, 0] -= bias
    is_wrecked = random.random(POPULATION) < wrecked
    changed[is_wrecked] = np.roll(changed[is_wrecked], 1, 1)
    return classified(scale * logits, scale * changed, truth, has_labels=has_labels)


def regressor(*, clipped: bool, has_labels: bool = True, is_skewed: bool = False) -> tuple[PairedScores, float]:
    """Simulate even noise in the outputs, or a range that clips a long tail of them."""
    random = np.random.default_rng(0)
    values = random.standard_t(6, size=(POPULATION, 1, 1))
    if is_skewed:
        values = 1.15 * random.lognormal(0, 0.5, size=values.shape)
    targets = values[:, 0] + 0.3 * random.normal(size=(POPULATION, 1))
    changed = values.clip(-3.5, 3.5) if clipped else values + 0.16 * random.normal(size=values.shape)
    return with_drop(scored("regression", values, changed, targets if has_labels else None))


def tagger_of_labels() -> tuple[PairedScores, float]:
    random = np.random.default_rng(0)
    truth = (random.random((POPULATION, 5)) < [0.4, 0.3, 0.2, 0.1, 0.05]).astype(np.float32)
    logits = (3 * (random.normal(size=truth.shape) + 3 * (truth - 0.5)))[:, None]
    return with_drop(scored("multi-label", logits, logits + 0.9 * random.normal(size=logits.shape), truth))


def segmenter() -> tuple[PairedScores, float]:
    """Simulate noise that is far stronger in a few images."""
    random = np.random.default_rng(0)
    masks = random.integers(3, size=(8000, 6, 6))
    logits = (random.normal(size=(8000, 3, 6, 6)) + 3 * np.moveaxis(np.eye(3)[masks], -1, 1))[:, None]
    strength = np.where(random.random((8000, 1, 1, 1, 1)) < 0.02, 3, 0.1)
    return with_drop(scored("segmentation", logits, logits + strength * random.normal(size=logits.shape), masks))


def detector() -> tuple[PairedScores, float]:
    random = np.random.default_rng(0)
    corners = random.uniform(0, 300, (6000, 3, 2))
    boxes = np.concatenate([corners, corners + random.uniform(40, 120, corners.shape)], 2)
    classes = random.integers(3, size=(6000, 3))
    found = boxes + random.normal(0, 3, boxes.shape)
    ends = np.stack([random.uniform(0.3, 1, classes.shape), classes], 2)
    before, after = (
        np.concatenate([own, ends], 2)[:, None] for own in (found, found + random.normal(0, 1, boxes.shape))
    )
    targets = [Objects(*pair) for pair in zip(boxes, classes, strict=True)]
    return with_drop(scored("detection", before, after, targets, decoder=Decoder("end-to-end")))


def reranker() -> tuple[PairedScores, float]:
    random = np.random.default_rng(0)
    scores = (random.normal(size=(POPULATION, 12)) + 2.5 * np.eye(12)[0])[..., None]
    changed = scores + 0.35 * random.normal(size=scores.shape)
    return with_drop(scored("reranking", scores, changed, [Judgements({0: 1})] * POPULATION))


def embedder() -> tuple[PairedScores, float]:
    random = np.random.default_rng(0)
    likeness = random.random((POPULATION, 1))
    first = random.normal(size=(POPULATION, 32))
    pairs = np.stack([first, likeness * first + (1 - likeness) * random.normal(size=first.shape)], 1)
    changed = pairs + 0.25 * random.normal(size=pairs.shape)
    return with_drop(scored("embedding", pairs, changed, [Similarity(float(score)) for score in likeness[:, 0]]))


def recogniser() -> tuple[PairedScores, float]:
    random = np.random.default_rng(0)
    words = random.integers(2, 6, size=(8000, 6))
    frames = np.stack([words, np.ones_like(words)], 2).reshape(8000, -1)
    logits = (random.normal(size=(*frames.shape, 6)) + 4 * np.eye(6)[frames])[:, None]
    texts = [Transcript(" ".join("??abcd"[letter] for letter in row)) for row in words]
    changed = logits + 0.3 * random.normal(size=logits.shape)
    return with_drop(scored("speech", logits, changed, texts, labels=("<pad>", "|", *"abcd")))


def simulated_cases() -> dict[str, Case]:
    case = functools.partial
    return {
        "top-1, calibrated": case(classifier, 1.0),
        "top-1, overconfident": case(classifier, 1.0, scale=4),
        "top-1, underconfident": case(classifier, 1.0, scale=0.2),
        "top-1, two classes": case(classifier, 0.8, classes=2, separation=2),
        "top-1, 100 classes": case(classifier, 0.75, classes=100),
        "top-1, labels are the float model's own": case(classifier, 0.2, labels="own"),
        "top-1, the same with a tenth of them random": case(classifier, 0.2, labels="own with mistakes"),
        "top-1, clear and unclear samples mixed": case(classifier, 0.3, labels="mixed"),
        "top-1, one sample in 70 wrecked": case(classifier, 0.05, wrecked=1 / 70),
        "top-1, biased against the commonest class": case(classifier, 0.1, labels="skewed", bias=0.35),
        "top-1, the same with two classes": case(classifier, 0.1, labels="skewed", bias=0.2, classes=2, separation=2),
        "no labels, calibrated": case(classifier, 1.0, has_labels=False),
        "no labels, overconfident": case(classifier, 1.0, scale=4, has_labels=False),
        "no labels, underconfident": case(classifier, 1.0, scale=0.2, has_labels=False),
        "no labels, underconfident, 98% right": case(classifier, 1.9, separation=3.9, scale=0.2, has_labels=False),
        "R², noise": case(regressor, clipped=False),
        "R², clipped tails": case(regressor, clipped=True),
        "R², a clipped log-normal tail": case(regressor, clipped=True, is_skewed=True),
        "regression without labels, clipped tails": case(regressor, clipped=True, has_labels=False),
        "multi-label F1": tagger_of_labels,
        "mIoU": segmenter,
        "mAP": detector,
        "nDCG": reranker,
        "Spearman": embedder,
        "WER": recogniser,
    }


def outputs_of(model: Any, images: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return a bundle's logits for a folder of classes, and the labels."""
    predictor, folders = ovdeploy.Predictor(model), sorted(path for path in images.iterdir() if path.is_dir())
    files = [(file, label) for label, folder in enumerate(folders) for file in sorted(folder.iterdir())]
    logits = [next(iter(predictor.run(predictor.encode(file)).values()))[0].copy() for file, _ in files]
    return np.array(logits), np.array([label for _, label in files])


def resnet20_outputs(data: Path, change: Callable[[Any], Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return ResNet-20's logits on CIFAR-10, with `change` applied to each convolution's weights."""
    import torch

    weights = {name: change(own) if own.ndim == 4 else own for name, own in resnet20_weights(data).items()}
    with tempfile.TemporaryDirectory() as folder:
        torch.save(weights, checkpoint := Path(folder, "model.pth"))
        bundle = ovdeploy.export(
            checkpoint,
            arch=f"{ROOT / 'samples' / 'resnet20.py'}:resnet20",
            input_shape="1,3,32,32",
            mean=(0.485, 0.456, 0.406),
            std=(0.229, 0.224, 0.225),
            output=Path(folder, "model.ov"),
        )
        return outputs_of(bundle, unpacked(data, "cifar10-test") / "cifar10" / "test")


def real_cases(folder: str) -> dict[str, Case]:
    data = Path(folder)

    def rounded(weights: Any) -> Any:
        step = weights.abs().amax((1, 2, 3), keepdim=True) / 7
        return (weights / step).round() * step

    def pruned(weights: Any) -> Any:
        return weights * (weights.abs() > weights.abs().quantile(0.4))

    @functools.cache
    def resnet20(change: Callable[[Any], Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        (before, labels), (after, _) = resnet20_outputs(data, lambda same: same), resnet20_outputs(data, change)
        return before, after, labels

    @functools.cache
    def mobilenet() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        images = unpacked(data, "imagenet-1000") / "imagenet-1000"
        with tempfile.TemporaryDirectory() as work:
            source = ovdeploy.export("timm:mobilenetv3_small_100", output=Path(work, "model.ov"))
            result = ovdeploy.quantize(source, images, drop=0.2)
            (before, labels), (after, _) = outputs_of(source, images), outputs_of(result.bundle, images)
        return before, after, labels

    real = {
        "ResNet-20, 4-bit weights": lambda: resnet20(rounded),
        "ResNet-20, 40% of weights cut": lambda: resnet20(pruned),
        "MobileNetV3-Small, plain INT8": mobilenet,
    }
    return {
        name + ending: lambda outputs=outputs, has_labels=not ending: classified(*outputs(), has_labels=has_labels)
        for name, outputs in real.items()
        for ending in ("", ", no labels")
    }
