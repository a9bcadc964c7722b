import asyncio
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openvino as ov
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from openvino import opset13
from PIL import Image

import graphs
from fake_devices import FakeCore
from graphs import ROWS, answers
from ovdeploy import Bundle, InputError, Predictor
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.openvino_internals import native_infer
from ovdeploy.runtime import predictor as predictor_module
from ovdeploy.runtime.devices import Settings, core
from ovdeploy.runtime.infer_requests import InferRequest
from ovdeploy.runtime.loading import Loader
from ovdeploy.runtime.read_ahead import read_ahead


@pytest.mark.parametrize("mode", ["latency", "throughput"])
def test_threads_with_mixed_batch_sizes_and_streams_get_their_own_answers(mode):
    predictor = Predictor(graphs.save_bundle(graphs.linear()), mode=mode)

    def work(seed):
        rng = np.random.default_rng(seed)
        inputs = [rng.standard_normal((1 + number % 3, 8), np.float32) for number in range(200)]
        outputs = predictor.map(inputs) if seed % 2 else map(predictor, inputs)
        assert_allclose(np.concatenate(list(outputs)), answers(np.concatenate(inputs)), atol=1e-4)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_free_batch_is_compiled_at_one_size_and_once_more_for_all_others(monkeypatch):
    fake = FakeCore(monkeypatch, {})
    predictor = Predictor(graphs.save_bundle(graphs.linear()), batch=4)
    counts = []
    for size in (4, 4, 1, 12, 4):
        assert_allclose(predictor(ROWS[:size]), answers(ROWS[:size]), atol=1e-4)
        counts.append(len(fake.compiled))
    assert counts == [1, 1, 2, 2, 2]


def test_a_free_batch_that_cannot_be_one_still_loads():
    in_pairs = graphs.graph(lambda x: opset13.reshape(opset13.reshape(x, [-1, 16], False), [-1, 8], False))
    assert_array_equal(Predictor(graphs.save_bundle(in_pairs))(ROWS), ROWS)


@pytest.mark.parametrize("size", [1, 5])
def test_a_fixed_batch_takes_any_other(size):
    predictor = Predictor(graphs.save_ir(graphs.linear(batch=size)), mode="throughput")
    assert_allclose(predictor(ROWS), answers(ROWS), atol=1e-4)
    assert_allclose(np.concatenate(list(predictor.map([ROWS[:5], ROWS[5:6], ROWS[6:]]))), answers(ROWS), atol=1e-4)


def test_a_batch_that_cannot_be_put_together_again_is_refused():
    total = graphs.graph(lambda x: opset13.reduce_sum(opset13.squeeze(x, 0), 0), (1, 8))
    with pytest.raises(InputError, match=r"\[12, 8\], but the model wants \[1, 8\]"):
        Predictor(graphs.save_ir(total))(ROWS)


def test_an_input_that_passed_does_not_let_a_wrong_one_through():
    predictor = Predictor(graphs.save_ir(graphs.linear()))
    predictor(ROWS)
    for wrong in (ROWS.astype(np.float64), ROWS.astype(bool), ROWS.astype(np.complex64), ROWS[:, :4], {}, (ROWS, ROWS)):
        with pytest.raises(InputError):
            predictor(wrong)
    assert_allclose(predictor(ROWS), answers(ROWS), atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [(np.int64, 2**31, "in 32 bits"), (np.int64, -(2**40), "in 32 bits"), (np.uint8, 300, "do not fit")],
)
def test_integers_that_would_wrap_around_are_refused(dtype, value, message):
    predictor = Predictor(graphs.save_ir(graphs.graph(lambda x: opset13.add(x, dtype(1)), (-1,), dtype)))
    assert predictor(np.array([41])) == [42]
    with pytest.raises(InputError, match=message):
        predictor(np.array([value]))


def test_outputs_keep_their_order_even_when_repeated_or_scalar_and_are_the_callers():
    def outputs(x):
        twice = graphs.product(x)
        return [twice, opset13.reduce_sum(x, [0, 1]), twice, x]

    model = graphs.graph(outputs)
    for number, port in enumerate(model.outputs):
        port.set_names({f"out{number}"})
    predictor, rows = Predictor(graphs.save_ir(model)), ROWS.copy()
    results = [predictor(rows), next(predictor.map([rows]))]
    predictor(ROWS * 0)
    assert_array_equal(rows, ROWS)
    for result in results:
        for got, wanted in zip(result.values(), [answers(ROWS), ROWS.sum(), answers(ROWS), ROWS], strict=True):
            assert_allclose(got, wanted, atol=1e-4)
            assert got.flags.owndata


@pytest.mark.parametrize("mode", ["latency", "throughput"])
def test_large_arrays_are_never_touched_after_their_call(mode):
    """Large inputs are not copied: the model reads them where they are."""
    model = graphs.graph(lambda x: [opset13.relu(x), opset13.negative(x), x, opset13.reduce_max(x, [1])], (1, 40_000))
    for number, port in enumerate(model.outputs):
        port.set_names({f"out{number}"})
    predictor = Predictor(graphs.save_ir(model), mode=mode)
    originals = np.random.default_rng(0).standard_normal((12, 1, 40_000), np.float32)
    frames = list(originals.copy())
    frames[1].flags.writeable = False
    frames[2] = frames[2].repeat(2, 1)[:, ::2]
    results = [predictor(frame) for frame in frames[:4]]
    results += predictor.map(frames[4:7])
    with ThreadPoolExecutor(3) as pool:
        results += pool.map(predictor, frames[7:])
    list(predictor.map([originals[0] * 0] * 4))
    assert_array_equal(frames, originals)
    frames[0][:] = 0
    for result, x in zip(results, originals, strict=True):
        for got, wanted in zip(result.values(), [x.clip(0), -x, x, x.max(1)], strict=True):
            assert_array_equal(got, wanted)
            assert got.flags.owndata


def test_openvinos_native_call_still_answers_as_the_public_one():
    request = core().compile_model(graphs.linear(), "CPU").create_infer_request()
    wanted = request.infer(ROWS)[0]
    (got,) = native_infer(request, {}, True, False).values()
    assert_array_equal(got, wanted)


@pytest.mark.parametrize("threads", [1, None])
def test_a_call_that_fails_never_gets_the_answer_before(threads):
    x = opset13.parameter([1, 1, -1], np.float32)
    pooled = opset13.avg_pool(x, [2], [0], [0], [2], True)
    model = graphs.save_bundle(ov.Model([opset13.reduce_sum(pooled, [2])], [x]), task="other")
    predictor = Predictor(model, threads=threads, inference_precision="f32")
    assert predictor(np.float32([[[6, 8]]])) == 7
    with pytest.raises(InputError, match=r"cannot run on inputs of shape \[1, 1, 1\]"):
        predictor(np.float32([[[1]]]))
    assert predictor(np.float32([[[1, 3]]])) == 2


def test_a_failure_inside_a_pipelined_call_is_an_error_and_the_next_call_works():
    pairs = graphs.graph(lambda x: opset13.reshape(x, [-1, 2], False), (-1,))
    predictor = Predictor(graphs.save_ir(pairs), mode="throughput")
    results = predictor.map(np.ones(size, np.float32) for size in (2, 3, 4))
    assert next(results).shape == (1, 2)
    with pytest.raises(InputError, match=r"cannot run on inputs of shape \[3\]"):
        next(results)
    assert predictor(np.ones(6, np.float32)).shape == (3, 2)


def test_asyncio_calls_overlap_and_keep_their_answers():
    predictor = Predictor(graphs.COLOURS, mode="throughput")

    async def together():
        return await asyncio.gather(*(predictor.predict_async(graphs.plain_colour(n % 3)) for n in range(30)))

    assert [prediction.indices[0] for prediction in asyncio.run(together())] == [0, 1, 2] * 10


@pytest.fixture
def four_cpus(monkeypatch):
    """On which every file counts as a photo."""
    monkeypatch.setattr("ovdeploy.runtime.devices.usable_cpus", lambda: 4)
    monkeypatch.setattr(predictor_module, "PHOTO_BYTES", 0)


@pytest.mark.parametrize(("threads", "frame_bytes"), [(None, 0), (None, 10**6), (2, 0), (1, 0)])
def test_files_and_a_reused_frame_keep_their_order_with_several_decoders(four_cpus, monkeypatch, threads, frame_bytes):
    monkeypatch.setattr(predictor_module, "_FRAME_BYTES", frame_bytes)
    frame, taken = graphs.plain_colour(0), []
    for index in range(3):
        Image.fromarray(graphs.plain_colour(index)).save(f"{index}.png")

    def items():
        for number in range(60):
            taken.append(number)
            frame[...] = graphs.plain_colour(number % 3)
            yield frame if number >= 40 and number % 4 else f"{number % 3}.png"
        yield "absent.png"

    results = Predictor(graphs.COLOURS, threads=threads, mode="throughput").predict_many(items())
    for number in range(60):
        assert next(results).indices[0] == number % 3
        assert len(taken) <= number + 16
    with pytest.raises(InputError, match=r"absent\.png does not exist"):
        next(results)


@pytest.mark.parametrize(("threads", "mode"), [(1, "latency"), (2, "latency"), (2, "throughput"), (3, "throughput")])
def test_decoding_and_inference_share_the_threads_that_were_allowed(four_cpus, monkeypatch, threads, mode):
    predictor, busy, peaks = Predictor(graphs.COLOURS, threads=threads, mode=mode), [], []
    Image.fromarray(graphs.plain_colour(1)).save("green.png")

    def occupying(count, work):
        def call(*arguments, **options):
            busy.append(count)
            peaks.append(sum(busy))
            # On a busy machine, the other threads may take a while to start.
            time.sleep(0.004 if threads in peaks else 0.1)
            busy.remove(count)
            return work(*arguments, **options)

        return call

    each = predictor.settings["threads"] // predictor.settings["streams"]
    monkeypatch.setattr(InferRequest, "run", occupying(each, InferRequest.run))
    monkeypatch.setattr(Encoder, "__call__", occupying(1, Encoder.__call__))
    assert [one.indices[0] for one in predictor.predict_many(["green.png"] * 20)] == [1] * 20
    assert len(peaks) == 40 and max(peaks) == threads


def test_leaving_early_frees_the_threads_for_the_next_stream(four_cpus):
    others = set(threading.enumerate())
    predictor = Predictor(graphs.COLOURS, threads=2, mode="throughput")
    Image.fromarray(graphs.plain_colour(2)).save("blue.png")
    for _ in range(5):
        endless = predictor.predict_many(itertools.repeat("blue.png"))
        assert next(endless).indices[0] == 2
        endless.close()
    for thread in set(threading.enumerate()) - others:
        if thread.name.startswith("ovdeploy-"):
            thread.join(30)
            assert not thread.is_alive()


def test_predict_many_fills_the_batch_that_was_compiled(monkeypatch):
    fake = FakeCore(monkeypatch, {})
    results = Predictor(graphs.COLOURS, batch=4).predict_many([*(graphs.plain_colour(n % 3) for n in range(9)), b"?"])
    assert [next(results).indices[0] for _ in range(9)] == [0, 1, 2] * 3
    with pytest.raises(InputError, match="not an image"):
        next(results)
    assert len(fake.compiled) == 1


def test_samples_of_different_lengths_never_share_a_fixed_batch():
    path = graphs.save_ir(graphs.graph(lambda x: opset13.reduce_sum(x, 1, True), (2, -1)))
    engine = Loader(Bundle(path)).engine(Settings())
    samples = [{"x": np.ones((1, length), np.float32)} for length in (3, 3, 3, 5, 2, 2)]
    assert [next(iter(one.values())).item() for one in engine.map_samples(samples)] == [3, 3, 3, 5, 2, 2]


def test_reading_ahead_really_overlaps():
    all_three = threading.Barrier(3, timeout=30)

    def make(number):
        all_three.wait()
        return number

    assert list(read_ahead(make, range(6), 3, lambda _: True)) == list(range(6))
