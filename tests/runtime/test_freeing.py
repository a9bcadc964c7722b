import gc
import weakref

import numpy as np

import tiny
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.loading import LoadedModel


def test_a_dropped_model_is_freed_without_a_collection(bundle):
    engine = LoadedModel.load(bundle, Settings("CPU", "throughput")).engine
    list(engine.map([np.zeros(tiny.SHAPE, np.float32)] * 4))
    request = weakref.ref(engine._pool.idle[0])
    gc.disable()
    try:
        del engine
        assert request() is None
    finally:
        gc.enable()
