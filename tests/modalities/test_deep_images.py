"""Images of 12 and 16 bits, and the range that a bundle keeps for them."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch import nn

import ovdeploy
import tiny
from ovdeploy import InputError, journal
from ovdeploy.bundle.folder import Manifest
from ovdeploy.modalities.base import Encoder
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.signature import Signature, TensorSpec

TWELVE = np.random.default_rng(0).integers(0, 4096, (6, 8, 3)).astype(np.uint16)


def encoder(**steps):
    spec = ImagePreprocessing(**steps)
    return Encoder(
        Manifest(Signature((TensorSpec("x", (1, spec.channels, None, None), "float32"),), ()), preprocessing=spec)
    )


def save_colour(name, values):
    """Pillow cannot write 16-bit colour."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    )
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    Path(name).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


@pytest.mark.parametrize(("name", "dtype"), [("a.png", "u2"), ("a.tif", ">u2"), ("a.tif", "i4"), ("a.tif", "f4")])
def test_a_stated_range_keeps_every_bit(name, dtype):
    Image.fromarray(TWELVE[..., 0].astype(dtype)).save(name)
    for color in ("L", "RGB"):
        encode = encoder(pixel_range=(0, 4095), color=color, mean=(0.5,), std=(0.25,))
        for item in (name, Path(name).read_bytes(), TWELVE[..., 0]):
            np.testing.assert_allclose(encode(item).inputs["x"][0, -1], (TWELVE[..., 0] / 4095 - 0.5) * 4, atol=1e-5)


def test_colour_keeps_its_low_bytes_and_is_resized_as_eight_bits_are():
    save_colour("a.png", TWELVE)
    got = encoder(pixel_range=(0, 4095), color="BGR")("a.png").inputs["x"]
    np.testing.assert_allclose(got[0].transpose(1, 2, 0), TWELVE[..., ::-1] / 4095, atol=1e-6)
    for color in ("RGB", "L"):
        encode = encoder(pixel_range=(0, 4095), resize=4, crop=(5, 3), color=color)
        wanted = encode(np.rint(TWELVE / 4095 * 255).astype(np.uint8)).inputs["x"]
        np.testing.assert_allclose(encode("a.png").inputs["x"], wanted, atol=2 / 255)


def test_a_window_clips_and_a_range_that_is_too_small_is_reported():
    scan = np.array([[-2000, -1000, -300, 400]], np.int16)
    np.testing.assert_allclose(encoder(pixel_range=(-1000, 400))(scan).inputs["x"][0, 0], [[0, 0, 0.5, 1]], atol=1e-6)
    with pytest.raises(InputError, match=r"int16 pixels.*--pixel-range"):
        encoder()(scan)
    with journal.recording() as remarks:
        encoder(pixel_range=(0, 4095))(TWELVE * 16)
    assert "above --pixel-range 0,4095" in remarks.warnings[0]


def test_without_a_range_the_guess_is_told_once():
    save_colour("colour.png", TWELVE)
    for dim in ("colour.png", TWELVE[..., 0]):
        with journal.recording() as remarks:
            list(map(encoder(), [dim, dim, TWELVE * 16]))
        assert ["--pixel-range" in message for message in (*remarks.warnings, *remarks.assumptions)] == [True, True]


def test_a_file_that_states_its_depth_needs_no_range():
    Path("a.pgm").write_bytes(b"P5 8 6 4095\n" + TWELVE[..., 0].astype(">u2").tobytes())
    with journal.recording() as remarks:
        for stated in (None, (0, 4095)):
            got = encoder(pixel_range=stated)("a.pgm").inputs["x"]
            np.testing.assert_allclose(got[0, 0], TWELVE[..., 0] / 4095, atol=1 / 255)
    assert remarks == journal.Messages()


def test_the_bundle_keeps_the_range_and_only_then_needs_version_2(cli, bundle, monkeypatch):
    monkeypatch.setattr("ovdeploy.data.file_datasets._threads_for", lambda _: 2)
    pixels, labels = tiny.pictures(6, seed=3)
    for number, image in enumerate(pixels):
        Path("data", tiny.CLASSES[labels[number]]).mkdir(parents=True, exist_ok=True)
        save_colour(f"data/{tiny.CLASSES[labels[number]]}/{number}.png", image.astype(np.uint16) * 16)
    assert "nearly black" in ovdeploy.evaluate(bundle, "data").warnings[0]
    assert cli("export", bundle.path, "--pixel-range", "4080", "--embed-preprocessing", "-o", "deep.ov").status == 0
    result = ovdeploy.evaluate("deep.ov", "data")
    assert (result.value, result.warnings) == (1, ())
    old, new = (json.loads(Path(path, "manifest.json").read_text()) for path in (bundle.path, "deep.ov"))
    assert (old["format_version"], "pixel_range" in old["preprocessing"]) == (1, False)
    assert (new["format_version"], new["preprocessing"]["pixel_range"]) == (2, [0, 4080])


@pytest.mark.parametrize("wrong", [12, (5, 5), (0, 1, 2), "deep", float("nan")])
def test_a_range_that_cannot_be_one_is_refused(wrong):
    with pytest.raises(InputError, match="such as 0,4095"):
        ovdeploy.export(nn.Conv2d(1, 1, 1), input_shape="1,1,4,4", pixel_range=wrong)
    assert not list(Path().iterdir())
