"""Each setting in a sentence-transformers folder is followed as that library does, or refused by name."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import lookup_models
import ovdeploy
from ovdeploy import InputError
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.checkpoints.loading import load_model
from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.checkpoints.own_format import write_checkpoint
from ovdeploy.signature import Signature, TensorSpec

TEXTS = ["the cat went to the sea", " a dog ", "sun " * 40]
TEMPLATE = "{% for m in messages %}{{ 'sea' if m.role == 'document' else 'war' }} {{ m.content }} . {% endfor %}ice oak"
ENCODER_FILE, WHOLE_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """An embedder and a reranker as the library saves them, both with a chat template."""
    from sentence_transformers import CrossEncoder, SentenceTransformer

    folder = tmp_path_factory.mktemp("saved")
    vocabulary = {token: n for n, token in enumerate([*lookup_models.VOCABULARY, "[MASK]"])}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(vocabulary), initializer_range=0.3, num_labels=1, **sizes)
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(folder / "bare")
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=24, chat_template=TEMPLATE).save_pretrained(
        folder / "bare"
    )
    CrossEncoder(str(folder / "bare")).save(str(folder / "reranker"), create_model_card=False)
    embedder = SentenceTransformer(str(folder / "bare"), prompts={"query": "where to "})
    embedder.save(str(folder / "embedder"), create_model_card=False)
    return folder


def edited(folder, file=None, **settings):
    """A copy of the folder, with the settings added to one of its files."""
    shutil.copytree(folder, "model")
    if file:
        path = Path("model", file)
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))
    return "model"


def token_ids(metadata, item, **options):
    signature = Signature(
        (TensorSpec("input_ids", (None, None), "int64", 0),), (TensorSpec("y", (None, 4), "float32"),)
    )
    encoder = Encoder(Manifest(signature, preprocessing=metadata.preprocessing), metadata.files)
    return encoder(item, **options).inputs["input_ids"].tolist()


def test_a_rerankers_scores_are_the_librarys_with_its_template_and_its_sigmoid(saved):
    from sentence_transformers import CrossEncoder

    wanted = CrossEncoder(str(saved / "reranker")).predict([("cat", text) for text in TEXTS])
    found = ovdeploy.Predictor(ovdeploy.export(saved / "reranker", softmax=True)).rerank("cat", TEXTS)
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.replace("{{ m.content }} ", "{{ m.content | trim }}a")])
def test_an_embedders_tokens_are_the_librarys_with_each_prompt(saved, template):
    from sentence_transformers import SentenceTransformer

    Path(edited(saved / "embedder"), "chat_template.jinja").write_text(template)
    metadata, original = load_model("model", {}).metadata, SentenceTransformer("model")
    for text in TEXTS:
        assert token_ids(metadata, text) == original.preprocess([text])["input_ids"].tolist()
        wanted = original.preprocess([text], prompt="where to ")["input_ids"].tolist()
        assert token_ids(metadata, text, prompt="query") == wanted
    with pytest.raises(InputError, match="takes one text"):
        token_ids(metadata, ("cat", "dog"))


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (TEMPLATE.replace("m.content", "m.content | upper"), "changes the texts"),
        (TEMPLATE.replace("m.content", "m.content[:100]"), "changes the texts"),
        (TEMPLATE + "{{ task }}", "on a task"),
        ("{{ messages[0].content }}", "leaves out the message of the role 'document'"),
        ("{{ raise_exception('users only') }}", "users only"),
    ],
)
def test_a_template_that_does_more_than_frame_the_texts_is_refused(saved, template, reason):
    Path(edited(saved / "reranker"), "chat_template.jinja").write_text(template)
    with pytest.raises(InputError, match=f"chat template.*{reason}"):
        load_model("model", {})


def test_an_activation_is_applied_once_and_kept_in_a_checkpoint(saved):
    ids = torch.tensor([[2, 9, 12, 3]])

    def score(source, **options):
        return load_model(source, options).module(input_ids=ids)["logits"]

    logit = score(saved / "bare")
    torch.testing.assert_close(score(saved / "reranker"), logit)
    older = edited(
        saved / "bare", "config.json", sbert_ce_default_activation_function="torch.nn.modules.activation.Tanh"
    )
    checkpoint = write_checkpoint(
        "own.safetensors", dataclasses.replace(load_model(older, {}), metadata=ModelMetadata())
    )
    torch.testing.assert_close(score(checkpoint), logit.tanh())


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("sentence_xlm-roberta_config.json", {"max_seq_length": 9}),
        (ENCODER_FILE, {"max_seq_length": 20, "tokenizer_args": {"model_max_length": 9}}),
        (ENCODER_FILE, {"processing_kwargs": {"text": {"max_length": 9}}}),
    ],
)
def test_a_length_limit_is_found_wherever_the_library_finds_it(saved, file, settings):
    from sentence_transformers import SentenceTransformer

    Path(edited(saved / "embedder"), ENCODER_FILE).unlink()
    Path("model", file).write_text(json.dumps(settings))
    found = token_ids(load_model("model", {}).metadata, TEXTS[2])
    assert found == SentenceTransformer("model").preprocess(TEXTS[2:])["input_ids"].tolist()
    assert len(found[0]) == 9


@pytest.mark.parametrize(
    ("model", "file", "settings", "named"),
    [
        ("embedder", ENCODER_FILE, {"query_expansion": {"length": 32}}, "query_expansion"),
        ("embedder", ENCODER_FILE, {"config_args": {"is_decoder": True}}, "config_args.is_decoder"),
        ("embedder", ENCODER_FILE, {"transformer_task": "fill-mask"}, "transformer_task = 'fill-mask'"),
        ("embedder", WHOLE_FILE, {"query_prefix": "[Q] "}, "query_prefix"),
        ("embedder", "1_Pooling/config.json", {"pooling_mode_attention": True}, "pooling_mode_attention"),
        ("embedder", "config_setfit.json", {"labels": ["a", "b"]}, "SetFit.*--task embedding"),
        ("embedder", "config.json", {"auto_map": {"AutoModel": "own.Bidirectional"}}, "own.Bidirectional"),
        ("reranker", WHOLE_FILE, {"activation_fn": "my_code.Scaled"}, "my_code.Scaled"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(saved, model, file, settings, named):
    with pytest.raises(InputError, match=named):
        load_model(edited(saved / model, file, **settings), {})


def test_setfits_encoder_can_be_asked_for(saved):
    folder = edited(saved / "embedder", "config_setfit.json", labels=["a", "b"])
    assert load_model(folder, {"task": "embedding"}).metadata.task == "embedding"


def test_the_task_counts_when_the_weights_are_named_in_place_of_their_folder(saved):
    model = load_model(saved / "bare/model.safetensors", {"task": "embedding"})
    assert model.module(input_ids=torch.tensor([[2, 9, 3]]))["embedding"].shape == (1, 16)


def test_a_length_limit_that_is_no_number_is_refused(saved):
    with pytest.raises(InputError, match="limits texts to 'n/a' tokens"):
        load_model(edited(saved / "embedder", ENCODER_FILE, max_seq_length="n/a"), {})


@pytest.mark.parametrize(
    ("setting", "message"),
    [({"truncate_dim": "n/a"}, "cuts vectors to 'n/a'"), ({"default_prompt_name": "qeury"}, "none of its prompts")],
)
def test_a_size_or_a_default_prompt_that_cannot_be_is_refused(saved, setting, message):
    with pytest.raises(InputError, match=message):
        load_model(edited(saved / "embedder", WHOLE_FILE, **setting), {})
