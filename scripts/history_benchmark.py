"""Times reports and the dashboard's history over a large ledger.

    cargo run --release --example large_ledger -- results/month.db 10000000 10000
    python scripts/history_benchmark.py --out results reports history

A step prints its figures as JSON lines. `history` needs chromium, and adds its own requests to the ledger.
"""

import itertools
import os
import statistics
import subprocess
import threading
import time

from bench import Bench, get, metric, run_steps, show
from browser import assert_whole, chromium, opened

GROUPINGS = [
    "tenant,day",
    "tenant,hour",
    "user",
    "user,day",
    "tag:app,day",
    "tag:app,hour",
    "user,tag,day",
    "user,hour",
]
# No offset, a half hour, and the two offsets that leave the most to move between days.
ZONES = ["UTC", "Asia/Kolkata", "Australia/Brisbane", "Pacific/Auckland"]
FORMATS = ["table", "csv", "json", "focus", "focus --basis=charge"]


def timed(command: list[str]) -> tuple[float, int, int]:
    """Its seconds, its peak megabytes and its exit status."""
    began = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    return time.monotonic() - began, usage.ru_maxrss // 1024, status


def reports(bench: Bench) -> None:
    """For each grouping and format, the median of three runs in its slowest zone."""
    for by, form in itertools.product(GROUPINGS, FORMATS):
        command = [bench.brim, "report", f"--ledger={bench.out}/month.db", f"--by={by}", *f"--format={form}".split()]
        runs = {zone: sorted(timed([*command, f"--time-zone={zone}"]) for _ in range(3))[1] for zone in ZONES}
        zone = max(runs, key=lambda zone: runs[zone])
        seconds, megabytes, status = runs[zone]
        figures = {"seconds": round(seconds, 2), "in_utc": round(runs["UTC"][0], 2), "megabytes": megabytes}
        show("reports", by=by, format=form, zone=zone, **figures, is_refused=status != 0)


def history(bench: Bench) -> None:
    """The month's page in a browser, and steps with and without that page being fetched each second."""
    with bench.server("", f"--ledger={bench.out}/month.db") as url, chromium() as browser:
        month = f"{url}/?period=month"
        page, complaints = opened(browser, month)
        ms = page.evaluate("performance.getEntriesByType('navigation')[0].loadEventEnd")
        assert_whole(page)
        assert not complaints, complaints
        show("history", first_load_seconds=ms / 1e3, requests=page.inner_text("#totals data"))
        page.close()

        def fetch() -> float:
            began = time.monotonic()
            get(month)
            return time.monotonic() - began

        def watch(is_done: threading.Event, times: list[float]) -> None:
            while not is_done.wait(1):
                times.append(fetch())

        show("history", idle_fetch_seconds=statistics.median(fetch() for _ in range(20)))
        fetches: list[float] = []
        steps: dict[bool, list[float]] = {False: [], True: []}
        for is_watched in [False, True, True, False] * 3:
            is_done = threading.Event()
            watcher = threading.Thread(target=watch, args=(is_done, fetches) if is_watched else (is_done, []))
            if is_watched:
                watcher.start()
            busy, count = metric(url, "device_seconds_total", "busy"), metric(url, "steps_total")
            stalled = metric(url, "device_seconds_total", "stalled")
            bench.load(url, "--clients=8", "--requests=32", "--prompt-tokens=16", "--output-tokens=128", "--warm-up=0")
            is_done.set()
            seconds = sum(metric(url, "device_seconds_total", state) for state in ("busy", "stalled")) - busy - stalled
            steps[is_watched].append(1e3 * seconds / (metric(url, "steps_total") - count))
        alone, watched = (statistics.median(steps[is_watched]) for is_watched in (False, True))
        show("history", loaded_fetch_seconds=statistics.median(fetches), slowest_fetch_seconds=max(fetches))
        show("history", step_ms=sorted(steps[False]), watched_step_ms=sorted(steps[True]), ratio=watched / alone)


if __name__ == "__main__":
    run_steps(__doc__, [reports, history])
