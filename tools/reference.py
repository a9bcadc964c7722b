"""Writes docs/reference/ from the code's docstrings and flags. Run it with `make reference`."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import typer

import ovdeploy
from ovdeploy import pruning, training
from ovdeploy.bundle.manifest import GraphSpec, Manifest, Tower
from ovdeploy.results import Result
from ovdeploy.search.study.space import search_parameters
from ovdeploy.settings.fields import Range
from ovdeploy.training import lightning
from ovdeploy_cli.app import app

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- Written from the code by `make reference`. Do not edit. -->"
# A docstring's sections, and the heading of the first column where a section is a list of names.
SECTIONS = {"Args": "Argument", "Attributes": "Field", "Raises": "Raises", "Returns": None, "Yields": None}


def markdown(text):
    """Return plain text with what Markdown would misread escaped, flags as code, and the manual's pages as links."""
    parts = re.split(r"(`[^`]*`)", text)
    for index in range(0, len(parts), 2):
        part = re.sub(r"[*\[]", r"\\\g<0>", parts[index]).replace("<", "&lt;")
        part = re.sub(r"(?<![\w-])--[a-z][a-z0-9-]*", r"`\g<0>`", part)
        parts[index] = re.sub(r"docs/([\w-]+)\.md", r"[\1](../\1.md)", part)
    return "".join(parts)


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def docstring_blocks(thing):
    """Yield the paragraphs of a docstring, with its lists of arguments and fields as tables."""
    for block in re.split(r"\n\n(?=\S)", inspect.getdoc(thing) or ""):
        first, _, rest = block.partition("\n")
        section = first.removesuffix(":")
        if section not in SECTIONS:
            yield markdown(block)
        elif SECTIONS[section]:
            entries = (entry.partition(":") for entry in re.split(r"\n(?=\S)", textwrap.dedent(rest)))
            rows = [[f"`{name}`", markdown(" ".join(text.split()))] for name, _, text in entries]
            yield table([SECTIONS[section], "Meaning"], rows)
        else:
            yield f"**{section}:** {markdown(' '.join(rest.split()))}"


def signature(name, function):
    """Return a call with its defaults. Annotations are left out, since they name internal aliases."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    prefix = "await " if inspect.iscoroutinefunction(function) else ""
    call = f"{prefix}{name}{inspect.Signature(parameters)}"
    return "```text\n" + textwrap.fill(call, 80, subsequent_indent="    ", break_on_hyphens=False) + "\n```"


def members(cls):
    """Yield the class's own public methods and properties that have a docstring."""
    # A bundle's methods serve the verbs; users only pass it on.
    if cls is ovdeploy.Bundle:
        return
    for name, member in vars(cls).items():
        if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)) and member.__doc__:
            yield name, member


def described(thing):
    """Yield the section on one function or class."""
    name = thing.__name__
    yield f"## {name}"
    if not inspect.isclass(thing):
        yield signature(name, thing)
        yield from docstring_blocks(thing)
        return
    if inspect.isfunction(thing.__init__) and thing is not ovdeploy.Prediction:
        yield signature(name, thing.__init__)
    yield from docstring_blocks(thing)
    for member_name, member in members(thing):
        yield f"### {name}.{member_name}"
        if inspect.isfunction(member):
            yield signature(member_name, member)
        yield from docstring_blocks(member)


def package_dataclasses():
    """Return every dataclass of ovdeploy. All modules are imported, so earlier imports cannot change the answer."""
    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(ovdeploy.__path__, "ovdeploy.")]
    return [
        cls
        for module in modules
        for _, cls in inspect.getmembers(module, inspect.isclass)
        if dataclasses.is_dataclass(cls) and cls.__module__ == module.__name__
    ]


DATACLASSES = package_dataclasses()
RESULTS = [cls for cls in DATACLASSES if issubclass(cls, Result) and cls is not Result]


def parts_of(cls):
    """Yield the documented dataclasses that a class inherits from, or holds in its fields."""
    # An annotation may name a class that its module imports only for type checking.
    known = {other.__name__: other for other in DATACLASSES} | vars(inspect.getmodule(cls))
    annotations = [str(kind) for name, kind in inspect.get_annotations(cls).items() if not name.startswith("_")]
    for part in (*cls.__bases__, *map(known.get, re.findall(r"\w+", " ".join(annotations)))):
        if part in DATACLASSES and "Attributes:" in part.__doc__ and part is not ovdeploy.Bundle:
            yield part


def flag_row(option):
    flags = ", ".join(f"`{flag}`" for flag in (*option.opts, *option.secondary_opts))
    return [f"{flags} `{option.metavar}`" if option.metavar else flags, markdown(option.help)]


def commands_page():
    yield "# Commands and flags"
    yield "[Using the command line](../command-line.md) has the exit statuses and the settings file."
    first_listed = {}
    for name, command in typer.main.get_command(app).commands.items():
        summary, _, examples = command.help.partition("Examples:")
        yield f"## {name}"
        yield markdown(summary.replace("\b", "").strip())
        yield f"```sh\n{textwrap.dedent(examples).strip()}\n```"
        groups = {}
        for parameter in command.params:
            if parameter.param_type_name == "argument":
                yield f"`{parameter.name.upper()}`: {markdown(parameter.help)}"
            else:
                groups.setdefault(parameter.rich_help_panel, []).append(flag_row(parameter))
        shared = []
        for group, rows in groups.items():
            flags = table([group, "Meaning"], rows)
            owner = first_listed.setdefault(flags, name)
            if owner == name:
                yield flags
            else:
                shared.append(f'"{group}" of [{owner}](#{owner})')
        if shared:
            yield f"It also takes the flags under {', '.join(shared)}."


def python_page():
    yield "# Python interface"
    yield "These names are in `ovdeploy`. The functions return [results](results.md)."
    things = [getattr(ovdeploy, name) for name in ovdeploy.__all__]
    for thing in sorted(things, key=lambda thing: (thing.__name__.endswith("Error"), inspect.isclass(thing))):
        yield from described(thing)


def results_page():
    yield "# Results"
    yield "What the functions return, and `--json` prints. `quantize` gives a [QuantizeResult](#quantizeresult)."
    classes = sorted(RESULTS, key=lambda cls: cls.__name__)
    # The list grows as it is read, so that the parts of parts follow too.
    for cls in classes:
        parts = list(dict.fromkeys(parts_of(cls)))
        classes += [part for part in parts if part not in classes]
        yield f"## {cls.__name__}"
        yield from docstring_blocks(cls)
        if parts:
            yield "See also " + ", ".join(f"[{part.__name__}](#{part.__name__.lower()})" for part in parts) + "."


def training_page():
    yield "# Training interface"
    yield (
        "These names are in `ovdeploy.training`, apart from `ovdeploy.pruning.MagnitudePruning` and\n"
        "`ovdeploy.training.lightning.CompressionCallback`. See [your own loop](../fine-tuning.md#your-own-loop)."
    )
    for module in (training, pruning, lightning):
        for name in module.__all__:
            yield from described(getattr(module, name))


def usual_range(search):
    if isinstance(search, Range):
        return f"{search.low:g} to {search.high:g}"
    return ", ".join(f"`{choice}`" for choice in search or ())


def search_page():
    yield "# Search parameters"
    yield "The names that [`optimize --search`](../optimize.md#your-own-ranges) takes."
    rows = [[f"`{one.key}`", markdown(one.help), usual_range(one.search)] for one in search_parameters().values()]
    yield table(["Name", "Meaning", "Usual values"], rows)


def manifest_page():
    yield "# Manifest fields"
    yield "What a [bundle's](../formats.md#the-bundle) `manifest.json` holds."
    for cls in (Manifest, GraphSpec, Tower):
        yield f"## {cls.__name__}"
        yield from docstring_blocks(cls)


def pages():
    """Return the text of each page, by its file's name."""
    makers = (commands_page, python_page, results_page, training_page, search_page, manifest_page)
    texts = {make.__name__.removesuffix("_page") + ".md": "\n\n".join(filter(None, make())) for make in makers}
    return {name: f"{text}\n\n{NOTICE}\n" for name, text in texts.items()}


if __name__ == "__main__":
    for file_name, content in pages().items():
        (FOLDER / file_name).write_text(content, encoding="utf-8", newline="\n")
