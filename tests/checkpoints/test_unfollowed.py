"""What a model's own files say is followed, or the export stops and says how to go on."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import ovdeploy
import tiny_text
from ovdeploy.checkpoints import timm_models, torchvision_models
from ovdeploy.checkpoints.loading import load_model
from ovdeploy.checkpoints.sentence_configs import SentenceConfig
from ovdeploy.modalities.image import preprocess_image

SQUARE = {"height": 32, "width": 32}


def save_vision_model(processor, channels=3):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic", "num_channels": channels}
    transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)).save_pretrained("vision")
    if processor:
        processor.save_pretrained("vision")
    return Path("vision")


@pytest.mark.parametrize(
    ("processor", "options", "mode"),
    [
        ("EfficientNet", {"size": SQUARE, "rescale_offset": True, "rescale_factor": 1 / 127.5}, "RGB"),
        ("ViT", {"size": SQUARE, "do_rescale": False, "do_normalize": False}, "RGB"),
        ("ViT", {"size": SQUARE, "image_mean": [0.2], "image_std": [0.3]}, "L"),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": SQUARE}, "RGB"),
        ("MobileViT", {"size": {"shortest_edge": 36}, "crop_size": SQUARE}, "RGB"),
    ],
)
def test_a_processors_own_scaling_and_cropping_are_followed(processor, options, mode):
    folder = save_vision_model(getattr(transformers, f"{processor}ImageProcessor")(**options), len(mode))
    metadata = load_model(folder, {}).metadata
    own = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 83, 3), np.uint8)).convert(mode)
    assert metadata.unfollowed is None
    np.testing.assert_allclose(
        preprocess_image(image, metadata.preprocessing)[0], own(image)["pixel_values"][0], rtol=1e-4, atol=1e-4
    )


def test_a_processor_that_cannot_be_followed_is_refused_until_the_user_states_a_size():
    folder = save_vision_model(transformers.DPTImageProcessor(size=SQUARE, keep_aspect_ratio=True))
    with pytest.raises(ovdeploy.InputError, match=r"DPTImageProcessor resizes.*--resize 32x32"):
        ovdeploy.export(folder)
    manifest = ovdeploy.export(folder, resize=(32, 32)).manifest
    assert (manifest.preprocessing.mean, manifest.guessed) == (pytest.approx((0.5,) * 3), ())


def test_an_image_model_without_its_processor_needs_a_mean_and_a_deviation():
    folder = save_vision_model(None)
    with pytest.raises(ovdeploy.InputError, match=r"without a usable image processor.*--mean R,G,B --std R,G,B"):
        ovdeploy.export(folder, input_shape="1,3,32,32")
    assert ovdeploy.export(folder, input_shape="1,3,32,32", mean=0.5, std=0.25).manifest.preprocessing.std == (0.25,)


@pytest.mark.parametrize(
    ("mode", "width", "is_followed"), [("border", 32, False), ("center", 48, False), ("squash", 48, True)]
)
def test_timms_crop_modes(mode, width, is_followed):
    config = {"input_size": (3, 32, width), "crop_mode": mode, "interpolation": "bicubic", "mean": (0,), "std": (1,)}
    assert (timm_models.metadata(config, 5, guessed=False).unfollowed is None) == is_followed


def test_torchvisions_segmenters_and_detectors_get_images_of_the_shape_that_they_know(monkeypatch):
    monkeypatch.setattr(torchvision_models, "_build", lambda *_: nn.Identity())
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8))
    segmenter = torchvision_models.build("fcn_resnet50", {}, None).metadata.preprocessing
    own = torchvision.models.segmentation.FCN_ResNet50_Weights.DEFAULT.transforms()
    np.testing.assert_allclose(preprocess_image(image, segmenter)[0], own(image), atol=1e-5)
    for name, resized in (("retinanet_resnet50_fpn", (533, 800)), ("ssd300_vgg16", (300, 300))):
        detector = torchvision_models.build(name, {}, None).metadata.preprocessing
        assert preprocess_image(image, detector)[1].resized == resized


def test_googlenets_weights_do_not_say_whether_it_rescales_its_input():
    torch.save(torchvision.models.googlenet(aux_logits=False, init_weights=False).state_dict(), "net.pth")
    with pytest.raises(ovdeploy.InputError, match="transform_input=true"):
        ovdeploy.export("net.pth", arch="torchvision:googlenet")
    options = {"arch": "torchvision:googlenet", "arch_args": {"transform_input": True}}
    assert load_model("net.pth", options).metadata.unfollowed is None


def test_saved_class_names_come_before_an_architectures_usual_ones():
    names = [f"product {number}" for number in range(1000)]
    torch.save({"state_dict": torchvision.models.squeezenet1_1().state_dict(), "classes": names}, "net.pth")
    assert load_model("net.pth", {"arch": "torchvision:squeezenet1_1"}).metadata.labels == tuple(names)


@pytest.mark.parametrize(("extra", "is_refused"), [("crf.transitions", True), ("cls.predictions.bias", False)])
def test_weights_that_the_class_leaves_out_are_refused_unless_they_are_from_pretraining(extra, is_refused):
    folder = tiny_text.save(Path("text"))
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(weights | {extra: torch.ones(2)}, folder / "model.safetensors", {"format": "pt"})
    if is_refused:
        with pytest.raises(ovdeploy.InputError, match=r"no place for the weights crf\.transitions"):
            load_model(folder, {})
    else:
        assert load_model(folder, {}).metadata.task == "classification"


def test_a_causal_model_is_pooled_at_its_last_token():
    folder = tiny_text.save(Path("text"))
    (folder / "model.safetensors").unlink()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).eval()
    model.save_pretrained(folder)
    ids = torch.tensor([[3, 7, 9, 4]])
    embedded = load_model(folder, {"task": "embedding"}).module(input_ids=ids, attention_mask=torch.ones_like(ids))
    torch.testing.assert_close(embedded["embedding"], model.model(ids).last_hidden_state[:, -1])


def test_a_length_setting_of_sentence_transformers_that_is_not_followed_is_refused():
    modules = [("Transformer", ""), ("Pooling", "pool")]
    files = {
        "modules.json": [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules],
        "pool/config.json": {"pooling_mode": "mean"},
        "sentence_bert_config.json": {"query_length": 8},
    }
    Path("pool").mkdir()
    for name, content in files.items():
        Path(name).write_text(json.dumps(content))
    with pytest.raises(ovdeploy.InputError, match="cannot follow the setting query_length"):
        SentenceConfig.read("model", lambda name: Path(name) if name in files else None)


class Tempered(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.temperature = 1.0

    def get_extra_state(self):
        return self.temperature

    def set_extra_state(self, state):
        self.temperature = state


def test_extra_state_that_the_checkpoint_lacks_is_not_left_as_built():
    save_file(nn.Linear(4, 2).state_dict(), "net.safetensors")
    with pytest.raises(ovdeploy.InputError, match="lacks _extra_state"):
        load_model("net.safetensors", {"arch": f"{__file__}:Tempered"})


class Amplified(nn.Module):
    def forward(self, x):
        return x * 4000


def test_an_image_output_in_no_usual_range_must_be_named():
    with pytest.raises(ovdeploy.InputError, match=r"runs from 0 to 4e\+03.*--output-range"):
        ovdeploy.export(Amplified(), input_shape="1,3,16,16", task="image-to-image")
