import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openvino as ov
import pytest
from numpy.testing import assert_allclose
from openvino import opset14

import graphs
import served_models
from fake_devices import IRIS
from graphs import ROWS, answers
from ovdeploy import InputError, Predictor
from ovdeploy.runtime import compile_cache, devices

START = """
import json, sys, ovdeploy
print(json.dumps(ovdeploy.Predictor(sys.argv[1], device=sys.argv[2], mode="throughput").settings))
"""


@pytest.fixture
def model():
    return graphs.save_bundle(graphs.linear())


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "latency"},
        {"mode": "throughput"},
        {"mode": "throughput", "streams": 3},
        {"mode": "throughput", "inference_precision": "auto"},
        {"properties": {"PERFORMANCE_HINT": ov.properties.hint.PerformanceMode.THROUGHPUT}},
        {"properties": {"NUM_STREAMS": "AUTO"}},
        {"properties": {"NUM_STREAMS": ov.properties.streams.Num.AUTO}},
    ],
    ids=lambda options: str(options).partition(" object at")[0],
)
def test_a_model_from_the_cache_runs_as_it_was_compiled(gpu, model, options):
    first, second = (Predictor(model, device=gpu.lower(), **options) for _ in range(2))
    assert (first.device, first.settings["cached"]) == (gpu, False)
    assert second.settings == first.settings | {"cached": True}
    assert second._open().parallel_requests == first._open().parallel_requests
    for predictor in (first, second):
        assert_allclose(np.concatenate(list(predictor.map(ROWS[:, None]))), answers(ROWS), atol=0.05)


def test_a_second_process_starts_from_the_cache_with_openvinos_own_streams(gpu, model):
    first = Predictor(model, device=gpu, mode="throughput").settings
    second = json.loads(subprocess.check_output([sys.executable, "-c", START, model, gpu]))
    plain = devices.core().compile_model(graphs.linear(), gpu, {"PERFORMANCE_HINT": "THROUGHPUT"})
    assert second == first | {"cached": True, "inference_precision": "f32"}
    assert second["streams"] == plain.get_property("NUM_STREAMS") > 1


def test_a_lone_request_in_throughput_mode_has_no_batch_to_wait_for(gpu, model):
    def waits(compiled):
        return "AUTO_BATCH_TIMEOUT" in compiled.get_property("SUPPORTED_PROPERTIES")

    assert not waits(Predictor(model, device=gpu, mode="throughput")._open().compiled)
    asked = Predictor(model, device=gpu, mode="throughput", properties={"ALLOW_AUTO_BATCHING": True})
    assert waits(asked._open().compiled)
    assert asked.settings["inference_precision"] == "f32"


def test_a_damaged_cache_entry_is_compiled_again(gpu, model):
    Predictor(model, device=gpu)
    ((entry, size),) = compile_cache.entries_in(compile_cache.chosen_folder())
    entry.write_bytes(entry.read_bytes()[: size // 2])
    assert [Predictor(model, device=gpu).settings["cached"] for _ in range(2)] == [False, True]
    assert not Predictor(model).settings["cached"]


def test_threads_with_batches_of_any_size_get_their_own_answers(gpu, model):
    for _ in ("compiled", "cached"):
        predictor = Predictor(model, device=gpu, mode="throughput")
        batches = [ROWS[start : start + size] for start in range(4) for size in (1, 5, 2)]
        with ThreadPoolExecutor(3) as pool:
            for batch, answer in zip(batches, pool.map(predictor, batches), strict=True):
                assert_allclose(answer, answers(batch), atol=1e-3)


def test_a_stream_may_be_left_half_read(gpu, model):
    predictor = Predictor(model, device=gpu, mode="throughput")
    stream = predictor.map(ROWS[:, None])
    next(stream)
    stream.close()
    assert_allclose(predictor(ROWS[:1]), answers(ROWS[:1]), atol=1e-3)


def test_an_index_outside_a_table_is_refused_from_the_cache_too(gpu):
    lookup = served_models.lookup_bundle("lookup.ov")
    spec = Predictor(lookup).signature.inputs[0]
    good = np.ones([size or 1 for size in spec.shape], spec.dtype)
    for cached in (False, True):
        predictor = Predictor(lookup, device=gpu)
        assert predictor.settings["cached"] == cached
        assert_allclose(predictor(good), Predictor(lookup)(good), atol=1e-3)
        with pytest.raises(InputError, match="index 1,000"):
            predictor(good * 1000)


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_an_int8_bundle_gives_its_labels(gpu, precision):
    if precision == "f16" and "FP16" not in devices.capabilities(gpu):
        with pytest.raises(InputError, match="no f16 arithmetic"):
            Predictor(graphs.COLOURS, device=gpu, inference_precision=precision)
        return
    predictor = Predictor(graphs.COLOURS, device=gpu, inference_precision=precision)
    assert predictor.settings["inference_precision"] == precision
    assert [p.label for p in predictor.predict_many(map(graphs.plain_colour, range(3)))] == ["red", "green", "blue"]


def test_each_name_finds_it(gpu, model):
    names = ["Auto", "auto:gpu, cpu"] + ["iGPU"] * devices.is_integrated(gpu) + ["GPU.0"] * (gpu == "GPU")
    assert {devices.kind_of(Predictor(model, device=name).device) for name in names} == {"GPU"}
    with pytest.raises(InputError, match=rf"no device 'GPU\.9' here.*{gpu} \("):
        Predictor(model, device="GPU.9")


def test_the_cpus_settings_are_refused_unless_the_cpu_may_be_used(gpu, model):
    with pytest.raises(InputError, match="threads and pinning are for the CPU"):
        Predictor(model, device=gpu, threads=1)
    settings = Predictor(model, device=gpu, fallback=True, threads=1).settings
    assert (settings["device"], settings["threads"], settings["pinning"]) == (gpu, None, None)


def test_a_model_that_it_refuses_goes_to_the_cpu_only_when_that_is_allowed(gpu, cli, caplog):
    inverse = graphs.save_bundle(graphs.graph(opset14.inverse, (1, 2, 2)))
    with pytest.raises(InputError, match=f"cannot compile the model for {gpu}"):
        Predictor(inverse, device=gpu)
    for options in ({"device": gpu, "fallback": True}, {"device": "AUTO"}):
        predictor = Predictor(inverse, threads=1, **options)
        assert (predictor.device, predictor.settings["threads"]) == ("CPU", 1)
        assert_allclose(predictor(np.eye(2, dtype="f")[None] * 2), np.eye(2)[None] / 2)
    assert f"Skipping {gpu}" in caplog.text
    outcome = cli("benchmark", inverse, "--device", "AUTO", "--tune", "--profile", "--seconds", 0.05, "--json")
    assert [row["device"] for row in outcome.json["results"]] == ["CPU"]


def test_the_fake_gpu_answers_as_the_real_one_does(gpu):
    for name, value in IRIS.properties.items():
        assert type(devices.core().get_property(gpu, name)) is type(value)
    assert {"FP32", "EXPORT_IMPORT"} <= set(devices.capabilities(gpu)) & set(IRIS.capabilities)
