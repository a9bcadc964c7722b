"""Gives a graph's inputs and outputs types that NumPy has."""

from __future__ import annotations

import openvino as ov
from openvino.preprocess import PrePostProcessor


def with_numpy_types(model: ov.Model) -> ov.Model:
    """Return the graph with a conversion at each input and output of a type that NumPy lacks, changing it in place.

    OpenVINO hands over the bits of such a tensor under another type: those of BF16 as float16, for one.
    """
    inputs = {n: kind for n, port in enumerate(model.inputs) if (kind := _wider_type(port.element_type))}
    outputs = {n: kind for n, port in enumerate(model.outputs) if (kind := _wider_type(port.element_type))}
    if not inputs and not outputs:
        return model
    steps = PrePostProcessor(model)
    for index, kind in inputs.items():
        steps.input(index).tensor().set_element_type(kind)
    for index, kind in outputs.items():
        steps.output(index).tensor().set_element_type(kind)
    return steps.build()


def _wider_type(kind: ov.Type) -> ov.Type | None:
    """Return a type of NumPy's that holds every value of `kind`, or None if NumPy has `kind` itself."""
    if kind.is_dynamic() or kind in (ov.Type.f16, ov.Type.f32, ov.Type.f64):
        return None
    if kind.is_real():
        return ov.Type.f32
    return ov.Type.i8 if kind.bitwidth < 8 else None
