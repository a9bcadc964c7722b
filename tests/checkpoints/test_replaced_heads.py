"""Checkpoints that users make from a library's model, and models whose packages are missing."""

import sys
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import lookup_models
import ovdeploy
from ovdeploy.checkpoints.architectures import build_architecture
from ovdeploy.checkpoints.loading import load_model

X = torch.rand(2, 3, 32, 32)


def saved_with(model, path, head):
    model.set_submodule(path, head)
    torch.save(model.state_dict(), "model.pth")
    return model.eval()


@pytest.mark.parametrize(
    ("arch", "path", "inputs", "is_named"),
    [
        ("torchvision:shufflenet_v2_x0_5", "fc", 1024, False),
        ("torchvision:mobilenet_v3_small", "classifier", 576, True),
        ("torchvision:mobilenet_v3_small", "classifier.3", 1024, True),
        ("timm:mobilenetv2_050", "classifier", 1280, True),
    ],
)
def test_dropout_and_linear_need_no_factory(arch, path, inputs, is_named):
    library, name = arch.split(":")
    model = timm.create_model(name) if library == "timm" else torchvision.models.get_model(name)
    saved_with(model, path, nn.Sequential(nn.Dropout(0.3), nn.Linear(inputs, 7)))
    loaded = load_model("model.pth", {"arch": arch} if is_named else {})
    assert (loaded.architecture, loaded.metadata.labels) == (arch, None)
    torch.testing.assert_close(loaded.module(X), model(X))


def test_a_head_that_may_have_an_activation_asks_for_it_and_keeps_it():
    layers = nn.Linear(1024, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 3)
    model = saved_with(torchvision.models.shufflenet_v2_x0_5(), "fc", nn.Sequential(*layers))
    arch = "torchvision:shufflenet_v2_x0_5"
    with pytest.raises(ovdeploy.InputError, match=r"Linear, BatchNorm1d, \?, \?, Linear.*head_layers=relu,dropout"):
        load_model("model.pth", {"arch": arch})
    loaded = load_model("model.pth", {"arch": arch, "arch_args": {"head_layers": "tanh,dropout"}})
    torch.testing.assert_close(loaded.module(X), model(X))
    # As a checkpoint of ovdeploy's own builds it again.
    assert isinstance(build_architecture(arch, loaded.arguments, model.state_dict()).module.fc[2], nn.Tanh)


@pytest.mark.parametrize(
    ("layers", "names"),
    [
        ((nn.Linear(1024, 1), nn.Sigmoid()), "sigmoid"),
        ((nn.Linear(1024, 8), nn.ReLU(), nn.Linear(8, 3), nn.LogSoftmax(1)), "relu,log_softmax"),
    ],
)
def test_a_head_may_end_in_a_layer_without_weights(layers, names):
    model = saved_with(torchvision.models.shufflenet_v2_x0_5(), "fc", nn.Sequential(*layers))
    loaded = load_model("model.pth", {"arch": "torchvision:shufflenet_v2_x0_5", "arch_args": {"head_layers": names}})
    torch.testing.assert_close(loaded.module(X), model(X))


def test_a_head_that_lacks_a_layer_is_no_replaced_one():
    weights = torchvision.models.mobilenet_v3_small().state_dict()
    torch.save({name: tensor for name, tensor in weights.items() if "classifier.3" not in name}, "model.pth")
    with pytest.raises(ovdeploy.InputError, match="missing from the checkpoint"):
        load_model("model.pth", {"arch": "torchvision:mobilenet_v3_small"})


@pytest.mark.parametrize(
    ("error", "package"),
    [
        (ModuleNotFoundError("No module named 'rjieba.cut'", name="rjieba.cut"), "rjieba"),
        (ImportError("You need to install fugashi to use MecabTokenizer."), "fugashi"),
        (ValueError("`tiktoken` is required to read a tiktoken file."), "sentencepiece"),
    ],
)
def test_a_package_that_the_tokenizer_lacks_is_named_with_its_install_line(error, package, monkeypatch):
    config = transformers.XLNetConfig(vocab_size=9, d_model=8, d_inner=8, n_layer=1, n_head=2)
    transformers.XLNetForSequenceClassification(config).save_pretrained("xlnet")
    if package == "sentencepiece":
        Path("xlnet/spiece.model").write_bytes(b"\n")
        monkeypatch.setitem(sys.modules, package, None)

    def lacking(*_, **__):
        raise error

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lacking)
    with pytest.raises(ovdeploy.InputError, match=f"Run: pip install {package}$"):
        ovdeploy.export("xlnet")


def test_a_model_without_a_length_limit_takes_long_texts():
    config = transformers.XLNetConfig(vocab_size=40, d_model=8, d_inner=8, n_layer=1, n_head=2, pad_token_id=0)
    model = transformers.XLNetForSequenceClassification(config).eval()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=lookup_models.tokenizer(), pad_token="[PAD]", padding_side="left"
    )
    for part in model, tokenizer:
        part.save_pretrained("xlnet")
    text = "the cat went to the sea " * 100
    wanted = model(**tokenizer(text, return_tensors="pt")).logits.softmax(1).max().item()
    assert ovdeploy.Predictor(ovdeploy.export("xlnet")).predict(text).score == pytest.approx(wanted, abs=1e-5)
