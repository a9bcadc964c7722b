import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file

import ovdeploy
from ovdeploy.checkpoints import timm_models
from ovdeploy.checkpoints.loading import load_model
from ovdeploy.modalities.image import preprocess_image


@pytest.mark.parametrize(
    ("name", "options", "size"),
    [
        ("squeezenet1_1", {"num_classes": 7}, 224),
        ("mnasnet0_5", {"num_classes": 2}, 224),
        ("regnet_x_400mf", {}, 224),
        ("efficientnet_b1", {"num_classes": 4}, 240),
        ("googlenet", {"num_classes": 5, "aux_logits": False, "init_weights": False}, 224),
        ("lraspp_mobilenet_v3_large", {"num_classes": 3, "weights_backbone": None}, 520),
    ],
)
def test_torchvision_is_recognised_with_its_class_count(name, options, size):
    weights = torchvision.models.get_model(name, **options).state_dict()
    save_file({f"module.{key}": tensor.contiguous() for key, tensor in weights.items()}, "model.bin")
    loaded = load_model("model.bin", {})
    assert (loaded.architecture, loaded.metadata.preprocessing.size) == (f"torchvision:{name}", (size, size))
    assert (loaded.metadata.labels is None) == ("num_classes" in options)
    assert all(torch.equal(tensor, weights[key]) for key, tensor in loaded.module.state_dict().items())


def test_torchvision_wins_over_timms_look_alike():
    torch.save(timm.create_model("resnet18", num_classes=2).state_dict(), "model.pth")
    assert load_model("model.pth", {}).architecture == "torchvision:resnet18"


def test_timm_is_recognised():
    torch.save(timm.create_model("convnext_atto", num_classes=6).state_dict(), "model.pth")
    assert load_model("model.pth", {}).architecture == "timm:convnext_atto"


def test_look_alikes_that_compute_differently_are_listed_unless_metadata_tells():
    weights = timm.create_model("mobilenetv3_small_100", num_classes=2).state_dict()
    torch.save(weights, "bare.pth")
    with pytest.raises(ovdeploy.InputError, match=r"timm:mobilenetv3_small_100, timm:tf_mobilenetv3_small_100.*--arch"):
        load_model("bare.pth", {})
    torch.save({"state_dict": weights, "arch": "tf_mobilenetv3_small_100"}, "named.pth")
    assert load_model("named.pth", {}).architecture == "timm:tf_mobilenetv3_small_100"


def test_metadata_never_names_code(model):
    Path("payload.py").write_text("import os; os.mkdir('ran')")
    torch.save({"state_dict": model.state_dict(), "arch": "payload.py:net"}, "model.pth")
    with pytest.raises(ovdeploy.InputError, match=r"fit no model.*--arch"):
        load_model("model.pth", {})
    assert not Path("ran").exists()


def test_timms_config_beside_the_weights_gives_architecture_preprocessing_and_labels():
    Path("saved").mkdir()
    save_file(timm.create_model("test_resnet", num_classes=2).state_dict(), "saved/model.safetensors")
    pretrained = {"input_size": [3, 64, 64], "crop_pct": 0.8, "mean": [0.1, 0.2, 0.3]}
    config = {"architecture": "test_resnet", "label_names": ["cat", "dog"], "pretrained_cfg": pretrained}
    Path("saved/config.json").write_text(json.dumps(config))
    for source in ("saved", "saved/model.safetensors"):
        metadata = load_model(source, {}).metadata
        assert (metadata.preprocessing.resize, metadata.preprocessing.mean) == (80, (0.1, 0.2, 0.3))
        assert metadata.labels == ("cat", "dog")


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "vit_base_patch16_384", "convnext_base.fb_in22k_ft_in1k_384"])
def test_preprocessing_equals_timms_own_transform(name):
    config = timm.models.get_pretrained_cfg(name).to_dict()
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (301, 457, 3), np.uint8))
    wanted = timm.data.create_transform(**timm.data.resolve_data_config(config))(image)
    spec = timm_models.metadata(config, 1000, guessed=False).preprocessing
    np.testing.assert_array_equal(preprocess_image(image, spec)[0], wanted.numpy())
