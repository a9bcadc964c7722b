import collections
import copy
import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import ovdeploy
import tiny
from cases import with_outliers
from ovdeploy import InputError, training
from ovdeploy.calibration.planning import config_for, initial_config
from ovdeploy.checkpoints import quantizer_kernels
from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.checkpoints.nncf_internals import quantizers
from ovdeploy.checkpoints.reading import read_checkpoint
from ovdeploy.exporting import verification
from ovdeploy.training.operators import in_openvino_terms, operators_of

PIXELS, LABELS = tiny.pictures(32, seed=3)
X, Y = torch.tensor(tiny.tensors(PIXELS)), torch.tensor(LABELS)
FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1.safetensors"


@pytest.fixture(scope="module")
def wrapped(model):
    return training.wrap(model, [(X, Y)])


def test_the_float_model_is_untouched_and_can_be_had_back(model):
    before = copy.deepcopy(model.state_dict())
    wrapped = training.wrap(model, [{"x": X, "labels": Y}])
    assert not training.is_compressed(model) and training.is_compressed(wrapped)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not torch.equal(wrapped(X), model(X))
    plain = training.unwrap(wrapped)
    assert plain.state_dict().keys() == before.keys() and torch.equal(plain(X), model(X))


@dataclasses.dataclass
class Batch:
    label: torch.Tensor
    image: torch.Tensor


class TakesTheBatch(tiny.TinyNet):
    def forward(self, batch):
        return super().forward(batch.image)


@pytest.mark.parametrize("form", [Batch, collections.namedtuple("Named", "label image")])
def test_dataclasses_and_named_tuples_give_up_their_labels_unless_forward_takes_them(model, wrapped, form):
    assert torch.equal(training.wrap(model, [form(Y, X)])(X), wrapped(X))
    whole = TakesTheBatch().eval()
    whole.load_state_dict(model.state_dict())
    torch.testing.assert_close(training.wrap(whole, [form(Y, X)])(form(Y, X)), wrapped(X), atol=0.2, rtol=0)


def test_torch_save_takes_a_wrapped_model_whole(model, wrapped):
    training.save_checkpoint(wrapped, "saved.safetensors")
    for module in (wrapped, training.wrap(model, checkpoint="saved.safetensors")):
        torch.save(module, "whole.pt")
        again = torch.load("whole.pt", weights_only=False)
        again.load_state_dict(wrapped.state_dict())
        assert torch.equal(again(X), wrapped(X))
    with pytest.raises(InputError, match=r"save_checkpoint.*--trust-pickle"):
        ovdeploy.export("whole.pt", arch=tiny.ARCH)
    assert ovdeploy.export("whole.pt", arch=tiny.ARCH, trust_pickle=True).manifest.precision == "int8"


class Sensitive(torch.nn.Module):
    """Each row takes one of two far-apart values, as a DETR query takes one of two objects."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            *(part for _ in range(12) for part in (torch.nn.Linear(32, 32), torch.nn.GELU(), torch.nn.LayerNorm(32)))
        )

    def forward(self, x):
        return (300 * self.layers(x)[..., :1]).tanh()


def test_rounding_that_tips_a_few_outputs_of_a_quantized_model_is_no_failed_export(monkeypatch):
    # Whether a CPU's kernels round any value the other way is chance, so the inputs are moved a little instead.
    check = verification.check_within_limits
    moved = lambda run: lambda feed: run({name: array * 1.0002 for name, array in feed.items()})  # noqa: E731
    monkeypatch.setattr(verification, "check_within_limits", lambda run, *rest: check(moved(run), *rest))
    torch.manual_seed(0)
    inputs = torch.randn(4, 500, 32)
    model = training.wrap(Sensitive().eval(), [inputs])
    assert ovdeploy.export(model, inputs[:1]).manifest.steps[0]["parity"]["max_abs_error"] > 1


def test_it_needs_data_or_a_compressed_checkpoint(model, checkpoint, wrapped):
    for arguments, message in [
        ({}, "calibration_data.*or checkpoint"),
        ({"checkpoint": checkpoint}, "is a float checkpoint"),
        ({"calibration_data": []}, "yields no batch"),
        ({"calibration_data": [X * torch.nan]}, "NaN"),
        ({"calibration_data": [X[:, :2]]}, "does not run on the first calibration batch"),
        ({"calibration_data": [X], "ignore": "blocks.7"}, "matches no module"),
    ]:
        with pytest.raises(InputError, match=message):
            training.wrap(model, **arguments)
    with pytest.raises(InputError, match="already"):
        training.wrap(wrapped, [X])


def test_ignored_modules_and_operators_stay_in_float(model):
    bundle = ovdeploy.export(training.wrap(model, [X], ignore=["blocks.1", "linear"]))
    in_float = [layer.name for layer in ovdeploy.inspect(bundle).layers if layer.precision != "int8"]
    assert in_float == ["blocks.1.conv1", "blocks.1.conv2", "head"]


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Conv2d(3, 3, 3) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).relu()
        return x


def test_a_module_in_a_list_can_be_ignored():
    bundle = ovdeploy.export(training.wrap(Stack(), [X], ignore="layers.1"))
    assert [layer.precision for layer in ovdeploy.inspect(bundle).layers] == ["int8", "fp32", "int8"]


class Decoding(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Conv2d(3, 4, 1)

    def forward(self, x):
        centres, sizes = self.head(x).chunk(2, 1)
        return torch.cat([centres.sigmoid() * 16, sizes.exp() * centres], 1).flatten(2)


def test_postprocessing_is_left_out_unless_asked_for():
    counts = [len(quantizers(training.wrap(Decoding(), [X], quantize_postprocessing=on))) for on in (False, True)]
    assert counts[0] == 2 < counts[1]


@pytest.mark.parametrize(
    ("layer", "choices"),
    [
        (torch.nn.ReLU(), (False, False)),
        (torch.nn.Hardswish(), (False, True)),
        (torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), (True, True)),
    ],
)
def test_a_module_and_its_graph_get_the_same_kind_of_quantizers(layer, choices):
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 8), layer).eval(), torch.randn(1, 5, 4)
    of_module = config_for(in_openvino_terms(operators_of(model, Arguments((x,), {}))), "vnni")
    of_graph = initial_config(ovdeploy.export(model, x, fixed_batch=True).read_model(), frozenset(), "CPU", "vnni")
    assert [(recipe.transformer, recipe.asymmetric) for recipe in (of_module, of_graph)] == [choices] * 2


def test_an_outsized_channel_is_evened_out_without_changing_the_function(model):
    planted = tiny.TinyNet().eval()
    planted.load_state_dict(with_outliers(model.state_dict(), 4096, ("blocks.1",)))
    wrapped = training.wrap(planted, [X])
    assert torch.equal(training.unwrap(wrapped)(X), planted(X))
    assert (wrapped(X) - planted(X)).std() < 0.05 * planted(X).std()


@pytest.mark.parametrize(
    ("low", "span", "level_low"),
    [([-1.28], [2.55], -128), ([0.0], [1.5], 0), ([-0.5], [2.55], 0), ([[-1.28], [-0.64]], [[2.55], [1.275]], -128)],
)
def test_the_kernels_agree_with_autograd(low, span, level_low):
    x, low, span = (torch.as_tensor(v).requires_grad_() for v in (torch.randn(2, 500), low, span))
    gradient, high = torch.randn(2, 500), (low + span).detach().requires_grad_()
    start, size = (high * -128 / 127, high * 255 / 127) if level_low else (low, span)
    steps = (torch.minimum(torch.maximum(x, start), start + size) - start) * 255 / size
    expected = (steps + (steps.round() - steps).detach()) * size / 255 + start
    expected.backward(gradient)
    with torch.no_grad():
        torch.testing.assert_close(quantizer_kernels.forward(x, low, span, 256), expected)
        passed, by_low, by_size = quantizer_kernels.backward(gradient, x, low, span, 256, level_low)
    torch.testing.assert_close(passed, x.grad)
    torch.testing.assert_close(by_size, high.grad if level_low else span.grad, atol=1e-3, rtol=1e-3)
    if not level_low and low.any():
        torch.testing.assert_close(by_low, low.grad, atol=1e-3, rtol=1e-3)


def test_a_checkpoint_gives_identical_outputs_in_a_new_process_without_a_compiler(wrapped):
    training.save_checkpoint(wrapped, "q.safetensors")
    np.save("x.npy", X.numpy())
    script = (
        "import numpy as np, torch, tiny; from ovdeploy import training;"
        "model = training.wrap(tiny.TinyNet(), checkpoint='q.safetensors').eval();"
        "y = model(torch.tensor(np.load('x.npy'))); y.sum().backward(); np.save('y.npy', y.detach().numpy())"
    )
    script = f"import os, sys; os.environ.update(PATH='', CXX='none'); sys.path[:0] = {sys.path}; {script}"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert np.array_equal(np.load("y.npy"), wrapped(X).detach().numpy())


def test_export_takes_a_checkpoint_directly_once_its_code_is_named(wrapped):
    training.save_checkpoint(wrapped, "q.safetensors")
    with pytest.raises(InputError, match="Name it again with --arch"):
        ovdeploy.export("q.safetensors")
    assert ovdeploy.export("q.safetensors", arch=tiny.ARCH).manifest.precision == "int8"
    assert ovdeploy.export("q.safetensors", arch=tiny.ARCH, float_weights=True).manifest.precision == "fp32"


def test_training_state_comes_back_as_it_was(model):
    state = {"step": 3, "best": float("inf"), 7: (torch.arange(3), [None, "a", 0.1]), "seen": np.float32(0.5)}
    training.save_checkpoint(model, "float.safetensors", training_state=state)
    restored = training.load_checkpoint(tiny.TinyNet(), "float.safetensors")[1]
    assert str(restored) == str(state | {"seen": 0.5})
    with pytest.raises(InputError, match=r"cannot store a \w+Path"):
        training.save_checkpoint(model, "float.safetensors", training_state={"where": Path()})
    assert training.load_checkpoint(tiny.TinyNet(), "float.safetensors")[1]["step"] == 3


def test_compression_is_told_from_paths_and_states(wrapped, model, checkpoint):
    import nncf.torch

    theirs = {"state_dict": wrapped.state_dict(), "nncf_config": nncf.torch.get_config(wrapped)}
    torch.save(theirs, "theirs.pth")
    ours = training.save_checkpoint(wrapped, "ours.safetensors")
    config = training.nncf_config(wrapped)
    assert json.loads(json.dumps(config)) == config
    for source in (theirs, "theirs.pth", ours):
        assert training.is_compressed(source)
        assert json.loads(json.dumps(training.nncf_config(source))) == config
    assert training.is_compressed(wrapped.state_dict()) and training.nncf_config(wrapped.state_dict()) is None
    assert not training.is_compressed(checkpoint) and not training.is_compressed(model.state_dict())
    assert torch.equal(training.wrap(tiny.TinyNet(), checkpoint="theirs.pth").eval()(X), wrapped(X))
    assert len(repr(read_checkpoint(ours))) < 600


def rewritten(**changes):
    with safe_open(FIXTURE, "pt") as file:
        header = json.loads(file.metadata()["ovdeploy"])
    save_file(load_file(FIXTURE), "changed.safetensors", {"ovdeploy": json.dumps(header | changes)})
    return "changed.safetensors"


def test_a_version_1_checkpoint_opens_whole():
    model, state = training.load_checkpoint(tiny.TinyNet(), FIXTURE)
    assert training.is_compressed(model) and model.stem.out_channels == 8
    assert state["history"][-1]["epoch"] == 1 and state["optimizer"]["state"]
    assert model.eval()(X).argmax(1).tolist() == LABELS.tolist()
    bundle = ovdeploy.export(FIXTURE, arch=tiny.ARCH)
    assert (bundle.manifest.precision, bundle.manifest.labels) == ("int8", tiny.CLASSES)


def test_a_newer_or_damaged_header_is_refused():
    with pytest.raises(InputError, match=r"format version 2.*Upgrade"):
        training.is_compressed(rewritten(format_version=2))
    with pytest.raises(InputError, match=r"header .* is damaged"):
        training.is_compressed(rewritten(sizes=3))


@pytest.mark.parametrize(
    "changes",
    [
        {"architecture": "evil.py:build"},
        {"architecture": "timm:hf-hub:someone/model"},
        {"architecture": "timm:resnet18", "arguments": {"act_layer": "a/b"}},
    ],
)
def test_a_checkpoint_never_names_code_to_run_or_fetch(changes):
    Path("evil.py").write_text("open('ran', 'w')")
    with pytest.raises(InputError, match="holds no code"):
        ovdeploy.export(rewritten(**changes))
    assert not Path("ran").exists()


def test_a_gate_tames_its_wild_channel_before_any_quantizer_sees_it():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.spread, self.gate, self.mix = (nn.Conv2d(4, 4, 1) for _ in range(3))
            self.spread.weight.data[0] *= 1000
            self.gate.weight.data[:], self.gate.bias.data[:] = 0, torch.tensor([-7.0, 3, 3, 3])

        def forward(self, x):
            x = nn.functional.hardswish(self.spread(x))
            return self.mix(x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid())

    model, x = Gated().eval(), torch.randn(16, 4, 8, 8)
    wanted = model(x)
    assert (training.wrap(model, [x])(x) - wanted).square().mean() < 0.01 * wanted.var((0, 2, 3)).mean()
