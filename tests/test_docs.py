"""Each page's Python examples run, in order, as cells. A `text` block after one is its output."""

import re
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.S)
# What the pages take for granted.
SETUP = """
import torch, gradmagic
from torch import nn
model = nn.Sequential()
model.fc1 = nn.Linear(4, 1)
x = torch.randn(8, 4)
with gradmagic.trace() as trace:
    model(x).sum().backward()
model.zero_grad()
"""
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def without_cell_numbers(text):
    return re.sub(r"In\[\d+\]", "In[]", text)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    InteractiveShell.clear_instance()
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.run_cell(f"%load_ext gradmagic\n{SETUP}", store_history=True).raise_error()
    try:
        for code, expected in BLOCK.findall(page.read_text()):
            capsys.readouterr()
            shell.run_cell(code, store_history=True).raise_error()
            assert without_cell_numbers(expected) in without_cell_numbers(capsys.readouterr().out)
    finally:
        shell.run_line_magic("unload_ext", "gradmagic")
        InteractiveShell.clear_instance()


@each_page
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#]+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
