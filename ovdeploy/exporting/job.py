"""What an export is asked for, what it tried, and what it leaves in its work folder."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdeploy.bundle.folder import Manifest
from ovdeploy.errors import ExportError, InputError, OvdeployError, ParityError, choose, gist
from ovdeploy.evaluation.parity import TOLERANCES, Parity
from ovdeploy.exporting.options import ExportOptions
from ovdeploy.exporting.verification import SaveOptions
from ovdeploy.modalities.image import ImagePreprocessing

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

    def __str__(self) -> str:
        where = f"module '{self.module}'" if self.module else "the model's own forward"
        place = f", operator {self.operator}" if self.operator else ""
        place += f" in {where}" if self.module is not None else ""
        return f"{self.route}: {self.stage}{place}: {self.problem}"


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
