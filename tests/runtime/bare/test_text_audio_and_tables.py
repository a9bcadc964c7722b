"""Every text, speech and table task through the Predictor, on models whose answers are known."""

import contextlib
import io
import itertools
import json
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import graphs
import lookup_models as made
from ovdeploy import InputError, Predictor, journal
from ovdeploy.runtime.engine import Engine


def texts(count, longest=13):
    words = random.Random(0)
    return [" ".join(words.choices(made.TOPICS + made.FILLERS, k=words.randint(0, longest))) for _ in range(count)]


def counts(text):
    return [text.split().count(topic) for topic in made.TOPICS]


@pytest.fixture
def batches(monkeypatch):
    """The attention mask of every batch that ran."""
    seen, run = [], Engine.map
    monkeypatch.setattr(
        Engine, "map", lambda self, feeds: run(self, (seen.append(f["attention_mask"]) or f for f in feeds))
    )
    return seen


@pytest.mark.parametrize("masks", [True, False])
def test_texts_run_in_batches_and_come_back_in_order_unchanged_by_padding(masks, batches):
    some = texts(90)
    vectors = Predictor(made.embedder(masks=masks)).embed(some)
    assert (vectors.dtype, vectors.tolist()) == (np.float32, list(map(counts, some)))
    assert len(batches) <= 14 and min(mask.mean() for mask in batches) >= 0.85
    assert any(not mask.all() for mask in batches) == masks


def test_an_endless_stream_is_read_only_a_window_ahead():
    source = itertools.count()
    stream = Predictor(made.embedder()).predict_many("cat " * (number % 9) for number in source)
    assert [one.values[0] for one in itertools.islice(stream, 10)] == [*range(9), 0]
    assert next(source) <= 16
    assert sum(1 for _ in itertools.islice(stream, 9000)) == 9000 and next(source) <= 9010 + 2049


def test_the_texts_before_a_bad_item_are_answered_first():
    stream = Predictor(made.embedder()).predict_many(["cat cat", "dog", 7, "sea"])
    assert [next(stream).values.tolist() for _ in range(2)] == [counts("cat cat"), counts("dog")]
    with pytest.raises(InputError, match="not int"):
        next(stream)


def test_what_is_cut_is_counted(caplog):
    predictor = Predictor(made.embedder())
    assert predictor.embed(["cat " * 15, "dog", "sea " * 20]).max(1).tolist() == [14, 1, 14]
    assert "2 of 3 text(s) were past the model's limit, so 7 token(s) were cut" in caplog.text
    assert predictor.predict("cat " * 17).to_dict()["truncated"] == 3
    assert "truncated" not in predictor.predict("cat " * 14).to_dict()


@pytest.mark.parametrize("lengths", list(itertools.product((0, 3, 6, 7, 12, 30), repeat=2)))
def test_a_pair_is_cut_as_the_tokenizer_would(lengths, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / "pairs.ov"
    pair, own = ("cat " * lengths[0], "dog " * lengths[1]), made.tokenizer()
    own.enable_truncation(16)
    encoded = Predictor(folder if folder.exists() else made.reranker(folder)).encode(pair)
    assert encoded["input_ids"].tolist() == [own.encode(*pair).ids]


def test_a_text_is_cut_on_the_tokenizers_own_side():
    predictor = Predictor(made.embedder(text={"cut_side": "left"}))
    assert predictor.embed(["cat " * 9 + "dog " * 9])[0, :2].tolist() == [5, 9]


def test_without_padding_a_pair_shares_no_batch_with_a_single_text(batches):
    """BART needs as many separators in each row."""
    Predictor(made.embedder(masks=False)).embed(["cat dog sea", ("cat", "dog"), "sun sun sun"])
    assert sorted(map(len, batches)) == [1, 2]


def test_prompts_go_before_each_text():
    predictor = Predictor(
        made.embedder(text={"prompts": {"query": "sun ", "other": "ice "}, "default_prompt": "other"})
    )
    assert predictor.embed(["cat"], prompt="query").tolist() == [counts("sun cat")]
    assert predictor.embed(["cat"]).tolist() == [counts("ice cat")]
    with pytest.raises(InputError, match="choose from query, other"):
        predictor.embed([], prompt="passage")


def test_embed_and_rerank_refuse_what_they_cannot_do():
    embedder = Predictor(made.embedder())
    assert embedder.embed([]).shape == (0, 8)
    with pytest.raises(InputError, match="this str is one"):
        embedder.embed("cat")
    with pytest.raises(InputError, match="dict would give its keys"):
        embedder.embed({"first": "cat"})
    with pytest.raises(InputError, match="takes a pair of texts"):
        Predictor(made.reranker()).predict("cat")
    with pytest.raises(InputError, match="one score for each pair"):
        embedder.rerank("cat", ["dog"])
    with pytest.raises(InputError, match="--task embedding"):
        Predictor(graphs.COLOURS).embed([graphs.plain_colour(0)])


def test_rerank_scores_the_passages_in_their_order():
    predictor = Predictor(made.reranker())
    scores = predictor.rerank("the cat", ["a dog went to the sea", "cat and cat", "", "a cat"])
    assert (scores.dtype, scores.tolist()) == (np.float32, [0, 2, 0, 1])
    assert predictor.predict(("the cat", "a cat")).score == predictor.predict(["the cat", "a cat"]).values[0] == 1
    assert predictor.rerank("cat", []).shape == (0,)


def entities(prediction, text):
    return [(label, text[start:end]) for label, (start, end) in zip(prediction.labels, prediction.spans, strict=True)]


@pytest.mark.parametrize("form", [{}, {"length": 12}, {"length": 12, "side": "left"}])
def test_entities_are_whole_and_keep_their_true_places(form):
    predictor = Predictor(made.tagger(**form))
    text = "👩‍🚀 Ada  Lovelace\u00a0saw Zoe\u0308 Zoë, 東京 and Paris."
    wanted = [("PER", "Ada  Lovelace"), ("PER", "Zoe\u0308"), ("PER", "Zoë"), ("LOC", "東京"), ("LOC", "Paris")]
    assert entities(predictor.predict(text), text) == wanted
    assert predictor.predict("Love\u200clace").spans == ((0, 9),)
    assert entities(predictor.predict("Paris"), "Paris") == [("LOC", "Paris")]
    assert [(one.labels, one.spans) for one in predictor.predict_many(["", " \n", "the"])] == [((), ())] * 3
    assert json.loads(json.dumps(predictor.predict("to Paris").to_dict()))["spans"] == [[3, 8]]


def test_a_long_text_loses_no_entity_at_any_edge_of_a_window():
    some = ["the " * before + "Ada Lovelace went to Paris . " * 9 for before in range(16)]
    for text, prediction in zip(some, Predictor(made.tagger()).predict_many(some), strict=True):
        assert entities(prediction, text) == [("PER", "Ada Lovelace"), ("LOC", "Paris")] * 9
        assert prediction.truncated == 0


def test_byte_level_tokens_give_whole_characters_and_no_spaces():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = Tokenizer(models.BPE({token: n for n, token in enumerate([*alphabet, "ĠZ"])}, [("Ġ", "Z")]))
    tokens.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokens.post_processor = processors.ByteLevel(trim_offsets=False)
    tags = [*("B-LOC" if token == "ð" else "O" for token in alphabet), "B-PER"]
    predictor, text = Predictor(made.tagger(tags=tags, tokens=tokens)), "é Zoë, 🗼!"
    assert entities(predictor.predict(text), text) == [("PER", "Zoë"), ("LOC", "🗼")]
    with pytest.raises(InputError, match="text is empty"):
        predictor.predict("")


@pytest.mark.parametrize("form", [{}, {"length": 14, "side": "left"}])
def test_the_answer_is_found_anywhere_in_a_long_context_and_never_in_the_question(form):
    predictor = Predictor(made.answerer(**form))
    for before in range(0, 40, 3):
        context = "🙂 " + "the " * before + "Ada Love went" + " a" * 20
        found = predictor.predict(("where paris", context))
        assert (found.text, found.label, context[slice(*found.spans[0])]) == ("Ada Love",) * 3
        assert 0.9 < found.score <= 1 and found.scores == tuple(sorted(found.scores, reverse=True))
    assert predictor.predict(("ada love", "to Paris"), top_k=1).labels == ("Paris",)
    assert predictor.predict(("where", "the sea"), threshold=0.5).text == predictor.predict(("where", "")).text == ""
    with pytest.raises(InputError, match=r"pair of texts: \(question, context\)"):
        predictor.predict("where")


def test_a_long_question_is_cut_and_counted():
    found = Predictor(made.answerer()).predict(("where " * 30, "the " * 40 + "Paris"))
    assert (found.text, found.truncated) == ("Paris", 24)


@pytest.mark.parametrize(
    ("rate", "channels", "kind", "subtype"),
    [(8000, 1, "WAV", None), (44000, 2, "FLAC", "PCM_24"), (4000, 3, "WAV", "FLOAT"), (16000, 1, "WAV", "PCM_U8")],
)
def test_speech_in_any_form_gives_its_transcript(rate, channels, kind, subtype):
    content, wave = made.sound_file("ABBA CAB", rate, channels, kind, subtype), made.spoken("ABBA CAB", rate, channels)
    Path("clip").write_bytes(content)
    items = ["clip", content, io.BytesIO(content), (wave, rate), (wave.T, rate), (np.int16(wave * 32768), rate)]
    assert [one.text for one in Predictor(made.listener()).predict_many(items)] == ["ABBA CAB"] * 6


@pytest.mark.parametrize("length", [-1, 8000])
def test_a_long_recording_runs_in_windows_that_join_without_a_seam(length):
    said, predictor = " ".join(["ABBA", "CAB", "BAC"] * 60), Predictor(made.listener(length=length))
    assert len(predictor.encode(made.spoken(said))["wave"]) >= 3
    assert predictor.predict(made.spoken(said)).text == said
    assert predictor.predict(np.zeros(5, np.float32)).text == ""


def test_a_long_recording_is_held_about_once_and_shows_its_progress():
    said, predictor = " ".join(["ABBA", "CAB", "BAC"] * 300), Predictor(made.listener())
    stereo = np.int16(made.spoken(said, 2 * made.RATE, channels=2) * 32768)
    bars = []

    @contextlib.contextmanager
    def display(title, total):
        bars.append((total, steps := []))
        yield steps.append

    # This imports the resampler, which is not to be measured.
    predictor.predict((stereo[:99], 2 * made.RATE))
    tracemalloc.start()
    with journal.displaying(display):
        assert predictor.predict(made.spoken("CAB")).text == "CAB" and not bars
        assert predictor.predict((stereo, 2 * made.RATE)).text == said
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    [(total, steps)] = bars
    # The answer comes with the last step, which ends the bar.
    assert sum(steps) + 1 == total > 10
    assert peak < 2 * (4 * len(stereo) // 2)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (b"not a sound", "cannot be read as WAV"),
        ("missing.wav", "missing.wav cannot be read"),
        (made.sound_file(""), "no samples"),
        (np.float32([0, np.nan]), "NaN"),
        ((np.zeros(9, np.float32), 0), "sample rate of 0"),
        ((np.zeros(3601 * 1000, np.int8), 1000), "limit is 3,600 s"),
        (np.zeros((100, 100, 3), np.uint8), "takes a sound file"),
    ],
    ids=range(7),
)
def test_bad_audio_is_named(item, message):
    with pytest.raises(InputError, match=message):
        Predictor(made.listener()).predict(item)


def test_a_row_is_matched_by_name_or_taken_in_order():
    predictor = Predictor(made.pricer())
    rows = [{"age": 3, "note": "new", "rooms": 1, "area": 2.0}, [1, 2, 3], np.array([1, 2, 3])]
    assert [one.values.tolist() for one in predictor.predict_many(rows)] == [[123]] * 3
    assert [one.score for one in predictor.predict_many(np.eye(3))] == [100, 10, 1]
    bad = {
        "lacks 'area'. Did you mean 'Area'": {"rooms": 1, "Area": 2, "age": 3},
        "None in 'age'": {"rooms": 1, "area": 2, "age": None},
        "NaN in 'area'": [1, float("nan"), 3],
        "'2' in 'area'": [1, "2", 3],
        "1e.300 in 'rooms'": [1e300, 2, 3],
        "has 2 number": [1, 2],
        "not str": "1,2,3",
    }
    for message, row in bad.items():
        with pytest.raises(InputError, match=message):
            predictor.predict(row)


def test_the_stored_bundles_of_version_2_answer_as_they_did():
    embedder, listener, pricer = (
        Predictor(graphs.FIXTURES / f"bundle-v2-{kind}.ov") for kind in ("embedding", "speech", "table")
    )
    assert embedder.embed(["cat cat", "a dog saw"], prompt="query")[:, :4].tolist() == [[2, 0, 0, 1], [0, 1, 0, 1]]
    assert listener.predict((np.repeat(np.float32([0.5, 0.25, 0.375]), 1280), 16000)).text == "CAB"
    assert pricer.predict({"age": 3, "area": 2, "rooms": 1}).score == 123
