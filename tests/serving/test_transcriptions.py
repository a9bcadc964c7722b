"""OpenAI's own client against the route for transcriptions."""

import openai
import pytest

import graphs
import served_models
from ovdeploy import Predictor
from ovdeploy.tasks.subtitles import as_srt, as_vtt
from sound_files import recording

MODELS = {
    "whisper": graphs.FIXTURES / "bundle-v3-whisper.ov",
    "ctc": graphs.FIXTURES / "bundle-v2-speech.ov",
    "colours": graphs.COLOURS,
}
TALK = recording("flac", 440, 7)


@pytest.fixture(scope="module")
def transcribe():
    with served_models.running(MODELS, max_seconds=8) as server:
        direct = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none", http_client=direct) as client:

            def call(model="whisper", sound=TALK, **options):
                return client.audio.transcriptions.create(model=model, file=("talk.flac", sound), **options)

            yield call


def test_each_format_holds_what_predict_gives(transcribe):
    predictor = Predictor(MODELS["whisper"], cache=False)
    wanted = predictor.predict(TALK, language="de")
    assert transcribe(temperature=0).text == predictor.predict(TALK).text != wanted.text
    assert transcribe(language="de", response_format="text").strip() == wanted.text
    assert transcribe(language="de", response_format="srt") == as_srt(wanted.segments)
    assert transcribe(language="de", response_format="vtt") == as_vtt(wanted.segments)
    whole = transcribe(language="de", response_format="verbose_json", timestamp_granularities=["segment"])
    assert (whole.text, whole.language, whole.duration) == (wanted.text, "de", 7)
    assert [(one.start, one.end, one.text) for one in whole.segments] == [
        (one.start, one.end, one.text) for one in wanted.segments
    ]


def test_a_ctc_model_gives_its_text(transcribe):
    clip = recording("flac", 440, 1)
    assert transcribe("ctc", clip).text == Predictor(MODELS["ctc"], cache=False).predict(clip).text


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"language": "fr"}, "knows no language 'fr'"),
        ({"temperature": 0.5}, "decodes greedily"),
        ({"prompt": "Names"}, "decodes greedily"),
        ({"timestamp_granularities": ["word"]}, "only for segments"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"sound": b"no sound"}, "The audio"),
        ({"sound": recording("flac", 440, 9)}, "--max-seconds"),
        ({"model": "ctc", "response_format": "srt"}, "gives no times"),
        ({"model": "colours"}, "does not transcribe"),
    ],
)
def test_what_cannot_be_followed_is_refused(transcribe, options, problem):
    with pytest.raises(openai.BadRequestError, match=problem):
        transcribe(**options)
