"""Tries each limit just under and far over, with the server's memory capped, and then ten times the usual sizes.

    python scripts/check_limits.py target/release/brim

It fails on a wrong status or a refusal that doesn't name its limit. Times and memory are only printed.
"""

import asyncio
import json
import resource
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

from bench import CONFIGS, Bench, Json, metric, show
from wire import connected, memory_mb, reply, request, send

MIB = 1 << 20
MEMORY_CAP = 2048 * MIB
CHAT = "/v1/chat/completions"
SMALL = [f"--model={CONFIGS}/shapes/small", "--random-weights"]


def short(**more: object) -> Json:
    return {"prompt": "Hi", "max_tokens": 1, **more}


def with_raw(value: str) -> bytes:
    return request(f'{json.dumps(short())[:-1]}, "other": {value}}}'.encode())


def chat(count: int, route: str) -> bytes:
    return request({"messages": [{"role": "user", "content": ""}] * count, "max_tokens": 1}, route)


# The words that must name the limit, a request just under it, and one far over.
CASES = [
    ("16 MiB", with_raw(f'"{"a" * (16 * MIB - 100)}"'), with_raw(f'"{"a" * 160 * MIB}"')),
    ("100 levels", with_raw("[" * 99 + "]" * 99), with_raw("[" * 4 * MIB + "]" * 4 * MIB)),
    ("1000000 JSON values", with_raw(f"[{'0,' * 999_990}0]"), with_raw(f"[{'0,' * 8_000_000}0]")),
    ("10000 items", chat(10_000, "/tokenize"), chat(300_000, CHAT)),
    ("64 items", request(short(stop=["zz"] * 64)), request(short(stop=["zz"] * 900_000))),
    ("1024 bytes", request(short(stop="z" * 1024)), request(short(stop="z" * 15 * MIB))),
    ("256 characters", request(short(user="z" * 256)), request(short(user="z" * 15 * MIB))),
    (
        "limit is 16",
        request(short(metadata={str(key): "" for key in range(16)})),
        request(short(metadata={str(key): "" for key in range(20_000)})),
    ),
    ("8192", request(short(prompt=" a" * 8190), "/tokenize"), request(short(prompt=" a" * 7 * MIB))),
    ("8192", request(short(prompt=" a" * 8190), "/tokenize"), request(short(prompt=" a" * 200_000))),
    ("", request(short(), headers=f"a: {'z' * 60_000}\r\n"), request(short(), headers=f"a: {'z' * 200_000}\r\n")),
]


async def sizes(url: str, pid: int) -> None:
    for words, under, over in CASES:
        assert (answer := await send(url, under)).status == 200, (words, answer)
        started = time.perf_counter()
        answer = await send(url, over)
        assert 400 <= answer.status < 500 and words in answer.text, (words, answer)
        show("size", limit=words or "headers", status=answer.status, refused_ms=1e3 * (time.perf_counter() - started))
    answers = await asyncio.gather(*(send(url, CASES[-3][2]) for _ in range(60)))
    assert {answer.status for answer in answers} == {400}
    show("sixty huge prompts at once", peak_mb=memory_mb(pid, "VmHWM"))


async def patience(url: str) -> None:
    data = request({"prompt": [1], "max_tokens": 1})
    for name, sent in [("nothing", 0), ("headers", 20), ("body", len(data) - 5)]:
        async with connected(url) as (reader, writer):
            writer.write(data[:sent])
            await asyncio.sleep(0.5)
            writer.write(data[sent:])
            assert (await reply(reader)).status == 200
        async with connected(url) as (reader, writer):
            writer.write(data[:sent])
            started, said = time.perf_counter(), await asyncio.wait_for(reader.read(), 60)
            assert (b"body_timeout_ms" in said) == (name == "body"), said
            show("time-out", after=name, late_ms=1e3 * (time.perf_counter() - started) - 3000)
    async with AsyncExitStack() as held:
        for _ in range(49):
            await held.enter_async_context(connected(url))
        assert (await send(url, data)).status == 200
        for _ in range(500):
            await held.enter_async_context(connected(url))
        started, answer = time.perf_counter(), await send(url, data)
        assert answer.status == 503 and "limit of 50 connections" in answer.text, answer
        show("connections", refused_ms=1e3 * (time.perf_counter() - started))


async def scale(url: str, pid: int) -> None:
    for tokens, clients in [(1000, 1), (10_000, 1), (8, 500), (8, 5000)]:
        data, before = request({"prompt": [1] * tokens, "max_tokens": 8, "ignore_eos": True}), memory_mb(pid, "VmHWM")
        started, answers = time.perf_counter(), await asyncio.gather(*(send(url, data) for _ in range(clients)))
        seconds, usages = time.perf_counter() - started, [answer.usage or {} for answer in answers]
        flops = sum(usage["receipt"]["useful_flops"] for usage in usages)
        growth = memory_mb(pid, "VmHWM") - before
        show("scale", tokens=tokens, clients=clients, seconds=seconds, gflop=flops / 1e9, peak_growth_mb=growth)
    assert metric(url, "requests_waiting") == 0


def main(brim: str) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(brim, Path(folder))
        with bench.server("", "--kv-cache-mib=256") as url:
            resource.prlimit(bench.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
            show("ready", resident_mb=memory_mb(bench.pid))
            asyncio.run(sizes(url, bench.pid))
        config = "[server]\nheader_timeout_ms = 3000\nbody_timeout_ms = 3000\nmax_connections = 50\n"
        with bench.server(config, *SMALL) as url:
            asyncio.run(patience(url))
        with bench.server("[batching]\nmax_queue = 10000\nprefix_cache = false\n", *SMALL) as url:
            resource.prlimit(bench.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
            asyncio.run(scale(url, bench.pid))


if __name__ == "__main__":
    main(sys.argv[1])
