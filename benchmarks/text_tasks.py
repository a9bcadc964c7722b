"""Public text and speech models: the float bundle against each one's own library, and `quantize` for speech.

python benchmarks/text_tasks.py DATA_FOLDER [embedding reranking entities answers speech] [--only float|int8]

scoreboard.py has the text models' INT8.
"""

from __future__ import annotations

import argparse
import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jiwer
import numpy as np
import soundfile
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from seqeval.metrics import f1_score
from torchmetrics.functional.text import squad

import ovdeploy
from cases import ROOT, unpacked

EMBEDDERS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/all-mpnet-base-v2",
)
RERANKER, TAGGER = "cross-encoder/ms-marco-MiniLM-L6-v2", "dslim/bert-base-NER"
ANSWERER, LISTENER = "distilbert/distilbert-base-cased-distilled-squad", "facebook/wav2vec2-base-960h"


def exported(name: str) -> Path:
    """The float bundle, which is kept between runs."""
    path = ROOT / ".cache" / "text" / f"{name.rpartition('/')[2]}.ov"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path if path.exists() else ovdeploy.export(f"hf:{name}", output=path).path


def sts_rows(data: Path) -> list[list[str]]:
    with (data / "stsb-dev.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def paragraphs(data: Path) -> list[dict[str, Any]]:
    return [
        one for article in json.loads((data / "xquad-en.json").read_bytes())["data"] for one in article["paragraphs"]
    ]


def embedding(data: Path) -> None:
    texts = [row[0] for row in sts_rows(data)[::15]] + [
        "",
        "🙂 Grüße aus 東京",
        "\n".join(p["context"] for p in paragraphs(data)[:6]),
    ]
    for name in EMBEDDERS:
        gap = np.abs(
            ovdeploy.Predictor(exported(name)).embed(texts) - SentenceTransformer(name).encode(texts, batch_size=2)
        ).max()
        print(f"{name}: within {gap:.1e} of sentence-transformers on {len(texts)} texts")
    print(f"Spearman: {ovdeploy.evaluate(exported(EMBEDDERS[0]), data / 'stsb-dev.csv').value:.2%}")


def reranking(data: Path) -> None:
    ours, theirs, some = ovdeploy.Predictor(exported(RERANKER)), CrossEncoder(RERANKER), paragraphs(data)
    same, gap = 0, 0.0
    for start in range(0, len(some), 5):
        query, passages = some[start]["qas"][0]["question"], [p["context"] for p in (some + some)[start : start + 10]]
        scores = ours.rerank(query, passages), theirs.predict([(query, passage) for passage in passages], batch_size=2)
        same, gap = same + np.array_equal(*map(np.argsort, scores)), max(gap, np.abs(np.subtract(*scores)).max())
    print(f"The same order for {same} of {len(some) // 5} queries with 10 passages each; scores within {gap:.1e}")


def _by_length(lengths: list[int], size: int) -> Iterator[list[int]]:
    order = np.argsort(lengths).tolist()
    return (order[start : start + size] for start in range(0, len(order), size))


def entities(data: Path) -> None:
    blocks = (data / "conll2003-dev.txt").read_text(encoding="utf-8").strip().split("\n\n")
    sentences = [[line.split() for line in block.splitlines()] for block in blocks if "-DOCSTART-" not in block]
    tokenizer = transformers.AutoTokenizer.from_pretrained(TAGGER)
    model, wanted, said = transformers.AutoModelForTokenClassification.from_pretrained(TAGGER), [], []
    words = [[fields[0] for fields in sentence] for sentence in sentences]
    for batch in _by_length(list(map(len, tokenizer(words, is_split_into_words=True).input_ids)), 32):
        encoded = tokenizer([words[n] for n in batch], is_split_into_words=True, padding=True, return_tensors="pt")
        for row, classes in enumerate(model(**encoded).logits.argmax(-1).tolist()):
            firsts = map(encoded.word_ids(row).index, range(len(words[batch[row]])))
            said.append([model.config.id2label[classes[first]] for first in firsts])
            wanted.append([fields[-1] for fields in sentences[batch[row]]])
    ours = ovdeploy.evaluate(exported(TAGGER), data / "conll2003-dev.txt")
    print(f"F1: {ours.value:.2%}; torch with seqeval {f1_score(wanted, said):.2%}, on {len(said):,} sentences")


def answers(data: Path) -> None:
    """The usual recipe: windows of 384 tokens that share 128, and the best span of up to 30."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(ANSWERER)
    model, said, wanted = transformers.AutoModelForQuestionAnswering.from_pretrained(ANSWERER), [], []
    windows = {"max_length": 384, "stride": 128, "truncation": "only_second", "return_overflowing_tokens": True}
    for context, asked in (
        (paragraph["context"], asked) for paragraph in paragraphs(data) for asked in paragraph["qas"]
    ):
        encoded, spans = tokenizer(asked["question"], context, return_offsets_mapping=True, **windows), []
        for row, (ids, offsets) in enumerate(zip(encoded.input_ids, encoded.offset_mapping, strict=True)):
            outputs, inside = model(torch.tensor([ids])), torch.tensor([own == 1 for own in encoded.sequence_ids(row)])
            allowed = (inside[:, None] & inside).triu().tril(29)
            scores = (outputs.start_logits.T + outputs.end_logits).masked_fill(~allowed, -torch.inf)
            start, end = divmod(int(scores.argmax()), len(ids))
            spans.append((float(scores.max()), context[offsets[start][0] : offsets[end][1]]))
        said.append({"id": str(len(said)), "prediction_text": max(spans)[1]})
        wanted.append({"id": str(len(wanted)), "answers": {"text": [answer["text"] for answer in asked["answers"]]}})
    for name, value in squad(said, wanted).items():
        ours = ovdeploy.evaluate(exported(ANSWERER), data / "xquad-en.json", metric=name)
        print(f"{ours.metric}: {ours.value:.2%}; torch with SQuAD's scoring {value:.2f}%, on {len(said)} questions")


def speech(data: Path) -> None:
    folder, processor = unpacked(data, "speech") / "speech", transformers.AutoProcessor.from_pretrained(LISTENER)
    model, said = transformers.AutoModelForCTC.from_pretrained(LISTENER), []
    rows = [line.split("\t") for line in (folder / "transcripts.tsv").read_text(encoding="utf-8").splitlines()[1:]]
    for file, _ in rows:
        wave, rate = soundfile.read(folder / file)
        said += processor.batch_decode(
            model(**processor(wave, sampling_rate=rate, return_tensors="pt")).logits.argmax(-1)
        )
    ours = ovdeploy.evaluate(exported(LISTENER), folder)
    theirs = jiwer.wer([text for _, text in rows], said)
    print(f"WER: {ours.value:.2%}; torch with jiwer {theirs:.2%}, on {len(said)} clips")


def quantized(name: str, data: Path) -> None:
    result = ovdeploy.quantize(exported(name), data)
    low, high = (100 * bound for bound in result.drop_interval)
    print(
        f"INT8: {result.metric} {result.baseline:.2%} to {result.achieved:.2%}, a drop of {100 * result.drop:.2f} "
        f"points ({low:.2f} to {high:.2f}) on {result.samples:,} samples; {result.method}, "
        f"{len(result.trials)} trial(s), {len(result.float_layers)} layer(s) in float, {result.speedup:.2f}× float, "
        f"in {result.seconds:.0f} s"
    )


def main() -> None:
    jobs = {job.__name__: job for job in (embedding, reranking, entities, answers, speech)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*", default=list(jobs))
    parser.add_argument("--only", choices=("float", "int8"))
    arguments = parser.parse_args()
    for task in arguments.tasks if arguments.only != "int8" else ():
        print(f"== {task}", flush=True)
        with torch.no_grad():
            jobs[task](arguments.data)
    if "speech" in arguments.tasks and arguments.only != "float":
        quantized(LISTENER, unpacked(arguments.data, "speech"))


if __name__ == "__main__":
    main()
