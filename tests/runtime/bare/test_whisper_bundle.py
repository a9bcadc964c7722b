"""A stored Whisper bundle, with a short window and drafted tokens, runs without torch and transformers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import graphs
from ovdeploy import InputError, Predictor
from sound_files import recording, tone

STORED = graphs.FIXTURES / "bundle-v3-whisper.ov"
# Its window is three seconds.
LONG = tone(440, 7, 16000)


@pytest.fixture(scope="module")
def predictor():
    return Predictor(STORED, cache=False)


def test_the_stored_bundle_writes_what_it_did(predictor):
    prediction = predictor.predict(LONG)
    assert (prediction.text, prediction.language) == ("azdbazdbalm", "en")
    assert [(one.start, one.end, one.text) for one in prediction.segments[3:5]] == [
        (2.94, 2.96, "b"),
        (3.14, 3.58, "a"),
    ]
    assert predictor.predict(LONG, language="de").text == "azdazdaayd"
    assert prediction.to_dict()["segments"][0].keys() == {"start", "end", "text", "score"}


def test_a_short_clip_is_cut_into_segments_only_on_request(predictor):
    assert predictor.predict(LONG[:32000], timestamps=True).segments[0].start == 0.18
    assert predictor.encode(recording("flac", 440, 1))["timestamps"].tolist() == [0]


def test_silence_has_no_text_and_no_language(predictor):
    for seconds in (0.001, 7):
        prediction = predictor.predict(np.zeros(int(seconds * 16000), np.float32))
        assert (prediction.text, prediction.segments, prediction.language) == ("", (), None)
    assert predictor.predict(np.concatenate([np.zeros(6 * 16000, np.float32), LONG])).segments[0].start > 3


def test_calls_share_no_state(predictor):
    """Windows of different lengths take turns on one compiled model, which OpenVINO's own first values cannot bear."""
    waves = [tone(pitch, seconds, 16000) for pitch, seconds in ((200, 0.5), (440, 4), (900, 1.2), (3000, 4))] * 2
    alone = [Predictor(STORED).run(predictor.encode(wave))["tokens"].tolist() for wave in waves[:4]] * 2
    assert len(set(map(tuple, alone))) > 1
    with Predictor(STORED, mode="throughput") as shared, ThreadPoolExecutor(4) as threads:
        assert [one["tokens"].tolist() for one in threads.map(shared.run, map(shared.encode, waves))] == alone
        assert [one.text for one in shared.predict_many(waves)] == [predictor.predict(wave).text for wave in waves]


def test_what_it_cannot_follow_is_refused(predictor):
    with pytest.raises(InputError, match=r"knows no language 'fr'.*de, en"):
        predictor.predict(LONG, language="fr")
    with pytest.raises(InputError, match="'language' is 2"):
        predictor.run(predictor.encode(LONG) | {"language": np.int32([2])})
    with pytest.raises(InputError, match="for Whisper models"):
        Predictor(graphs.FIXTURES / "bundle-v2-speech.ov").predict(LONG, language="en")


def test_a_bundle_without_its_rules_is_refused():
    manifest = shutil.copytree(STORED, Path("copy.ov")) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_bytes()) | {"transcription": None}))
    with pytest.raises(InputError, match="needs an encoder, a decoder and their rules"):
        Predictor("copy.ov")
