"""Traces a user's own box decoder, a torch function of the model's outputs, into the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import openvino as ov
import torch
from openvino import opset13

from ovdeploy import journal
from ovdeploy.errors import ExportError, InputError, gist
from ovdeploy.imports import import_named
from ovdeploy.signature import Tensors, format_shape, to_array
from ovdeploy.tasks.decoders import TRACED_OUTPUTS


class OwnDecoder(torch.nn.Module):
    """Wraps the user's box decoder, a function or its name as file.py:function, in a torch module.

    The decoder gets the model's outputs, and must return boxes [batch, anchors, 4] and scores [batch, anchors,
    classes]. A call raises InputError if it fails or returns anything else.
    """

    def __init__(self, function: Callable[..., Any] | str) -> None:
        super().__init__()
        self._is_checked = False
        found = import_named(function) if isinstance(function, str) else function
        self.function = found() if isinstance(found, type) else found
        self.title = function if isinstance(function, str) else getattr(function, "__name__", type(function).__name__)

    def forward(self, *outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        try:
            # Copies, because decoders often write into the head, whose outputs are kept too.
            result = self.function(*(output.clone() for output in outputs))
        except Exception as error:
            raise InputError(
                f"The decoder {self.title} failed with {type(error).__name__}: {gist(error)}. It gets the model's "
                f"outputs by position: {_shapes(outputs)}."
            ) from error
        parts = list(result) if isinstance(result, tuple | list) else [result]
        are_tables = len(parts) == 2 and all(isinstance(part, torch.Tensor) and part.ndim == 3 for part in parts)
        # Only once, since a comparison of sizes while tracing would be taken for a branch of the model.
        if not are_tables or not (self._is_checked or parts[0].shape == (*parts[1].shape[:2], 4)):
            raise InputError(
                f"The decoder {self.title} must return boxes [batch, anchors, 4] and scores [batch, anchors, classes]; "
                f"it returned {_shapes(parts)}."
            )
        self._is_checked = True
        return parts[0].float(), parts[1].float()

    def added_to(self, outputs: Tensors) -> Tensors:
        with torch.no_grad():
            tensors = self(*map(torch.tensor, outputs.values()))
        return outputs | dict(zip(TRACED_OUTPUTS, map(to_array, tensors), strict=True))


def _shapes(parts: Sequence[Any]) -> str:
    return ", ".join(format_shape(part.shape) if hasattr(part, "shape") else type(part).__name__ for part in parts)


def append_decoder(
    decoder: OwnDecoder, model: ov.Model, reference: Callable[[Tensors], Tensors], outputs: Tensors
) -> Callable[[Tensors], Tensors]:
    """Add the user's box decoder to the end of `model`, in place, and return `reference` with the decoder added too.

    `outputs` are the model's outputs for an example, on which the decoder is traced.
    """
    if TRACED_OUTPUTS[0] in outputs:
        raise InputError(
            "The model has a decoder of your own in its graph already. Leave out --decoder, or export the original."
        )
    decoder.added_to(outputs)
    try:
        with journal.quiet():
            example = tuple(map(torch.tensor, outputs.values()))
            graph = ov.convert_model(torch.jit.trace(decoder, example, check_trace=False), example_input=example)
    except Exception as error:
        raise ExportError(f"The decoder {decoder.title} cannot be traced into the graph: {gist(error)}.") from error
    for parameter, result in zip(graph.get_parameters(), model.get_results(), strict=True):
        for target in parameter.output(0).get_target_inputs():
            target.replace_source_output(result.input_value(0))
    model.add_results([opset13.result(result.input_value(0)) for result in graph.get_results()])
    model.validate_nodes_and_infer_types()
    return lambda inputs: decoder.added_to(reference(inputs))
