"""`predict`: labels for files, folders of them, or texts."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from PIL import Image

from ovdeploy import journal
from ovdeploy.bundle.preprocessing import TextPreprocessing
from ovdeploy.data.files import images_below
from ovdeploy.errors import InputError
from ovdeploy.results import Result
from ovdeploy.runtime import Prediction, Predictor
from ovdeploy.workflows.models import ModelOptions, as_bundle


@dataclass(frozen=True)
class PredictResult(Result):
    inputs: tuple[str, ...]
    predictions: tuple[Prediction, ...]

    def to_dict(self) -> dict[str, Any]:
        rows = zip(self.inputs, self.predictions, strict=True)
        return {"predictions": [{"input": name, **prediction.to_dict()} for name, prediction in rows]}


def predict(
    model: Any,
    inputs: Any,
    *,
    top_k: int = 5,
    threshold: float = 0.5,
    device: str = "CPU",
    **options: Unpack[ModelOptions],
) -> PredictResult:
    """Predict for one input or several; a folder stands for the images in it. Apps should keep a Predictor."""
    is_one = isinstance(inputs, str | bytes | os.PathLike | Image.Image) or hasattr(inputs, "shape")
    with as_bundle(model, options) as bundle:
        items = [inputs] if is_one else list(inputs)
        if not isinstance(bundle.manifest.preprocessing, TextPreprocessing):
            items = list(_with_folders_opened(items))
        with Predictor(bundle, device=device, mode="throughput" if len(items) > 1 else "latency") as predictor:
            tracked = journal.track(items, "Predicting")
            predictions = tuple(predictor.predict_many(tracked, top_k=top_k, threshold=threshold))
    names = (str(item) if isinstance(item, str | os.PathLike) else f"input {n}" for n, item in enumerate(items))
    return PredictResult(tuple(names), predictions)


def _with_folders_opened(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if not isinstance(item, str | os.PathLike) or not Path(item).is_dir():
            yield item
        elif images := images_below(Path(item)):
            yield from images
        else:
            raise InputError(f"{item} holds no images.")
