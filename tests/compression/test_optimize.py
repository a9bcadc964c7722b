import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ovdeploy
import tiny
from ovdeploy import InputError
from ovdeploy.evaluation.budget import Verdict
from ovdeploy.search.study.planner import next_guess
from ovdeploy.search.study.records import StudyTrial
from ovdeploy.search.study.storage import Study

FIXTURE = Path(__file__).parents[1] / "fixtures" / "study-v1.jsonl"
PLUGINS = """
import os, pathlib, signal
from ovdeploy.training import Policy

class Diary(Policy):
    '''Writes down each trial's start, and dies in the one that a file names.'''
    def epoch_begin(self, step):
        diary = pathlib.Path("diary")
        with diary.open("a") as file:
            file.write(f"{os.getpid()}\\n")
            file.flush()
            # Up to its own line, whatever another process writes meanwhile.
            count = len(diary.read_bytes()[: file.tell()].split())
        if pathlib.Path(f"raise{count}").exists():
            raise ZeroDivisionError("planted")
        if pathlib.Path(f"kill{count}").exists():
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def small(bundle, images, train_images, scripted_speeds):
    """A study whose winner does not hang on timings."""
    scripted_speeds(lambda _: (100, 100))
    Path("plugins.py").write_text(PLUGINS)
    given = [bundle.path, "--arch", tiny.ARCH, "--data", images, "--train-data", train_images, "-o", "out.ov"]
    searched = ["--search", "macs=0.1..0.5", "--search", "quantization=none", "--policy", "plugins.py:Diary"]
    given.append("--confidence=0.5")
    return ["optimize", *given, *searched, "--objective", "size", "--epochs", 1, "--epoch-size", 640, "--json"]


def trials(result):
    return [candidate for candidate in result["candidates"] if candidate["kind"] == "searched"]


def test_without_training_data_it_repairs_int8_and_judges_on_unused_samples(cli, stubborn_bundle, images):
    outcome = cli(
        "optimize",
        stubborn_bundle,
        "--data",
        images,
        "--max-trials",
        1,
        "--baseline",
        "onnxruntime",
        "--objective",
        "size",
        "-o",
        "out.ov",
    )
    assert outcome.status == 0, outcome.err
    assert "ruled out" in outcome.out and "winner" in outcome.out and "the best so far" in outcome.err
    assert "Resuming" not in outcome.err
    step = ovdeploy.Bundle("out.ov").manifest.steps[-1]
    by_title = {candidate["title"]: candidate for candidate in step["candidates"]}
    assert not by_title["plain INT8"]["accepted"] and by_title["INT8, 2 layers in float"]["accepted"]
    assert step["met"] and step["samples"] in (108, 180) and step["name"] == "optimize"
    assert step["size_bytes"] == min(
        c["size_bytes"] for c in step["candidates"] if c["accepted"] and "ONNX" not in c["title"]
    )
    assert by_title["INT8 under ONNX Runtime, for comparison only"]["speedup"] > 0
    assert str(Path.cwd()) not in Path("out.ov/manifest.json").read_text()


def test_the_winners_recipe_makes_it_again(cli, small):
    small[small.index("quantization=none")] = "quantization=calibrate"
    first = cli(*small, "--max-trials", 1).json
    assert first["met"] and "pruned" in first["method"] and first["precision"] == "int8"
    assert ovdeploy.inspect(first["checkpoint"]).values < 0.8 * sum(p.numel() for p in tiny.TinyNet().parameters())
    again = cli("optimize", "--config", first["recipe_file"], "-o", "again.ov", "--json")
    assert again.json["met"] and trials(again.json)[0]["parameters"] == trials(first)[0]["parameters"], again.err
    assert Path("again.ov/model.bin").read_bytes() == Path("out.ov/model.bin").read_bytes()


def test_an_unpruned_winners_recipe_does_not_pin_a_rate_that_it_never_used(cli, small, monkeypatch):
    small[small.index("quantization=none")], small[small.index("macs=0.1..0.5")] = "quantization=train", "macs=0"
    monkeypatch.setattr(StudyTrial, "score", lambda trial, _: float(trial.kind == "searched"))
    first = cli(*small, "--max-trials", 1).json
    assert first["method"] == "INT8 by training" and "lr" not in first["recipe"]["search"]
    assert not any("ovdeploy optimize" in warning for warning in first["warnings"])


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_search_repeats_no_finished_trial_and_a_crash_is_recorded(cli, small):
    for name in ("raise2", "kill3"):
        Path(name).touch()
    run = [*small, "--max-trials", 4]
    hurried = "import ovdeploy.search.study.standings as c; c.TIMING_SECONDS = 0.01; import ovdeploy_cli.__main__"
    assert subprocess.run([sys.executable, "-c", hurried, *map(str, run)], capture_output=True).returncode == -9
    with Path("out.study/study.jsonl").open("a") as journal:
        journal.write('{"op_code": 8, "cut sh')
    assert "--drop was 0.01" in cli(*run, "--resume", "--drop", 0.5).err
    outcome = cli(*run, "--resume")
    assert outcome.status == 0, outcome.err
    done = trials(outcome.json)
    assert [trial["state"] for trial in done] == ["complete", "failed", "interrupted", "complete", "complete"]
    assert "ZeroDivisionError: planted" in done[1]["error"] and done[2]["parameters"] == done[3]["parameters"]
    finished = ", ".join(str(number) for number in range(done[2]["number"]))
    assert f"Resuming the search, with these candidates finished: {finished}" in " ".join(outcome.err.split())
    assert len(Path("diary").read_text().split()) == 5
    assert [c["title"] for c in outcome.json["candidates"]].count("plain INT8") == 1


@pytest.mark.parametrize("launcher", ["local", "ray"])
def test_trials_run_in_other_processes_and_outlive_a_dead_one(cli, small, launcher):
    Path("kill2").touch()
    outcome = cli(*small, "--max-trials", 2, "--parallel", 2, "--launcher", launcher)
    assert outcome.status == 0, outcome.err
    assert sorted(trial["state"] for trial in trials(outcome.json)) == ["complete", "failed"]
    assert len(set(Path("diary").read_text().split())) == 2
    assert not list(Path().glob(".*ovdeploy*"))


@pytest.mark.parametrize("rates", [(700, 700, 700), (200, 700, 900)], ids=["steady", "noisy"])
def test_timings_are_reported_and_choose_nothing(bundle, images, scripted_speeds, rates):
    scripted_speeds(lambda timed: rates if timed.manifest.precision == "int8-weights" else (100, 100, 100))
    result = ovdeploy.optimize(bundle, images, max_trials=0, output="out.ov")
    timed = {candidate.title: candidate.speedup for candidate in result.candidates}
    assert result.method == "plain INT8" and timed["INT8 weights"] > 5 * timed["plain INT8"]


def test_with_no_time_it_gives_what_quantize_gives(bundle, images):
    result = ovdeploy.optimize(bundle, images, timeout=0.01, mode="throughput", output="out.ov")
    simpler = ovdeploy.quantize(bundle, images, output="simpler.ov")
    assert [one.title for one in result.candidates] == ["FP32", "plain INT8"]
    assert (result.met, result.drop_bound, result.samples) == (simpler.met, simpler.drop_bound, simpler.samples)
    assert Path("out.ov/model.bin").read_bytes() == Path("simpler.ov/model.bin").read_bytes()


def test_bad_searches_are_refused_before_any_work(bundle, images, train_images):
    for options, message in [
        ({"search": {"lr": "1e-3"}}, "needs --train-data"),
        ({"search": {"lrr": 1}, "train_data": train_images}, "Did you mean 'lr'"),
        ({"search": {"lr": "0.1..0.01"}, "train_data": train_images}, "search range of 'lr'"),
        ({"search": {"macs": [0.5, 30]}, "train_data": train_images}, "share below 1"),
        ({"optimizer": "adamw", "train_data": train_images}, "Unknown optimizer"),
        ({"sampler": "grid"}, "Unknown sampler"),
        ({"resume": True}, "no search to resume"),
    ]:
        with pytest.raises(InputError, match=message):
            ovdeploy.optimize(bundle, images, output="out.ov", **options)
    assert not list(Path().iterdir())


def test_the_first_trials_close_in_on_the_most_that_can_be_pruned():
    def guess(*outcomes, pending=()):
        done = [StudyTrial(0, "", "searched", "complete", {"macs": macs}, accepted=ok) for macs, ok in outcomes]
        return next_guess("macs", done, pending, 0.8, calibrates=True)["macs"]

    assert [guess(), guess((0.25, True)), guess((0.3, False))] == [0.25, 0.35, 0.15]
    assert (guess((0.3, True), (0.5, False)), guess(pending=[0.25])) == (0.4, 0.35)


@pytest.mark.parametrize(("held_out", "wins"), [(0.004, True), (0.007, False)])
def test_a_borderline_trial_needs_its_margin_over_all_samples(held_out, wins):
    interval = (held_out - 0.008, held_out + 0.008)
    verdict = Verdict(drop=held_out, drop_interval=interval, allowed_drop=0.01, samples=3000)
    assert StudyTrial(0, "", "searched", "complete", drop=0.009, borderline=True).has_margin(verdict, 2000) == wins
    assert StudyTrial(0, "", "searched", "complete", drop=0.004, accepted=True).has_margin(verdict, 2000)


def test_a_version_1_recipe_runs(cli, checkpoint, images, train_images, scripted_speeds):
    scripted_speeds(lambda _: (100, 100))
    for source, name in ((images, "val"), (train_images, "train")):
        shutil.copytree(source, name)
    for source in (checkpoint, tiny.__file__, FIXTURE.with_name("recipe-v1.toml")):
        shutil.copy(source, ".")
    outcome = cli("optimize", "--config", "recipe-v1.toml", "--json")
    assert outcome.status == 4, outcome.err
    ((title, parameters, history),) = [(t["title"], t["parameters"], t["history"]) for t in trials(outcome.json)]
    assert (title, parameters["lr"], len(history)) == ("33% pruned, INT8", 0.000667, 2)


def test_a_version_2_study_opens_whole():
    Path("old").mkdir()
    shutil.copy(FIXTURE.with_name("study-v2.jsonl"), "old/study.jsonl")
    first, *_, last = Study(Path("old")).candidates
    assert (first.title, first.work, last.parameters, last.accepted) == ("FP32", 1, {"input_size": 14}, True)
    assert last.work == pytest.approx((14 / 16) ** 2, abs=0.01)


def test_a_version_1_study_opens_whole():
    Path("old").mkdir()
    shutil.copy(FIXTURE, "old/study.jsonl")
    study = Study(Path("old"))
    assert [c.title for c in study.candidates] == ["FP32", "plain INT8", "INT8 weights", "33% pruned, INT8"]
    assert study.candidates[-1].parameters["macs"] == 0.33 and len(study.candidates[-1].history) == 2
    assert study.identity["drop"] == 0.01
    Path("old/study.jsonl").write_text(FIXTURE.read_text().replace('"format_version":1', '"format_version":3'))
    with pytest.raises(InputError, match="format version 3"):
        Study(Path("old"))
