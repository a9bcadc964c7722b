import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import ovdeploy
from ovdeploy.checkpoints.loading import load_model
from ovdeploy.modalities.image import preprocess_image
from tiny_text import TEXTS


def test_a_text_model_keeps_its_input_names_and_answers_as_transformers_does(text_folder, text_bundle):
    assert [str(spec) for spec in text_bundle.signature.inputs] == [
        "input_ids [?, ?] int64",
        "attention_mask [?, ?] int64",
    ]
    original = transformers.AutoModelForSequenceClassification.from_pretrained(text_folder)
    encoded = transformers.AutoTokenizer.from_pretrained(text_folder)(TEXTS[:5], padding=True, return_tensors="pt")
    wanted = original(**encoded).logits.detach()
    predictor = ovdeploy.Predictor(text_bundle)
    np.testing.assert_allclose(predictor(**encoded), wanted, atol=1e-4)
    for prediction, scores in zip(predictor.predict_many(TEXTS[:5]), wanted.softmax(1), strict=True):
        assert prediction.label == ("negative", "positive")[scores.argmax()]
        assert prediction.score == pytest.approx(scores.max().item(), abs=1e-4)
    assert predictor.predict("good " * 500).label == "positive"


def test_a_fixed_length_pads_each_text(text_folder, text_bundle):
    fixed = ovdeploy.export(text_folder, input_shape="1,20")
    assert fixed.signature.inputs[1].shape == (None, 20)
    scores = [ovdeploy.Predictor(bundle).predict(TEXTS[0]).scores for bundle in (fixed, text_bundle)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


def test_a_config_beside_a_checkpoint_names_the_architecture(text_folder):
    shutil.copytree(text_folder, "run")
    weights = {name: tensor + 1 for name, tensor in load_file("run/model.safetensors").items()}
    torch.save({"state_dict": {f"module.{name}": tensor for name, tensor in weights.items()}}, "run/epoch3.ckpt")
    assert torch.equal(load_model("run/epoch3.ckpt", {}).module.classifier.bias, weights["classifier.bias"])


def test_missing_weights_are_never_made_up(text_folder):
    shutil.copytree(text_folder, "cut")
    weights = {name: tensor.clone() for name, tensor in load_file("cut/model.safetensors").items()}
    del weights["classifier.weight"]
    save_file(weights, "cut/model.safetensors", {"format": "pt"})
    with pytest.raises(ovdeploy.InputError, match=r"lack classifier\.weight"):
        load_model("cut", {})


@pytest.mark.parametrize(
    ("processor", "options"),
    [
        ("ViTImageProcessor", {"size": {"height": 40, "width": 56}}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 33}, "crop_pct": 0.875}),
        ("BitImageProcessor", {"size": {"shortest_edge": 41}, "crop_size": {"height": 32, "width": 32}}),
        ("DetrImageProcessor", {"size": {"shortest_edge": 60, "longest_edge": 100}}),
    ],
)
def test_preprocessing_equals_the_models_own_processor(processor, options):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    transformers.ResNetForImageClassification(config).save_pretrained("vision")
    getattr(transformers, processor)(**options).save_pretrained("vision")
    spec = load_model(Path("vision"), {}).metadata.preprocessing
    own = transformers.AutoImageProcessor.from_pretrained("vision", backend="pil")
    for size in [(90, 127), (127, 90), (70, 211), (333, 101), (64, 64)]:
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
        np.testing.assert_allclose(preprocess_image(image, spec)[0], own(image)["pixel_values"][0], atol=1e-5)


def tiny_detector(kind):
    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    sizes = {"d_model": 8, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "encoder_layers": 1, "decoder_layers": 1}
    config = getattr(transformers, f"{kind}Config")(backbone_config=backbone, num_labels=3, **sizes)
    getattr(transformers, f"{kind}ForObjectDetection")(config).save_pretrained(kind)
    transformers.DetrImageProcessor(size={"shortest_edge": 32, "longest_edge": 64}).save_pretrained(kind)
    return Path(kind)


@pytest.mark.parametrize(("kind", "decoder"), [("Detr", None), ("ConditionalDetr", "rt-detr")])
def test_only_a_detector_with_a_class_for_no_object_is_read_as_detr(kind, decoder):
    metadata = load_model(tiny_detector(kind), {}).metadata
    assert (metadata.task, metadata.outputs, metadata.decoder) == ("detection", ("logits", "pred_boxes"), decoder)


@pytest.mark.parametrize(("problem", "task"), [("multi_label_classification", "multi-label"), ("regression",) * 2])
def test_the_problem_type_is_the_task(text_folder, problem, task):
    assert load_model(text_folder, {"arch_args": {"problem_type": problem}}).metadata.task == task


def test_a_backbone_that_needs_timm_names_the_extra(text_folder, monkeypatch):
    def lacking(*_, **__):
        raise ImportError("TimmBackbone requires the timm library but it was not found in your environment.")

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", lacking)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ovdeploy.InputError, match=r"backbone of .* needs the timm extra"):
        load_model(text_folder, {})
