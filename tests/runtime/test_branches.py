"""The results of branches and loops must survive the first call with a larger input."""

import numpy as np
import openvino as ov
import pytest
from openvino import opset13 as ops

import ovdeploy
from ovdeploy.bundle.branch_safety import with_safe_branches
from ovdeploy.bundle.publishing import save_ir


def rows():
    return ops.parameter([-1, 4], np.float32)


def beside_other_work(result, x):
    """Twice the result, from a graph whose later tensors could take its memory."""
    wide = ops.softmax(ops.concat([x, x], 1), 1)
    return [ops.multiply(result, np.float32(2)), ops.reduce_sum(wide, [0, 1])]


def branch(x, then=ops.relu):
    node = ops.if_op(ops.greater(ops.reduce_max(x, [0, 1]), np.float32(0)).output(0))
    given = rows(), rows()
    results = ops.result(then(given[0])), ops.result(ops.negative(given[1]))
    node.set_then_body(ov.Model([results[0]], [given[0]]))
    node.set_else_body(ov.Model([results[1]], [given[1]]))
    node.set_input(x.output(0), *given)
    return node.set_output(*results)


def nested(x):
    def inner(given):
        doubled, total = beside_other_work(branch(given), given)
        return ops.minimum(ops.divide(doubled, np.float32(2)), total)

    return branch(x, inner)


def loop(x):
    node = ops.loop(ops.constant(np.int64(3)), ops.constant(np.True_))
    given = rows()
    goes_on, result = ops.result(ops.constant(np.True_)), ops.result(ops.relu(given))
    node.set_function(ov.Model([goes_on, result], [given]))
    node.set_special_body_ports([-1, 0])
    node.set_merged_input(given, x.output(0), result.output(0))
    return node.get_iter_value(result.output(0), -1)


@pytest.mark.parametrize("kind", [branch, nested, loop])
@pytest.mark.parametrize("is_ours", [True, False], ids=["our file in plain OpenVINO", "another's file in a Predictor"])
def test_each_larger_input_gets_its_own_answer(kind, is_ours, tmp_path):
    x = rows()
    model = ov.Model(beside_other_work(kind(x), x), [x])
    if is_ours:
        file = save_ir(model, tmp_path)
        saved = ov.Core().read_model(file)
        assert with_safe_branches(saved) is saved
        run = ov.compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    else:
        ov.save_model(model, tmp_path / "m.xml", compress_to_fp16=False)
        run = ovdeploy.Predictor(tmp_path / "m.xml").run
    for count in (2, 3, 9, 40, 1000):
        values = np.random.default_rng(count).random((count, 4), np.float32)
        np.testing.assert_allclose(next(iter(run(values).values())), 2 * values, rtol=1e-6)
