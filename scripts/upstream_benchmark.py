"""Measures brim in front of other engines, and with two models on one CPU. Steps print JSON lines.

    python scripts/upstream_benchmark.py target/release/brim cost overhead shared failover
    python scripts/upstream_benchmark.py target/release/brim targets --llama-server PATH --gguf FILE

SmolLM2-135M and SmolLM2-360M must be in the cache. Each server's config, log and ledger are left in --out.
"""

import argparse
import asyncio
import csv
import math
import os
import resource
import shlex
import statistics
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from itertools import count, islice
from pathlib import Path
from random import Random
from typing import NamedTuple

from bench import Bench, Json, beside, metric, show, tenant
from failover import drill
from mock_upstreams import MODEL
from upstream_rig import HERE, Call, brim, report, rows, scraped, started, until

USD_PER_HOUR = 3.6
PRICE = f"[cost]\nusd_per_hour = {USD_PER_HOUR}\n"
STREAM: Json = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
# Each is one token, with the space before it.
WORDS = ["river", "stone", "light", "green", "table", "north", "music", "paper", "small", "field", "glass", "train"]


class Mix(NamedTuple):
    shared_prefix: int
    prompt: tuple[int, int]
    output: tuple[int, int]


class LogNormal(NamedTuple):
    median: int
    p90: int
    most: int

    def __str__(self) -> str:
        return f"{{ median = {self.median}, p90 = {self.p90}, max = {self.most} }}"

    def strata(self) -> list[int]:
        """Sixteen lengths that stand for all, so that a short run has the right mean."""
        normal = statistics.NormalDist()
        sigma = math.log(self.p90 / self.median) / normal.inv_cdf(0.9)
        factors = [math.exp(sigma * normal.inv_cdf((place + 0.5) / 16)) for place in range(16)]
        return [min(round(self.median * factor), self.most) for factor in factors]


TENANTS = {
    "READERS": Mix(0, (150, 400), (4, 16)),
    "WRITERS": Mix(0, (8, 32), (40, 100)),
    "AGENTS": Mix(384, (10, 40), (12, 40)),
}
PROMPT, OUTPUT = LogNormal(112, 220, 400), LogNormal(56, 110, 200)


def words(chance: Random, length: int) -> str:
    return "".join(f" {word}" for word in chance.choices(WORDS, k=length))


def spread(values: list[float]) -> Json:
    return {"median": statistics.median(values), "p90": statistics.quantiles(values, n=10, method="inclusive")[-1]}


def tenants_calls(label: str, seed: int) -> Iterator[Call]:
    """Each has a `user` of its own, which both ledgers keep."""
    chance = Random(f"{label} {seed}")
    for turn in count():
        for name, mix in chance.sample(list(TENANTS.items()), len(TENANTS)):
            prompt = words(Random(label), mix.shared_prefix) + words(chance, chance.randint(*mix.prompt))
            # Greedy answers to random words repeat themselves, which would make speculation unusually lucky.
            body = {"prompt": prompt, "max_tokens": chance.randint(*mix.output), "temperature": 1, "seed": turn}
            yield Call(STREAM | body | {"user": f"{label} {name} {turn}"}, name)


async def arrive(url: str, calls: list[Call], times: list[float]) -> None:
    async def send(call: Call, due: float) -> None:
        await asyncio.sleep(due)
        await call.send(url)
        assert call.usage and not call.error, f"a request failed: {call.status} {call.error}"

    await asyncio.gather(*map(send, calls, times))


def errors(calls: list[Call], costs: list[float], measured: list[float]) -> Json:
    """Of each request's cost, and of each tenant's total."""
    billed, owed = dict.fromkeys(TENANTS, 0.0), dict.fromkeys(TENANTS, 0.0)
    for call, given, true in zip(calls, costs, measured, strict=True):
        billed[call.key] += given
        owed[call.key] += true
    each = [abs(given / true - 1) for given, true in zip(costs, measured, strict=True)]
    later = {"median_of_second_half": statistics.median(each[len(each) // 2 :])}
    return spread(each) | later | {"tenants": {name.lower(): billed[name] / owed[name] - 1 for name in TENANTS}}


def compare_books(bench: Bench, load: str, calls: list[Call]) -> None:
    booked = rows(bench, "inner", "SELECT user, cost, useful_flops FROM requests")
    times = Counter(user for user, _, _ in booked)
    odd = {user: times[user] for user in (call.body["user"] for call in calls) if times[user] != 1}
    assert not odd, f"the inner ledger should have each request once: {odd}"
    inner = {user: (usd, flops) for user, usd, flops in booked}
    measured, flops = ([inner[call.body["user"]][column] for call in calls] for column in (0, 1))
    usages = [call.usage or {} for call in calls]
    costs, tokens = ([usage[figure] for usage in usages] for figure in ("cost", "total_tokens"))
    cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
    equal = sum(usage["receipt"].get("useful_flops") == true for usage, true in zip(usages, flops, strict=True))
    figures = {"requests": len(calls), "flops_equal": equal, "cache_hits": sum(map(bool, cached))}
    show("cost", load=load, **figures, outer_total_over_inner=sum(costs) / sum(measured))
    computed = [total - hit for total, hit in zip(tokens, cached, strict=True)]
    for split, weights in (("brim", costs), ("tokens", tokens), ("tokens not cached", computed)):
        each = sum(costs) / sum(weights)
        show("cost", load=load, split=split, **errors(calls, [each * weight for weight in weights], measured))


def cost(bench: Bench, given: Namespace) -> None:
    """brim in front of brim. Each load gets a new outer brim, which must learn the step time from nothing."""
    seconds, config = given.seconds or 40, PRICE + "".join(tenant(name.lower(), name) for name in TENANTS)
    with brim(bench, "inner", PRICE + given.inner_config) as inner:
        if not (capacity := given.capacity):
            # A burst's time in full batches, as in brim's own capacity used, leaves out its ramp and its tail.
            burst = list(islice(tenants_calls("burst", given.seed), 30))
            asyncio.run(arrive(inner.url, burst, [0.0] * len(burst)))
            [(capacity,)] = rows(bench, "inner", "SELECT count(*) / total(full_batch_seconds) FROM requests")
        for load, share in (("light", given.light), ("heavy", given.heavy)):
            if not share:
                continue
            calls = list(islice(tenants_calls(load, given.seed), max(6, round(share * capacity * seconds))))
            # Poisson arrivals, given their number.
            chance = Random(given.seed)
            times = sorted(chance.uniform(0, seconds) for _ in calls)
            with brim(bench, load, config, f"--upstream={inner.url}") as outer:
                before, start = metric(inner.url, "device_seconds_total", "busy"), time.monotonic()
                asyncio.run(arrive(outer.url, calls, times))
                busy, took = metric(inner.url, "device_seconds_total", "busy") - before, time.monotonic() - start
                bypassed = metric(outer.url, "device_seconds_total", "bypassed")
            figures = {"rate": len(calls) / seconds, "seconds": took, "inner_busy": busy / took, "bypassed_s": bypassed}
            show("cost", load=load, capacity=capacity, **figures)
            compare_books(bench, load, calls)


@asynccontextmanager
async def backlog(url: str, given: Namespace, more: Json) -> AsyncIterator[list[Call]]:
    """A closed loop of chats like those of `brim load`. It settles first, and at the end it hangs up."""
    lengths, texts, calls = Random(given.seed), Random(), list[Call]()
    shuffled = ([lengths.sample(kind.strata(), 16) for kind in (PROMPT, OUTPUT)] for _ in count())
    pairs = (pair for prompts, outputs in shuffled for pair in zip(prompts, outputs, strict=True))

    async def client() -> None:
        for prompt, output in pairs:
            body = {"messages": [{"role": "user", "content": words(texts, prompt)}], "max_tokens": output}
            calls.append(call := Call(STREAM | body | {"temperature": 0} | more))
            await call.send(url)
            assert call.status == 200, f"a request of the backlog got {call.status}: {call.error}"

    async with asyncio.TaskGroup() as group:
        clients = [group.create_task(client()) for _ in range(given.backlog)]
        await asyncio.sleep(given.settle_seconds)
        yield calls
        for each in clients:
            each.cancel()


def tokens_within(calls: list[Call], start: float, seconds: float) -> int:
    return sum(start <= moment < start + seconds for call in calls for moment in call.times)


async def saturate(url: str, given: Namespace) -> float:
    """Output tokens a second."""
    async with backlog(url, given, {}) as calls:
        start = time.monotonic()
        await asyncio.sleep(given.capacity_seconds)
    return tokens_within(calls, start, given.capacity_seconds) / float(given.capacity_seconds)


def loaded_within(table: Path, seconds: float) -> float:
    """The output tokens in the first seconds of a `brim load`, with each answer's taken to be evenly spaced."""
    tokens = 0.0
    for row in csv.DictReader(table.read_text().splitlines()):
        if row["outcome"] == "answered":
            first, last = (float(row["due_ms"]) + float(row[column]) for column in ("ttft_ms", "latency_ms"))
            tokens += int(row["completion_tokens"]) * min(max((1e3 * seconds - first) / max(last - first, 1), 0), 1)
    return tokens


def brief(result: Json) -> Json:
    figures = {name: result[name] for name in ("requests", "attainment", "errors", "seconds")}
    return figures | {name: (result[name] or {}).get("p50") for name in ("ttft_ms", "tpot_ms")}


def targets(bench: Bench, given: Namespace) -> None:
    """llama.cpp alone, and then behind one brim that starts knowing nothing of it."""
    seconds, mean_output = given.seconds or 40, statistics.mean(OUTPUT.strata())
    workload = bench.write("mixed.toml", f"[[traffic]]\nprompt_tokens = {PROMPT}\noutput_tokens = {OUTPUT}\n")
    flags = [f"--workload={workload}", "--chat", f"--seconds={seconds}", f"--seed={given.seed}", "--warm-up=0"]
    flags += [f"--ttft-ms={given.ttft_ms}", f"--tpot-ms={given.tpot_ms}"]
    command = [given.llama_server, "-m", given.gguf, "--port", "{port}", *shlex.split(given.llama_flags)]

    def load(url: str, way: str, share: float) -> Json:
        result = bench.load(url, *flags, f"--rate={share * capacity}", f"--csv={bench.out / way}-{share}.csv")
        show("targets", way=way, share=share, **brief(result))
        return result

    async def beside_flex(url: str) -> None:
        async with backlog(url, given, {"service_tier": "flex"}) as calls:
            start = time.monotonic()
            result = await asyncio.to_thread(load, url, "flex", 0.3)
            await asyncio.sleep(start + seconds - time.monotonic())
        flex = tokens_within(calls, start, seconds) / seconds
        total = flex + loaded_within(bench.out / "flex-0.3.csv", seconds) / seconds
        figures = {"flex_tokens_a_second": flex, "flex_errors": sum(bool(call.error) for call in calls)}
        show("targets", over_saturated=total / (capacity * mean_output), attainment=result["attainment"], **figures)

    with started(bench, "llama", command) as llama:
        capacity = given.capacity or asyncio.run(saturate(llama.url, given)) / mean_output
        show("targets", capacity=capacity, saturated_tokens_a_second=capacity * mean_output)
        # It takes up to a second to cancel the backlog, which would delay the next load.
        until(lambda: "--metrics" not in command or not scraped(llama.url, "llamacpp:requests_"), "llama.cpp is idle")
        direct = {share: load(llama.url, "direct", share) for share in given.shares if "direct" in given.ways}
        config = f"[targets]\nttft_ms = {given.ttft_ms}\ntpot_ms = {given.tpot_ms}\n"
        with brim(bench, "outer", config, f"--upstream={llama.url}") as outer:
            for share in given.shares if "brim" in given.ways else []:
                results = {"through_brim": load(outer.url, "brim", share), "direct": direct.get(share)}
                met = {way: round(got["attainment"] * got["requests"]) for way, got in results.items() if got}
                show("targets", share=share, on_target=met)
            if "flex" in given.ways:
                asyncio.run(beside_flex(outer.url))


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


async def probe(urls: list[str], given: Namespace) -> list[list[float]]:
    """Each URL's TTFTs in ms. Probes take turns at random moments, each on a connection that is already open."""
    chance, calls = Random(given.seed), {url: list[Call]() for url in urls}
    async with asyncio.timeout(120), asyncio.TaskGroup() as probes:
        for url in urls * given.probes:
            calls[url].append(call := Call(STREAM | {"prompt": words(chance, 16), "max_tokens": 2}))
            probes.create_task(call.send(url, pause=0.01))
            await asyncio.sleep(chance.uniform(0.015, 0.035))
    failed = [call for each in calls.values() for call in each if call.error or not call.times]
    assert not failed, f"{len(failed)} probes failed, such as {failed[0]}"
    return [[1e3 * (call.times[0] - call.sent) for call in each] for each in calls.values()]


def overhead(bench: Bench, given: Namespace) -> None:
    """The streams and the probes go to one upstream, so a probe is admitted into the full batch."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    config = f"[batching]\nmax_queue = {2 * given.streams}\n"
    config += '[targets]\nttft_ms = 60000\ntpot_ms = 60000\noccupancy = "off"\n'
    fast = [sys.executable, str(HERE / "fast_upstream.py"), "{port}", str(given.step_ms)]
    crowd = [bench.brim, "load", f"--clients={given.streams}", f"--requests={given.streams}", "--warm-up=0"]
    crowd += ["--prompt-tokens=16", "--output-tokens=8000"]
    with (
        started(bench, "fast", fast) as upstream,
        brim(bench, "outer", config, f"--upstream={upstream.url}") as outer,
        beside(*crowd, f"--url={outer.url}", log=bench.out / "crowd.log"),
    ):

        def are_open() -> bool:
            return bool(scraped(upstream.url, "vllm:num_requests_running") == given.streams)

        def reading() -> list[float]:
            return [scraped(upstream.url, "vllm:generation_tokens"), cpu_seconds(outer.process.pid), time.monotonic()]

        until(are_open, f"brim has let in all {given.streams} streams", 60)
        time.sleep(1)
        before = reading()
        time.sleep(given.seconds or 10)
        tokens, cpu, seconds = (now - then for now, then in zip(reading(), before, strict=True))
        direct, through = map(spread, asyncio.run(probe([upstream.url, outer.url], given)))
        assert are_open(), "some streams ended during the measurement"
    figures = {"tokens_a_second": tokens / seconds, "cores": cpu / seconds}
    show("overhead", streams=given.streams, microseconds_a_token=1e6 * cpu / tokens, **figures)
    show("overhead", ms_added_to_ttft=through["median"] - direct["median"], direct_ms=direct, through_brim_ms=through)


def shared(bench: Bench, given: Namespace) -> None:
    """The smaller model has 16 clients, and the larger has 2."""
    models = {"small": (MODEL, 16), "large": (MODEL.replace("135M", "360M"), 2)}
    config = PRICE + "".join(f'[[models]]\nname = "{name}"\nmodel = "{model}"\n' for name, (model, _) in models.items())
    flags = ["--prompt-tokens=32", "--output-tokens=24", f"--seconds={given.seconds or 20}", "--warm-up=0"]
    with brim(bench, "shared", config) as server, ThreadPoolExecutor() as pool:
        ready = time.monotonic()
        loads = {
            name: pool.submit(bench.load, server.url, *flags, f"--model={name}", f"--clients={clients}")
            for name, (_, clients) in models.items()
        }
        results = {name: load.result() for name, load in loads.items()}
        signalled = time.monotonic()
        server.process.terminate()
        assert server.process.wait() == 0, f"brim's exit status is {server.process.returncode}"
        exited = time.monotonic()
    books = report(bench, "shared", "--by=model")
    [(recorded,)] = rows(bench, "shared", "SELECT (max(ended_ms) - min(started_ms)) / 1e3 FROM runs")
    spans = {"ledger": recorded, "ready_to_sigterm": signalled - ready, "ready_to_exit": exited - ready}
    ratios = {span: books["total_cost"] / (seconds * USD_PER_HOUR / 3600) for span, seconds in spans.items()}
    show("shared", total_cost=books["total_cost"], seconds=spans, total_over_wall_time=ratios)
    lines = {line["model"]: line for line in books["lines"] if line["line"] == "requests"}
    for name, result in results.items():
        assert name in lines and result["latency_ms"], f"{name} answered nothing: {result['errors']}"
        figures = {figure: lines[name][figure] for figure in ("requests", "prompt_tokens", "completion_tokens")}
        figures["share_of_busy_time"] = lines[name]["device_seconds"] / books["requests"]["device_seconds"]
        figures |= {f"most_{figure}": result[figure]["max"] for figure in ("ttft_ms", "longest_gap_ms")}
        show("shared", model=name, **figures, errors=result["errors"])


def failover(bench: Bench, _: Namespace) -> None:
    drill(bench, lambda name, port: brim(bench, name, "", "--threads=1", port=port))


def main() -> None:
    steps = {step.__name__: step for step in (cost, targets, overhead, shared, failover)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("brim")
    parser.add_argument("steps", nargs="+", choices=steps)
    parser.add_argument("--out", type=Path, default=Path("target/upstream-benchmark"))
    parser.add_argument("--seconds", type=float, help="of each load; default: 40, or 20 for shared and 10 for overhead")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--capacity", type=float, help="requests a second, from an earlier run of cost or of targets")
    add = parser.add_argument_group("cost").add_argument
    add("--light", type=float, default=0.25, help="a share of capacity, or 0 to skip it")
    add("--heavy", type=float, default=0.9, help="a share of capacity, or 0 to skip it")
    add("--inner-config", default="", help="more TOML for the inner brim")
    add = parser.add_argument_group("targets").add_argument
    add("--llama-server")
    add("--gguf")
    add("--llama-flags", default="-t 2 -np 16 -c 16384 -fa on --metrics --cache-ram 0")
    add("--ttft-ms", type=float, default=2000)
    add("--tpot-ms", type=float, default=100)
    add("--shares", type=float, nargs="+", default=[0.5, 1.5], help="of capacity")
    add("--ways", nargs="+", choices=["direct", "brim", "flex"], default=["direct", "brim", "flex"])
    add("--backlog", type=int, default=24, help="clients that saturate it, or that send flex; more than its slots")
    add("--settle-seconds", type=float, default=15, help="until a backlog's clients are out of step")
    add("--capacity-seconds", type=float, default=60)
    add = parser.add_argument_group("overhead").add_argument
    add("--streams", type=int, default=1000)
    add("--step-ms", type=float, default=100)
    add("--probes", type=int, default=150, help="each way")
    given = parser.parse_args()
    if "targets" in given.steps and not (given.llama_server and given.gguf):
        parser.error("targets needs --llama-server and --gguf")
    for step in given.steps:
        (given.out / step).mkdir(parents=True, exist_ok=True)
        steps[step](Bench(given.brim, given.out / step), given)


if __name__ == "__main__":
    main()
