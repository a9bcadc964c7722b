"""Removes what exporters note in an ONNX model: stack traces, the paths of training runs, and people's names."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx

_NOTES = ("doc_string", "metadata_props", "training_info")
_GRAPH_NAME = "main_graph"


def strip_metadata(model: onnx.ModelProto) -> bool:
    """Clear the doc strings, metadata and training info of the model and all its parts, and reset its graph's name.

    The model is changed in place. Return whether anything changed.
    """
    was_named = model.graph.name != _GRAPH_NAME
    model.graph.name = _GRAPH_NAME
    return _clear_notes(model) or was_named


def strip_file_metadata(path: Path) -> None:
    """Rewrite an ONNX file in place without its doc strings and metadata. A separate file of weights is not touched."""
    model = onnx.load(path, load_external_data=False)
    if strip_metadata(model):
        path.write_bytes(model.SerializeToString())


def _clear_notes(message: Any) -> bool:
    changed = False
    for field in message.DESCRIPTOR.fields:
        if field.name in _NOTES:
            changed |= bool(getattr(message, field.name))
            message.ClearField(field.name)
        elif field.message_type and field.is_repeated:
            for part in getattr(message, field.name):
                changed |= _clear_notes(part)
        elif field.message_type and message.HasField(field.name):
            changed |= _clear_notes(getattr(message, field.name))
    return changed
