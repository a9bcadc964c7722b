import os
import pickle

import pytest
from numpy.testing import assert_allclose

import graphs
from graphs import ROWS, answers
from ovdeploy import Predictor


def test_it_pickles_as_its_path_and_options(tmp_path, monkeypatch):
    stored = pickle.dumps(Predictor(graphs.save_bundle(graphs.linear()), mode="throughput", threads=1))
    assert graphs.weights().tobytes()[:16] not in stored
    monkeypatch.chdir(tmp_path.parent)
    copy = pickle.loads(stored)
    assert copy.signature.inputs[0].name == "x"
    assert (copy.settings["mode"], copy.settings["threads"]) == ("throughput", 1)
    assert_allclose(copy(ROWS), answers(ROWS), atol=1e-4)


def test_it_works_under_spawn_and_a_forked_pool_raises(script):
    program = """
        import multiprocessing, sys, ovdeploy
        from PIL import Image

        if __name__ == "__main__":
            predictor, images = ovdeploy.Predictor(sys.argv[1]), [Image.new("RGB", (9, 9), "lime")]
            for method in sorted({"spawn", "fork"} & set(multiprocessing.get_all_start_methods()), reverse=True):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    try:
                        print(pool.map(predictor.predict, images)[0].label)
                    except ovdeploy.OvdeployError as error:
                        print(error)
    """
    spawned, *forked = script(program, graphs.COLOURS)
    assert spawned == "green"
    assert ["'spawn' start method" in line for line in forked] == [True] * hasattr(os, "fork")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_after_a_fork_every_use_raises_and_the_child_can_exit(script):
    program = """
        import os, signal, sys, numpy as np, ovdeploy
        predictor, x = ovdeploy.Predictor(sys.argv[1], mode="throughput"), np.ones((1, 8), np.float32)
        under_way = predictor.map([x] * 9)
        next(under_way)
        if os.fork() == 0:
            signal.alarm(60)
            uses = [lambda: predictor(x), lambda: list(predictor.map([x])), lambda: list(under_way)]
            for use in [*uses, lambda: predictor(x.repeat(2, 0)), lambda: ovdeploy.Predictor(sys.argv[1])]:
                try:
                    use()
                except ovdeploy.OvdeployError as error:
                    print("fork" in str(error))
            predictor.close()
            sys.exit(0)
        print(os.wait()[1], len(list(under_way)))
    """
    assert script(program, graphs.save_bundle(graphs.linear())) == ["True"] * 5 + ["0 8"]


def test_exit_with_work_pending_is_clean(script):
    program = """
        import sys, threading, numpy as np, ovdeploy
        predictor, x = ovdeploy.Predictor(sys.argv[1], mode="throughput"), np.ones((300, 3, 4, 4), np.float32)
        busy = threading.Barrier(4, timeout=60)

        def serve():
            predictor(x)
            busy.wait()
            while True:
                predictor(x)
                list(predictor.map([x]))

        for _ in range(3):
            threading.Thread(target=serve, daemon=True).start()
        busy.wait()
        abandoned = predictor.map([x] * 9)
        print(len(next(abandoned)))
    """
    assert script(program, graphs.COLOURS) == ["300"]


def test_a_thread_that_outlives_the_main_one_can_load_and_predict(script):
    program = """
        import sys, threading, ovdeploy
        from PIL import Image

        def work():
            threading.main_thread().join()
            predictor = ovdeploy.Predictor(sys.argv[1])
            print(predictor.settings["cached"], *(one.label for one in predictor.predict_many(["red.png"] * 2)))

        Image.new("RGB", (9, 9), "red").save("red.png")
        import ovdeploy.runtime

        ovdeploy.runtime.predictor.PHOTO_BYTES = 0
        ovdeploy.runtime.devices.usable_cpus = lambda: 8
        ovdeploy.Predictor(sys.argv[1])
        threading.Thread(target=work).start()
    """
    assert script(program, graphs.COLOURS) == ["True red red"]


def test_without_torch_as_module_says_what_it_needs(script):
    program = """
        import sys, ovdeploy
        sys.modules["torch"] = None
        try:
            ovdeploy.Predictor(sys.argv[1]).as_module()
        except ovdeploy.InputError as error:
            print(error)
    """
    assert script(program, graphs.COLOURS)[0].startswith("as_module() needs torch")


def test_a_residual_mlp_does_not_end_the_process_that_compiles_it(script):
    done = script("""
        import numpy as np
        import openvino as ov
        from openvino import opset13 as ops
        from ovdeploy import Predictor

        weights = np.random.default_rng(0).normal(0, 0.2, (5, 16, 16)).astype("f")
        wanted = row = np.ones((1, 16), "f")
        x = given = ops.parameter([1, 16], np.float32)
        for first, second in (weights[:2], weights[2:4]):
            hidden = ops.relu(ops.add(ops.matmul(x, first, False, True), first[:1]))
            x = ops.add(x, ops.add(ops.matmul(hidden, second, False, True), second[:1]))
            wanted = wanted + (wanted @ first.T + first[:1]).clip(0) @ second.T + second[:1]
        ov.save_model(ov.Model([ops.matmul(x, weights[4], False, True)], [given]), "mlp.xml", compress_to_fp16=False)
        for options in ({"threads": 1}, {"threads": 1}, {"mode": "throughput"}):
            got = Predictor("mlp.xml", inference_precision="f32", **options)(row)
            print(np.allclose(got, wanted @ weights[4].T, atol=1e-4))
    """)
    assert done == ["True"] * 3
