"""The private parts of Pillow that reading images uses."""

from __future__ import annotations

from typing import Any

from PIL import Image


def first_webp_frame(opened: Any) -> Image.Image:
    """Return the pixels of a WebP file that was just opened, and leave that file unusable.

    Pillow's own `load` keeps the decoder, whose two canvases are twice the size of the image.
    """
    frame = opened._decoder.get_next()
    del opened._decoder
    if frame is None:
        raise ValueError("its first frame cannot be decoded")
    image = Image.frombytes(opened.mode, opened.size, frame[0], "raw", opened.rawmode)
    image.info = opened.info
    return image
