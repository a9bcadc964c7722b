import json
import subprocess
import sys

import pytest

import graphs

NAMES = ["red", "green", "blue"]


@pytest.mark.parametrize(("tail", "status", "closing"), [(b"", 0, "30 frames on CPU"), (b"cut", 2, "Check --size")])
def test_the_frame_stream_labels_bgr_frames_in_order(tail, status, closing):
    video = b"".join(graphs.plain_colour(number % 3)[..., ::-1].tobytes() for number in range(30))
    sample = graphs.FIXTURES.parents[1] / "samples" / "frame_stream.py"
    command = [sys.executable, sample, graphs.COLOURS, "--size", "30x20"]
    finished = subprocess.run(command, input=video + tail, capture_output=True, timeout=120)
    lines = [json.loads(line) for line in finished.stdout.splitlines()]
    assert [(line["frame"], line["label"]) for line in lines] == list(enumerate(NAMES * 10))
    assert (finished.returncode, closing in finished.stderr.decode()) == (status, True)
