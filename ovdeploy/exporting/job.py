"""Describes what an export is asked for, and what it leaves in its work folder."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.errors import InputError, choose
from ovdeploy.evaluation.parity import TOLERANCES
from ovdeploy.exporting.attempts import Attempt
from ovdeploy.exporting.options import ExportOptions
from ovdeploy.exporting.verification import SaveOptions
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.parity import Parity
from ovdeploy.settings.export import ConversionSettings
from ovdeploy.signature import Signature


@dataclass(frozen=True)
class Job:
    """A request to export one model: the user's example input, data and options.

    `new_folder` makes an empty work folder on each call. `onnx_only` asks for an ONNX file and no IR.
    """

    example: Any
    data: Any
    options: ExportOptions
    new_folder: Callable[[], Path]
    onnx_only: bool = False

    def save_options(self, manifest: Manifest, precision: str) -> SaveOptions:
        """Return the options for saving the converted graph, with the tolerance for comparing its outputs to the
        original's.

        `precision` is the original's, such as "fp32" or "int8". Raise InputError if an ONNX-only export has options for
        the IR.
        """
        asked = self.options.get("weights_dtype", ConversionSettings.weights_dtype)
        dtype = choose("weights type", asked, ("fp32", "fp16"))
        images = manifest.modality.image_steps
        embeds = self.options.get("embed_preprocessing")
        embedded = images if embeds else None
        if self.onnx_only and (embedded or dtype == "fp16"):
            raise InputError("--embed-preprocessing and --weights-dtype change the IR, so they need --format ir.")
        is_quantized = precision == "int8"
        return SaveOptions(
            fp16=dtype == "fp16",
            tolerance=TOLERANCES["int8" if is_quantized else dtype],
            embedded=embedded,
            int8=is_quantized,
            onnx_only=self.onnx_only,
        )

    def unknown_range(self, manifest: Manifest, known: ModelMetadata, saving: SaveOptions) -> ImagePreprocessing | None:
        """Return the manifest's image preprocessing if nothing tells which range of pixel values the model expects;
        else None.

        That is so if the user gave no example, and the model's metadata (`known`) has no preprocessing. The result is
        also None unless the input is float, and the model is saved in FP32 without embedded preprocessing.
        """
        images = manifest.modality.image_steps
        is_plain = saving.tolerance == TOLERANCES["fp32"] and not saving.embedded
        is_unknown = self.example is None and known.preprocessing is None
        is_float = manifest.signature.inputs[0].dtype.startswith("float")
        return images if is_plain and is_unknown and is_float else None


@dataclass(frozen=True)
class Conversion:
    """A converted model that passed its check, in its work folder, with the attempts that led to it."""

    folder: Path
    # What the file itself shows: its signature, its precision and whether it gives probabilities.
    saved: Manifest
    parity: Parity
    modules: dict[str, str]
    attempts: tuple[Attempt, ...]

    def with_signature(self, signature: Signature) -> Conversion:
        return dataclasses.replace(self, saved=dataclasses.replace(self.saved, signature=signature))


@dataclass(frozen=True)
class Exported:
    """A checked conversion, with the manifest and the files, such as a tokenizer, that make it a bundle."""

    conversion: Conversion
    manifest: Manifest
    files: Mapping[str, bytes]
