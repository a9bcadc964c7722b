import asyncio
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openvino as ov
import pytest
import torch
from PIL import Image

import ovdeploy
import tiny

PIXELS, LABELS = tiny.pictures(12, seed=5)
BATCH = tiny.tensors(PIXELS)


@pytest.fixture(scope="module")
def predictor(bundle):
    return ovdeploy.Predictor(bundle)


@pytest.fixture(scope="module")
def expected(model):
    return tiny.run_torch(model, BATCH)


class TwoByTwo(torch.nn.Module):
    def forward(self, x, ids):
        return {"total": x.sum(1) + ids.sum(1), "doubled": x * 2}


@pytest.fixture(scope="module")
def two_inputs(store):
    example = (torch.rand(1, 4), torch.tensor([[1, 2]], dtype=torch.int32))
    return ovdeploy.Predictor(ovdeploy.export(TwoByTwo(), example, output=store / "two.ov"))


def test_every_way_to_call_gives_torchs_answer(predictor, expected):
    answers = [
        predictor(BATCH),
        predictor(torch.tensor(BATCH)),
        predictor(x=BATCH),
        predictor({"x": BATCH}),
        predictor(BATCH.tolist()),
        predictor(np.asfortranarray(BATCH)),
        predictor.run(BATCH)["output"],
        asyncio.run(predictor.run_async(BATCH))["output"],
        np.concatenate(list(predictor.map(row[None] for row in BATCH))),
    ]
    for answer in answers:
        np.testing.assert_allclose(answer, expected, atol=1e-4)


def test_the_ir_opens_in_plain_openvino(bundle, expected):
    compiled = ov.Core().compile_model(bundle.path / "model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    np.testing.assert_allclose(compiled(BATCH)[0], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["model.xml", "model.onnx"])
def test_plain_files_open_too(bundle, expected, name):
    np.testing.assert_allclose(ovdeploy.Predictor(bundle.path / name)(BATCH), expected, atol=1e-4)


@pytest.mark.parametrize("mode", ["latency", "throughput"])
def test_threads_never_get_each_others_answers(bundle, expected, mode):
    shared = ovdeploy.Predictor(bundle, mode=mode)
    rows = [number % len(BATCH) for number in range(2000)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda row: shared(BATCH[row : row + 1]), rows))
    np.testing.assert_allclose(np.concatenate(answers), expected[rows], atol=1e-4)


def test_results_and_inputs_stay_the_callers(predictor, expected):
    first = BATCH[:1].copy()
    answer = predictor(first)
    predictor(BATCH[1:2])
    np.testing.assert_array_equal(first, BATCH[:1])
    np.testing.assert_allclose(answer, expected[:1], atol=1e-4)


def test_map_copes_with_a_reused_buffer_and_reads_only_a_little_ahead(predictor, expected):
    buffer, taken = np.empty_like(BATCH[:1]), []

    def frames():
        for row in BATCH:
            buffer[0] = row
            taken.append(1)
            yield buffer

    for number, answer in enumerate(predictor.map(frames())):
        np.testing.assert_allclose(answer[0], expected[number], atol=1e-4)
        assert len(taken) <= number + 4


def test_map_delivers_what_came_before_a_bad_item(predictor):
    results = predictor.map([BATCH[:1], BATCH[:2], BATCH[0]])
    assert [len(next(results)), len(next(results))] == [1, 2]
    with pytest.raises(ovdeploy.InputError, match="lacks the batch axis"):
        next(results)


@pytest.mark.parametrize("size", [1, 5])
def test_a_fixed_batch_model_takes_any_batch(model, expected, size):
    fixed = ovdeploy.export(model, input_shape=(size, *tiny.SHAPE[1:]), fixed_batch=True)
    assert fixed.signature.inputs[0].shape[0] == size
    predictor = ovdeploy.Predictor(fixed)
    np.testing.assert_allclose(predictor(BATCH), expected, atol=1e-4)
    answers = list(predictor.map([BATCH[:5], BATCH[5:6], BATCH[6:]]))
    np.testing.assert_allclose(np.concatenate(answers), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (BATCH.transpose(0, 2, 3, 1), "looks like NHWC; the model wants NCHW"),
        (BATCH[:, :, :8], r"\[12, 3, 8, 16\], but the model wants \[\?, 3, 16, 16\]"),
        (BATCH[:0], r"\[0, 3, 16, 16\]"),
        (BATCH.astype(np.float64), "is float64, but the model wants float32"),
        (BATCH.astype(bool), "is bool"),
        (BATCH.astype(complex), "is complex128"),
        (PIXELS, r"use predict\(\)"),
        ("cat.jpg", r"use predict\(\)"),
        ({"image": BATCH}, "'x' is missing, 'image' is not one of them"),
    ],
)
def test_a_wrong_input_is_explained(predictor, value, message):
    with pytest.raises(ovdeploy.InputError, match=message):
        predictor(value)


def test_several_inputs_and_outputs(two_inputs):
    x, ids = np.ones((2, 4), np.float32), np.array([[1, 2], [3, 4]])
    for answer in (two_inputs(x, ids), two_inputs((x, ids)), two_inputs(x, ids=ids), two_inputs({"ids": ids, "x": x})):
        assert list(answer) == ["total", "doubled"]
        np.testing.assert_array_equal(answer["total"], [7, 11])
    with pytest.raises(ovdeploy.InputError, match="'ids' is missing"):
        two_inputs(x=x)
    with pytest.raises(ovdeploy.InputError, match="do not fit the model's int32"):
        two_inputs(x, ids + 2**31)
    with pytest.raises(ovdeploy.InputError, match="different batch sizes"):
        two_inputs(x, ids[:1])


def test_predict_takes_every_form_of_an_image(predictor, expected):
    image, encoded = Image.fromarray(PIXELS[2]), io.BytesIO()
    image.save(encoded, "PNG")
    image.save("red.png")
    wanted = torch.tensor(expected[2]).softmax(0).sort(descending=True)
    predictions = [predictor.predict(form) for form in ("red.png", encoded.getvalue(), image, PIXELS[2])]
    for prediction in [*predictions, predictor.predict(PIXELS[2][..., ::-1], bgr=True)]:
        assert prediction.label == "red"
        assert prediction.indices == tuple(wanted.indices.tolist())
        assert prediction.scores == pytest.approx(wanted.values.tolist(), abs=1e-5)


def test_predict_many_keeps_the_order(predictor):
    assert [p.labels for p in predictor.predict_many(PIXELS, top_k=1)] == [(tiny.CLASSES[n],) for n in LABELS]


def test_a_closed_predictor_says_so(bundle):
    with ovdeploy.Predictor(bundle, device="cpu") as predictor:
        assert predictor.device == "CPU"
    with pytest.raises(ovdeploy.OvdeployError, match="closed"):
        predictor(BATCH)


def test_a_missing_device_is_an_error_that_lists_the_others(bundle):
    with pytest.raises(ovdeploy.InputError, match=r"no device 'GPU\.7'.*CPU"):
        ovdeploy.Predictor(bundle, device="GPU.7")


def test_predicting_loads_no_training_framework(bundle, images):
    program = (
        "import sys, ovdeploy; print(ovdeploy.Predictor(sys.argv[1]).predict(sys.argv[2]).label);"
        "print(sorted({'torch', 'nncf', 'onnx', 'rich', 'typer'} & sys.modules.keys()))"
    )
    arguments = [sys.executable, "-c", program, bundle, images / "red" / "002.png"]
    assert subprocess.check_output(arguments, text=True).split() == ["red", "[]"]
