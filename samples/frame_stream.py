"""Labels a stream of video frames in order, reading the next while the model runs. It prints a JSON line for each.

Frames come raw on standard input, in OpenCV's BGR order, so ffmpeg can feed it any file or camera:

ffmpeg -loglevel error -i clip.mp4 -f rawvideo -pix_fmt bgr24 -s 640x360 - |
    python samples/frame_stream.py model.int8.ov --size 640x360
"""

from __future__ import annotations

import argparse
import json
import re
import sys
import time
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

import ovdeploy


def frames(stream: BinaryIO, width: int, height: int) -> Iterator[np.ndarray]:
    """Reuse one buffer, as a camera driver does: the Predictor finishes with a frame before it reads the next."""
    frame = np.empty((height, width, 3), np.uint8)
    while count := stream.readinto(frame):
        if count < frame.nbytes:
            raise ovdeploy.InputError(f"The last frame has {count:,} bytes of {frame.nbytes:,}. Check --size.")
        yield frame


def frame_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,3})", text)):
        raise argparse.ArgumentTypeError("write the width and height, such as 640x360")
    return int(match[1]), int(match[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a bundle that takes images")
    parser.add_argument("--size", type=frame_size, required=True, metavar="WIDTHxHEIGHT")
    parser.add_argument("--device", default="CPU")
    parser.add_argument("--mode", default="throughput", help="latency for a live source")
    arguments = parser.parse_args()
    try:
        with ovdeploy.Predictor(arguments.model, device=arguments.device, mode=arguments.mode) as predictor:
            started, count = time.perf_counter(), 0
            for prediction in predictor.predict_many(frames(sys.stdin.buffer, *arguments.size), top_k=1, bgr=True):
                print(json.dumps({"frame": count, **prediction.to_dict()}), flush=True)
                count += 1
            rate = count / (time.perf_counter() - started)
            print(f"{count} frames on {predictor.device}, {rate:.1f} a second", file=sys.stderr)
    except ovdeploy.OvdeployError as error:
        parser.exit(2, f"Error: {error}\n")


if __name__ == "__main__":
    main()
