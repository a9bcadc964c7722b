import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

import ovdeploy
from ovdeploy import InputError, training
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.loading import LoadedModel

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.randn(16, 3, 8, 8, generator=torch.Generator().manual_seed(0))
# OpenVINO's fused kernels round some values to the next step, which here is 2% to 4% of the largest output.
ROUNDING = 0.01


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant, self.skip = ao.QuantStub(), ao.DeQuantStub(), torch.ao.nn.quantized.FloatFunctional()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.conv, self.relu = nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(inplace=True)
        self.last = nn.Sequential(nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8))
        self.head = nn.Sequential(nn.Linear(32, 6), nn.BatchNorm1d(6))

    def forward(self, x):
        x = nn.functional.max_pool2d(self.stem(self.quant(x)), 2)
        x = self.relu(self.skip.add(x, self.conv(x)))
        return self.dequant(self.head(self.last(x).relu().flatten(1)))


def learnable(**options):
    return _LearnableFakeQuantize.with_args(observer=ao.MovingAverageMinMaxObserver, **options)


LEARNABLE = ao.QConfig(
    learnable(), learnable(quant_min=-128, quant_max=127, dtype=torch.qint8, qscheme=torch.per_tensor_symmetric)
)


def prepared(qconfig=None, fuse=True):
    model = Net()
    if fuse:
        ao.fuse_modules_qat(model, [["stem.0", "stem.1", "stem.2"], ["last.0", "last.1"], ["head.0", "head.1"]], True)
    model.qconfig = qconfig or ao.get_default_qat_qconfig("x86")
    return ao.prepare_qat(model)


def trained(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for step in range(12):
        if step == 9:
            model.apply(lambda part: getattr(part, "enable_param_learning", int)())
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(X), torch.arange(16) % 6).backward()
        optimizer.step()
    return model.eval()


def with_fixed_ranges(model):
    model = copy.deepcopy(model)
    model.apply(ao.disable_observer)
    return model


FORMS = {
    "per channel, fused": prepared,
    "per tensor, unfused": lambda: prepared(ao.get_default_qat_qconfig("qnnpack", version=0), fuse=False),
    "learnable": lambda: prepared(LEARNABLE),
    "fx": lambda: quantize_fx.prepare_qat_fx(Net(), ao.get_default_qat_qconfig_mapping("x86"), (X,)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_layer_runs_in_int8_on_the_ranges_of_training(form):
    model = trained(FORMS[form]())
    before = copy.deepcopy(model.state_dict())
    bundle = ovdeploy.export(model, X[:1] * 5)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert bundle.manifest.precision == "int8"
    assert [layer.precision for layer in ovdeploy.inspect(bundle).layers].count("int8") == 4
    # Three times the training data is clipped, so other ranges would give other answers.
    wanted = with_fixed_ranges(model)(X * 3).detach().numpy()
    # Without VNNI, only emulation adds 8-bit weights' products exactly.
    (got,) = LoadedModel.load(bundle, Settings()).engine({"x": (X * 3).numpy()}).values()
    assert np.abs(got - wanted).mean() < ROUNDING * np.abs(wanted).max()


def calibrated(*layers):
    model = nn.Sequential(ao.QuantStub(), *layers)
    model.qconfig = ao.get_default_qat_qconfig("x86")
    ao.prepare_qat(model, inplace=True)(X)
    return with_fixed_ranges(model.eval())


def test_a_filter_of_one_sign_does_not_keep_its_layer_in_float():
    depthwise = nn.Conv2d(16, 16, 3, groups=16)
    depthwise.weight.data[0].abs_()
    model = calibrated(nn.Conv2d(3, 16, 1), depthwise)
    bundle, wanted = ovdeploy.export(model, X[:1]), model(X).detach().numpy()
    assert [layer.precision for layer in ovdeploy.inspect(bundle).layers] == ["int8"] * 2
    assert np.abs(ovdeploy.Predictor(bundle)(X) - wanted).mean() < ROUNDING * np.abs(wanted).max()


def test_a_checkpoint_needs_the_prepared_architecture():
    model = trained(prepared())
    torch.save(model.state_dict(), "qat.pth")
    for arch in (None, f"{__file__}:Net"):
        with pytest.raises(InputError, match=r"torch\.ao's fake quantizers.*prepare_qat"):
            ovdeploy.export("qat.pth", X[:1], arch=arch)
    bundle = ovdeploy.export("qat.pth", X[:1], arch=f"{__file__}:prepared")
    wanted = with_fixed_ranges(model)(X).detach().numpy()
    assert np.abs(ovdeploy.Predictor(bundle)(X) - wanted).mean() < ROUNDING * np.abs(wanted).max()


def test_what_cannot_run_in_int8_is_refused():
    sixteen_bits = ao.FakeQuantize.with_args(quant_min=0, quant_max=2**16 - 1, dtype=torch.qint32)
    with pytest.raises(InputError, match=r"have seen no data.*calibrate"):
        ovdeploy.export(prepared(), X[:1])
    with pytest.raises(InputError, match=r"16 bits.*Train with 8"):
        ovdeploy.export(trained(prepared(ao.QConfig(sixteen_bits, ao.default_weight_fake_quant))), X[:1])
    with pytest.raises(InputError, match=r"torch\.ao's quantizers.*Export it as it is"):
        training.wrap(prepared(), [X])
    assert not list(Path().iterdir())


@pytest.mark.parametrize("qconfig", [ao.default_weight_only_qconfig, None])
def test_quantizers_that_leave_activations_alone_give_float_arithmetic(qconfig):
    model = with_fixed_ranges(trained(prepared(qconfig)))
    if qconfig is None:
        model.apply(ao.disable_fake_quant)
    bundle = ovdeploy.export(model, X[:1])
    assert bundle.manifest.precision == "fp32"
    np.testing.assert_allclose(ovdeploy.Predictor(bundle)(X), model(X).detach(), atol=1e-3)
