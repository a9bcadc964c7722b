"""A setting is declared once, and the verbs, flags, recipes and the template follow from that."""

import inspect
import tomllib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pytest
import typer

import ovdeploy
from ovdeploy.config.recipes import arguments_of
from ovdeploy.config.template import write_template
from ovdeploy.errors import InputError
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.settings import export
from ovdeploy.settings.budget import BudgetSettings
from ovdeploy.settings.catalog import GROUPS, SETTINGS
from ovdeploy.settings.checks import at_least, one_of
from ovdeploy.settings.data import ReadingSettings
from ovdeploy.settings.fields import Checked, setting, settings_of
from ovdeploy.settings.training import TrainingSettings
from ovdeploy_cli.app import app
from ovdeploy_cli.options import option
from ovdeploy_cli.shared_options import EPOCHS

COMMANDS = typer.main.get_command(app).commands
VERBS = sorted(COMMANDS.keys() - {"demo", "init"})
ONLY_IN_PYTHON = {"keep_masks", "on_ready"}
ONLY_ON_THE_COMMAND_LINE = {"--json", "--verbose", "--config", "--no-report"}
# These take the bundle's own value unless they are given one.
FROM_THE_BUNDLE = {("package", "drop"), ("package", "confidence"), ("predict", "threshold")}


@dataclass(frozen=True)
class Toy(Checked):
    block_count: int = setting(2, "How many blocks.", check=at_least(1), metavar="N")
    shape: str = setting("round", "round or square.", check=one_of("shape", ("round", "square")), metavar="NAME")
    polish: bool = setting(True, "Polish it.")


def test_a_field_gives_its_default_and_its_check():
    assert Toy(block_count=None, shape=" SQUARE") == Toy(block_count=2, shape="square")
    with pytest.raises(InputError, match=r"^--block-count is 0; it must be 1 or more\.$"):
        Toy(block_count=0)


def test_a_field_gives_its_flag_and_its_help():
    count, polish = option(Toy, "block_count"), option(Toy, "polish")
    assert (count.flags, count.type, polish.flags) == ("--block-count", int, "--polish/--no-polish")
    assert count.parameter("Toys").annotation.__metadata__[0].help == "How many blocks. Default: 2."


@pytest.mark.parametrize("verb", VERBS)
def test_a_verbs_defaults_are_the_declared_ones(verb):
    declared = defaultdict(list)
    for one in SETTINGS:
        declared[one.name].append(one.default)
    for name, parameter in inspect.signature(getattr(ovdeploy, verb)).parameters.items():
        if parameter.default is parameter.empty or name in ONLY_IN_PYTHON or (verb, name) in FROM_THE_BUNDLE:
            continue
        assert parameter.default in declared[name], name


@pytest.mark.parametrize("command", sorted(COMMANDS))
def test_every_flag_is_a_declared_setting(command):
    flags = {parameter.opts[0] for parameter in COMMANDS[command].params if parameter.param_type_name == "option"}
    assert flags - ONLY_ON_THE_COMMAND_LINE <= {f"--{one.key}" for one in SETTINGS}


def test_the_keywords_for_export_are_the_declared_ones():
    groups = [ReadingSettings, *(group for group in GROUPS if group.__module__ == export.__name__)]
    assert {name for group in groups for name in settings_of(group)} == ModelOptions.__annotations__.keys()


def test_verbs_that_share_a_key_agree_on_how_it_is_stored():
    ways = defaultdict(set)
    for one in SETTINGS:
        ways[one.key].add((one.holds, one.in_recipe, one.per_command))
    assert [key for key, found in ways.items() if len(found) > 1] == []


def test_a_training_flag_is_passed_on_even_at_its_default():
    """A search must leave alone what the user has set."""
    assert (EPOCHS.default, EPOCHS.unset) == (TrainingSettings.epochs, None)


def test_a_recipe_has_the_arguments_that_were_changed_in_the_verbs_order():
    def verb(model=None, *, drop=0.01, ignore=(), device="CPU", **options): ...

    values = {"device": "GPU", "ignore": [], "drop": 0.01, "model": "model.ov"}
    assert list(arguments_of(verb, values).items()) == [("model", "model.ov"), ("device", "GPU")]
    # A verb that forgets to pass an argument on fails at once.
    with pytest.raises(KeyError, match="drop"):
        arguments_of(verb, {"model": None})


def test_the_template_shows_the_declared_defaults():
    write_template({})
    text = Path("ovdeploy.toml").read_text(encoding="utf-8")
    assert tomllib.loads(text)["drop"] == BudgetSettings.drop
    assert f"# batch-size = {TrainingSettings.batch_size}\n" in text
