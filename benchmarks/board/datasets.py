"""Divides each public data set into what the command is given, and a third set that no search sees.

Most are too small to spare a third set, so they are cut in halves, and each half is the third set of one fold. Related
samples, such as the sentences of one document, always stay on one side.
"""

from __future__ import annotations

import csv
import io
import json
import random
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cases import unpacked

PASSAGES_PER_QUERY = 50
# So many queries, with their passages, take the float reranker about a minute on two cores.
QUERIES_PER_HALF = 48
# An unlabelled query has fewer passages, for more varied queries at the same cost.
PASSAGES_PER_UNLABELLED_QUERY = 4


@dataclass(frozen=True)
class Example:
    """An item as a Predictor takes it, its right answer, and the group of the examples that are related to it."""

    item: Any
    truth: Any
    group: Hashable


@dataclass(frozen=True)
class Fold:
    """One division of a data set.

    Attributes:
        files: What the command may read, by relative path: a file's text, or the file to copy.
        given: The relative path for --data.
        third: The examples that the command never sees, in random order.
        unlabelled: The relative path for --calibration-data, if the data set has a natural source of that.
    """

    files: dict[str, str | Path]
    given: str
    third: list[Example]
    unlabelled: str | None = None


def divided(examples: Sequence[Example], count: int) -> list[list[Example]]:
    """Shuffle the examples into `count` parts of about one size, with each group in a single part."""
    groups: dict[Hashable, list[Example]] = {}
    for example in examples:
        groups.setdefault(example.group, []).append(example)
    parts: list[list[Example]] = [[] for _ in range(count)]
    for members in _shuffled(groups.values()):
        min(parts, key=len).extend(members)
    return [_shuffled(part) for part in parts]


def halves(examples: Sequence[Example], fold: int) -> tuple[list[Example], list[Example]]:
    """Return the given half and the third set of fold 0 or 1."""
    parts = divided(examples, 2)
    return parts[fold], parts[1 - fold]


def linked_groups(pairs: Sequence[tuple[str, str]]) -> list[int]:
    """Return a group for each pair of sentences, which joins all pairs that are linked by shared sentences."""
    from scipy.cluster.hierarchy import DisjointSet

    linked = DisjointSet(sentence for pair in pairs for sentence in pair)
    for first, second in pairs:
        linked.merge(first, second)
    numbers: dict[str, int] = {}
    return [numbers.setdefault(linked[first], len(numbers)) for first, _ in pairs]


def folder_of(source: Path, name: str) -> Path:
    """Return the folder of a data set, which `source` holds either as an archive or unpacked."""
    return source / name if (source / name).is_dir() else unpacked(source, name) / name


def images_by_class(root: Path) -> list[Example]:
    """Return each image in the class folders under `root`, with the place of its folder as its class."""
    return [
        Example(file, index, file.name)
        for index, folder in enumerate(sorted(root.iterdir()))
        for file in sorted(folder.iterdir())
    ]


def sst2(source: Path, fold: int) -> Fold:
    """Halve the validation sentences. The training phrases, which the model has seen, serve as unlabelled data."""

    def examples_in(name: str) -> list[Example]:
        rows = [line.split("\t") for line in _read(source / name).splitlines()[1:]]
        return [Example(text.strip(), int(label), text.strip()) for text, label in rows]

    labelled = examples_in("sst2-validation.tsv")
    given, third = halves(labelled, fold)
    known = {example.item for example in labelled}
    files = {
        "given.tsv": _lines(["sentence\tlabel", *(f"{one.item}\t{one.truth}" for one in given)]),
        "unlabelled.txt": _lines(one.item for one in examples_in("sst2-train.tsv") if one.item not in known),
    }
    return Fold(files, "given.tsv", third, "unlabelled.txt")


def conll(source: Path, fold: int) -> Fold:
    """Divide the documents in three: labelled, unlabelled, and the third set. One fold is enough."""
    sentences = []
    for number, document in enumerate(_read(source / "conll2003-dev.txt").split("-DOCSTART-")[1:]):
        for block in document.strip().split("\n\n")[1:]:
            rows = [line.split() for line in block.splitlines()]
            sentences.append(Example([row[0] for row in rows], [row[-1] for row in rows], number))
    given, unlabelled, third = divided(sentences, 3)

    # Datelines and the headings of tables recur word for word in other documents.
    seen = {tuple(sentence.item) for sentence in given + unlabelled}
    third = [Example(" ".join(one.item), one.truth, one.group) for one in third if tuple(one.item) not in seen]
    files = {
        "given.txt": _lines(_lines(map(" ".join, zip(one.item, one.truth, strict=True))) for one in given),
        "unlabelled.txt": _lines(" ".join(one.item) for one in unlabelled),
    }
    return Fold(files, "given.txt", third, "unlabelled.txt")


def xquad(source: Path, fold: int) -> Fold:
    """Halve the paragraphs, each with its questions."""
    given, third = halves(_questions(source), fold)
    records = [{"question": one.item[0], "context": one.item[1], "answers": {"text": one.truth}} for one in given]
    return Fold({"given.jsonl": _json_lines(records)}, "given.jsonl", third)


def xquad_passages(source: Path, fold: int) -> Fold:
    """Halve the paragraphs, and give a question its own paragraph among the likeliest others of the same half.

    Only one question of a paragraph is a labelled query. The given half's other questions are the unlabelled data.
    """
    given_half, third_half = halves(_questions(source), fold)
    given, spare = _one_for_each_group(given_half)
    third, _ = _one_for_each_group(third_half)
    labelled = [
        {
            "query": one.item[0],
            "passages": one.item[1],
            "labels": [int(n == one.truth) for n in range(len(one.item[1]))],
        }
        for one in _with_passages(given, given_half, PASSAGES_PER_QUERY)
    ]
    unlabelled = [
        {"query": one.item[0], "passages": one.item[1]}
        for one in _with_passages(spare, given_half, PASSAGES_PER_UNLABELLED_QUERY)
    ]
    files = {"given.jsonl": _json_lines(labelled), "unlabelled.jsonl": _json_lines(unlabelled)}
    return Fold(files, "given.jsonl", _with_passages(third, third_half, PASSAGES_PER_QUERY), "unlabelled.jsonl")


def stsb(source: Path, fold: int) -> Fold:
    """Halve the pairs, so that no sentence is on both sides."""
    rows = list(csv.reader(io.StringIO(_read(source / "stsb-dev.csv"))))
    pairs = [(first, second) for first, second, _ in rows]
    scores = [float(score) for _, _, score in rows]
    given, third = halves(list(map(Example, pairs, scores, linked_groups(pairs))), fold)
    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows((*one.item, one.truth) for one in given)
    return Fold({"given.csv": table.getvalue()}, "given.csv", third)


def imagenet(source: Path, fold: int) -> Fold:
    """Halve the images. There is one of each class, so the third set's classes are all new to the search."""
    given, third = halves(images_by_class(folder_of(source, "imagenet-1000")), fold)
    return Fold(_in_class_folders(given), "given", third)


def flowers(source: Path, fold: int) -> Fold:
    """Halve the validation photos. Those that the head was fitted on serve as unlabelled data."""
    root = folder_of(source, "flowers")
    given, third = halves(images_by_class(root / "val"), fold)
    unlabelled = {f"unlabelled/{one.item.name}": one.item for one in images_by_class(root / "train")}
    return Fold(_in_class_folders(given) | unlabelled, "given", third, "unlabelled")


def coco(source: Path, fold: int) -> Fold:
    """Halve the photos. An object is its class, counted from 0, and its left, top, right and bottom."""
    root = folder_of(source, "coco-128")
    stored = json.loads(_read(root / "instances.json"))
    classes = sorted(category["id"] for category in stored["categories"])
    objects: dict[int, list[tuple[float, ...]]] = {image["id"]: [] for image in stored["images"]}
    for one in stored["annotations"]:
        left, top, width, height = one["bbox"]
        objects[one["image_id"]].append((classes.index(one["category_id"]), left, top, left + width, top + height))
    photos = [Example(root / "images" / one["file_name"], objects[one["id"]], one["id"]) for one in stored["images"]]
    given, third = halves(photos, fold)
    ids = {photo.group for photo in given}
    stored["images"] = [image for image in stored["images"] if image["id"] in ids]
    stored["annotations"] = [one for one in stored["annotations"] if one["image_id"] in ids]
    files = {"given.json": json.dumps(stored)} | {f"images/{photo.item.name}": photo.item for photo in given}
    return Fold(files, "given.json", third)


def _questions(source: Path) -> list[Example]:
    """Return XQuAD's pairs of a question and its paragraph, with their answers, grouped by paragraph."""
    articles = json.loads(_read(source / "xquad-en.json"))["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    return [
        Example((asked["question"], paragraph["context"]), [answer["text"] for answer in asked["answers"]], number)
        for number, paragraph in enumerate(paragraphs)
        for asked in paragraph["qas"]
    ]


def _one_for_each_group(questions: list[Example]) -> tuple[list[Example], list[Example]]:
    """Return a question from each of `QUERIES_PER_HALF` paragraphs, and then all the other questions."""
    chosen = list({question.group: question for question in questions}.values())[:QUERIES_PER_HALF]
    texts = {question.item[0] for question in chosen}
    return chosen, [question for question in questions if question.item[0] not in texts]


def _with_passages(questions: list[Example], half: list[Example], count: int) -> list[Example]:
    """Return each question with `count` shuffled paragraphs of `half`: its own, and the nearest others by TF-IDF.

    The truth is the place of its own paragraph.
    """
    from sklearn.feature_extraction.text import TfidfVectorizer

    paragraphs = sorted({question.item[1] for question in half})
    vectorizer = TfidfVectorizer().fit(paragraphs)
    asked = vectorizer.transform([question.item[0] for question in questions])
    likeness = (asked @ vectorizer.transform(paragraphs).T).toarray()
    queries = []
    for question, own_likeness in zip(questions, likeness, strict=True):
        text, own = question.item
        others = [paragraphs[n] for n in (-own_likeness).argsort(kind="stable") if paragraphs[n] != own]
        passages = _shuffled([own, *others[: count - 1]], seed=text)
        queries.append(Example((text, passages), passages.index(own), question.group))
    return queries


def _in_class_folders(images: list[Example]) -> dict[str, str | Path]:
    return {f"given/{image.item.parent.name}/{image.item.name}": image.item for image in images}


def _shuffled(items: Iterable[Any], seed: int | str = 0) -> list[Any]:
    copy = list(items)
    random.Random(seed).shuffle(copy)
    return copy


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _lines(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _json_lines(records: Iterable[Any]) -> str:
    return _lines(map(json.dumps, records))
