"""Checks in Chromium that HTML reports are whole on a phone and a desktop, and show a hostile name as text.

python scripts/check_report.py target/release/brim
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Browser, Page

from bench import CONFIGS
from browser import assert_whole, chromium, faults, opened

NAME = "<script>console.error('ran')</script>"


def checked(browser: Browser, path: Path, *command: str) -> Page:
    subprocess.run([*command, f"--html={path}"], check=True, capture_output=True)
    page, complaints = opened(browser, path.as_uri())
    assert_whole(page)
    assert not complaints and page.locator("script").count() == 0, complaints
    return page


def main(brim: str) -> None:
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        path, config = Path(folder, "report.html"), Path(folder, "brim.toml")
        config.write_text(f'[server]\nserved_model_name = "{NAME}"')
        plan = [brim, "plan", f"--model={CONFIGS}/shapes/llama-3.1-8b", "--gpu=L4,H100", "--rate=5"]
        assert checked(browser, path, *plan).locator(".bar").count() == 4
        assert "comes nearest" in checked(browser, path, *plan, "--tpot-ms=1").inner_text(".verdict")

        workload = ["--sweep", "--rate=2000", "--requests=40", "--ttft-ms=100", "--output-tokens=16"]
        model = [f"--model={CONFIGS}/shapes/small", "--random-weights", f"--config={config}"]
        page = checked(browser, path, brim, "compare", *model, *workload)
        assert NAME in page.inner_text("main") and page.locator("svg").count() == 6

        # The same checks must notice a page that is at fault.
        path.write_text(
            path.read_text() + NAME + "<style>table { min-width: 900px } polyline, circle { translate: 900px }</style>"
        )
        page, complaints = opened(browser, path.as_uri())
        assert complaints and all(kind in str(faults(page)) for kind in ("clipped", "cut off"))
    print("the reports are whole in Chromium")


if __name__ == "__main__":
    main(sys.argv[1])
