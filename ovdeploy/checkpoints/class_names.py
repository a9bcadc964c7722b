"""Reads the class names that a training script saved beside the weights."""

from __future__ import annotations

import contextlib
import dataclasses

from ovdeploy.checkpoints.fitting import tensors_of
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.checkpoints.reading import Checkpoint
from ovdeploy.data.label_files import labels_in

_KEYS = ("class_to_idx", "idx_to_class", "id2label", "label2id", "classes", "class_names")


def with_saved_classes(model: TorchModel, checkpoint: Checkpoint) -> TorchModel:
    """Return the model with the class names that its checkpoint holds, unless its own config already gave it names.

    The saved names are taken only if the last layer has one output for each. Otherwise the model is returned unchanged:
    a detector's list, for example, may lack the background class.
    """
    weights = [tensor for tensor in tensors_of(model.module).values() if tensor.ndim > 1]
    count = max(len(weights[-1]), 2) if weights else 0
    known = model.metadata
    has_names = len(known.labels or ()) == count
    if has_names and not known.guessed:
        return model
    for key in _KEYS:
        with contextlib.suppress(ValueError):
            stored = checkpoint.extras.get(key)
            labels = labels_in(stored)
            is_plain = all(isinstance(name, str | int) for name in stored or ())
            only_counts = labels == tuple(map(str, range(count)))
            # ImageNet's folders are named by ids, which the architecture's usual names explain.
            if has_names and labels == known.label_ids:
                return model
            if is_plain and not only_counts and len(set(labels)) == len(labels) == count:
                metadata = dataclasses.replace(model.metadata, labels=labels, label_ids=None)
                return dataclasses.replace(model, metadata=metadata)
    return model
