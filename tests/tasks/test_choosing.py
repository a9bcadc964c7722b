"""Who decides a model's task: the user, then the model's own config, then a guess that is printed."""

import ast
from pathlib import Path

import pytest

import ovdeploy
import tiny
from ovdeploy.built_in_tasks import BUILT_IN_TASKS
from ovdeploy.tasks.base import TASKS

ROOT = Path(__file__).parents[2]


def guesses(bundle):
    return [guess for guess in bundle.manifest.steps[0]["assumptions"] if "--task" in guess]


def test_a_guess_is_printed_and_recorded_and_a_config_needs_none(model, detector, text_bundle):
    bundle = ovdeploy.export(model, input_shape=tiny.SHAPE, output="classifier.ov")
    segmenter = ovdeploy.export(tiny.colour_segmenter(), input_shape=(1, 3, 32, 32), labels=tiny.CLASSES)
    for made, task in ((bundle, "classification"), (segmenter, "segmentation"), (detector, "detection")):
        assert made.manifest.task == task
        assert guesses(made) == [f"the task is '{task}', from the shapes of the outputs (override with --task)"]
    assert (text_bundle.manifest.task, guesses(text_bundle)) == ("classification", [])


def test_the_user_wins_and_the_bundle_records_it(cli, checkpoint):
    arguments = ("export", checkpoint, "--arch", tiny.ARCH, "--input-shape", ",".join(map(str, tiny.SHAPE)))
    assert cli(*arguments, "--task", "Other", "-o", "m.ov").status == 0
    assert (ovdeploy.Bundle("m.ov").manifest.task, guesses(ovdeploy.Bundle("m.ov"))) == ("other", [])
    assert "--task detection needs outputs named boxes" in cli(*arguments, "--task", "detection").err
    assert "Did you mean 'segmentation'" in cli(*arguments, "--task", "segmentaton").err


def test_a_bundle_can_be_read_as_another_task_and_is_left_as_it_is(bundle, images):
    result = ovdeploy.quantize(bundle, images, task="other", drop=0.1, output="out.ov")
    assert (result.metric, result.bundle.manifest.task) == ("agreement", "other")
    assert ovdeploy.Bundle(bundle.path).manifest.task == "classification"
    with pytest.raises(ovdeploy.InputError, match="no labels to give"):
        ovdeploy.predict(bundle, next(images.rglob("*.png")), task="other")


def test_nothing_outside_tasks_compares_a_tasks_name():
    def is_task(node):
        return getattr(node, "attr", getattr(node, "id", None)) == "task" or (
            isinstance(node, ast.Attribute) and node.attr == "name" and is_task(node.value)
        )

    def has_name(node):
        return any(isinstance(part, ast.Constant) and part.value in TASKS for part in ast.walk(node))

    files = [file for top in ("ovdeploy", "cli") for file in (ROOT / top).rglob("*.py") if file.parent.name != "tasks"]
    found = [
        f"{file.name}:{node.lineno}"
        for file in files
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Compare) and has_name(node) and any(map(is_task, ast.walk(node)))
    ]
    assert len(files) > 100 and found == []


def test_each_built_in_task_is_listed_under_its_own_name():
    assert {name: TASKS[name].__name__ for name in BUILT_IN_TASKS} == {
        name: class_name for name, (_, class_name) in BUILT_IN_TASKS.items()
    }


def test_the_help_lists_every_task(cli):
    assert all(name in "".join(cli("export", "--help").out.split()) for name in TASKS)
