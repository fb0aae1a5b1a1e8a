"""Runs a job beside an interactive load, and kills the server on the way. It prints JSON lines.

    python scripts/batch_benchmark.py target/release/brim
    python scripts/batch_benchmark.py target/release/brim --lines 300 --kills 1 --saturate-seconds 15

The job's lines and the interactive requests have the same lengths, so throughput is in requests a second. Time in
which the server is down is left out, and so are the interactive requests that a kill cuts off.
"""

import argparse
import asyncio
import json
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from random import Random

import openai

from batch_rig import Restartable, audit, restartable, write_lines
from bench import Bench, Json, get, show
from upstream_rig import Call

TEXT = "/v1/completions"
STREAM: Json = {"stream": True, "stream_options": {"include_usage": True}}


def body(random: Random) -> Json:
    """No two prompts share a prefix, so the cache gives the job no advantage."""
    prompt = [random.randrange(100, 4000) for _ in range(random.randint(20, 60))]
    return {"prompt": prompt, "max_tokens": random.randint(12, 36), "ignore_eos": True}


async def saturated(url: str, given: Namespace) -> float:
    """Requests a second from a closed loop of flex clients, which no target holds back."""
    random, ends = Random(1), list[float]()

    async def client() -> None:
        while True:
            call = Call(body(random) | {"service_tier": "flex"})
            await call.send(url)
            assert call.usage, call
            ends.append(call.ended)

    clients = [asyncio.create_task(client()) for _ in range(given.clients)]
    # By then the clients are out of step.
    while len(ends) < given.clients and not any(task.done() for task in clients):
        await asyncio.sleep(0.05)
    start = time.monotonic()
    await asyncio.sleep(given.saturate_seconds)
    for task in clients:
        if not task.cancel():
            task.result()
    await asyncio.gather(*clients, return_exceptions=True)
    return sum(end > start for end in ends) / (time.monotonic() - start)


async def interactive(url: str, rate: float, random: Random, calls: list[Call]) -> None:
    async with asyncio.TaskGroup() as group:
        while True:
            await asyncio.sleep(random.expovariate(rate))
            calls.append(Call(body(random) | STREAM))
            group.create_task(calls[-1].send(url))


async def run_job(server: Restartable, id: str, rate: float, given: Namespace) -> tuple[Json, list[Call], float]:
    """Gives the ended job, the interactive requests that were not cut off, and the seconds that the server was up."""
    random, calls, seconds = Random(3), list[Call](), 0.0
    for stretch in range(1, given.kills + 2):
        start, load = time.monotonic(), asyncio.create_task(interactive(server.url, rate, random, calls))
        while True:
            job = json.loads(await asyncio.to_thread(get, f"{server.url}/v1/batches/{id}"))
            is_due = job["request_counts"]["completed"] >= given.lines * stretch / (given.kills + 1)
            if job["status"] not in {"validating", "in_progress", "finalizing"} or (is_due and stretch <= given.kills):
                break
            await asyncio.sleep(0.25)
        seconds += time.monotonic() - start
        load.cancel()
        show("progress", seconds=seconds, **job["request_counts"], expected_at=job["expected_at"])
        if stretch <= given.kills:
            server.restart()
        await asyncio.gather(load, return_exceptions=True)
    return job, [call for call in calls if call.ended], seconds


def measure(bench: Bench, given: Namespace) -> None:
    config = f"[rates]\nprompt = 1\noutput = 4\n[targets]\nttft_ms = {given.ttft_ms}\ntpot_ms = {given.tpot_ms}\n"
    with restartable(bench, "brim", config, *given.flag) as server:
        capacity = asyncio.run(saturated(server.url, given))
        show("saturated", requests_a_second=capacity)
        random, client = Random(2), openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        path = write_lines(bench.out / "job.jsonl", (body(random) for _ in range(given.lines)), TEXT)
        file = client.files.create(file=path, purpose="batch")
        created = client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
        job, calls, seconds = asyncio.run(run_job(server, created.id, given.share * capacity, given))
        answered = [call.usage["receipt"] for call in calls if call.usage]
        show(
            "job",
            lines=given.lines,
            kills=given.kills,
            seconds=seconds,
            interactive=len(calls),
            attainment=sum(receipt["targets_met"] for receipt in answered) / max(len(calls), 1),
            over_saturated=(given.lines + len(answered)) / seconds / capacity,
            cost=job["usage"]["cost"],
        )
        audit(bench, "brim", job, client.files.content(job["output_file_id"]).text)
        show("audited", lines=given.lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("brim")
    parser.add_argument("--lines", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--share", type=float, default=0.3, help="the interactive load, as a share of capacity")
    parser.add_argument("--saturate-seconds", type=float, default=60)
    parser.add_argument("--clients", type=int, default=96, help="enough to saturate the device")
    parser.add_argument("--ttft-ms", type=float, default=2000)
    parser.add_argument("--tpot-ms", type=float, default=100)
    parser.add_argument("--flag", action="append", default=[], help="for brim serve, as --flag=--model=NAME")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(Bench(given.brim, Path(folder)), given)


if __name__ == "__main__":
    main()
