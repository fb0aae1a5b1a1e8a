"""Drives the dashboard in Chromium through a server's life: empty, loaded, failing, restarted and locked.

python scripts/check_dashboard.py target/release/brim
"""

import hashlib
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from playwright.sync_api import Browser, Page, expect

from batch_rig import Restartable, restartable, write_lines
from bench import CONFIGS, Bench, Json, beside, free_port, get, metric, post, tenant
from browser import SCREENS, assert_whole, chromium, opened
from upstream_rig import brim, mock, until

MODEL = [f"--model={CONFIGS}/shapes/small", "--random-weights"]
HOSTILE = ["=1+1", "<b>&tenant=#", "<img src=x onerror=console.error(1)>" + "long" * 20]
TARGETS = "[targets]\nttft_ms = 60000\ntpot_ms = 60000\n[batching]\nmax_wait_ms = 0\n"
TARGETS += "[rates]\nprompt = 0.03\noutput = 0.12\n"
BODY = {"prompt": [1, 2, 3], "max_tokens": 4, "ignore_eos": True}
IDS = "all => all.map(one => one.id)"
expect.set_options(timeout=60_000)


@dataclass
class Rig:
    bench: Bench
    server: Restartable
    browser: Browser
    page: Page
    config: str
    # The pages have an address of their own, where receipts need no key.
    admin: str

    def configure(self, more: str) -> None:
        self.bench.write("brim.toml", more + self.config)

    def load(self, key: str, *flags: str) -> None:
        lengths = ["--prompt-tokens=40", "--output-tokens=24", "--warm-up=0", "--clients=8", "--requests=24"]
        self.bench.load(self.server.url, f"--api-key={key}", *lengths, *flags)

    def ask(self, key: str, **headers: str) -> Json:
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers |= {"authorization": f"Bearer {key}", "content-type": "application/json"}
        request = urllib.request.Request(f"{self.server.url}/v1/completions", json.dumps(BODY).encode(), headers)
        try:
            with urllib.request.urlopen(request, timeout=60) as response:
                return dict(json.load(response))
        except urllib.error.HTTPError as error:
            return dict(json.load(error))

    def show(self, period: str) -> None:
        self.page.get_by_role("link", name=period, exact=True).click()
        expect(self.page.locator("nav [aria-current]")).to_have_text(period)


def totals(page: Page) -> dict[str, float]:
    script = "all => all.map(one => [one.firstChild.textContent, Number(one.querySelector('data').value)])"
    return dict(page.locator("#totals dl > div").evaluate_all(script))


def assert_totals(page: Page, expected: dict[str, float]) -> None:
    def agree() -> bool:
        found = totals(page)
        return all(math.isclose(found.get(name, -1), value, rel_tol=1e-9) for name, value in expected.items())

    until(agree, f"the page's {totals(page)} were {expected}", 60)


def reported(rig: Rig, *values: str) -> dict[str, float]:
    """By the command that the page gives, over the lines that have the values."""
    command = rig.page.inner_text("footer code").split()[1:]
    lines = rig.bench.run(*command, f"--ledger={rig.bench.out}/brim.db")["lines"]
    lines = [line for line in lines if line["line"] == "requests" and set(values) <= set(line.values())]
    fields = {"Requests": "requests", "Prompt tokens": "prompt_tokens", "Output tokens": "completion_tokens"}
    fields |= {"Cost": "cost", "Charge": "charge"}
    return {name: sum(line[field] for line in lines) for name, field in fields.items()}


def assert_first_screen(page: Page, order: list[str]) -> None:
    assert page.locator(".answer").evaluate_all(IDS) == order
    for width, height in SCREENS:
        page.set_viewport_size({"width": width, "height": height})
        for words in (r"\$[\d.]+ for a million output", r"[\d.]+× gain from batching", r"\$[\d.]+ a month at stake"):
            expect(page.get_by_text(re.compile(words))).to_be_in_viewport(ratio=1, timeout=5000)


def empty(bench: Bench, browser: Browser) -> None:
    """On the default model, with no key, as a new user has it."""
    with bench.server("", bench.new_ledger("new"), name="new") as url:
        page, complaints = opened(browser, url)
        assert "not known" not in page.inner_text("main") and page.locator(".answer").count() == 0
        assert_whole(page)
        # Its own first step must work.
        answer = subprocess.check_output(
            ["sh", "-c", page.locator("pre").first.inner_text()], stderr=subprocess.DEVNULL
        )
        assert json.loads(answer)["usage"]["receipt"], answer
        expect(page.locator("#totals")).to_contain_text("Requests1")
        assert_whole(page)
        assert_first_screen(page, page.locator(".answer").evaluate_all(IDS))
        assert not complaints, complaints
        page.close()


def loaded(rig: Rig) -> None:
    page, url = rig.page, rig.admin
    for number in range(2):
        rig.load(f"KEY{number}")
    codes = [rig.ask("KEY2").get("error", {}).get("code") for _ in range(6)]
    assert codes == [None] + 5 * ["rate_limit_exceeded"], codes
    expect(page.locator("#targets")).to_contain_text("5 refused by a quota or budget")
    expect(page.locator("#targets .good")).to_have_count(1)
    counted = {
        "Requests": metric(url, "requests_total"),
        "Prompt tokens": metric(url, "tokens_total", "prompt") + metric(url, "tokens_total", "cached"),
        "Output tokens": metric(url, "tokens_total", "output"),
        "Cost": metric(url, "cost_usd_total", "busy"),
        "Charge": metric(url, "charge_usd_total"),
    }
    assert_totals(page, counted)
    for period in ("Hour", "Day", "Month"):
        rig.show(period)
        assert_totals(page, counted)
        assert_totals(page, reported(rig))
        expect(page.locator("#history svg")).to_have_count(6)
        assert_whole(page)

    for name in HOSTILE:
        page.locator("#tables").get_by_role("link", name=name, exact=True).click()
        expect(page.get_by_label("tenant")).to_have_value(name)
        assert_totals(page, reported(rig, name))
        assert_whole(page)
    page.get_by_label("tenant").select_option("")
    expect(page.locator("#detail svg")).to_have_count(1)
    assert page.locator("td :not(a)").count() == 0 and "Budgets" in page.inner_text("#tables")
    rig.show("5 minutes")
    assert_whole(page)
    assert_first_screen(page, ["cost", "targets", "advice"])

    colours = "getComputedStyle(document.body).backgroundColor + getComputedStyle(document.querySelector('text')).fill"
    light = page.evaluate(colours)
    page.emulate_media(color_scheme="dark")
    assert not set(light.split("rgb")) & set(page.evaluate(colours).split("rgb")[1:])


def undisturbed(rig: Rig) -> None:
    """Updates go on beside a selection, and leave scrolling and typing alone."""
    page = rig.page
    page.set_viewport_size({"width": 390, "height": 844})
    page.get_by_placeholder("The id of a response").fill("half typed")
    page.locator("#totals data").first.select_text()
    selected, before, top = page.evaluate("String(getSelection())"), totals(page), page.evaluate("scrollY")
    rig.ask("KEY0")
    expect(page.get_by_role("status")).to_contain_text("Selected text is not updated")
    assert totals(page)["Output tokens"] == before["Output tokens"] + 4
    assert page.evaluate("String(getSelection())") == selected and abs(page.evaluate("scrollY") - top) < 60 < top
    expect(page.get_by_placeholder("The id of a response")).to_have_value("half typed")
    page.evaluate("getSelection().empty()")
    expect(page.locator("#totals data").first).not_to_have_text(selected)


def looked_up(rig: Rig) -> None:
    page, answer = rig.page, rig.ask("KEY0")
    lines = write_lines(rig.bench.out / "lines.jsonl", iter([BODY] * 3), "/v1/completions")
    job = rig.bench.run("batch", str(lines), f"--url={rig.server.url}", "--api-key=KEY0", f"--output={os.devnull}")
    for wanted, words in [
        (f' "{answer["id"]}" ', "(3 uncached × $0.03 + 0 cached × $0.03 + 4 output × $0.12)"),
        (job["id"], "3 of 3"),
        ("cmpl-" + "0" * 32, "no such receipt"),
        ("<b>", "no whole id"),
    ]:
        page.get_by_placeholder("The id of a response").fill(wanted)
        page.get_by_role("button", name="Look up").click()
        expect(page.locator("#found")).to_contain_text(words)
        assert_whole(page)
    page.get_by_role("link", name="Close").click()
    expect(page.locator("#found")).to_be_empty()
    expect(page.locator("#tables")).to_contain_text(job["id"])


def overloaded(rig: Rig) -> None:
    for _ in range(30):
        rig.ask("KEY0", x_slo_ttft_ms="0.001")
    expect(rig.page.locator("#targets .bad")).to_have_count(1)
    assert_whole(rig.page)
    assert_first_screen(rig.page, ["targets", "advice", "cost"])
    assert "more traffic" not in rig.page.inner_text("#advice")
    # A tenant that is on target gets the same advice, since that is for the whole server.
    rig.page.get_by_label("tenant").select_option(HOSTILE[1])
    expect(rig.page.locator("#targets .good")).to_have_count(1)
    expect(rig.page.locator("#advice .bad")).to_have_count(1)
    rig.page.get_by_label("tenant").select_option("")
    expect(rig.page.locator("#targets .bad")).to_have_count(1)


def rejected_config(rig: Rig) -> None:
    rig.configure("[server]\ndrain_ms = 200ms\n")
    expect(rig.page.locator("#banners .failure")).to_contain_text(re.compile("config file was rejected.*line 2"))
    assert_whole(rig.page)
    rig.configure("")
    expect(rig.page.locator("#banners .failure")).to_have_count(0)


def restarted(rig: Rig) -> None:
    page = rig.page
    rig.show("Hour")
    before = reported(rig)
    page.goto(rig.admin)
    rig.server.server.process.terminate()
    expect(page.get_by_role("status")).to_contain_text("The server does not answer")
    rig.server.restart()
    expect(page.locator("#setting")).to_contain_text("so this is the last hour")
    expect(page.get_by_role("status")).to_be_hidden()
    assert_totals(page, before)
    assert_whole(page)

    # The bill grows with each commit, so the two are read until they are of the same one.
    command = [*page.inner_text("footer code").split()[1:], f"--ledger={rig.bench.out}/brim.db"]

    def bills_agree() -> bool:
        bill = re.search(r'Whole bill</dt><dd><data value="(.*?)"', get(f"{rig.admin}/?period=hour"))
        return bool(bill and math.isclose(float(bill[1]), rig.bench.run(*command)["total_cost"], rel_tol=1e-9))

    until(bills_agree, "the whole bill was the report's", 60)
    assert "when no server ran" in page.inner_text("#totals")


def wrong_key(rig: Rig) -> None:
    def set_admin_key(key: str) -> None:
        rig.configure(f'[keys]\nadmin_sha256 = "{hashlib.sha256(key.encode()).hexdigest()}"\n')

    def sign_in(page: Page, key: str) -> None:
        page.get_by_label("Admin key").fill(key)
        page.get_by_role("button", name="Open").click()

    set_admin_key("first")
    client = rig.browser.new_context().request
    until(lambda: client.get(rig.admin).status == 401, "the key was needed")
    # The browser's own prompt gets these passwords.
    admin, _ = opened(rig.browser, rig.admin, "first")
    expect(admin.locator(".answer")).to_have_count(3)
    page, complaints = opened(rig.browser, rig.admin, "KEY0")
    expect(page.locator("#sign-in")).to_contain_text("That key is for the API")
    assert_whole(page)
    sign_in(page, "wröng ✓")
    expect(page.locator("#sign-in")).to_contain_text("not this server's admin key")
    sign_in(page, "first")
    page.get_by_role("link", name="Day", exact=True).click()
    expect(page.locator("#totals")).to_contain_text("the last 24 hours")

    set_admin_key("second")
    for each in (admin, page):
        expect(each.locator("#sign-in")).to_contain_text("may have been mistyped or replaced")
        sign_in(each, "second")
        expect(each.locator(".answer")).to_have_count(3)
    assert not complaints, complaints


def lost_engine(bench: Bench, browser: Browser) -> None:
    os.environ["BRIM_ENGINE_TOKEN"], address = "a secret that is long enough", f"127.0.0.1:{free_port()}"
    engine = [bench.brim, "engine", *MODEL, f"--listen={address}"]
    with ExitStack() as stack:
        first = stack.enter_context(beside(*engine))
        url = stack.enter_context(bench.server("", *MODEL, f"--engine-process=http://{address}", name="apart"))
        page, complaints = opened(browser, url)
        first.kill()
        expect(page.locator("#banners .failure").first).to_contain_text("is down")
        expect(page.locator("#advice")).to_contain_text("Bring the engine back")
        assert_whole(page)
        assert "Send some" not in page.inner_text("main")
        stack.enter_context(beside(*engine))
        expect(page.locator("#banners")).to_contain_text("was lost, and came back")
        assert not complaints and page.locator(".failure").count() == 0, complaints


def several_models(bench: Bench, browser: Browser) -> None:
    """One on brim's engine, and one on two replicas of an upstream, of which one is then lost."""
    with ExitStack() as stack:
        first, second = (stack.enter_context(mock(bench, name, "vllm")) for name in ("first", "second"))
        config = f'[engine]\nrandom_weights = true\n[[models]]\nname = "own"\nmodel = "{CONFIGS}/shapes/small"\n'
        config += f'[[models]]\nname = "far"\nupstream = ["{first.url}", "{second.url}"]\n'
        url = stack.enter_context(brim(bench, "several", config)).url
        for name, count in (("own", 3), ("far", 5)):
            for _ in range(count):
                post(f"{url}/v1/completions", BODY | {"model": name})
        page, complaints = opened(browser, f"{url}/?period=hour")
        assert_totals(page, {"Requests": 8})
        assert_whole(page)
        page.get_by_role("link", name="far", exact=True).click()
        assert_totals(page, {"Requests": 5})
        first.process.kill()
        expect(page.locator("#banners .failure")).to_contain_text("The other replicas take its requests")
        assert "engine back" not in page.inner_text("#advice") and not complaints, complaints
        assert_whole(page)
        page.close()


def main(program: str) -> None:
    config = TARGETS + "".join(
        tenant(name, f"KEY{number}") + "max_usd_per_day = 5\n" for number, name in enumerate(HOSTILE)
    )
    config += "requests_per_minute = 0.01\n"
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        bench, admin = Bench(program, Path(folder)), f"http://127.0.0.1:{free_port()}"
        empty(bench, browser)
        with restartable(bench, "brim", config, *MODEL, f"--admin={admin[7:]}") as server:
            page, complaints = opened(browser, admin)
            rig = Rig(bench, server, browser, page, config, admin)
            for step in (loaded, undisturbed, looked_up, overloaded, rejected_config, restarted):
                step(rig)
                assert not complaints, complaints
                print(f"dashboard: {step.__name__}", flush=True)
            page.close()
            wrong_key(rig)
        lost_engine(bench, browser)
        several_models(bench, browser)
    print("the dashboard works in Chromium")


if __name__ == "__main__":
    main(sys.argv[1])
