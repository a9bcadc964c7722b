"""The `init` command: its flags, its call of the SDK, and what it prints."""

from __future__ import annotations

from typing import Annotated, Any

import typer
from rich.console import Group

from ovdeploy.settings.budget import BudgetSettings
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.rendering import Rendered, facts, plain
from ovdeploy_cli.running import command

_DATA = shared.DATA.with_help("Labelled validation data.")


@command({shared.COMMON: [shared.ARCH, shared.INPUT_SHAPE, _DATA, shared.TRAIN_DATA, shared.DROP]})
def init(
    model: Annotated[str | None, typer.Argument(help="The model. Default: the only one in this folder.")] = None,
    *,
    drop: float = BudgetSettings.drop,
    **options: Any,
) -> Rendered:
    """Write a commented ovdeploy.toml from the given flags and the files in this folder.

    ovdeploy init
    ovdeploy init model.pth --arch net.py:build --data val/ --drop 0.5%
    """
    from ovdeploy.config.settings_file import DEFAULT_FILE
    from ovdeploy.config.template import write_template

    given = {key: options.get(key.replace("-", "_")) for key in ("arch", "input-shape", "data", "train-data")}
    values = write_template({"model": model, **given, "drop": drop})
    missing = " and ".join(key for key in ("model", "data") if key not in values)
    advice = f"Set {missing} in it, then run" if missing else "Review it, then run"
    rows = [(key, " ".join(value) if isinstance(value, list) else value) for key, value in values.items()]
    view = Group(facts(f"Wrote {DEFAULT_FILE}", rows, "bold green"), plain(f"{advice}: ovdeploy quantize"))
    return Rendered({"file": DEFAULT_FILE, "settings": values}, view)
