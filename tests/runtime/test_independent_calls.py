"""No call may leave a trace in the calls after it."""

import numpy as np
import openvino as ov
import pytest
from openvino import opset13 as ops

import ovdeploy


def ramp(length):
    return np.arange(length, dtype=np.float32)[None]


@pytest.mark.parametrize("mode", ["latency", "throughput"])
def test_good_inputs_are_answered_after_one_that_the_graph_cannot_reshape(mode):
    x = ops.parameter([1, -1], np.float32)
    rows = ops.reshape(ops.cum_sum(x, np.int64(1)), [-1, 4], False)
    ov.save_model(ov.Model([ops.reduce_sum(rows, [1])], [x]), "m.xml")
    for is_cached in (False, True):
        predictor = ovdeploy.Predictor("m.xml", mode=mode, cache="cache")
        assert predictor.settings["cached"] is is_cached
        for run in (predictor, lambda x, predictor=predictor: next(predictor.map([x]))):
            for _ in range(3):
                assert run(ramp(8)).tolist() == [10, 74]
                with pytest.raises(ovdeploy.InputError, match="cannot run"):
                    run(ramp(7))


def test_an_empty_input_is_not_answered_with_the_last_callers_numbers():
    x = ops.parameter([1, -1], np.float32)
    ov.save_model(ov.Model([ops.gather(x, 0, 1)], [x]), "m.xml")
    predictor = ovdeploy.Predictor("m.xml")
    assert predictor(ramp(3) + 7).tolist() == [7]
    for _ in range(2):
        with pytest.raises(ovdeploy.InputError, match="is empty"):
            predictor(ramp(0))


def test_a_model_that_remembers_its_last_call_is_refused():
    x = ops.parameter([1, 2], np.float32)
    total = ops.add(x, ops.read_value(np.zeros((1, 2), np.float32), "total"))
    ov.save_model(ov.Model([ops.result(total)], [ops.assign(total, "total")], [x]), "m.xml")
    with pytest.raises(ovdeploy.InputError, match="keeps a state"):
        ovdeploy.Predictor("m.xml")
