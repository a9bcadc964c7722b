"""The data of the text, speech and table tasks, scored on models whose answers are known."""

import json
import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lookup_models as made
import ovdeploy
from ovdeploy import InputError
from ovdeploy.data.formats.beir import read_beir
from ovdeploy.data.formats.entities import parse_conll
from ovdeploy.data.formats.squad import parse_squad

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lookup")
    kinds = made.embedder, made.reranker, made.tagger, made.answerer, made.listener, made.pricer
    return {kind.__name__: kind(folder / f"{kind.__name__}.ov") for kind in kinds}


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(content), path)
    else:
        lines = content if isinstance(content, str) else "".join(f"{json.dumps(row)}\n" for row in content)
        path.write_text(json.dumps(content) if isinstance(content, dict) else lines, encoding="utf-8")
    return path


def score(model, data, metric=None, **options):
    result = ovdeploy.evaluate(model, data, metric=metric, **options)
    return result.metric, pytest.approx(result.value), result.samples


# The cosines fall from row to row, and the scores of the last two rows are swapped.
PAIRS = [("the cat", "a cat", 5), ("the dog", "dog dog sea", 4), ("the sun", "sun tea", 1), ("the ice", "an oak", 2.5)]
ROWS = "".join(f"{a},{b},{c}\n" for a, b, c in PAIRS)
NAMED = [{"idx": 9, "sentence1": a, "sentence2": b, "score": float(c)} for a, b, c in PAIRS]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bare.csv", ROWS),
        ("named.csv", f"left,right,how alike\n{ROWS}"),
        ("german.csv", ROWS.replace(",", ";").replace(".", ",")),
        ("first.tsv", "".join(f"{c}\t{a}\t{b}\n" for a, b, c in PAIRS)),
        ("pairs.jsonl", NAMED),
        ("pairs.parquet", NAMED),
        (None, NAMED),
        (None, PAIRS),
        (None, [((a, b), c) for a, b, c in PAIRS]),
        ("pandas.csv", f"0,1,2\n{ROWS}"),
    ],
)
def test_scored_pairs_give_spearman(models, name, content):
    assert score(models["embedder"], write(name, content) if name else content) == ("spearman", 0.8, 4)


def beir(qrels="query-id\tcorpus-id\tscore\nq1\td1\t1\nq2\td2\t0\nq2\td3\t2\n"):
    documents = [("cat", "went to"), ("", "dog dog"), ("", "dog sea"), ("sun", "")]
    write("set/corpus.jsonl", [{"_id": f"d{n}", "title": a, "text": b} for n, (a, b) in enumerate(documents, 1)])
    write("set/queries.jsonl", [{"_id": f"q{n}", "text": text} for n, text in enumerate(["a cat", "a dog", "ice"], 1)])
    return write("set/qrels/test.tsv", qrels).parents[1]


@pytest.mark.parametrize("model", ["embedder", "reranker"])
def test_a_beir_folder_gives_ndcg_mrr_and_recall(models, model):
    # The second query's relevant document comes second.
    assert score(models[model], beir()) == ("ndcg", (1 + 1 / math.log2(3)) / 2, 2)
    assert score(models[model], "set/qrels/test.tsv", "MRR@10") == ("mrr", 0.75, 2)
    assert score(models[model], beir("q1 0 d1 1\nq2 0 d3 1\n"), "recall@10") == ("recall", 1, 2)


def test_judgements_that_name_what_is_not_there_are_reported(models):
    result = ovdeploy.evaluate(models["embedder"], beir("q1\td1\t1\nq1\td9\t1\nq7\td1\t1\n"), metric="recall")
    assert result.value == 0.5 and "q7" in result.warnings[0] and "d9" in result.warnings[1]
    with pytest.raises(InputError, match="check the ids"):
        ovdeploy.evaluate(models["embedder"], beir("1\t1\t1\n"))
    with pytest.raises(InputError, match=r"Line 2 .* 'high'"):
        ovdeploy.evaluate(models["embedder"], beir("q1\td1\t1\nq2\td3\thigh\n"))


def test_queries_and_documents_get_their_own_prompts():
    # Only with the query's prompt is the last document the nearest.
    model = made.embedder(text={"prompts": {"query": "sun sun ", "document": "", "passage": "oak "}})
    assert score(model, beir("q1\td4\t1\n"), "mrr") == ("mrr", 1, 1)


LISTS = [("the cat", ["a cat"], ["a dog", "the sea"]), ("the dog", ["dog sea"], ["dog dog", "a cat"])]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lists.jsonl", [{"query": q, "positive": good, "negative": bad} for q, good, bad in LISTS]),
        ("lists.parquet", [{"query": q, "passages": bad + good, "labels": [0, 0, 1]} for q, good, bad in LISTS]),
        ("rows.csv", "".join(f"{q},{p},{int(p in good)}\n" for q, good, bad in LISTS for p in bad + good)),
        ("triplets.csv", "query,positive,negative\n" + "".join(f"{q},{good[0]},{bad[0]}\n" for q, good, bad in LISTS)),
        ("rows.csv", "text,label,query\n" + "".join(f"{p},{int(p in g)},{q}\n" for q, g, b in LISTS for p in b + g)),
    ],
)
def test_a_querys_passages_are_ranked_together(models, name, content):
    assert score(models["reranker"], write(name, content), "mrr") == ("mrr", 0.75, 2)


# The model misses Tea as a name, and runs on past the last entity's end: 3 right, of 5 wanted and 4 found.
WORDS = [["Ada", "Lovelace", "saw", "Zoe", "Zoe"], ["#", "Tea", "went", "to", "東", "京"]]
IOB2 = [["B-PER", "I-PER", "O", "B-PER", "B-PER"], ["O", "B-PER", "O", "O", "B-LOC", "O"]]
IOB1 = [["I-PER", "I-PER", "O", "I-PER", "B-PER"], ["O", "I-PER", "O", "O", "I-LOC", "O"]]
SPANS = [[[0, 12, "PER"], [16, 20, "per"], [21, 24, "PER"]], [[2, 5, "PER"], [14, 15, "LOC"]]]


def conll(tags, line="{word} NNP I-NP {tag}"):
    rows = (zip(words, own, strict=True) for words, own in zip(WORDS, tags, strict=True))
    return "\n\n".join("\n".join(line.format(n=n, word=w, tag=t) for n, (w, t) in enumerate(row)) for row in rows)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("dev.txt", f"-DOCSTART- -X- O O\n\n{conll(IOB1)}\n"),
        ("dev.conll", "# id 1\n" + conll(IOB2, "{word}\t{tag}").replace("\n", "\r\n")),
        ("dev.tsv", "word\ttag\n" + conll(IOB2, "{word}\t{tag}")),
        ("eng.testa", conll(IOB2, "{n}\t{word}\t{tag}\tO")),
        ("dev.iob2", "# a b\n# c\n# d e f g\n" + conll(IOB2, "{n}\t{word}\t{tag}").replace("\n\n", "\n\n# text = a\n")),
        ("dev.jsonl", [{"tokens": w, "ner_tags": t} for w, t in zip(WORDS, IOB1, strict=True)]),
        (
            "dev.parquet",
            [{"tokens": w, "tags": list(map(made.TAGS.index, t))} for w, t in zip(WORDS, IOB2, strict=True)],
        ),
        ("dev.jsonl", [{"text": " ".join(w), "label": s} for w, s in zip(WORDS, SPANS, strict=True)]),
    ],
)
def test_entities_in_any_form_give_the_same_f1(models, name, content):
    assert score(models["tagger"], write(name, content)) == ("f1", 2 * 3 / (5 + 4), 2)


def test_label_column_chooses_among_a_records_labels(models):
    tagged = [{"tokens": ["Zoe", "Paris"], "ner_tags": ["O", "O"], "gold": ["B-PER", "B-LOC"]}]
    ranked = [{"query": "a cat", "passages": ["cat", "dog"], "labels": [0, 1], "gold": [1, 0]}]
    asked = [{"question": "where", "context": "to Paris", "answers": ["to"], "gold": ["Paris"]}]
    for model, rows in (("tagger", tagged), ("reranker", ranked), ("answerer", asked)):
        assert ovdeploy.evaluate(models[model], iter(rows), label_column="gold").value == 1
        with pytest.raises(InputError, match="no column 'golden'"):
            ovdeploy.evaluate(models[model], rows, label_column="golden")


def test_rows_and_clips_may_be_given_in_python(models):
    assert score(models["pricer"], HOUSES, "mae") == ("mae", 0.5, 4)
    wave = made.spoken("AB CA", 16000)
    for item in (((wave, 16000), "AB C"), {"text": "AB C", "audio": {"array": wave, "sampling_rate": 16000}}):
        assert score(models["listener"], [item]) == ("wer", 0.5, 1)


def test_a_classifier_takes_pairs_in_any_form(models):
    rows = [("the cat", "a big cat", 1), ("the dog", "a big sea", 0), ("the sun", "sun and sun", 0)]
    named = [{"premise": a, "hypothesis": b, "label": label} for a, b, label in rows]
    table = write("pairs.csv", "".join(f"{a},{b},{label}\n" for a, b, label in rows))
    for data in (rows, [((a, b), label) for a, b, label in rows], named, table):
        assert score(models["reranker"], data, task="classification") == ("top1", 2 / 3, 3)


def test_a_header_of_several_words_is_still_a_header(models):
    data = write("t.csv", "what they wrote,did they like\nthe cat saw a cat,1\nthe dog saw a cat,0\n")
    assert score(models["reranker"], data, task="classification") == ("top1", 1, 2)


def test_tags_numbered_in_another_order_are_noticed(models):
    rows = [{"tokens": ["Zoe", "saw", "Paris", *["a"] * n], "ner_tags": [3, 0, 1, *[0] * n]} for n in range(20)]
    with pytest.raises(ovdeploy.InputError, match="'PER' for 'LOC'"):
        ovdeploy.evaluate(models["tagger"], rows)


ASKED = [("Ada Love went", ["the Ada Love!", "Zoe"]), ("to Paris", ["to Paris"]), ("the sea", ["sea"])]


def squad(asked):
    qas = [[{"question": "where", "answers": [{"text": text} for text in texts]}] for _, texts in asked]
    return {"data": [{"paragraphs": [{"context": c, "qas": own} for (c, _), own in zip(asked, qas, strict=True)]}]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("dev.json", squad(ASKED)),
        ("dev.jsonl", [{"question": "where", "context": c, "answers": {"text": texts}} for c, texts in ASKED]),
        ("dev.tsv", "context\tquestion\tanswers\n" + "".join(f"{c}\twhere\t{t}\n" for c, t in ASKED)),
        (
            "dev.tsv",
            "context\tquestion\tanswers\n"
            + "".join(f"{c}\twhere\t{ {'text': np.array(t, object)} }\n" for c, t in ASKED),
        ),
        ("dev.csv", "context,question,answer\n" + "".join(f"{c},where,{texts[0]}\n" for c, texts in ASKED)),
    ],
)
def test_answers_are_scored_as_squad_scores_them(models, name, content):
    # Of equally bad spans the first is taken, which is "the" and counts as nothing.
    assert score(models["answerer"], write(name, content)) == ("f1", (1 + 2 / 3) / 3, 3)
    assert score(models["answerer"], name, "em") == ("exact-match", 1 / 3, 3)


def test_a_model_that_declines_does_so_in_its_score_and_in_predict(models):
    data = write("dev.json", squad([("to Paris", ["Paris"]), ("dog sea", []), ("Paris sea", [])]))
    assert score(models["answerer"], data) == ("f1", 2 / 3, 3)
    predictor = ovdeploy.Predictor(models["answerer"])
    assert [predictor.predict(("where", text)).text for text in ("to Paris", "dog sea")] == ["Paris", ""]
    assert predictor.predict(("where", "dog sea"), threshold=0).text


def test_squads_paragraphs_are_a_set_to_rank(models):
    stored = squad([("the cat", ["cat"]), ("a dog", ["dog"])])
    for paragraph in stored["data"][0]["paragraphs"]:
        paragraph["qas"][0]["question"] = paragraph["context"]
    assert (
        score(models["reranker"], write("dev.json", stored)) == score(models["embedder"], "dev.json") == ("ndcg", 1, 2)
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("transcripts.tsv", "path\ttext\na/1.wav\tAB CA\nb/2.flac\tBA C\n"),
        ("metadata.csv", 'speaker,transcription,file_name\n7,"Ab, ca.",1.wav\n8,Ba c!,2.flac\n'),
        ("list.csv", "a/1.wav|AB CA\nb/2.flac|BA C\n"),
    ],
)
def test_a_folder_with_a_table_of_transcripts_gives_error_rates(models, name, content):
    for path, sound in (("a/1.wav", made.sound_file("AB CA")), ("b/2.flac", made.sound_file("BA B", 16000, 2, "FLAC"))):
        write(f"clips/{path}", "").write_bytes(sound)
    write(f"clips/{name}", content)
    assert score(models["listener"], "clips") == ("wer", 1 / 4, 2)
    assert score(models["listener"], "clips", "cer") == ("cer", 1 / 9, 2)


HOUSES = [{"id": n, "age": n, "price": 100.5 + 11 * n, "Area": n, "rooms": 1} for n in range(4)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("houses.parquet", HOUSES),
        ("houses.csv", "Houses\n\nage;price;area;rooms\n" + "".join(f"{n};{100 + 11 * n},5;{n};1\n" for n in range(4))),
        ("pandas.csv", ",rooms,area,age,price\n" + "".join(f"{n},1,{n},{n},{100.5 + 11 * n}\n" for n in range(4))),
        ("bare.csv", "".join(f"1,{n},{n},{100.5 + 11 * n},\n" for n in range(4))),
        ("noted.jsonl", [house | {"remark": "sold"} for house in HOUSES]),
    ],
)
def test_a_tables_columns_are_matched_by_name(models, name, content):
    assert score(models["pricer"], write(name, content), "mae") == ("mae", 0.5, 4)


def test_a_model_learns_its_columns_from_the_table_that_it_is_exported_with():
    first = write("train.csv", "target,rooms,area,age\n123,1,2,3\n")
    bundle = ovdeploy.export(made.pricer(names=None), data=first, output="named.ov")
    assert json.loads(Path("named.ov/manifest.json").read_text())["format_version"] == 2
    result = ovdeploy.predict(bundle, write("new.csv", "age,rooms,area\n3,1,2\n0,2,0\n"), output="prices.npy")
    assert np.load("prices.npy").tolist() == [[123], [200]] and result.inputs[1] == "line 3 of new.csv"


@pytest.mark.parametrize(
    ("model", "name", "content", "message"),
    [
        ("pricer", "t.csv", "rooms,area,age,y\n1,2,3,4\n1,,3,4\n1,2,,4\n", "Line 3 .* nothing in 'area'.* 1 more"),
        ("pricer", "t.csv", "1,,3,4\n1,2,3,4\n1,2,3,5\n", "Line 1 .* nothing in 'column 2'"),
        ("pricer", "t.csv", "rooms,area,age,y\n1,2,n/a,4\n", "Line 2 .* 'n/a' in 'age'"),
        ("pricer", "t.csv", "rooms,areas,age,y\n1,2,3,4\n", "no column 'area'.*Did you mean 'areas'"),
        ("pricer", "t.parquet", [{"rooms": 1, "area": math.nan, "age": 1, "y": 1}], "Row 1 .* 'nan' in 'area'"),
        ("embedder", "t.csv", f"{ROWS}the cat,a dog,\n", "Line 5 .* nothing in 'column 3'"),
        ("embedder", "t.csv", f"a big cat,a small dog,n/a\n{ROWS}", "Line 1 .* 'n/a' in 'column 3'"),
        ("embedder", "t.csv", f"a big cat,a small dog,\n{ROWS}", "Line 1 .* nothing in 'column 3'"),
        ("embedder", "t.csv", f"{ROWS}the cat,,12.5\n", "Line 5 .* nothing in 'column 2'"),
        ("pricer", "t.csv", "rooms,area,age,y\n1,2,3,4 kg\n", "Line 2 .* '4 kg' in 'y'"),
        ("embedder", "t.txt", "one text, with a comma\nanother\na\ttab\n", "needs labels.*two texts and a score"),
        ("reranker", "t.csv", "text,label\nthe cat,1\n", "takes two texts"),
        ("reranker", "t.jsonl", [{"query": "a", "passages": ["b"], "labels": [1, 0]}], "Line 1 .* a number for each"),
        ("tagger", "t.txt", "Ada B-PER\nsaw\nZoe B-PER\n", "Line 2 .* 2 columns"),
        ("tagger", "t.txt", "Ada B-PERSON\nsaw O\n", "PERSON .* not among the model's"),
        ("tagger", "t.jsonl", [{"tokens": ["a", "b"], "ner_tags": ["O"]}], "Line 1 .* a tag for each"),
        ("tagger", "t.jsonl", [{"text": "Ada", "entities": [[0, 9, "PER"]]}], "Line 1 .* 3 characters"),
        ("answerer", "t.json", {"data": [{"paragraphs": [{"qas": [{}]}]}]}, "lacks 'context'"),
        ("answerer", "t.json", json.dumps(squad(ASKED), indent=1)[:-9], "Line .* is not JSON"),
    ],
    ids=range(19),
)
def test_what_cannot_be_read_is_named(models, model, name, content, message):
    with pytest.raises(InputError, match=message):
        ovdeploy.evaluate(models[model], write(name, content))


WORD = st.text(st.characters(exclude_categories=("Cs", "Cc"), exclude_characters=" "), min_size=1, max_size=4)


@quick
@given(
    st.lists(st.lists(st.tuples(WORD, st.sampled_from(made.TAGS)), min_size=1, max_size=5), min_size=1, max_size=4),
    st.sampled_from([" ", "\t", "  ", " X "]),
    st.sampled_from(["\n", "\r\n", " \n"]),
)
def test_any_conll_file_reads_back(sentences, between, ending):
    text = (ending * 2).join(ending.join(between.join(row) for row in rows) for rows in sentences)
    found = parse_conll(text, made.TAGS, Path("t"))
    assert [one.text for one in found] == [" ".join(word for word, _ in rows) for rows in sentences]
    for one, rows in zip(found, sentences, strict=True):
        inside = [any(a <= start < b for _, a, b in one.entities.spans) for start, _ in one.entities.words]
        assert inside == [tag != "O" for _, tag in rows]


KEYS = st.sampled_from(["data", "paragraphs", "qas", "context", "question", "answers", "text"])
VALUES = st.recursive(
    st.none() | st.integers() | KEYS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@quick
@given(VALUES, st.integers(0, 4))
def test_no_json_crashes_the_squad_reader(value, depth):
    stored = {"context": "c", "qas": [{"question": "q", "answers": value}]}
    forms = [value, {"data": value}, *({"data": [{"paragraphs": part}]} for part in (value, [value], [stored]))]
    try:
        found = parse_squad(json.dumps(forms[depth]), Path("t"))
    except InputError:
        return
    assert all(isinstance(text, str) for one in found or () for text in (one.text, one.context, *(one.answers or ())))


def test_any_table_of_judgements_reads_back():
    folder = beir()

    @quick
    @given(
        st.dictionaries(st.integers(1, 4), st.integers(1, 3), min_size=1),
        st.sampled_from(["q2\td{}\t{}", "q2,d{},{}.0", "q2 Q0 d{} {}", "q2;d{};{};"]),
    )
    def check(grades, line):
        write("set/qrels/test.tsv", "\n".join(line.format(*pair) for pair in grades.items()))
        (query,) = read_beir(folder, folder, ["test"]).queries
        assert query.judgements.grades == {number - 1: grade for number, grade in grades.items()}

    check()


def test_the_command_shows_and_writes_each_tasks_answers(models, cli):
    write("texts.txt", "cat cat\n\nthe dog\n")
    assert cli("predict", models["embedder"], "texts.txt", "sea", "-o", "vectors.npy").status == 0
    assert np.load("vectors.npy")[:, :3].tolist() == [[2, 0, 0], [0, 0, 0], [0, 1, 0], [0, 0, 1]]
    ranked = cli("predict", models["reranker"], "a cat", "texts.txt", "--json").json["predictions"]
    assert [(row["input"], row["score"]) for row in ranked] == [
        ("a cat | cat cat", 2),
        ("a cat | ", 0),
        ("a cat | the dog", 0),
    ]
    assert "'Paris' LOC 97.4% at 3:8" in cli("predict", models["tagger"], "to Paris").out
    cli("predict", models["answerer"], "where", write("page.txt", "the sea\nand Paris"), "--top-k", 1, "-o", "a.csv")
    assert Path("a.csv").read_text().splitlines()[-1].endswith(",12,17")
    Path("clip.wav").write_bytes(made.sound_file("CAB"))
    assert "clip.wav: CAB" in cli("predict", models["listener"], "clip.wav").out
    assert "for embeddings" in cli("predict", models["listener"], "clip.wav", "-o", "a.npy").err
    assert "which is an input" in cli("predict", models["pricer"], "a.csv", "-o", "a.csv").err


def test_quantize_records_the_columns_and_matches_its_other_tables_to_them():
    rows = np.random.default_rng(0).uniform(0, 1, (60, 3)) * [1, 10, 100]
    for name, order in (("val.csv", [0, 1, 2]), ("calibration.csv", [2, 0, 1])):
        header = ",".join([*np.array(["rooms", "area", "age"])[order], "price"])
        np.savetxt(name, np.c_[rows[:, order], rows @ [100, 10, 1]], "%.5f", ",", header=header, comments="")
        rows = rows[::-1] * 1.01
    result = ovdeploy.quantize(made.pricer(names=None), "val.csv", calibration_data="calibration.csv", drop=0.5)
    found = ovdeploy.Predictor(result.bundle).predict({"age": 50, "rooms": 0.5, "area": 5})
    assert (result.metric, found.score) == ("r2", pytest.approx(150, rel=0.3))
