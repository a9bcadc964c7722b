"""The scoreboard's rows: public models as their authors published them, each with its data and its task."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from board import datasets, jobs


@dataclass(frozen=True)
class Row:
    """One model on one data set.

    Attributes:
        title: Its name in the table.
        model: The model as the command takes it, or a function that makes it from the data's folder and the row's.
        data: Returns a fold, from the data's folder and the fold's number.
        job: How it is called and scored.
        batch: How many items one timed batch has. None where one item is a batch already.
        compiled_batch: The batch size that a Predictor is compiled for, when batches are timed.
        folds: How many folds the drop is pooled over.
        model_flags: What any command needs to be told about the model.
        optimize_flags: What `optimize` is given besides.
    """

    title: str
    model: str | Callable[[Path, Path], Path]
    data: Callable[[Path, int], datasets.Fold]
    job: jobs.Job
    batch: int | None
    compiled_batch: int = 1
    folds: int = 2
    model_flags: tuple[str, ...] = ()
    optimize_flags: tuple[str, ...] = ()


def yolox_file(source: Path, folder: Path) -> Path:
    return source / "yolox_nano.onnx"


def flower_classifier(source: Path, folder: Path) -> Path:
    """Return the checkpoint of a ResNet-50 with a logistic head on the training photos, fitting it the first time."""
    checkpoint = folder / "resnet50-flowers" / "model.safetensors"
    if checkpoint.exists():
        return checkpoint

    import timm
    import torch
    from PIL import Image
    from sklearn.linear_model import LogisticRegression
    from timm.models import save_for_hf

    root = datasets.folder_of(source, "flowers") / "train"
    photos = datasets.images_by_class(root)
    names = sorted(path.name for path in root.iterdir())
    model = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=len(names)).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        pixels = (prepare(Image.open(photo.item).convert("RGB"))[None] for photo in photos)
        features = torch.cat([model.forward_head(model.forward_features(one), pre_logits=True) for one in pixels])
        head = LogisticRegression(max_iter=1000).fit(features.numpy(), [photo.truth for photo in photos])
        model.fc.weight.copy_(torch.from_numpy(head.coef_))
        model.fc.bias.copy_(torch.from_numpy(head.intercept_))
    save_for_hf(model, checkpoint.parent, {"label_names": names}, safe_serialization=True)
    return checkpoint


ROWS = {
    "sst2": Row(
        "DistilBERT, SST-2",
        "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        datasets.sst2,
        jobs.Job(),
        batch=48,
    ),
    "ner": Row("bert-base-NER", "hf:dslim/bert-base-NER", datasets.conll, jobs.Entities(), batch=48, folds=1),
    "xquad": Row(
        "DistilBERT, XQuAD",
        "hf:distilbert/distilbert-base-cased-distilled-squad",
        datasets.xquad,
        jobs.Answers(),
        batch=8,
    ),
    "minilm": Row(
        "MiniLM-L6, STS-B", "hf:sentence-transformers/all-MiniLM-L6-v2", datasets.stsb, jobs.Embeddings(), batch=128
    ),
    "reranker": Row(
        "MiniLM reranker, 50 passages",
        "hf:cross-encoder/ms-marco-MiniLM-L6-v2",
        datasets.xquad_passages,
        jobs.Reranking(),
        batch=None,
    ),
    "vit": Row(
        "ViT-B/16, ImageNet", "hf:google/vit-base-patch16-224", datasets.imagenet, jobs.Job(), batch=8, compiled_batch=4
    ),
    "resnet50": Row(
        "ResNet-50, ImageNet", "timm:resnet50.a1_in1k", datasets.imagenet, jobs.Job(), batch=16, compiled_batch=4
    ),
    "flowers": Row("ResNet-50, flowers", flower_classifier, datasets.flowers, jobs.Job(), batch=16, compiled_batch=4),
    "yolox": Row(
        "YOLOX-nano, COCO",
        yolox_file,
        datasets.coco,
        jobs.Detection(),
        batch=32,
        model_flags=("--decoder", "yolox"),
        optimize_flags=("--allow-resize",),
    ),
}
