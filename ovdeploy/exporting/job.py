"""What an export is asked for, and what it leaves in its work folder."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.bundle.preprocessing import ImagePreprocessing
from ovdeploy.bundle.signature import Signature
from ovdeploy.errors import choose
from ovdeploy.evaluation.parity import TOLERANCES, Parity
from ovdeploy.exporting.attempts import Attempt
from ovdeploy.exporting.options import ExportOptions
from ovdeploy.exporting.verification import Finish


@dataclass(frozen=True)
class Job:
    example: Any
    data: Any
    options: ExportOptions
    new_folder: Callable[[], Path]

    def finish(self, manifest: Manifest) -> Finish:
        dtype = choose("weights type", self.options.get("weights_dtype", "fp32"), ("fp32", "fp16"))
        images = manifest.preprocessing
        embeds = self.options.get("embed_preprocessing")
        embedded = images if embeds and isinstance(images, ImagePreprocessing) else None
        return Finish(dtype == "fp16", TOLERANCES[dtype], embedded)


@dataclass(frozen=True)
class Conversion:
    folder: Path
    signature: Signature
    parity: Parity
    modules: dict[str, str]
    attempts: tuple[Attempt, ...]


@dataclass(frozen=True)
class Exported:
    conversion: Conversion
    manifest: Manifest
    tokenizer_json: str | None = None
