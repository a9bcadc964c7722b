"""Tiny models of each Hugging Face class, against what their own libraries say."""

import contextlib
import copy
import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import lookup_models
import ovdeploy
from ovdeploy.checkpoints.loading import load_model
from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.checkpoints.own_format import write_checkpoint
from ovdeploy.training.sources import open_trainable

TEXTS = ["The CAT went to the sea", "", "a dog", "sun " * 30, "war and ice and tea and oak ."]
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def text_model(kind, folder, **settings):
    vocabulary = {token: n for n, token in enumerate([*lookup_models.VOCABULARY, "[MASK]"])}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(folder)
    model = getattr(transformers, kind)
    model(model.config_class(vocab_size=len(vocabulary), initializer_range=0.3, **SIZES | settings)).save_pretrained(
        folder
    )
    return Path(folder)


@pytest.fixture(scope="module")
def sentence(tmp_path_factory):
    """One with every module and every way to pool, as sentence-transformers saves and loads it."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    folder = tmp_path_factory.mktemp("sentence")
    torch.manual_seed(0)
    steps = [
        modules.Transformer(str(text_model("BertModel", folder / "bare")), max_seq_length=20),
        modules.Pooling(32, MODES, include_prompt=False),
        modules.Dense(6 * 32, 24, use_residual=True),
        modules.LayerNorm(24),
        modules.Dropout(),
        modules.Dense(24, 24, bias=False, activation_function=torch.nn.GELU()),
        modules.Normalize(),
    ]
    prompts = {"query": "where to ", "document": "saw "}
    whole = SentenceTransformer(modules=steps, prompts=prompts, default_prompt_name="document", truncate_dim=16)
    whole.save(str(folder / "model"), create_model_card=False)
    (folder / "model/sentence_bert_config.json").write_text('{"max_seq_length": 20, "do_lower_case": true}')
    bundle = ovdeploy.export(folder / "model", output=folder / "model.ov")
    return folder / "model", bundle, SentenceTransformer(str(folder / "model"))


@pytest.mark.parametrize("prompt", [None, "query"])
def test_embeddings_are_those_of_sentence_transformers(sentence, prompt):
    _, bundle, original = sentence
    assert [spec.name for spec in bundle.signature.outputs] == ["last_hidden_state", "pooler_output", "embedding"]
    assert bundle.manifest.task == "embedding" and bundle.signature.padding
    found = ovdeploy.Predictor(bundle).embed(TEXTS, prompt=prompt)
    np.testing.assert_allclose(found, original.encode(TEXTS, prompt_name=prompt), atol=1e-4)


def edited(sentence, file, change):
    shutil.copytree(sentence[0], "model")
    Path("model", file).write_text(json.dumps(change(json.loads(Path("model", file).read_text()))))
    return "model"


def test_an_older_pooling_config_and_our_own_checkpoint_give_the_same_vectors(sentence):
    names = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
    older = {"include_prompt": False} | {f"pooling_mode_{name}": True for name in reversed(names)}
    first, second = (
        load_model(sentence[0], {}),
        load_model(edited(sentence, "1_Pooling/config.json", lambda _: older), {}),
    )
    example = first.metadata.example
    third = load_model(write_checkpoint("own.safetensors", dataclasses.replace(first, metadata=ModelMetadata())), {})
    wanted, *others = (model.module(**example)["embedding"] for model in (first, second, third))
    assert all(torch.equal(wanted, other) for other in others)


@pytest.mark.parametrize("kind", ["sentence_transformers.models.CNN", "my_code.Normalize"])
def test_an_unknown_module_is_refused_by_name(sentence, kind):
    folder = edited(sentence, "modules.json", lambda listed: [*listed[:2], {"type": kind, "path": ""}])
    with pytest.raises(ovdeploy.InputError, match=f"Module 2 .* is {kind}"):
        load_model(folder, {})


@pytest.mark.parametrize(("task", "outputs"), [("other", 2), ("embedding", 3)])
def test_training_loads_an_encoder_with_the_outputs_of_its_bundle(sentence, task, outputs):
    """Bundles from before there was pooling have the task "other"."""
    bundle = sentence[1] if task == "embedding" else ovdeploy.export(sentence[0], task=task, output="raw.ov")
    with contextlib.ExitStack() as scope:
        assert len(open_trainable(bundle, {}, scope).source.signature.outputs) == outputs


def test_an_adapter_keeps_the_modules_of_its_model(sentence):
    import peft

    tuned = copy.deepcopy(sentence[2])
    tuned.add_adapter(peft.LoraConfig(r=2, target_modules=["query", "value"], init_lora_weights=False))
    tuned.save("tuned", create_model_card=False)
    model, features = load_model("tuned", {}), tuned.preprocess(["cat and dog"])
    found = model.module(input_ids=features["input_ids"], attention_mask=features["attention_mask"])["embedding"]
    assert model.metadata.task == "embedding"
    np.testing.assert_allclose(found, tuned.encode(["cat and dog"], prompt=""), atol=1e-4)


def test_plain_texts_are_enough_to_quantize_compare_and_report(sentence, cli):
    lines = (" ".join(words) for words in itertools.permutations(lookup_models.TOPICS[:6], 3))
    Path("texts.txt").write_text("\n".join([*lines, "sun " * 30]))
    result = cli("quantize", sentence[1], "--data", "texts.txt", "--drop", 0.5, "-o", "int8.ov", "--json").json
    assert (result["metric"], result["met"], result["baseline"]) == ("agreement", True, 1)
    assert 0.9 < result["changes"]["figures"]["cosine_to_float"] < 1
    assert not any("pooler_output" in warning for warning in result["warnings"])
    assert "cosine to float" in Path(result["report"]).read_text()
    assert "cosine to float" in cli("compare", sentence[1], "int8.ov").out


@pytest.mark.parametrize(
    ("kind", "settings", "asked", "task"),
    [
        ("BertForTokenClassification", {"id2label": dict(enumerate(lookup_models.TAGS))}, None, "token-classification"),
        ("BertForQuestionAnswering", {}, None, "question-answering"),
        ("BertForSequenceClassification", {"num_labels": 1, "sentence_transformers": {}}, None, "reranking"),
        ("BertForSequenceClassification", {"num_labels": 1}, None, "classification"),
        ("BertModel", {}, None, "other"),
        ("BertForMaskedLM", {}, "embedding", "embedding"),
        ("BertLMHeadModel", {"is_decoder": True}, "embedding", "embedding"),
    ],
)
def test_the_task_comes_from_the_models_config(kind, settings, asked, task):
    metadata = load_model(text_model(kind, "model", **settings), {"task": asked}).metadata
    assert (metadata.task, metadata.labels) == (task, lookup_models.TAGS if "id2label" in settings else None)


def test_robertas_limit_leaves_out_the_positions_that_it_skips():
    folder = text_model("RobertaModel", "model", max_position_embeddings=34, pad_token_id=1)
    assert load_model(folder, {}).metadata.preprocessing.max_length == 32


def test_roberta_runs_in_int8_although_it_has_one_token_type():
    folder = text_model("RobertaForSequenceClassification", "model", type_vocab_size=1, pad_token_id=0)
    random, words = np.random.default_rng(0), [word for word in lookup_models.VOCABULARY if word.isalpha()]
    Path("texts.csv").write_text("\n".join(["text", *(" ".join(random.choice(words, 8)) for _ in range(80))]))
    result = ovdeploy.quantize(ovdeploy.export(folder), "texts.csv", drop=0.3, max_trials=1)
    assert (result.met, result.float_layers) == (True, ())


def test_a_model_that_does_not_mask_its_padding_is_never_padded():
    folder = text_model("ConvBertForSequenceClassification", "model", embedding_size=32, conv_kernel_size=9)
    predictor = ovdeploy.Predictor(ovdeploy.export(folder))
    texts = ["cat " * count for count in range(20, 24)]
    assert predictor.signature.padding == ()
    for text, together in zip(texts, predictor.predict_many(texts), strict=True):
        assert together.scores == pytest.approx(predictor.predict(text).scores, abs=1e-6)


@pytest.mark.parametrize("kind", ["GPT2LMHeadModel", "T5ForConditionalGeneration"])
def test_a_generative_model_is_refused_before_its_weights_are_read(kind):
    getattr(transformers, kind).config_class(architectures=[kind]).save_pretrained("model")
    with pytest.raises(ovdeploy.InputError, match=rf"generative model \({kind}\).*OpenVINO GenAI"):
        ovdeploy.export("model")


def audio_model(kind, **settings):
    convolutions = {"conv_dim": (8, 8), "conv_stride": (8, 8), "conv_kernel": (10, 8), "num_conv_pos_embeddings": 4}
    config = transformers.Wav2Vec2Config(num_conv_pos_embedding_groups=2, **SIZES, **convolutions, **settings)
    model, extractor = (
        getattr(transformers, kind)(config).eval(),
        transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000),
    )
    model.save_pretrained("model"), extractor.save_pretrained("model")
    wave = np.random.default_rng(0).normal(0.1, 0.02, 3000).astype(np.float32)
    return wave, model(**extractor(wave, sampling_rate=8000, return_tensors="pt")).logits.detach()


def test_a_ctc_model_writes_what_its_own_tokenizer_would():
    wave, logits = audio_model("Wav2Vec2ForCTC", vocab_size=5, pad_token_id=4, initializer_range=1.0)
    Path("vocab.json").write_text(json.dumps({"A": 0, "B": 1, "_": 2, "C": 3, "#": 4}))
    names = {"pad_token": "#", "word_delimiter_token": "_", "unk_token": "C", "bos_token": None, "eos_token": None}
    tokenizer = transformers.Wav2Vec2CTCTokenizer("vocab.json", **names)
    tokenizer.save_pretrained("model")
    wanted = " ".join(tokenizer.decode(logits[0].argmax(1)).split())
    assert len(wanted) > 9 and ovdeploy.Predictor(ovdeploy.export("model", output="m.ov")).predict(wave).text == wanted


def test_phonemes_are_written_apart():
    audio_model("Wav2Vec2ForCTC", vocab_size=6)
    Path("vocab.json").write_text(
        json.dumps({t: n for n, t in enumerate(["<pad>", "<s>", "</s>", "<unk>", "ai", "s"])})
    )
    transformers.Wav2Vec2PhonemeCTCTokenizer("vocab.json", do_phonemize=False).save_pretrained("model")
    assert load_model("model", {}).metadata.labels[3:] == ("<unk>", "ai ", "s ")


def test_an_audio_classifier_is_recognised():
    audio_model("Wav2Vec2ForSequenceClassification", id2label={0: "yes", 1: "no"})
    metadata = load_model("model", {}).metadata
    assert (metadata.task, metadata.labels, metadata.preprocessing.sample_rate) == (
        "classification",
        ("yes", "no"),
        8000,
    )


class Loudness(torch.nn.Module):
    def forward(self, wave):
        return torch.cat([0.3 - wave.mean(2), wave.mean(2) - 0.3], 1)


def test_your_own_audio_classifier_is_scored_on_class_folders():
    bundle = ovdeploy.export(Loudness(), input_shape="1,1,?", sample_rate=8000, labels=["quiet", "loud"])
    for name, said in (("quiet/a.wav", "A"), ("quiet/b.wav", "C"), ("loud/c.flac", "BC")):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_bytes(lookup_models.sound_file(said, 16000, 2, name.partition(".")[2]))
    assert ovdeploy.evaluate(bundle, "data").value == pytest.approx(2 / 3)


def test_an_image_encoder_embeds():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[6], depths=[1], layer_type="basic")
    model, processor = transformers.ResNetModel(config).eval(), transformers.ViTImageProcessor(size=32)
    model.save_pretrained("model"), processor.save_pretrained("model")
    images = [Image.new("RGB", (40, 30), colour) for colour in ("red", "teal", "white")]
    wanted = model(**processor(images, return_tensors="pt")).pooler_output.detach().flatten(1)
    np.testing.assert_allclose(
        ovdeploy.Predictor(ovdeploy.export("model", output="m.ov")).embed(images), wanted, atol=1e-4
    )
