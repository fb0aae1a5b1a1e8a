"""Holds a server at 1.5 times its capacity, with disconnects, stalled readers, bad requests and reloads.

    python scripts/soak.py target/release/brim --seconds 1800

It fails on a panic, a lost or doubled receipt or a leaked block, and in a run of ten minutes or more if
resident memory grows after the first third.
"""

import argparse
import asyncio
import math
import random
import signal
import sqlite3
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

from bench import CONFIGS, Bench, Json, metric, serving, show, tenant
from wire import connected, memory_mb, reply, request, send

BAD = [b"{", b"[" * 500, b'{"prompt": []}', b'{"prompt": [99999]}', b'{"prompt": [1], "max_tokens": -1}', b"\xff"]
MOST_GROWTH = 1.05


def config(chance: random.Random) -> str:
    text = "[server]\nreader_timeout_ms = 1000\n[engine]\nkv_cache_mib = 4\nthreads = 1\n[ledger]\nkeep_days = 1\n"
    text += f"[batching]\npolicy = '{chance.choice(['adaptive', 'adaptive', 'fixed'])}'\nmax_queue = 64\n"
    text += f"max_sequences = {chance.choice([16, 32, 64])}\nmax_queue_ms = 3000\n"
    text += f"[cost]\nusd_per_hour = {chance.choice([0.1, 0.2])}\n"
    return text + tenant("a", "KEY_A") + tenant("b", "KEY_B") + "max_concurrent = 60\n"


class Soak:
    def __init__(self, url: str, seed: int) -> None:
        self.url, self.chance = url, random.Random(seed)
        self.costs: dict[str, float] = {}
        # Every request that the server is known to have seen.
        self.seen: list[str] = []
        self.kinds: Counter[str] = Counter()

    def asked(self, **more: object) -> bytes:
        chance = self.chance
        prompt = [7] * chance.choice([0, 48]) + chance.choices(range(2048), k=chance.randint(1, 200))
        body: Json = {"prompt": prompt, "max_tokens": chance.randint(1, 200), "stream": chance.random() < 0.7}
        body |= {"stream_options": {"include_usage": True}, "service_tier": chance.choice(["auto", "auto", "flex"])}
        return request(body | more, headers=f"authorization: Bearer KEY_{chance.choice('AB')}\r\n")

    async def behave(self, data: bytes) -> None:
        answer = await send(self.url, data)
        self.kinds[str(answer.status)] += 1
        self.seen.append(answer.request_id)
        # Only a flex stream may be given up after it has begun.
        is_starved = '"service_tier":"flex"' in answer.text and '"code":"queue_timeout"' in answer.text
        is_answered = answer.status == 200 and not is_starved
        assert answer.status in (200, 400, 429, 503) and is_answered == bool(answer.usage), answer
        if answer.usage:
            self.costs[answer.request_id] = answer.usage["cost"]

    async def one(self) -> None:
        kind = self.chance.choices(["usual", "leaves", "stalls", "bad"], [85, 9, 0.2, 5])[0]
        self.kinds[kind] += 1
        if kind == "usual":
            return await self.behave(self.asked())
        if kind == "bad":
            return await self.behave(request(self.chance.choice(BAD), headers="authorization: Bearer KEY_A\r\n"))
        async with connected(self.url, receive_buffer=2048) as (reader, writer):
            if kind == "leaves":
                writer.write(self.asked())
                return await asyncio.sleep(self.chance.random() / 2)
            writer.write(
                self.asked(stream=True, logprobs=20, max_tokens=4000, ignore_eos=True, service_tier="priority")
            )
            await asyncio.sleep(12)
            self.seen.append((await reply(reader)).request_id)

    async def capacity(self) -> float:
        async def client() -> None:
            for _ in range(8):
                await self.behave(self.asked())

        started = time.monotonic()
        await asyncio.gather(*(client() for _ in range(48)))
        return len(self.costs) / (time.monotonic() - started)

    async def run(self, seconds: float, path: Path, pid: int) -> tuple[float, list[float]]:
        rate, memory = 1.5 * await self.capacity(), list[float]()
        started = due = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            while (due := due + self.chance.expovariate(rate)) < started + seconds:
                await asyncio.sleep(due - time.monotonic())
                tasks.create_task(self.one())
                if due - started > 3 * len(memory):
                    memory.append(memory_mb(pid))
                    path.write_text(config(self.chance) + self.chance.choice(["", "", "", "not toml"]))
        return rate, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("brim")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(given.brim, Path(folder))
        path, log = bench.write("brim.toml", config(random.Random(given.seed))), bench.out / "log"
        command = [given.brim, "serve", "--http=127.0.0.1:{port}", "--grpc=127.0.0.1:0", f"--config={path}"]
        command += [f"--model={CONFIGS}/shapes/small", "--random-weights", "--engine-process=child", bench.new_ledger()]
        with serving(command, log=log) as (url, server):
            soak = Soak(url, given.seed)
            rate, memory = asyncio.run(soak.run(given.seconds, path, server.pid))
            time.sleep(2)
            for gauge in ["requests_running", "requests_waiting", "kv_cache_usage_ratio", "engine_restarts_total"]:
                assert metric(url, gauge) == 0, gauge
            counted, spent = metric(url, "requests_total"), metric(url, "cost_usd_total", "busy")
            preemptions = metric(url, "preemptions_total")
            server.send_signal(signal.SIGTERM)
            assert server.wait(60) == 0
        assert subprocess.call(["grep", "panicked", log]) == 1 and "reloaded the config" in log.read_text()
        ledger = sqlite3.connect(bench.out / "brim.db")
        rows = dict(ledger.execute("SELECT lower(hex(id)), cost FROM requests"))
        outcomes = dict(ledger.execute("SELECT outcome, count(*) FROM requests GROUP BY outcome"))
    assert len(set(soak.seen)) == len(soak.seen) and set(soak.seen) <= rows.keys()
    assert all(rows[request_id] == cost for request_id, cost in soak.costs.items())
    assert len(rows) == counted <= len(soak.seen) + soak.kinds["leaves"] and math.isclose(sum(rows.values()), spent)
    thirds = [statistics.median(memory[part * len(memory) // 3 :][: len(memory) // 3]) for part in range(3)]
    show("soak", rate=rate, sent=soak.kinds, outcomes=outcomes, preemptions=preemptions, resident_mb_by_third=thirds)
    assert given.seconds < 600 or thirds[2] < MOST_GROWTH * thirds[1]


if __name__ == "__main__":
    main()
