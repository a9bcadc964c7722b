"""Replaces NNCF's and torch.ao's quantizers with modules that both ONNX exporters write as standard Q/DQ pairs.

NNCF's own export needs the legacy exporter, and leaves the graph in float on the direct route.
"""

from __future__ import annotations

from ovdeploy.checkpoints.loading import copy_module
from ovdeploy.checkpoints.nncf_internals import quantizer_grid, quantizers
from ovdeploy.checkpoints.torch_internals import uses_torch_ao
from ovdeploy.exporting.flattening import FlatModule
from ovdeploy.exporting.qdq_pairs import Grid, QdqPair
from ovdeploy.signature import Tensors


def with_qdq_pairs(flat: FlatModule, example: Tensors) -> FlatModule:
    """Return a copy of the model in which each quantizer is a module that exports as QuantizeLinear and
    DequantizeLinear.

    The copy is run on `example`, which clips its weights to the quantizers' ranges. A model without quantizers is
    returned as it is.
    """
    is_ao = uses_torch_ao(flat.inner)
    if not is_ao and not quantizers(flat.inner):
        return flat
    exportable = copy_module(flat.inner)
    for name, quantizer in quantizers(exportable).items():
        parent, _, child = name.rpartition(".")
        pair = QdqPair(Grid(*quantizer_grid(quantizer)), len(quantizer.scale_shape))
        exportable.get_submodule(parent).add_module(child, pair)
    flat = flat.with_inner(exportable)
    if is_ao:
        from ovdeploy.exporting.ao_quantized import replace_fake_quantizers

        replace_fake_quantizers(flat, example)
    # The first call cuts the weights.
    flat.run(example)
    return flat
