"""Every public function and result class documents its arguments and fields, so that an editor shows them."""

import dataclasses
import importlib
import inspect
import pkgutil
import re

import pytest

import ovdeploy
from ovdeploy.results import Result

PUBLIC = [getattr(ovdeploy, name) for name in ovdeploy.__all__]
# The verbs import some of their results only when they run.
for module in pkgutil.iter_modules(importlib.import_module("ovdeploy.analysis").__path__, "ovdeploy.analysis."):
    importlib.import_module(module.name)


def documented(thing, heading):
    """Return the names that a docstring lists under a heading such as Args."""
    section = re.search(rf"(?m)^{heading}:\n((?:    .*\n?)+)", inspect.cleandoc(thing.__doc__ or ""))
    return re.findall(r"(?m)^    \*{0,2}(\w+): \S", section[1]) if section else []


def subclasses(cls):
    for subclass in cls.__subclasses__():
        if subclass.__module__.startswith("ovdeploy."):
            yield subclass
            yield from subclasses(subclass)


def by_name(thing):
    return thing.__qualname__


@pytest.mark.parametrize("function", list(filter(inspect.isfunction, PUBLIC)), ids=by_name)
def test_a_function_documents_each_argument_and_no_other(function):
    assert documented(function, "Args") == list(inspect.signature(function).parameters)


@pytest.mark.parametrize("cls", sorted({ovdeploy.Prediction, *subclasses(Result)}, key=by_name), ids=by_name)
def test_a_result_documents_each_field(cls):
    fields = {field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")}
    assert fields - {name for base in cls.__mro__ for name in documented(base, "Attributes")} == set()
