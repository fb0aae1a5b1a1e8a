"""Checks the dashboard in Chromium, and the shipped queries and rules in a real Prometheus, under load.

    python scripts/check_monitoring.py target/release/brim [--screenshot FILE]

It needs chromium, prometheus and promtool on PATH. A screenshot is of the real model, after 100 s.
"""

import argparse
import json
import re
import shutil
import subprocess
import tempfile
import time
import urllib.parse
from contextlib import ExitStack
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

from bench import CONFIGS, Bench, beside, free_port, get, serving, tenant

MONITORING = CONFIGS / "monitoring"
HOSTILE = ["=1+1", "<b>", "<img src=x onerror=console.error(1)>"]
NEEDS_COUNTERS = re.compile("brim_sm_occupancy_ratio|brim_power_watts|brim_energy_measured")


def check_dashboard(page: Page, names: list[str]) -> None:
    for name in names:
        expect(page.get_by_role("cell", name=name, exact=True).first).to_be_visible(timeout=120_000)
    before = page.locator(".table").first.inner_text()
    expect(page.locator(".table").first).not_to_have_text(before, use_inner_text=True, timeout=60_000)
    expect(page.locator("svg")).to_have_count(3, timeout=60_000)
    assert page.locator("td *").count() == 0
    text = page.locator("main").inner_text()
    assert "decode" in text and "prefill" in text and not re.search(r"NaN|\binf\b", text), text
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def check_prometheus(bench: Bench, url: str, names: list[str]) -> None:
    subprocess.run(["promtool", "check", "config", MONITORING / "prometheus.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", MONITORING / "alerts.test.yml"], check=True)
    # Routers poll for names with a colon, which Prometheus takes but its linter frowns on.
    subprocess.run(
        ["promtool", "check", "metrics"], input=get(f"{url}/metrics").replace("vllm:", "vllm_"), text=True, check=True
    )

    config = (MONITORING / "prometheus.yml").read_text().replace("127.0.0.1:8000", url.removeprefix("http://"))
    config = config.replace("alerts.yml", str(MONITORING / "alerts.yml")).replace(": 5s", ": 1s")
    command = ["prometheus", f"--config.file={bench.write('prometheus.yml', config)}"]
    command += [f"--storage.tsdb.path={bench.out / 'series'}", "--web.listen-address=127.0.0.1:{port}"]
    with serving(command, "/-/ready") as (prometheus, _):

        def series(query: str) -> list[dict[str, str]]:
            query = query.replace("$model", ".*").replace("$__rate_interval", "1m")
            found = json.loads(get(f"{prometheus}/api/v1/query?query={urllib.parse.quote(query)}"))["data"]["result"]
            return [one["metric"] for one in found if one["value"][1] != "NaN"]

        panels = json.loads((MONITORING / "grafana.json").read_text())["panels"]
        queries = [target["expr"] for panel in panels for target in panel["targets"]]
        # An alert's query has data only while it fires, so its metrics are looked for instead.
        queries += re.findall(r"brim_\w+", (MONITORING / "alerts.yml").read_text())
        deadline = time.monotonic() + 120
        while empty := [query for query in queries if not series(query) and not NEEDS_COUNTERS.search(query)]:
            assert time.monotonic() < deadline, empty
            time.sleep(1)
        assert sum(bool(series(query)) for query in queries if NEEDS_COUNTERS.search(query)) > 0
        assert {labels["tenant"] for labels in series("brim_tokens_total")} == set(names)
        rules = json.loads(get(f"{prometheus}/api/v1/rules"))["data"]["groups"][0]["rules"]
        assert rules and all(rule["health"] == "ok" for rule in rules), rules
        print(f"Prometheus has data for {sum(bool(series(query)) for query in queries)} of {len(queries)} queries")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("brim")
    parser.add_argument("--screenshot", type=Path)
    arguments = parser.parse_args()
    names = ["chat", "search", "support"] if arguments.screenshot else HOSTILE
    model = [] if arguments.screenshot else [f"--model={CONFIGS}/shapes/small", "--random-weights"]
    config, workload = "[rates]\nprompt = 0.03\noutput = 0.12\n", "rate = 5\nseconds = 600\n"
    for number, name in enumerate(names, 1):
        config += tenant(name, f"KEY{number}")
        workload += f'[[traffic]]\nshare = {1 / number}\napi_key_env = "KEY{number}"\nprefix_tokens = 48\n'
        workload += "prompt_tokens = { median = 40, p90 = 120 }\noutput_tokens = { median = 40, p90 = 90 }\n"

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright, ExitStack() as running:
        bench = Bench(arguments.brim, Path(folder))
        url = f"http://127.0.0.1:{free_port()}"
        api = running.enter_context(bench.server(config, *model, bench.new_ledger(), f"--admin={url[7:]}"))
        load = [bench.brim, "load", f"--url={api}", f"--workload={bench.write('load.toml', workload)}"]
        running.enter_context(beside(*load))
        time.sleep(100 if arguments.screenshot else 0)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        complaints: list[str] = []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.message))
        page.on("request", lambda request: None if request.url.startswith(url) else complaints.append(request.url))
        page.set_viewport_size({"width": 1328, "height": 900})
        page.goto(url)
        if arguments.screenshot:
            page.screenshot(path=arguments.screenshot, full_page=True)
        check_dashboard(page, names)
        check_prometheus(bench, url, names)
        assert not complaints, complaints

        running.close()
        expect(page.get_by_text("The server does not answer")).to_be_visible(timeout=60_000)
    print("the dashboard works in Chromium")


if __name__ == "__main__":
    main()
