"""Tells a model file's format from its content, whatever its extension."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Literal

from ovdeploy.errors import InputError, first_few, reject_lfs_pointer

Format = Literal["pickle", "safetensors", "torchscript", "pt2"]
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model"
_KERAS = "a Keras model. Save it with model.export(FOLDER), and pass that folder"
_ORIGINAL = "which OpenVINO cannot read. Pass the model that it was made from"
# What a file of another kind is, and what to do. Each is known by the bytes at a place in its start.
_BY_CONTENT = {
    (4, b"TFL3"): "a TFLite model. Give it a name that ends in .tflite",
    (0, b"\x89HDF"): f"an HDF5 file, such as {_KERAS}",
    (0, b"GGUF"): "a GGUF language model, which ovdeploy does not take. Run it with OpenVINO GenAI",
    (0, b"\x1f\x8b"): "packed with gzip. Unpack it, and pass the model in it",
    (4, b"ORTM"): f"in ONNX Runtime's own format, {_ORIGINAL}",
    (4, b"ET1"): f"an ExecuTorch program, {_ORIGINAL}",
    (0, b"ftrt"): f"a TensorRT engine, {_ORIGINAL}",
    (0, b"ptrt"): f"a TensorRT engine, {_ORIGINAL}",
}
_BY_ENDING = {
    ".keras": _KERAS,
    ".mlmodel": f"a Core ML model, {_ORIGINAL}",
    ".mlpackage": f"a Core ML model, {_ORIGINAL}",
    ".engine": f"a TensorRT engine, {_ORIGINAL}",
    ".blob": "a model that was compiled for one device. Pass the model that it was made from",
    ".nemo": "a NeMo model. Export it to ONNX with NeMo, and pass that file",
    ".joblib": "a joblib file, as of a scikit-learn model. Convert a linear model or an MLP with skl2onnx",
    **dict.fromkeys((".npz", ".npy"), "NumPy's arrays, which hold no graph. If it is data, pass it as --data"),
    ".msgpack": "Flax's weights. Pass the model's PyTorch weights, or convert it to ONNX",
    ".task": "a MediaPipe task. Unzip it, and pass one of its .tflite files",
    ".pdiparams": "PaddlePaddle's weights. Pass the .pdmodel beside them, or convert the model with paddle2onnx",
    ".pdparams": "PaddlePaddle's weights. Convert the model with paddle2onnx",
    ".caffemodel": "a Caffe model, which OpenVINO no longer reads. Convert it to ONNX",
    **dict.fromkeys((".meta", ".pbtxt"), "a TensorFlow graph. Convert it with OpenVINO's ovc, and pass the .xml"),
}
_MODEL_ENDINGS = (".onnx", ".xml", ".tflite", ".pt", ".pth", ".ckpt", ".safetensors")


def detect_format(path: Path) -> Format:
    """Return the format of a torch model's file. Raise InputError if it is missing, empty, cut short or a folder."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.suffix.lower() in _BY_ENDING:
        raise InputError(f"{path} is {_BY_ENDING[path.suffix.lower()]}.")
    if any(path.glob(f"{ADAPTER_WEIGHTS}.*")):
        raise InputError(
            f"{path} holds a LoRA or other PEFT adapter, but not its {ADAPTER_CONFIG}. Copy the whole folder."
        )
    if path.is_dir():
        raise InputError(
            f"{path} is a folder, but not a bundle (no manifest.json) or a Hugging Face model (no config.json)."
        )
    reject_lfs_pointer(path)
    with path.open("rb") as file:
        start = file.read(16)
    if not start:
        raise InputError(f"{path} is empty (0 bytes). Save or copy it again.")
    if start[8:9] == b"{" and not any(start[4:8]):
        return "safetensors"
    for (place, mark), what in _BY_CONTENT.items():
        if start.startswith(mark, place):
            raise InputError(f"{path} is {what}.")
    # The field of the format's version, and then that of the producer's name. No pickle starts so.
    if start[:1] == b"\x08" and start[2:3] == b"\x12":
        raise InputError(f"{path} looks like an ONNX model. Give it a name that ends in .onnx.")
    if not start.startswith(b"PK"):
        return "pickle"
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is cut short or damaged: its zip index is missing. Copy it again.") from error
    names = {name.partition("/")[2] for name in members} | set(members)
    if names & {"archive_format", "serialized_exported_program.json"}:
        return "pt2"
    if "data.pkl" not in names and (packed := [name for name in members if name.endswith(_MODEL_ENDINGS)]):
        raise InputError(f"{path} is a zip archive. Unpack it, and pass the model in it: {first_few(packed)}.")
    return "torchscript" if "constants.pkl" in names else "pickle"
