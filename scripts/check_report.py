"""Checks in Chromium that a report opens with no console message and shows a hostile name as text.

python scripts/check_report.py target/release/brim
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

NAME = "<script>console.error('ran')</script>"
SHAPE = Path(__file__).resolve().parent.parent / "configs/shapes/small"


def open_page(page: Path) -> tuple[str, list[str]]:
    """The page as the browser built it, and its console."""
    command = [shutil.which("chromium") or "chromium-browser", "--headless", "--disable-gpu", "--no-first-run"]
    command += ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    command += [f"--user-data-dir={page.parent / 'profile'}", "--enable-logging=stderr", "--dump-dom"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    run = subprocess.run([*command, page.as_uri()], capture_output=True, text=True, check=True, timeout=120)
    return run.stdout, [line for line in run.stderr.splitlines() if "CONSOLE" in line]


def main(brim: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        page, config = Path(folder, "report.html"), Path(folder, "brim.toml")
        config.write_text(f'[server]\nserved_model_name = "{NAME}"')
        workload = ["--sweep", "--rate=2000", "--requests=40", "--ttft-ms=100", "--output-tokens=16"]
        model = [f"--model={SHAPE}", "--random-weights", f"--config={config}"]
        subprocess.run([brim, "compare", *model, *workload, f"--html={page}"], check=True, capture_output=True)
        built, console = open_page(page)
        assert not console, console
        assert "&lt;script&gt;console.error" in built and "<script" not in built
        assert built.count("<svg") == 6 and not re.search(r'(src|href)="(?!data:)', built)

        # The same check must notice a page that does complain.
        page.write_text(page.read_text() + NAME)
        assert open_page(page)[1]
    print("the report opens cleanly in Chromium")


if __name__ == "__main__":
    main(sys.argv[1])
