"""Writes the files that describe a package to its users: a README, the class names, and a JSON file of facts."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.hashes import file_hash
from ovdeploy.bundle.publishing import Listing
from ovdeploy.modalities.abilities import Tokenizing
from ovdeploy.packaging.graphs import PackagedGraph
from ovdeploy.results import jsonable
from ovdeploy.tasks.abilities import ExplainsOutputs
from ovdeploy.tasks.base import Task

# Users edit a server's config, and packaging again must not undo that.
PACKAGE = Listing("ovdeploy-package.json", "ovdeploy-package", keeps_edits=True)
LABELS_FILE = "labels.txt"
README_FILE = "README.txt"
_FORMAT_VERSION = 1
_ONE_THREAD = (
    "Use start_async and wait. There OpenVINO's infer hides a failure, and gives the outputs of the call before."
)


def left_to_the_caller(bundle: Bundle, graph: PackagedGraph) -> Iterator[str]:
    """Yield notes for a package's user on what their own code must do, such as decoding images or tokenizing text.

    These are the steps that a Predictor does for the bundle and the package's graph does not, and any need for a
    special CPU.
    """
    manifest = bundle.manifest
    task = Task.of(bundle.manifest)
    modality = manifest.preprocessing
    images = manifest.modality.image_steps
    if images and graph.bundle_input:
        colour = "grey" if images.color == "L" else "RGB"
        values = "{:g} to {:g}".format(*images.pixel_range) if images.pixel_range else "0 to 255"
        yield (
            f"Decode the image file, turn it upright, lay any transparent parts on white (on black under white ink), "
            f"and pass its {colour} pixels at any size, from {values}."
        )
    elif modality:
        how = "cannot go into a graph" if modality.files else "is not in the graph"
        files = "".join(f"{name} and " for name in modality.files)
        yield f"The {modality.kind} preprocessing {how}: {modality}. See {files}'preprocessing' in {PACKAGE.file}."
        if isinstance(modality, Tokenizing) and (prompt := modality.prompt_named(None)):
            yield f"Put the model's default prompt, {prompt!r}, before each text."
        if manifest.reads_in_windows:
            yield "Split a long item into overlapping windows, and join their answers."
    if not graph.answers:
        meaning = f" {task.output_meaning}" if isinstance(task, ExplainsOutputs) else ""
        yield f"The outputs are the model's own.{meaning}"
    if bundle.has_full_range_weights:
        yield "Its INT8 weights need VNNI. On an x86 CPU without it their sums would saturate, so every call fails."


def write_side_files(folder: Path, bundle: Bundle) -> None:
    """Write the files that a package's caller needs beside the model, such as a tokenizer and the class names."""
    for name, content in bundle.manifest.modality.files_for_others(Encoder.of(bundle)).items():
        (folder / name).write_bytes(content)
    if labels := bundle.manifest.labels:
        write_utf8(folder / LABELS_FILE, "".join(" ".join(label.splitlines()) + "\n" for label in labels))


def write_readme(folder: Path, title: str, start: str, graph: PackagedGraph, notes: Sequence[str]) -> None:
    """Write README.txt in `folder`, with the package's inputs, the rules for them, and its outputs.

    `start` is the command or code that runs the package, and `notes` list what the user's own code must do.
    """
    meanings = {name: f": {meaning}" for name, meaning in graph.answers.items()}
    outputs = [f"{spec}{meanings.get(spec.name, '')}" for spec in graph.signature.outputs]
    if (folder / LABELS_FILE).exists():
        outputs.append(f"Line n of {LABELS_FILE} names class n, from 0.")
    sections = {
        "To run it": [start],
        "Inputs": graph.signature.inputs,
        "Rules: a call that breaks one fails, and OpenVINO's error names it": graph.rules,
        "With only one thread": [_ONE_THREAD],
        "Outputs": outputs,
        "Left to you": notes,
    }
    parts = [f"{heading}\n" + "".join(f"  {line}\n" for line in lines) for heading, lines in sections.items() if lines]
    write_utf8(folder / README_FILE, "\n".join([f"{title}\n", *parts]))


def write_listing(folder: Path, facts: Mapping[str, Any]) -> tuple[str, ...]:
    """Write the JSON file with a package's facts and its files' hashes, and return the names of all its files."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    hashes = {path.relative_to(folder).as_posix(): file_hash(path) for path in files}
    stored = {"format": PACKAGE.format, "format_version": _FORMAT_VERSION, **facts, "hashes": hashes}
    write_utf8(folder / PACKAGE.file, json.dumps(jsonable(stored), indent=1, allow_nan=False) + "\n")
    return (*hashes, PACKAGE.file)


def name_in(folder: Path) -> str | None:
    """Return the name of the model that is packaged in a folder, or None if the folder holds no package."""
    try:
        return str(json.loads((folder / PACKAGE.file).read_bytes())["name"])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def write_utf8(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", newline="\n")
