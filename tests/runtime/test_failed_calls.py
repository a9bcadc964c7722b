"""A call that fails inside OpenVINO must leave no trace in the calls after it."""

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
