"""Parses YAML as its writer meant it: a repeated key is an error, and 1e-4 is a number."""

from __future__ import annotations

import re
from typing import Any

import yaml


class _Strict(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return node


class _Typed(_Strict):
    pass


class _AsText(_Strict):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012


# YAML 1.1 wants both a point and a signed exponent.
_Typed.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+$"), list("-+.0123456789")
)


def parse_yaml(text: str, *, as_text: bool = False) -> Any:
    """Return the values in a YAML text, or raise ValueError with the line at fault.

    `as_text` keeps every value as it is spelled, for names such as `no` and `007`.
    """
    try:
        return yaml.load(text, _AsText if as_text else _Typed)
    except yaml.MarkedYAMLError as error:
        where = f" (at line {error.problem_mark.line + 1})" if error.problem_mark else ""
        problem = "a tab is used where YAML needs spaces" if "'\\t'" in str(error.problem) else error.problem
        raise ValueError(f"{problem}{where}") from error
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from error
