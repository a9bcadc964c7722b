"""Loads a settings file as the defaults of a command's flags, so that a typed flag still wins."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import typer

from ovdeploy.errors import InputError
from ovdeploy_cli.shared_options import EXPORT, FOR_A_VERDICT, FOR_OUTPUTS, LOADING, TRAINING, option_names

# Where the context keeps the file's path.
_FILE = "ovdeploy.settings"
# Where it keeps the export options that this command applies to a bundle too.
_FOR_BUNDLES = "ovdeploy.for_bundles"
_NOT_SETTINGS = ("config", "help", "inputs", "first", "second")


def load(context: typer.Context, path: Path) -> None:
    """Read a settings file, and make its values the defaults of the running command's flags."""
    from ovdeploy.config.settings_file import read_settings

    commands = context.find_root().command.commands  # type: ignore[attr-defined]
    flags = {name: _flags(command) for name, command in commands.items() if _reads_settings(command)}
    own = flags[str(context.info_name)]
    values = read_settings(path, str(context.info_name), flags)
    if context.info_name == "report":
        # With data, the page holds samples. The data of the other commands must not ask for that.
        for shared in values.maps[1:]:
            shared.pop("data", None)
    context.default_map = {own[key].name: _as_typed(key, value, own[key], path) for key, value in values.items()}
    context.meta[_FILE] = path
    # For benchmark, its own input-shape is the size to time a bundle at.
    context.meta[_FOR_BUNDLES] = (
        {"input_shape"} if context.info_name == "benchmark" and "input-shape" in values.maps[0] else set()
    )


def applicable(context: typer.Context, values: dict[str, Any]) -> dict[str, Any]:
    """Return a command's option `values` without those from the settings file that do not apply to this run.

    Export options, for example, do not apply to a model that is a bundle already. The file's settings that remain are
    printed.
    """
    from ovdeploy import journal
    from ovdeploy.bundle.folder import Bundle, is_bundle
    from ovdeploy.config.defaults import FOR_ANY_BUNDLE
    from ovdeploy.exporting.origins import require_current

    sources = {name: context.get_parameter_source(name) for name in values}
    from_file = [name for name, source in sources.items() if source and source.name == "DEFAULT_MAP"]
    if {"report", "no_report"} <= values.keys():
        # Of these opposites, the typed one wins.
        overridden = next((name for name in ("report", "no_report") if name in from_file), None)
        values = {name: value for name, value in values.items() if name != overridden}
    models = values.get("model") or values.get("models") or []
    trains = context.params.get("finetune", "train_data" in context.params)
    needs_module = trains or "torch" in str(values.get("baseline"))
    if context.info_name == "optimize":
        is_untrained = not values.get("train_data")
    else:
        is_untrained = context.params.get("finetune") is False
    unused = option_names(TRAINING) if is_untrained else set()
    if context.info_name == "compare":
        unused |= option_names(FOR_OUTPUTS if "drop" in values else FOR_A_VERDICT)
    if "first" not in values and all(map(is_bundle, [models] if isinstance(models, str) else models)):
        # Training needs the torch model again.
        for_module = {"example", "decoder", *(option.name for option in LOADING)}
        unused |= option_names(EXPORT) - (for_module if needs_module else set())
        unused -= {*context.meta[_FOR_BUNDLES], *FOR_ANY_BUNDLE}
    values = {name: value for name, value in values.items() if name not in unused or name not in from_file}
    if context.params.get("config") is None and {"model", "models"} & set(from_file):
        # A bundle that only ovdeploy.toml names is a default, like the only one in the folder.
        for bundle in filter(is_bundle, [models] if isinstance(models, str) else models):
            require_current(Bundle(bundle))
    used = [f"{name.replace('_', '-')} = {values[name]}" for name in from_file if name in values]
    if used:
        journal.note(f"From {context.meta[_FILE]}: {', '.join(used)}")
    return values


def _reads_settings(command: Any) -> bool:
    """Return whether a command takes --config."""
    return any(parameter.name == "config" for parameter in command.params)


def _flags(command: Any) -> dict[str, Any]:
    """Return a command's parameters by their keys in a settings file."""
    flags = {}
    for parameter in command.params:
        name = next((flag[2:] for flag in parameter.opts if flag.startswith("--")), parameter.name)
        flags["model" if name == "models" else name] = parameter
    return {name: parameter for name, parameter in flags.items() if name not in _NOT_SETTINGS}


def _as_typed(key: str, value: Any, parameter: Any, file: Path) -> Any:
    """Return a value from a settings file as it would be typed after its flag."""
    if key == "policy":
        return [_policy(item, file) for item in (value if isinstance(value, list) else [value])]
    if key == "search" and isinstance(value, dict):
        located = {n: _located(str(n), item, file) if isinstance(item, str) else item for n, item in value.items()}
        return [f"{name}={json.dumps(item, default=str)}" for name, item in located.items()]
    if isinstance(value, dict):
        if key not in ("arch-arg", "input-shape"):
            raise InputError(f"In {file}, '{key}' takes a value, not a table.")
        spell = _joined if key == "input-shape" else lambda item: json.dumps(item, default=str)
        return [f"{name}={spell(item)}" for name, item in value.items()]
    if parameter.multiple or parameter.nargs == -1:
        is_one_shape = key == "input-shape" and isinstance(value, list) and any(isinstance(v, int) for v in value)
        items = value if isinstance(value, list) and not is_one_shape else [value]
        return [_located(key, _joined(item), file) for item in items]
    return _located(key, _joined(value), file)


def _policy(value: Any, file: Path) -> str:
    """Return a training policy from a settings file as text that --policy takes."""
    if not isinstance(value, dict):
        return _located("policy", str(value), file)
    named = {"name": _located("policy", str(value["name"]), file)} if "name" in value else {}
    return json.dumps(value | named, default=str)


def _joined(value: Any) -> str:
    """Return a value as text, with commas between the items of a list."""
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _located(key: str, text: str, file: Path) -> str:
    """Return `text`, the value of the setting `key`, with any path in it resolved against the folder of the settings
    `file`.

    Backslashes count as separators, and ~ is expanded. An empty path raises InputError.
    """
    from ovdeploy.config.recipes import relocated

    def relative_to_file(path: str) -> str:
        if not path.strip():
            raise InputError(f"In {file}, '{key}' is empty. Give a path, or remove the line.")
        return str(file.parent / Path(path.replace("\\", "/")).expanduser())

    return relocated(key, text, relative_to_file)
