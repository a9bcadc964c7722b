import numpy as np
import openvino as ov
import pytest
from openvino import opset13

from ovdeploy.graph.tables import with_rows_scaled_after_lookup
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.signature import Signature

INTEGERS = np.random.default_rng(0).integers(-127, 128, (50, 8)).astype(np.int8)


def lookup(scales, axis):
    """The quantizer makes it a quantized model, for which the CPU plugin has its own rules."""
    ids = opset13.parameter([-1, -1], np.int64, name="ids")
    table = opset13.multiply(opset13.convert(opset13.constant(INTEGERS), np.float32), scales)
    rows = opset13.gather(table, ids, np.int64(axis))
    quantized = opset13.fake_quantize(rows, *map(np.float32, (0, 255, 0, 255)), 256)
    return ov.Model([rows, quantized], [ids])


@pytest.mark.parametrize(("shape", "axis"), [((50, 1), 0), ((1, 8), 0), ((50, 1), 1)])
def test_a_lookup_gives_the_same_values_and_only_scaled_rows_are_rewritten(shape, axis):
    scales, ids = np.random.default_rng(1).random(shape, np.float32), np.array([[0, 7, 3], [5, 5, -1]])
    graph = lookup(scales, axis)
    engine = Engine(graph, Signature.of(graph), Settings())
    np.testing.assert_array_equal(engine.in_order(ids)[0], (INTEGERS * scales).take(ids, axis))
    assert (with_rows_scaled_after_lookup(graph) is not graph) == ((shape, axis) == ((50, 1), 0))


def test_the_compiled_model_holds_its_table_as_integers():
    graph = lookup(np.full((50, 1), 0.5, np.float32), 0)
    kernels = Engine(graph, Signature.of(graph), Settings()).compiled.get_runtime_model().get_ops()
    outputs = [port for kernel in kernels for port in kernel.outputs()]
    assert {port.element_type for port in outputs if port.partial_shape == ov.PartialShape([50, 8])} == {ov.Type.i8}
    assert sum(node.get_type_name() == "Gather" for node in graph.get_ops()) == 1
