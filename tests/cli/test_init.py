import re
import shutil
import tomllib
from pathlib import Path

import typer

import tiny
from ovdeploy_cli.app import app

FILE = Path("ovdeploy.toml")


def test_it_is_filled_in_and_works_as_written(cli, checkpoint, images):
    shutil.copy(checkpoint, "my 'net'.pth")
    shutil.copytree(images, "val")
    assert cli("init", "--arch", tiny.ARCH, "--input-shape", "1,3,16,16", "--drop", "2%").status == 0
    stored = tomllib.loads(FILE.read_text())
    assert (stored["model"], stored["data"], stored["arch"]) == ("my 'net'.pth", "val", tiny.ARCH)
    result = cli("quantize", "--confidence", 0.5, "--json").json
    assert (result["met"], result["allowed_drop"]) == (True, 0.02)


def test_a_float_bundle_comes_before_a_checkpoint_and_several_are_no_choice(cli, bundle_copy):
    Path("a.pth").touch()
    Path("b.pth").touch()
    assert cli("init", "--json").json["settings"]["model"] == "copy.ov"
    FILE.unlink()
    shutil.rmtree(bundle_copy)
    outcome = cli("init", "--json")
    assert "model" not in outcome.json["settings"] and "a.pth, b.pth" in outcome.err


def test_it_stays_valid_with_any_line_uncommented(cli):
    cli("init")
    text, root = FILE.read_text(), typer.main.get_command(app)
    comments = list(re.finditer("(?m)^# ?", text))
    variants = [text[: found.start()] + text[found.end() :] for found in comments] + [re.sub("(?m)^# ?", "", text)]
    assert len(variants) > 20
    for variant in variants:
        FILE.write_text(variant)
        # Reading the file checks the keys of every table; the last variant has every value for these to convert.
        for name in ("export", "finetune", "prune", "optimize", "benchmark") * (variant is variants[-1]):
            root.commands[name].make_context(name, [], parent=typer.Context(root))
        context = root.commands["quantize"].make_context("quantize", [], parent=typer.Context(root))
        assert context.params["drop"] == "0.01"


def test_it_overwrites_nothing_and_writes_nothing_on_bad_input(cli):
    for arguments in (["absent.pth"], ["--data", "absent"], ["--drop", "-1"], ["--input-shape", "wide"]):
        assert (cli("init", *arguments).status, FILE.exists()) == (2, False)
    FILE.write_text("drop = 0.5")
    assert "exists already" in cli("init").err
    assert FILE.read_text() == "drop = 0.5"
