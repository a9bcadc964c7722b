"""Properties of the request parsers: what is well formed comes through unchanged, and the rest is an InputError."""

import contextlib
import dataclasses
import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from starlette.datastructures import Headers

from ovdeploy import InputError
from ovdeploy.modalities.audio import AudioPreprocessing
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.modalities.text import TextPreprocessing
from ovdeploy.serving.items import PredictRequest, SizedImage, holds_json, items_from, value_in_body, values_in_json
from ovdeploy.serving.json_reader import JsonReader, most_bytes_for
from ovdeploy.serving.limits import Limits
from ovdeploy.serving.memory import Room
from ovdeploy.serving.tensors import DATATYPES, inference_response, json_length, read_inference
from ovdeploy.signature import Signature, TensorSpec
from served_models import png

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
SIGNATURE = Signature((TensorSpec("x", (2,), "int8"),), (TensorSpec("y", (1,), "float32"),))
LIMITS = Limits(
    max_body=1, max_pixels=10_000, max_seconds=1, max_batch=4, max_queue=1, max_characters=100, max_memory=1
)
NAMES = {dtype: name for name, dtype in DATATYPES.items()}
tensors = arrays.arrays(st.sampled_from(list(NAMES)), arrays.array_shapes(min_dims=0, max_dims=3, max_side=3))
scalars = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6) | st.sampled_from(list(DATATYPES))
)
json_values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner), max_leaves=6
)


def read(request, raw=b""):
    text = json.dumps(request).encode()
    return read_inference(JsonReader(), text + raw, len(text), SIGNATURE)


def one_tensor(**fields):
    return {"inputs": [{"name": "x", "datatype": "INT8", "shape": [2], "data": [1, 2], **fields}]}


@seeded
@given(st.lists(st.tuples(tensors, st.sampled_from(["flat", "nested", "binary"])), min_size=1, max_size=3))
def test_any_tensors_in_any_mix_of_forms_arrive_unchanged(sent):
    entries, raw = [], b""
    for index, (array, form) in enumerate(sent):
        entries.append({"name": str(index), "datatype": NAMES[array.dtype], "shape": array.shape})
        if form == "binary":
            entries[-1]["parameters"], raw = {"binary_data_size": array.nbytes}, raw + array.tobytes()
        else:
            entries[-1]["data"] = (array.ravel() if form == "flat" else np.atleast_1d(array)).tolist()
    inputs = read({"inputs": entries}, raw).inputs
    for (array, _), arrived in zip(sent, inputs.values(), strict=True):
        if array.dtype == np.float64:
            np.testing.assert_allclose(arrived, array, rtol=1e-15, atol=1e-320, strict=True)
        else:
            np.testing.assert_array_equal(arrived, array, strict=True)


@seeded
@given(st.sampled_from(["name", "datatype", "shape", "data", "parameters", "inputs", "outputs", "id"]), json_values)
def test_any_value_in_any_field_is_read_as_it_stands_or_refused(field, value):
    request = one_tensor() | {field: value} if field in ("inputs", "outputs", "id") else one_tensor(**{field: value})
    with contextlib.suppress(InputError):
        for entry, array in zip(
            request["inputs"] if (found := read(request)) else (), found.inputs.values(), strict=True
        ):
            assert (list(array.shape), array.tolist()) == (entry["shape"], entry["data"])


@seeded
@given(st.integers(0, 120), st.integers(0, 8), st.binary(max_size=4), st.none() | st.text("0123456789-+ ²", max_size=3))
def test_a_damaged_binary_request_is_read_whole_or_refused(at, cut, inserted, header):
    text = json.dumps(one_tensor(data=None, parameters={"binary_data_size": 2})).encode()
    body = (text + b"\1\2")[:at] + inserted + (text + b"\1\2")[at + cut :]
    with contextlib.suppress(InputError):
        length = json_length(body, str(len(body) - 2) if header is None else header)
        assert (
            b"".join(array.tobytes() for array in read_inference(JsonReader(), body, length, SIGNATURE).inputs.values())
            == body[length:]
        )


@pytest.mark.parametrize(
    ("fields", "raw", "words"),
    [
        ({"data": [1, 128]}, b"", "does not fit INT8"),
        ({"data": [1, 1e39], "datatype": "FP32"}, b"", "does not fit FP32"),
        ({"data": [1, 10**400], "datatype": "FP64"}, b"", "too big"),
        ({"data": [1, 1.5]}, b"", "holds 1.5"),
        ({"data": [1, True]}, b"", "holds true"),
        ({"data": [1, None], "datatype": "FP32"}, b"", "holds null"),
        ({"data": [[1, 2, 3], [4]], "shape": [2, 2]}, b"", "different lengths"),
        ({"data": [[1, 2]] * 3, "shape": [2, 3]}, b"", r"its data is \[3, 2\]"),
        ({"shape": [1 << 62, 1 << 62]}, b"", r"its data is \[2\]"),
        ({"shape": [-1]}, b"", "at inputs.0.shape.0"),
        ({"shape": [0], "data": []}, b"", "is empty"),
        ({"datatype": "BYTES"}, b"", "predict route"),
        ({"parameters": {"binary_data_size": 2}}, b"ab", "either 'data' or"),
        ({"data": None, "parameters": {"binary_data_size": 3}}, b"abc", "binary_data_size is 3"),
        ({"data": None, "parameters": {"binary_data_size": 2}}, b"a", "only 1 follow"),
        ({"data": None, "parameters": {"shared_memory_region": "a"}}, b"", "shared_memory_region"),
        ({}, b"ab", "2 byte.* after"),
    ],
)
def test_what_numpy_would_let_through_is_refused(fields, raw, words):
    with pytest.raises(InputError, match=words):
        read(one_tensor(**fields), raw)


def test_an_input_cannot_be_given_twice_and_json_has_no_nan():
    with pytest.raises(InputError, match="twice"):
        read({"inputs": one_tensor()["inputs"] * 2})
    reply = inference_response("m", "1", read(one_tensor()), {"y": np.array([np.nan, np.inf, 2], np.float32)}, Room(1))
    assert json.loads(reply.body)["outputs"][0]["data"] == [None, None, 2]


damaged_images = st.builds(
    lambda file, at, patch: file[:at] + patch + file[at + len(patch) :],
    st.sampled_from([png(0, kind=kind) for kind in ("PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP", "PPM")]),
    st.integers(0, 60),
    st.binary(max_size=4),
)


@seeded
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("modality", [ImagePreprocessing(32), AudioPreprocessing(8000), TextPreprocessing(8)], ids=type)
@given(
    body=st.binary(max_size=20)
    | damaged_images
    | json_values.map(lambda value: json.dumps({"inputs": value}).encode()),
    kind=st.sampled_from(["", "application/json", "text/plain", "text/plain; charset=idna", "a; charset=hex", ";;="]),
)
def test_any_body_gives_bytes_to_a_model_of_files_and_texts_to_a_model_of_texts(modality, body, kind):
    with contextlib.suppress(InputError):
        headers = Headers({"content-type": kind})
        if holds_json(body, headers, modality):
            values = values_in_json(JsonReader().message(PredictRequest, body), modality)
        else:
            values = [value_in_body(body, headers, modality)]
        items = items_from(values, modality, LIMITS)
        assert items and all(
            isinstance(item, bytes | SizedImage if modality.suffixes else str | tuple) for item in items
        )


def test_an_image_is_refused_by_the_memory_that_its_kind_takes_to_read():
    limits = dataclasses.replace(LIMITS, max_memory=0.4)
    deep = b"P6 90 90 65535 " + bytes(90 * 90 * 6)
    assert items_from([png(0, (90, 90))], ImagePreprocessing(32), limits)[0].pixels == 8100
    with pytest.raises(InputError, match=r"90×90, .* raise --max-memory from 0.4"):
        items_from([deep], ImagePreprocessing(32), limits)


def test_an_image_that_resizing_would_make_too_large_is_refused():
    with pytest.raises(InputError, match="500×1, which this model resizes to 16000×32"):
        items_from([png(0, (1, 500))], ImagePreprocessing(32), LIMITS)


@pytest.mark.parametrize("part", ["[],", "[[[[]]]],", '{"a":0},', '"ab",', None])
def test_json_of_too_many_parts_is_refused_before_its_end_is_read(part, monkeypatch):
    monkeypatch.setattr("ovdeploy.serving.json_reader.MAX_JSON_PARTS", 1000)
    start = '{"inputs": [' + part * 20_000 if part else "{" + "".join(f'"{n}":0,' for n in range(20_000))
    with pytest.raises(InputError, match="over 1,000 lists"):
        JsonReader().message(PredictRequest, start.encode() + b"this is no JSON")


def test_a_texts_own_colons_and_brackets_are_no_parts():
    texts = [":[{" * 30_000] * 4
    assert JsonReader().message(PredictRequest, json.dumps({"inputs": texts}).encode()).inputs == texts


@pytest.mark.parametrize(
    "part",
    ["0.1", "257", "0", "[]", "[[[[[[[[]]]]]]]]", '{"a":{}}', '"ab"', '"😀' + "a" * 999 + '"'],
    ids=lambda part: part[:9],
)
def test_json_takes_no_more_memory_than_is_set_aside_for_it(part):
    text = ('{"inputs": [' + ",".join([part] * (40_000 // len(part))) + "]}").encode()
    reader = JsonReader()
    tracemalloc.start()
    try:
        message = reader.message(PredictRequest, text)
        kept, most = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert message.inputs and most <= most_bytes_for(len(text)) and kept <= 1.1 * reader.size


def test_reading_stops_when_it_is_abandoned():
    reader = JsonReader()
    reader.is_abandoned = True
    with pytest.raises(InputError, match="has left"):
        reader.message(PredictRequest, b'{"inputs": 1}')


def test_no_image_may_take_the_memory_that_other_bodies_hold():
    limits = dataclasses.replace(LIMITS, max_memory=0.12)
    with pytest.raises(InputError, match="raise --max-memory"):
        items_from([png(0, (90, 90), "WEBP")], ImagePreprocessing(32), limits)
