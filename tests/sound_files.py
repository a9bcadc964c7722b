"""Sound files of one tone, in the containers that recorders and browsers write."""

import io

import av
import numpy as np

CODECS = {
    "wav": "pcm_s16le",
    "aiff": "pcm_s16be",
    "flac": "flac",
    "mp3": "libmp3lame",
    "ogg": "libopus",
    "webm": "libopus",
    "mp4": "aac",
    "adts": "aac",
}


def tone(pitch, seconds, rate):
    return np.float32(0.3 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate))


def recording(kind, pitch, seconds, rate=16000, layout="mono", video=None, **options):
    """The file's bytes. `video` names the codec of a picture track, and with no seconds there is no sound track."""
    file = io.BytesIO()
    with av.open(file, "w", format=kind, options=options) as container:
        tracks = []
        if video:
            picture = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            tracks.append((container.add_stream(video, rate=1, width=16, height=16), picture))
        if seconds:
            channels = np.tile(tone(pitch, seconds, rate), (av.AudioLayout(layout).nb_channels, 1))
            sound = av.AudioFrame.from_ndarray(channels, format="fltp", layout=layout)
            sound.sample_rate, sound.pts = rate, 0
            tracks.append((container.add_stream(CODECS[kind], rate=rate, layout=layout), sound))
        for track, frame in tracks:
            container.mux([*track.encode(frame), *track.encode(None)])
    return file.getvalue()
