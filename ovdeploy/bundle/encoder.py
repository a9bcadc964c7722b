"""Turns items into the tensors of the model that a manifest describes."""

from __future__ import annotations

from collections.abc import Mapping

from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.modalities.base import ItemEncoder


class Encoder(ItemEncoder):
    """Turns items into one model's tensors when it is called, for `predict`, evaluation and training alike.

    Args:
        manifest: What is known of the model, with its preprocessing.
        files: The content of the files that the preprocessing needs, such as a tokenizer, by name.
    """

    def __init__(self, manifest: Manifest, files: Mapping[str, bytes] | None = None) -> None:
        super().__init__(manifest, files)
        self.manifest = manifest

    @classmethod
    def of(cls, bundle: Bundle) -> Encoder:
        """Return the encoder of a bundle's model."""
        return cls(bundle.manifest, bundle.modality_files())
