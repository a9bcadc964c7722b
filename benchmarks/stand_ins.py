"""For each task, a bundle with real preprocessing, outputs of a real model's shapes, and almost no layers."""

from __future__ import annotations

import dataclasses
import shutil
import string
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import ovdeploy
from cases import ROOT
from ovdeploy.bundle.describing import describe_graph
from ovdeploy.bundle.publishing import write_manifest
from ovdeploy.modalities.audio import AudioPreprocessing
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.modalities.table import TablePreprocessing
from ovdeploy.modalities.text import TOKENIZER_FILE, TextPreprocessing

# isort: split
# After ovdeploy, which switches OpenVINO's analytics off.
import openvino as ov
from openvino import opset13 as ops

FOLDER = ROOT / ".cache" / "stand-ins"
TOKENIZER = "sentence-transformers/all-MiniLM-L6-v2"
VOCABULARY = 30522
TAGS = ("O", *(f"{mark}-{kind}" for kind in ("MISC", "PER", "ORG", "LOC") for mark in "BI"))
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
# A graph, and the fields of its manifest.
Parts = tuple[ov.Model, dict[str, Any]]


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def named(node: ov.Node, name: str) -> ov.Node:
    node.output(0).set_names({name})
    return node


def text_model(table: np.ndarray, outputs: Callable[[ov.Node], dict[str, ov.Node]], **fields: Any) -> Parts:
    """Return a model that looks each token up in `table`, and gives what `outputs` makes of those rows."""
    ids, mask = (named(ops.parameter([-1, -1], np.int64), name) for name in ("input_ids", "attention_mask"))
    tokens = ops.multiply(ops.gather(table, ids, 0), ops.unsqueeze(ops.convert(mask, np.float32), 2))
    model = ov.Model([named(node, name) for name, node in outputs(tokens).items()], [ids, mask])
    return model, {"preprocessing": TextPreprocessing(512), **fields}


def summed(tokens: ov.Node) -> dict[str, ov.Node]:
    return {"logits": ops.reduce_sum(tokens, [1])}


def tagger() -> Parts:
    scores = noise(VOCABULARY, len(TAGS))
    # About one word in eight is then in an entity, as in news.
    scores[:, 0] += 2.8
    return text_model(scores, lambda tokens: {"logits": tokens}, labels=TAGS)


def answerer() -> Parts:
    scores = noise(VOCABULARY, 2)
    return text_model(scores, lambda t: {"start_logits": ops.gather(t, 0, 2), "end_logits": ops.gather(t, 1, 2)})


def embedder() -> Parts:
    def outputs(tokens: ov.Node) -> dict[str, ov.Node]:
        pooled = ops.tanh(ops.matmul(ops.gather(tokens, 0, 1), noise(384, 384), False, False))
        return {"last_hidden_state": tokens, "pooler_output": pooled, "embedding": ops.reduce_sum(tokens, [1])}

    return text_model(noise(VOCABULARY, 384), outputs)


def image_model(steps: ImagePreprocessing, head: Callable[[ov.Node], ov.Node]) -> Parts:
    pixels = named(ops.parameter([-1, 3, *steps.size], np.float32), "x")
    return ov.Model([named(head(pixels), "output")], [pixels]), {"preprocessing": steps}


def image_classifier() -> Parts:
    steps = ImagePreprocessing(235, crop=(224, 224), interpolation="bicubic", **IMAGENET)
    return image_model(steps, lambda x: ops.matmul(ops.reduce_mean(x, [2, 3]), noise(3, 1000), False, False))


def segmenter() -> Parts:
    def head(x: ov.Node) -> ov.Node:
        return ops.convolution(x, np.tile(noise(21, 3, 1, 1), (1, 1, 4, 4)), [4, 4], [0, 0], [0, 0], [1, 1])

    return image_model(ImagePreprocessing((512, 512), **IMAGENET), head)


def listener() -> Parts:
    sound = named(ops.parameter([-1, -1], np.float32), "input_values")
    frames = ops.convolution(ops.unsqueeze(sound, 1), noise(32, 1, 4), [320], [0], [0], [1])
    labels = ("<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase)
    model = ov.Model([named(ops.transpose(frames, [0, 2, 1]), "logits")], [sound])
    return model, {"preprocessing": AudioPreprocessing(16000, normalize=True), "labels": labels}


def regressor() -> Parts:
    row = named(ops.parameter([-1, 32], np.float32), "x")
    model = ov.Model([named(ops.matmul(row, noise(32, 1), False, False), "output")], [row])
    return model, {"preprocessing": TablePreprocessing()}


# The detector is YOLOX-nano itself, since the work of NMS depends on what is found.
STAND_INS: dict[str, Callable[[], Parts] | None] = {
    "classification": image_classifier,
    "detection": None,
    "segmentation": segmenter,
    "image-to-image": lambda: image_model(ImagePreprocessing((256, 256)), ops.relu),
    "multi-label": lambda: text_model(noise(VOCABULARY, 6), summed),
    "token-classification": tagger,
    "question-answering": answerer,
    "embedding": embedder,
    "reranking": lambda: text_model(noise(VOCABULARY, 1), summed),
    "speech": listener,
    "regression": regressor,
}


def stand_in(task: str, data: Path) -> Path:
    """Return the path of the task's bundle, which is made once and kept in .cache."""
    path = FOLDER / f"{task}.ov"
    FOLDER.mkdir(parents=True, exist_ok=True)
    if path.exists():
        return path
    make = STAND_INS[task]
    if make is None:
        return ovdeploy.export(data / "yolox_nano.onnx", decoder="yolox", output=path).path
    model, fields = make()
    draft = Path(tempfile.mkdtemp(dir=FOLDER))
    ov.save_model(model, draft / "model.xml", compress_to_fp16=False)
    manifest = dataclasses.replace(describe_graph(model), task=task, task_known=True, **fields)
    if isinstance(manifest.preprocessing, TextPreprocessing):
        from huggingface_hub import hf_hub_download

        shutil.copy(hf_hub_download(TOKENIZER, TOKENIZER_FILE), draft)
        manifest = dataclasses.replace(manifest, signature=dataclasses.replace(manifest.signature, padding=(0, 0)))
    write_manifest(draft, manifest)
    return draft.rename(path)
