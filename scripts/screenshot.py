"""Makes docs/screenshot.png from real JupyterLab. Needs chromium on PATH and the dev extra."""

import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from browser.driver import chromium, jupyter  # noqa: E402

SETUP = """\
torch.manual_seed(0)
encoder, head = nn.Linear(8, 16), nn.Linear(16, 1)
opt = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
x, y = torch.randn(64, 8), torch.randn(64, 1)"""

CELL = """\
z = encoder(x)
z = z.data / z.data.norm()
loss = F.mse_loss(head(z), y)
loss.backward()
opt.step()"""


def main():
    with tempfile.TemporaryDirectory() as folder, jupyter(folder) as server, chromium() as browser:
        notebook = server.new(browser, width=1180, height=1200, scale=2)
        notebook.run(SETUP)
        inspector = notebook.trace(CELL)
        inspector.locator(".gm-finding-title").click()
        inspector.locator(".gm-why .gm-story").wait_for()
        notebook.page.mouse.move(0, 0)
        notebook.page.add_style_tag(content=".jp-cell-toolbar { display: none !important }")
        notebook.cell(2).screenshot(path=ROOT / "docs" / "screenshot.png")
        notebook.close()


if __name__ == "__main__":
    main()
