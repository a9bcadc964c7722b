"""Writes a transcript's segments as subtitles, in SubRip's format or in WebVTT."""

from __future__ import annotations

import html
from collections.abc import Callable, Sequence

from ovdeploy.tasks.prediction import Segment


def as_srt(segments: Sequence[Segment]) -> str:
    """Return the text of an .srt file."""
    # The format has no escapes, and an arrow in a text would be read as a cue's times.
    cues = (f"{_times(one, ',')}\n{_one_line(one).replace('-->', '->')}\n\n" for one in segments)
    return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))


def as_vtt(segments: Sequence[Segment]) -> str:
    """Return the text of a .vtt file."""
    cues = (f"{_times(one, '.')}\n{html.escape(_one_line(one), quote=False)}\n\n" for one in segments)
    return "WEBVTT\n\n" + "".join(cues)


# Each format's writer, by its name, which is also the ending of its files.
SUBTITLES: dict[str, Callable[[Sequence[Segment]], str]] = {"srt": as_srt, "vtt": as_vtt}


def _one_line(segment: Segment) -> str:
    """Return a segment's text without line breaks, since an empty line would end its cue."""
    return " ".join(segment.text.split())


def _times(segment: Segment, decimal_mark: str) -> str:
    def stamp(time: float) -> str:
        seconds, milliseconds = divmod(round(time * 1000), 1000)
        minutes, seconds = divmod(seconds, 60)
        hours, minutes = divmod(minutes, 60)
        return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"

    return f"{stamp(segment.start)} --> {stamp(segment.end)}"
