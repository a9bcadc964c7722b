"""Wraps a Predictor as a torch module. This file is imported only by `Predictor.as_module`."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ovdeploy.errors import InputError
from ovdeploy.signature import Tensors
from ovdeploy.tasks.heads import has_decoded_boxes

if TYPE_CHECKING:
    import torch

    from ovdeploy.runtime.predictor import Predictor
else:
    # By name, since torch is the caller's dependency and not the runtime's.
    try:
        torch = importlib.import_module("torch")
    except ModuleNotFoundError as error:
        raise InputError("as_module() needs torch, which is not installed. Call the Predictor itself.") from error


class NamedOutputs(dict[str, Any]):
    """A dict of outputs that can be read as `.logits`, `["logits"]` or `[0]`, as those of transformers can."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The model has no output '{name}'; it has {', '.join(self)}.")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, str):
            raise KeyError(key)
        return tuple(self.values())[key]


class PredictorModule(torch.nn.Module):
    """A torch module that runs a Predictor, and gives its outputs in the form that the torch model gave them."""

    def __init__(self, predictor: Predictor, *, from_torch: bool) -> None:
        super().__init__()
        self.predictor = predictor
        self._from_torch = from_torch
        # Evaluation code often asks next(model.parameters()).device. Outputs go to this device.
        self.placement = torch.nn.Parameter(torch.empty(0), requires_grad=False)
        self.eval()

    def forward(self, *inputs: Any, **named: Any) -> Any:
        names = [spec.name for spec in self.predictor.signature.outputs]
        if has_decoded_boxes(names) and len(inputs) == 1 and not self.predictor.signature.batched:
            return list(self._each_image(inputs[0]))
        # A transformers evaluation loop passes these with every batch.
        unused = {"labels", "return_dict"} - {spec.name for spec in self.predictor.signature.inputs}
        named = {name: value for name, value in named.items() if name not in unused}
        outputs = self._as_torch(self.predictor.run(*inputs, **named))
        # Export calls a bare tensor "output", and those of a tuple "output_0", "output_1" and so on.
        if len(names) == 1 and (names[0] == "output" or not self._from_torch):
            return outputs[names[0]]
        return tuple(outputs.values()) if all(re.fullmatch(r"output_\d+", name) for name in names) else outputs

    def _each_image(self, images: Any) -> Iterator[NamedOutputs]:
        """Run the model on each image of a list, and yield a dict for each, as torchvision's detectors do."""
        has_batch_axis = len(self.predictor.signature.inputs[0].shape) == 4
        for image in images:
            yield self._as_torch(self.predictor.run(image[None] if has_batch_axis else image))

    def _as_torch(self, outputs: Tensors) -> NamedOutputs:
        device = self.placement.device
        return NamedOutputs({name: torch.from_numpy(array).to(device) for name, array in outputs.items()})
