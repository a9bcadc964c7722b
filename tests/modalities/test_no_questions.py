"""Code outside modalities/ asks a modality to do things. It never asks which modality it has."""

import ast
from pathlib import Path

import pytest

import ovdeploy
import ovdeploy_cli
from ovdeploy.modalities.base import MODALITIES

ROOT = Path(ovdeploy.__file__).parent
# Loaders of checkpoints build a modality, so they may name its class.
EXEMPT = {"modalities", "checkpoints"}
CLASSES = {modality.__name__ for modality in MODALITIES.values()}


def is_question(node):
    """Tell whether a node tests for a modality's class, or compares a `kind` with a modality's."""
    match node:
        case ast.Call(func=ast.Name("isinstance" | "issubclass"), args=[_, tested]) | ast.MatchClass(cls=tested):
            return any(name in ast.unparse(tested) for name in CLASSES)
        case ast.Compare(left=ast.Call(func=ast.Name("type"))):
            return any(name in ast.unparse(node) for name in CLASSES)
        case ast.Compare() | ast.Match():
            subject = node if isinstance(node, ast.Compare) else node.subject
            has_kind = any(isinstance(part, ast.Attribute) and part.attr == "kind" for part in ast.walk(subject))
            texts = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
            return has_kind and bool(texts & MODALITIES.keys())
    return False


def questions_in(code):
    return [node.lineno for node in ast.walk(ast.parse(code)) if is_question(node)]


def test_no_package_asks_which_modality_it_has():
    files = [file for file in ROOT.rglob("*.py") if file.relative_to(ROOT).parts[0] not in EXEMPT]
    files += Path(ovdeploy_cli.__file__).parent.rglob("*.py")
    assert len(files) > 100
    assert [f"{file}:{line}" for file in files for line in questions_in(file.read_text(encoding="utf-8"))] == []


@pytest.mark.parametrize(
    "code",
    [
        "isinstance(steps, ImagePreprocessing)",
        "isinstance(steps, text.TextPreprocessing | None)",
        "type(steps) is AudioPreprocessing",
        "steps.kind == 'image'",
        "steps.kind in ('text', 'table')",
        "match steps:\n case ImagePreprocessing(): pass",
        "match steps.kind:\n case 'audio': pass",
    ],
)
def test_each_way_of_asking_is_found(code):
    assert questions_in(code)
