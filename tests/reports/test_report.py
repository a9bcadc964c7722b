import base64
import dataclasses
import io
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ovdeploy
import tiny
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.evaluation.budget import Budget
from ovdeploy.reports.answer_images import answer_images
from ovdeploy.reports.chart_layout import Point, pareto_front
from ovdeploy.reports.side_by_side import pictures
from ovdeploy.signature import Signature
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import Answer, ClassChange
from ovdeploy.tasks.detection import Detection
from ovdeploy.tasks.reporting import reporter_of
from ovdeploy.tasks.samples import Sample

RELEASED = Path(__file__).parents[1] / "fixtures" / "bundle-v1.ov"
SCRIPT = '"><img src=x onerror="document.title=1">'
LABELS = ["</svg><script>document.title=1</script>", SCRIPT, "{{ 7*7 }} &amp; \u202e"]


@pytest.fixture(scope="session")
def browser():
    binary = shutil.which("chromium") or shutil.which("google-chrome")
    driver = shutil.which("chromedriver")
    if not binary or not driver:
        pytest.skip("needs chromium and chromedriver on PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = binary
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in (*flags.split(), "disable-sync", *["no-sandbox"] * (os.name == "posix" and os.geteuid() == 0)):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"performance": "ALL", "browser": "ALL"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SE_AVOID_STATS", "true")
        with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
            yield opened


def requests_of(browser, path):
    browser.get_log("performance")
    browser.get_log("browser")
    browser.get(Path(path).resolve().as_uri())
    events = (json.loads(entry["message"])["message"] for entry in browser.get_log("performance"))
    urls = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
    return {url for url in urls if not url.startswith(("data:", "chrome:"))}


@pytest.fixture
def read(browser):
    """Opens a report, checks that it stands alone, and gives the text of each section."""

    def sections(path):
        assert requests_of(browser, path) == {Path(path).resolve().as_uri()}
        # A request that the page's own policy blocked would be reported here.
        assert browser.get_log("browser") == []
        assert browser.title.endswith("ovdeploy")
        assert count(browser, "script, [onerror], iframe, a") == 0
        assert browser.execute_script("return [...document.images].every(image => image.naturalWidth > 0)")
        assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
        found = {part.get_attribute("id"): part.text for part in browser.find_elements("css selector", "main > [id]")}
        assert next(iter(found)) == "verdict"
        return found

    return sections


def count(browser, selector):
    return len(browser.find_elements("css selector", selector))


@pytest.fixture(scope="module")
def spoiled(tmp_path_factory, stubborn_bundle):
    """A model that loses much, with hostile labels and file names, published under a budget that lets it."""
    folder = tmp_path_factory.mktemp("spoiled")
    source = Path(shutil.copytree(stubborn_bundle.path, folder / "net.ov"))
    manifest = json.loads((source / "manifest.json").read_bytes())
    (source / "manifest.json").write_text(json.dumps(manifest | {"labels": LABELS}))
    tiny.write_folder(folder / "data", *tiny.pictures(90, seed=1), names="012")
    for file in (folder / "data").glob("*/*.png") if os.name == "posix" else ():
        file.rename(file.with_name(SCRIPT + file.name))
    return ovdeploy.quantize(source, folder / "data", drop=1, ignore="stem")


def test_the_browser_check_sees_a_request(browser):
    Path("leaky.html").write_text('<img src="other.png">')
    assert Path("other.png").resolve().as_uri() in requests_of(browser, "leaky.html")


def test_a_moved_bundle_alone_gives_the_whole_report_and_hostile_text_stays_text(cli, read, browser, spoiled):
    shutil.copytree(spoiled.bundle.path.parent, "moved")
    assert cli("report", "moved/net.int8.ov", "--json").json["report"] == str(Path("moved/net.int8.html"))
    page = read("moved/net.int8.html")
    assert "The budget is met" in page["verdict"] and f"{spoiled.achieved:.2%}" in page["verdict"]
    assert re.search(r"stem\s+[\d.]+ ms", page["float-layers"])
    classes = [row.label.replace("\u202e", r"\u202e") for row in spoiled.changes.classes]
    assert classes and all(label in page["changes"] for label in classes)
    assert (count(browser, "img"), count(browser, ".limit"), count(browser, ".front")) == (0, 1, 1)
    assert spoiled.machine["processor"].split()[0] in page["machine"] and "openvino" in page["machine"]
    Path("again.toml").write_text(browser.find_element("css selector", "pre").text)
    job = ("quantize", "moved/net.ov", "--data", "moved/data", "--config", "again.toml")
    again = cli(*job, "-o", "again.ov", "--no-report", "--json").json
    assert (again["achieved"], again["float_layers"], again["report"]) == (spoiled.achieved, ["stem"], None)


def test_with_data_the_page_shows_the_samples_whose_predictions_changed(read, browser, spoiled):
    folder = spoiled.bundle.path.parent
    page = read(ovdeploy.report(spoiled.bundle, data=folder / "data", output="samples.html"))
    assert "This page holds samples" in page["verdict"] and count(browser, "figure img") == 12
    assert all(label.replace("\u202e", r"\u202e") in page["changes"] + page["samples"] for label in LABELS)
    files = sorted((folder / "data").glob("*/*.png"))
    before, after = (ovdeploy.predict(model, files).predictions for model in (folder / "net.ov", spoiled.bundle))
    changed = [file for file, old, new in zip(files, before, after, strict=True) if old.label != new.label]
    assert f"differ on {len(changed)}." in page["samples"]
    shown = {image.get_attribute("alt") for image in browser.find_elements("css selector", "img")}
    assert len(shown) == 12 and shown <= {f"{file.parent.name}/{file.name}" for file in changed}
    assert folder.name not in Path("samples.html").read_text(encoding="utf-8")


def test_the_changes_add_up_to_the_verdict(spoiled):
    changes = spoiled.changes
    assert changes.compared == spoiled.samples and spoiled.drop > 0.2
    assert sum(row.before - row.after for row in changes.classes) == round(spoiled.drop * spoiled.samples)


def test_no_default_page_holds_a_sample_or_a_name_from_the_data_or_the_machine(cli, bundle):
    home = Path("alice").resolve()
    shutil.copytree(bundle.path, home / "m.ov")
    data = tiny.write_folder(home / "ward7", *tiny.pictures(60, seed=1))
    for file in list(data.glob("*/*.png")):
        file.rename(file.with_name(f"patient_{file.name}"))
    (data / tiny.CLASSES[0] / "patient_broken.png").write_text("no image")
    result = ovdeploy.quantize(home / "m.ov", data, drop=1, skip_bad=True)
    assert any("patient_broken" in warning for warning in result.warnings)
    timed = ovdeploy.benchmark(home / "m.ov", data=data, skip_bad=True, seconds=0.05, max_latency=1e-9)
    missed = dataclasses.replace(result, met=False, bundle=None)
    old = Path(shutil.copytree(RELEASED, "old.ov"))
    manifest = json.loads((old / "manifest.json").read_bytes())
    sample = {"name": "patient_1.png", "path": "../alice/ward7/patient_1.png", "before": "a", "after": "b"}
    manifest["steps"][-1] |= {
        "warnings": ["Skipped 1 unreadable image(s): patient_2.png."],
        "assumptions": ["the labels are in the column 'ward7'"],
        "recipe": {"model": "../alice/m.ov", "data": "../alice/ward7", "label-column": "ward7"},
        "changes": {"compared": 9, "changed": 1, "counted": None, "classes": [], "samples": [sample]},
    }
    (old / "manifest.json").write_text(json.dumps(manifest))
    for source in (result, result.bundle, missed, timed, old):
        page = ovdeploy.report(source, output="page.html").read_text(encoding="utf-8")
        assert not re.findall("alice|ward7|patient|<img", page)
        assert "not on this page" in page


@pytest.mark.parametrize(
    ("fields", "heading", "tone", "said"),
    [
        ({"met": True, "drop_bound": 0.008}, "The budget is met", "met", "95% upper bound of 0.80 points"),
        ({"met": None, "drop_bound": 0.031}, "The budget is not confirmed", "", "could be up to 3.10 points"),
        ({"met": None, "drop_bound": np.inf}, "The budget is not confirmed", "", "no limit on the true drop"),
        ({"met": False, "bundle": None}, "The budget is missed", "missed", "No bundle was written"),
        ({"met": None, "allowed_drop": np.inf}, "No budget was set", "", "held-out samples"),
    ],
)
def test_each_outcome_has_its_own_heading_and_colour(read, browser, quantized, fields, heading, tone, said):
    usual = {"budget": Budget(0.01, confidence=0.95), "confidence": 0.95, "allowed_drop": 0.01, "not_faster": None}
    page = read(ovdeploy.report(dataclasses.replace(quantized, **usual | fields), output="page.html"))
    assert browser.find_element("css selector", "h1").text == heading and said in page["verdict"]
    assert browser.find_element("css selector", "header").get_attribute("class") == tone


def test_bundles_that_record_less_still_give_a_report(read, bundle):
    page = read(ovdeploy.report(RELEASED, output="old.html"))
    assert "too few samples" in page["verdict"] and "does not record" in page["changes"]
    assert "outputs match the original" in read(ovdeploy.report(bundle, output="float.html"))["verdict"]
    unjudged = ovdeploy.quantize(bundle, weights_only=True, output="w.ov")
    assert not Path("w.html").exists()
    assert "not measured" in read(ovdeploy.report(unjudged))["verdict"]


def test_a_miss_writes_a_report_only_when_it_is_named(cli, read, stubborn_bundle, images):
    job = ("quantize", stubborn_bundle, "--data", images, "--max-trials", 1, "-o", "out.ov", "--json")
    assert (cli(*job).json["report"], list(Path().iterdir())) == (None, [])
    Path("ovdeploy.toml").write_text("no-report = true")
    outcome = cli(*job, "--report", "why.html")
    assert (outcome.status, outcome.json["report"]) == (3, "why.html")
    assert "The budget is missed" in read("why.html")["verdict"]


def test_a_foreign_file_is_never_replaced(cli, bundle, images):
    Path("out.html").write_text("precious")
    job = ("quantize", bundle, "--data", images, "--confidence", 0.5, "-o", "out.ov", "--json")
    refusals = {"out.html": "did not write it", "out.txt": ".html file", "out.ov/r.html": "inside the output"}
    for name, message in refusals.items():
        assert message in cli(*job, "--report", name).json["error"]
    assert "contradict" in cli(*job, "--report", "r.html", "--no-report").err
    assert not Path("out.ov").exists()
    outcome = cli(*job)
    assert (outcome.status, outcome.json["bundle"], outcome.json["report"]) == (0, "out.ov", None)
    assert "its report was not written" in outcome.err
    assert (cli("report", "out.ov").status, Path("out.html").read_text()) == (2, "precious")
    assert [cli("report", "out.ov", "-o", "mine.html").status for _ in range(2)] == [0, 0]


def test_what_has_no_report_is_refused(bundle):
    manifest = Path(shutil.copytree(RELEASED, "cut.ov"), "manifest.json")
    manifest.write_text(manifest.read_text().replace('"drop_interval"', '"other"'))
    for source, message in (("cut.ov", "damaged"), (bundle.path / "model.xml", "no steps"), ({}, "no report of a")):
        with pytest.raises(ovdeploy.InputError, match=message):
            ovdeploy.report(source, output="out.html")
    assert not Path("out.html").exists()


def test_prune_shows_its_training_and_optimize_its_candidates(cli, read, browser, bundle, images, train_images):
    training = ("--arch", tiny.ARCH, "--train-data", train_images, "--epochs", 2, "--min-epochs", 2, "--step", 1)
    pruned = cli("prune", bundle, "--data", images, *training, "--macs", 0.3, "-o", "p.ov", "--json").json
    page = read(pruned["report"])
    assert f"{pruned['macs']:,}" in page["sizes"] and count(browser, "#training svg") == 2
    found = cli("optimize", "p.ov", "--data", images, "--max-trials", 0, "--timeout", 10, "-o", "o.ov", "--json").json
    page = read(found["report"])
    complete = [candidate for candidate in found["candidates"] if candidate["state"] == "complete"]
    assert count(browser, ".point") == len(complete) + 2
    assert found["method"] in browser.find_element("css selector", "tr.winner").text
    assert "prune" in page["steps"] and "[optimize]" in page["recipe"]


def test_benchmark_writes_one_on_request(cli, read, browser, bundle, quantized, images):
    name = "<b>&amp;.ov" if os.name == "posix" else "&amp;.ov"
    shutil.copytree(quantized.bundle.path, name)
    outcome = cli("benchmark", bundle, name, "--data", images, "--seconds", 0.1, "--report", "b.html", "--json")
    page = read(outcome.json["report"])
    assert name in page["speed"] and count(browser, ".point") == len(outcome.json["results"]) >= 2
    assert "seconds = 0.1" in page["recipe"]


def test_more_objects_are_noticed_and_are_not_painted_as_a_gain(quantized, detector):
    def pairs(before, after):
        rows = np.array([(1, 0.9, 20 * n, 0, 20 * n + 9, 9) for n in range(30)], np.float32)
        return [(Answer("a", rows[:before]), Answer("a", rows[:after]))] * 10

    task = Detection(detector.manifest)
    assert task.hidden_change(pairs(20, 22)) is None and task.hidden_change(pairs(1, 2)) is None
    told = task.hidden_change(pairs(10, 13))
    assert told == "it finds 130 objects with a score of 0.5 or more, where the float model finds 100"
    old, _ = pairs(2, 2)[0]
    moved = task.changes([(old, old), (old, Answer("a", old.values + np.eye(6)[2]))])
    assert [sample.outcome for sample in moved.samples] == ["boxes or scores moved"]
    changes = task.changes(pairs(10, 13))
    result = dataclasses.replace(quantized, metric="map", changes=changes)
    page = ovdeploy.report(result, output="r.html").read_text(encoding="utf-8")
    assert '<td class="n ">+30</td>' in page and "points of mAP" in page


def captions(browser):
    return [part.text for part in browser.find_elements("css selector", ".side-by-side figcaption")]


def picture_in(browser, number):
    address = browser.find_elements("css selector", ".side-by-side img")[number].get_attribute("src")
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))))


def test_output_images_stand_side_by_side_as_predict_gives_them(read, browser, enlarger):
    tiny.write_pairs(Path("set"), 24)
    result = ovdeploy.quantize(enlarger, "set", drop=0.05, output="q.ov")
    read(ovdeploy.report(result, data="set"))
    assert captions(browser) == ["input", "float", "result", "difference × 8"] * 6
    name = browser.find_element("css selector", "img").get_attribute("alt").removesuffix(": input")
    for number, model in ((1, enlarger), (2, "q.ov")):
        wanted = ovdeploy.Predictor(model).predict(Path("set", name)).values
        np.testing.assert_array_equal(picture_in(browser, number), wanted)


def test_the_masks_drawn_are_those_of_the_samples_that_changed_even_in_one_batch(read, browser, segmenter):
    pixels = np.stack([tiny.patches((0, 0, 32, 8 + n), n % 3, (32, 32)) for n in range(24)])
    # Green leads by less than a step of INT8.
    pixels[5::4, 30:] = (60, 61, 0)
    tensors = pixels.transpose(0, 3, 1, 2) / np.float32(255)
    tensors[5::4, 1, 30:] -= 0.0035
    result = ovdeploy.quantize(segmenter, tensors, drop=0.5, output="q.ov")
    read(ovdeploy.report(result, data=tensors))
    assert captions(browser) == ["float", "result", "pixels that changed class"] * 5
    for row in range(5):
        np.testing.assert_allclose(picture_in(browser, 3 * row + 2)[-1, 100], (255, 48, 48), atol=12)


def test_boxes_are_scaled_to_the_picture_of_the_report(detector):
    Image.fromarray(tiny.patches((32, 24, 96, 56), 0)).save("a.png")
    encoded = Encoder.of(detector)("a.png")
    run = ovdeploy.Predictor(detector).run
    blind = lambda feed: run({name: array * 0 for name, array in feed.items()})  # noqa: E731
    shown = answer_images(
        Sample(encoded.inputs, None, encoded.context, "a.png"), (run, blind), Task.of(detector.manifest)
    )
    assert (shown.image.shape, shown.before.boxes, shown.after.boxes) == ((224, 448, 3), ((112, 84, 336, 196),), ())
    row = pictures(shown)
    assert list(row) == ["float", "result"] and row["float"] != row["result"]


def test_the_front_keeps_what_nothing_beats():
    points = [Point(1, 0.5), Point(2, 0.4), Point(3, 0.9), Point(3, 0.7), Point(4, 0.9)]
    assert pareto_front(points) == [points[0], points[2]]
    assert pareto_front(points, higher_is_better=False) == points[:2]


@pytest.mark.parametrize(
    ("task", "dtype", "classes", "outcome"),
    [
        ("segmentation", int, [ClassChange("b", 3, 1, 3)], "50.0% of pixels"),
        ("other", float, [], "RMS change 0.707"),
    ],
)
def test_changes_of_other_tasks(task, dtype, classes, outcome):
    old, new = (Answer("one", np.array(values, dtype)) for values in ([0, 1, 1, 1], [0, 0, 0, 1]))
    manifest = Manifest(Signature((), ()), task, labels=("a", "b"), task_known=True)
    changes = reporter_of(Task.of(manifest)).changes([(old, new)])
    assert (list(changes.classes), changes.samples[0].outcome) == (classes, outcome)
