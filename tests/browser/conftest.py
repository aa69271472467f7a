import os

import pytest
from playwright.sync_api import expect

from .driver import CHROMIUM, chromium, jupyter

expect.set_options(timeout=20_000)


@pytest.fixture(scope="package")
def browser():
    if CHROMIUM is None:
        reason = "no chromium on PATH; on Debian, run `apt-get install chromium`"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    with chromium() as running:
        yield running


@pytest.fixture(scope="package")
def server(browser, tmp_path_factory):
    with jupyter(tmp_path_factory.mktemp("jupyter")) as running:
        yield running


@pytest.fixture(scope="package")
def open_notebooks(server, browser):
    """One kernel for each app serves all tests, because starting one takes seconds."""
    opened = {}

    def get(app):
        if app not in opened:
            opened[app] = server.new(browser, app)
        return opened[app]

    yield get
    for each in opened.values():
        each.close()


def _emptied(notebook):
    notebook.page.bring_to_front()
    notebook.clear()
    notebook.errors.clear()
    notebook.evaluate("get_ipython().run_line_magic('reset_selective', '-f ^(model|opt|w|a)$')")
    yield notebook
    # Jupyter has errors of its own. anywidget runs the inspector from a blob.
    assert not [error for error in notebook.errors if "blob:" in error]


@pytest.fixture
def lab(open_notebooks):
    yield from _emptied(open_notebooks("lab"))


@pytest.fixture(params=["lab", "notebook7"])
def notebook(request, open_notebooks):
    yield from _emptied(open_notebooks(request.param))
