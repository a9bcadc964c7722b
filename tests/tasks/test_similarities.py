"""Embeddings are compared in the way that their model names."""

import json

import pytest
import torch
import transformers
from scipy import stats

import ovdeploy

WORDS = ["where", "to", "saw", "the", "a"]


@pytest.mark.parametrize("similarity", ["dot", "euclidean", "manhattan"])
def test_spearman_is_on_the_models_own_similarity(tmp_path, similarity):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    vocabulary = {token: n for n, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path / "bare")
    transformers.BertModel(transformers.BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(
        tmp_path / "bare"
    )
    steps = [modules.Transformer(str(tmp_path / "bare")), modules.Pooling(16, "mean")]
    model = SentenceTransformer(modules=steps, similarity_fn_name=similarity)
    model.save(str(tmp_path / "model"), create_model_card=False)
    firsts = [" ".join(WORDS[: 1 + n % 5] * (1 + n // 10)) for n in range(30)]
    seconds = [" ".join(WORDS[n % 3 :] * (1 + n % 4)) + " to" for n in range(30)]
    vectors = model.encode(firsts), model.encode(seconds)
    scores = model.similarity_pairwise(*vectors).tolist()
    rows = zip(firsts, seconds, scores, strict=True)
    lines = [json.dumps({"sentence1": first, "sentence2": second, "score": score}) for first, second, score in rows]
    (tmp_path / "pairs.jsonl").write_text("\n".join(lines))
    bundle = ovdeploy.export(tmp_path / "model", output=tmp_path / "model.ov")
    assert bundle.manifest.similarity == similarity
    assert ovdeploy.evaluate(bundle, tmp_path / "pairs.jsonl").value > 0.999
    model.similarity_fn_name = "cosine"
    assert stats.spearmanr(model.similarity_pairwise(*vectors), scores).statistic < 0.99
