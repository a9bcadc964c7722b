import dataclasses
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
from ovdeploy import journal
from ovdeploy.bundle.folder import Manifest
from ovdeploy.evaluation.answer_images import answer_images
from ovdeploy.modalities.base import Encoder
from ovdeploy.reports.charts import Point, pareto_front
from ovdeploy.reports.side_by_side import pictures
from ovdeploy.signature import Signature
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import Answer, ClassChange
from ovdeploy.tasks.detection import Detection
from ovdeploy.tasks.samples import Sample

RELEASED = Path(__file__).parents[1] / "fixtures" / "bundle-v1.ov"
SCRIPT = '"><img src=x onerror="document.title=1">'
LABELS = ["</svg><script>document.title=1</script>", SCRIPT, "{{ 7*7 }} &amp; \u202e"]


@pytest.fixture(scope="session")
def browser():
    binary, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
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
    assert all(label.replace("\u202e", r"\u202e") in page["changes"] for label in LABELS)
    assert spoiled.changes.samples[0].name in page["changes"]
    assert (count(browser, "figure img"), count(browser, ".limit"), count(browser, ".front")) == (12, 1, 1)
    assert spoiled.machine["processor"].split()[0] in page["machine"] and "openvino" in page["machine"]
    Path("moved/again.toml").write_text(browser.find_element("css selector", "pre").text)
    again = cli("quantize", "--config", "moved/again.toml", "-o", "again.ov", "--no-report", "--json").json
    assert (again["achieved"], again["float_layers"], again["report"]) == (spoiled.achieved, ["stem"], None)


def test_the_changes_add_up_to_the_verdict_and_the_bundle_holds_no_absolute_path(spoiled):
    changes = spoiled.changes
    assert changes.compared == spoiled.samples and spoiled.drop > 0.2
    assert sum(row.before - row.after for row in changes.classes) == round(spoiled.drop * spoiled.samples)
    sample = changes.samples[0]
    assert sample.after.startswith(ovdeploy.Predictor(spoiled.bundle).predict(spoiled.bundle.path / sample.path).label)
    assert spoiled.bundle.path.parent.name not in (spoiled.bundle.path / "manifest.json").read_text()
    assert {path.suffix for path in spoiled.bundle.path.iterdir()} == {".xml", ".bin", ".json"}


def test_only_the_image_that_was_judged_is_embedded(spoiled):
    shutil.copytree(spoiled.bundle.path.parent, "moved")
    first, second = (Path("moved/net.int8.ov", sample.path) for sample in spoiled.changes.samples[:2])
    Image.new("RGB", (8, 8)).save(first)
    second.unlink()
    assert ovdeploy.report("moved/net.int8.ov").read_text(encoding="utf-8").count("<img ") == 10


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
    assert "<img " in Path("why.html").read_text(encoding="utf-8")


def test_a_foreign_file_is_never_replaced(cli, bundle, images):
    Path("out.html").write_text("precious")
    job = ("quantize", bundle, "--data", images, "-o", "out.ov", "--json")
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
    training = ("--arch", tiny.ARCH, "--train-data", train_images, "--epochs", 2, "--step", 1)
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
    assert name in page["speed"] and count(browser, ".point") == 2
    assert "seconds = 0.1" in page["recipe"]


def test_more_objects_are_a_warning_and_are_not_painted_as_a_gain(quantized, detector):
    def pairs(before, after):
        rows = np.array([(1, 0.9, 20 * n, 0, 20 * n + 9, 9) for n in range(30)], np.float32)
        return [(Answer("a", rows[:before]), Answer("a", rows[:after]))] * 10

    task = Detection(detector.manifest)
    with journal.recording() as remarks:
        for counts in ((10, 13), (20, 22), (1, 2)):
            task.check_changes(pairs(*counts))
    (warning,) = remarks.warnings
    assert "finds 130 objects with a score of 0.5 or more, where the float model finds 100" in warning
    old, _ = pairs(2, 2)[0]
    moved = task.changes([(old, old), (old, Answer("a", old.values + np.eye(6)[2]))])
    assert [sample.outcome for sample in moved.samples] == ["boxes or scores moved"]
    changes = task.changes(pairs(10, 13))
    result = dataclasses.replace(quantized, metric="map", changes=changes)
    page = ovdeploy.report(result, output="r.html").read_text(encoding="utf-8")
    assert '<td class="n ">+30</td>' in page and "points of mAP" in page


def captions(browser):
    return [part.text for part in browser.find_elements("css selector", ".side-by-side figcaption")]


def test_output_images_stand_side_by_side_for_as_long_as_the_float_model_is_there(read, browser, enlarger):
    tiny.write_pairs(Path("set"), 24)
    result = ovdeploy.quantize(shutil.copytree(enlarger.path, "m.ov"), "set", drop=0.05)
    first, name = result.answer_images[0], result.changes.samples[0].name
    for model, shown in (("m.ov", first.before), ("m.int8.ov", first.after)):
        np.testing.assert_array_equal(shown.values, ovdeploy.Predictor(model).predict(Path("set/lr", name)).values)
    assert "answer_images" not in result.to_dict()
    pages = []
    for source in (result, "m.int8.ov"):
        assert name in read(ovdeploy.report(source))["changes"]
        assert captions(browser) == ["input", "float", "result", "difference × 8"] * 6
        pages.append(re.findall('src="([^"]+)', Path("m.int8.html").read_text(encoding="utf-8")))
    assert pages[0] == pages[1]
    shutil.rmtree("m.ov")
    assert "needs the float model" in read(ovdeploy.report("m.int8.ov"))["changes"]
    assert (captions(browser), count(browser, "figure img")) == ([], 12)


def test_the_masks_drawn_are_those_of_the_samples_that_changed_even_in_one_batch(read, browser, segmenter):
    pixels = np.stack([tiny.patches((0, 0, 32, 8 + n), n % 3, (32, 32)) for n in range(24)])
    # Green leads by less than a step of INT8.
    pixels[5::4, 30:] = (60, 61, 0)
    tensors = pixels.transpose(0, 3, 1, 2) / np.float32(255)
    tensors[5::4, 1, 30:] -= 0.0035
    result = ovdeploy.quantize(segmenter, tensors, drop=0.5, output="q.ov")
    assert result.answer_images
    for shown in result.answer_images:
        assert (shown.before.mask[-1] != shown.after.mask[-1]).all() and shown.image[-1, 0, 0] == 60
    read(ovdeploy.report(result))
    assert captions(browser)[:3] == ["float", "result", "pixels that changed class"]


def test_boxes_are_scaled_to_the_picture_of_the_report(detector):
    Image.fromarray(tiny.patches((32, 24, 96, 56), 0)).save("a.png")
    encoded, run = Encoder.of(detector)("a.png"), ovdeploy.Predictor(detector).run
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
    changes = Task.of(Manifest(Signature((), ()), task, labels=("a", "b"), task_known=True)).changes([(old, new)])
    assert (list(changes.classes), changes.samples[0].outcome) == (classes, outcome)
