"""Finds a checkpoint's architecture when none is named. Only library models are ever built this way."""

from __future__ import annotations

import importlib.util
import re
from types import ModuleType

import torch

from ovdeploy import journal
from ovdeploy.checkpoints import timm_models, torchvision_models
from ovdeploy.checkpoints.architectures import ARCH_FORMS, build_architecture
from ovdeploy.checkpoints.fitting import innermost, load_strictly
from ovdeploy.checkpoints.reading import Checkpoint, Weights
from ovdeploy.errors import InputError, first_few
from ovdeploy.modalities.base import image_steps_of

_NAMING_KEY = re.compile(r"(^|\.)(arch|architecture|model|model_name|backbone|net)$")


def recognise(checkpoint: Checkpoint, weights: Weights, pickled: str | None) -> str:
    """Return the torchvision or timm architecture that the weights fit, in the form of --arch, or raise InputError.

    `pickled` names the class of a whole module in the file, for the error's advice.
    """
    libraries: dict[str, ModuleType] = {"torchvision": torchvision_models}
    if importlib.util.find_spec("timm"):
        libraries["timm"] = timm_models
    named = {key: v for key, v in checkpoint.metadata.items() if _NAMING_KEY.search(key) and isinstance(v, str)}
    with journal.progress("Recognising the architecture"):
        for key, name in named.items():
            for library, models in libraries.items():
                with journal.quiet():
                    fitting = models.fitting_arguments(name.removeprefix(f"{library}:"), innermost(weights))
                if fitting is not None:
                    spec = f"{library}:{name.removeprefix(f'{library}:')}"
                    journal.assume(f"the architecture is {spec}, as the checkpoint's '{key}' says")
                    return spec
        for library, models in libraries.items():
            with journal.quiet():
                specs = [f"{library}:{name}" for name in models.recognise(weights)]
            if len(specs) > 1 and not _compute_alike(specs, weights):
                raise InputError(
                    f"The weights in {checkpoint.path} fit {len(specs)} architectures that compute different "
                    f"things: {first_few(specs, 12)}. Choose one with --arch."
                )
            if specs:
                journal.assume(f"the architecture is {specs[0]}, from the names and shapes of the weights")
                return specs[0]
    trust = f" If you trust the file, --trust-pickle loads the {pickled} pickled in it." if pickled else ""
    raise InputError(
        f"The weights in {checkpoint.path} ({first_few(weights, 3)}) fit no model of "
        f"{' or '.join(libraries)}. Name the architecture with --arch: {ARCH_FORMS}. For your own class, that is "
        f"like: --arch net.py:Net --input-shape 1,3,224,224.{trust}"
    )


def _compute_alike(specs: list[str], weights: Weights) -> bool:
    """Return whether the architectures in `specs` are interchangeable for these weights.

    Each is built, loaded and run on one random image. All must have the same preprocessing and give the same output.
    """
    first = None
    for spec in specs:
        model = build_architecture(spec, {}, weights)
        load_strictly(model.module, innermost(weights), spec)
        images = image_steps_of(model.metadata.preprocessing)
        assert images and images.size
        batch = torch.randn(1, images.channels, *images.size, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            output = model.module.eval()(batch)
        if first is None:
            first = (images, output)
        first_images, first_output = first
        if images != first_images or not torch.allclose(output, first_output, rtol=1e-4, atol=0):
            return False
    return True
