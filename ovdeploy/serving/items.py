"""Turns a request's files and JSON values into a model's items.

An image or audio model would open a string as a path on the server, so such models are only ever given bytes.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image, UnidentifiedImageError
from pydantic import Field
from starlette.datastructures import Headers

from ovdeploy.errors import InputError, gist
from ovdeploy.modalities.abilities import Tokenizing
from ovdeploy.modalities.base import Modality
from ovdeploy.modalities.image import ImagePreprocessing, geometry_for, has_deep_colour
from ovdeploy.serving.limits import MAX_CHARACTERS, Limits
from ovdeploy.serving.messages import BOM, ClosedMessage

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")
# No word is so long, and no image file so short.
_BASE64_START = re.compile(r"[A-Za-z0-9+/]{60}")
_JSON_OBJECT = re.compile(rb"(?:%s)?\s*\{" % BOM)
# Its three floats, and one copy of them.
_BYTES_PER_RESIZED_PIXEL = 24
# The share of --max-memory that one image may take. Other requests keep their bodies while it is read.
_MOST_FOR_AN_IMAGE = 0.65
_CHARSET = re.compile(r';\s*charset="?([\w.:-]+)')


class PredictRequest(ClosedMessage):
    inputs: Any = Field(
        description="One item or a list of them. An item is a text, a list of two texts, a file in base64, or a row.",
        examples=[["a great film"]],
    )


@dataclass(frozen=True)
class SizedImage:
    """An image file, with the pixels that it has before or after resizing, whichever are more."""

    content: bytes
    pixels: int
    bytes_to_decode: int


def holds_json(body: bytes, headers: Headers, modality: Modality) -> bool:
    """Tell whether a body is JSON.

    One that starts with `{` is, even if it is not declared so, since curl -d declares every body to be a form.
    """
    kind = headers.get("content-type", "").lower().partition(";")[0].strip()
    is_plain_text = kind == "text/plain" and isinstance(modality, Tokenizing)
    return kind == "application/json" or (not is_plain_text and bool(_JSON_OBJECT.match(body)))


def values_in_json(request: PredictRequest, modality: Modality) -> list[Any]:
    """Return one value for each item to predict."""
    inputs = request.inputs
    return inputs if isinstance(inputs, list) and not modality.is_one_item(inputs) else [inputs]


def value_in_body(body: bytes, headers: Headers, modality: Modality) -> str | bytes:
    """Return a body that is one item, as a string for a text model, and otherwise as it is."""
    if not body:
        raise InputError(f"The body is empty. Send the {modality.kind} as the body, or JSON with 'inputs'.")
    if not isinstance(modality, Tokenizing):
        return body
    charset = _CHARSET.search(headers.get("content-type", "").lower())
    return _decoded(body.removeprefix(BOM), charset[1] if charset else "utf-8")


def starts_as_image(value: Any) -> bool:
    """Tell whether a value of a request is meant as a file, and not as a text: it is a data URL, or bare base64."""
    return isinstance(value, str) and bool(_DATA_URL.match(value) or _BASE64_START.match(value))


def items_from(values: Sequence[Any], modality: Modality, limits: Limits) -> list[Any]:
    """Convert a request's values to items that the model's preprocessing takes: files, texts or table rows.

    Raise InputError if there are none or too many, or if one is of the wrong kind or too large. A sound's length is
    checked later, as it is decoded.
    """
    if not values:
        raise InputError("The request has no items.")
    are_texts = isinstance(modality, Tokenizing)
    limits.check_batch(len(values), are_texts=are_texts)
    items: list[Any] = []
    for index, value in enumerate(values):
        with naming_item(index, len(values)):
            if modality.suffixes:
                items.append(_file(value, modality, limits))
            else:
                items.append(_text(value) if are_texts else value)
    if are_texts:
        limits.check_characters(sum(len(item) if isinstance(item, str) else sum(map(len, item)) for item in items))
    return items


@contextlib.contextmanager
def naming_item(index: int, count: int) -> Iterator[None]:
    """Put "Input <index>: " before the message of an InputError raised in the block, unless `count`, the number of
    items in the request, is 1.
    """
    try:
        yield
    except InputError as error:
        if count == 1:
            raise
        raise InputError(f"Input {index}: {error}") from error


def _text(value: Any) -> Any:
    """Return a value of a request as a string or a tuple of two. Raise InputError for any other, or too long a text."""
    value = _decoded(value.removeprefix(BOM), "utf-8") if isinstance(value, bytes) else value
    texts = value if isinstance(value, list) and len(value) == 2 else [value]
    if not all(isinstance(text, str) for text in texts):
        raise InputError("This model takes a text, or a list of two texts. Token ids go to its infer route.")
    if (length := max(map(len, texts))) > MAX_CHARACTERS:
        raise InputError(f"The text has {length:,} characters, and the limit is {MAX_CHARACTERS:,}. Split it.")
    return tuple(texts) if len(texts) == 2 else value


def _decoded(content: bytes, charset: str) -> str:
    # No character takes more than four bytes.
    if len(content) > 4 * MAX_CHARACTERS:
        raise InputError(
            f"This model takes a text of at most {MAX_CHARACTERS:,} characters, not {len(content):,} bytes."
        )
    try:
        return content.decode(charset)
    except (ValueError, LookupError):
        raise InputError(f"This model takes text, and the data is not text in {charset}.") from None


def _file(value: Any, modality: Modality, limits: Limits) -> bytes | SizedImage:
    """Return an image or audio file from a request, where `value` is its bytes or a base64 string.

    Raise InputError if it is neither, or if an image is unreadable or has more pixels than the limit.
    """
    content = value if isinstance(value, bytes) else _from_base64(value, modality)
    if modality.image_steps:
        return _sized(content, modality.image_steps, limits)
    return content


def _from_base64(value: Any, modality: Modality) -> bytes:
    if isinstance(value, str):
        start = prefix.end() if (prefix := _DATA_URL.match(value)) else 0
        with contextlib.suppress(ValueError):
            # The base64 command wraps its lines.
            return base64.b64decode(value[start:].encode("ascii").translate(None, b" \t\r\n"), validate=True)
    raise InputError(
        f"This model takes the {modality.kind} file itself: as the body, in a form, or in JSON as base64. The server "
        "opens no path and fetches no URL."
    )


@functools.cache
def _image_formats() -> list[str]:
    """Return the Pillow formats that are accepted. Others, such as icons, can hold more than their header says."""
    return sorted({name for end, name in Image.registered_extensions().items() if end in ImagePreprocessing.suffixes})


def _bytes_per_pixel(image: Image.Image) -> int:
    """Return the most memory that reading a pixel was measured to take, with turning it and changing its colours."""
    if has_deep_colour(image):
        return 40
    is_costly = image.mode not in ("RGBA", "RGB", "P") or image.format == "AVIF"
    return 20 if image.has_transparency_data and is_costly else 13


def _sized(content: bytes, modality: ImagePreprocessing, limits: Limits) -> SizedImage:
    """Read only an image's header, and refuse one with too many pixels, or that would take too much memory."""
    most = limits.max_pixels
    advice = f"the limit is {most:,} pixels. Send a smaller one, or raise --max-pixels."
    try:
        with Image.open(io.BytesIO(content), formats=_image_formats()) as image:
            width, height = image.size
            size = width * height * _bytes_per_pixel(image)
    except UnidentifiedImageError:
        raise InputError(f"The data is not an image in {', '.join(_image_formats())}.") from None
    except Image.DecompressionBombError:
        raise InputError(f"The image is too large: {advice}") from None
    except Exception as error:
        # Pillow's plugins raise errors of many types on damaged headers.
        raise InputError(f"The data cannot be read as an image: {gist(error)}.") from error
    if width * height > most:
        raise InputError(f"The image is {width}×{height}, and {advice}")
    rows, columns = geometry_for(modality, height, width).resized
    if rows * columns > most:
        raise InputError(f"The image is {width}×{height}, which this model resizes to {columns}×{rows}, and {advice}")
    if size > _MOST_FOR_AN_IMAGE * limits.max_memory * 1e6:
        raise InputError(
            f"The image is {width}×{height}, and reading it takes up to {size / 1e6:,.0f} MB. Send a smaller one, or "
            f"one of 8 bits, or raise --max-memory from {limits.max_memory:,g}."
        )
    return SizedImage(content, max(width * height, rows * columns), size + rows * columns * _BYTES_PER_RESIZED_PIXEL)
