"""The real models and data that benchmarks and tests share. docs/performance.md says where the data is from."""

from __future__ import annotations

import tarfile
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

if TYPE_CHECKING:
    import torch

ROOT = Path(__file__).resolve().parent.parent
RESNET20 = (
    f"--arch={ROOT / 'samples' / 'resnet20.py'}:resnet20",
    "--input-shape=1,3,32,32",
    "--mean=0.485,0.456,0.406",
    "--std=0.229,0.224,0.225",
)
OUTLIER_BLOCKS = ("layer1.1", "layer2.2", "layer3.0")


def unpacked(data: Path, name: str) -> Path:
    """The folder that holds the content of `name`.tar.gz, unpacked once into .cache."""
    folder = ROOT / ".cache" / name
    folder.parent.mkdir(exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            draft = tempfile.mkdtemp(dir=folder.parent)
            with tarfile.open(data / f"{name}.tar.gz") as archive:
                archive.extractall(draft, filter="data")
            Path(draft).rename(folder)
    return folder


def resnet20_weights(data: Path) -> dict[str, torch.Tensor]:
    import torch

    saved = torch.load(data / "resnet20-cifar10.th", map_location="cpu", weights_only=True)
    return {name.removeprefix("module."): tensor for name, tensor in saved["state_dict"].items()}


def with_outliers(
    weights: dict[str, torch.Tensor], factor: float, blocks: tuple[str, ...] = OUTLIER_BLOCKS
) -> dict[str, torch.Tensor]:
    """The same function, but in each block one channel is an outlier, as in mobile networks and transformers."""
    changed = {name: tensor.clone() for name, tensor in weights.items()}
    for block in blocks:
        channel = changed[f"{block}.bn1.weight"].abs().argmax()
        changed[f"{block}.bn1.weight"][channel] *= factor
        changed[f"{block}.bn1.bias"][channel] *= factor
        changed[f"{block}.conv2.weight"][:, channel] /= factor
    return changed
