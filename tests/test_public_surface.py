"""What outside programs are written against. A name may be added here, and never removed."""

import inspect
import re
import shlex
import typing
from pathlib import Path

import pytest
import typer

import ovdeploy
from ovdeploy import pruning, training
from ovdeploy.config.options import TrainingOptions
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.training.config import TrainingConfig
from ovdeploy_cli.app import app
from ovdeploy_cli.shared_options import EXPORT, option_names

ROOT = Path(__file__).parents[1]
COMMANDS = typer.main.get_command(app).commands


def test_the_public_names():
    assert set(ovdeploy.__all__) == {
        *("BudgetError", "Bundle", "ExportError", "InputError", "OvdeployError", "ParityError", "Prediction"),
        *("Predictor", "benchmark", "compare", "evaluate", "export", "finetune", "inspect", "predict", "quantize"),
        "sensitivity",
        "prune",
        "doctor",
        "optimize",
        "report",
        "serve",
        "clean",
        "package",
    }
    assert all(callable(getattr(ovdeploy, name)) for name in ovdeploy.__all__)


def test_the_names_for_a_training_loop():
    assert set(training.__all__) == {
        *("AccuracyAwareController", "AccuracyAwareLrUpdater", "Compression", "Distillation", "FrozenBatchNorm"),
        *("Policy", "Quantization", "Step", "fixed_point", "is_compressed", "load_checkpoint", "nncf_config"),
        *("save_checkpoint", "unwrap", "wrap"),
    }
    assert pruning.__all__ == ["MagnitudePruning"]


def test_the_flags():
    """To add one, add it to flags.txt."""
    lines = (line.split() for line in (ROOT / "tests" / "flags.txt").read_text(encoding="utf-8").splitlines())
    found = {
        verb: {flag for p in command.params for flag in (*p.opts, *p.secondary_opts) if flag.startswith("-")}
        for verb, command in COMMANDS.items()
    }
    assert found == {verb: set(flags) for verb, *flags in lines}


def spelled_out(function):
    """Its parameters in order, with their defaults, and then the names that its `**options` take."""
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.VAR_KEYWORD and parameter.name == "options":
            annotation = eval(parameter.annotation, vars(inspect.getmodule(function)))
            yield from sorted(typing.get_args(annotation)[0].__annotations__)
        else:
            mark = "*" if parameter.kind == parameter.KEYWORD_ONLY else ""
            yield mark + str(parameter.replace(annotation=parameter.empty))


def public_callables():
    for module in (ovdeploy, training, pruning):
        for name in module.__all__:
            found = getattr(module, name)
            if not name.endswith("Error"):
                yield name, found
            for method, function in inspect.getmembers(found, inspect.isfunction) if name == "Predictor" else ():
                if not method.startswith("_"):
                    yield f"{name}.{method}", function


def test_the_parameters_with_their_order_and_defaults():
    """To add one, add it to parameters.txt. A star marks those that go only by keyword."""
    lines = (line.split() for line in (ROOT / "tests" / "parameters.txt").read_text(encoding="utf-8").splitlines())
    found = {name: list(spelled_out(function)) for name, function in public_callables()}
    assert found == {name: parameters for name, *parameters in lines}


def test_every_training_option_has_a_default():
    assert TrainingOptions.__annotations__.keys() == TrainingConfig.__dataclass_fields__.keys()


def test_every_export_flag_is_a_keyword_of_the_functions():
    assert option_names(EXPORT) <= ModelOptions.__annotations__.keys()


@pytest.mark.parametrize("verb", sorted(COMMANDS.keys() - {"demo", "init"}))
def test_each_verb_is_a_function_whose_options_are_keywords(verb):
    parameters = inspect.signature(getattr(ovdeploy, verb)).parameters.values()
    assert sum(parameter.kind == parameter.POSITIONAL_OR_KEYWORD for parameter in parameters) <= 2


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.name)
def test_the_docs_name_only_real_commands_flags_and_files(page):
    text = page.read_text(encoding="utf-8")
    for line in re.findall(r"^(?:\$ )?ovdeploy ([a-z]+ [^#\n]*)", "\n".join(text.split("```")[1::2]), re.MULTILINE):
        verb, *words = shlex.split(line)
        flags = {flag for parameter in COMMANDS[verb].params for flag in (*parameter.opts, *parameter.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= flags
    assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", text))
