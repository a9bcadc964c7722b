"""Puts a model's further towers, such as CLIP's text tower, into a standalone package."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle


def write_towers(folder: Path, bundle: Bundle) -> None:
    """Copy each further tower's IR into `folder` as it is, with a tokenizer that cuts and pads as the bundle does."""
    for tower in bundle.manifest.towers:
        for name in tower.files:
            (folder / name).write_bytes(bundle.read_file(name))
        for name, content in tower.preprocessing.files_for_others(Encoder.of(bundle.part(tower.name))).items():
            (folder / name).write_bytes(content)


def tower_notes(bundle: Bundle) -> Iterator[str]:
    """Yield the lines that tell a package's caller how to run the further towers, and how to score a pair."""
    manifest = bundle.manifest
    for tower in manifest.towers:
        inputs = ", ".join(map(str, tower.signature.inputs))
        precision = manifest.of_graph(tower.name).inference_precision
        yield (
            f"For a {tower.name}'s vector, run {tower.files[0]} at {precision} on {inputs}, as "
            f"{' and '.join(tower.preprocessing.files)} gives them."
        )
    if manifest.matching and manifest.matching.bias is None:
        yield f"An image's scores are the softmax of {manifest.matching.scale:.7g} × its dot product with each text."
    elif manifest.matching:
        scale, bias = manifest.matching.scale, manifest.matching.bias
        yield f"The score of an image and a text is the sigmoid of {scale:.7g} × their dot product {bias:+.7g}."
