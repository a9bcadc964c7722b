"""The service against `predict`, on exported models. Its other tests need no torch, and are in tests/serving."""

import base64
import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import ovdeploy
import served_models
import tiny


def rounded(value):
    if isinstance(value, dict | list):
        return {k: rounded(v) for k, v in value.items()} if isinstance(value, dict) else list(map(rounded, value))
    return round(value, 3) if isinstance(value, float) else value


def test_the_service_gives_the_commands_json_and_images(cli, bundle, detector, segmenter, text_bundle):
    Image.fromarray(tiny.patches((4, 2, 44, 26), 1)).save("photo.png")
    doubling = torch.nn.Upsample(scale_factor=2)
    upscaler = ovdeploy.export(doubling, input_shape=(1, 3, 16, 16), task="image-to-image", output="up.ov")
    bundles = {"a": bundle, "boxes": detector, "mask": segmenter, "image": upscaler, "text": text_bundle}
    with served_models.running(bundles) as server:
        for name, path in bundles.items():
            item, output = "a great film" if name == "text" else "photo.png", ["-o", name] * (name in ("mask", "image"))
            printed = cli("predict", path.path, item, "--top-k", 2, "--threshold", 0.3, "--json", *output).json
            request = {"content": item} if name == "text" else {"files": {"file": (item, Path(item).read_bytes())}}
            served = server.http.post(f"/v2/models/{name}/predict?top_k=2&threshold=0.3&mask=true", **request).json()
            if output:
                file, url = (reply["predictions"][0].pop("image") for reply in (printed, served))
                sent = base64.b64decode(url.removeprefix("data:image/png;base64,"))
                np.testing.assert_array_equal(Image.open(io.BytesIO(sent)), Image.open(file))
            del printed["log"], printed["warnings"], printed["assumptions"]
            assert rounded(served) == rounded(printed)


def test_a_settings_file_cannot_hold_a_table_that_serve_would_ignore(cli):
    Path("ovdeploy.toml").write_text("[serve]\nport = 9000\n")
    assert "Unknown key 'serve'" in cli("doctor").err
