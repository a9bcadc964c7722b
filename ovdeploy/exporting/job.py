"""What an export is asked for, and what it leaves in its work folder."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.errors import InputError, choose
from ovdeploy.evaluation.parity import TOLERANCES, Parity
from ovdeploy.exporting.attempts import Attempt
from ovdeploy.exporting.options import ExportOptions
from ovdeploy.exporting.verification import SaveOptions
from ovdeploy.modalities.image import ImagePreprocessing


@dataclass(frozen=True)
class Job:
    example: Any
    data: Any
    options: ExportOptions
    new_folder: Callable[[], Path]
    onnx_only: bool = False

    def save_options(self, manifest: Manifest, precision: str) -> SaveOptions:
        """`precision` is that of the model being exported."""
        dtype = choose("weights type", self.options.get("weights_dtype", "fp32"), ("fp32", "fp16"))
        images = manifest.preprocessing
        embeds = self.options.get("embed_preprocessing")
        embedded = images if embeds and isinstance(images, ImagePreprocessing) else None
        if self.onnx_only and (embedded or dtype == "fp16"):
            raise InputError("--embed-preprocessing and --weights-dtype change the IR, so they need --format ir.")
        is_quantized = precision == "int8"
        return SaveOptions(
            dtype == "fp16", TOLERANCES["int8" if is_quantized else dtype], embedded, is_quantized, self.onnx_only
        )


@dataclass(frozen=True)
class Conversion:
    folder: Path
    # What the file itself shows: its signature, its precision and whether it gives probabilities.
    saved: Manifest
    parity: Parity
    modules: dict[str, str]
    attempts: tuple[Attempt, ...]


@dataclass(frozen=True)
class Exported:
    conversion: Conversion
    manifest: Manifest
    files: Mapping[str, bytes]
