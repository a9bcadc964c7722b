import inspect
import re
import shlex

import pytest
import typer

import ovdeploy
from ovdeploy_cli.app import app

ROOT = typer.main.get_command(app)


@pytest.fixture
def sections(cli, monkeypatch):
    """The help at 80 columns, as each heading with its text, in order."""
    monkeypatch.setenv("COLUMNS", "80")

    def read(*verb):
        text = cli(*verb, "--help").out
        assert max(map(len, text.splitlines())) <= 80
        _, *parts = re.split(r"(?m)^(  Examples|[A-Z].*):\n", text)
        return dict(zip(map(str.strip, parts[::2]), parts[1::2], strict=True))

    return read


def parsed_verbs(examples):
    """Parsing fails on an unknown flag, a missing argument, or a line that was wrapped."""
    for line in examples.strip().splitlines():
        program, verb, *words = shlex.split(line)
        assert program == "ovdeploy"
        ROOT.commands[verb].make_context(verb, words, parent=typer.Context(ROOT))
        yield verb


@pytest.mark.parametrize("verb", ROOT.commands)
def test_help_opens_with_examples_and_then_a_few_common_options(sections, verb):
    found = sections(verb)
    first, group, *rest = (heading for heading in found if heading != "Arguments")
    assert first == next(iter(found)) == "Examples"
    assert list(parsed_verbs(found[first].replace("--resume", "--resume=true"))) in ([verb] * 2, [verb] * 3)
    assert group == "Common options" or not rest
    assert 1 <= len(re.findall(r"(?m)^  -", found[group])) <= 5
    assert all(p.rich_help_panel for p in ROOT.commands[verb].params if p.param_type_name == "option")


def test_the_top_level_help_shows_the_two_main_commands(sections):
    assert list(parsed_verbs(sections()["Examples"])) == ["export", "quantize"]


@pytest.mark.parametrize("verb", sorted(ROOT.commands.keys() - {"demo", "init"}))
def test_a_default_in_the_help_is_the_functions_default(verb):
    keywords = inspect.signature(getattr(ovdeploy, verb)).parameters
    for option in ROOT.commands[verb].params:
        if option.name in keywords and not option.required and option.default is not None:
            assert option.default == keywords[option.name].default, option.name
