"""Public functions and results document their arguments and fields, and the manual follows the code."""

import dataclasses
import inspect
import re
import tomllib
from pathlib import Path

import pytest

import ovdeploy
import reference

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PUBLIC = [getattr(ovdeploy, name) for name in ovdeploy.__all__]


def documented(thing, heading):
    """Return the names that a docstring lists under a heading such as Args."""
    section = re.search(rf"(?m)^{heading}:\n((?:    .*\n?)+)", inspect.cleandoc(thing.__doc__ or ""))
    return re.findall(r"(?m)^    \*{0,2}(\w+): \S", section[1]) if section else []


def by_name(thing):
    return thing.__qualname__


@pytest.mark.parametrize("function", list(filter(inspect.isfunction, PUBLIC)), ids=by_name)
def test_a_function_documents_each_argument_and_no_other(function):
    assert documented(function, "Args") == list(inspect.signature(function).parameters)


@pytest.mark.parametrize("cls", [ovdeploy.Prediction, *reference.RESULTS], ids=by_name)
def test_a_result_documents_each_field(cls):
    fields = {field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")}
    assert fields - {name for base in cls.__mro__ for name in documented(base, "Attributes")} == set()


def test_the_reference_is_current():
    stored = {page.name: page.read_text(encoding="utf-8") for page in reference.FOLDER.iterdir()}
    stale = [name for name, text in reference.pages().items() if stored.pop(name, None) != text]
    assert not stale and not stored, "Run `make reference`."


def test_the_site_lists_every_page():
    sections = tomllib.loads((ROOT / "zensical.toml").read_text(encoding="utf-8"))["project"]["nav"]
    listed = [DOCS / page for section in sections for pages in section.values() for page in pages]
    assert sorted(listed) == sorted(DOCS.rglob("*.md"))


def test_the_manual_stays_short():
    pages = [ROOT / "README.md", *DOCS.glob("*.md")]
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in pages) < 30_000


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_into_the_manual_lead_somewhere():
    """The site's build checks the links between its own pages."""
    code = (file for name in ("ovdeploy", "cli", "samples", "benchmarks") for file in (ROOT / name).rglob("*.py"))
    for file in (*ROOT.glob("*.md"), *code):
        for page, anchor in re.findall(r"\bdocs/([\w/-]+\.md)(?:#([\w-]+))?", file.read_text(encoding="utf-8")):
            assert (DOCS / page).exists(), file
            assert not anchor or anchor in anchors(DOCS / page), file
