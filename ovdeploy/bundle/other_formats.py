"""The formats besides IR and ONNX that OpenVINO reads, and its reason where it cannot read a model."""

from __future__ import annotations

import re
from pathlib import Path

from openvino.frontend import FrontEndManager

from ovdeploy.errors import InputError, gist

# The name of each format, by its file's ending.
OTHER_FORMATS = {".tflite": "TFLite", ".pb": "TensorFlow", ".pdmodel": "PaddlePaddle"}
# The graph in the folder of a TensorFlow SavedModel.
SAVED_MODEL = "saved_model.pb"
_MOST_CHARACTERS = 1000
# The lines, and the parts of lines, that only say where in OpenVINO's source an error arose.
_PLACES = re.compile(r"^(Exception from .*|FrontEnd API failed with \w+:|Summary:)$|Check '.*' failed at \S+", re.M)


class UnconvertedError(InputError):
    """A model's file is sound, but OpenVINO cannot convert all of its graph."""


def path_to_read(file: Path) -> Path:
    """Return the path under which OpenVINO reads a graph's file: its folder for a SavedModel, and else the file."""
    return file.parent if file.name == SAVED_MODEL else file


def unread_error(file: Path, shown: Path, error: Exception) -> InputError:
    """Return, without raising it, the error for a graph's `file` that OpenVINO failed to read, with its whole reason.

    `shown` is the model's path as the user gave it. The file is called damaged only if it cannot even be parsed.
    """
    if not _is_parsed(file):
        return InputError(f"OpenVINO cannot read {shown}: it is damaged, or is not a model ({gist(error)}).")
    lines = (line.strip() for line in _PLACES.sub("", str(error)).splitlines())
    reason = "\n  ".join(dict.fromkeys(filter(None, lines))) or gist(error)
    if len(reason) > _MOST_CHARACTERS:
        # The summary of the operators is at the end.
        reason = f"{reason[: _MOST_CHARACTERS // 2]} … {reason[-_MOST_CHARACTERS // 2 :]}"
    if file.suffix.lower() == ".xml":
        advice = "Check that its .bin is whole and belongs to it, and that no newer OpenVINO or an extension made it."
    elif file.suffix.lower() == ".onnx":
        advice = (
            "If a rank or a size is not known, export with a fixed --input-shape. If an operator is not supported, "
            "make the file again without it, or run it in ONNX Runtime."
        )
    else:
        advice = "If an operator is not supported, make the file again without it, or run it in its own runtime."
    return UnconvertedError(f"OpenVINO cannot read {shown}:\n  {reason}\n{advice}")


def _is_parsed(file: Path) -> bool:
    """Return whether OpenVINO can parse the file in one of its formats, whatever the operators in it."""
    path = str(path_to_read(file))
    try:
        reader = FrontEndManager().load_by_model(path)
        return reader is not None and reader.load(path) is not None
    # Each format's reader has error types of its own.
    except Exception:
        return False
