"""Images with transparent parts are read as a viewer shows them."""

import numpy as np
import pytest
from PIL import Image

from ovdeploy.modalities.image import load_image, open_image

STROKE = np.eye(8, dtype=bool)


def drawing(ink, hidden=(0, 0, 0)):
    return np.where(STROKE[..., None], (*ink, 255), (*hidden, 0)).astype(np.uint8)


def shown(ink, page):
    return np.where(STROKE[..., None], ink, (page, page, page))


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "RGBA"), ("a.png", "LA"), ("a.png", "P"), ("a.gif", "RGBA"), ("a.tif", "RGBA"), ("a.webp", "RGBA")],
)
@pytest.mark.parametrize(("ink", "page"), [(0, 255), (255, 0)])
def test_ink_stands_out_from_its_page_in_any_file(name, mode, ink, page):
    image = Image.fromarray(drawing((ink,) * 3, hidden=(ink,) * 3)).convert(mode)
    image.save(name, lossless=True)
    for item in (name, image):
        np.testing.assert_array_equal(load_image(item), shown((ink,) * 3, page))


@pytest.mark.parametrize(("mode", "key"), [("L", 0), ("RGB", (0, 0, 0))])
def test_a_colour_that_a_file_names_as_transparent_is_the_page(mode, key):
    Image.fromarray(np.uint8(STROKE * 40)).convert(mode).save("a.png", transparency=key)
    np.testing.assert_array_equal(load_image("a.png"), shown((40, 40, 40), 255))


def test_an_array_keeps_its_alpha_in_either_channel_order():
    np.testing.assert_array_equal(open_image(drawing((200, 0, 9))), shown((200, 0, 9), 255))
    np.testing.assert_array_equal(open_image(drawing((9, 0, 200)), bgr=True), shown((200, 0, 9), 255))


def test_translucent_ink_is_mixed_with_the_page():
    assert load_image(np.uint8([[[0, 100, 200, 51]]])).getpixel((0, 0)) == (204, 224, 244)


def test_an_unused_fourth_channel_hides_nothing_and_an_empty_page_is_white():
    screenshot = np.random.default_rng(0).integers(0, 256, (4, 4, 4), np.uint8)
    screenshot[..., 3] = 0
    np.testing.assert_array_equal(load_image(screenshot), screenshot[..., :3])
    assert np.min(load_image(np.zeros((4, 4, 4), np.uint8))) == 255
