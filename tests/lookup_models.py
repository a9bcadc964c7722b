"""Tiny text, speech and table bundles whose answers are known, made without torch. Each looks its tokens up."""

import dataclasses
import io
from pathlib import Path

import numpy as np
import openvino as ov
import soundfile
from openvino import opset13 as ops
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

import graphs
from ovdeploy.bundle.describing import describe_graph
from ovdeploy.bundle.publishing import write_manifest
from ovdeploy.modalities.audio import AudioPreprocessing
from ovdeploy.modalities.table import TablePreprocessing
from ovdeploy.modalities.text import TextPreprocessing

FILLERS = ["the", "a", "went", "to", "saw", "where", "and", "."]
TOPICS = ["cat", "dog", "sea", "sun", "tea", "war", "ice", "oak"]
NAMES = {"ada": "B-PER", "love": "I-PER", "##lace": "O", "zoe": "B-PER", "paris": "B-LOC", "東": "B-LOC", "京": "I-LOC"}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *FILLERS, *TOPICS, *NAMES]
TAGS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")
LETTERS, RATE, FRAME = ("<pad>", "|", "A", "B", "C"), 8000, 160


def tokenizer():
    made = Tokenizer(models.WordPiece({token: n for n, token in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    made.normalizer, made.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    made.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return made


def _save(folder, outputs, inputs, *, padding=(), tokens=None, **manifest):
    for name, node in (outputs | inputs).items():
        node.output(0).set_names({name})
    model = ov.Model(list(outputs.values()), list(inputs.values()))
    Path(folder).mkdir()
    graphs.save_ir(model, Path(folder, "model.xml"))
    if tokens:
        tokens.save(str(Path(folder, "tokenizer.json")))
    found = describe_graph(model)
    signature = dataclasses.replace(found.signature, padding=padding)
    return write_manifest(
        Path(folder), dataclasses.replace(found, signature=signature, task_known=True, **manifest)
    ).path


def _text_model(folder, task, table, finish, *, limit=16, length=-1, side="right", tokens=None, text=None, **manifest):
    """`finish` gets each token's row of `table`, and the mask."""
    inputs = {name: ops.parameter([-1, length], np.int64) for name in ("input_ids", "attention_mask")}
    rows = ops.gather(np.float32(table), inputs["input_ids"], 0)
    outputs = finish(rows, ops.unsqueeze(ops.convert(inputs["attention_mask"], "f32"), 2))
    manifest.setdefault("padding", (0, 0) if length < 0 else ())
    steps = TextPreprocessing(limit, 0, side, **text or {})
    return _save(folder, outputs, inputs, tokens=tokens or tokenizer(), task=task, preprocessing=steps, **manifest)


def _topics():
    return np.array([[token == topic for topic in TOPICS] for token in VOCABULARY])


def embedder(folder="embedder.ov", *, masks=True, **more):
    """Counts each topic's word. Without `masks`, padding counts as the first topic."""
    table = _topics()
    table[0, 0] = True

    def finish(rows, mask):
        return {"tokens": rows, "embedding": ops.reduce_sum(rows * mask if masks else rows + mask - mask, 1)}

    return _text_model(folder, "embedding", table, finish, **({} if masks else {"padding": ()}), **more)


def reranker(folder="reranker.ov", **more):
    """How often the passage names the topic of the query's first two words."""

    def finish(rows, mask):
        query = ops.reduce_sum(ops.gather(rows, [1, 2], 1), 1)
        return {"logits": ops.reduce_sum(query * (ops.reduce_sum(rows * mask, 1) - query), 1, keep_dims=True)}

    return _text_model(folder, "reranking", _topics(), finish, **more)


def tagger(folder="tagger.ov", tags=None, **more):
    """`tags` has one for each token."""
    table = 5 * np.eye(len(TAGS))[[TAGS.index(tag) for tag in tags or (NAMES.get(token, "O") for token in VOCABULARY)]]
    finish = lambda rows, mask: {"logits": rows * mask}  # noqa: E731
    return _text_model(folder, "token-classification", table, finish, labels=TAGS, **more)


def answerer(folder="answerer.ov", **more):
    """Answers "ada love" if it can, or else "paris". It declines where there is neither."""
    scores = {"ada": (9, 0), "love": (0, 9), "paris": (6, 6), "[CLS]": (2, 2)}

    def finish(rows, mask):
        return {f"{end}_logits": ops.gather(rows * mask, n, 2) for n, end in enumerate(("start", "end"))}

    return _text_model(folder, "question-answering", [scores.get(t, (0, 0)) for t in VOCABULARY], finish, **more)


def listener(folder="listener.ov", length=-1):
    """Each frame's level is a letter."""
    wave = ops.parameter([-1, length], np.float32)
    levels = ops.avg_pool(ops.unsqueeze(wave, 1), [FRAME], [0], [0], [FRAME], True)
    gaps = ops.transpose(levels, [0, 2, 1]) - np.float32(np.arange(len(LETTERS)) / 8)
    outputs = {"logits": ops.negative(gaps * gaps)}
    return _save(folder, outputs, {"wave": wave}, task="speech", labels=LETTERS, preprocessing=AudioPreprocessing(RATE))


def spoken(text, rate=RATE, channels=1):
    """What `listener` hears as `text`: four frames for each letter, with a blank between two that are the same."""
    classes = []
    for letter in text.replace(" ", "|"):
        classes += [0] * (classes[-1:] == [LETTERS.index(letter)]) + [LETTERS.index(letter)]
    wave = np.repeat(np.float32(classes) / 8, 4 * FRAME * rate // RATE)
    # Only the channels' mean has the right level.
    return wave[:, None] * np.linspace(0.5, 1.5, channels, dtype=np.float32) if channels > 1 else wave


def sound_file(text, rate=RATE, channels=1, kind="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), spoken(text, rate, channels), rate, subtype, format=kind)
    return file.getvalue()


def pricer(folder="pricer.ov", names=("rooms", "area", "age")):
    """100 rooms + 10 area + age."""
    row = ops.parameter([-1, 3], np.float32)
    outputs = {"price": ops.matmul(row, np.float32([[100], [10], [1]]), False, False)}
    steps = None if names is None else TablePreprocessing(names)
    return _save(folder, outputs, {"row": row}, task="regression", preprocessing=steps)
