"""Sound files as people save them: cut off, joined, and without a true header."""

import contextlib
import io
import random
import socket
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from openvino import opset13

import graphs
import lookup_models as made
from ovdeploy import InputError, Predictor
from ovdeploy.modalities.audio import AudioPreprocessing
from ovdeploy.modalities.audio_files import sound_blocks
from sound_files import CODECS, recording, tone


@pytest.fixture
def heard():
    """Gives the waveform that a model gets for a file."""
    predictor = Predictor(made.listener())
    return lambda file: predictor.encode(file)["wave"][0]


def pitch(wave):
    return np.abs(np.fft.rfft(wave)).argmax() * made.RATE / len(wave)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW"])
@pytest.mark.parametrize("channels", [1, 2, 9])
def test_a_wav_file_gives_the_samples_that_libsndfile_reads(subtype, channels, heard):
    noise = np.random.default_rng(0).uniform(-1, 1, (5000, channels))
    soundfile.write("clip.wav", noise, made.RATE, subtype)
    wanted, _ = soundfile.read("clip.wav", dtype="float32", always_2d=True)
    np.testing.assert_array_equal(heard("clip.wav"), wanted.mean(1))


@pytest.mark.parametrize("kind", ["AIFF", "AU", "CAF", "W64", "RF64", "NIST", "OGG"])
def test_other_containers_of_many_channels_are_read(kind, heard):
    soundfile.write("clip", np.tile(tone(440, 1, made.RATE)[:, None], 8), made.RATE, format=kind)
    np.testing.assert_allclose(heard("clip"), tone(440, 1, made.RATE), atol=0.05)


@pytest.mark.parametrize("kind", CODECS)
@pytest.mark.parametrize(("rate", "layout"), [(16000, "mono"), (48000, "stereo")])
def test_joined_files_are_all_heard_at_their_own_pitch(kind, rate, layout, heard):
    content = recording(kind, 300, 2) + recording(kind, 700, 1, rate, layout) + recording(kind, 500, 2)
    Path("joined").write_bytes(content)
    wave = heard(content)
    np.testing.assert_array_equal(wave, heard("joined"))
    assert 5 <= len(wave) / made.RATE < 5.4
    halves = [wave[int(start * made.RATE) :][: made.RATE // 2] for start in (1, 2.4, 4)]
    assert list(map(pitch, halves)) == [300, 700, 500]


def test_a_short_mp3_is_heard_after_a_long_one_whose_header_nearly_fits_both(heard):
    wave = heard(recording("mp3", 300, 27) + recording("mp3", 700, 1))
    assert len(wave) / made.RATE == pytest.approx(28, abs=0.2) and pitch(wave[-made.RATE :]) == 700


def test_the_cover_picture_between_two_mp3s_is_no_sound(heard):
    picture = random.Random(0).randbytes(1 << 17)
    tagged = b"ID3\x03\x00\x00\x00\x08\x00\x00" + picture + recording("mp3", 300, 2, id3v2_version="0")
    wave = heard(tagged + b"TAG" + bytes(125) + tagged)
    assert 4 <= len(wave) / made.RATE < 4.3 and np.abs(wave).max() < 0.35


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "webm", "adts"])
def test_a_file_that_is_cut_off_gives_its_start_and_nothing_else(kind, heard):
    content = recording(kind, 440, 10)
    whole, start = heard(content), heard(content[: len(content) // 2 + 1])
    # An encoder may spend fewer bytes on one half than on the other.
    assert 4 < len(start) / made.RATE < 6
    # The last frame may be incomplete.
    np.testing.assert_allclose(start[: -made.RATE // 10], whole[: len(start) - made.RATE // 10], atol=1e-4)


def test_an_mp3_of_varying_bit_rate_needs_no_header(heard):
    wave = np.r_[np.random.default_rng(0).uniform(-0.5, 0.5, 16000), np.zeros(9 * 16000)]
    soundfile.write(file := io.BytesIO(), wave, 16000, format="MP3", bitrate_mode="VARIABLE", compression_level=0)
    with av.open(io.BytesIO(file.getvalue())) as container:
        frames = b"".join(map(bytes, container.demux()))
    assert b"Xing" in file.getvalue() and b"Xing" not in frames
    assert len(heard(frames)) / made.RATE == pytest.approx(10, abs=0.15)


@pytest.mark.parametrize("size", [bytes(4), b"\xff" * 4])
def test_a_wav_file_whose_length_was_never_written_is_whole(size, heard):
    content = recording("wav", 440, 2)
    at = content.index(b"data") + 4
    assert len(heard(content[:4] + size + content[8:at] + size + content[at + 4 :])) == 2 * made.RATE


def test_a_tag_that_is_not_utf8_does_no_harm(heard):
    content = recording("wav", 440, 1)
    at = content.index(b"data")
    body = content[8:at] + b"LIST\x12\0\0\0INFOINAM\x06\0\0\0caf\xe9\xff\0" + content[at:]
    assert len(heard(b"RIFF" + len(body).to_bytes(4, "little") + body)) == made.RATE


def test_the_sound_of_a_video_is_read_and_one_without_sound_is_named(heard):
    assert pitch(heard(recording("webm", 440, 1, video="libvpx"))) == pytest.approx(440, abs=2)
    assert pitch(heard(recording("mp4", 440, 1, video="mpeg4"))) == pytest.approx(440, abs=2)
    with pytest.raises(InputError, match="no sound track"):
        heard(recording("mp4", 440, 0, video="mpeg4"))


def test_damage_before_the_end_is_named(heard):
    content = recording("mp4", 440, 3)
    with pytest.raises(InputError, match="damaged before its end"):
        heard(content[:3000] + bytes(2000) + content[5000:])


def test_a_classifier_of_one_length_does_not_pass_over_the_end_of_a_clip():
    options = {"task": "classification", "preprocessing": AudioPreprocessing(16000)}
    predictor = Predictor(graphs.save_bundle(graphs.graph(opset13.relu, (-1, 16000)), "m.ov", **options))
    (wave,) = predictor.encode(recording("adts", 440, 1)).values()
    assert wave.shape == (1, 16000)
    with pytest.raises(InputError, match=r"lasts 1.50 s, and the model hears only 1 s.*--input-shape"):
        predictor.predict(recording("wav", 440, 1.5))


def test_a_playlist_opens_nothing(heard):
    Path("clip.mp3").write_bytes(recording("mp3", 440, 1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/clip.mp3"
        lists = ["ffconcat version 1.0\nfile clip.mp3\n"]
        lists += [f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{to}\n#EXT-X-ENDLIST\n" for to in ("clip.mp3", url)]
        for text in lists:
            Path("list.m3u8").write_text(text)
            for item in (text.encode(), "list.m3u8", url, "concat:clip.mp3|clip.mp3"):
                with pytest.raises(InputError, match="cannot be read"):
                    heard(item)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("kind", CODECS)
def test_any_damage_gives_the_same_sound_each_time_or_an_input_error(kind):
    def outcome(content):
        with contextlib.suppress(InputError):
            return [(block.tobytes(), rate) for block, rate in sound_blocks(content, "The clip")]

    rng, whole = random.Random(0), recording(kind, 440, 0.3)
    for _ in range(40):
        content = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
        for _ in range(rng.randrange(4)):
            content[rng.randrange(min(len(content), rng.choice([80, len(content)])))] = rng.randrange(256)
        first = outcome(bytes(content))
        # Memory that was handed on unfilled would now hold this other sound.
        assert outcome(recording(kind, rng.randrange(200, 900), 0.3))
        assert outcome(bytes(content)) == first
