"""Data moves one way: capture → records → graph → rules → views."""

import ast
from pathlib import Path

import pytest

import gradmagic

PACKAGE = Path(gradmagic.__file__).parent
MAY_IMPORT = {
    "records": set(),
    "capture": {"capture", "records", "torch"},
    "graph": {"graph", "records"},
    "rules": {"rules", "graph", "records"},
    "report": {"graph", "records"},
    "views": {"views", "report", "graph", "records"},
}
NOTEBOOK_LIBRARIES = {"IPython", "ipywidgets", "anywidget"}


def imports_of(path):
    here = path.relative_to(PACKAGE).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((False, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = list(here[: len(here) - node.level + 1]) if node.level else []
            module = node.module.split(".") if node.module else []
            yield from ((node.level > 0, [*start, *module, alias.name]) for alias in node.names)


@pytest.mark.parametrize(
    "path", sorted(PACKAGE.rglob("*.py")), ids=lambda p: str(p.relative_to(PACKAGE))
)
def test_imports_follow_the_layers(path):
    layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    for is_ours, parts in imports_of(path):
        if layer in MAY_IMPORT and (is_ours or parts[0] == "torch"):
            assert parts[0] in MAY_IMPORT[layer]
        if is_ours and layer == "rules" == parts[0]:
            assert parts[1] == "base", "rules do not see each other"
        if parts[0] in NOTEBOOK_LIBRARIES:
            assert layer == "notebook" or path.name == "widget.py"


def test_the_public_names():
    assert sorted(gradmagic.__all__) == sorted(
        ["trace", "last", "load", "Trace", "Finding", "Location", "GradientError"]
    )
