"""Samples' images, small enough to go inside a page."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ovdeploy.bundle.folder import file_hash
from ovdeploy.errors import InputError
from ovdeploy.modalities.image import load_image

_SIDE = 192
_SHARP_UP_TO = 64


def thumbnail(sample: Mapping[str, Any], bundle: Path) -> str | None:
    """A data URL. Only the very file that was judged is taken: a bundle from elsewhere could name any picture."""
    if not sample.get("path"):
        return None
    try:
        file = Path(os.path.normpath(bundle.resolve() / sample["path"]))
        if not file.is_file() or file_hash(file) != sample.get("sha256"):
            return None
        image = load_image(file)
    except (InputError, OSError):
        return None
    image.thumbnail((_SIDE, _SIDE))
    # Comments and profiles are the user's, and are not passed on with the page.
    image.info.clear()
    kind, content = "png" if max(image.size) <= _SHARP_UP_TO else "jpeg", io.BytesIO()
    image.save(content, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
