"""Loads models that were saved with their own code: TorchScript, .pt2 programs, and whole pickled modules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ovdeploy import journal
from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.checkpoints.pt2_screening import find_code
from ovdeploy.errors import InputError, gist
from ovdeploy.imports import searching


def load_torchscript(path: Path) -> TorchModel:
    try:
        with journal.quiet(), path.open("rb") as file:
            module = torch.jit.load(file, map_location="cpu")
    except RuntimeError as error:
        raise InputError(f"{path} cannot be loaded as TorchScript: {gist(error)}.") from error
    for node in module.inlined_graph.nodes():
        # A constant's value; any other input stands for itself.
        arguments = [v.toIValue() if v.node().kind() == "prim::Constant" else v for v in node.inputs()]
        _refuse_training_mode(path, node.kind().partition("::")[2], arguments)
    return TorchModel(module, "TorchScript")


def _refuse_training_mode(path: Path, operator: str, arguments: Sequence[Any]) -> None:
    """Raise InputError if `operator`, with these `arguments`, is a dropout or a batch norm traced in training mode.

    eval() cannot undo that. `path` is the saved program's file, for the message.
    """
    drops = operator.rstrip("_").endswith("dropout") and arguments[2] is True and arguments[1] != 0
    updates_statistics = operator == "batch_norm" and arguments[5] is True and arguments[3] is not None
    if drops or updates_statistics:
        raise InputError(
            f"{path} was saved in training mode, which its {operator} keeps. Call eval() before saving it."
        )


def load_pt2(path: Path, *, trusted: bool) -> TorchModel:
    """Load a .pt2 file of torch.export, with its example inputs and its dynamic axes.

    Raise InputError if it was saved in training mode, or if it is not `trusted` and loading it could run code.
    """
    if not trusted and (found := find_code(path)):
        raise InputError(
            f"{path} holds {found}, which loading could run as code. If you trust it, pass --trust-pickle."
        )
    try:
        with journal.quiet(), path.open("rb") as file:
            program = torch.export.load(file)
            # The guards are Python source from the file; the free axes below say the same.
            module = program.module(check_guards=False)
    except Exception as error:
        raise InputError(f"{path} cannot be loaded by torch.export: {gist(error)}.") from error
    for node in program.graph.nodes:
        if node.op == "call_function":
            _refuse_training_mode(path, str(node.target).removeprefix("aten.").partition(".")[0], node.args)
    values = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    inputs = [values.get(name) for name in program.graph_signature.user_inputs if isinstance(name, str)]
    free_axes = {
        position: tuple(axis for axis, size in enumerate(tensor.shape) if not isinstance(size, int))
        for position, tensor in enumerate(value for value in inputs if isinstance(value, torch.Tensor))
    }
    args, kwargs = program.example_inputs or ((), {})
    example: Any = args
    if kwargs:
        example = (*args, kwargs) if args else kwargs
    metadata = ModelMetadata(example=example or None, free_axes=free_axes, shapes_are_final=True)
    return TorchModel(module, "torch.export", metadata)


def unpickle(path: Path) -> Any:
    """Load a file with torch's full unpickler, which runs any code in it. Use it only on files that the user trusts."""
    try:
        with journal.quiet(), searching(Path.cwd()), searching(path.parent), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=False)
    except Exception as error:
        raise InputError(
            f"Unpickling {path} failed: {gist(error)}. Its classes must be importable; or leave out "
            "--trust-pickle, and name the architecture with --arch."
        ) from error


def unpickle_module(path: Path, key: str) -> TorchModel:
    """Unpickle a file that the user trusts, and return the module that it holds under the dotted `key`."""
    found = unpickle(path)
    path_inside = key.split(".") if key else []
    for part in path_inside:
        found = found[part] if isinstance(found, Mapping) else getattr(found, part)
    return TorchModel(found, type(found).__name__)
