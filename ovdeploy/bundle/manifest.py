"""manifest.json: its fields, and reading it back. docs/formats.md describes the format.

It is checked by hand: pydantic or jsonschema would add compiled packages to the slim wheel, and slow its import.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ovdeploy
from ovdeploy.errors import InputError, gist
from ovdeploy.modalities.base import Modality, modality_from_json
from ovdeploy.results import jsonable, with_tuples
from ovdeploy.signature import Signature
from ovdeploy.tasks.base import Task

MANIFEST_FILE = "manifest.json"
FORMAT = "ovdeploy-bundle"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    signature: Signature
    task: str = Task.name
    # What the weights and kernels were made for, and the float arithmetic at which they were judged.
    precision: str = "fp32"
    inference_precision: str = "f32"
    preprocessing: Modality | None = None
    labels: tuple[str, ...] | None = None
    # Other names of the same classes in the same order, such as WordNet ids.
    label_ids: tuple[str, ...] | None = None
    # Whether the first output has been through a softmax or a sigmoid.
    probabilities: bool = False
    source: Mapping[str, Any] = field(default_factory=dict)
    data: str | None = None
    hashes: Mapping[str, str] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)
    steps: tuple[Mapping[str, Any], ...] = ()
    modules: Mapping[str, str] = field(default_factory=dict)

    @property
    def class_count(self) -> int | None:
        return len(self.labels) if self.labels else Task.of(self).class_count

    @property
    def modality(self) -> Modality:
        """The preprocessing; for a model that takes only tensors, the base class with its defaults."""
        return self.preprocessing or Modality()

    def to_text(self) -> str:
        stored = {"format": FORMAT, "format_version": FORMAT_VERSION, **jsonable(self)}
        return json.dumps(stored, indent=1, allow_nan=False) + "\n"

    @classmethod
    def read(cls, path: Path) -> Manifest:
        try:
            stored = json.loads(path.read_bytes())
            if stored.pop("format", None) != FORMAT:
                raise ValueError("it was not written by ovdeploy")
            version = stored.pop("format_version")
            if version <= FORMAT_VERSION:
                return cls._from_json(stored)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else gist(error)
            raise InputError(f"{path} cannot be read: {problem}. Export the model again.") from error
        raise InputError(
            f"{path} has format version {version}, and ovdeploy {ovdeploy.__version__} reads up to "
            f"{FORMAT_VERSION}. Upgrade ovdeploy to open it."
        )

    @classmethod
    def _from_json(cls, stored: dict[str, Any]) -> Manifest:
        fields = {key: item for key, item in with_tuples(stored).items() if key in cls.__dataclass_fields__}
        fields["signature"] = Signature.from_json(stored["signature"])
        if stored["preprocessing"]:
            fields["preprocessing"] = modality_from_json(stored["preprocessing"])
        if not all(re.fullmatch(r"\w[\w.-]*", name) for name in stored["hashes"]):
            raise ValueError("it lists a file outside the bundle")
        return cls(**fields)


def library_versions(names: Iterable[str]) -> dict[str, str]:
    from importlib import metadata

    return {"ovdeploy": ovdeploy.__version__} | {name: metadata.version(name) for name in names}
