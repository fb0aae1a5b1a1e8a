"""Times speculation, the proxy, an engine in its own process, polling and grammars. Steps print JSON lines.

cargo build --release --workspace --examples
python scripts/speed_benchmark.py --out results speculation proxy process polling grammar
"""

import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import CONFIGS, Bench, Json, get, metric, post, run_steps, serving, show

PASSAGES = [" ".join(text.split()) for text in (CONFIGS.parent / "LICENSE").read_text().split("\n\n")]
STATES = ["stalled", "busy"]
QUESTIONS = ["Write a short story about a lighthouse.", "Explain how vaccines work.", "How do I bake bread?"]


def complete(url: str, prompt: str) -> Json:
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 96}
    return post(f"{url}/v1/chat/completions", body)


def speculation(bench: Bench) -> None:
    """One client asks each prompt of two servers in turn. A gain is in whole answers' time, prompts included."""
    quoted = [f"Repeat this text exactly:\n\n{text}" for text in PASSAGES if 350 < len(text) < 700]
    config = "[batching]\nprefix_cache = false\nspeculation = "
    with bench.server(config + "true") as guessing, bench.server(config + "false", name="plain") as plain:
        for task, prompts in (("quoting", quoted * 2), ("writing", QUESTIONS * 8)):
            gains = []
            for turn, prompt in enumerate(prompts):
                times, answers = {}, []
                for url in (plain, guessing) if turn % 2 else (guessing, plain):
                    started = time.perf_counter()
                    answers.append(complete(url, prompt)["choices"])
                    times[url] = time.perf_counter() - started
                assert answers[0] == answers[1]
                gains.append(times[plain] / times[guessing])
            show("speculation", task=task, median_gain=statistics.median(gains), range=[min(gains), max(gains)])


def proxy(bench: Bench) -> None:
    """The proxy has one core and the clients the other. The engine only waits, 20 ms a step."""
    mock = str(Path(bench.brim).parent / "examples/mock_engine")
    with serving(["taskset", "-c", "0", mock, "{port}", "20"]) as (url, process):
        os.sched_setaffinity(0, {1})

        def cpu_seconds() -> float:
            threads = Path(f"/proc/{process.pid}/task").iterdir()
            return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9

        alone = bench.load(url, "--clients=1", "--requests=100", "--output-tokens=1", "--warm-up=0")
        step_ms = 1e3 * metric(url, "device_seconds_total", "busy") / metric(url, "steps_total")
        before = cpu_seconds()
        crowd = bench.load(url, "--clients=1000", "--requests=1000", "--prompt-tokens=16", "--output-tokens=500")
        microseconds = 1e6 * (cpu_seconds() - before) / crowd["completion_tokens"]
    added = alone["ttft_ms"]["p50"] - step_ms
    show("proxy", microseconds_a_token=microseconds, tpot_ms=crowd["tpot_ms"]["p50"], ms_added_to_ttft=added)


def process(bench: Bench) -> None:
    """Two servers take turns. The seam's cost is also plain in the share of time between steps."""
    with bench.server() as same, bench.server("", "--engine-process=child", name="child") as child:
        for clients in (1, 16):
            flags = [f"--clients={clients}", f"--requests={clients}", "--prompt-tokens=32", "--output-tokens=64"]
            before = {url: [metric(url, "device_seconds_total", state) for state in STATES] for url in (same, child)}
            ratios = []
            for turn in range(16):
                seconds = {
                    url: bench.load(url, *flags, "--warm-up=0")["seconds"] for url in (same, child)[:: (-1) ** turn]
                }
                ratios.append(seconds[same] / seconds[child])
            between = []
            for url, earlier in before.items():
                stalled, busy = (
                    metric(url, "device_seconds_total", s) - t for s, t in zip(STATES, earlier, strict=True)
                )
                between.append(stalled / (stalled + busy))
            show("process", clients=clients, child_over_same=statistics.median(ratios), between_steps=between)


def polling(bench: Bench) -> None:
    """Time between steps with /metrics and the dashboard each read 50 times a second, over that with neither."""
    flags = ["--clients=16", "--requests=16", "--prompt-tokens=32", "--output-tokens=64", "--warm-up=0"]
    with bench.server() as url, ThreadPoolExecutor() as pool:

        def poll(route: str, done: threading.Event) -> None:
            while not done.wait(0.02 - time.monotonic() % 0.02):
                get(url + route)

        def between_steps(*routes: str) -> float:
            done = threading.Event()
            polls = [pool.submit(poll, route, done) for route in routes]
            stalled, steps = metric(url, "device_seconds_total", "stalled"), metric(url, "steps_total")
            bench.load(url, *flags)
            done.set()
            for each in polls:
                each.result()
            return (metric(url, "device_seconds_total", "stalled") - stalled) / (metric(url, "steps_total") - steps)

        pairs = [(between_steps(), between_steps("/metrics", "/")) for _ in range(9)]
    quiet, polled = (1e6 * statistics.median(times) for times in zip(*pairs, strict=True))
    show("polling", microseconds_quiet=quiet, microseconds_polled=polled, ratio=polled / quiet)


def grammar(bench: Bench) -> None:
    """A plain request's time for a token, beside seven with a schema and beside seven with none."""
    asked: Json = {"messages": [{"role": "user", "content": QUESTIONS[0]}], "max_tokens": 64, "seed": 1}
    line = {"type": "object", "properties": {"line": {"type": "string"}}, "required": ["line"]}
    held = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": line, "minItems": 50}}}
    with bench.server("[batching]\nspeculation = false") as url, ThreadPoolExecutor() as pool:

        def tpot_beside(others: Json) -> float:
            crowd = pool.submit(post, f"{url}/v1/chat/completions", asked | others | {"n": 7})
            own = post(f"{url}/v1/chat/completions", asked | {"ignore_eos": True})
            assert crowd.result()["usage"]["completion_tokens"] == 7 * 64
            return float(own["usage"]["receipt"]["tpot_ms"])

        ratios = [tpot_beside({"response_format": held}) / tpot_beside({"ignore_eos": True}) for _ in range(11)]
    show("grammar", tpot_beside_schemas_over_plain=statistics.median(ratios))


if __name__ == "__main__":
    run_steps(__doc__, [speculation, proxy, process, polling, grammar])
