import copy
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ovdeploy
import tiny
from ovdeploy.runtime.onnx_session import OnnxSession

PIXELS, LABELS = tiny.pictures(6, seed=5)
BATCH = torch.tensor(tiny.tensors(PIXELS))


class Squeezing(nn.Module):
    def __init__(self, outputs, *, early):
        super().__init__()
        self.conv, self.linear, self.early = nn.Conv2d(3, 5, 16), nn.Linear(5, outputs), early

    def forward(self, x):
        if self.early:
            return self.linear(self.conv(x).squeeze())
        return self.linear(self.conv(x).flatten(1)).squeeze().sigmoid()


class Pair(nn.Module):
    def forward(self, x):
        return x + 1, x * 2


@pytest.mark.parametrize(("outputs", "early"), [(1, False), (3, False), (3, True)])
def test_a_model_that_squeezes_its_batch_away_takes_any_batch(outputs, early):
    model = Squeezing(outputs, early=early).eval()
    predictor = ovdeploy.Predictor(ovdeploy.export(model, BATCH[:1], route="legacy"))
    for rows in (BATCH[:1], BATCH):
        torch.testing.assert_close(torch.tensor(predictor(rows)), model(rows).detach(), atol=1e-4, rtol=0)


def test_as_module_stands_in_for_the_model_in_an_evaluation_loop(bundle, model):
    module = copy.deepcopy(ovdeploy.Predictor(bundle).as_module()).to("cpu").eval()
    device = next(module.parameters()).device
    with torch.no_grad():
        logits = torch.cat([module(rows.to(device)) for rows in torch.utils.data.DataLoader(BATCH, batch_size=4)])
        torch.testing.assert_close(logits, model(BATCH), atol=1e-4, rtol=0)


def test_as_module_gives_tuples_named_outputs_and_detections_as_torch_did(text_bundle, detector):
    plus, times = ovdeploy.Predictor(ovdeploy.export(Pair(), torch.ones(1, 2))).as_module()(torch.full((1, 2), 3.0))
    assert (plus.tolist(), times.tolist()) == ([[4, 4]], [[6, 6]])
    predictor, ids = ovdeploy.Predictor(text_bundle), torch.tensor([[2, 5, 3]])
    tokens = {spec.name: ids if spec.name == "input_ids" else ids * 0 + 1 for spec in predictor.signature.inputs}
    outputs = predictor.as_module()(**tokens)
    for logits in (outputs.logits, outputs["logits"], outputs[0]):
        np.testing.assert_array_equal(logits, predictor(tokens))
    images = [torch.tensor(tiny.patches((left, 4, 20, 9), 0, (32, 32))).permute(2, 0, 1) / 255 for left in (2, 7)]
    found = ovdeploy.Predictor(detector).as_module()(images)
    assert [one["boxes"][0].tolist() for one in found] == [[2, 4, 20, 9], [7, 4, 20, 9]]


def test_an_onnx_session_is_called_like_an_engine(model):
    fixed = ovdeploy.export(model, BATCH[:4], fixed_batch=True)
    session = OnnxSession.of(fixed)
    np.testing.assert_allclose(next(session.map([BATCH]))["output"], model(BATCH).detach(), atol=1e-4)
    with pytest.raises(ovdeploy.InputError, match="looks like NHWC"):
        session(BATCH.permute(0, 2, 3, 1))
    (fixed.path / "model.onnx").write_bytes(b"other")
    with pytest.raises(ovdeploy.InputError, match=r"model\.onnx is not the file"):
        OnnxSession.of(fixed)


def test_onnx_weights_in_another_file_are_never_answered_from_the_cache(bundle):
    import onnx

    answers = []
    for scale in (1, 0):
        proto = onnx.load(bundle.path / "model.onnx")
        for tensor in proto.graph.initializer:
            if tensor.data_type == onnx.TensorProto.FLOAT:
                tensor.raw_data = (onnx.numpy_helper.to_array(tensor) * scale).tobytes()
        Path("weights").unlink(missing_ok=True)
        onnx.save(proto, "split.onnx", save_as_external_data=True, location="weights", size_threshold=0)
        answers.append(ovdeploy.Predictor("split.onnx")(BATCH))
    assert answers[0].any()
    assert not answers[1].any()


def test_the_slim_wheel_keeps_to_the_main_ones_requirements_and_licence():
    root = Path(__file__).parents[2]
    main, slim = (tomllib.loads((f / "pyproject.toml").read_text())["project"] for f in (root, root / "slim"))
    assert set(slim["dependencies"]) < set(main["dependencies"])
    assert slim["optional-dependencies"]["text"] == main["optional-dependencies"]["text"]
    assert slim["requires-python"] == main["requires-python"]
    assert (root / "slim" / "LICENSE").read_bytes() == (root / "LICENSE").read_bytes()
