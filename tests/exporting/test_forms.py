"""The forms that models and their inputs come in."""

import copy
import dataclasses
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import ovdeploy
import tiny
from ovdeploy.checkpoints.nncf_internals import reference_kernels

PIXELS = tiny.pictures(5, seed=0)[0]
BATCH = tiny.tensors(PIXELS)
NAMES = ["stem", "blocks.0.conv1", "blocks.0.conv2", "blocks.1.conv1", "blocks.1.conv2", "head"]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def assert_answers(bundle, model, atol=1e-4):
    np.testing.assert_allclose(ovdeploy.Predictor(bundle)(BATCH), tiny.run_torch(model, BATCH), atol=atol)


def layer_names(bundle):
    return [layer.name for layer in ovdeploy.inspect(bundle).layers]


@pytest.mark.parametrize("route", ["legacy", "dynamo", "direct"])
def test_each_route_gives_a_free_batch_torch_names_and_no_paths(model, route):
    bundle = ovdeploy.export(model, input_shape=tiny.SHAPE, route=route)
    assert_answers(bundle, model)
    assert bundle.signature.inputs[0].shape == (None, 3, 16, 16)
    assert layer_names(bundle) == NAMES
    assert not any(str(Path(tiny.__file__).parent).encode() in file.read_bytes() for file in bundle.path.iterdir())


def test_export_works_once_torch_has_no_legacy_exporter(model, monkeypatch):
    real = torch.onnx.export

    def modern_only(*args, dynamo=True, **kwargs):
        if not dynamo:
            raise TypeError("dynamo=False is no longer supported")
        return real(*args, **kwargs)

    monkeypatch.setattr(torch.onnx, "export", modern_only)
    bundle = ovdeploy.export(model, input_shape=tiny.SHAPE)
    attempts = bundle.manifest.steps[0]["attempts"]
    assert [(a["route"], a["stage"]) for a in attempts] == [("legacy", "torch to ONNX"), ("dynamo", None)]
    assert_answers(bundle, model)


@pytest.mark.parametrize("kind", ["trace", "script"])
def test_torchscript(model, kind):
    saved = torch.jit.script(model) if kind == "script" else torch.jit.trace(model, torch.tensor(BATCH))
    saved.save("model.pt")
    assert_answers(ovdeploy.export("model.pt", input_shape=tiny.SHAPE), model)
    assert ovdeploy.inspect("model.pt").format == "torchscript"


@pytest.mark.parametrize("is_dynamic", [True, False])
def test_a_pt2_program_keeps_the_axes_it_was_saved_with(model, is_dynamic):
    shapes = ({0: torch.export.Dim.DYNAMIC},) if is_dynamic else None
    torch.export.save(torch.export.export(model, (torch.tensor(BATCH[:2]),), dynamic_shapes=shapes), "model.pt2")
    bundle = ovdeploy.export("model.pt2")
    assert bundle.signature.inputs[0].shape[0] == (None if is_dynamic else 2)
    assert_answers(bundle, model)
    with pytest.raises(ovdeploy.InputError, match="cannot be freed"):
        ovdeploy.export("model.pt2", input_shape="2,3,?,?")


@pytest.mark.parametrize("has_runtime", [True, False])
def test_onnx_with_external_data(model, monkeypatch, has_runtime):
    Path("source").mkdir()
    torch.onnx.export(model, (torch.tensor(BATCH[:1]),), "whole.onnx", dynamo=False)
    onnx.save(onnx.load("whole.onnx"), "source/net.onnx", save_as_external_data=True, location="weights")
    if not has_runtime:
        monkeypatch.setattr("ovdeploy.exporting.onnx_files.has_onnx_runtime", lambda: False)
    bundle = ovdeploy.export("source/net.onnx", labels=tiny.CLASSES)
    Path("source/weights").unlink()
    assert_answers(bundle, model)
    assert_answers(bundle.path / "model.onnx", model)
    assert layer_names(bundle) == NAMES
    assert ovdeploy.Predictor(bundle).predict(PIXELS[2]).label == "red"


def test_an_existing_ir_with_softmax_added(bundle, model):
    again = ovdeploy.export(bundle.path / "model.xml", softmax=True, output="again.ov")
    assert_answers(again, nn.Sequential(model, nn.Softmax(1)))
    with pytest.raises(ovdeploy.InputError, match="in the graph"):
        ovdeploy.export(bundle.path / "model.xml", input_shape="1,3,8,8")


def test_softmax_is_not_applied_twice_by_predict(bundle, model):
    with_softmax = ovdeploy.export(model, input_shape=tiny.SHAPE, softmax=True)
    assert_answers(with_softmax, nn.Sequential(model, nn.Softmax(1)))
    scores = [ovdeploy.Predictor(each).predict(PIXELS[0]).scores for each in (with_softmax, bundle)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)


def test_format_onnx_stops_at_onnx(model):
    bundle = ovdeploy.export(model, input_shape=tiny.SHAPE, format="onnx")
    assert sorted(path.name for path in bundle.path.iterdir()) == ["manifest.json", "model.onnx"]
    answer = onnxruntime.InferenceSession(bundle.path / "model.onnx").run(None, {"x": BATCH})[0]
    np.testing.assert_allclose(answer, tiny.run_torch(model, BATCH), atol=1e-4)
    assert_answers(bundle, model)


@pytest.mark.parametrize("order", ["RGB", "BGR"])
def test_embedded_preprocessing_takes_pixels_and_predicts_the_same(model, images, order):
    options = {"input_shape": tiny.SHAPE, "mean": (0.1, 0.2, 0.3), "std": (0.9, 1, 1.1), "channel_order": order}
    plain = ovdeploy.export(model, output="plain.ov", **options)
    embedded = ovdeploy.export(model, embed_preprocessing=True, data=images / "red", **options)
    assert str(embedded.signature.inputs[0]) == "x [?, 16, 16, 3] uint8"
    pixels = PIXELS if order == "RGB" else PIXELS[..., ::-1]
    normalised = ((pixels / 255 - options["mean"]) / options["std"]).transpose(0, 3, 1, 2).astype(np.float32)
    np.testing.assert_allclose(ovdeploy.Predictor(embedded)(pixels), tiny.run_torch(model, normalised), atol=1e-4)
    scores = [ovdeploy.Predictor(each).predict(PIXELS[0]).scores for each in (embedded, plain)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)
    assert ovdeploy.compare(plain, embedded).match


def test_the_callers_module_and_random_state_are_untouched():
    module = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout(0.5)).double().train()
    before, random_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    bundle = ovdeploy.export(nn.DataParallel(torch.compile(module)), input_shape=tiny.SHAPE)
    assert module[2].training
    assert module[0].weight.requires_grad
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert_answers(bundle, module.float().eval())


def test_a_lightning_module_brings_its_own_example(model):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.example_input_array = copy.deepcopy(model), torch.rand(tiny.SHAPE)

        def forward(self, x):
            return self.net(x)

        def predict_step(self, batch):
            return self(batch)

    task, trainer = Task(), lightning.Trainer(logger=False, enable_progress_bar=False, accelerator="cpu")
    trainer.predict(task, torch.utils.data.DataLoader(BATCH))
    trainer.save_checkpoint("last.ckpt")
    assert_answers(ovdeploy.export(task), model)
    assert_answers(ovdeploy.export("last.ckpt", arch=tiny.ARCH, input_shape=tiny.SHAPE), model)


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    right: torch.Tensor


class Nested(nn.Module):
    def forward(self, pair, extras, unused, *, table, scale=1):
        total = pair.left + pair.right + extras[0] * extras[1]
        return {"pair": Pair(total * scale, table["shift"] + total), "nothing": None, "count": [total.argmax(1)]}


def test_nested_keyword_constant_and_unused_inputs():
    x = torch.rand(2, 3)
    bundle = ovdeploy.export(Nested(), (Pair(x, x + 1), [x, x * 2], x, {"table": {"shift": x}, "scale": 3}))
    inputs = ["pair_left", "pair_right", "extras_0", "extras_1", "unused", "table_shift"]
    assert [spec.name for spec in bundle.signature.inputs] == inputs
    outputs = ovdeploy.Predictor(bundle)(*(np.full((4, 3), n, np.float32) for n in (1, 2, 3, 4, 5, 6)))
    assert {name: array.flat[0] for name, array in outputs.items()} == {
        "pair_left_out": 45,
        "pair_right_out": 21,
        "count_0": 0,
    }


class Recurrent(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(9, 4), nn.LSTM(4, 5, 2, batch_first=batch_first)

    def forward(self, ids):
        steps, (hidden, _) = self.lstm(self.embedding(ids))
        return steps, hidden


def test_integer_inputs_with_free_batch_and_length_from_the_command_line(cli):
    module = Recurrent().eval()
    torch.save(module.state_dict(), "rnn.pth")
    assert (
        cli("export", "rnn.pth", "--arch", f"{__file__}:Recurrent", "--input-shape", "tokens=[?, ?]:int64").status == 0
    )
    ids = torch.randint(9, (3, 7))
    outputs = ovdeploy.Predictor("rnn.ov")(tokens=ids)
    for got, wanted in zip(outputs.values(), module(ids), strict=True):
        np.testing.assert_allclose(got, wanted.detach(), atol=1e-5)
    assert [spec.batch_axis for spec in ovdeploy.Bundle("rnn.ov").signature.outputs] == [0, 1]


def test_a_leading_sequence_axis_is_not_taken_for_a_batch():
    assert not ovdeploy.export(Recurrent(batch_first=False), torch.randint(9, (6, 2))).signature.batched


def test_free_and_non_square_images(model):
    wide = np.random.default_rng(0).random((2, 3, 10, 27), np.float32)
    free = ovdeploy.Predictor(ovdeploy.export(model, input_shape="?,3,?,?", resize=16))
    np.testing.assert_allclose(free(wide), tiny.run_torch(model, wide), atol=1e-4)
    assert ovdeploy.export(model, input_shape="1x3x10x27").manifest.preprocessing.size == (10, 27)


@pytest.mark.parametrize("file", ["example.npy", "example.npz", "example.pt", "example.py:make"])
def test_an_example_from_a_file(checkpoint, model, file):
    np.save("example.npy", BATCH)
    np.savez("example.npz", x=BATCH)
    torch.save((torch.tensor(BATCH),), "example.pt")
    Path("example.py").write_text("import torch\ndef make(): return {'x': torch.rand(1, 3, 16, 16)}")
    assert_answers(ovdeploy.export(checkpoint, file, arch=tiny.ARCH), model)


@pytest.fixture(scope="module")
def wrapped(model):
    import nncf

    samples = [torch.tensor(row[None]) for row in tiny.tensors(tiny.pictures(12, seed=1)[0])]
    with reference_kernels(), warnings.catch_warnings(action="ignore"):
        quantized = nncf.quantize(copy.deepcopy(model), nncf.Dataset(samples))
        return quantized, tiny.run_torch(quantized, BATCH)


@pytest.mark.parametrize("source", ["legacy", "dynamo", "checkpoint"])
def test_an_nncf_quantized_model_gives_qdq_onnx_and_int8_kernels(wrapped, source):
    import nncf.torch

    module, wanted = wrapped
    if source == "checkpoint":
        torch.save({"state_dict": module.state_dict(), "nncf_config": nncf.torch.get_config(module)}, "qat.pth")
        assert ovdeploy.inspect("qat.pth").nncf_compressed
        bundle = ovdeploy.export("qat.pth", BATCH, arch=tiny.ARCH)
    else:
        bundle = ovdeploy.export(module, BATCH, route=source)
    assert [(layer.name, layer.precision) for layer in ovdeploy.inspect(bundle).layers] == [(n, "int8") for n in NAMES]
    graph = onnx.load(bundle.path / "model.onnx").graph
    assert {"QuantizeLinear", "DequantizeLinear"} <= {node.op_type for node in graph.node}
    assert {node.domain for node in graph.node} == {""}
    assert (bundle.path / "model.bin").stat().st_size < 20_000
    np.testing.assert_allclose(ovdeploy.Predictor(bundle)(BATCH), wanted, atol=0.1 * np.abs(wanted).max())


def test_quantizers_without_their_config_are_explained(wrapped):
    torch.save(wrapped[0].state_dict(), "qat.pth")
    with pytest.raises(ovdeploy.InputError, match=r"get_config.*--float-weights"):
        ovdeploy.export("qat.pth", BATCH, arch=tiny.ARCH)
    assert ovdeploy.export("qat.pth", BATCH, arch=tiny.ARCH, float_weights=True).manifest.precision == "fp32"


def test_an_nncf_pruned_model_keeps_its_zeros(model):
    import nncf.torch

    mode = nncf.PruneMode.UNSTRUCTURED_MAGNITUDE_GLOBAL
    pruned = nncf.prune(copy.deepcopy(model), mode=mode, ratio=0.6, examples_inputs=torch.tensor(BATCH))
    torch.save({"state_dict": pruned.state_dict(), "config": nncf.torch.get_config(pruned)}, "pruned.pth")
    for bundle in (ovdeploy.export(pruned, BATCH), ovdeploy.export("pruned.pth", BATCH, arch=tiny.ARCH)):
        assert_answers(bundle, pruned)
        assert np.mean(np.fromfile(bundle.path / "model.bin", np.uint8) == 0) > 0.5


def test_a_detector_without_its_postprocessing(cli):
    import torchvision

    name = "ssdlite320_mobilenet_v3_large"
    torch.save(torchvision.models.get_model(name, num_classes=4, weights_backbone=None).state_dict(), "ssd.pth")
    outcome = cli("export", "ssd.pth", "--arch", f"torchvision:{name}", "--no-postprocess", "--json")
    outputs = {spec["name"]: spec["shape"][-1] for spec in outcome.json["signature"]["outputs"]}
    assert outputs == {"bbox_regression": 4, "cls_logits": 4}
