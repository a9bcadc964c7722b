"""Image and text models, from transformers' files to a verdict, against what transformers itself computes."""

import csv
import dataclasses
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import openvino as ov
import pytest
import torch
import transformers
from tokenizers import Tokenizer

import ovdeploy
import tiny_towers
from ovdeploy import Bundle, InputError, Predictor
from ovdeploy.bundle.publishing import save_ir, write_manifest, write_with_tower
from ovdeploy.graph.precision import graph_precision
from tiny_towers import COLOURS, picture, siglip_ids

PICTURES = [picture("red", "blue", 0), picture("green", "green", 1).resize((40, 24))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("towers")


@pytest.fixture(scope="module")
def saved(folder):
    return tiny_towers.save_siglip(folder / "siglip")


@pytest.fixture(scope="module")
def classes(folder):
    return tiny_towers.write_classes(folder / "classes", 120)


@pytest.fixture(scope="module")
def captions(folder):
    return tiny_towers.write_captioned(folder / "pictures", 108)


@pytest.fixture(scope="module")
def table(folder, captions):
    with (folder / "captions.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "caption"), *((f"pictures/{n}", text) for n, text in captions.items())])
    return folder / "captions.csv"


@pytest.fixture(scope="module")
def siglip(folder, saved, classes):
    return ovdeploy.export(saved, output=folder / "siglip.ov", data=classes)


@pytest.fixture(scope="module")
def on_classes(folder, siglip, classes):
    return ovdeploy.quantize(siglip, classes, output=folder / "classes.ov", drop=0.05, confidence=0.5)


@pytest.fixture(scope="module")
def on_captions(folder, siglip, table):
    return ovdeploy.quantize(siglip, table, output=folder / "captions.ov", drop=0.05, confidence=0.5)


def run_siglip(saved, images, texts):
    processor = transformers.SiglipImageProcessorPil.from_pretrained(saved)
    tokens = torch.tensor([siglip_ids(text) for text in texts])
    with torch.no_grad():
        return transformers.SiglipModel.from_pretrained(saved)(tokens, **processor(images, return_tensors="pt"))


def precisions_in(bundle):
    return graph_precision(bundle.read_model()), graph_precision(bundle.part("text").read_model())


def test_siglip_gives_the_vectors_and_scores_of_transformers(saved, siglip):
    plain = ["green", "red and blue", "a photo of " * 3 + "a photo"]
    # Capitals and punctuation go, and a long text is cut before its last token, which stays </s>.
    written = ["<Green/>", "  Red, and\tBLUE!", "a photo of " * 9]
    wanted = run_siglip(saved, PICTURES, plain)
    with Predictor(siglip) as predictor:
        np.testing.assert_allclose(predictor.embed(PICTURES, modality="image"), wanted.image_embeds, atol=1e-5)
        np.testing.assert_allclose(predictor.embed(written, modality="text"), wanted.text_embeds, atol=1e-5)
        np.testing.assert_allclose(predictor.predict(PICTURES[0]).values, wanted.image_embeds[0], atol=1e-5)
        prediction = predictor.predict(PICTURES[0], candidates=written)
    assert prediction.label == written[1]
    np.testing.assert_allclose(
        prediction.scores, wanted.logits_per_image[0].sigmoid()[list(prediction.indices)], rtol=1e-3
    )
    assert siglip.manifest.labels is None


def test_clip_gives_the_vectors_and_scores_of_transformers(tmp_path):
    saved = tiny_towers.save_clip(tmp_path / "clip")
    texts = ["a cat", "Two dogs", "a bird in a tall tree", "a cow"]
    tokens = transformers.CLIPTokenizer.from_pretrained(saved)(texts, padding=True, return_tensors="pt")
    pixels = transformers.CLIPImageProcessorPil.from_pretrained(saved)(PICTURES, return_tensors="pt")
    with torch.no_grad():
        wanted = transformers.CLIPModel.from_pretrained(saved)(**tokens, **pixels)
    bundle = ovdeploy.export(saved, labels=texts)
    # Its texts need no padding, so short ones run sooner.
    assert bundle.part("text").signature.inputs[0].shape == (None, None)
    with Predictor(bundle) as predictor:
        np.testing.assert_allclose(predictor.embed(PICTURES), wanted.image_embeds, atol=1e-5)
        np.testing.assert_allclose(predictor.embed(texts, modality="text"), wanted.text_embeds, atol=1e-5)
        for prediction, logits in zip(predictor.predict_many(PICTURES), wanted.logits_per_image, strict=True):
            assert prediction.labels == tuple(texts[index] for index in logits.argsort(descending=True))
            np.testing.assert_allclose(prediction.scores, logits.softmax(0).sort(descending=True)[0], rtol=1e-3)


def test_a_model_without_its_tokenizer_is_refused(saved):
    bare = shutil.copytree(saved, "bare", ignore=shutil.ignore_patterns("spiece.model"))
    with pytest.raises(InputError, match="needs a tokenizer"):
        ovdeploy.export(bare)


def test_class_folders_are_scored_by_zero_shot_accuracy(saved, siglip, classes):
    # One picture is in the wrong folder.
    data = Path(shutil.copytree(classes, "data"))
    (data / "red" / "4.png").rename(data / "blue" / "4.png")
    files = sorted(data.glob("*/*.png"))
    images = [tiny_towers.Image.open(file).convert("RGB") for file in files]
    said = run_siglip(saved, images, [f"this is a photo of {name}" for name in COLOURS]).logits_per_image.argmax(1)
    wanted = np.mean([list(COLOURS)[index] == file.parent.name for index, file in zip(said, files, strict=True)])
    result = ovdeploy.evaluate(siglip, data, confusion=True)
    assert (result.metric, result.value) == ("top1", pytest.approx(wanted))
    assert 0.9 < wanted < 1
    assert result.confusion.labels == tuple(COLOURS)
    assert result.confusion.counts[0][4] == 1
    assert "This is a photo of blue." in result.assumptions[0]
    as_pairs = [(image, file.parent.name) for image, file in zip(images, files, strict=True)]
    assert ovdeploy.evaluate(siglip, as_pairs).value == pytest.approx(wanted)


@pytest.mark.parametrize("form", ["table", "lists", "coco", "text files", "python"])
def test_captions_are_scored_by_recall_in_any_form(siglip, folder, captions, form):
    data = Path(shutil.copytree(folder / "pictures", "data"))
    # Each picture has a second caption, and the last ten have only wrong ones.
    names = list(captions)[:36]
    own = {name: [captions[name], f"{captions[name]} photo"] for name in names}
    own |= {name: [f"a photo {'a ' * number}", "of " * (number + 1) + "a"] for number, name in enumerate(names[-10:])}
    for name in captions.keys() - own.keys():
        (data / name).unlink()
    rows = [(name, text) for name in own for text in own[name]]
    if form == "table":
        (data / "list.tsv").write_text("".join(f"{name}\t{text}\n" for name, text in [("photo", "what"), *rows]))
    elif form == "lists":
        (data / "metadata.jsonl").write_text("\n".join(json.dumps({"file_name": n, "text": own[n]}) for n in own))
    elif form == "coco":
        images = [{"id": name[:-4], "file_name": name} for name in own]
        annotations = [{"image_id": int(name[:-4]), "caption": text} for name, text in rows]
        (data / "captions_val.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    elif form == "text files":
        for name, texts in own.items():
            (data / name).with_suffix(".txt").write_text("\n".join(texts) + "\n")
    with Predictor(siglip) as predictor:
        cosines = (
            predictor.embed([data / name for name in own]) @ predictor.embed([t for _, t in rows], modality="text").T
        )
    wanted = np.mean([number in np.argsort(-row)[:5] // 2 for number, row in enumerate(cosines)])
    result = ovdeploy.evaluate(siglip, ((data / name, own[name]) for name in own) if form == "python" else data)
    assert (result.metric, result.samples, result.value) == ("recall5", 36, pytest.approx(wanted))
    assert 0.5 < wanted < 0.8


def test_with_classes_the_text_tower_stays_in_float(siglip, on_classes, classes, cli):
    result = on_classes
    assert (result.met, result.metric, result.float_towers) == (True, "top1", ("text",))
    assert precisions_in(result.bundle) == ("int8", "fp32")
    assert result.bundle.read_file("text.bin") == siglip.read_file("text.bin")
    assert result.bundle.manifest.labels is None
    assert result.size_bytes > (result.bundle.path / "text.bin").stat().st_size
    assert "text tower stays in float" in ovdeploy.report(result.bundle, data=classes, output="page.html").read_text()
    shown = cli("predict", result.bundle, classes / "red" / "4.png", "--candidates", "green, this is a photo of red")
    assert ": this is a photo of red " in shown.out
    assert "32 numbers" in cli("predict", result.bundle, "red", "--modality", "text").out


def test_with_captions_both_towers_are_quantized(on_captions):
    result = on_captions
    assert (result.met, result.metric, result.float_towers) == (True, "recall5", ())
    assert precisions_in(result.bundle) == ("int8", "int8")
    assert any(layer.name.startswith("text_model") and layer.has_precision("int8") for layer in result.layers)


def test_a_verdict_is_on_the_text_tower_that_ships(siglip, on_captions, table):
    broken = Path(shutil.copytree(on_captions.bundle, "broken.ov"))
    graph = on_captions.bundle.part("text").read_model()
    (result,) = graph.get_results()
    result.input(0).replace_source_output(ov.opset13.negative(result.input_value(0)).output(0))
    save_ir(graph, broken, name="text")
    write_manifest(broken, on_captions.bundle.manifest)
    assert ovdeploy.evaluate(on_captions.bundle, table).value > 0.8
    assert ovdeploy.evaluate(broken, table).value < 0.1
    assert ovdeploy.compare(siglip, broken, data=table, drop=0.05).drop > 0.7


def test_bare_images_are_judged_by_their_neighbours(siglip, folder, captions):
    result = ovdeploy.quantize(siglip, folder / "pictures", output="bare.ov", drop=0.1, confidence=0.5)
    assert (result.met, result.metric, result.float_towers) == (True, "agreement", ("text",))
    assert 0.9 < result.changes.figures["cosine_to_float"] < 1


def test_with_only_texts_the_image_tower_stays_in_float(siglip):
    words = np.random.default_rng(0).choice(tiny_towers.WORDS, (80, 6))
    Path("texts.txt").write_text("".join(" ".join(row) + "\n" for row in words))
    result = ovdeploy.quantize(siglip, "texts.txt", output="texts.ov", drop=0.1, confidence=0.5)
    assert (result.met, result.float_towers) == (True, ("image",))
    assert precisions_in(result.bundle) == ("fp32", "int8")
    assert Predictor(result.bundle).predict(PICTURES[0], candidates=["green and pink", "red and blue"]).indices[0] == 1
    assert "image tower stays" in ovdeploy.report(result.bundle, data="texts.txt", output="page.html").read_text()


@pytest.mark.parametrize("judged", [{"inference_precision": "bf16"}, {"faster_precision": "bf16"}])
def test_a_text_tower_that_was_judged_alone_has_its_own_arithmetic(siglip, tmp_path, judged):
    alone = tmp_path / "alone"
    whole = tmp_path / "whole"
    alone.mkdir()
    whole.mkdir()
    text = siglip.part("text")
    save_ir(text.read_model(), alone)
    (alone / "tokenizer.json").write_bytes(text.read_file("tokenizer.json"))
    tower = write_manifest(alone, dataclasses.replace(text.manifest, **judged))
    write_with_tower(whole, siglip, "text", tower)
    assert Bundle(whole).manifest.inference_precisions == ("f32",)
    assert Bundle(whole).part("text").manifest.inference_precisions == tower.manifest.inference_precisions != ("f32",)


def test_without_data_the_weights_of_both_towers_are_compressed(siglip):
    # As on another machine, which has no record of the data that the export was checked on.
    copy = Path(shutil.copytree(siglip, "copy.ov"))
    write_manifest(copy, dataclasses.replace(siglip.manifest, id=None))
    result = ovdeploy.quantize(copy, weights_only=True, output="weights.ov")
    assert precisions_in(result.bundle) == ("int8-weights", "int8-weights")


def test_optimize_keeps_both_towers(siglip, classes):
    result = ovdeploy.optimize(siglip, classes, output="best.ov", drop=0.2, confidence=0.5, max_trials=1)
    assert result.met
    assert Predictor(result.bundle).predict(PICTURES[0], candidates=["green and pink", "red and blue"]).indices[0] == 1
    assert ovdeploy.benchmark(result.bundle, seconds=0.01).results


def test_what_would_lose_a_tower_is_refused(saved, siglip, classes):
    with pytest.raises(InputError, match="two towers"):
        ovdeploy.export(siglip, output="again.ov")
    with pytest.raises(InputError, match="two towers"):
        ovdeploy.quantize(siglip, classes, output="onnx.ov", format="onnx")
    with pytest.raises(InputError, match="two towers"):
        ovdeploy.finetune(saved, data=classes, train_data=classes)


def test_a_standalone_package_has_both_towers(on_captions, table):
    bundle = on_captions.bundle
    result = ovdeploy.package(bundle, output="package", data=table)
    assert result.met
    assert "sigmoid" in result.notes[-1]
    ids = Tokenizer.from_file("package/tokenizer.json").encode("Red and blue.").ids
    assert ids == siglip_ids("red and blue")
    vector = ov.compile_model("package/text.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(np.array([ids]))[0]
    np.testing.assert_allclose(vector, Predictor(bundle).embed(["Red and blue."], modality="text"), atol=1e-5)
    with pytest.raises(InputError, match="two towers"):
        ovdeploy.package(bundle, target="ovms")


def test_a_view_of_the_text_tower_survives_pickling(siglip):
    predictor = Predictor(Bundle(siglip).for_modality("text"))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(predictor)).embed(["red"]), predictor.embed(["red"]))
