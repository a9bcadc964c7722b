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
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.modalities.image import ImagePreprocessing, load_image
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
        b"IHDR" + struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2 if values.shape[2] == 3 else 6, 0, 0, 0),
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


def test_a_window_clips_and_a_range_that_is_too_small_is_refused():
    scan = np.array([[-2000, -1000, -300, 400]], np.int16)
    np.testing.assert_allclose(encoder(pixel_range=(-1000, 400))(scan).inputs["x"][0, 0], [[0, 0, 0.5, 1]], atol=1e-6)
    with pytest.raises(InputError, match=r"int16 pixels.*--pixel-range"):
        encoder()(scan)
    with pytest.raises(InputError, match="above the model's --pixel-range 0,4095"):
        encoder(pixel_range=(0, 4095))(TWELVE * 4)
    with pytest.raises(InputError, match="above the model's --pixel-range -1000,400"):
        encoder(pixel_range=(-1000, 400))(TWELVE + 32768)
    bone = np.array([[900, 900, 900, -300]], np.int16)
    np.testing.assert_allclose(encoder(pixel_range=(-1000, 400))(bone).inputs["x"][0, 0], [[1, 1, 1, 0.5]], atol=1e-6)


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_fewer_bits_in_a_file_of_sixteen_need_their_range(bits):
    white = 2**bits - 1
    values = np.random.default_rng(0).integers(0, white + 1, (6, 8, 3)).astype(np.uint16)
    save_colour("colour.png", values)
    Path("colour.ppm").write_bytes(b"P6 8 6 65535\n" + values.astype(">u2").tobytes())
    for name in ("grey.png", "grey.tif", "grey.pgm"):
        Image.fromarray(values[..., 0]).save(name)
    with Image.open("colour.png") as colour, Image.open("grey.png") as grey:
        for item in (*Path().glob("colour.*"), *Path().glob("grey.*"), values, colour, grey):
            for read in (encoder(), load_image):
                with pytest.raises(InputError, match=r"unclear which is white.*--pixel-range"):
                    read(item)
            red = encoder(pixel_range=(0, white))(item).inputs["x"][0, 0]
            np.testing.assert_allclose(red, values[..., 0] / white, atol=1e-6)
            red = encoder(pixel_range=(0, 65535))(item).inputs["x"][0, 0]
            np.testing.assert_allclose(red, values[..., 0] / 65535, atol=1e-6)


def test_a_dead_pixel_does_not_make_twelve_bits_sixteen():
    marked = TWELVE.copy()
    marked[0, 0] = 65535
    with pytest.raises(InputError, match="unclear which is white"):
        encoder()(marked)
    assert encoder(pixel_range=(0, 4095))(marked).inputs["x"][0, 0, 0, 0] == pytest.approx(1)


def test_values_that_show_sixteen_bits_are_read_so_and_that_is_told_once():
    encode = encoder()
    with journal.recording() as remarks:
        for values in (TWELVE * 16, TWELVE // 128 * 257, TWELVE * 0):
            np.testing.assert_allclose(encode(values).inputs["x"][0, 0], values[..., 0] / 65535, atol=0.5 / 255)
    assert (len(remarks.assumptions), remarks.warnings) == (1, [])


def test_ink_of_sixteen_bits_lies_on_a_white_page():
    page = np.zeros((1, 3, 4), np.uint16)
    page[0, :, 3] = [0, 65535, 13107]
    save_colour("ink.png", page)
    Image.fromarray(np.uint16([[257, 0, 52428]])).save("keyed.png", transparency=257)
    for item in (page, "ink.png", "keyed.png"):
        for stated in (None, (0, 65535)):
            got = encoder(pixel_range=stated)(item).inputs["x"][0, :, 0]
            np.testing.assert_allclose(got, [[1, 0, 0.8]] * 3, atol=1e-5)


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
    with pytest.raises(InputError, match=r"\.png is stored with 16 bits.*--pixel-range"):
        ovdeploy.evaluate(bundle, "data")
    assert cli("export", bundle.path, "--pixel-range", "4080", "--embed-preprocessing", "-o", "deep.ov").status == 0
    result = ovdeploy.evaluate("deep.ov", "data")
    assert (result.value, result.warnings) == (1, ())
    old, new = (json.loads(Path(path, "manifest.json").read_text()) for path in (bundle.path, "deep.ov"))
    assert (old["format_version"], "pixel_range" in old["preprocessing"]) == (2, False)
    assert (new["format_version"], new["preprocessing"]["pixel_range"]) == (2, [0, 4080])


@pytest.mark.parametrize("wrong", [12, (5, 5), (0, 1, 2), "deep", float("nan")])
def test_a_range_that_cannot_be_one_is_refused(wrong):
    with pytest.raises(InputError, match="such as 0,4095"):
        ovdeploy.export(nn.Conv2d(1, 1, 1), input_shape="1,1,4,4", pixel_range=wrong)
    assert not list(Path().iterdir())
