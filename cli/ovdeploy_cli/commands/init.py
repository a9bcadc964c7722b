from typing import Annotated

import typer
from rich.console import Group

from ovdeploy_cli.parsing import share
from ovdeploy_cli.rendering import Report, facts, plain
from ovdeploy_cli.running import command


@command()
def init(
    model: Annotated[
        str | None, typer.Argument(help="The model. By default, the only one in this folder.", show_default=False)
    ] = None,
    arch: Annotated[str | None, typer.Option(metavar="SPEC", help="What builds it, as for export.")] = None,
    input_shape: Annotated[
        list[str] | None, typer.Option(metavar="SHAPE", help="Such as 1,3,224,224; one for each input.")
    ] = None,
    data: Annotated[str | None, typer.Option(metavar="PATH", help="Samples to judge on.")] = None,
    train_data: Annotated[str | None, typer.Option(metavar="PATH", help="Samples to learn from.")] = None,
    drop: Annotated[str, typer.Option(metavar="N", help="The most to lose: 0.01 or 1% is one point.")] = "0.01",
) -> Report:
    """Write a commented ovdeploy.toml here, filled in with what is given or in this folder."""
    from ovdeploy.config.settings_file import DEFAULT_FILE
    from ovdeploy.config.template import write_template

    given = {"model": model, "arch": arch, "input-shape": input_shape or None, "data": data, "train-data": train_data}
    values = write_template(given | {"drop": share("drop", drop)})
    missing = " and ".join(key for key in ("model", "data") if key not in values)
    advice = f"Set {missing} in it, then run" if missing else "Look it over, then run"
    rows = [(key, " ".join(value) if isinstance(value, list) else value) for key, value in values.items()]
    view = Group(facts(f"Wrote {DEFAULT_FILE}", rows, "bold green"), plain(f"{advice}: ovdeploy quantize"))
    return Report({"file": DEFAULT_FILE, "settings": values}, view)
