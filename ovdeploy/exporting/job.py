"""What an export is asked for, what it tried, and what it leaves in its work folder."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.errors import ExportError, InputError, OvdeployError, ParityError, choose, gist
from ovdeploy.evaluation.parity import TOLERANCES
from ovdeploy.exporting.options import ExportOptions
from ovdeploy.exporting.verification import SaveOptions
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.parity import Parity
from ovdeploy.signature import Signature, format_shape

FLOAT64_ADVICE = (
    "OpenVINO computes float64 in float32, which keeps 7 digits. Subtract large offsets and scale the values before "
    "the model, or convert the model and its example to float32 to accept the loss."
)
_OPERATOR = re.compile(
    r"operator '?(\w+::\w+)|OpOverload\(op='(\w+\.\w+)'|No conversion rule found for operations?: ([\w:.\-]+)"
    r"|operator (\w+\.\w+)|Conversion is failed for: ([\w:.\-]+)"
)
_PATH = re.compile(r"""(?<![\w.])(?:[A-Za-z]:\\|/)(?:[^\s'"/\\]+[/\\])+""")


@dataclass(frozen=True)
class Attempt:
    route: str
    seconds: float
    free_batch: bool
    # The stage at fault; None for the attempt that worked.
    stage: str | None = None
    problem: str | None = None
    operator: str | None = None
    module: str | None = None
    # The inputs' shapes, where it traced others than the example's.
    traced_shapes: tuple[tuple[int, ...], ...] | None = None

    def __str__(self) -> str:
        where = f"module '{self.module}'" if self.module else "the model's own forward"
        place = f", operator {self.operator}" if self.operator else ""
        place += f" in {where}" if self.module is not None else ""
        shapes = f" at {', '.join(map(format_shape, self.traced_shapes))}" if self.traced_shapes else ""
        return f"{self.route}{shapes}: {self.stage}{place}: {self.problem}"


def root_cause(error: BaseException) -> tuple[str, str | None]:
    """A failure's own words without paths, and the operator that it names."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None:
        chain.append(cause)
    match = next(filter(None, (_OPERATOR.search(str(link)) for link in reversed(chain))), None)
    operator = next(filter(None, match.groups())) if match else None
    problem = "it cannot be converted" if match and "onversion" in match[0] else gist(chain[-1], 200)
    return without_paths(problem), operator


def without_paths(text: str) -> str:
    return _PATH.sub("", text)


def summarise(attempts: Sequence[Attempt], parity: Parity | None, advice: str) -> OvdeployError:
    tried = "".join(f"\n  {line}" for line in dict.fromkeys(map(str, attempts)))
    if parity is None:
        return ExportError(f"No route could convert the model.{tried}\n{advice}")
    return ParityError(f"The converted model's outputs differ, so nothing was written.{tried}\n{advice}", parity)


def warn_of_float64(parity: Parity) -> None:
    journal.warn(
        "The model works in float64, and OpenVINO in float32. Their outputs differed by up to "
        f"{parity.max_abs_error:.2g} in the check; inputs that need more than 7 digits lose more."
    )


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
        images = manifest.modality.image_steps
        embeds = self.options.get("embed_preprocessing")
        embedded = images if embeds else None
        if self.onnx_only and (embedded or dtype == "fp16"):
            raise InputError("--embed-preprocessing and --weights-dtype change the IR, so they need --format ir.")
        is_quantized = precision == "int8"
        return SaveOptions(
            dtype == "fp16", TOLERANCES["int8" if is_quantized else dtype], embedded, is_quantized, self.onnx_only
        )

    def unknown_range(self, manifest: Manifest, known: ModelMetadata, saving: SaveOptions) -> ImagePreprocessing | None:
        """The preprocessing of an FP32 image model that came with no example and no word of its input range."""
        images = manifest.modality.image_steps
        is_plain = saving.tolerance == TOLERANCES["fp32"] and not saving.embedded
        is_unknown = self.example is None and known.preprocessing is None
        is_float = manifest.signature.inputs[0].dtype.startswith("float")
        return images if is_plain and is_unknown and is_float else None


@dataclass(frozen=True)
class Conversion:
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
    conversion: Conversion
    manifest: Manifest
    files: Mapping[str, bytes]
