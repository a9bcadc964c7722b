"""A Whisper bundle writes what transformers does, and goes through every verb."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import transformers

import ovdeploy
from ovdeploy import InputError, ParityError
from ovdeploy.runtime import transcribing
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.several_graphs import engine_of
from ovdeploy.runtime.token_decoders import Decoder
from ovdeploy.transforms.drafted_tokens import DraftedTokens
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.short_window import ShortWindow
from tiny_whisper import IDS, RATE, WINDOW, saved_whisper, sound

# A random model's texts have little in common after the least change, so the verbs are held to no real budget.
LOOSE = {"drop": 0.99, "confidence": 0.5}


@pytest.fixture(scope="module")
def folder(store):
    return saved_whisper(store / "whisper")


@pytest.fixture(scope="module")
def whisper(store, folder):
    return ovdeploy.export(folder, output=store / "whisper.ov")


@pytest.fixture(scope="module")
def predictor(whisper):
    return ovdeploy.Predictor(whisper)


@pytest.fixture(scope="module")
def clips(store, predictor):
    """Twelve clips, with the float model's texts as their transcripts."""
    folder = store / "whisper clips"
    folder.mkdir()
    rows = []
    for seed in range(12):
        soundfile.write(folder / f"{seed}.wav", sound(0.5 + seed / 100, seed), RATE, "FLOAT")
        rows.append({"path": f"{seed}.wav", "text": predictor.predict(folder / f"{seed}.wav").text or "."})
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def generated(folder, wave, **options):
    """Return the segments that transformers gives, each with its tokens and times."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder).eval()
    whole = {"truncation": False, "padding": "longest"} if len(wave) > WINDOW * RATE else {}
    features = transformers.WhisperProcessor.from_pretrained(folder)(
        wave, sampling_rate=RATE, return_tensors="pt", **whole
    )
    task = {"task": "transcribe"} if model.generation_config.is_multilingual else {}
    return model.generate(features.input_features, return_segments=True, **task, **options)["segments"][0]


def tokens_in(segments):
    return [token for segment in segments for token in segment["tokens"].tolist()]


def inputs_for(predictor, wave, language=-1, timestamps=0):
    return predictor.encode(wave) | {"language": np.int32([language]), "timestamps": np.int32([timestamps])}


@pytest.mark.parametrize(("seconds", "language"), [(WINDOW, None), (WINDOW, "de"), (7.3, None), (9.01, "en")])
def test_the_tokens_and_times_are_those_of_transformers(folder, predictor, seconds, language):
    wave = sound(seconds, 1)
    wanted = generated(folder, wave, language=language, return_timestamps=seconds > WINDOW)
    outputs = predictor.run(inputs_for(predictor, wave, {None: -1, "en": 0, "de": 1}[language]))
    assert outputs["tokens"].tolist() == tokens_in(wanted)
    assert len(set(tokens_in(wanted))) > 2
    if seconds > WINDOW:
        times = np.array([(float(one["start"]), float(one["end"])) for one in wanted]).clip(max=seconds)
        assert outputs["segment_times"] == pytest.approx(times, abs=0.011)
    text = transformers.WhisperTokenizer.from_pretrained(folder).decode([one for one in tokens_in(wanted) if one < 256])
    assert predictor.predict(wave, language=language).text == text.strip()


def test_a_model_for_english_alone_gets_no_language_token():
    folder = saved_whisper("english", multilingual=False)
    predictor = ovdeploy.Predictor(ovdeploy.export(folder))
    wave = sound(WINDOW, 2)
    assert predictor.run(predictor.encode(wave))["tokens"].tolist() == tokens_in(generated(folder, wave))
    assert predictor.predict(wave, language="en-GB").language == "en"
    with pytest.raises(InputError, match="knows no language 'de'"):
        predictor.predict(wave, language="de")


def test_the_language_of_the_export_is_the_default(folder):
    predictor = ovdeploy.Predictor(ovdeploy.export(folder, language="German", output="german.ov"))
    assert predictor.encode(sound(1, 0))["language"].tolist() == [1]
    assert predictor.predict(sound(1, 0), language="en").language == "en"


def test_what_cannot_be_exported_is_refused(folder):
    with pytest.raises(InputError, match="one ONNX file cannot hold"):
        ovdeploy.export(folder, format="onnx")
    with pytest.raises(InputError, match="--softmax does not apply"):
        ovdeploy.export(folder, softmax=True)
    with pytest.raises(ParityError, match="must have been changed"):
        ovdeploy.export(saved_whisper("changed", activation_function="relu"))
    transformers.WhisperForConditionalGeneration.from_pretrained(folder).save_pretrained("bare")
    with pytest.raises(InputError, match="without a usable processor"):
        ovdeploy.export("bare")


def engine_for(model):
    return engine_of(model.graphs, model.manifest, Settings())


def test_drafted_tokens_change_nothing_even_where_the_draft_lacks_them(whisper, predictor, monkeypatch):
    taken_back = []
    take_back = Decoder.take_back
    monkeypatch.setattr(Decoder, "take_back", lambda self, count: (taken_back.append(count), take_back(self, count)))
    for common in (20, 200):
        engine = engine_for(DraftedTokens(common).apply(Model.of(whisper), None))
        for seed, seconds in enumerate((1, 2, 7)):
            inputs = inputs_for(predictor, sound(seconds, seed))
            wanted, got = predictor.run(inputs), engine(inputs)
            assert got["tokens"].tolist() == wanted["tokens"].tolist()
            assert got["probabilities"] == pytest.approx(wanted["probabilities"], abs=1e-3)
    assert max(taken_back) > 1


@pytest.mark.parametrize(
    ("doubt", "windows"),
    [
        ({}, [100]),
        ({"has_ended": False}, [100, 300]),
        ({"log_probability": -1.1}, [100, 300]),
        ({"language_odds": 1.2}, [100, 300]),
    ],
)
def test_a_doubtful_short_window_is_heard_again_whole(whisper, predictor, monkeypatch, doubt, windows):
    sure = {"tokens": [40], "probabilities": [1], "has_ended": True, "log_probability": 0, "language_odds": 9}
    write = transcribing.write_window
    monkeypatch.setattr(
        transcribing,
        "write_window",
        lambda *given, **named: dataclasses.replace(write(*given, **named), **sure | doubt),
    )
    engine = engine_for(ShortWindow(1).apply(Model.of(whisper), None))

    def heard(seconds, **options):
        feeds = engine.calibration_feeds([inputs_for(predictor, sound(seconds, 0), **options)])["encoder"]
        # The last is that of the joined clips.
        return [feed["features"].shape[2] for feed in feeds[:-1]]

    assert heard(0.5) == windows
    assert heard(1)[0] == 160
    assert heard(2.5) == heard(0.5, timestamps=1) == [300]


def test_the_decoder_is_calibrated_on_the_tokens_that_it_reads(whisper, predictor):
    inputs = inputs_for(predictor, sound(WINDOW, 1), language=1)
    alone, joined, *_ = engine_for(Model.of(whisper)).calibration_feeds([inputs])["decoder"]
    prompt = [IDS[name] for name in ("startoftranscript", "de", "transcribe", "notimestamps")]
    read = alone["read_tokens"][0].tolist()
    assert read == [*prompt, *predictor.run(inputs)["tokens"].tolist()][: len(read)]
    assert alone["positions"].tolist() == [list(range(len(read)))] and len(read) > 6
    assert joined["read_tokens"][0, 3] > IDS["notimestamps"]


def test_evaluate_and_quantize_count_word_errors(whisper, clips):
    evaluation = ovdeploy.evaluate(whisper, data=clips)
    assert (evaluation.metric, evaluation.value) == ("wer", 0)
    result = ovdeploy.quantize(whisper, data=clips, output="int8.ov", **LOOSE)
    assert (result.metric, result.baseline, result.met) == ("wer", 0, True)
    precisions = {layer.name: layer.precision for layer in result.layers}
    assert precisions["model.decoder.layers.0.encoder_attn.k_proj"] == precisions["proj_out"] == "int8"
    assert ovdeploy.Predictor("int8.ov").predict(sound(7, 0)).segments


def test_without_transcripts_the_metric_is_agreement(whisper, clips):
    Path("sounds").mkdir()
    for clip in clips.glob("*.wav"):
        Path("sounds", clip.name).write_bytes(clip.read_bytes())
    result = ovdeploy.compare(whisper, whisper, data="sounds", **LOOSE)
    assert (result.metric, result.achieved) == ("agreement", 1)


@pytest.mark.usefixtures("slow_multiplying")
def test_optimize_takes_the_three_reductions(whisper, clips):
    search = {"window_seconds": 1, "draft_tokens": 128, "pruned_work": 0.02, "fitting_tokens": 600}
    result = ovdeploy.optimize(
        whisper, data=clips, output="best.ov", search=search, max_trials=1, metric="cer", **LOOSE
    )
    (trial,) = (one for one in result.candidates if one.kind == "searched")
    assert (trial.state, trial.error) == ("complete", None)
    assert trial.title == "heads and neurons pruned by 2%, drafted tokens, 1-second window, INT8"
    assert trial.work < 1


def test_predict_writes_subtitles(whisper, predictor, cli):
    soundfile.write("talk.wav", sound(7.3, 1), RATE, "FLOAT")
    segments = predictor.predict("talk.wav", language="de").segments
    for name in ("talk.srt", "talk.vtt"):
        assert cli("predict", whisper, "talk.wav", "--language", "de", "-o", name).status == 0
        assert Path(name).read_text(encoding="utf-8").count(" --> ") == len(segments) > 1
    with pytest.raises(InputError, match="for one recording"):
        ovdeploy.predict(whisper, ["talk.wav", "talk.wav"], output="both.srt")
