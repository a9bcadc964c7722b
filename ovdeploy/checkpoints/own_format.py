"""Writes and reads ovdeploy's own checkpoint: one safetensors file with JSON in its header (see docs/formats.md)."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ovdeploy.bundle.folder import StrPath
from ovdeploy.bundle.manifest import library_versions
from ovdeploy.bundle.publishing import write_file
from ovdeploy.checkpoints.file_names import without_file_names, without_local_folder
from ovdeploy.checkpoints.metadata import Arguments, ModelMetadata
from ovdeploy.checkpoints.migration import migrated
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.checkpoints.nncf_internals import nncf_config_of
from ovdeploy.checkpoints.sizes import layer_sizes
from ovdeploy.checkpoints.stand_ins import stand_in_for
from ovdeploy.checkpoints.trees import flatten, unflatten
from ovdeploy.errors import InputError, gist
from ovdeploy.modalities.base import modality_from_json
from ovdeploy.modalities.text import TOKENIZER_FILE
from ovdeploy.results import jsonable, with_tuples
from ovdeploy.tasks.decoders import Decoder
from ovdeploy.version import __version__

FORMAT_VERSION = 1
HEADER_KEY = "ovdeploy"
SUFFIX = ".safetensors"
# No name in a state dict begins with a dot.
_NOT_WEIGHTS = ".ovdeploy/"
_INPUT_FIELDS = ("labels", "label_ids", "task", "outputs", "input_names", "output_range", "original", "similarity")


@dataclass(frozen=True)
class Stored:
    """Everything but the weights in a checkpoint that ovdeploy wrote.

    That is how to build the model again, its metadata, the settings that made it, and any state to resume training.
    """

    architecture: str
    arguments: Mapping[str, Any] | None
    sizes: Mapping[str, Mapping[str, Any]] = field(repr=False)
    nncf_config: Mapping[str, Any] | None = field(repr=False)
    metadata: ModelMetadata = field(repr=False)
    recipe: Mapping[str, Any]
    versions: Mapping[str, str]
    training: Any = field(repr=False)
    # The state dict's entries that are not tensors.
    extra_state: Mapping[str, Any] = field(repr=False)


def write_checkpoint(
    path: StrPath, model: TorchModel, recipe: Mapping[str, Any] | None = None, training: Any = None
) -> Path:
    """Write the model as a .safetensors checkpoint in ovdeploy's own format, and return its path.

    `recipe` holds the settings that made the model, and `training` any state to resume from. No sample of the user's
    data and no file's name is stored. Raise InputError if a file that ovdeploy did not write is in the way.
    """
    if Path(path).is_file() and not is_own_checkpoint(Path(path)):
        raise InputError(f"{path} exists, and ovdeploy did not write it. Move it, or choose another name.")
    state = model.module.state_dict()
    weights = {name: item for name, item in state.items() if isinstance(item, torch.Tensor)}
    stored = Stored(
        architecture=model.architecture,
        arguments=model.arguments,
        sizes=layer_sizes(model.module),
        nncf_config=nncf_config_of(model.module),
        metadata=model.metadata,
        recipe=recipe or {},
        versions=library_versions(["torch", "nncf", "openvino"]),
        training=training,
        extra_state={name: item for name, item in state.items() if name not in weights},
    )
    write_stored(path, weights, stored)
    return Path(path)


def write_stored(path: StrPath, weights: Mapping[str, torch.Tensor], stored: Stored) -> None:
    """Write a checkpoint file from its two parts: the weights, and everything that is stored beside them."""
    from safetensors.torch import save

    tensors = dict(weights)
    extra_state = {}
    for name, item in stored.extra_state.items():
        try:
            extra_state[name] = flatten(item, tensors, _NOT_WEIGHTS)
        except InputError as error:
            raise InputError(f"{name}, from the module's get_extra_state, cannot be saved. {error}") from error
    header = {
        "format_version": FORMAT_VERSION,
        "architecture": stored.architecture,
        "arguments": without_local_folder(stored.arguments),
        "sizes": stored.sizes,
        "extra_state": extra_state,
        "nncf_config": stored.nncf_config,
        "inputs": _inputs(stored.metadata, tensors),
        "recipe": without_file_names(stored.recipe),
        "versions": stored.versions,
        "training": flatten(stored.training, tensors, _NOT_WEIGHTS),
    }
    # Copies, because safetensors refuses tensors that share memory.
    apart = {n: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for n, t in tensors.items()}
    write_file(path, save(apart, {HEADER_KEY: json.dumps(jsonable(header))}))


def _inputs(metadata: ModelMetadata, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Return the header's description of the model's inputs and task, and add the example's tensors to `tensors`."""
    example = metadata.example
    if example is not None and not metadata.example_is_made_up:
        # Where there is no stand-in, export asks for an example again.
        example = stand_in_for(example)
    return {
        **{name: getattr(metadata, name) for name in (*_INPUT_FIELDS, "preprocessing", "decoder")},
        "tokenizer_json": metadata.files.get(TOKENIZER_FILE, b"").decode() or None,
        "files": {name: content.hex() for name, content in metadata.files.items() if name != TOKENIZER_FILE},
        "free_axes": list(metadata.free_axes.items()),
        "example": None if example is None else flatten(tuple(example), tensors, _NOT_WEIGHTS),
        "example_is_made_up": example is not None,
    }


def is_own_checkpoint(path: Path) -> bool:
    """Return whether the file is a checkpoint that ovdeploy wrote, and that no other tool has saved again."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            return HEADER_KEY in (file.metadata() or {})
    except (SafetensorError, OSError):
        return False


def parse_checkpoint(
    path: Path, header: str, tensors: Mapping[str, torch.Tensor]
) -> tuple[dict[str, torch.Tensor], Stored]:
    """Split one of ovdeploy's checkpoints into the model's weights and everything that is stored beside them."""
    try:
        stored = json.loads(header)
        if (version := stored["format_version"]) <= FORMAT_VERSION:
            stored = migrated(stored)
            weights = {name: tensor for name, tensor in tensors.items() if not name.startswith(_NOT_WEIGHTS)}
            return weights, Stored(
                architecture=str(stored["architecture"]),
                arguments=None if stored["arguments"] is None else dict(stored["arguments"]),
                sizes={name: dict(sizes) for name, sizes in stored["sizes"].items()},
                nncf_config=stored["nncf_config"],
                metadata=_metadata(stored["inputs"], tensors),
                recipe=dict(stored["recipe"]),
                versions=dict(stored["versions"]),
                training=unflatten(stored["training"], tensors),
                extra_state={n: unflatten(item, tensors) for n, item in stored["extra_state"].items()},
            )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else gist(error)
        raise InputError(f"The header of {path} is damaged: {problem}. Copy the file again.") from error
    raise InputError(
        f"{path} has format version {version}, and ovdeploy {__version__} reads up to {FORMAT_VERSION}. "
        "Upgrade ovdeploy to open it."
    )


def _metadata(stored: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> ModelMetadata:
    example = unflatten(stored["example"], tensors)
    files = {name: bytes.fromhex(content) for name, content in stored["files"].items()}
    decoder = stored["decoder"]
    return ModelMetadata(
        files=files | ({TOKENIZER_FILE: stored["tokenizer_json"].encode()} if stored["tokenizer_json"] else {}),
        preprocessing=stored["preprocessing"] and modality_from_json(stored["preprocessing"]),
        guessed=False,
        decoder=Decoder(**with_tuples(decoder)) if isinstance(decoder, dict) else decoder,
        example=example and Arguments(*example),
        example_is_made_up=stored["example_is_made_up"],
        free_axes={position: tuple(axes) for position, axes in stored["free_axes"]},
        **with_tuples({name: stored[name] for name in _INPUT_FIELDS}),
    )
