"""Trains the small CNN that `ovdeploy demo` starts from, on scikit-learn's handwritten digits.

The digits were collected and labelled by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository).
"""

from __future__ import annotations

import contextlib
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits

from ovdeploy import journal
from ovdeploy.bundle.output_files import require_replaceable, write_output
from ovdeploy.bundle.work_folders import is_work_folder, scratch_folder
from ovdeploy.demo import digits_cnn
from ovdeploy.errors import InputError

SIZE = 32
_MARKER = "README.txt"
_HEADING = "Written by 'ovdeploy demo'."
_TRAINING_SAMPLES = 800
_EPOCHS = 4
_BATCH = 32


@dataclass(frozen=True)
class DemoFiles:
    """The files that the demo starts from.

    Attributes:
        checkpoint: The trained weights.
        arch: The function that builds the model, as `--arch` takes it.
        data: The folder of images that training did not see.
        input_shape: The shape of the model's input.
    """

    checkpoint: Path
    arch: str
    data: Path
    input_shape: tuple[int, ...] = (1, 1, SIZE, SIZE)


def prepare_demo(folder: Path) -> DemoFiles:
    """Write the architecture, a trained checkpoint, and the digits that training did not see."""
    _claim(folder)
    digits = load_digits()
    images = [
        Image.fromarray(np.rint(image * 255 / 16).astype(np.uint8)).resize((SIZE, SIZE), Image.Resampling.BICUBIC)
        for image in digits.images
    ]
    order = np.random.default_rng(0).permutation(len(images))
    training = order[:_TRAINING_SAMPLES]
    unseen = order[_TRAINING_SAMPLES:]
    _write_images(folder / "data", {Path(str(digits.target[i]), f"{i:04}.png"): images[i] for i in unseen})
    pixels = torch.tensor(np.stack([np.asarray(images[index]) for index in training]))[:, None] / 255
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = _train(pixels, torch.tensor(digits.target[training]))
    weights = io.BytesIO()
    torch.save(model.state_dict(), weights)
    write_output(folder / "model.pth", weights.getvalue())
    write_output(folder / "digits_cnn.py", Path(digits_cnn.__file__).read_bytes())
    return DemoFiles(folder / "model.pth", f"{folder / 'digits_cnn.py'}:digits_cnn", folder / "data")


def _claim(folder: Path) -> None:
    """Mark a folder as the demo's with a README, or raise InputError if it holds someone else's files."""
    marker = folder / _MARKER
    is_ours = marker.is_file() and marker.read_bytes().startswith(_HEADING.encode())
    if folder.is_file() or (folder.exists() and not all(map(is_work_folder, folder.iterdir())) and not is_ours):
        raise InputError(f"{folder} exists, and the demo did not write it. Choose another folder with -o.")
    for name in ("model.pth", "digits_cnn.py"):
        require_replaceable(folder / name)
    steps = (
        f"{_HEADING} To repeat its steps in this folder:\n\n"
        f"ovdeploy export model.pth --arch digits_cnn.py:digits_cnn --input-shape 1,1,{SIZE},{SIZE}\n"
        "ovdeploy quantize --drop 0.01\n"
        "ovdeploy benchmark model.ov model.int8.ov\n"
        "ovdeploy predict model.int8.ov data/7\n"
    )
    write_output(marker, steps.encode())


def _write_images(folder: Path, images: dict[Path, Image.Image]) -> None:
    """Save each image under its relative path in `folder`, through a temporary folder, so none is half written."""
    with scratch_folder(folder.parent, private=False) as drafts:
        for name, image in images.items():
            (drafts / name).parent.mkdir(exist_ok=True)
            image.save(drafts / name)
        with contextlib.suppress(OSError):
            drafts.rename(folder)
            return
        for name in images:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (drafts / name).replace(folder / name)


def _train(pixels: torch.Tensor, labels: torch.Tensor) -> torch.nn.Module:
    model = digits_cnn.digits_cnn()
    batches = [rows for _ in range(_EPOCHS) for rows in torch.randperm(len(pixels)).split(_BATCH)]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=len(batches))
    for rows in journal.track(batches, "Training a small CNN"):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(pixels[rows]), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()
