import errno
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin

import ovdeploy
import tiny

FIXTURES = Path(__file__).parents[1] / "fixtures"
EMBEDDER = FIXTURES / "bundle-v2-embedding.ov"
WRITERS = {
    "predictions.csv": lambda bundle, data, path: ovdeploy.predict(bundle, data, output=path),
    "predictions.json": lambda bundle, data, path: ovdeploy.predict(bundle, data, output=path),
    "vectors.npy": lambda bundle, data, path: ovdeploy.predict(EMBEDDER, "good film", output=path),
    "confusion.csv": lambda bundle, data, path: ovdeploy.evaluate(bundle, data, csv=path),
    "confusion.png": lambda bundle, data, path: ovdeploy.evaluate(bundle, data, plot=path),
    "modules.csv": lambda bundle, data, path: ovdeploy.inspect(bundle, csv=path),
    "report.html": lambda bundle, data, path: ovdeploy.report(bundle, output=path),
}


@pytest.fixture
def few_images():
    return tiny.write_folder(Path("few"), *tiny.pictures(6, seed=1))


@pytest.mark.parametrize("name", WRITERS)
def test_only_our_own_unchanged_file_is_replaced(name, bundle, few_images):
    path, write = Path(name), WRITERS[name]
    write(bundle, few_images, path)
    write(bundle, few_images, path)
    edited = path.read_bytes() + b"checked by hand"
    for content in (edited, b"precious"):
        path.write_bytes(content)
        with pytest.raises(ovdeploy.InputError, match="did not write it"):
            write(bundle, few_images, path)
        assert path.read_bytes() == content
        path.unlink()


@pytest.mark.parametrize(
    "job",
    [
        ("predict", "absent.ov", "a.png", "-o", "mine.csv"),
        ("benchmark", "absent.ov", "-o", "mine.csv"),
        ("benchmark", "absent.ov", "--report", "mine.html"),
        ("inspect", "absent.ov", "--csv", "mine.csv"),
        ("evaluate", FIXTURES / "bundle-v2.ov", "--data", "absent", "--plot", "mine.png"),
        ("sensitivity", "absent.ov", "--data", "absent", "--csv", "mine.csv"),
        ("report", "absent.ov", "-o", "mine.html"),
    ],
)
def test_the_refusal_comes_before_the_work(cli, job):
    Path(job[-1]).write_text("precious")
    outcome = cli(*job)
    assert (outcome.status, "did not write it" in outcome.err) == (2, True)


def test_a_mask_that_was_corrected_by_hand_is_kept(segmenter):
    Image.fromarray(tiny.photos(1, (32, 32))[0]).save("a.png")
    for _ in range(2):
        (path,) = ovdeploy.predict(segmenter, "a.png", output="masks").images
    with Image.open(path) as mask:
        mask.putpixel((0, 0), 7)
        # Editors keep a PNG's texts.
        texts = PngImagePlugin.PngInfo()
        texts.add_text("Software", mask.info["Software"])
        mask.save(path, pnginfo=texts)
    corrected = path.read_bytes()
    with pytest.raises(ovdeploy.InputError, match="changed since"):
        ovdeploy.predict(segmenter, "a.png", output="masks")
    assert path.read_bytes() == corrected


def test_a_copy_under_another_name_is_the_users():
    ovdeploy.predict(EMBEDDER, "good", output="out.csv")
    shutil.copy2("out.csv", "kept.csv")
    with pytest.raises(ovdeploy.InputError, match=r"kept\.csv exists"):
        ovdeploy.predict(EMBEDDER, "bad", output="kept.csv")


def test_a_file_system_without_extended_attributes_does_as_well(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(os, "setxattr", unsupported, raising=False)
    for text in ("good", "bad"):
        ovdeploy.predict(EMBEDDER, text, output="out.csv")
    assert "bad" in Path("out.csv").read_text()
    Path("out.csv").write_text("precious")
    with pytest.raises(ovdeploy.InputError, match="did not write it"):
        ovdeploy.predict(EMBEDDER, "good", output="out.csv")


def test_a_report_from_before_receipts_is_replaced_since_it_may_hold_samples(bundle):
    Path("old.html").write_bytes(b"<!DOCTYPE html>\n<!-- Written by ovdeploy. -->\n<img src=photo>")
    assert "photo" not in ovdeploy.report(bundle, output="old.html").read_text(encoding="utf-8")


def test_a_threshold_that_no_score_can_reach_is_refused(detector):
    with pytest.raises(ovdeploy.InputError, match="--threshold is 50"):
        ovdeploy.predict(detector, "a.png", threshold=50)
