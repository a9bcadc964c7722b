"""Right models that an export could take for wrong or damaged ones. Their wrong twins must still be refused."""

import functools
import gzip
import zipfile
from pathlib import Path

import numpy as np
import onnx
import openvino as ov
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import ovdeploy
from ovdeploy.evaluation.parity import TOLERANCES
from ovdeploy.exporting.cases import Cases
from ovdeploy.exporting.checking import check_within_limits
from ovdeploy.exporting.flattening import Call, FlatModule
from ovdeploy.exporting.onnx_files import nudged_onnx_runner, onnx_runner
from ovdeploy.exporting.reference import Reference
from ovdeploy.exporting.torch_reference import with_nudged_weights
from ovdeploy.signature import Signature
from small_models import Model, assert_agrees, exported

# One ReLU on four numbers.
TFLITE = bytes.fromhex(
    "1800000054464c3300000e001400040010000c00000008000e000000030000000c00000038000000140000000100000008000000"
    "040004000400000001000000100000000c000c0007000000000008000c0000000000001313000000010000001400000000000e00"
    "1800140010000c00080004000e000000140000002800000014000000180000004c00000001000000670000000100000001000000"
    "0100000000000000010000001000000000000a000c000000080004000a000000080000000c000000010000000100000001000000"
    "00000000020000003400000004000000e0ffffff080000000c00000001000000790000000200000001000000040000000c000c00"
    "08000000000004000c000000080000000c0000000100000078000000020000000100000004000000"
)


def saved(model, *example, name="m.onnx", names=("x",), **free):
    axes = {key: {axis: f"{key}_{axis}" for axis in own} for key, own in free.items()}
    torch.onnx.export(model, example, name, input_names=list(names), dynamic_axes=axes, dynamo=False)
    return name


def graph_file(*nodes, shape=(1, 2), **constants):
    sides = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name in "xy"]
    graph = helper.make_graph(nodes, "g", *sides, [numpy_helper.from_array(v, k) for k, v in constants.items()])
    sets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(helper.make_model(graph, opset_imports=sets, ir_version=9), "m.onnx")
    return "m.onnx"


def convert_as(monkeypatch, file):
    """Has every ONNX file converted to the graph of this one."""
    wrong = ovdeploy.Bundle(file).read_model()
    monkeypatch.setattr("ovdeploy.exporting.graph_sources.onnx_to_ir", lambda *_: wrong)


def field(number, content):
    """A field of a protocol buffer that holds under 128 bytes."""
    content = content.encode() if isinstance(content, str) else content
    return bytes([number << 3 | 2, len(content)]) + content


def tensorflow_relu():
    shape = field(7, field(2, b"\x08\x01") + field(2, b"\x08\x04"))
    as_float = field(2, b"\x30\x01")
    given = field(5, field(1, "dtype") + as_float) + field(5, field(1, "shape") + field(2, shape))
    relu = field(1, "y") + field(2, "Relu") + field(3, "x") + field(5, field(1, "T") + as_float)
    return field(1, field(1, "x") + field(2, "Placeholder") + given) + field(1, relu)


@pytest.mark.parametrize(("name", "content"), [("m.tflite", TFLITE), ("m.pb", tensorflow_relu())], ids=["lite", "pb"])
def test_the_other_formats_that_openvino_reads_are_taken(name, content):
    Path(name).write_bytes(content)
    x = np.float32([[1, -2, 3, -4]])
    assert ovdeploy.Predictor(ovdeploy.export(name))(x).tolist() == [[1, 0, 3, 0]]
    assert ovdeploy.Predictor(name)(x).tolist() == [[1, 0, 3, 0]]
    Path(name).write_bytes(content[:50])
    with pytest.raises(ovdeploy.InputError, match="damaged"):
        ovdeploy.export(name, output="cut.ov")


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("m.bin", TFLITE, "a TFLite model. Give it a name"),
        ("m.h5", b"\x89HDF\r\n\x1a\n", "Keras"),
        ("m.gguf", b"GGUF\x03", "GGUF"),
        ("m.bin", b"\x08\x09\x12\x07pytorch", "like an ONNX model"),
        ("m.pdiparams", b"\0\0\0", "PaddlePaddle"),
        ("m.joblib", b"\x80\x04", "scikit-learn"),
        ("m.onnx.gz", gzip.compress(b"a model"), "Unpack it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_tool_is_named(name, content, named):
    Path(name).write_bytes(content)
    with pytest.raises(ovdeploy.InputError, match=named):
        ovdeploy.export(name)


def test_an_archive_of_a_model_is_not_called_damaged():
    with zipfile.ZipFile("m.zip", "w") as archive:
        archive.writestr("release/m.tflite", TFLITE)
    with pytest.raises(ovdeploy.InputError, match=r"Unpack it, .* release/m\.tflite"):
        ovdeploy.export("m.zip")


def test_an_unsupported_operator_is_named_and_only_a_cut_file_is_damaged():
    file = graph_file(helper.make_node("Scaler", ["x"], ["y"], domain="ai.onnx.ml", offset=[0.0], scale=[1.0]))
    with pytest.raises(ovdeploy.InputError, match=r"ai\.onnx\.ml\.Scaler") as caught:
        ovdeploy.export(file)
    assert "damaged" not in str(caught.value) and "src/" not in str(caught.value)
    Path(file).write_bytes(Path(file).read_bytes()[:40])
    with pytest.raises(ovdeploy.InputError, match="damaged"):
        ovdeploy.export(file)


def test_a_file_that_converts_only_at_a_known_size_gets_advice_that_works():
    layers = {"frames": nn.Conv1d(1, 4, 8, 8), "head": nn.Conv1d(4, 1, 1)}
    model = Model(lambda m, x: m.head(m.frames(x[:, None]).squeeze(-1).unsqueeze(-1)), **layers)
    file = saved(model, torch.rand(1, 8), x=[0, 1])
    with pytest.raises(ovdeploy.InputError, match=r"(?s)Conv.*rank has to be known.*--input-shape"):
        ovdeploy.export(file)
    assert_agrees(ovdeploy.Predictor(ovdeploy.export(file, input_shape="1,8")), model, torch.rand(1, 8))


def test_a_bfloat16_file_is_exported_in_float32():
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 3)).bfloat16()
    bundle = ovdeploy.export(saved(model, torch.rand(1, 4).bfloat16(), x=[0]))
    assert_agrees(ovdeploy.Predictor(bundle), model.float(), torch.rand(2, 4))


@pytest.mark.parametrize("as_onnx", [True, False])
def test_a_model_that_draws_noise_is_checked_with_fixed_noise_and_still_draws_its_own(as_onnx):
    model = Model(lambda _, x: torch.stack([x + 0.5 * torch.randn_like(x), x + torch.rand_like(x)], 1))
    x = torch.zeros(1, 4000)
    bundle = ovdeploy.export(saved(model, x), task="other") if as_onnx else ovdeploy.export(model, x, task="other")
    predictor = ovdeploy.Predictor(bundle)
    (normal, uniform), again = predictor(x)[0], predictor(x)[0]
    assert [normal.mean(), normal.std(), uniform.mean(), uniform.std()] == pytest.approx([0, 0.5, 0.5, 0.29], abs=0.04)
    assert not np.array_equal(normal, again[0])
    assert ovdeploy.export(bundle, output="again.ov").manifest.steps[0]["parity"]["passed"]


def test_a_wrong_conversion_does_not_hide_behind_noise(monkeypatch):
    for name, gain in (("right.onnx", 1.0), ("wrong.onnx", 1.01)):
        saved(Model(lambda _, x, gain=gain: (x + torch.randn_like(x)) * gain), torch.rand(1, 8), name=name)
    convert_as(monkeypatch, "wrong.onnx")
    with pytest.raises(ovdeploy.ParityError, match="--example or --data"):
        ovdeploy.export("right.onnx")


def test_noise_that_cannot_be_fixed_is_named():
    file = graph_file(
        helper.make_node("Multinomial", ["x"], ["drawn"], sample_size=50),
        helper.make_node("Cast", ["drawn"], ["y"], to=TensorProto.FLOAT),
        shape=(1, 50),
    )
    with pytest.raises(ovdeploy.ParityError, match="different outputs on each run"):
        ovdeploy.export(file)


def of_bytes():
    """Normalises by a variance that cancels where a row's bytes are alike, as 0 and 1 are here."""

    def function(model, x):
        x = model.table(x)
        mean = x.sum(1, keepdim=True) / 512
        variance = ((x * x).sum(1, keepdim=True) / 512 - mean * mean).clamp(min=0)
        return model.head(((x - mean) / (variance + 1e-6).sqrt()).amax(1)).softmax(-1)

    torch.manual_seed(0)
    model = Model(function, table=nn.Embedding(256, 8), head=nn.Linear(8, 4))
    model.table.weight.data[1] = model.table.weight.data[0] + 0.01 * torch.randn(8)
    return model


@pytest.mark.parametrize("as_onnx", [True, False])
def test_a_model_of_bytes_is_checked_on_all_bytes(as_onnx):
    model = of_bytes()
    rows = torch.randint(0, 256, (4, 512), dtype=torch.int32)
    source = saved(model, rows[:1], x=[0]) if as_onnx else model
    assert_agrees(ovdeploy.Predictor(ovdeploy.export(source, input_shape="?,512:int32", output="m.ov")), model, rows)


def test_an_input_on_which_the_original_is_unstable_is_forgiven_only_so_far_and_only_among_stable_ones():
    reference = Reference(lambda inputs: {"y": np.sin(inputs["x"] ** 3)}, None)
    rng = np.random.default_rng(0)
    mild, wild = (reference.case("", {"x": rng.uniform(top / 2, top, (1, 200)).astype("f")}) for top in (1, 60))

    def passes(cases, error=0.0):
        def run(inputs):
            x = inputs["x"].astype(float)
            return {"y": np.sin(x**3) + error * (x > 1)}

        return check_within_limits(run, Signature((), ()), Cases(cases), TOLERANCES["fp32"])[0].passed

    assert passes([mild, mild, wild])
    assert not passes([mild, wild, wild])
    assert not passes([mild, mild, wild], error=1.5)


def test_a_model_of_integers_shows_its_rounding_through_its_weights():
    model, inputs = of_bytes(), {"x": np.random.default_rng(0).integers(0, 2, (1, 512), np.int32)}
    file, flat = Path(saved(model, torch.tensor(inputs["x"]))), FlatModule(model, Call((inputs["x"],), {}), None, False)
    before = flat.run(inputs)
    for run, nudged in (
        (onnx_runner(file), functools.partial(nudged_onnx_runner, file)),
        (flat.run, functools.partial(with_nudged_weights, flat)),
    ):
        (change,) = Reference(run, None, nudged).rounding(inputs, run(inputs)).values()
        assert 1e-4 < change.max() < 0.1
    np.testing.assert_array_equal(flat.run(inputs)["output"], before["output"])


def test_an_unstable_model_does_not_excuse_a_wrong_conversion(monkeypatch):
    model = of_bytes()
    rows = torch.randint(0, 256, (1, 512), dtype=torch.int32)
    saved(model, rows, name="right.onnx", x=[0])
    model.head.bias.data[1] += 0.05
    convert_as(monkeypatch, saved(model, rows, name="wrong.onnx", x=[0]))
    with pytest.raises(ovdeploy.ParityError):
        ovdeploy.export("right.onnx")


def test_rounding_is_measured_on_whole_pixels_but_counts_are_left_alone():
    reference = Reference(lambda inputs: {"y": inputs["x"] / 3}, None)
    pixels, counts = np.float32([[[[200, 17, 255, 90]]]]), np.float32([[200, 17]])
    changes = [reference.rounding({"x": x}, {"y": x / 3})["y"].max() for x in (pixels, counts)]
    assert 0 < changes[0] < 1e-4 and changes[1] == 0


def test_real_samples_replace_a_made_up_example_that_the_model_was_not_made_for(monkeypatch):
    # The two agree only on the positive inputs that the data has.
    for name, function in (("right.onnx", lambda _, x: x.abs()), ("other.onnx", lambda _, x: x.relu())):
        saved(Model(function), torch.rand(1, 8), name=name)
    convert_as(monkeypatch, "other.onnx")
    assert ovdeploy.export("right.onnx", data=np.random.default_rng(0).random((6, 8)), task="other").path.exists()
    with pytest.raises(ovdeploy.ParityError):
        ovdeploy.export("right.onnx", task="other", output="made-up.ov")


def test_a_free_time_axis_is_no_batch_of_the_state():
    def function(model, frames, state):
        steps, last = model.gru(frames[:, None], state)
        return steps[:, 0, 0], last

    model = Model(function, gru=nn.GRU(6, 4))
    file = saved(model, torch.rand(3, 6), torch.zeros(1, 1, 4), names=("frames", "state"), frames=[0])
    inputs = torch.rand(9, 6), torch.rand(1, 1, 4)
    got = ovdeploy.Predictor(ovdeploy.export(file)).run(inputs)
    np.testing.assert_allclose(next(iter(got.values())), model(*inputs)[0].detach(), atol=1e-5)


def test_a_sound_longer_than_a_frame_is_made_up_and_a_states_batch_follows_the_inputs():
    model = Model(lambda m, sound, state: m.frames(sound[:, None]).mean(2) + state[1], frames=nn.Conv1d(1, 4, 400))
    file = saved(model, torch.rand(1, 800), torch.rand(2, 1, 4), names=("sound", "state"), sound=[0, 1], state=[1])
    predictor = ovdeploy.Predictor(ovdeploy.export(file))
    assert [spec.batch_axis for spec in predictor.signature.inputs] == [0, 1]
    assert_agrees(predictor, model, torch.rand(3, 700), torch.rand(2, 3, 4))


def test_a_torch_model_whose_steps_come_first_has_its_batch_recorded():
    model = Model(lambda m, x: m.gru(x)[0][-1], gru=nn.GRU(3, 4))
    predictor = exported(model, torch.rand(5, 2, 3), input_shape="?,?,3")
    assert predictor.signature.inputs[0].batch_axis == 1
    assert_agrees(predictor, model, torch.rand(7, 3, 3))


def test_an_ir_with_too_few_weights_gets_openvinos_reason(bundle):
    ov.save_model(bundle.read_model(), "m.xml")
    Path("m.bin").write_bytes(b"\0" * 8)
    with pytest.raises(ovdeploy.InputError, match=r"cannot read m\.xml"):
        ovdeploy.export("m.xml")
