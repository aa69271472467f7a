"""notebooks/ run, and tell the stories that their cells' tags promise."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
PEAK_MIB = (
    "import re\nint(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1]) >> 10"
)


def check_story(notebook):
    told = set()
    for cell in notebook.cells:
        for tag in cell.metadata.get("tags", []):
            shown = "\n".join(out.get("data", {}).get("text/plain", "") for out in cell.outputs)
            rules = re.findall(r"(?m)^(?:error|warning|note)\[([\w-]+)\]", shown)
            if tag == "clean":
                assert "no problems found" in shown and rules == [], cell.source
            elif tag.startswith("finds:"):
                assert rules == [tag.removeprefix("finds:")], shown
            told.add(tag.partition(":")[0])
    assert told >= {"finds", "clean"}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path):
    notebook = nbformat.read(path, as_version=4)
    check_story(notebook)  # as it is committed
    assert "widgets" not in notebook.metadata
    assert not re.search(r"site-packages|ipykernel_\d|widget-view", path.read_text())
    measures_memory = Path("/proc/self/status").exists()
    if measures_memory:
        notebook.cells.append(nbformat.v4.new_code_cell(PEAK_MIB))
    NotebookClient(notebook, timeout=120).execute()
    check_story(notebook)
    if measures_memory:
        assert int(notebook.cells[-1].outputs[0].data["text/plain"]) < 1024
