"""Vocabularies, tags, class names and number types are read as the tools that wrote them mean them."""

import json
import random
from pathlib import Path

import numpy as np
import openvino as ov
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openvino import opset13 as ops

import lookup_models as made
import ovdeploy
from ovdeploy import InputError
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.formats.beir import read_beir
from ovdeploy.data.formats.entities import from_records, parse_conll
from ovdeploy.data.label_files import read_labels
from ovdeploy.data.parquet_classes import records_for
from ovdeploy.data.vocabularies import read_vocabulary, usual_spelling
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import Answers, Sample
from ovdeploy.tasks.tags import chunks, require_readable


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return Path(name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tokens.txt", "<blk> 0\n▁ 1\nA 2\nB 3\nC 4\n  \n"),
        ("tokens.txt", "A 2\r\n  1\r\nB 3\r\nC 4\r\n<blk> 0\r\n"),
        ("tokens.txt", "_\n \nA\nB\nC\n"),
        ("tokens.txt", "ε\n \nA\nB\nC\n"),
        ("tokens.txt", "0 <blank>\n1 <space>\n2 A\n3 B\n4 C\n"),
        ("pieces.vocab", "<pad>\t0\n▁\t-1.5\nA\t-2\nB\t-2.5\nC\t-3\n"),
        ("pieces.vocab", "<pad>\t0 \n▁\t-1.5 \nA\t-2 \nB\t-2.5 \nC\t-3 \n  \n"),
        ("tokens.json", '["", " ", "A", "B", "C"]'),
        ("vocab.json", '{" ": 1, "[PAD]": 0, "A": 2, "B": 3, "C": 4}'),
    ],
)
def test_a_vocabulary_keeps_its_space_and_its_blank(name, text):
    bundle = ovdeploy.export(made.listener(length=8000), labels=write(name, text), output="named.ov")
    assert ovdeploy.Predictor(bundle).predict(made.spoken("ABBA CAB")).text == "ABBA CAB"


def test_any_numbered_vocabulary_is_read_in_class_order():
    choices = random.Random(0)
    for _ in range(100):
        tokens = choices.sample([" ", "a", "7", "0", "#", ",", '"', "<blk>", "▁b", "北"], choices.randint(3, 10))
        gap = choices.choice(" \t")
        lines = [f"{token}{gap}{index}" for index, token in enumerate(tokens)]
        choices.shuffle(lines)
        assert read_vocabulary(write("tokens.txt", "\n".join(lines))) == tuple(tokens)


@pytest.mark.parametrize("pieces", [("ca", "##t", "a"), ("ca@@", "t", "a"), ("ca", "t</w>", "a</w>")])
def test_word_pieces_make_words(pieces):
    assert "".join(usual_spelling(["<pad>", *pieces])[1:]).replace("▁", " ").split() == ["cat", "a"]


@pytest.mark.parametrize(
    ("tokens", "text"),
    [
        (["_", "|", "a", "b", "</s>"], "abba ab"),
        (["<s>", "|", "a", "b", "</s>"], "abba ab"),
        (["<blk>", "▁", "<0xC3>", "<0xA9>", "t"], "é\ufffd\ufffd té"),
        (["<blk>", "Ġ", "Ã", "©", "Ġcaf"], "é\ufffd\ufffd café"),
    ],
)
def test_a_blank_is_told_from_other_special_tokens_and_bytes_make_characters(tokens, text):
    bundle = ovdeploy.export(made.listener(length=8000), labels=tokens, output="named.ov")
    assert ovdeploy.Predictor(bundle).predict(made.spoken("ABBA CAB")).text == text


def test_a_vocabulary_that_cannot_be_told_is_refused():
    with pytest.raises(InputError, match="known as the blank"):
        usual_spelling(["a", "b", "<s>", "</s>", "<0x41>", "*"])
    with pytest.raises(InputError, match="known as the blank"):
        usual_spelling(["<unk>", "a", "b", "*"])
    with pytest.raises(InputError, match="not the classes 0 to 2"):
        read_vocabulary(write("dict.txt", "| 948\nE 518\nT 384\n"))


@pytest.mark.parametrize("space", ['" "', " ", ""])
def test_a_space_in_a_table_is_not_read_as_the_blank(space):
    table = "0,<pad>\n1,{}\n2,A\n3,B\n4,C\n"
    with pytest.raises(InputError, match="Write <space>"):
        read_vocabulary(write("tokens.csv", table.format(space)))
    with pytest.raises(InputError, match="Write <space>"):
        read_vocabulary(write("tokens.csv", "a\n{}\nb\n".format(space or '""')))
    assert usual_spelling(read_vocabulary(write("tokens.csv", table.format("<space>")))) == made.LETTERS


def test_a_number_after_a_class_name_is_its_index_unless_the_names_need_it():
    assert read_labels(write("a.txt", "dog 1\ntabby cat 0\n")) == ("tabby cat", "dog")
    assert read_labels(write("a.txt", "grade 0\ngrade 1\n")) == ("grade 0", "grade 1")


@pytest.mark.parametrize(
    "tags", ["0 B-PER I-PER I-PER B-PER", "O PER-B PER-I PER-I PER-B", "[PAD] B-PER M-PER E-PER S-PER"]
)
def test_other_spellings_of_tags_give_the_same_entities(tags):
    assert chunks(tags.split()) == [("PER", 1, 4), ("PER", 4, 5)]


def test_an_outside_tag_of_an_unknown_name_is_refused():
    require_readable(["NOUN", "VERB"])
    require_readable(["O", "B-PER", "I-PER", "DATE"])
    with pytest.raises(InputError, match="'OTHER' would be read as entities"):
        ovdeploy.export(made.tagger(), labels=["OTHER", *made.TAGS[1:]], output="named.ov")


def test_marks_may_be_small_letters_and_have_spaces_around_them():
    assert chunks(["o ", "per-b", "per-i ", "per-b"]) == [("per", 1, 3), ("per", 3, 4)]


@pytest.mark.parametrize(
    ("tags", "told"),
    [
        (["Other", "I-PER", "I-LOC"], "'Other' would be read as entities"),
        (["none", "B-PER", "E-PER", "S-PER"], "'none' would be read as entities"),
        (["O", "B PER", "I PER"], "two types"),
        (["O", "PER/B", "PER/I"], "two types"),
    ],
)
def test_tags_that_would_be_misread_are_refused(tags, told):
    require_readable(["O", "B cell", "T cell", "I.D."])
    require_readable(["N", "V", "A", "D", "I"])
    with pytest.raises(InputError, match=told):
        require_readable(tags)


def test_a_zero_among_named_tags_is_not_the_first_class():
    records = [(1, {"tokens": ["a"], "tags": ["0"]}), (2, {"tokens": ["ada"], "tags": ["B-PER"]})]
    texts = from_records(records, ("B-PER", "O"), Path("a.jsonl"), labelled=True)
    assert [text.entities.spans for text in texts] == [(), (("PER", 0, 3),)]


def test_a_zero_in_a_conll_file_is_outside_although_most_words_have_it():
    (text,) = parse_conll("saw 0\nada PER-B\nand 0\nwent 0\n", ("B-PER", "O"), Path("a.txt"))
    assert text.entities.spans == (("PER", 4, 7),)


def write_parquet(rows, **features):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.Table.from_pylist(rows).replace_schema_metadata(metadata), "a.parquet")
    return Path("a.parquet")


@pytest.mark.parametrize("cast", [int, float, str])
def test_tags_in_parquet_go_by_the_files_names(cast):
    names = {"_type": "ClassLabel", "names": ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]}
    rows = [{"tokens": ["ada", "love", "saw", "paris"], "ner_tags": list(map(cast, [3, 4, 0, 1]))}] * 4
    file = write_parquet(rows, ner_tags={"_type": "Sequence", "feature": names})
    assert ovdeploy.evaluate(made.tagger(), file).value == 1


@pytest.mark.parametrize(
    ("names", "label"), [(["Good", "Bad"], "Good"), (["bad", "good"], 0), (["world", "sports"], 0)]
)
def test_classes_in_parquet_go_by_name_where_the_order_differs(names, label):
    model = made._text_model(
        "a.ov",
        "classification",
        np.ones((40, 2)),
        lambda rows, _: {"y": ops.reduce_sum(rows, 1)},
        labels=("bad", "good"),
    )
    file = write_parquet([{"text": "cat", "label": 0}], label={"_type": "ClassLabel", "names": names})
    assert records_for(file, ovdeploy.Bundle(model).manifest) == [(1, {"text": "cat", "label": label})]


@pytest.mark.parametrize(("title", "text", "skipped"), [("", "a cat", 0), ("Pets", "a  cat", 0), ("", "the sea", None)])
def test_a_querys_own_document_is_skipped_whatever_its_title(title, text, skipped):
    documents = [{"_id": "1", "title": title, "text": text}, {"_id": "2", "text": "a dog"}]
    write("set/corpus.jsonl", "\n".join(map(json.dumps, documents)))
    write("set/queries.jsonl", json.dumps({"_id": "1", "text": "a cat"}))
    write("set/qrels/test.tsv", "query-id\tcorpus-id\tscore\n1\t2\t1\n")
    assert read_beir(Path("set"), Path("set"), ("test",)).queries[0].judgements.skipped == skipped


@pytest.mark.parametrize(("right", "f1"), [("東京都", 0.8), ("「東京」。", 1), ("大阪", 0)])
def test_an_answer_without_spaces_is_scored_by_character(right, f1):
    bundle = ovdeploy.Bundle(made.answerer())
    encoded = Encoder.of(bundle)(("where", "to 東京 ."))
    ids = encoded.inputs["input_ids"]
    outputs = {
        name: 9.0 * (ids == made.VOCABULARY.index(c)) for name, c in (("start_logits", "東"), ("end_logits", "京"))
    }
    task = Task.of(bundle.manifest)
    assert task.metrics["f1"](task).record(outputs, Sample.of(encoded, Answers((right,)), "")) == pytest.approx(f1)


@pytest.mark.parametrize("length", [-1, 16])
def test_no_answer_is_not_read_from_the_padding(length):
    predictor = ovdeploy.Predictor(made.answerer(side="left", length=length))
    items = [("where", "the cat"), ("where", "the cat went to paris .")]
    assert [answer.text for answer in predictor.predict_many(items)] == ["", "paris"]


@pytest.mark.parametrize(("given", "result"), [("bf16", "f32"), ("f32", "bf16")])
def test_bfloat16_is_not_read_as_float16(given, result):
    x = ops.parameter([1, 3], getattr(ov.Type, given), name="x")
    doubled = ops.multiply(ops.convert(x, "f32"), np.float32([2]))
    ov.save_model(ov.Model([ops.convert(doubled, result)], [x]), "a.xml", compress_to_fp16=False)
    values = np.float32([[0.25, -3, 1024]])
    for model in "a.xml", ovdeploy.export("a.xml", task="regression"):
        np.testing.assert_array_equal(ovdeploy.Predictor(model)(values), 2 * values)
