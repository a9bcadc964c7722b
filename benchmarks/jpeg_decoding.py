"""Ways from a JPEG file to 224×224 pixels (shorter side to 256, centre crop), in CPU time on one thread.

python benchmarks/jpeg_decoding.py DATA_FOLDER

OpenCV and simplejpeg are measured where they are installed. The 12-megapixel photos are mosaics of coco-128's.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import itertools
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import openvino as ov
from PIL import Image

from cases import unpacked
from ovdeploy.modalities.image import ImagePreprocessing, geometry_for, open_image, preprocess_image
from ovdeploy.modalities.image_graph import preprocess
from ovdeploy.signature import TensorSpec

SPEC = ImagePreprocessing(256, crop=(224, 224), embedded=True, layout="NHWC")
Way = Callable[[bytes], np.ndarray]


def cropped(resize: Callable[[tuple[int, int]], object], height: int, width: int) -> np.ndarray:
    where = geometry_for(SPEC, height, width)
    return np.asarray(resize(where.resized[::-1]))[where.top : where.top + 224, where.left : where.left + 224]


def ways() -> dict[str, Way]:
    image, tensor, _ = preprocess(SPEC, TensorSpec("x", (1, 224, 224, 3), "uint8"))
    properties = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    graph = ov.Core().compile_model(ov.Model([tensor.port], [image.port.get_node()]), "CPU", properties)

    def in_two_steps(file: bytes) -> np.ndarray:
        photo = open_image(file)
        return cropped(lambda size: photo.resize(size, Image.Resampling.BILINEAR, reducing_gap=2), *photo.size[::-1])

    found = {
        "Pillow (the default)": lambda file: preprocess_image(open_image(file), SPEC)[0],
        "`--fast-decode`": lambda file: preprocess_image(open_image(file, shrink_for=SPEC), SPEC)[0],
        "Pillow with `reducing_gap=2`": in_two_steps,
        "Pillow, resized in the graph": lambda file: graph(np.array(open_image(file))[None])[0][0],
    }
    with contextlib.suppress(ImportError):
        import cv2

        cv2.setNumThreads(1)

        def opencv(file: bytes, interpolation: int) -> np.ndarray:
            photo = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR_RGB)
            return cropped(lambda size: cv2.resize(photo, size, interpolation=interpolation), *photo.shape[:2])

        found["OpenCV, `INTER_AREA`"] = lambda file: opencv(file, cv2.INTER_AREA)
        found["OpenCV, `INTER_LINEAR`"] = lambda file: opencv(file, cv2.INTER_LINEAR)
    with contextlib.suppress(ImportError):
        import simplejpeg

        def turbo(file: bytes) -> np.ndarray:
            photo = Image.fromarray(simplejpeg.decode_jpeg(file, min_height=256, min_width=256))
            height, width, *_ = simplejpeg.decode_jpeg_header(file)
            return cropped(lambda size: photo.resize(size, Image.Resampling.BILINEAR), height, width)

        found["simplejpeg, shrinking as it decodes"] = turbo
    return found


def mosaic(tiles: list[Image.Image]) -> bytes:
    """Unlike an enlarged photo, it has as much detail to decode as a camera's."""
    canvas, file = Image.new("RGB", (4000, 3000)), io.BytesIO()
    for tile, corner in zip(tiles, itertools.product(range(0, 4000, 500), range(0, 3000, 375)), strict=False):
        canvas.paste(tile.resize((500, 375)), corner)
    canvas.save(file, "JPEG", quality=90)
    return file.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    paths = sorted((unpacked(parser.parse_args().data, "coco-128") / "coco-128" / "images").iterdir())
    small = [path.read_bytes() for path in paths if Image.open(path).mode == "RGB"]
    large = [mosaic([open_image(file) for file in small[start : start + 64]]) for start in (0, 30, 60)] * 3
    named = ways()
    cells: dict[str, list[str]] = {name: [] for name in named}
    for files in (small, large):
        times, errors = ({name: [] for name in named} for _ in range(2))
        for file in files:
            wanted = preprocess_image(open_image(file), SPEC)[0].astype(float)
            for name, way in named.items():
                started = time.process_time()
                pixels = way(file)
                times[name].append(time.process_time() - started)
                errors[name].append(np.abs(pixels - wanted).mean())
        for name in named:
            cells[name] += [f"{np.median(times[name]) * 1000:.1f}", f"{np.mean(errors[name]):.2f}"]
    print("| Way | 640 pixels, ms | Mean error, of 255 | 12 megapixels, ms | Mean error |\n|---|--:|--:|--:|--:|")
    for name, row in cells.items():
        print(f"| {name} | {' | '.join(row)} |")


if __name__ == "__main__":
    main()
