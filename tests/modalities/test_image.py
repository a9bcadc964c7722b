import io
import json
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from torchvision import transforms

import ovdeploy
from ovdeploy.modalities import image as images
from ovdeploy.modalities.image import ImagePreprocessing, load_image, preprocess_image

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@pytest.mark.parametrize("size", [(50, 83), (83, 50), (41, 41), (20, 61), (64, 67)])
@pytest.mark.parametrize(("resize", "crop"), [(36, (32, 32)), ((30, 44), (21, 33)), (24, (33, 33))])
def test_tensors_equal_torchvisions(size, resize, crop):
    steps = [transforms.Resize(resize), transforms.CenterCrop(crop), transforms.ToTensor()]
    wanted = transforms.Normalize(MEAN, STD)(transforms.Compose(steps)(noise(*size))).numpy()
    got, _ = preprocess_image(noise(*size), ImagePreprocessing(resize=resize, crop=crop, mean=MEAN, std=STD))
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("grey.png", lambda image: image),
        ("alpha.png", lambda image: image.convert("RGBA")),
        ("grey alpha.png", lambda image: image.convert("LA")),
        ("palette.gif", lambda image: image.convert("P")),
        ("cmyk.tiff", lambda image: image.convert("RGB").convert("CMYK")),
        ("deep.png", lambda image: Image.fromarray(np.asarray(image).astype(np.uint16) * 257)),
    ],
)
def test_other_pixel_formats_give_the_clean_tensor(name, convert):
    grey, spec = noise(9, 12).convert("L"), ImagePreprocessing()
    convert(grey).save(name)
    np.testing.assert_array_equal(*(preprocess_image(image, spec)[0] for image in (load_image(name), grey)))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_once_though_another_tag_has_the_wrong_type(orientation):
    def saved(*more):
        entries = [struct.pack("<HHII", 0x112, 3, 1, orientation), *more]
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4)
        noise(9, 12).save(file := io.BytesIO(), "JPEG", exif=exif)
        return file

    resolution_as_text = struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    found = load_image(load_image(saved(resolution_as_text).getvalue()))
    np.testing.assert_array_equal(found, ImageOps.exif_transpose(Image.open(saved())))


def test_exif_rotation_is_applied():
    upright, exif = noise(9, 12), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    with Image.open("turned.png") as opened:
        for source in ("turned.png", Path("turned.png").read_bytes(), opened):
            np.testing.assert_array_equal(load_image(source), upright)


def test_unreadable_images_are_named(monkeypatch):
    noise(64, 64).save("whole.jpg")
    Path("cut.jpg").write_bytes(Path("whole.jpg").read_bytes()[:900])
    Image.fromarray(np.full((4, 4), 0.5, np.float32)).save("float.tiff")
    Path("text.jpg").write_text("hello")
    Path("lfs.jpg").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    problems = {"cut.jpg": "truncated", "text.jpg": "not an image", "lfs.jpg": "Git LFS", "no.jpg": "does not exist"}
    for name, problem in (problems | {"float.tiff": "no fixed range"}).items():
        with pytest.raises(ovdeploy.InputError, match=f"{name} .*{problem}"):
            load_image(name)
    monkeypatch.setattr(images, "MAX_PIXELS", 4000)
    with pytest.raises(ovdeploy.InputError, match="over the limit"):
        load_image("whole.jpg")


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize("options", [{"resize": 40, "crop": (32, 32)}, {"resize": (30, 90), "letterbox": "centre"}])
def test_fast_decoding_keeps_the_geometry_and_nearly_the_pixels(options, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    noise(5, 7).resize((403, 251), Image.Resampling.BICUBIC).save("photo.jpg", exif=exif, quality=95)
    spec = ImagePreprocessing(fast_decode=True, **options)
    shrunk = images.open_image("photo.jpg", shrink_for=spec)
    (got, geometry), (wanted, whole) = (preprocess_image(one, spec) for one in (shrunk, load_image("photo.jpg")))
    assert geometry == whole and np.abs(got - wanted).mean() < 0.015
    # As small as it can be without having to be enlarged again.
    assert 1 <= min(np.divide(shrunk.size[::-1], geometry.resized)) < 2


def test_fast_decoding_is_stored_in_the_bundle_and_used_from_there(cli, bundle):
    noise(9, 9).resize((400, 300)).save("photo.jpg")
    assert cli("export", bundle.path, "--fast-decode", "-o", "fast.ov").status == 0
    assert json.loads(Path("fast.ov/manifest.json").read_text())["format_version"] == 2
    fast, exact = (ovdeploy.Predictor(path) for path in ("fast.ov", bundle))
    for item, differs in (("photo.jpg", True), (Path("photo.jpg").read_bytes(), True), (noise(300, 400), False)):
        (got,), (wanted,) = fast.encode(item).values(), exact.encode(item).values()
        assert (got != wanted).any() == differs and np.abs(got - wanted).mean() < 0.02
    with pytest.raises(ovdeploy.InputError, match="--resize"):
        ImagePreprocessing(fast_decode=True)


def test_tensors_that_lack_the_normalisation_are_refused():
    spec = ImagePreprocessing(mean=MEAN, std=STD)
    with pytest.raises(ovdeploy.InputError, match=r"lack its normalisation.*--mean 0 --std 1"):
        spec.check_range(0, 1)
    spec.check_range(-2.1, 2.6)
    ImagePreprocessing().check_range(0, 1)


@pytest.mark.parametrize(("mode", "frames"), [("RGB", 1), ("RGBA", 1), ("RGB", 3)])
def test_a_webp_file_gives_pillows_own_pixels(mode, frames):
    exif = Image.Exif()
    exif[0x0112] = 6
    first = noise(9, 14).convert(mode)
    if mode == "RGBA":
        first.putalpha(noise(9, 14).getchannel("G"))
    later = [Image.new(mode, first.size, (n, 0, 0)) for n in range(1, frames)]
    first.save("a.webp", exif=exif, save_all=True, append_images=later)
    with Image.open("a.webp") as opened:
        wanted = load_image(opened)
    assert wanted.size == (9, 14)
    np.testing.assert_array_equal(load_image("a.webp"), wanted)
    with pytest.raises(ovdeploy.InputError, match="image"):
        load_image(Path("a.webp").read_bytes()[:150])
