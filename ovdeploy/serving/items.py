"""Turns a request's files and JSON values into a model's items.

An image or audio model would open a string as a path on the server, so such models are only ever given bytes.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import io
import re
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any

from PIL import Image, UnidentifiedImageError
from pydantic import ConfigDict, Field
from python_multipart.multipart import parse_options_header
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser

from ovdeploy.errors import InputError, gist
from ovdeploy.modalities.abilities import Tokenizing
from ovdeploy.modalities.base import Modality
from ovdeploy.modalities.image import ImagePreprocessing, geometry_for
from ovdeploy.serving.limits import MAX_CHARACTERS, Limits
from ovdeploy.serving.messages import Message, parse

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")
_JSON_OBJECT = re.compile(rb"\s*\{")
_CHARSET = re.compile(r';\s*charset="?([\w.:-]+)')
_BOM = b"\xef\xbb\xbf"


class PredictRequest(Message):
    model_config = ConfigDict(extra="forbid")

    inputs: Any = Field(
        description="One item or a list of them. An item is a text, a list of two texts, a file in base64, or a row.",
        examples=[["a great film"]],
    )


def is_form(headers: Headers) -> bool:
    return headers.get("content-type", "").lower().startswith("multipart/form-data")


async def values_in_form(body: bytes, headers: Headers, limits: Limits) -> list[tuple[str | None, Any]]:
    """Return each part of a multipart form, as its file name and bytes, or as None and its text."""

    async def stream() -> AsyncGenerator[bytes]:
        yield body

    most = limits.max_batch
    parser = MultiPartParser(headers, stream(), max_files=most, max_fields=most, max_part_size=len(body))
    # The body is in memory already, and a service may have no disk to write to.
    parser.spool_max_size = len(body)
    try:
        parts = [part for _, part in (await parser.parse()).multi_items()]
    except MultiPartException as error:
        raise InputError(f"The form cannot be read: {error.message}") from error
    # The parser drops a part that was cut short, without a word.
    if b"--%s--" % parse_options_header(headers["content-type"])[1][b"boundary"] not in body:
        raise InputError("The form cannot be read: it ends before its closing boundary.")
    values: list[tuple[str | None, Any]] = []
    for part in parts:
        if isinstance(part, str):
            values.append((None, part))
        else:
            values.append((part.filename, await part.read()))
            await part.close()
    return values


def values_in_body(body: bytes, headers: Headers, modality: Modality) -> list[Any]:
    """Return the list of values that a request's body holds, one for each item to predict.

    For JSON those are its `inputs`. Any other body is one value: a string for a text model, and otherwise the bytes. A
    body that starts with `{` counts as JSON even if it is not declared so, since curl -d declares every body to be a
    form.
    """
    declared = headers.get("content-type", "").lower()
    kind = declared.partition(";")[0].strip()
    charset = _CHARSET.search(declared)
    text = body.removeprefix(_BOM)
    is_text = isinstance(modality, Tokenizing)
    if kind == "application/json" or (_JSON_OBJECT.match(text) and not (is_text and kind == "text/plain")):
        inputs = parse(PredictRequest, text).inputs
        return inputs if isinstance(inputs, list) and not modality.is_one_item(inputs) else [inputs]
    if not body:
        raise InputError(f"The body is empty. Send the {modality.kind} as the body, or JSON with 'inputs'.")
    return [_decoded(text, charset[1] if charset else "utf-8") if is_text else body]


def items_from(values: Sequence[Any], modality: Modality, limits: Limits) -> list[Any]:
    """Convert a request's values to items that the model's preprocessing takes: files' bytes, texts or table rows.

    Raise InputError if there are none or too many, or if one is of the wrong kind or too large. A sound's length is
    checked later, as it is decoded.
    """
    if not values:
        raise InputError("The request has no items.")
    limits.check_batch(len(values))
    items = []
    for index, value in enumerate(values):
        with naming_item(index, len(values)):
            items.append(_file(value, modality, limits) if modality.suffixes else _plain(value, modality))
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


def _plain(value: Any, modality: Modality) -> Any:
    """Convert one value of a request to an item, for a model that takes texts or table rows and not files.

    A text model gets a string or a tuple of two; raise InputError for anything else, or for too long a text. For any
    other model the value is returned unchanged.
    """
    if not isinstance(modality, Tokenizing):
        return value
    value = _decoded(value.removeprefix(_BOM), "utf-8") if isinstance(value, bytes) else value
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


def _file(value: Any, modality: Modality, limits: Limits) -> bytes:
    """Return the bytes of an image or audio file from a request, where `value` is those bytes or a base64 string.

    Raise InputError if it is neither, or if an image is unreadable or has more pixels than the limit.
    """
    content = value if isinstance(value, bytes) else _from_base64(value, modality)
    if modality.image_steps:
        _check_pixels(content, modality.image_steps, limits.max_pixels)
    return content


def _from_base64(value: Any, modality: Modality) -> bytes:
    if isinstance(value, str):
        start = prefix.end() if (prefix := _DATA_URL.match(value)) else 0
        with contextlib.suppress(ValueError):
            # The base64 command wraps its lines.
            return base64.b64decode("".join(value[start:].split()), validate=True)
    raise InputError(
        f"This model takes the {modality.kind} file itself: as the body, in a form, or in JSON as base64. The server "
        "opens no path and fetches no URL."
    )


@functools.cache
def _image_formats() -> list[str]:
    """Return the Pillow formats that are accepted. Others, such as icons, can hold more than their header says."""
    return sorted({name for end, name in Image.registered_extensions().items() if end in ImagePreprocessing.suffixes})


def _check_pixels(content: bytes, modality: ImagePreprocessing, most: int) -> None:
    """Refuse an image with more than `most` pixels, before or after resizing, without decoding it."""
    advice = f"the limit is {most:,} pixels. Send a smaller one, or raise --max-pixels."
    try:
        with Image.open(io.BytesIO(content), formats=_image_formats()) as image:
            width, height = image.size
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
