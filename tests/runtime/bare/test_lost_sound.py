"""A sound file is heard whole, or refused."""

import io
import itertools
import random

import av
import pytest

from ovdeploy import InputError
from ovdeploy.modalities.audio_files import sound_blocks
from sound_files import recording, tone

MARKED = ["wav", "aiff", "flac", "mp3", "ogg", "webm", "mp4"]


def seconds(content):
    return sum(len(block) / rate for block, rate in sound_blocks(content, "The clip"))


def id3_tag(size):
    length = bytes(size >> shift & 127 for shift in (21, 14, 7, 0))
    return b"ID3\x03\x00\x00" + length + random.Random(0).randbytes(size)


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(MARKED, 2)))
def test_joined_files_of_two_kinds_are_both_heard(first, second):
    assert seconds(recording(first, 300, 1) + recording(second, 500, 2)) == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("kind", ["flac", "mp3", "ogg", "webm", "adts"])
@pytest.mark.parametrize("fill", [bytes, random.Random(0).randbytes])
def test_a_ruined_stretch_in_the_middle_is_named(kind, fill):
    content = recording(kind, 440, 10)
    start, size = len(content) // 3, len(content) // 4
    with pytest.raises(InputError, match="damaged before its end"):
        seconds(content[:start] + fill(size) + content[start + size :])


@pytest.mark.parametrize("kind", ["flac", "ogg"])
def test_an_mp3_without_an_id3_tag_is_heard_after_another_kind(kind):
    content = recording(kind, 300, 1) + recording("mp3", 500, 2, id3v2_version="0")
    assert seconds(content) == pytest.approx(3, abs=0.1)


def test_one_bad_frame_does_not_refuse_an_mp3():
    content = recording("mp3", 440, 10)
    assert seconds(content[:9000] + bytes(100) + content[9100:]) == pytest.approx(10, abs=0.25)


def test_a_wav_file_that_goes_on_after_its_stated_length_is_named():
    content = recording("wav", 440, 3)
    at = content.index(b"data") + 4
    with pytest.raises(InputError, match="92,800 bytes after the length"):
        seconds(content[:at] + (3200).to_bytes(4, "little") + content[at + 4 :])


def test_tags_and_padding_are_no_lost_sound():
    tag, wav = id3_tag(50_000), recording("wav", 440, 1)
    chunk = b"id3 " + len(tag).to_bytes(4, "little") + tag
    for content in (wav + chunk, wav + tag, wav + bytes(4000), wav + b"TAG" + b"x" * 125):
        assert seconds(content) == 1
    for kind in ("flac", "mp3", "adts"):
        sound = recording(kind, 440, 1)
        for content in (tag + sound, tag + tag + sound, sound + b"TAG" + b"x" * 125):
            assert seconds(content) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("kind", "codec"),
    [("ogg", "flac"), ("matroska", "flac"), ("mp4", "flac"), ("matroska", "libmp3lame"), ("wav", "libmp3lame")],
)
def test_a_track_inside_another_container_is_not_taken_for_a_joined_file(kind, codec):
    with av.open(file := io.BytesIO(), "w", format=kind) as container:
        frame = av.AudioFrame.from_ndarray(tone(440, 2, 16000)[None], format="fltp", layout="mono")
        frame.sample_rate, frame.pts = 16000, 0
        track = container.add_stream(codec, rate=16000, layout="mono")
        container.mux([*track.encode(frame), *track.encode(None)])
    assert seconds(file.getvalue()) == pytest.approx(2, abs=0.15)


def test_a_recording_that_leaves_out_its_pauses_is_whole():
    with av.open(io.BytesIO(recording("webm", 440, 2))) as source, av.open(file := io.BytesIO(), "w", "webm") as copy:
        track = copy.add_stream_from_template(source.streams.audio[0])
        for packet in source.demux():
            if packet.size:
                packet.pts = packet.dts = packet.pts + (5000 if packet.pts > 1000 else 0)
                packet.stream = track
                copy.mux(packet)
    assert seconds(file.getvalue()) == pytest.approx(2, abs=0.05)
