"""Drives a real Jupyter server and Chromium. The benchmark and the screenshot use it too."""

import itertools
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
SETUP = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n%load_ext gradmagic"
PATIENCE_MS = 120_000

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
_SETTINGS = {
    # Cells out of sight are drawn too, and nothing is saved unless a test saves it.
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
    "@jupyterlab/docmanager-extension/plugin": {"autosave": False},
}
_PANEL = "jupyterapp.shell.currentWidget"


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS)
        yield browser
        browser.close()


@contextmanager
def jupyter(folder):
    """One server for JupyterLab and Notebook 7, with all of its state under `folder`."""
    folder = Path(folder)
    for name, values in _SETTINGS.items():
        path = folder / "settings" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    (folder / "notebooks").mkdir()
    token = secrets.token_hex(16)
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "GRADMAGIC_STRICT": "1",
        "IPYTHONDIR": str(folder / "ipython"),
        "JUPYTERLAB_SETTINGS_DIR": str(folder / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(folder / "workspaces"),
        **{f"JUPYTER_{x.upper()}_DIR": str(folder / x) for x in ("config", "data", "runtime")},
    }
    command = [
        sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1",
        "--port=0", f"--IdentityProvider.token={token}",
        f"--ServerApp.root_dir={folder / 'notebooks'}",
        "--LabApp.expose_app_in_browser=True", "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.news_url=None", "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]  # fmt: skip
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        yield Server(folder / "notebooks", _address(folder / "runtime", process, log), token)
    finally:
        process.terminate()
        process.wait(30)


def _address(runtime, process, log):
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while process.poll() is None and time.monotonic() < deadline:
        if "is running at" in log.read_text():
            # Jupyter says so before it has written the file.
            with suppress(StopIteration, json.JSONDecodeError):
                return json.loads(next(runtime.glob("jpserver-*.json")).read_text())["url"]
        time.sleep(0.1)
    raise RuntimeError(f"Jupyter did not start:\n{log.read_text()}")


class Server:
    def __init__(self, root, address, token):
        self.root, self._address, self._token = root, address, token
        self._numbers = itertools.count(1)

    def new(self, browser, app="lab", **view):
        """A notebook in which gradmagic is loaded."""
        name = f"notebook{next(self._numbers)}.ipynb"
        kernel = {"name": "python3", "display_name": "Python 3"}
        cells = [nbformat.v4.new_code_cell(SETUP)]
        content = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
        nbformat.write(content, self.root / name)
        notebook = self.open(browser, name, app, **view)
        notebook.rerun(0)
        return notebook

    def open(self, browser, name, app="lab", width=1300, height=1000, scale=1):
        page = browser.new_page(
            viewport={"width": width, "height": height}, device_scale_factor=scale
        )
        route = f"doc/workspaces/w{next(self._numbers)}/tree" if app == "lab" else "notebooks"
        notebook = Notebook(page, self.root / name)
        page.goto(f"{self._address}{route}/{name}?token={self._token}")
        page.wait_for_function(
            f"""() => {{
                const kernel = window.jupyterapp && {_PANEL}?.sessionContext?.session?.kernel;
                return kernel?.connectionStatus === "connected" && kernel.status === "idle";
            }}""",
            timeout=PATIENCE_MS,
        )
        if app == "lab":
            page.evaluate("jupyterapp.shell.collapseLeft()")
        return notebook


class Notebook:
    def __init__(self, page, path):
        self.page, self.path = page, path
        self.errors = []
        page.on("pageerror", lambda error: self.errors.append(error.stack or error.message))

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def run(self, source):
        """Run the source in a new last cell, and give that cell."""
        index = self.page.evaluate(
            f"""source => {{
                const model = {_PANEL}.content.model.sharedModel;
                model.addCell({{cell_type: "code", source, metadata: {{trusted: true}}}});
                return model.cells.length - 1;
            }}""",
            source,
        )
        self.rerun(index)
        return self.cell(index)

    def rerun(self, index):
        self.page.evaluate(f"index => {{ {_PANEL}.content.activeCellIndex = index }}", index)
        self.command("notebook:run-cell")

    def trace(self, source, options=""):
        """Run a traced cell, and give its inspector."""
        inspector = self.run(f"%%gradtrace {options}".strip() + f"\n{source}").locator(".gm-root")
        inspector.wait_for()
        return inspector

    def evaluate(self, expression):
        """The repr of an expression in the kernel."""
        reply = self.page.evaluate(
            f"""async expression => {{
                const kernel = {_PANEL}.sessionContext.session.kernel;
                const request = {{code: "", silent: true, user_expressions: {{expression}}}};
                return (await kernel.requestExecute(request).done).content.user_expressions;
            }}""",
            expression,
        )["expression"]
        assert reply["status"] == "ok", reply
        return reply["data"]["text/plain"]

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }",
            [name, arguments],
        )

    def save(self):
        self.page.evaluate(f"{_PANEL}.context.save()")

    def restart(self):
        self.page.evaluate(f"{_PANEL}.sessionContext.restartKernel()")
        self.rerun(0)

    def clear(self):
        """Remove all cells but the first."""
        self.page.evaluate(
            f"""() => {{
                const model = {_PANEL}.content.model.sharedModel;
                model.deleteCellRange(1, model.cells.length);
            }}"""
        )

    def close(self):
        self.page.evaluate(f"{_PANEL}.sessionContext.shutdown()")
        self.page.close()


def open_tab(inspector, title):
    """Click a tab, and give its panel."""
    inspector.get_by_role("tab", name=title, exact=True).click()
    return inspector.get_by_role("tabpanel", name=title, exact=True)
