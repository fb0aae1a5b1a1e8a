"""Takes pictures of the dashboard under light, healthy and overloading traffic, on the default model.

    python scripts/dashboard_pictures.py --out results light healthy overloaded

It needs chromium. The README's picture is healthy-readme.png. Each step prints what the first screen says.
"""

import time

from playwright.sync_api import FloatRect

from bench import Bench, beside, free_port, run_steps, show, tenant
from browser import SCREENS, assert_whole, chromium, opened

TENANTS = ["chat", "search", "support"]
LENGTHS = "prefix_tokens = 48\nprompt_tokens = { median = 40, p90 = 120 }\noutput_tokens = { median = 40, p90 = 90 }\n"


def pictures(bench: Bench, name: str, share: float, seconds: int) -> None:
    """`share` is of the rate that saturates the server."""
    config, traffic = "[cost]\nusd_per_hour = 0.10\n[rates]\nprompt = 0.05\ncached = 0.01\noutput = 0.25\n", ""
    for number, team in enumerate(TENANTS, 1):
        config += tenant(team, f"KEY{number}") + "max_usd_per_day = 1\n"
        traffic += f'[[traffic]]\nshare = {1 / number}\napi_key_env = "KEY{number}"\n{LENGTHS}'
    workload, admin = f"--workload={bench.write('load.toml', traffic)}", f"127.0.0.1:{free_port()}"
    with bench.server(config) as url:
        most = bench.load(url, workload, "--clients=32", "--requests=128")["requests_per_second"]
    with (
        bench.server(config, bench.new_ledger(), f"--admin={admin}") as url,
        beside(bench.brim, "load", f"--url={url}", workload, f"--rate={share * most}", "--seconds=600"),
    ):
        time.sleep(seconds)
        with chromium() as browser:
            page, complaints = opened(browser, f"http://{admin}")
            show(name, rate=share * most, says=" ".join(page.inner_text("#answers").split()))
            for (width, height), scheme in zip(SCREENS, ("dark", "light"), strict=True):
                page.set_viewport_size({"width": width, "height": height})
                page.emulate_media(color_scheme="dark" if scheme == "dark" else "light")
                page.screenshot(path=bench.out / f"{name}-{width}.png")
                page.screenshot(path=bench.out / f"{name}-{width}-whole.png", full_page=True)
            bottom = page.evaluate("document.getElementById('history').getBoundingClientRect().bottom")
            clip: FloatRect = {"x": 0, "y": 0, "width": width, "height": bottom + 12}
            page.screenshot(path=bench.out / f"{name}-readme.png", clip=clip, full_page=True)
            assert_whole(page)
            assert not complaints, complaints


def light(bench: Bench) -> None:
    pictures(bench, "light", 0.05, 60)


def healthy(bench: Bench) -> None:
    pictures(bench, "healthy", 0.6, 280)


def overloaded(bench: Bench) -> None:
    pictures(bench, "overloaded", 1.6, 60)


if __name__ == "__main__":
    run_steps(__doc__, [light, healthy, overloaded])
